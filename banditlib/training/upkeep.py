"""Keeping tables from slowing down and growing as commits pile up, on a thread that no micro-batch waits for."""

import ctypes
import math
import platform
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import partial
from typing import Self

import pyarrow as pa

from banditlib.config import Config
from banditlib.core.tasks import Output, Rows
from banditlib.engines.base import Engine, StateScan
from banditlib.store.latest import without_retired
from banditlib.store.schemas import COPIED, STATE_KEYS, TASK_SCHEMAS
from banditlib.store.tables import Tables
from banditlib.training.checks import state_total


class Chores:
    """They run one after another: on a thread of their own, or else at once."""

    def __init__(self, in_background: bool) -> None:
        self.in_background = in_background
        self._thread = ThreadPoolExecutor(1, "banditlib-upkeep")
        self._waiting: dict[str, Future[None]] = {}
        self._lock = threading.Lock()  # The threads that join and that learn both add chores.

    def add(self, name: str, chore: Callable[[], None]) -> None:
        """Nothing is added while a chore of this name is unfinished."""
        self.raise_failure()
        if not self.in_background:
            chore()
            return
        with self._lock:
            if name not in self._waiting:
                self._waiting[name] = self._thread.submit(chore)

    def raise_failure(self) -> None:
        with self._lock:
            for name in [name for name, chore in self._waiting.items() if chore.done()]:
                self._waiting.pop(name).result()

    def wait(self) -> None:
        """Until all have ended. It raises what one of them has failed with."""
        wait(self._waiting.values())
        self.raise_failure()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *details: object) -> None:
        """The chore in hand ends first, even after Ctrl-C: the folder's lock must outlast whatever writes there."""
        self._thread.shutdown(wait=False, cancel_futures=error_type is not None)
        interrupt = None
        while unfinished := [chore for chore in self._waiting.values() if not chore.done()]:
            try:
                wait(unfinished, timeout=0.2)
            except KeyboardInterrupt as error:
                interrupt = error
                self._thread.shutdown(wait=False, cancel_futures=True)
        if interrupt is not None:
            raise interrupt
        if error_type is None:
            self.raise_failure()


class Upkeep:
    """The tables take turns, so that no commit waits for them all."""

    def __init__(
        self,
        engine: Engine,
        run: Tables,
        names: Sequence[str],
        config: Config,
        chores: Chores | None,
        last_segment: Callable[[], int],
    ) -> None:
        """Only a live job has `chores`, and its turns may come late. `last_segment` gives the last committed."""
        self._engine = engine
        self._run = run
        self._names = names
        self._is_live = chores is not None
        self._chores = chores or Chores(in_background=False)
        self._last_segment = last_segment
        self._interval = config.upkeep_commits
        self._keep_seconds = config.keep_seconds
        self._vacuumed = dict.fromkeys(names, -math.inf)
        run.defers_checkpoints = self._chores.in_background

    def after(self, commits: int) -> None:
        if self._run.checkpoints_due:
            self._chores.add("checkpoints", self._run.write_checkpoints)
        for name in self.due(commits):
            self._chores.add(name, partial(self._turn, name))

    def _turn(self, name: str) -> None:
        if not self._run.exists(name):
            return
        last_segment = self._last_segment()
        if name in STATE_KEYS:
            # Waiting for a share of replaced rows keeps the rewriting in proportion to what was learnt.
            self.drop_replaced_state(name, last_segment, tolerated_share=0.5)
        self._run.merge_small_files(name, last_segment)
        # Any sooner, it would list every file to find few that have expired.
        if time.monotonic() - self._vacuumed[name] >= self._keep_seconds / 4:
            self._run.vacuum(name, self._keep_seconds)
            if self._is_live:
                self._run.shorten_log(name, self._keep_seconds)
            self._vacuumed[name] = time.monotonic()
        _release_memory()

    def due(self, commits: int) -> list[str]:
        gap = self._interval // len(self._names)
        waits = {name: commits - turn * gap for turn, name in enumerate(self._names)}
        return [name for name, wait in waits.items() if wait > 0 and wait % self._interval == 0]

    def drop_replaced_state(self, name: str, last_segment: int, tolerated_share: float = 0.0) -> None:
        """Rewrite a state table if it has more than this many replaced rows for each current one."""
        run, beside_batches = self._run, self._chores.in_background
        current = state_total(self._engine, run, name, range(COPIED, last_segment + 1), "updates", beside_batches).rows
        if run.count(name, last_segment=last_segment) - current > tolerated_share * current:
            task = partial(_still_in_use, name)
            scan = StateScan(run, name, last_segment, TASK_SCHEMAS[name].names, task, beside_batches=beside_batches)
            with self._engine.scan_state(scan, run) as outcome:
                run.overwrite(name, outcome.rows(name), last_segment)


def _release_memory() -> None:
    """Arrow and glibc each keep, for each thread, the most that it has ever used. A long job would grow by that."""
    pa.default_memory_pool().release_unused()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def _still_in_use(table: str, batches: Iterable[pa.RecordBatch]) -> Iterator[Output]:
    for batch in batches:
        yield Rows(table, 0, without_retired(batch.cast(TASK_SCHEMAS[table])))
