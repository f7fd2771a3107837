"""The log and the progress bar on standard error, for the command line and for `progress=True`."""

import logging
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self

from rich import progress
from rich.console import Console

_LOGGER = logging.getLogger("banditlib")


class _StandardError(logging.Handler):
    """One handler serves all calls, which may overlap. The last to end puts the logger back as it was."""

    def __init__(self) -> None:
        super().__init__(logging.INFO)
        self._calls = 0
        self._calls_lock = threading.Lock()
        self._level_before = logging.NOTSET

    def emit(self, record: logging.LogRecord) -> None:
        if any(getattr(handler, "stream", None) is sys.stderr for handler in logging.root.handlers):
            return  # The program's own logging shows it.
        # Looked up each time, because a progress bar or a notebook replaces it.
        sys.stderr.write(f"{self.format(record)}\n")
        sys.stderr.flush()

    def begin_call(self) -> None:
        with self._calls_lock:
            self._calls += 1
            if self._calls == 1:
                self._level_before = _LOGGER.level
                _LOGGER.setLevel(min(_LOGGER.getEffectiveLevel(), logging.INFO))
                _LOGGER.addHandler(self)

    def end_call(self) -> None:
        with self._calls_lock:
            self._calls -= 1
            if self._calls == 0:
                _LOGGER.removeHandler(self)
                _LOGGER.setLevel(self._level_before)


_HANDLER = _StandardError()


@contextmanager
def log_shown(shown: bool = True) -> Iterator[None]:
    if not shown:
        yield
        return
    _HANDLER.begin_call()
    try:
        yield
    finally:
        _HANDLER.end_call()


class Progress:
    def __init__(self, action: str, total: float, unit: str, shown: bool) -> None:
        self._unit, self._started = unit, time.monotonic()
        self._bar = progress.Progress(
            progress.TextColumn("{task.description:<10}"),
            progress.BarColumn(bar_width=24),
            progress.TaskProgressColumn(),
            progress.TextColumn("{task.fields[rate]}"),
            progress.TimeRemainingColumn(elapsed_when_finished=True),
            console=Console(stderr=True),
            disable=not shown,
            refresh_per_second=2,
            speed_estimate_period=600,
        )
        self._task = self._bar.add_task(action, total=total, rate="")

    def __enter__(self) -> Self:
        self._bar.start()
        self._bar.advance(self._task, 0)
        return self

    def __exit__(self, *failure: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def advance(self, amount: float) -> None:
        self._bar.advance(self._task, amount)
        rate = self._bar.tasks[0].completed / (time.monotonic() - self._started)
        self._bar.update(self._task, rate=f"{rate:,.{0 if rate >= 10 else 2}f} {self._unit}/s")

    def reach(self, done: float) -> None:
        self.advance(done - self._bar.tasks[0].completed)
