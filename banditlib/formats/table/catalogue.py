"""The table of item features."""

import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from banditlib.core.encoding import Categorical, Feature
from banditlib.core.errors import BanditError
from banditlib.core.events import Items
from banditlib.core.notices import Code, Notice
from banditlib.core.times import DAY
from banditlib.formats.records import Reject
from banditlib.formats.table.columns import FEATURE, Raw, fold
from banditlib.formats.table.dates import read_dates
from banditlib.formats.table.features import Encoder
from banditlib.formats.table.files import Read
from banditlib.formats.table.ids import whole_ids
from banditlib.formats.table.lists import concatenate, digests, holds_lists
from banditlib.formats.table.mending import mended
from banditlib.formats.table.rows import Faults, checked_ids, compacted, feature_columns
from banditlib.formats.table.settings import TableSettings
from banditlib.formats.table.spelling import Evidence, Habits
from banditlib.formats.table.values import NO_TIME, as_numbers, as_times, lacks_number

_TOTAL = re.compile(r"(?i)((grand )?totals?|sum|summe|gesamt|somme):?")

logger = logging.getLogger(__name__)


class ItemRows(NamedTuple):
    rows: pa.Table  # Ids and features.
    categories: set[str]  # The keys of the features whose type says that they are.


def item_rows(read: Read, settings: TableSettings) -> Iterator[ItemRows]:
    """A bad row is an error, since it would change every event that offers the item."""
    evidence = Evidence()
    parts = []
    for record in read:
        if isinstance(record, Reject):
            raise _bad_row(record)
        if isinstance(record, Raw):
            evidence.observe(record, settings)
            parts.append(_checked(record, settings))

    spelling = evidence.spelling(settings, Habits(whole_ids=False))
    evidence.refuse_doubtful_numbers(spelling, settings)
    for part in mended(iter(parts), settings, spelling):
        if isinstance(part, Raw):
            yield ItemRows(pa.table(part.columns), evidence.categories)


def _checked(raw: Raw, settings: TableSettings) -> Raw:
    """Without its empty rows and its text, since it waits until the whole column has been seen."""
    faults = Faults(raw)
    ids = checked_ids(raw, "item_id", faults)
    reject = next(faults.rejects(), None)
    if reject is not None:
        raise _bad_row(reject)
    rows = pa.table({"item_id": ids} | feature_columns(raw, settings))
    rows = compacted(rows.filter(~faults.bad), settings)
    columns = {key: rows[key].combine_chunks() for key in rows.column_names}
    return raw._replace(lines=raw.lines[~faults.bad], columns=columns, text=None)


def _bad_row(reject: Reject) -> BanditError:
    return BanditError(f"{reject.file}: on line {reject.line} {reject.reason}")


class ListedItems:
    """Each item once, in order of id."""

    def __init__(self, name: str, parts: Iterable[ItemRows], has_whole_ids: bool = True) -> None:
        parts = list(parts)
        tables = [part.rows for part in parts if len(part.rows)]
        if not tables:
            raise BanditError(f"{name} holds no items")
        rows = _without_total(concatenate(tables), name)
        if has_whole_ids:
            rows = rows.set_column(0, "item_id", whole_ids(rows["item_id"].combine_chunks()))
        rows = _distinct_rows(rows)
        self.name = name
        self.categories = {key for part in parts for key in part.categories}
        self._as_written = {key: rows[key].combine_chunks() for key in sorted(rows.column_names)}
        days = {key: _as_days(own) for key, own in self._as_written.items() if key not in ("item_id", *self.categories)}
        self.columns = self._as_written | {key: own for key, own in days.items() if own is not None}
        self.ids = self.columns["item_id"]

        same_as_previous = pc.equal(self.ids[1:], self.ids[:-1])
        repeated = self.ids[1:].filter(same_as_previous)
        if len(repeated):
            raise BanditError(f"{name} lists the item '{repeated[0]}' twice, with different features")

    def encode(self, features: Sequence[Feature]) -> Items:
        encoder = Encoder(features)
        columns, faults = encoder.read(self.columns_for(features))
        if faults:
            fault = faults[0]
            item = self.ids[fault.first_row]
            raise BanditError(f"{self.name}: for the item '{item}' {fault.reason}: '{fault.first_text}'")
        return Items(self.ids, encoder.encode_columns(columns, len(self.ids), np.float64))

    def notices(self, features: Sequence[Feature]) -> Iterator[Notice]:
        """They count items. A column that is no feature is named too."""
        encoder = Encoder(features)
        for notice in encoder.notices(encoder.read(self.columns_for(features))[0]):
            yield notice._replace(subject=f"{notice.subject} of the items")
        used = {fold(FEATURE + feature.name) for feature in features}
        for key in self.columns:
            if key.startswith(FEATURE) and fold(key) not in used:
                yield Notice(Code.UNUSED_FEATURE, f"{key.removeprefix(FEATURE)} of the items", len(self.ids))

    def columns_for(self, features: Sequence[Feature]) -> dict[str, pa.Array]:
        """The table may since have been saved with its names in another spelling."""
        keys = {fold(key): key for key in self.columns}
        columns = {}
        for feature in features:
            key = FEATURE + feature.name
            if fold(key) not in keys:
                raise BanditError(f"{self.name} has no column '{feature.name}', which the log was started with")
            spelt = key if key in self.columns else keys[fold(key)]
            is_as_written = isinstance(feature, Categorical) and feature.categories  # As in a run that has dates so.
            columns[key] = (self._as_written if is_as_written else self.columns)[spelt]
        return columns


def _without_total(rows: pa.Table, name: str) -> pa.Table:
    """A spreadsheet's last row, if it is called a total and a column adds up to it."""
    last_id = rows["item_id"][-1].as_py()
    if len(rows) < 3 or not _TOTAL.fullmatch(last_id):
        return rows
    numbers = [as_numbers(column.combine_chunks()) for column in rows.columns[1:] if not holds_lists(column)]
    if not any(np.isclose(np.nansum(column[:-1]), column[-1], rtol=1e-3) for column in numbers):
        return rows
    logger.warning("%s: the last row, '%s', adds up the others and is no item", name, last_id)
    return rows[:-1]


def _as_days(column: pa.Array) -> pa.Array | None:
    """Since 1970, and as text, if every value is a date. The whole column says whether the day is first."""
    if holds_lists(column):
        return None
    is_given = ~lacks_number(column)
    if not is_given.any() or np.isfinite(as_numbers(column[:1_000])).any():
        return None
    readings = [as_times(column, None)] * 2
    if found := read_dates(column):
        readings = [np.where(own == NO_TIME, readings[0], own) for own in found]
    whole = [times for times in readings if (times != NO_TIME)[is_given].all()]
    if not whole or not np.array_equal(whole[0], whole[-1]):
        return None
    return pa.array(whole[0] / DAY, mask=~is_given).cast(pa.string())


def _distinct_rows(rows: pa.Table) -> pa.Table:
    """In order of the first column."""
    places = [str(place) for place in range(rows.num_columns)]  # Arrow reads a name with a dot as a path.
    keys = [digests(column.combine_chunks()) if holds_lists(column) else column for column in rows.columns]
    numbered = pa.table([*keys, np.arange(len(rows))], [*places, "row"])
    distinct = numbered.group_by(places, use_threads=False).aggregate([("row", "min")])
    return rows.take(distinct.sort_by(places[0])["row_min"])
