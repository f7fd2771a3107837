"""Reading one policy's state from a run, a whole commit at a time."""

import tempfile
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import pyarrow.compute as pc

from banditlib.config import Config, Variant
from banditlib.core.encoding import Encoding
from banditlib.core.errors import BanditError
from banditlib.core.markers import FIXED
from banditlib.core.settings import suggestion
from banditlib.core.training import learns_from_everything, training_command, training_options
from banditlib.learning.records import Records
from banditlib.policies.base import Shape
from banditlib.store.latest import without_retired
from banditlib.store.layouts import check_layout
from banditlib.store.log import TRIALS, on_trial_after
from banditlib.store.migrate.editions import Conversion
from banditlib.store.migrate.markers import outdated
from banditlib.store.migrate.state import conversion_of, converted_users
from banditlib.store.paths import is_local
from banditlib.store.s3_access import is_s3
from banditlib.store.schemas import COPIED, STATE_KEYS
from banditlib.store.snapshot import Snapshot, open_table

BEFORE_ALL = COPIED - 1  # Before the segment of any row.
_ENOUGH_SHARE = 0.9


class Mark(NamedTuple):
    """What tells a commit from any other, even in a run that was deleted and made again."""

    segment: int
    committed_at: Any
    erasures: int = 0

    def is_commit_of(self, other: "Mark") -> bool:
        return (self.segment, self.committed_at) == (other.segment, other.committed_at)


class Description(NamedTuple):
    """What stays the same until a run gets another encoding."""

    variant: Variant
    shape: Shape
    encoding: Encoding

    def check_layout(self, run: Snapshot) -> None:
        records = Records.of(self.variant.policy, self.shape, self.variant.models_context)
        check_layout(run.root, run.last, self.variant.label, records)


class Users:
    """The record of each user. One that is stored in an earlier format is converted when it is first asked for."""

    def __init__(self) -> None:
        self.stored: dict[str, bytes] = {}
        self._conversion: Conversion | None = None
        self._converted: dict[str, bytes] = {}

    def update(self, changes: dict[str, bytes], replaces_all: bool, conversion: Conversion | None) -> None:
        if replaces_all:
            self.stored = changes
        else:
            self.stored.update(changes)
        self._conversion = conversion
        self._converted = {}

    def get(self, user_id: str) -> bytes | None:
        stored = self.stored.get(user_id)
        if stored is None or self._conversion is None:
            return stored
        if user_id not in self._converted:
            (self._converted[user_id],) = converted_users(self._conversion, [user_id], [stored])
        return self._converted[user_id]


def describe(run: Snapshot, policy: str | None) -> Description:
    merged = run.settings["shards"] > 1 or run.settings["item_updates"] == "frozen"
    shape = Shape(run.encoding.item_features, run.encoding.user_features, merged, run.encoding.candidate_features)
    description = Description(_variant(run, policy), shape, run.encoding)
    description.check_layout(run)
    return description


def warn_if_undertrained(run: Snapshot, label: str, shared: np.ndarray, depth: int) -> None:
    """Of a model that a replay taught only a small part of its log. The user's code is `depth` calls above."""
    if learns_from_everything(run.settings):
        return
    limit = run.last.traits[label].reward_limit if label in run.last.traits else None
    events = pc.sum(run.read("progress", ["events"])["events"], min_count=0).as_py()
    learnt = int(shared["updates"][0])
    if learnt < _ENOUGH_SHARE * events and (limit is None or learnt < limit):
        options = training_options(run.settings["policies"][label], run.last.recipes[label])
        warnings.warn(
            f"{label} has learnt from {learnt:,} of the {events:,} events of {run.root}, as evaluation needs. "
            f"Before you serve it, train it on all of them: {training_command(options, run.log_root, run.root)}",
            stacklevel=depth + 1,
        )


def marks_from(run: Snapshot, segment: int) -> list[Mark]:
    """The rows of `progress` from this segment on, in order."""
    rows = run.read("progress", Mark._fields, pc.field("segment") >= segment)
    return [Mark(**row | {"erasures": row["erasures"] or 0}) for row in rows.sort_by("segment").to_pylist()]


