"""What an erasure will change, worked out before anything is."""

import math
import secrets
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from banditlib.compiled.draws import text_keys
from banditlib.core.errors import BanditError
from banditlib.core.markers import SegmentMarker
from banditlib.core.messages import UNIT_BYTES, ABTest, unit_of
from banditlib.core.notices import Code
from banditlib.core.settings import Stored
from banditlib.formats.table.ids import whole_id
from banditlib.store.direct import DirectTables
from banditlib.store.erasing.people import TELLING_LENGTH, People, is_in
from banditlib.store.erasing.traffic import event_ids_in_traffic, source_folders
from banditlib.store.history import LogHistory, RunHistory
from banditlib.store.latest import latest_rows
from banditlib.store.schemas import MESSAGES, USER_STATE

Changes = dict[int, dict[str, Any]]  # By segment and column, a marker's new value.


class Erasure(Stored):
    """Its values are final ones and not differences, so it can be applied again after a kill."""

    people: People
    segments: Changes
    progress: Changes
    folders: list[str]  # In which a service may have left their records.
    found: dict[str, int]  # How many `users` have a model, and how many `events` they have.


def plan_erasure(tables: DirectTables, user_ids: Sequence[str]) -> Erasure:
    logged, learnt = LogHistory(tables), RunHistory(tables)
    encoding = (logged or learnt).encoding
    if encoding.centres is not None:
        raise BanditError(f"{tables.root} has no user ids: its visitors are grouped into clusters by their features")
    ids = map(whole_id, user_ids) if encoding.whole_ids else user_ids
    settings = (logged.first.settings if logged else None) or {}
    people = People(
        aliases={user_id: f"erased-{secrets.token_hex(4)}" for user_id in ids},
        user_column=settings.get("table", {}).get("user_id") or "user_id",
    )
    folders = source_folders(tables.root, settings)
    event_ids = _event_ids(tables, people) | event_ids_in_traffic(folders, people)
    people = people.model_copy(update={"event_ids": tuple(sorted(event_ids)), "units": _units(logged, people)})

    segments, events = _segments_without(tables, logged, people)
    progress, users = _progress_without(tables, learnt, people) if learnt else ({}, 0)
    found = {"users": users, "events": events}
    return Erasure(people=people, segments=segments, progress=progress, folders=folders, found=found)


def starting_runs(learnt: RunHistory) -> list[str]:
    starts = {recipe.run.get("start_from") for recipe in learnt.last.recipes.values()} if learnt else set()
    return sorted(filter(None, starts))


def _event_ids(tables: DirectTables, people: People) -> set[str]:
    """Those of their impressions, and of lone rewards whose id was made from one of theirs."""
    rows = tables.collect("messages", pa.schema(map(MESSAGES.field, ("user_id", "event_id", "is_reward"))))
    ids, is_reward = rows["event_id"], rows["is_reward"].to_numpy()
    is_lone = is_reward & ~is_in(ids, ids.filter(~is_reward).combine_chunks().cast(pa.string()))
    is_theirs = people.among(rows["user_id"]) | (is_lone & people.named_in(ids, TELLING_LENGTH))
    return set(ids.filter(is_theirs).drop_null().to_pylist())


def _units(logged: LogHistory, people: People) -> dict[str, str]:
    tests = map(ABTest.parse, logged.noticed(Code.AB_DECISIONS)["subject"].unique().to_pylist()) if logged else ()
    return {
        unit_of(test.name, user_id).hex(): secrets.token_hex(UNIT_BYTES)
        for test in filter(None, tests)
        for user_id in people.aliases
    }


def _segments_without(tables: DirectTables, logged: LogHistory, people: People) -> tuple[Changes, int]:
    """And how many events go."""
    losses: dict[int, Counter[str]] = defaultdict(Counter)
    for rows in tables.read_all("events"):
        for place, events, is_theirs in people.in_blocks(rows):
            theirs = events.take(np.flatnonzero(is_theirs))
            weights = np.ones(len(theirs)) if theirs.weights is None else theirs.weights
            lost: dict[str, Any] = {"events": len(theirs), "weight": weights.sum(), "reward": weights @ theirs.reward}
            if theirs.are_late_rewards:
                lost = {"late": len(theirs), "reward": math.fsum(theirs.reward - theirs.as_earlier().reward)}
            losses[rows["segment"][place].as_py()].update(lost)
    markers = logged.markers([segment for segment in losses if segment < len(logged)])
    changes = {marker.segment: _after(marker, losses[marker.segment]) for marker in markers}
    return changes, sum(losses[segment]["events"] for segment in changes)


def _after(marker: SegmentMarker, lost: Counter[str]) -> dict[str, Any]:
    return {
        "events": marker.events - lost["events"],
        "erased": marker.erased + lost["events"],
        "logged_reward": float(marker.logged_reward - lost["reward"]),
        "event_weight": marker.event_weight and float(marker.event_weight - lost["weight"]),
        # While any is left, this is also the number of their positions.
        "late_rewards": marker.late_rewards if lost["late"] < marker.late_rewards else 0,
    }


def _progress_without(tables: DirectTables, learnt: RunHistory, people: People) -> tuple[Changes, int]:
    """And how many users go. A job checks that the users' events add up, so the last marker must know of theirs."""
    last, base = learnt.last, learnt.last.state_base
    columns = pa.schema(map(USER_STATE.field, ("segment", "policy", "user_id", "events")))
    rows = tables.collect("user_state", columns, base.first_segment, last.segment)
    theirs = latest_rows(rows.filter(people.among(rows["user_id"])), "user_id")
    base = base._replace(user_events=base.user_events - pc.sum(theirs["events"], min_count=0).as_py())
    change: dict[str, Any] = {"state_base": base._asdict(), "erasures": last.erasures + 1}
    if starting_runs(learnt):  # A rollback may copy that model again, and must leave them out.
        change["erased_keys"] = sorted({*(last.erased_keys or ()), *text_keys(people.ids).view(np.int64).tolist()})
    return {last.segment: change}, len(theirs["user_id"].unique())
