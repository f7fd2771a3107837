"""Counting the current rows of a state table."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

from banditlib.backends.base import Backend, StateScan
from banditlib.core.tasks import Output, TaskResult
from banditlib.store.tables import Tables


@dataclass(frozen=True)
class StateTotal(TaskResult):
    rows: int
    column_sum: int


def state_total(
    backend: Backend, run: Tables, name: str, segments: range, column: str = "updates", beside_batches: bool = False
) -> StateTotal:
    scan = StateScan(run, name, segments.stop - 1, [column], _add_up, segments.start, beside_batches)
    with backend.scan_state(scan, run) as outcome:
        parts = outcome.results(StateTotal)
    return StateTotal(sum(part.rows for part in parts), sum(part.column_sum for part in parts))


def _add_up(batches: Iterable[pa.RecordBatch]) -> Iterator[Output]:
    rows = column_sum = 0
    for batch in batches:
        rows += len(batch)
        column_sum += pc.sum(batch.column(0), min_count=0).as_py()
    yield StateTotal(rows, column_sum)
