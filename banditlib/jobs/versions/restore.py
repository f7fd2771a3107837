"""Learning a segment that rolls back: the earlier model's state becomes that segment's rows."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from banditlib.backends.base import Backend, StateScan
from banditlib.core.markers import (
    ProgressMarker,
    SegmentMarker,
    SharedState,
    StateBase,
)
from banditlib.core.traits import FIXED
from banditlib.jobs.learning.integrity import drop_undone_state, updates_in
from banditlib.jobs.learning.run import ending_commit
from banditlib.jobs.learning.state_totals import state_total
from banditlib.jobs.versions.rebuild import Version, rebuild
from banditlib.jobs.versions.snapshots import copied_rows, keep_for_good
from banditlib.store.history import RunHistory
from banditlib.store.migrate.markers import outdated
from banditlib.store.migrate.state import upgraded
from banditlib.store.schemas import COPIED, STATE_KEYS, TASK_SCHEMAS
from banditlib.store.tables import Tables


@contextmanager
def earlier_version(
    backend: Backend, run: Tables, log: Tables, last: ProgressMarker, segment: int
) -> Iterator[Version]:
    """Fixed policies have no model to go back to, and their own may not be at hand."""
    labels = [label for label, stored in last.settings["policies"].items() if stored["type"] != FIXED]
    if outdated(last.settings):  # Learning the log again would not bring this model back.
        keep_for_good(backend, run, last)
    with run.scratch() as scratch:
        if labels:
            yield rebuild(backend, run, log, segment, labels, scratch)
        else:
            for name in STATE_KEYS:
                scratch.append(name, TASK_SCHEMAS[name].empty_table())
            yield Version(scratch, segment, {})


def restore(
    backend: Backend, run: Tables, last: ProgressMarker, rollback: SegmentMarker, version: Version
) -> ProgressMarker:
    """Commit the version, and return its marker. Once that is written, no earlier row of state counts."""
    started = time.monotonic()
    write_state(backend, run, version.state, version.segment, rollback.segment)

    segments = range(COPIED, version.segment + 1)
    user_events = state_total(backend, version.state, "user_state", segments, "events").column_sum
    item_updates = state_total(backend, version.state, "item_state", segments, "updates").column_sum
    base = StateBase(rollback.segment, user_events, retired_updates=updates_in(version.shared) - item_updates)
    # A fixed policy's record starts as zeros.
    shared = [SharedState(label, version.shared.get(label, bytes(len(now)))) for label, now in last.shared_state or ()]

    own = rollback.common_fields() | {"state_base": base, "starts": {}, "pairs": []}
    marker = upgraded(RunHistory(run)).model_copy(update=own)
    marker = ending_commit(marker, shared, 0, started)
    run.commit_progress({}, lambda: [marker])
    drop_undone_state(run, base)
    if version.is_converted:  # Made again from another snapshot, it would be another model.
        keep_for_good(backend, run, marker)
    return marker


def write_state(backend: Backend, run: Tables, source: Tables, last_segment: int, as_segment: int) -> None:
    """Append all current rows of the source's state tables."""
    for name in STATE_KEYS:
        scan = StateScan(source, name, last_segment, TASK_SCHEMAS[name].names, partial(copied_rows, name, as_segment))
        with backend.scan_state(scan, run) as outcome:
            run.append(name, outcome.rows(name))
