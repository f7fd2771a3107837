"""The findings on features that a policy never reads."""

from collections.abc import Iterator, Sequence

from banditlib.core.encoding import Feature
from banditlib.core.traits import FIXED
from banditlib.evaluation import findings
from banditlib.evaluation.findings import Finding
from banditlib.evaluation.wording import listing
from banditlib.store.snapshot import Snapshot

_YARDSTICK = "random"  # It is run to check the log, and nobody expects it to read anything.


def ignored_features(run: Snapshot) -> Iterator[Finding]:
    encoding = run.encoding
    policies = run.settings["policies"]
    clustered = encoding.centres is not None  # The features then pick the user, and so reach whatever is kept by user.
    ignoring_users = []
    ignoring_items = []
    for label, own in run.last.traits.items():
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
