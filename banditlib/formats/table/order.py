"""Putting rows in order without holding them all.

A first pass surveys each source. Its sample of keys depends on the rows alone, so the ranges that a segment is cut
into are the same however the reading was divided among tasks.
"""

import math
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from banditlib.core.times import DAY, HOUR, MICROSECONDS
from banditlib.formats.clusters import FIT_EVENTS
from banditlib.formats.records import Reject
from banditlib.formats.table.columns import FEATURE, Raw, is_numberless
from banditlib.formats.table.duplicates import DuplicateLines
from banditlib.formats.table.embeddings import checked_length
from banditlib.formats.table.encoding import every_item
from banditlib.formats.table.files import Read
from banditlib.formats.table.lists import commonest_length, concatenate, count_lengths
from banditlib.formats.table.rows import check_rows, compacted
from banditlib.formats.table.settings import TableSettings
from banditlib.formats.table.values import as_mask

Key = tuple[int, int, str, int]  # A row of `_sort_keys`.
Name = TypeVar("Name")

RANGE_ROWS = 2**19
_RANGE_VALUES = 2**24  # Wide features or large pools make ranges shorter.
_RANGE_LIST_VALUES = 2**23  # Embeddings hardly compress, so their parcels and blocks take memory too.
_FIT_VALUES = 2**23  # Long lists make the start that the encoding is fitted on shorter.
_TELLING_LISTS = 20  # So many lists show a feature's length, and are no stray faults.
_STRIDE = 256
_ROUND_STEP = 10_000 * MICROSECONDS
_MODERN = 10**9 * MICROSECONDS  # The year 2001.


