"""Running tasks on threads of this process. The compiled loop, Arrow and the inflater all release Python's lock."""

import os
import tempfile
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import contextmanager
from functools import partial

import pyarrow.compute as pc

from banditlib.core.tasks import Output, Parcel, Task, TaskResult
from banditlib.engines.base import StateScan
from banditlib.engines.outcome import Outcome, run_task, with_retries
from banditlib.engines.reading import Regroup
from banditlib.store.direct import DirectTables
from banditlib.store.latest import scan_latest
from banditlib.store.schemas import ID_COLUMNS
from banditlib.store.snapshot import open_table
from banditlib.store.staging import Staging

MAX_THREADS = 8  # Each holds a chunk of events, and more would mostly wait for Python's lock.


def thread_count() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, MAX_THREADS)


class Threads:
    """One attempt at some tasks."""

    def __init__(self, staging: Staging | None = None, on_interrupt: Callable[[], None] = lambda: None) -> None:
        self._staging = staging
        self._on_interrupt = on_interrupt
        self._interrupted = threading.Event()
        self._parcels = _ParcelFile(staging)

    def run(
        self,
        tasks: Sequence[Task],
        regroup: Regroup | None = None,
        on_share: Callable[[float], None] = lambda share: None,
    ) -> Outcome:
        rounds = [tasks]
        if regroup is not None:
            rounds.append([partial(self._run_group, regroup, group) for group in range(regroup.groups)])
        total = sum(map(len, rounds))
        finished = 0

        def count_finished() -> None:
            nonlocal finished
            finished += 1
            on_share(finished / total)

        results: list[TaskResult] = []
        try:
            for round_of_tasks in rounds:
                results += self._run_round(round_of_tasks, count_finished)
        finally:
            self._parcels.close()
        return Outcome(results)

    def _run_round(self, tasks: Sequence[Task], on_finished: Callable[[], None]) -> list[TaskResult]:
        if len(tasks) == 1:
            results = self._run_one(tasks[0])
            on_finished()
            return results
        with ThreadPoolExecutor(thread_count(), "banditlib") as pool:
            try:
                futures = [pool.submit(self._run_one, task) for task in tasks]
                for _ in as_completed(futures):
                    on_finished()
            except BaseException:  # Ctrl-C reaches this thread alone.
                self._interrupted.set()
                self._on_interrupt()
                pool.shutdown(cancel_futures=True)
                raise
        return [result for future in futures for result in future.result()]

    def _run_one(self, task: Task) -> list[TaskResult]:
        results = []
        for output in run_task(task, self._staging):
            if self._interrupted.is_set():
                break
            if isinstance(output, Parcel):
                self._parcels.put(output)
            else:
                assert isinstance(output, TaskResult)
                results.append(output)
        return results

    def _run_group(self, regroup: Regroup, group: int) -> Iterator[Output]:
        return regroup.task(group, self._parcels.get(group))


class _ParcelFile:
    """Parcels wait on disk between the two rounds, so that a log need not fit in memory."""

    _IN_MEMORY_BYTES = 2**26

    def __init__(self, staging: Staging | None) -> None:
        folder = staging.folder if staging else None
        self._file = tempfile.SpooledTemporaryFile(self._IN_MEMORY_BYTES, dir=folder)  # noqa: SIM115
        self._places: dict[int, list[tuple[int, int]]] = defaultdict(list)
        self._lock = threading.Lock()

    def put(self, parcel: Parcel) -> None:
        with self._lock:
            self._places[parcel.group].append((self._file.tell(), len(parcel.content)))
            self._file.write(parcel.content)

    def get(self, group: int) -> list[bytes]:
        contents = []
        with self._lock:
            for start, size in self._places[group]:
                self._file.seek(start)
                contents.append(self._file.read(size))
        return contents

    def close(self) -> None:
        self._file.close()


def peek_here(tasks: Sequence[Task], regroup: Regroup | None = None) -> Outcome:
    """For tasks that yield no rows."""

    @contextmanager
    def attempt() -> Iterator[Outcome]:
        yield Threads().run(tasks, regroup)

    with with_retries(attempt) as outcome:
        return outcome


@contextmanager
def scan_state_here(scan: StateScan, into: DirectTables) -> Iterator[Outcome]:
    """One attempt, on a table that Python can reach. Its rows pass through in small batches."""

    def task() -> Iterator[Output]:
        table = open_table(scan.tables.root, scan.name)
        counted = (pc.field("segment") >= scan.first_segment) & (pc.field("segment") <= scan.last_segment)
        return scan.task(scan_latest(table, ID_COLUMNS[scan.name], scan.columns, counted))

    with into.staging() as staging:
        yield Threads(staging).run([task])
