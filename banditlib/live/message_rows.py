"""Messages that may not fit in memory. A few columns of all are read at once, and the bulk only of those in hand."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from banditlib.core.extras import conformed
from banditlib.core.messages import BULK, HELD, ID_BUCKET
from banditlib.formats.table.coded import take_rows, with_own_dictionaries

BRIEF = pa.schema(field for field in HELD if field.name not in BULK)
_BULK = pa.schema(map(HELD.field, BULK))
_KINDS = pa.schema(map(HELD.field, ("time", "is_reward", ID_BUCKET)))

CHUNK_MESSAGES = 2**16
_CHUNK_CANDIDATES = 2**22
_LONGEST_PAGE = 1_000  # Rows of one time stay in one chunk, up to so many.


class Part(NamedTuple):
    brief: pa.Table
    bulk: Callable[[np.ndarray], pa.Table]  # Of some of its rows.
    candidates: int  # About how many its messages list together.

    @classmethod
    def of(cls, messages: pa.Table, rows: np.ndarray) -> "Part":
        """Some rows of messages that are mapped from a file."""
        brief = _taken(messages.select([name for name in messages.column_names if name not in BULK]), rows)
        candidates = candidates_in(messages) * len(rows) // max(len(messages), 1)
        return cls(brief, lambda own: _taken(messages.select(BULK), rows[own]), candidates)


def candidates_in(messages: pa.Table | pa.RecordBatch) -> int:
    return pc.sum(pc.list_value_length(messages["candidates"])).as_py() or 0


def times_of(messages: pa.Table | pa.RecordBatch) -> np.ndarray:
    return np.asarray(messages["time"].cast(pa.int64()).to_numpy())


def chunks(times: np.ndarray, mean_candidates: float) -> list[slice]:
    """Of about equal size, for messages in order of time."""
    count = math.ceil(len(times) * max(1 / CHUNK_MESSAGES, mean_candidates / _CHUNK_CANDIDATES))
    if count <= 1:
        return [slice(0, len(times))] * count
    cuts = np.linspace(0, len(times), min(count, len(times)) + 1).astype(np.int64)
    ends_of_pages = np.searchsorted(times, times[cuts[1:] - 1], "right")
    cuts[1:] = np.where(ends_of_pages - cuts[1:] <= _LONGEST_PAGE, ends_of_pages, cuts[1:])
    bounds = np.unique(cuts).tolist()
    return list(map(slice, bounds, bounds[1:]))


class Times(NamedTuple):
    spans: Sequence[range]
    moments: np.ndarray = np.zeros(0, np.int64)  # In order.

    def reach_into(self, first: float, last: float) -> bool:
        if any(span and last >= span.start and first < span.stop for span in self.spans):
            return True
        place = np.searchsorted(self.moments, max(first, -(2**62)))
        return bool(place < len(self.moments) and self.moments[place] <= last)


def stored_parts(path: str, times: Times, chosen: Callable[[pa.Table], np.ndarray]) -> Iterator[Part]:
    """The messages of a Parquet file that are `chosen` by their time, kind and bucket. They are of the `times`."""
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
                yield Part(brief, partial(_stored_bulk, path, file.metadata, leaves, number, rows), candidates)


def stored_briefs(path: str) -> Iterator[pa.Table]:
    with pq.ParquetFile(path) as file:
        for group in range(file.num_row_groups):
            yield _read(file, group, BRIEF)


class MessageRows:
    def __init__(self, parts: Sequence[Part]) -> None:
        self._parts = parts
        self._starts = np.cumsum([0, *(len(part.brief) for part in parts)])
        briefs = [part.brief for part in parts] or [BRIEF.empty_table()]
        self.brief = pa.concat_tables(briefs).combine_chunks()
        self.mean_candidates = sum(part.candidates for part in parts) / max(len(self.brief), 1)

    def whole(self, rows: np.ndarray) -> pa.Table:
        """Some of the messages, in the order given."""
        in_order = np.argsort(rows, kind="stable")
        by_part = np.split(rows[in_order], np.searchsorted(rows[in_order], self._starts[1:-1]))
        pieces = [
            with_own_dictionaries(part.bulk(own - start))
            for part, start, own in zip(self._parts, self._starts, by_part, strict=False)
            if len(own)
        ]
        places = np.empty_like(in_order)
        places[in_order] = np.arange(len(rows))
        brief, bulk = _taken(self.brief, rows), _taken(pa.concat_tables(pieces), places)
        return pa.table([*brief.columns, *bulk.columns], [*brief.column_names, *BULK])

    def as_learnt(self, rows: np.ndarray) -> pa.Table:
        """Without their bulk."""
        brief = _taken(self.brief, rows).drop_columns("is_learnt")
        return brief.append_column("is_learnt", pa.repeat(True, len(rows)))


def _read(file: pq.ParquetFile, group: int, schema: pa.Schema) -> pa.Table:
    """Another writer may have used other types."""
    return conformed(file.read_row_group(group, schema.names, use_threads=False), schema)


def _stored_bulk(
    path: str, footer: pq.FileMetaData, leaves: list[str], group: int, chosen: np.ndarray, rows: np.ndarray
) -> pa.Table:
    with pq.ParquetFile(path, metadata=footer, read_dictionary=[leaves.index("candidates")]) as file:
        return _taken(_read(file, group, _BULK), chosen[rows])


def _taken(table: pa.Table, rows: np.ndarray) -> pa.Table:
    """Messages mostly come in order of time, and then nothing need be copied."""
    is_stretch = len(rows) and (np.diff(rows) == 1).all()
    return table.slice(rows[0], len(rows)) if is_stretch else take_rows(table, rows)