@dataclass
class Survey:
    rows: int = 0
    entries: int = 0  # Of all lists of candidates.
    with_ids: int = 0  # Rows that have an event id.
    rewarded: int = 0
    has_rejects: bool = False
    has_duplicates: bool = False
    first_time: int = 2**63
    last_time: int = -(2**63)
    time_step: int = 0  # The greatest common divisor of the times.
    rows_by_day: Counter[int] = field(default_factory=Counter)
    ascending: bool = True
    shown: set[str] = field(default_factory=set)  # By the rows that have no candidates.
    samples: dict[str, dict[int, Key]] = field(default_factory=dict)  # By file and line.
    lists: dict[str, Counter[int]] = field(default_factory=dict)  # By feature, how many lists have each length.

    def add(self, later: "Survey") -> None:
        self.ascending &= later.ascending and self.last_time <= later.first_time
        self.rows += later.rows
        self.entries += later.entries
        self.with_ids += later.with_ids
        self.rewarded += later.rewarded
        self.has_rejects |= later.has_rejects
        self.has_duplicates |= later.has_duplicates
        self.first_time = min(self.first_time, later.first_time)
        self.last_time = max(self.last_time, later.last_time)
        self.shown |= later.shown
        self.time_step = math.gcd(self.time_step, later.time_step)
        self.rows_by_day.update(later.rows_by_day)
        for name, keys in later.samples.items():
            self.samples.setdefault(name, {}).update(keys)
        for key, counts in later.lists.items():
            self.lists.setdefault(key, Counter()).update(counts)

    @staticmethod
    def total(surveys: Iterable["Survey"]) -> "Survey":
        total = Survey()
        for survey in surveys:
            total.add(survey)
        return total

    def leave_out(self, duplicates: DuplicateLines) -> None:
        """The counts stay those of all rows."""
        self.has_duplicates |= any(duplicates.bits.values()) or bool(duplicates.copies)
        for name, keys in self.samples.items():
            lines = np.array(list(keys), np.int64)
            for line in lines[duplicates.among(name, lines)].tolist():
                del keys[line]

    @property
    def sample(self) -> list[Key]:
        return sorted(key for keys in self.samples.values() for key in keys.values())

    @property
    def has_round_times(self) -> bool:
        """As after a spreadsheet has kept six digits of each. Whole hours and days are round for another reason."""
        is_round = self.time_step % _ROUND_STEP == 0 and self.time_step % HOUR != 0
        is_crowded = self.rows > 10 * (1 + (self.last_time - self.first_time) // _ROUND_STEP)
        return is_round and is_crowded and self.first_time > _MODERN

    def splits(self, context_width: int, candidate_width: int = 0) -> list[Key]:
        """The first key of each range but the first."""
        mean_pool_size = self.entries // max(self.rows, 1)
        values = _RANGE_LIST_VALUES if self.lists or candidate_width else _RANGE_VALUES
        rows = min(RANGE_ROWS, values // (context_width + mean_pool_size * (1 + candidate_width)))
        step = max(1, rows // _STRIDE)
        return self.sample[step::step]

    @property
    def list_lengths(self) -> dict[str, int]:
        return {key: commonest_length(counts) for key, counts in self.lists.items()}

    @property
    def rows_to_fit(self) -> int:
        values_in_row = max(1, sum(self.list_lengths.values()))
        return min(FIT_EVENTS, max(1, _FIT_VALUES // values_in_row))

    def end_of_start(self) -> list[Key]:
        """A split that leaves the rows to fit on, with room to spare, in the first range."""
        place = max(1, 2 * self.rows_to_fit // _STRIDE)
        return self.sample[place : place + 1]


def surveyed_rows(read: Read, settings: TableSettings, total: Survey) -> Iterator[tuple[str, pa.Table]]:
    """The good rows with their file's name, as they are added to `total`."""
    for record in read:
        total.has_rejects |= isinstance(record, Reject)
        if isinstance(record, Raw):
            rows, rejects = check_rows(record, settings)
            total.has_rejects = total.has_rejects or any(rejects)
            if len(rows):
                total.add(_survey_rows(rows, record.name, settings))
                every_item(total.shown, None)  # Fails early if there are too many.
                _refuse_long_lists(total)
                yield record.name, rows


def _refuse_long_lists(found: Survey) -> None:
    """Fitting would refuse them too, but only after all the input was read."""
    for key, counts in found.lists.items():
        if counts.total() >= _TELLING_LISTS:
            checked_length(key.removeprefix(FEATURE), counts)


def _survey_rows(rows: pa.Table, name: str, settings: TableSettings) -> Survey:
    time = rows["time"].to_numpy()
    line = rows["line"].to_numpy()
    shown_without_candidates = rows["item_id"].filter(rows["candidates"].is_null())
    sampled = (line + zlib.crc32(name.encode())) % _STRIDE == 0
    sample = zip(*_sort_keys(rows).filter(sampled).to_pydict().values(), strict=True)
    days, rows_in_day = np.unique(time // DAY, return_counts=True)
    return Survey(
        rows=len(rows),
        with_ids=len(rows) - rows["event_key"].null_count,
        rewarded=int(np.count_nonzero(rows["reward"].to_numpy())),
        time_step=int(np.gcd.reduce(time)),
        rows_by_day=Counter(dict(zip(days.tolist(), rows_in_day.tolist(), strict=True))),
        entries=pc.sum(pc.list_value_length(rows["candidates"])).as_py() or 0,
        first_time=int(time.min()),
        last_time=int(time.max()),
        ascending=bool((np.diff(time) >= 0).all()),
        shown=set(shown_without_candidates.unique().to_pylist()),
        samples={name: dict(zip(line[sampled].tolist(), sample, strict=True))},
        lists=_count_lists(rows, settings),
    )


def _count_lists(rows: pa.Table, settings: TableSettings) -> dict[str, Counter[int]]:
    keys = [key for key in rows.column_names if key.startswith(FEATURE) and not is_numberless(key, settings)]
    counted = {key: count_lengths(rows[key].combine_chunks()) for key in keys}
    return {key: counts for key, counts in counted.items() if counts}


def group_by_time(surveys: Mapping[Name, Survey]) -> list[list[Name]]:
    """Sources, given in order of name, as segments: those whose times overlap share one.

    So do those that only touch, if a row at that time may be in both.
    """
    groups: list[list[Name]] = []
    end = -(2**63)
    for name in sorted(surveys, key=lambda name: (surveys[name].first_time, surveys[name].last_time)):
        first_time = surveys[name].first_time
        may_share = groups and any(surveys[one].has_duplicates for one in [name, *groups[-1]])
        if first_time > end or (first_time == end and not may_share):
            groups.append([])
        groups[-1].append(name)
        end = max(end, surveys[name].last_time)
    place = {name: number for number, name in enumerate(surveys)}
    return [sorted(group, key=place.__getitem__) for group in groups]


def range_numbers(rows: pa.Table, splits: Sequence[Key]) -> np.ndarray:
    """For each row, how many of the sorted `splits` come at or before it."""
    time = rows["time"].to_numpy()
    numbers = np.searchsorted(np.array([split[0] for split in splits], np.int64), time)
    for split in splits:
        tied = np.flatnonzero(time == split[0])
        if len(tied):
            numbers[tied] += _at_or_after(_sort_keys(rows).take(tied), split)
    return numbers


def _at_or_after(keys: pa.Table, split: Key) -> np.ndarray:
    reached = np.ones(len(keys), bool)
    for column, value in reversed(list(zip(keys.columns, split, strict=True))):
        values = column.combine_chunks()
        reached = as_mask(pc.greater(values, value)) | (as_mask(pc.equal(values, value)) & reached)
    return reached


def in_order(parts: Iterable[pa.Table]) -> pa.Table:
    rows = pa.concat_tables(parts, promote_options="default")  # Files may differ in their kept columns.
    order = _order(rows)
    is_in_order = (np.diff(order.to_numpy()) == 1).all()
    return rows.combine_chunks() if is_in_order else rows.take(order)


def _order(rows: pa.Table) -> pa.Array:
    keys = _sort_keys(rows).combine_chunks()
    return pc.sort_indices(keys, [(name, "ascending") for name in keys.column_names])


def _sort_keys(rows: pa.Table) -> pa.Table:
    """Rows of one time go by their event ids, so it does not matter how a log is cut into files.

    Those without come first, by file and line.
    """
    return pa.table(
        {
            "time": rows["time"],
            "id_order": rows["id_order"].fill_null(-1),
            "file": pc.if_else(rows["event_key"].is_null(), rows["file"], ""),
            "place": pc.coalesce(rows["event_key"], rows["line"]),
        }
    )


def first_rows(read: Read, settings: TableSettings, end: Sequence[Key], ascending: bool = False) -> Iterable[pa.Table]:
    """The rows before `end`, with no candidates, which fitting does not need."""
    for record in read:
        if isinstance(record, Raw):
            rows = check_rows(record, settings).rows.drop_columns("candidates")
            early = rows.filter(range_numbers(rows, end) == 0)
            if len(early):
                yield compacted(early, settings)
            if ascending and end and len(rows) and rows["time"][-1].as_py() > end[0][0]:
                return


def start_of_log(parts: Sequence[pa.Table], count: int) -> pa.Table | None:
    """The first `count` rows."""
    if not parts:
        return None
    rows = concatenate(parts)
    return rows.take(_order(rows)[:count])
