"""What the tasks of a table's ingestion do."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from banditlib.core.encoding import Encoding
from banditlib.core.events import Items
from banditlib.core.tasks import Output, Parcel, TaskResult
from banditlib.formats.records import Parsed
from banditlib.formats.table.coded import with_own_dictionaries
from banditlib.formats.table.columns import Raw
from banditlib.formats.table.combining import with_totals
from banditlib.formats.table.duplicates import Combined
from banditlib.formats.table.encoding import to_events
from banditlib.formats.table.files import Read
from banditlib.formats.table.order import Key, in_order, range_numbers
from banditlib.formats.table.rewards import BEYOND_LIMITS, within_limits
from banditlib.formats.table.rows import Faults, check_rows
from banditlib.formats.table.settings import TableSettings
from banditlib.ingestion.event_keys import key_rows
from banditlib.ingestion.parts import refusing, to_outputs
from banditlib.store.arrays import from_bytes, to_bytes

_ROWS_BEFORE = "rows_before"  # The one column of a parcel that is a count, and not rows of the log.


class Ranges(NamedTuple):
    """How a segment is divided to be sorted: one group for each range of its rows."""

    segment: int
    first_group: int
    splits: list[Key]

    @property
    def groups(self) -> range:
        return range(self.first_group, self.first_group + len(self.splits) + 1)


@dataclass(frozen=True)
class SomeRows(TaskResult):
    content: bytes  # Packed, since a slice of an Arrow table would bring all of that table along.

    @property
    def rows(self) -> pa.Table:
        return from_bytes(self.content)


def fetch_rows(choose: Callable[[Read], Iterable[pa.Table]], read: Read) -> Iterator[Output]:
    for rows in choose(read):
        yield SomeRows(to_bytes(rows))


def rejects_only(segment: int, settings: TableSettings, max_reject_share: float, read: Read) -> Iterator[Output]:
    """For a source without one good row, which `to_outputs` gives up on once the cause is plain."""

    def remarks() -> Iterator[Parsed]:
        for record in read:
            if isinstance(record, Raw):
                yield from check_rows(record, settings).rejects
            else:
                yield record

    return to_outputs(segment, remarks(), max_reject_share)


def deal_rows(
    ranges: Ranges, settings: TableSettings, encoding: Encoding, totals: Mapping[str, Combined], read: Read
) -> Iterator[Output]:
    """Send each good row to its range's group, and tell each group how many rows went to those before it."""
    return refusing(ranges.segment, _deal(ranges, settings, encoding, totals, read))


def _final_rows(
    raw: Raw, settings: TableSettings, encoding: Encoding, totals: Combined | None
) -> tuple[pa.Table, list[Parsed]]:
    """The good rows with their whole rewards, and what there is to say of them and the others."""
    rows, rejects = check_rows(raw, settings, encoding)
    rows = with_totals(rows, totals)
    limited = within_limits(rows, settings)
    faults = Faults(raw._replace(faults=()))
    if limited.refused.any():
        places = np.searchsorted(raw.lines, rows["line"].to_numpy())
        rewards = np.zeros(len(raw.lines))
        rewards[places] = rows["reward"].to_numpy()
        faults.add(np.isin(np.arange(len(rewards)), places[limited.refused]), BEYOND_LIMITS, pa.array(rewards))
    return limited.rows, [*rejects, *faults.rejects(), *limited.notices]


def _deal(
    ranges: Ranges, settings: TableSettings, encoding: Encoding, totals: Mapping[str, Combined], read: Read
) -> Iterator[Output]:
    counts = np.zeros(len(ranges.groups), np.int64)
    remarks: list[Parsed] = []
    for record in read:
        if not isinstance(record, Raw):
            remarks.append(record)
            continue
        rows, own_remarks = _final_rows(record, settings, encoding, totals.get(record.name))
        yield from to_outputs(ranges.segment, [*remarks, *own_remarks])
        remarks = []

        numbers = range_numbers(rows, ranges.splits)
        sizes = np.bincount(numbers, minlength=len(counts))
        by_range = np.split(np.argsort(numbers, kind="stable"), sizes.cumsum()[:-1])
        for group, places in zip(ranges.groups, by_range, strict=True):
            if len(places):
                own = rows if len(places) == len(rows) else with_own_dictionaries(rows.take(places))
                yield Parcel(group, to_bytes(own, "lz4"))
        counts += sizes
    yield from to_outputs(ranges.segment, remarks)

    counts_before = counts.cumsum() - counts
    for group, count in zip(ranges.groups, counts_before.tolist(), strict=True):
        yield Parcel(group, to_bytes(pa.table({_ROWS_BEFORE: [count]})))


@dataclass(frozen=True)
class RangeSorter:
    """Sorts the rows of one group, and makes their events."""

    segments: Sequence[Ranges]
    encoding: Encoding
    settings: TableSettings
    listed: Items | None
    every_item: dict[int, pa.Array]  # By segment, the pool of the rows that have no candidates.
    finds_resent: bool

    def __call__(self, group: int, parcels: list[bytes]) -> Iterator[Output]:
        first_position = 0
        parts = []
        for table in map(from_bytes, parcels):
            if table.column_names == [_ROWS_BEFORE]:
                first_position += table[_ROWS_BEFORE][0].as_py()
            else:
                parts.append(table)
        if not parts:
            return
        (segment,) = [ranges.segment for ranges in self.segments if group in ranges.groups]
        rows = in_order(parts)
        yield from key_rows(segment, rows, self.finds_resent)
        parsed = to_events(
            rows, self.encoding, self.settings, self.listed, self.every_item.get(segment), first_position
        )
        yield from to_outputs(segment, parsed)
