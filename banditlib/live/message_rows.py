"""Messages that may not fit in memory. A few columns of all are read at once, and the bulk only of those in hand."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from banditlib.core.extras import conformed
from banditlib.core.messages import BULK
from banditlib.store.schemas import MESSAGES

BRIEF = pa.schema(field for field in MESSAGES if field.name not in BULK)
_BULK = pa.schema(map(MESSAGES.field, BULK))
_KINDS = pa.schema(map(MESSAGES.field, ("time", "is_reward")))


class Part(NamedTuple):
    brief: pa.Table
    bulk: Callable[[], pa.Table]
    candidates: int  # About how many its messages list together.

    @classmethod
    def of(cls, messages: pa.Table) -> "Part":
        """For rows of MESSAGES that are mapped from a file."""
        candidates = pc.sum(pc.list_value_length(messages["candidates"])).as_py() or 0
        return cls(messages.select(BRIEF.names), partial(messages.select, BULK), candidates)


class Times(NamedTuple):
    spans: Sequence[range]
    moments: np.ndarray = np.zeros(0, np.int64)  # In order.

    def reach_into(self, first: float, last: float) -> bool:
        if any(span and last >= span.start and first < span.stop for span in self.spans):
            return True
        place = np.searchsorted(self.moments, max(first, -(2**62)))
        return bool(place < len(self.moments) and self.moments[place] <= last)


def stored_parts(path: str, times: Times, chosen: Callable[[pa.Table], np.ndarray]) -> Iterator[Part]:
    """The messages of a Parquet file that are `chosen` by their time and kind. They are of the `times`."""
    with pq.ParquetFile(path) as file:
        leaves = [column.path.partition(".")[0] for column in file.schema]
        for number in range(file.num_row_groups):
            group = file.metadata.row_group(number)
            bounds = group.column(leaves.index("time")).statistics
            if bounds and bounds.has_min_max and not times.reach_into(bounds.min_raw, bounds.max_raw):
                continue
            rows = np.flatnonzero(chosen(_read(file, number, _KINDS)))
            if len(rows):
                brief = _taken(_read(file, number, BRIEF), rows)
                candidates = group.column(leaves.index("candidates")).num_values * len(rows) // group.num_rows
                yield Part(brief, partial(_stored_bulk, path, number, rows), candidates)


def stored_briefs(path: str) -> Iterator[pa.Table]:
    with pq.ParquetFile(path) as file:
        for group in range(file.num_row_groups):
            yield _read(file, group, BRIEF)


class MessageRows:
    def __init__(self, parts: Sequence[Part]) -> None:
        self._parts = parts
        self._starts = np.cumsum([0, *(len(part.brief) for part in parts)])
        empty = BRIEF.empty_table()
        self.brief = pa.concat_tables([empty, *(part.brief for part in parts)]).combine_chunks()
        self.mean_candidates = sum(part.candidates for part in parts) / max(len(self.brief), 1)

    def whole(self, rows: np.ndarray) -> pa.Table:
        """Some rows of MESSAGES, in the order given."""
        in_order = np.argsort(rows, kind="stable")
        by_part = np.split(rows[in_order], np.searchsorted(rows[in_order], self._starts[1:-1]))
        pieces = [
            _taken(part.bulk(), own - start)
            for part, start, own in zip(self._parts, self._starts, by_part, strict=False)
            if len(own)
        ]
        return self._with_bulk(rows, _taken(pa.concat_tables(pieces), np.argsort(in_order)))

    def as_learnt(self, rows: np.ndarray) -> pa.Table:
        brief = _taken(self.brief, rows).drop_columns("is_learnt")
        return conformed(brief.append_column("is_learnt", pa.repeat(True, len(rows))), MESSAGES)

    def _with_bulk(self, rows: np.ndarray, bulk: pa.Table) -> pa.Table:
        brief = _taken(self.brief, rows)
        return pa.table([(bulk if name in BULK else brief)[name] for name in MESSAGES.names], schema=MESSAGES)


def _read(file: pq.ParquetFile, group: int, schema: pa.Schema) -> pa.Table:
    """Another writer may have used other types."""
    return conformed(file.read_row_group(group, schema.names, use_threads=False), schema)


def _stored_bulk(path: str, group: int, rows: np.ndarray) -> pa.Table:
    with pq.ParquetFile(path) as file:
        return _taken(_read(file, group, _BULK), rows)


def _taken(table: pa.Table, rows: np.ndarray) -> pa.Table:
    """Messages mostly come in order of time, and then nothing need be copied."""
    is_stretch = len(rows) and (np.diff(rows) == 1).all()
    return table.slice(rows[0], len(rows)) if is_stretch else table.take(rows)
