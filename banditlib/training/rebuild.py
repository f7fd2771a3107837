"""Making the model of any segment again, from the nearest snapshot and the events after it."""

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from banditlib.config import Config
from banditlib.core.errors import BanditError
from banditlib.core.markers import StateBase
from banditlib.core.tasks import Output
from banditlib.core.training import learns_from_everything
from banditlib.engines.base import Engine, StateScan
from banditlib.learning.plan import Plan
from banditlib.learning.records import Records
from banditlib.store.history import LogHistory, RunHistory
from banditlib.store.layouts import check_layout
from banditlib.store.log import check_learnt_from, count_events, log_is_gone
from banditlib.store.migrate.markers import outdated
from banditlib.store.migrate.state import Upgrade
from banditlib.store.schemas import COPIED, SNAPSHOTS_OF, STATE_KEYS, TASK_SCHEMAS
from banditlib.store.state_rows import of_policies
from banditlib.store.tables import Tables, restored_error
from banditlib.training.checks import drop_undone_state, stored_config, updates_in
from banditlib.training.commit import Commit, for_engine, in_commits, records_of
from banditlib.training.restating import restate_state
from banditlib.training.snapshots import copied_rows, count_rows, kept_snapshots
from banditlib.training.start import copy_model
from banditlib.training.task import Merged

logger = logging.getLogger(__name__)


class Version(NamedTuple):
    state: Tables  # It has `user_state` and `item_state`.
    segment: int
    shared: dict[str, bytes]  # By policy.
    is_converted: bool = False  # Whether it stands for a model of an earlier format version.


def lineage(segment: int, rollbacks: Mapping[int, int]) -> list[int]:
    """The segments that a segment's model comes from, in order: all up to it, less those that rollbacks undid."""
    found = []
    while segment >= 0:
        found.append(segment)
        segment = rollbacks.get(segment, segment - 1)
    return found[::-1]


def rebuild(engine: Engine, run: Tables, log: Tables, segment: int, labels: Sequence[str], into: Tables) -> Version:
    """The state that these policies had after a segment which the run has learnt. Nothing in the run changes."""
    learnt, logged = RunHistory(run), LogHistory(log)
    if not logged:
        raise log_is_gone(run.root, log.root)
    check_learnt_from(run.root, learnt, log.root, logged)
    settings, config = learnt.last.settings, stored_config(learnt.last, labels)
    first_segment = for_engine(learnt.first_with_events or learnt.first)

    def plan_at(number: int) -> Plan:
        return Plan.of(config, learnt.encoding_at(number), first_segment)

    for label, own in records_of(plan_at(len(learnt) - 1)).items():
        check_layout(run.root, learnt.last, label, own)

    rollbacks = learnt.rollbacks()
    ancestors = lineage(segment, rollbacks)
    kept = {one.segment: one for one in kept_snapshots(run)}
    snapshot = max(kept.keys() & ancestors, default=-1)
    into.uncompressed = run.uncompressed
    if snapshot >= 0:
        shared = _from_snapshot(engine, run, snapshot, labels, into, learnt)
        if count_rows(run, snapshot) != kept[snapshot].rows:  # Afterwards, since a job may have dropped it meanwhile.
            raise BanditError(
                f"the snapshot of segment {snapshot} of {run.root} is not whole; try again, or if its tables were "
                "restored or edited, delete snapshots, user_snapshots and item_snapshots"
            )
    else:
        shared = _from_start(engine, run, config, segment, records_of(plan_at(0)), into, learnt)

    markers = logged.markers([one for one in ancestors if one > snapshot])
    if events := sum(one.events for one in markers):
        logger.info("Learning %s events again, for segment %d", f"{events:,}", segment)
    for segments in in_commits(markers, config.commit_events):
        first = segments[0]
        if first.revises:
            old = learnt.encoding_at(first.segment - 1)
            shared = restate_state(engine, into, COPIED, Upgrade(shared, {}), config, old, log, first)
            drop_undone_state(into, StateBase(first.segment))
        elif first.rollback_to is None:
            plan = plan_at(first.segment)
            shared = _learn(engine, Commit(plan, log, into, segments, shared, records_of(plan)))

    marker = learnt.marker(segment)
    converted = outdated(marker.settings)
    # A converted policy that learns only its matches has other ones than it had then.
    unlike = () if learns_from_everything(settings) else converted
    stored = {label: record for label, record in marker.shared_state or () if label in labels and label not in unlike}
    lacks_events = any(one.erased for one in markers) or learnt.last.erasures
    if not lacks_events and updates_in(stored) != updates_in({label: shared[label] for label in stored}):
        raise _start_is_gone(run, segment)
    return Version(into, segment, shared, bool(converted))


def _from_snapshot(
    engine: Engine, run: Tables, snapshot: int, labels: Sequence[str], into: Tables, learnt: RunHistory
) -> dict[str, bytes]:
    for copy in SNAPSHOTS_OF.values():
        if not run.exists(copy):
            raise restored_error(run.root, copy, "snapshots")
    upgrade = Upgrade.of(run, SNAPSHOTS_OF["item_state"], snapshot, learnt.marker(snapshot), learnt.encoding_at(0))
    for name, copy in SNAPSHOTS_OF.items():
        task = partial(_rows_of, upgrade, name, snapshot, labels)
        scan = StateScan(run, copy, snapshot, TASK_SCHEMAS[name].names, task, first_segment=snapshot)
        with engine.scan_state(scan, into) as outcome:
            into.append(name, outcome.rows(name))
    return {label: record for label, record in upgrade.shared.items() if label in labels}


def _rows_of(
    upgrade: Upgrade, table: str, segment: int, labels: Sequence[str], batches: Iterable[pa.RecordBatch]
) -> Iterator[Output]:
    return copied_rows(table, segment, (upgrade.rows(of_policies(batch, labels)) for batch in batches))


def _from_start(
    engine: Engine,
    run: Tables,
    config: Config,
    segment: int,
    records: Mapping[str, Records],
    into: Tables,
    learnt: RunHistory,
) -> dict[str, bytes]:
    if not config.start_from:
        for name in STATE_KEYS:
            into.append(name, TASK_SCHEMAS[name].empty_table())
        return {}
    starts = learnt.first.starts
    if not starts and learnt.marker(segment).shared_state is None:  # Nothing would show that it has moved on.
        raise _start_is_gone(run, segment)
    erased = pc.list_flatten(learnt.stored("erased_keys")).to_pylist()
    copied = copy_model(engine, into, config, learnt.encoding_at(0), records, erased)
    if starts and not copied.digests.items() <= starts.items():
        raise _start_is_gone(run, segment)
    return copied.shared


def _learn(engine: Engine, commit: Commit) -> dict[str, bytes]:
    learning = commit.learning(engine.slots, few_users=True)
    if count_events(commit.log, "events", learning.segments) != learning.events:
        raise restored_error(commit.log.root, "events", "segments")
    with engine.learn(learning, lambda events: None) as outcome:
        for name in STATE_KEYS:
            commit.state.append(name, outcome.rows(name))
        (merged,) = outcome.results(Merged)
    return dict(merged.shared_state)


def _start_is_gone(run: Tables, segment: int) -> BanditError:
    kept = kept_snapshots(run)
    reach = f"; its snapshots reach back to segment {kept[0].segment}" if kept else ""
    return BanditError(
        f"segment {segment} of {run.root} cannot be made again, because the model that it started from is gone or "
        f"has moved on{reach}"
    )
