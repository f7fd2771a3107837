"""Learning a log's new segments, one commit after another."""

import logging
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from banditlib.config import Config
from banditlib.core.console import Progress
from banditlib.core.encoding import Encoding
from banditlib.core.markers import FORMAT_VERSION, SegmentMarker, Totals
from banditlib.engines.base import Engine
from banditlib.ingestion.needs import check_reward_model
from banditlib.learning.effects import some_centres
from banditlib.learning.plan import Plan
from banditlib.learning.records import Records
from banditlib.store.layouts import check_layout
from banditlib.store.log import LOG_TABLES, SegmentItems, starting_run
from banditlib.store.migrate.markers import outdated
from banditlib.store.schemas import COPIED, RUN_TABLES, STATE_KEYS
from banditlib.store.tables import Tables
from banditlib.training.checks import drop_undone_state, state_total
from banditlib.training.commit import Commit, for_engine, in_commits, records_of
from banditlib.training.restore import commit_revision, earlier_version, restore, upgraded_copy, write_with_changes
from banditlib.training.run import RunWriter
from banditlib.training.snapshots import keep_for_good
from banditlib.training.start import CopiedModel, copy_model
from banditlib.training.upkeep import Chores, Upkeep

_OWN_LOG = [*LOG_TABLES, "segments", "messages", "event_keys", "position_sums", "sightings", "arm_sums"]

logger = logging.getLogger(__name__)


