"""Learning a log's new segments: dividing them into commits, and each commit among tasks."""

import threading
import time
from collections.abc import Iterator, Sequence
from datetime import timedelta

from banditlib.backends.base import Backend
from banditlib.backends.learning import Division, Learning
from banditlib.config import Config
from banditlib.core.encoding import Encoding
from banditlib.core.markers import Marker, SegmentMarker, Totals
from banditlib.core.progress import Progress
from banditlib.engine.plan import Plan, Segment
from banditlib.engine.records import Records
from banditlib.jobs.ingestion.summary import EPOCH
from banditlib.jobs.learning.identity import inheriting
from banditlib.jobs.learning.items import commit_items
from banditlib.jobs.learning.run import RunWriter
from banditlib.jobs.learning.start import copy_model, starting_run
from banditlib.jobs.learning.task import LearningTask
from banditlib.jobs.learning.upkeep import Upkeep
from banditlib.jobs.widths import check_reward_model
from banditlib.store.layouts import check_layout
from banditlib.store.log import LOG_TABLES
from banditlib.store.schemas import ITEM_STATE, RUN_TABLES, STATE_KEYS
from banditlib.store.state_rows import saved_state
from banditlib.store.tables import Tables

_EVENTS_PER_TASK = 250_000  # Below this, starting a second task costs more than it saves.


class Trainer:
    def __init__(self, backend: Backend, run: Tables, log: Tables, config: Config, show_progress: bool = False) -> None:
        self._backend = backend
        self._run = run
        self._log = log
        self._show_progress = show_progress
        self._writer = RunWriter(backend, run, log, config)
        self._config = self._writer.config
        self._first_with_events: Marker | None = self._writer.first_with_events
        own_log = [*LOG_TABLES, "segments", "messages", "event_keys", "position_sums"] if log is run else []
        self._upkeep = Upkeep(backend, run, [*RUN_TABLES, "progress", "breakdowns", *own_log], config)

    @property
    def totals(self) -> Totals:
        return self._writer.totals

    def catch_up(self, stop: threading.Event | None = None, started: float | None = None) -> None:
        """Learn the segments that `progress` has not reached. So a micro-batch that is repeated learns nothing.

        `stop` ends it between two commits. `started` is when work on the first of them began, if that was earlier.
        """
        pending = self._log.segments(self._writer.next_segment)
        if not pending:
            return
        plan = self._plan(pending)
        done = 0
        with Progress("Learning", _events(pending), "events", self._show_progress) as bar:
            for segments in _commits(pending, self._config.commit_events):
                if stop is not None and stop.is_set():
                    return
                self._learn(plan, segments, bar, started or time.monotonic())
                started = None
                done += _events(segments)
                bar.reach(done)
                self._upkeep.after(self._writer.commits, segments[-1].segment)

    def compact(self) -> None:
        """Leave one row for each user and item."""
        commits = self._writer.commits
        if commits > 1 or (commits and self._config.start_from):
            for name in STATE_KEYS:
                self._upkeep.drop_replaced_state(name, self._writer.next_segment - 1)

    def _plan(self, pending: Sequence[SegmentMarker]) -> Plan:
        if self._first_with_events is None:
            self._first_with_events = next((marker for marker in pending if marker.events), None)
        encoding = self._encoding(pending)
        check_reward_model(self._config, encoding)
        self._writer.asking.follow(pending)
        questions = self._writer.asking.questions()
        if self._writer.last is None:
            self._config = self._settled_for_new_run(encoding, pending[0])
            self._writer.config = self._config
        first_segment = _for_engine(self._first_with_events or pending[0])
        return Plan(self._config, encoding.item_features, encoding.user_features, first_segment, questions=questions)

    def _settled_for_new_run(self, encoding: Encoding, first: SegmentMarker) -> Config:
        config = self._config
        if config.start_from:
            source = starting_run(self._backend, config.start_from)
            return inheriting(source.tables.root, source.markers[-1].settings, config)
        return config.sized(config.shape(encoding.item_features, encoding.user_features), first.items)

    def _encoding(self, pending: Sequence[SegmentMarker]) -> Encoding:
        encoding = (self._writer.first or pending[0]).encoding
        assert encoding is not None
        return encoding

    def _learn(self, plan: Plan, segments: Sequence[SegmentMarker], bar: Progress, started: float) -> None:
        variants = self._config.variants()
        records = {one.label: Records.of(one.policy, plan.shape, one.models_context) for one in variants}
        shared = self._shared_records(segments, records)
        events = _events(segments)
        learning = Learning(
            task=self._task(plan, segments, shared, records),
            division=Division(self._config.shards, self._count_tasks(events * len(variants))),
            log=self._log,
            run=self._run,
            segments=range(segments[0].segment, segments[-1].segment + 1),
            events=events,
            uses_context=any(variant.policy.uses_context or variant.models_context for variant in variants),
            user_bytes={label: records[label].user.itemsize for label in shared},
            few_users=self._config.start_from is not None or events < self.totals.events / 10,
        )
        with (
            self._backend.described(f"Learning through {segments[-1].name}: {self.totals.plus(segments)}"),
            self._backend.learn(learning, bar.advance) as outcome,
        ):
            self._writer.commit(segments, outcome, records, plan.questions, started)

    def _shared_records(self, segments: Sequence[SegmentMarker], records: dict[str, Records]) -> dict[str, bytes]:
        """By policy, from the last commit or from `start_from`. Empty if the run starts from nothing."""
        last = self._writer.last
        if last is not None:
            for label, own in records.items():
                check_layout(self._run.root, last.settings, label, own)
            return dict(last.shared_state or ())
        if self._config.start_from:
            return copy_model(self._backend, self._run, self._config, self._encoding(segments), records)
        return {}

    def _task(
        self, plan: Plan, segments: Sequence[SegmentMarker], shared: dict[str, bytes], records: dict[str, Records]
    ) -> LearningTask:
        stored_items = self._run.collect("item_state", ITEM_STATE)
        items, item_segments, changes = commit_items(self._log, segments, plan.item_features, stored_items)
        saved = saved_state(items, stored_items, shared, records)
        return LearningTask(plan, list(map(_for_engine, segments)), items, item_segments, changes, saved)

    def _count_tasks(self, work: int) -> int:
        """The tasks wait for each other, so there are never more than can run at once."""
        wanted = self._config.tasks or work // _EVENTS_PER_TASK
        return max(1, min(wanted, self._config.shards, self._backend.slots))


def _commits(pending: Sequence[SegmentMarker], most_events: int) -> Iterator[list[SegmentMarker]]:
    """Whole segments, up to `most_events` in each commit unless one segment has more."""
    segments: list[SegmentMarker] = []
    events = 0
    for marker in pending:
        if segments and events + marker.events > most_events:
            yield segments
            segments, events = [], 0
        segments.append(marker)
        events += marker.events
    yield segments


def _events(segments: Sequence[SegmentMarker]) -> int:
    return sum(marker.events for marker in segments)


def _for_engine(marker: Marker) -> Segment:
    if marker.first_time is None or marker.min_propensity is None or marker.max_propensity is None:
        return Segment(marker.segment, 0, 0, 1.0, 1.0)
    first_time = (marker.first_time - EPOCH) // timedelta(microseconds=1)
    propensities = marker.min_propensity, marker.max_propensity
    positions = marker.profile.positions if isinstance(marker, SegmentMarker) else ()
    return Segment(marker.segment, marker.events, first_time, *propensities, positions)
