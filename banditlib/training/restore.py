"""The commits that write all state anew: a rollback, and the first commit to a run of an earlier format.

Its marker makes such a commit count at once, and a job that is killed before then has changed nothing.
"""

import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial

import pyarrow as pa

from banditlib.core.encoding import Encoding
from banditlib.core.markers import FIXED, ProgressMarker, SegmentMarker, SharedState, StateBase
from banditlib.core.tally import Tally
from banditlib.core.tasks import Output, Rows
from banditlib.engines.base import Engine, StateScan
from banditlib.engines.outcome import Outcome
from banditlib.store.history import RunHistory
from banditlib.store.migrate.markers import outdated
from banditlib.store.migrate.state import Upgrade, upgraded
from banditlib.store.schemas import COPIED, STATE_KEYS, TASK_SCHEMAS
from banditlib.store.tables import Tables
from banditlib.store.tallies import tally_columns, total_of
from banditlib.training.checks import drop_undone_state, state_total, updates_in
from banditlib.training.rebuild import Version, rebuild
from banditlib.training.run import ending_commit
from banditlib.training.snapshots import copied_rows, keep_for_good


@contextmanager
def earlier_version(engine: Engine, run: Tables, log: Tables, last: ProgressMarker, segment: int) -> Iterator[Version]:
    """Fixed policies have no model to go back to, and their own may not be at hand."""
    labels = [label for label, stored in last.settings["policies"].items() if stored["type"] != FIXED]
    if outdated(last.settings):  # Learning the log again would not bring this model back.
        keep_for_good(engine, run, last)
    with run.scratch() as scratch:
        if labels:
            yield rebuild(engine, run, log, segment, labels, scratch)
        else:
            for name in STATE_KEYS:
                scratch.append(name, TASK_SCHEMAS[name].empty_table())
            yield Version(scratch, segment, {})


def restore(
    engine: Engine, run: Tables, last: ProgressMarker, rollback: SegmentMarker, version: Version
) -> ProgressMarker:
    """Commit the version, and return its marker. Once that is written, no earlier row of state counts."""
    started = time.monotonic()
    write_state(engine, run, version.state, version.segment, rollback.segment)

    segments = range(COPIED, version.segment + 1)
    user_events = state_total(engine, version.state, "user_state", segments, "events").column_sum
    item_updates = state_total(engine, version.state, "item_state", segments, "updates").column_sum
    base = StateBase(rollback.segment, user_events, retired_updates=updates_in(version.shared) - item_updates)
    # A fixed policy's record starts as zeros.
    shared = [SharedState(label, version.shared.get(label, bytes(len(now)))) for label, now in last.shared_state or ()]

    own = rollback.common_fields() | {"state_base": base, "starts": {}, "pairs": []}
    learnt = RunHistory(run)
    own |= tally_columns(rollback.segment, Tally(), total_of(learnt.stored, len(learnt)))
    marker = upgraded(learnt).model_copy(update=own)
    marker = ending_commit(marker, shared, 0, started)
    run.commit_progress({}, lambda: [marker])
    drop_undone_state(run, base)
    if version.is_converted:  # Made again from another snapshot, it would be another model.
        keep_for_good(engine, run, marker)
    return marker


def write_state(engine: Engine, run: Tables, source: Tables, last_segment: int, as_segment: int) -> None:
    """Append all current rows of the source's state tables."""
    for name in STATE_KEYS:
        scan = StateScan(source, name, last_segment, TASK_SCHEMAS[name].names, partial(copied_rows, name, as_segment))
        with engine.scan_state(scan, run) as outcome:
            run.append(name, outcome.rows(name))


def upgraded_copy(engine: Engine, run: Tables, last: ProgressMarker, encoding: Encoding, into: Tables) -> Version:
    first_segment = last.state_base.first_segment
    upgrade = Upgrade.of(run, "item_state", first_segment, last, encoding)
    into.uncompressed = run.uncompressed
    for name in STATE_KEYS:
        task = partial(_upgraded_rows, upgrade, name)
        scan = StateScan(run, name, last.segment, TASK_SCHEMAS[name].names, task, first_segment)
        with engine.scan_state(scan, into) as outcome:
            into.append(name, outcome.rows(name))
    return Version(into, last.segment, upgrade.shared)


def write_with_changes(engine: Engine, run: Tables, copy: Tables, segment: int, learnt: Outcome) -> None:
    """All of the copy's state, with what one more segment has made of it, becomes that segment's rows."""
    for name in STATE_KEYS:
        copy.append(name, learnt.rows(name))
    write_state(engine, run, copy, segment, segment)


def _upgraded_rows(upgrade: Upgrade, table: str, batches: Iterable[pa.RecordBatch]) -> Iterator[Output]:
    for batch in batches:
        yield Rows(table, 0, upgrade.rows(batch.cast(TASK_SCHEMAS[table])))