class Trainer:
    def __init__(
        self,
        engine: Engine,
        run: Tables,
        log: Tables,
        config: Config,
        show_progress: bool = False,
        chores: Chores | None = None,
        first_model: Callable[[], CopiedModel] | None = None,
    ) -> None:
        """`first_model` fills a new run's state tables, in place of `start_from`."""
        self._first_model = first_model
        self.writer = RunWriter(engine, run, log, config)
        self._engine = engine
        self._run = run
        self._log = log
        self._show_progress = show_progress
        self._config = self.writer.config
        names = [*RUN_TABLES, "progress", "breakdowns", *(_OWN_LOG if log is run else [])]
        self._upkeep = Upkeep(engine, run, names, config, chores, lambda: self.writer.next_segment - 1)

    @property
    def totals(self) -> Totals:
        return self.writer.totals

    def catch_up(self, stop: threading.Event | None = None) -> None:
        """Learn the segments that `progress` has not reached. `stop` ends it between two commits."""
        pending = self._log.segments(self.writer.next_segment)
        if not pending:
            return
        plan = self._plan(pending)
        done = 0
        with Progress("Learning", _events(pending), "events", self._show_progress) as bar:
            for segments in in_commits(pending, self._config.commit_events):
                if stop is not None and stop.is_set():
                    return
                if segments[0].rollback_to is not None:
                    self._roll_back(segments[0], segments[0].rollback_to)
                elif segments[0].revises:
                    self._revise(segments[0])
                else:
                    self._learn(plan, segments, None, bar, time.monotonic())
                if segments[0].rewrites_state:
                    plan = self._plan(pending)
                done += _events(segments)
                bar.reach(done)

    def learn_next(self, marker: SegmentMarker, touched: SegmentItems, started: float) -> None:
        """Learn a segment that was stored just now, at the cost of the items that it touches and not of all.

        `started` is when work on it began, by the monotonic clock.
        """
        if marker.segment == self.writer.next_segment:
            self._learn(self._plan([marker]), [marker], touched, None, started)
        else:  # A new encoding came before it.
            self.catch_up()

    def compact(self) -> None:
        """Leave one row for each user and item."""
        commits = self.writer.commits
        if commits > 1 or (commits and self._config.start_from):
            for name in STATE_KEYS:
                self._upkeep.drop_replaced_state(name, self.writer.next_segment - 1)

    def _plan(self, pending: Sequence[SegmentMarker]) -> Plan:
        encoding = self._encoding(pending)
        check_reward_model(self._config, encoding)
        self.writer.asking.follow(pending)
        questions = self.writer.asking.questions()
        if self.writer.last is None:
            self._config = self._settled_for_new_run(encoding, pending[0])
            self.writer.config = self._config
        first = self.writer.first_with_events or next((marker for marker in pending if marker.events), pending[0])
        plan = Plan.of(self._config, encoding, for_engine(first))
        plan = replace(plan, questions=questions, has_user_ids=encoding.centres is None)
        return replace(plan, features=tuple(encoding.spans()), centres=some_centres(encoding))

    def _settled_for_new_run(self, encoding: Encoding, first: SegmentMarker) -> Config:
        config = self._config
        if config.start_from:
            source = starting_run(self._engine.tables, config.start_from)
            return config.inheriting(source.markers.last.settings["policies"])
        return config.sized(config.shape_of(encoding), first.items)

    def _encoding(self, pending: Sequence[SegmentMarker]) -> Encoding:
        encoding = self.writer.encoding or pending[0].encoding
        assert encoding is not None
        return encoding

    def _learn(
        self,
        plan: Plan,
        segments: Sequence[SegmentMarker],
        touched: SegmentItems | None,
        bar: Progress | None,
        started: float,
    ) -> None:
        records = records_of(plan)
        if self.writer.last and outdated(self.writer.last.settings):
            self._upgrade(plan, segments[0], bar, started)
            segments = segments[1:]
        if segments:
            shared = self._shared_records(segments, records)
            self._commit(Commit(plan, self._log, self._run, segments, shared, records, touched), bar, started)
            self._upkeep.after(self.writer.commits)

    def _upgrade(self, plan: Plan, marker: SegmentMarker, bar: Progress | None, started: float) -> None:
        """Learn one segment from a converted copy of the state."""
        engine, run, last = self._engine, self._run, self.writer.last
        assert last is not None
        logger.info("Converting the model of %s to format version %d", run.root, FORMAT_VERSION)
        keep_for_good(engine, run, last)  # No later version could be made again without it.
        with run.scratch() as scratch:
            copy = upgraded_copy(engine, run, last, self._encoding([marker]), scratch)
            user_events = state_total(engine, scratch, "user_state", range(COPIED, marker.segment), "events")
            base = self.writer.base._replace(first_segment=marker.segment, user_events=user_events.column_sum)
            self.writer.base = base
            self._commit(Commit(plan, self._log, scratch, [marker], copy.shared, records_of(plan)), bar, started)
        drop_undone_state(run, base)

    def _commit(self, commit: Commit, bar: Progress | None, started: float) -> None:
        segments = commit.segments
        commit = commit._replace(events_before=self.totals.events, item_sums=self.writer.tally.items)
        few_users = self._config.start_from is not None or _events(segments) < self.totals.events / 10
        with (
            self._engine.described(f"Learning through {segments[-1].name}: {self.totals.plus(segments)}"),
            self._engine.learn(
                commit.learning(self._engine.slots, few_users), bar.advance if bar else _ignore
            ) as outcome,
        ):
            rewrite = partial(write_with_changes, self._engine, self._run, commit.state, segments[0].segment, outcome)
            self.writer.commit(commit, outcome, started, None if commit.state is self._run else rewrite)

    def _roll_back(self, marker: SegmentMarker, target: int) -> None:
        last = self.writer.last
        assert last is not None
        with earlier_version(self._engine, self._run, self._log, last, target) as version:
            self.writer.remember([restore(self._engine, self._run, last, marker, version)])

    def _revise(self, marker: SegmentMarker) -> None:
        last, old = self.writer.last, self._encoding([marker])
        assert last is not None
        logger.info("Segment %d: restating the model of %s for new features", marker.segment, self._run.root)
        self.writer.remember([commit_revision(self._engine, self._run, self._log, self._config, last, old, marker)])

    def _shared_records(self, segments: Sequence[SegmentMarker], records: dict[str, Records]) -> dict[str, bytes]:
        """By policy, from the last commit or from `start_from`. Empty if the run starts from nothing."""
        last = self.writer.last
        if last is not None:
            for label, own in records.items():
                check_layout(self._run.root, last, label, own)
            return dict(last.shared_state or ())
        if self._first_model:
            copied = self._first_model()
        elif self._config.start_from:
            copied = copy_model(self._engine, self._run, self._config, self._encoding(segments), records)
        else:
            return {}
        self.writer.base = self.writer.base._replace(retired_updates=copied.retired_updates)
        self.writer.starts = copied.digests
        return copied.shared


def _events(segments: Sequence[SegmentMarker]) -> int:
    return sum(marker.events for marker in segments)


def _ignore(events: int) -> None:
    pass
