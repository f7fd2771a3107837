"""The commits that write all state anew: a rollback, a new encoding, and the first to a run of an earlier format.

Its marker makes such a commit count at once, and a job that is killed before then has changed nothing.
"""

import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import pyarrow as pa

from banditlib.config import Config
from banditlib.core.encoding import Encoding
from banditlib.core.markers import FIXED, ProgressMarker, SegmentMarker, SharedState, StateBase
from banditlib.core.tally import Tally
from banditlib.core.tasks import Output, Rows
from banditlib.engines.base import Engine, StateScan
from banditlib.engines.outcome import Outcome
from banditlib.learning.records import Records
from banditlib.policies.base import Policy
from banditlib.store.history import RunHistory
from banditlib.store.layouts import fingerprint
from banditlib.store.migrate.markers import outdated
from banditlib.store.migrate.state import Upgrade, upgraded
from banditlib.store.schemas import STATE_KEYS, TASK_SCHEMAS
from banditlib.store.tables import Tables
from banditlib.store.tallies import tally_columns, total_of
from banditlib.training.checks import drop_undone_state, state_total, updates_in
from banditlib.training.rebuild import Version, rebuild
from banditlib.training.restating import restate_state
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
    marker = _commit_marker(engine, run, last, rollback, version.shared, started)
    if version.is_converted:  # Made again from another snapshot, it would be another model.
        keep_for_good(engine, run, marker)
    return marker


def commit_revision(
    engine: Engine, run: Tables, log: Tables, config: Config, last: ProgressMarker, old: Encoding, marker: SegmentMarker
) -> ProgressMarker:
    started, first_segment = time.monotonic(), last.state_base.first_segment
    if outdated(last.settings):
        keep_for_good(engine, run, last)
    upgrade = Upgrade.of(run, "item_state", first_segment, last, old)
    shared = restate_state(engine, run, first_segment, upgrade, config, old, log, marker)
    return _commit_marker(engine, run, last, marker, shared, started)


def _commit_marker(
    engine: Engine, run: Tables, last: ProgressMarker, segment: SegmentMarker, shared: dict[str, bytes], started: float
) -> ProgressMarker:
    """For a segment whose rows are all of the state."""
    own_rows = range(segment.segment, segment.segment + 1)
    user_events = state_total(engine, run, "user_state", own_rows, "events").column_sum
    item_updates = state_total(engine, run, "item_state", own_rows, "updates").column_sum
    base = StateBase(segment.segment, user_events, retired_updates=updates_in(shared) - item_updates)

    learnt = RunHistory(run)
    marker = upgraded(learnt)
    sizes = {label: len(record) for label, record in last.shared_state or ()}
    own = segment.common_fields() | {"state_base": base, "starts": {}, "pairs": []}
    own |= tally_columns(segment.segment, Tally(), total_of(learnt.stored, len(learnt)))
    if segment.encoding:
        records = _records(marker.settings, segment.encoding)
        own["layouts"] = {label: fingerprint(one) for label, one in records.items()}
        sizes = {label: records[label].shared.itemsize for label in sizes}
    states = [
        SharedState(label, shared.get(label, bytes(size))) for label, size in sizes.items()
    ]  # Or a fixed policy's.
    marker = ending_commit(marker.model_copy(update=own), states, 0, started)
    run.commit_progress({}, lambda: [marker])
    drop_undone_state(run, base)
    return marker


def _records(settings: Mapping[str, Any], encoding: Encoding) -> dict[str, Records]:
    """A fixed policy has no fields of its own, and its model may not be at hand."""
    learners = [label for label, stored in settings["policies"].items() if stored["type"] != FIXED]
    config = Config.of_run(settings, learners)
    policies = {variant.label: variant.policy for variant in config.variants()}
    shape, models_context = config.shape_of(encoding), config.reward_model == "context"
    return {label: Records.of(policies.get(label, Policy()), shape, models_context) for label in settings["policies"]}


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