def read_records(run: Snapshot, kind: str, label: str, after: int) -> dict[str, bytes]:
    """The current record of each "user" or "item" that changed in a segment later than `after`."""
    where = (pc.field("segment") > after) & (pc.field("policy") == label)
    records: dict[str, bytes] = {}
    columns = ["item_id", "state", "features"] if kind == "item" else ["user_id", "state"]
    for batch in map(without_retired, run.current(f"{kind}_state", columns, where)):  # Threads can rank between two.
        records.update(zip(batch[f"{kind}_id"].to_pylist(), batch["state"].to_pylist(), strict=True))
    return records


def read_on_trial(run: Snapshot, after: int, before: Iterable[str]) -> dict[str, None]:
    """The items that a live run has on trial, if it had those `before` after a segment."""
    items = open_table(run.root, "items") if run.last.log is None else None
    if items is None or "on_trial" not in items.schema.names:
        return {}
    return on_trial_after(items.to_table(TRIALS.names, (pc.field("segment") > after) & run.committed), before)


def read_whole(run: Snapshot, description: Description) -> tuple[bytes, dict[str, bytes], dict[str, bytes]]:
    """The shared record and those of all users and items, in today's format."""
    label = description.variant.label
    users = read_records(run, "user", label, BEFORE_ALL)
    if conversion := read_conversion(run, description):
        converted = converted_users(conversion, list(users), users.values())
        return conversion.shared, dict(zip(users, converted, strict=True)), conversion.items
    return read_shared(run, label) or b"", users, read_records(run, "item", label, BEFORE_ALL)


def read_conversion(run: Snapshot, description: Description) -> Conversion | None:
    """What restates the policy's records, if the commit has them in an earlier format."""
    label = description.variant.label
    if label not in outdated(run.settings):
        return None
    items = read_records(run, "item", label, BEFORE_ALL)
    return conversion_of(run.last, label, description.shape, read_shared(run, label) or b"", items)


def read_shared(run: Snapshot, label: str) -> bytes | None:
    """The shared record as of this commit, or None if no commit so far has stored one."""
    for where in (pc.field("segment") == run.last_segment, pc.field("segment") < run.last_segment):
        rows = run.scan("progress", ["segment", "shared_state"], where).to_table().drop_null()
        if len(rows):
            latest = rows.sort_by("segment")["shared_state"][-1].as_py()
            return {entry["policy"]: entry["state"] for entry in latest}.get(label)
    return None


def _variant(run: Snapshot, policy: str | None) -> Variant:
    stored = run.settings["policies"]
    servable = [label for label, own in stored.items() if own["type"] != FIXED] or list(stored)
    if policy is None and len(servable) > 1:
        raise BanditError(f"{run.root} has several policies; name one of: {', '.join(servable)}")
    label = servable[0] if policy is None else str(policy)
    if label not in stored:
        raise BanditError(f"{run.root} has no policy '{label}'; {suggestion(label, stored)}")
    if stored[label]["type"] == FIXED:
        raise BanditError(
            f"{label} is a fixed policy, of which {run.root} holds only the figures; serve your own model"
        )
    return Config.of_run(run.settings, [label]).variants()[0]


@contextmanager
def earlier_commit(run: Snapshot, label: str, segment: int) -> Iterator[tuple[Snapshot, bytes]]:
    """The run as of a segment, with the state of one policy; and that policy's shared record."""
    # A service that follows the latest commit need not wait for these imports.
    from banditlib.engines.embedded import EmbeddedEngine
    from banditlib.training.rebuild import rebuild

    roots = run.root, run.log_root
    if not all(is_local(root) or is_s3(root) for root in roots):
        raise BanditError(f"an earlier version is made without Spark, so copy {run.root} and its log to a local folder")
    engine = EmbeddedEngine(reads_s3=True)
    with tempfile.TemporaryDirectory(prefix="banditlib-version-") as folder:
        tables, log = map(engine.tables, roots)
        version = rebuild(engine, tables, log, segment, [label], engine.tables(folder))
        yield run.as_of(segment, {name: open_table(folder, name) for name in STATE_KEYS}), version.shared[label]
