"""Erasing people. Several tables must change together, so the plan is stored first, as a journal.

Each step can be taken again. After a kill, whichever job next writes to the folder takes them all before its own work.
"""

import logging
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import ValidationError

from banditlib.core.errors import BanditError
from banditlib.store.blocks import encode_block
from banditlib.store.direct import DirectTables
from banditlib.store.erasing.markers import edited_markers
from banditlib.store.erasing.people import People, is_in
from banditlib.store.erasing.plan import Changes, Erasure, plan_erasure
from banditlib.store.erasing.traffic import erase_from_traffic
from banditlib.store.history import LogHistory, RunHistory
from banditlib.store.schemas import JOURNAL, PROGRESS, SEGMENTS, SNAPSHOTS, SNAPSHOTS_OF
from banditlib.store.tables import Tables

ERASED = "(erased)"

logger = logging.getLogger(__name__)


def erase(tables: Tables, user_ids: Sequence[str]) -> dict[str, int]:
    """Return how many `users`, `events`, `messages` and `rejects` it has found."""
    if not isinstance(tables, DirectTables):
        raise BanditError(f"erase needs plain tables in a local folder or on S3; copy {tables.root} to one")
    erasure = plan_erasure(tables, user_ids)
    people = erasure.people
    found = erasure.found | {
        "messages": sum(int(people.in_messages(rows).sum()) for rows in tables.read_all("messages")),
        "rejects": sum(int(people.in_rejects(rows).sum()) for rows in tables.read_all("rejects")),
    }
    tables.write_file(JOURNAL, erasure.model_dump_json().encode())
    _apply(tables, erasure)
    return found


def finish(tables: DirectTables, journal: bytes) -> None:
    try:
        erasure = Erasure.model_validate_json(journal)
    except ValidationError:  # It was cut short, and so nothing was changed.
        tables.storage.delete([f"{tables.root}/{JOURNAL}"])
        return
    logger.warning("Finishing an erasure in %s that was interrupted", tables.root)
    _apply(tables, erasure)


def _apply(tables: DirectTables, erasure: Erasure) -> None:
    people, learnt = erasure.people, RunHistory(tables)
    if learnt and learnt.last.settings["learn_from"] == "all":
        tables.uncompressed.add("user_state")
    edits: dict[str, Callable[[People, pa.Table], pa.Table | None]] = {
        "user_state": _without_users,
        "user_snapshots": _without_users,
        "events": _without_events,
        "messages": _without_messages,
        "rejects": _with_blank_rejects,
        "arm_sums": _with_other_units,
        "breakdowns": _with_other_slices,
    }
    for name in filter(tables.exists, edits):
        tables.edit(name, partial(edits[name], people))
    _recount_snapshots(tables)

    segments = erasure.segments
    for segment, change in _recounted_messages(tables).items():
        segments = segments | {segment: segments.get(segment, {}) | change}
    has_slices = bool(learnt and learnt.last.settings["slices"])
    for name, schema, changes in (("segments", SEGMENTS, segments), ("progress", PROGRESS, erasure.progress)):
        if tables.exists(name):
            tables.convert_markers(name)
            tables.append(name, schema.empty_table())  # It so gains any column that it lacks.
            tables.edit(name, partial(edited_markers, people, changes, has_slices and name == "progress"))

    for name in [*edits, "segments", "progress"]:
        tables.purge(name)
    erase_from_traffic(erasure.folders, people)
    tables.flush()
    tables.storage.delete([f"{tables.root}/{JOURNAL}"])


def _without(rows: pa.Table, is_theirs: np.ndarray) -> pa.Table | None:
    return rows.filter(~is_theirs) if is_theirs.any() else None


def _replaced(rows: pa.Table, **columns: pa.Array | pa.ChunkedArray) -> pa.Table:
    return pa.table([columns.get(name, rows[name]) for name in rows.column_names], schema=rows.schema)


def _without_users(people: People, rows: pa.Table) -> pa.Table | None:
    return _without(rows, people.among(rows["user_id"]))


def _without_messages(people: People, rows: pa.Table) -> pa.Table | None:
    return _without(rows, people.in_messages(rows))


def _without_events(people: People, rows: pa.Table) -> pa.Table | None:
    is_changed, others = np.zeros(len(rows), bool), []
    for place, events, is_theirs in people.in_blocks(rows):
        is_changed[place] = True
        if not is_theirs.all():
            kept = events.take(np.flatnonzero(~is_theirs))
            block, context = encode_block(kept)
            count = 0 if kept.are_late_rewards else len(kept)
            others.append(
                rows[place : place + 1].to_pylist()[0] | {"events": count, "block": block, "context": context}
            )
    if not is_changed.any():
        return None
    return pa.concat_tables([rows.filter(~is_changed), pa.Table.from_pylist(others, rows.schema)])


def _with_blank_rejects(people: People, rows: pa.Table) -> pa.Table | None:
    """Each keeps its place and its reason, so the counts still agree."""
    is_theirs = people.in_rejects(rows) & ~is_in(rows["text"], pa.array([ERASED]))
    if not is_theirs.any():
        return None
    return _replaced(
        rows, text=pc.if_else(is_theirs, ERASED, rows["text"]), detail=pc.if_else(is_theirs, "", rows["detail"])
    )


def _with_other_units(people: People, rows: pa.Table) -> pa.Table | None:
    places = pc.index_in(rows["unit"], pa.array(list(people.units), pa.string()))
    if places.null_count == len(places):
        return None
    return _replaced(rows, unit=pc.coalesce(pa.array(list(people.units.values())).take(places), rows["unit"]))


def _with_other_slices(people: People, rows: pa.Table) -> pa.Table | None:
    if not people.among(rows["slice_value"]).any():
        return None
    values = map(people.alias_of, rows["slice_value"].to_pylist(), rows["slice_column"].to_pylist())
    return _replaced(rows, slice_value=pa.array(values, pa.string()))


def _recount_snapshots(tables: DirectTables) -> None:
    if snapshots := tables.collect("snapshots", SNAPSHOTS).to_pylist():
        for one in snapshots:
            one["rows"] = sum(tables.count(name, one["segment"], one["segment"]) for name in SNAPSHOTS_OF.values())
        tables.overwrite("snapshots", pa.Table.from_pylist(snapshots, SNAPSHOTS))


def _recounted_messages(tables: DirectTables) -> Changes:
    """A job checks the table by the count in the last marker."""
    logged = LogHistory(tables)
    position = logged.last.stream if logged else None
    if position is None or not position.messages:
        return {}
    count = tables.count("messages", position.messages_segment, position.messages_segment)
    return {logged.last.segment: {"stream": position.model_copy(update={"messages": count}).model_dump_json()}}
