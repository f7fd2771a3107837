"""Starting a run from another run's model."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from banditlib.compiled.draws import text_keys
from banditlib.config import Config
from banditlib.core.encoding import Encoding
from banditlib.core.errors import BanditError
from banditlib.core.settings import first_difference
from banditlib.core.tasks import Output, Rows
from banditlib.core.training import digests
from banditlib.engines.base import Engine, StateScan
from banditlib.learning.records import USER_TALLIES, Records
from banditlib.store.layouts import check_layout
from banditlib.store.log import starting_run
from banditlib.store.migrate.state import Upgrade, upgraded
from banditlib.store.schemas import COPIED, STATE_KEYS, TASK_SCHEMAS
from banditlib.store.state_rows import of_policies
from banditlib.store.tables import Tables
from banditlib.training.checks import run_settings, state_total, updates_in


class CopiedModel(NamedTuple):
    shared: dict[str, bytes]  # By policy.
    retired_updates: int  # Those that the shared records count, and that no item does any more.
    digests: dict[str, str]  # Of the shared records as they are stored there.


def copy_model(
    engine: Engine,
    run: Tables,
    config: Config,
    encoding: Encoding,
    records: Mapping[str, Records],
    erased: Sequence[int] = (),
) -> CopiedModel:
    """Fill a new run's state tables from `start_from`, without the users whose keys are `erased`."""
    source, markers = starting_run(engine.tables, config.start_from or "")
    last = markers.last
    if markers.encoding != encoding:
        raise BanditError(f"start_from: {source.root} encodes users or items otherwise than this log; ingest with it")
    _check_policies(source.root, upgraded(markers).settings, config)
    for label, own in records.items():
        check_layout(source.root, last, label, own)

    base = last.state_base
    upgrade = Upgrade.of(source, "item_state", base.first_segment, last, encoding)
    for name in STATE_KEYS:
        task = partial(_copied, upgrade, name, list(records), erased)
        scan = StateScan(source, name, last.segment, TASK_SCHEMAS[name].names, task, base.first_segment)
        with engine.scan_state(scan, run) as outcome:
            run.overwrite(name, outcome.rows(name))
    if source.count("progress", len(markers)):
        raise BanditError(f"start_from: {source.root} changed while it was copied; stop its job and run this again")
    shared = {label: state for label, state in upgrade.shared.items() if label in records}
    starts = digests({label: state for label, state in last.shared_state or () if label in records})
    if not base.retired_updates:
        return CopiedModel(shared, 0, starts)
    of_items = state_total(engine, run, "item_state", range(COPIED, 0)).column_sum
    return CopiedModel(shared, updates_in(shared) - of_items, starts)


def _check_policies(source: str, stored: Mapping[str, Any], config: Config) -> None:
    of_run = first_difference(stored, config.model_dump(include={"minimise", "reward_model"}))
    if of_run:
        raise BanditError(f"start_from: {source} has {of_run}")
    theirs = stored["policies"]
    for label, settings in run_settings(config)["policies"].items():
        if label not in theirs:
            raise BanditError(f"start_from: {source} has the policies {', '.join(theirs)}, and not {label}")
        binding = {key: value for key, value in settings.items() if key not in ("seed", "half_life_hours")}
        difference = first_difference(theirs[label], binding)
        if difference:
            raise BanditError(f"start_from: {label} in {source} has {difference}")


def _copied(
    upgrade: Upgrade, table: str, labels: Sequence[str], erased: Sequence[int], batches: Iterable[pa.RecordBatch]
) -> Iterator[Output]:
    """The rows of these policies, without the counts of what happened in the other run."""
    fresh = {"segment": COPIED} | dict.fromkeys(USER_TALLIES, 0)
    for batch in batches:
        rows = upgrade.rows(of_policies(batch, labels))
        if erased and table == "user_state":
            rows = rows.filter(~np.isin(text_keys(rows["user_id"]).view(np.int64), erased))
        columns = dict(zip(rows.schema.names, rows.columns, strict=True))
        for name in columns.keys() & fresh.keys():
            columns[name] = pa.repeat(fresh[name], len(rows))
        yield Rows(table, COPIED, pa.record_batch(columns).cast(TASK_SCHEMAS[table]))
