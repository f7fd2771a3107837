"""What a configuration needs of a log: the columns to keep, and features that its policies can hold."""

from banditlib.config import Config, Variant
from banditlib.core.encoding import Encoding
from banditlib.core.errors import BanditError
from banditlib.core.extras import POSITION
from banditlib.formats.table.columns import fold
from banditlib.formats.table.revising import of_other_kind, with_named, with_refit_soon
from banditlib.formats.table.settings import EVERY_COLUMN, TableSettings
from banditlib.learning.fixed.model import ITEM, TIME, USER
from banditlib.learning.records import Records
from banditlib.learning.restating import SIDES, refuse_fixed_side
from banditlib.policies.fixed import FixedPolicy


def fixed_policies(config: Config) -> list[tuple[Variant, FixedPolicy]]:
    return [(variant, variant.policy) for variant in config.variants() if isinstance(variant.policy, FixedPolicy)]


def with_kept_columns(table: TableSettings, config: Config, is_live: bool = False) -> TableSettings:
    """These settings, with all that the configuration needs in `keep`."""
    names = {*table.keep, *sliced_columns(table, config)}
    for variant, policy in fixed_policies(config):
        if policy.column:
            names.add(policy.column)
        elif (inputs := model_inputs(table, variant.label, policy)) is not None:
            names.update(name for name in inputs if role_of(table, name) is None)
        elif not table.keep:  # A function does not say what it reads. Messages have no header that lists them all.
            names.update(table.user_features if is_live else [EVERY_COLUMN])
    if is_live and EVERY_COLUMN in names:
        raise BanditError(f'learn cannot keep "{EVERY_COLUMN}"; name each column in table.keep')
    return table.model_copy(update={"keep": tuple(sorted(names))})


def refuse_without_table(config: Config) -> None:
    """For Yahoo's format."""
    if config.slices or fixed_policies(config) or config.table.needs_columns:
        raise BanditError(
            "slices, fixed policies, positions and the rules for rewards need a table with named columns, "
            "and this log is in Yahoo's format"
        )


def sliced_columns(table: TableSettings, config: Config) -> list[str]:
    """Without the position, by which a carousel is always sliced."""
    for name in config.slices:
        if role_of(table, name) == ITEM or _follows_the_choice(table, name):
            raise BanditError(
                f"slices: '{name}' is not known before the item is chosen, so it cannot divide the visits"
            )
    return [name for name in config.slices if role_of(table, name) != POSITION]


def model_inputs(table: TableSettings, label: str, policy: FixedPolicy) -> list[str] | None:
    """The columns that an estimator was fitted on. None for a model that does not say."""
    names = policy.model_columns()
    if names is None:
        return None
    for name in names:
        if _follows_the_choice(table, name):
            raise BanditError(
                f"the model of {label} was fitted on '{name}', which is not known before the item is chosen; "
                "fit it without that column"
            )
    if ITEM not in [role_of(table, name) for name in names]:
        raise BanditError(
            f"the model of {label} was not fitted on '{table.item_id}', so it would give all candidates one score; "
            "give a function that adds the items' own columns and then calls it"
        )
    return names


def role_columns(table: TableSettings) -> dict[str, str]:
    """By key, the names of the columns that a model can read without their being kept."""
    user = "user_id" if table.user_id is None else table.user_id
    names = {ITEM: table.item_id, USER: user, TIME: table.timestamp, POSITION: table.position}
    return {key: name for key, name in names.items() if name}


def role_of(table: TableSettings, name: str) -> str | None:
    return next((key for key, own in role_columns(table).items() if fold(own) == fold(name)), None)


def _follows_the_choice(table: TableSettings, name: str) -> bool:
    propensity = "propensity" if table.propensity is None else table.propensity
    return fold(name) in map(fold, (table.reward, propensity, *table.outcomes))


def check_widths(config: Config, encoding: Encoding) -> None:
    shape = config.shape_of(encoding)
    check_reward_model(config, encoding)
    for variant in config.variants():
        Records.of(variant.policy, shape, variant.models_context)


def named_encoding(encoding: Encoding, config: Config, table: TableSettings) -> Encoding:
    """With each feature that the settings add to it, as yet unfitted. Every policy must be able to gain them."""
    if encoding.dialect is not None:
        return encoding
    named = table.user_features, table.item_features or (), table.candidate_features
    for side, names in zip(SIDES, named, strict=True):
        known = {fold(feature.name) for feature in encoding.columns_of(side)}
        changed = [name for name in names if fold(name) not in known] + of_other_kind(encoding.columns_of(side), table)
        for variant in config.variants() if changed else ():
            refuse_fixed_side(variant, side, changed)
    if of_other_kind((*encoding.user_columns, *encoding.candidate_columns), table):
        encoding = with_refit_soon(encoding)
    return with_named(encoding, table.user_features, table.candidate_features)


def check_reward_model(config: Config, encoding: Encoding) -> None:
    if config.reward_model == "context" and encoding.user_features == 1 and not encoding.user_columns:
        raise BanditError(
            'reward_model = "context" reads the user features, and the log has none; see table.user_features'
        )
