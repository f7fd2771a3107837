"""What the tasks of a table's survey do. They also deal out each row's key, and a second round finds the repeats."""

import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from banditlib.core.tasks import Output, Parcel, TaskResult
from banditlib.formats.table.columns import Raw
from banditlib.formats.table.combining import combine_repeats, combining_keys
from banditlib.formats.table.duplicates import STORED, Repeats, SurveyedFile, find_repeats, row_keys
from banditlib.formats.table.files import Read
from banditlib.formats.table.growth import Taken, digest, divided
from banditlib.formats.table.mending import mended
from banditlib.formats.table.order import Survey, surveyed_rows
from banditlib.formats.table.rows import check_rows
from banditlib.formats.table.settings import TableSettings
from banditlib.formats.table.spelling import Evidence, Spelling
from banditlib.ingestion.event_keys import stored_keys
from banditlib.store.arrays import from_bytes, to_bytes

_KEYS_IN_HAND = 2**19  # Dealing fewer at a time would make a great many small parcels.


@dataclass(frozen=True)
class Surveyed(TaskResult):
    source: int
    survey: Survey
    evidence: Evidence
    key_sums: Counter[str]  # By file. A copy has the same.
    earlier_sums: Counter[str]  # The same for the rows that the log has taken already.


@dataclass(frozen=True)
class FoundRepeats(TaskResult):
    repeats: dict[SurveyedFile, Repeats]


class StoredSpan(NamedTuple):
    """The part of a log that new rows may repeat."""

    segments: range
    first_time: int
    last_time: int


class Surveying(NamedTuple):
    settings: TableSettings
    groups: int
    finds_resent: bool

    def keys_of(self, rows: pa.Table) -> pa.Table:
        return combining_keys(rows) if self.settings.combining else row_keys(rows, self.finds_resent)


def survey_rows(source: int, how: Surveying, spelling: Spelling, taken: Taken | None, read: Read) -> Iterator[Output]:
    found, settings = Surveyed(source, Survey(), Evidence(), Counter(), Counter()), how.settings

    def observed() -> Read:
        for record in read:
            if isinstance(record, Raw):
                found.evidence.observe(record, settings)
            yield record

    def not_taken(records: Read) -> Read:
        for record in records:
            if taken and isinstance(record, Raw):
                record, others = divided(record, settings, taken)
                rows = check_rows(others, settings).rows
                if len(rows):
                    found.earlier_sums[record.name] += digest(how.keys_of(rows))
            yield record

    dealer = _Dealer(how.groups)
    for name, rows in surveyed_rows(not_taken(mended(observed(), settings, spelling)), settings, found.survey):
        keys = how.keys_of(rows)
        found.key_sums[name] += digest(keys)
        yield from dealer.add(SurveyedFile(source, name), keys)
    yield from dealer.flush()
    yield found


def deal_stored_keys(span: StoredSpan, groups: int, read: Read) -> Iterator[Output]:
    dealer = _Dealer(groups)
    for keys in stored_keys(read, *span):
        yield from dealer.add(STORED, keys)
    yield from dealer.flush()


def find_group_repeats(combining: str | None, group: int, parcels: list[bytes]) -> Iterator[Output]:
    if parcels:
        tables = [from_bytes(parcel) for parcel in parcels]
        origins = [SurveyedFile(*json.loads(table.schema.metadata[b"origin"])) for table in tables]
        parts = list(zip(origins, tables, strict=True))
        yield FoundRepeats(combine_repeats(parts, combining) if combining else find_repeats(parts))


class _Dealer:
    def __init__(self, groups: int) -> None:
        self._groups = groups
        self._origin = STORED
        self._waiting: list[pa.Table] = []

    def add(self, origin: SurveyedFile, keys: pa.Table) -> Iterator[Parcel]:
        if origin != self._origin or sum(map(len, self._waiting)) >= _KEYS_IN_HAND:
            yield from self.flush()
        self._origin = origin
        self._waiting.append(keys)

    def flush(self) -> Iterator[Parcel]:
        if not self._waiting:
            return
        keys = pa.concat_tables(self._waiting).replace_schema_metadata({"origin": json.dumps(self._origin)})
        self._waiting = []
        group_of_row = (keys["key"].to_numpy() % self._groups).astype(np.uint16)
        by_group = keys.take(np.argsort(group_of_row, kind="stable"))
        sizes = np.bincount(group_of_row)
        for group, (size, stop) in enumerate(zip(sizes.tolist(), sizes.cumsum().tolist(), strict=True)):
            if size:
                yield Parcel(group, to_bytes(by_group[stop - size : stop], compression=None))
