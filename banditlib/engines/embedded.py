"""The embedded engine: Arrow, `deltalake` and the compiled loop, on threads of this process."""

import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

from banditlib.core.errors import BanditError
from banditlib.core.tasks import Output, Task
from banditlib.engines.base import Result, StateScan, Value, Watch
from banditlib.engines.learning import FileInput, Learning
from banditlib.engines.live import LiveEngine, LiveFile, MicroBatch, ParsedBatch, Parser, Stream
from banditlib.engines.outcome import Outcome, PeerLostError, with_retries
from banditlib.engines.parsed_files import ParsedFiles
from banditlib.engines.reading import Reading, Regroup, file_tasks
from banditlib.engines.spool import SpooledBatch, parse_local
from banditlib.engines.threads import Threads, peek_here, scan_state_here, thread_count
from banditlib.learning.merging import Post
from banditlib.store.bucket import BucketTables
from banditlib.store.direct import DirectTables
from banditlib.store.erasing import finish_erasure
from banditlib.store.listing import Files, require_local
from banditlib.store.local import LocalTables
from banditlib.store.s3_access import is_s3
from banditlib.store.tables import Tables


class Meeting:
    def __init__(self, tasks: int, on_events: Callable[[int], None]) -> None:
        self._on_events = on_events
        self._events = 0
        self._brought: Post = {}
        self._everyone: Post = {}
        self._barrier = threading.Barrier(tasks, action=self._gather)

    def exchange(self, own: Post, events: int) -> Post:
        self._events = events
        self._brought.update(own)
        try:
            self._barrier.wait()
        except threading.BrokenBarrierError:
            raise PeerLostError("a task ended in the middle of a window") from None
        return self._everyone  # It is not replaced until this thread has come to the next meeting.

    def cancel(self) -> None:
        """Release those that wait, now and later, for a task that will not come."""
        self._barrier.abort()

    def _gather(self) -> None:
        self._everyone, self._brought = self._brought, {}
        self._on_events(self._events)


class EmbeddedEngine(LiveEngine):
    def __init__(self, reads_s3: bool = False) -> None:
        super().__init__(Files())
        self._reads_s3 = reads_s3
        self._parsed = ParsedFiles()
        weakref.finalize(self, self._parsed.close)

    @property
    def cores(self) -> int:
        return thread_count()

    @property
    def slots(self) -> int:
        return thread_count()

    def tables(self, root: str) -> Tables:
        if self._reads_s3 and is_s3(root):
            return BucketTables(root)
        require_local(root)
        return LocalTables(root)

    @contextmanager
    def sole_writer(self, root: str) -> Iterator[Tables]:
        require_local(root)
        tables = LocalTables(root)
        with tables.sole_writer():
            finish_erasure(tables)
            yield tables

    def read(
        self,
        readings: Sequence[Reading],
        into: Tables,
        regroup: Regroup | None = None,
        on_share: Callable[[float], None] = lambda share: None,
    ) -> AbstractContextManager[Outcome]:
        return with_retries(partial(_run_once, self._tasks(readings), _local(into), regroup, on_share))

    def run(self, tasks: Sequence[Task], into: DirectTables) -> AbstractContextManager[Outcome]:
        return with_retries(partial(_run_once, tasks, into, None, lambda share: None))

    def peek(self, readings: Sequence[Reading], brief: bool, regroup: Regroup | None = None) -> Outcome:
        return peek_here(self._tasks(readings), regroup)

    def learn(self, learning: Learning, on_events: Callable[[int], None]) -> AbstractContextManager[Outcome]:
        return with_retries(partial(_learn_once, learning, on_events))

    def scan_state(self, scan: StateScan, into: Tables) -> AbstractContextManager[Outcome]:
        return with_retries(partial(scan_state_here, scan, _local(into)))

    def watch(self, watch: Watch) -> None:
        assert watch.poll_seconds is None, "only Spark follows its input"
        watch.take([])

    def stream(self, stream: Stream) -> None:
        while not stream.stop.is_set():
            started = time.monotonic()
            stream.on_batch(MicroBatch())
            if stream.poll_seconds is None:
                return
            stream.stop.wait(started + stream.poll_seconds - time.monotonic())

    @contextmanager
    def parse(self, parser: Parser, batch: MicroBatch, files: Sequence[LiveFile], run: Tables) -> Iterator[ParsedBatch]:
        tables = _local(run)
        with tables.temporary_folder() as folder:
            yield SpooledBatch(self, tables, folder, parse_local(self, parser, files, tables, folder))

    def map(self, function: Callable[[Value, Any], Result], values: Sequence[Value], shared: Any) -> Iterator[Result]:
        return (function(value, shared) for value in values)

    def _tasks(self, readings: Sequence[Reading]) -> list[Task]:
        tasks = []
        for reading in readings:
            is_frame = reading.source in self.frames
            own = [self.frames.task(reading)] if is_frame else file_tasks(reading, self._parsed, self.cores)
            if own is None:
                raise BanditError(
                    f"the Delta table {reading.source.path} has features that only Spark reads, such as deletion "
                    "vectors or column mapping, so it needs --engine spark"
                )
            tasks += own
        return tasks


@contextmanager
def _run_once(
    tasks: Sequence[Task], into: DirectTables, regroup: Regroup | None, on_share: Callable[[float], None]
) -> Iterator[Outcome]:
    with into.staging() as staging:
        yield Threads(staging).run(tasks, regroup, on_share)


@contextmanager
def _learn_once(learning: Learning, on_events: Callable[[int], None]) -> Iterator[Outcome]:
    files = FileInput.of(learning)
    assert files is not None
    meeting = Meeting(learning.division.tasks, on_events)

    def learn_share(number: int) -> Iterator[Output]:
        try:
            yield from learning.task(files.share(number, meeting.exchange))
        except BaseException:
            meeting.cancel()
            raise

    tasks: list[Task] = [partial(learn_share, number) for number in range(learning.division.tasks)]
    with _local(learning.run).staging() as staging:
        yield Threads(staging, on_interrupt=meeting.cancel).run(tasks)


def _local(tables: Tables) -> LocalTables:
    """This engine writes only to local tables."""
    assert isinstance(tables, LocalTables)
    return tables
