"""Reading and checking a log: the tables `events`, `items` and `rejects`, made whole by a row in `segments`."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from banditlib.core.errors import BanditError
from banditlib.core.events import Items
from banditlib.core.markers import FIXED
from banditlib.store.arrays import to_matrix
from banditlib.store.blocks import decode_block
from banditlib.store.history import History, LogHistory, RunHistory
from banditlib.store.latest import latest_rows, without_retired
from banditlib.store.paths import normalise
from banditlib.store.schemas import EVENTS, ITEM_STATE, ITEMS, REJECTS
from banditlib.store.tables import Tables, restored_error

LOG_TABLES = {"events": EVENTS, "items": ITEMS, "rejects": REJECTS}
TRIALS = pa.schema(map(ITEMS.field, ("segment", "item_id", "on_trial")))
_CHECKED_SEGMENTS = 100
_EVENT_COUNTS = pa.schema({"segment": pa.int64(), "events": pa.int64()})


class SegmentItems(NamedTuple):
    """The items that one segment touches."""

    known: Items  # Those of earlier segments that it offers or changes, with their features before it.
    added: Items  # Its own rows of `items`.
    retired: pa.Array


class StartingRun(NamedTuple):
    tables: Tables
    markers: RunHistory

    def items(self) -> Items | None:
        """The features that its items have now, if it has any items."""
        last = self.markers.last
        schema = pa.schema(map(ITEM_STATE.field, ("segment", "policy", "item_id", "features")))
        rows = self.tables.collect("item_state", schema, last.state_base.first_segment, last.segment)
        policies = last.settings["policies"]
        # They all have the same features, but a rollback leaves a fixed policy without items.
        any_policy = min(policies, key=lambda label: policies[label]["type"] == FIXED)
        current = without_retired(latest_rows(rows.filter(pc.field("policy") == any_policy), "item_id"))
        if not len(current):
            return None
        return Items(current["item_id"].combine_chunks(), to_matrix(current["features"]))


def starting_run(tables_in: Callable[[str], Tables], start_from: str) -> StartingRun:
    tables = tables_in(normalise(start_from))
    markers = RunHistory(tables)
    if not markers:
        raise BanditError(f"start_from: {tables.root} is not a run, or its job has not committed anything yet")
    return StartingRun(tables, markers)


def read_items(log: Tables, last_segment: int, features: int = 1) -> tuple[Items, np.ndarray]:
    """The rows of `items` up to a segment, in order, and the segment of each. `features` is the width if there is none.

    An item has one more row for each change of its features. A row without any ends it, with all its earlier rows.
    """
    rows = log.collect("items", ITEMS, 0, last_segment).sort_by([("segment", "ascending"), ("item_id", "ascending")])
    if rows["features"].null_count:
        numbered = rows["item_id"].combine_chunks().dictionary_encode()
        item_of_row = numbered.indices.to_numpy()
        ends = np.flatnonzero(rows["features"].is_null().to_numpy())
        last_end = np.full(len(numbered.dictionary), -1)
        np.maximum.at(last_end, item_of_row[ends], ends)
        rows = rows.filter(np.arange(len(rows)) > last_end[item_of_row])
    if len(rows):  # A segment that changes the width stores every item again.
        widths = pc.list_value_length(rows["features"])
        rows = rows.filter(pc.equal(widths, widths[-1]))
    vectors = to_matrix(rows["features"]) if len(rows) else np.empty((0, features))
    return Items(rows["item_id"].combine_chunks(), vectors), rows["segment"].to_numpy()


def on_trial_after(rows: pa.Table, before: Iterable[str] = ()) -> dict[str, None]:
    """The items that are on trial once these rows of `items` are applied, oldest first."""
    on_trial = dict.fromkeys(before)
    concerned = pa.chunked_array([pa.array(on_trial, pa.string()), *rows["item_id"].filter(rows["on_trial"]).chunks])
    rows = rows.filter(pc.is_in(rows["item_id"], concerned.combine_chunks()))
    for row in rows.select(TRIALS.names).sort_by([("segment", "ascending"), ("item_id", "ascending")]).to_pylist():
        if row["on_trial"]:
            on_trial[row["item_id"]] = None
        else:
            on_trial.pop(row["item_id"], None)
    return on_trial


def read_on_trial(log: Tables, last_segment: int) -> dict[str, None]:
    return on_trial_after(log.collect("items", TRIALS, 0, last_segment))


def read_retired(log: Tables, segment: int) -> pa.Array:
    rows = log.collect("items", ITEMS, segment, segment)
    return rows["item_id"].filter(rows["features"].is_null()).combine_chunks().sort()


def read_only_pool(log: Tables, segment: int) -> pa.Array:
    """The ids in the pool of a segment whose events all have the same one."""
    events = decode_block(log.any_block(segment), None)
    return events.item_ids


def count_events(tables: Tables, name: str, segments: range) -> int:
    """The sum of a table's column `events`."""
    rows = tables.collect(name, _EVENT_COUNTS, segments.start, segments.stop - 1)
    return int(rows["events"].to_numpy().sum())


def recent_segments(history: History[Any]) -> range:
    """Those that a job checks as it resumes. A restored table lacks the last, and a live run has too many for all."""
    with_events = np.flatnonzero(history.column("events"))
    return range(int(with_events[-_CHECKED_SEGMENTS]) if len(with_events) > _CHECKED_SEGMENTS else 0, len(history))


def check_whole(log: Tables, history: LogHistory, segments: range | None = None) -> None:
    """Refuse a log whose events or items are not what its markers promise. `segments` limits that of the events."""
    segments = range(len(history)) if segments is None else segments
    if count_events(log, "events", segments) != history.column("events")[segments.start : segments.stop].sum():
        raise restored_error(log.root, "events", "segments")
    if log.count("items", last_segment=len(history) - 1) != history.column("items").sum():
        raise restored_error(log.root, "items", "segments")


def check_rejects(log: Tables, history: LogHistory) -> None:
    promised = history.totals.rejected
    if promised and log.count("rejects", last_segment=len(history) - 1) != promised:
        raise restored_error(log.root, "rejects", "segments")


def check_learnt_from(run: str, learnt: RunHistory, log: str, logged: LogHistory) -> None:
    """Refuse a log that does not begin with the segments that the run has learnt."""
    held = min(len(learnt), len(logged))
    differing = np.flatnonzero(learnt.column("checksum")[:held] != logged.column("checksum")[:held])
    if len(differing) or held < len(learnt):
        marker = learnt.marker(int(differing[0]) if len(differing) else held)
        raise BanditError(
            f"{run} has learnt from {marker.name}, which the log {log} does not hold in that place; "
            "use the same input or another --out"
        )


def check_events_kept(run: Tables, log: Tables, learnt: RunHistory) -> None:
    """Refuse to use a run's events unless its log still holds them."""
    logged = LogHistory(log)
    if not logged:
        raise log_is_gone(run.root, log.root)
    check_learnt_from(run.root, learnt, log.root, logged)
    check_whole(log, logged)


def log_is_gone(run: str, log: str) -> BanditError:
    return BanditError(f"the events of {run} were in the log {log}, which is no longer there or was replaced")
