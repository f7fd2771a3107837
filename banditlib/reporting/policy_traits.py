"""The traits of a run's policies, and the findings on features that a policy never reads."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from banditlib.core.encoding import Encoding, Feature
from banditlib.core.traits import FIXED, TRAITS, Traits
from banditlib.evaluation import findings
from banditlib.evaluation.findings import Finding
from banditlib.evaluation.wording import listing
from banditlib.store.snapshot import Snapshot

_YARDSTICK = "random"  # It is run to check the log, and nobody expects it to read anything.


def policy_traits(run: Snapshot) -> dict[str, Traits]:
    """By label. Nothing is known of a user's own policy in a run that stored no traits."""
    if TRAITS not in run.settings:
        return _built_in_traits(run.settings, run.encoding)
    stored = run.settings[TRAITS]
    return {label: Traits(*(own[field] for field in Traits._fields)) for label, own in stored.items()}


def _built_in_traits(settings: Mapping[str, Any], encoding: Encoding) -> dict[str, Traits]:
    from banditlib.config import Config  # Only such a run waits for Numba to load.
    from banditlib.policies.base import Shape
    from banditlib.policies.traits import traits_of

    shape = Shape(encoding.item_features, encoding.user_features)
    traits = {}
    for label, stored in settings["policies"].items():
        if ":" in stored["type"]:  # A report must not import a module because a table names it.
            continue
        section = {key: value for key, value in stored.items() if key not in ("group", "swept")}
        (variant,) = Config(policies={label: section}).inheriting({label: section}).variants()
        traits[label] = traits_of(variant.policy, shape, deploys=settings["learning_share"] < 1)
    return traits


def ignored_features(run: Snapshot, traits: Mapping[str, Traits]) -> Iterator[Finding]:
    encoding = run.encoding
    policies = run.settings["policies"]
    clustered = encoding.centres is not None  # The features then pick the user, and so reach whatever is kept by user.
    ignoring_users = []
    ignoring_items = []
    for label, own in traits.items():
        stored = policies[label]
        if stored["type"] in (_YARDSTICK, FIXED):
            continue
        if not own.user_features and not (clustered and own.users):
            ignoring_users.append(stored["group"])
        if not own.item_features:
            ignoring_items.append(stored["group"])

    # A vector of length 1 is the constant alone.
    if ignoring_users and encoding.user_features > 1:
        yield _ignored("user", encoding.user_columns, ignoring_users)
    if ignoring_items and encoding.item_features > 1:
        yield _ignored("item", encoding.item_columns, ignoring_items)


def _ignored(kind: str, columns: Sequence[Feature], groups: Sequence[str]) -> Finding:
    names = f" ({listing([column.name for column in columns])})" if columns else ""
    policies = list(dict.fromkeys(groups))
    return findings.IGNORED_FEATURES.saying(
        f"The log's {kind} features{names} are ignored by {listing(policies, len(policies))}. "
        "The default policy reads both user and item features."
    )
