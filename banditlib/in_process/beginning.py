"""What a Bandit begins with: its settings, its items, and any stored model."""

from typing import Any, NamedTuple

from banditlib.config import Config, ConfigSource, load_config, read_settings
from banditlib.core.encoding import Encoding
from banditlib.core.errors import BanditError
from banditlib.engines.embedded import EmbeddedEngine
from banditlib.engines.opening import open_stored_run
from banditlib.engines.reading import is_pandas_frame
from banditlib.formats.table.encoding import fit_encoding
from banditlib.formats.table.settings import TableSettings
from banditlib.in_process.memory import Memory
from banditlib.ingestion.item_table import ItemTable
from banditlib.policies.fixed import FixedPolicy
from banditlib.serving.commits import Description, describe, read_whole
from banditlib.store.paths import PathLike, normalise
from banditlib.training.checks import run_settings

# A Bandit learns every reward that it is given, in order.
_SEQUENTIAL = {"shards": 1, "item_updates": "shard-copy", "learn_from": "all", "learning_share": 1.0}
_OF_THE_MODEL = {"policies", "minimise", "half_life_hours", "seed"}


class Beginning(NamedTuple):
    config: Config  # With every setting spelt out, so that a saved run has those that the Bandit had.
    table: TableSettings
    encoding: Encoding
    memory: Memory


def begin(source: ConfigSource, items: Any, policy: str | None, start_from: PathLike | None) -> Beginning:
    values = read_settings(source)
    start_from = start_from or values.get("start_from")
    given = load_config(values | _SEQUENTIAL, policies=[policy] if policy and not start_from else None)
    if unused := values.keys() - _OF_THE_MODEL - {"table", "start_from"}:
        raise BanditError(f"a Bandit has no use for the setting {min(unused)}; remove it")
    if start_from and (fixed := values.keys() & _OF_THE_MODEL):
        raise BanditError(f"start_from fixes the settings, so {min(fixed)} cannot be given")

    items = given.table.items if items is None else items
    item_table = ItemTable(
        EmbeddedEngine(), given.table, items if items is None or is_pandas_frame(items) else normalise(items)
    )
    config, encoding, memory = _stored(start_from, policy) if start_from else _new(given, item_table)
    if listed := item_table.encoded(encoding):
        memory.add_listed(listed)
    return Beginning(config, given.table, encoding, memory)


def _new(given: Config, items: ItemTable) -> tuple[Config, Encoding, Memory]:
    given.refuse_removed_settings()
    variant, *others = given.variants()
    if others or isinstance(variant.policy, FixedPolicy):
        raise BanditError("a Bandit is one policy that learns, with one value for each setting")
    catalogue = items.catalogue()
    to_come = {"user_features": (*given.table.categorical, *given.table.words)}  # Requests may bring any name.
    encoding = fit_encoding(None, catalogue, given.table.model_copy(update=to_come), given.clusters)
    shape = given.shape_of(encoding)
    config = Config.of_run(run_settings(given.sized(shape, len(catalogue.ids) if catalogue else 0)), [variant.label])
    return config, encoding, Memory(config.variants()[0], shape)


def _stored(path: PathLike, policy: str | None) -> tuple[Config, Encoding, Memory]:
    run = open_stored_run(path)
    stored = describe(run, policy)
    config = Config.of_run(run.settings | _SEQUENTIAL, [stored.variant.label])
    own = Description(stored.variant, stored.shape._replace(merged=False), stored.encoding)
    own.check_layout(run)
    memory = Memory(own.variant, own.shape)
    memory.restore(*read_whole(run, stored))
    return config, stored.encoding, memory
