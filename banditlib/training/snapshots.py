"""Copies of a live run's state. The log can make any version again, and a snapshot only shortens the way."""

import itertools
from collections.abc import Iterable, Iterator
from datetime import datetime, timedelta
from functools import partial
from typing import NamedTuple

import pyarrow as pa

from banditlib.core.markers import Marker
from banditlib.core.tasks import Output, Rows
from banditlib.engines.base import Engine, StateScan
from banditlib.store.latest import without_retired
from banditlib.store.schemas import SNAPSHOTS, SNAPSHOTS_OF, TASK_SCHEMAS
from banditlib.store.state_rows import restamped
from banditlib.store.tables import Tables

_LONGEST_STRIDE = 16  # So the oldest that is kept is 16 to 31 snapshots old.


class Kept(NamedTuple):
    """A row of `snapshots`."""

    segment: int
    number: int  # Counted from 1. One that is kept for good has 0, such as the model that `start_from` brought.
    time: datetime | None  # Of the segment's last event.
    rows: int  # Of users and items together.

    def is_kept_beside(self, newest: int) -> bool:
        """Of older snapshots ever fewer are kept: every second, then every fourth, and so on."""
        stride = min(self.number & -self.number, _LONGEST_STRIDE)
        return self.number == 0 or newest - self.number < 2 * stride


def kept_snapshots(run: Tables) -> list[Kept]:
    return sorted(Kept(**row) for row in run.collect("snapshots", SNAPSHOTS).to_pylist())


def count_rows(run: Tables, segment: int) -> int:
    return sum(run.count(name, segment, segment) for name in SNAPSHOTS_OF.values())


class Snapshots:
    def __init__(self, engine: Engine, run: Tables, hours: float, keep_seconds: float) -> None:
        """Clear away any unfinished one."""
        run.check_ours("snapshots", SNAPSHOTS)
        self.kept = kept_snapshots(run)
        self._engine = engine
        self._run = run
        self._interval = timedelta(hours=hours)
        self._keep_seconds = keep_seconds
        self._since = self.kept[-1].time if self.kept else None
        for name in SNAPSHOTS_OF.values():
            run.check_ours(name, TASK_SCHEMAS[name])
            run.discard_from(name, self.kept[-1].segment + 1 if self.kept else 0)

    def is_due(self, marker: Marker, first_time: datetime | None) -> bool:
        """`first_time` is that of the run's first event."""
        since = self._since or first_time
        return bool(self._interval and since and marker.last_time and marker.last_time - since >= self._interval)

    def take(self, marker: Marker, for_good: bool = False) -> None:
        """Of the state as this marker, which is the last, has left it."""
        run, segment = self._run, marker.segment
        self.kept = kept_snapshots(run)
        if self.kept and self.kept[-1].segment == segment:
            if for_good:
                self._list([*self.kept[:-1], self.kept[-1]._replace(number=0)])
            return
        for name, copy in SNAPSHOTS_OF.items():
            task = partial(copied_rows, copy, segment)
            scan = StateScan(run, name, segment, TASK_SCHEMAS[name].names, task, beside_batches=True)
            with self._engine.scan_state(scan, run) as outcome:
                run.append(copy, outcome.rows(copy))

        number = 0 if for_good else 1 + max((one.number for one in self.kept), default=0)
        self._since = marker.last_time or self._since
        kept = [one for one in self.kept if one.is_kept_beside(number)]
        self._list([*kept, Kept(segment, number, self._since, count_rows(run, segment))])
        if not for_good:
            self._drop_unlisted()

    def _list(self, kept: list[Kept]) -> None:
        self._run.overwrite("snapshots", pa.Table.from_pylist([one._asdict() for one in kept], SNAPSHOTS))
        self.kept = kept

    def _drop_unlisted(self) -> None:
        """By the gaps between those that are kept, so that what a killed job left goes too."""
        listed = [-1, *(one.segment for one in self.kept)]
        for name in SNAPSHOTS_OF.values():
            for before, after in itertools.pairwise(listed):
                if after > before + 1:
                    self._run.discard(name, before + 1, after - 1)
            self._run.vacuum(name, self._keep_seconds)


def keep_for_good(engine: Engine, run: Tables, last: Marker) -> None:
    """For a model that learning the log again would not give."""
    Snapshots(engine, run, hours=0, keep_seconds=0).take(last, for_good=True)


def copied_rows(table: str, segment: int, batches: Iterable[pa.RecordBatch]) -> Iterator[Output]:
    """Current rows of state, as rows of this table and segment."""
    for batch in batches:
        yield Rows(table, segment, restamped(without_retired(batch.cast(TASK_SCHEMAS[table])), segment))
