"""A folder or a Delta table that has grown: telling its new rows from those that the log has, by their times.

That also holds after its files were compacted. A digest shows that the earlier rows are still the same.
"""

from collections import Counter
from collections.abc import Container
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from banditlib.compiled.hashes import mixed_with_numbers
from banditlib.core.times import DAY
from banditlib.formats.checksum import MODULUS
from banditlib.formats.table.columns import Raw
from banditlib.formats.table.files import Read
from banditlib.formats.table.settings import TableSettings
from banditlib.formats.table.strays import UNSET_CLOCK_DAYS
from banditlib.formats.table.values import NO_TIME, Fault, as_times


class Taken(NamedTuple):
    """The times of the rows that the log has of a source."""

    first: int
    last: int
    only_these: bool = False  # They are read to be compared with the log. Otherwise all others are read.
    new_files: frozenset[str] = frozenset()  # None of their rows was taken, whatever its time.

    def rows_by_day(self, new_rows: int) -> Counter[int]:
        """A stand-in for them, which outweighs the new rows where stray times are sought."""
        return Counter(dict.fromkeys((self.first // DAY, self.last // DAY), new_rows + 1))


def divided(raw: Raw, settings: TableSettings, taken: Taken) -> tuple[Raw, Raw]:
    """The rows to read, and the others."""
    times = as_times(raw.columns["timestamp"], settings.time_format)
    is_earlier = (times >= taken.first - UNSET_CLOCK_DAYS * DAY) & (times <= taken.last)  # Strays were not taken.
    is_earlier &= (times != NO_TIME) & (raw.name not in taken.new_files)
    is_wanted = is_earlier if taken.only_these else ~is_earlier
    return _only(raw, is_wanted), _only(raw, ~is_wanted)


def _only(raw: Raw, chosen: np.ndarray) -> Raw:
    columns = {key: column.filter(chosen) for key, column in raw.columns.items()}
    faults = tuple(Fault(fault.rows[chosen], fault.reason, fault.text.filter(chosen)) for fault in raw.faults)
    return raw._replace(lines=raw.lines[chosen], columns=columns, faults=faults)


def wanted_rows(read: Read, settings: TableSettings, taken: Taken, old_files: Container[str]) -> Read:
    for record in read:
        if not isinstance(record, Raw):
            yield record
        elif record.name not in old_files and len((wanted := divided(record, settings, taken)[0]).lines):
            yield wanted


def digest(keys: pa.Table) -> int:
    """Of rows with these `row_keys`. Digests add up, modulo MODULUS."""
    mixed = keys["key"].to_numpy()
    for name in ("time", "content"):
        mixed = mixed_with_numbers(mixed, keys[name].to_numpy().astype(np.int64))
    return int(mixed_with_numbers(mixed, keys["reward"].to_numpy()).sum()) % MODULUS
