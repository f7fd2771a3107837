"""The learn job: each micro-batch of messages becomes a segment of the run's own log, and is learnt."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

from banditlib.config import Config
from banditlib.core.errors import PassingError
from banditlib.core.live_settings import LiveSettings
from banditlib.core.markers import Totals
from banditlib.engines.live import LiveEngine, MicroBatch, Stream
from banditlib.live.log import Added, LiveLog, LostMessagesError
from banditlib.store.tables import Tables
from banditlib.training.snapshots import Snapshots
from banditlib.training.trainer import Trainer
from banditlib.training.upkeep import Chores

IDLE_SECONDS = 10.0
_LONGEST_PAUSE_SECONDS = 64

logger = logging.getLogger(__name__)


class Learn:
    def __init__(self, engine: LiveEngine, config: Config, live: LiveSettings, stop: threading.Event) -> None:
        self._engine = engine
        self._config = config
        self._live = live
        self._stop = stop
        self._failures = 0  # Since the last micro-batch that succeeded.

    def run(self, root: str, drain: bool, on_ready: Callable[[], None] = lambda: None) -> None:
        for source, name in zip(self._live.streams, ("impressions", "rewards"), strict=False):
            self._engine.check_source(source)
            for setting in source.without_effect:
                logger.warning("live.%s.%s has no effect; remove it", name, setting)
        with self._engine.sole_writer(root) as run:
            while True:
                try:
                    with self._engine.failures_passing(self._live.secrets), ExitStack() as chores:
                        attempt = _Attempt(self._engine, run, self._config, self._live, chores, drain)
                        on_ready()
                        self._follow(attempt, root, drain)
                    run.write_checkpoints()
                    break
                except PassingError as error:
                    self._failures += 1
                    if self._failures > self._live.restarts or self._stop.is_set():
                        raise
                    logger.warning("Starting again after a failure: %s", error)
                    self._stop.wait(min(2**self._failures, _LONGEST_PAUSE_SECONDS))

    def _follow(self, attempt: "_Attempt", root: str, drain: bool) -> None:
        def learn(batch: MicroBatch) -> None:
            if attempt.learn(batch):
                self._failures = 0
            elif time.monotonic() - attempt.last_active > IDLE_SECONDS:
                attempt.look_around()

        poll_seconds = None if drain else self._config.poll_seconds
        self._engine.stream(
            Stream(
                root, self._live, attempt.start, poll_seconds, self._stop, learn, attempt.look_around, attempt.totals
            )
        )
        while drain and not self._stop.is_set() and attempt.learn(MicroBatch()):  # The rest of a folder's backlog.
            self._failures = 0
        attempt.look_around(ends_a_drain=drain and not self._stop.is_set())


class _Attempt:
    """The job from one start until it ends or fails. It starts from the tables alone, as after a crash.

    A micro-batch ends once it is stored. It is then learnt while the next is planned, parsed and joined.
    """

    def __init__(
        self, engine: LiveEngine, run: Tables, config: Config, live: LiveSettings, stack: ExitStack, drains: bool
    ) -> None:
        # The index has a thread of its own, since upkeep can be slow. Learning asks for upkeep, so it ends first.
        self._upkeep, indexing, self._learning = (stack.enter_context(Chores(run.is_direct)) for _ in range(3))
        self._run = run
        with run.in_use:
            self._trainer = Trainer(
                engine, run, run, config.applying({"uniform": config.table.uniform}), chores=self._upkeep
            )
            self._log = LiveLog(engine, run, config, live, self._upkeep, indexing, drains, self._turn)
            self._snapshots = Snapshots(engine, run, live.snapshot_hours, config.keep_seconds)
            self._log.begin()
            self._trainer.catch_up()
            if config.start_from and not self._snapshots.kept:  # That run may move on, or be deleted.
                self._take_snapshot(for_good=True)
        self.start = self._log.position
        self.last_active = time.monotonic()
        logger.info("Ready: %s has a model to serve", run.root)

    def learn(self, batch: MicroBatch) -> bool:
        """Whether the sources had anything new."""
        started = time.monotonic()
        try:
            added = self._log.add(batch)
        except LostMessagesError:
            with self._turn():
                self._trainer.catch_up()  # The report shows a notice once its segment is learnt.
            raise
        if added is not None:
            self._learning.add("learning", partial(self._learn_stored, added, started))
            self.last_active = time.monotonic()
        return added is not None

    def totals(self) -> Totals:
        return self._log.totals

    def look_around(self, ends_a_drain: bool = False) -> None:
        with self._turn():
            self._upkeep.raise_failure()
            self._log.look_around()
            self._log.end_pause(ends_a_drain)
            self._trainer.catch_up()
        self.last_active = time.monotonic()

    @contextmanager
    def _turn(self) -> Iterator[None]:
        """The use of the tables, once the last micro-batch is learnt."""
        self._learning.wait()
        with self._run.in_use:
            yield

    def _learn_stored(self, added: Added, started: float) -> None:
        with self._run.in_use:
            self._trainer.learn_next(added.marker, added.items, started)
        first = self._trainer.writer.first_with_events
        if first and self._snapshots.is_due(added.marker, first.first_time):
            self._upkeep.add("snapshot", self._take_snapshot)
        counts = f"{added.marker.events:,} events, {added.marker.rejected:,} rejected"
        logger.info("Segment %d: %s, %.1f s", added.marker.segment, counts, time.monotonic() - started)

    def _take_snapshot(self, for_good: bool = False) -> None:
        last = self._trainer.writer.last
        assert last is not None
        self._snapshots.take(last, for_good)
