"""The table of item features."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from banditlib.core.encoding import Feature
from banditlib.core.errors import BanditError
from banditlib.core.events import Items
from banditlib.formats.records import Reject
from banditlib.formats.table.columns import FEATURE, Raw, fold
from banditlib.formats.table.features import Encoder
from banditlib.formats.table.files import Read
from banditlib.formats.table.ids import whole_ids
from banditlib.formats.table.lists import concatenate, digests, holds_lists
from banditlib.formats.table.mending import mended
from banditlib.formats.table.rows import Faults, checked_ids, compacted, feature_columns
from banditlib.formats.table.settings import TableSettings
from banditlib.formats.table.spelling import Evidence, Habits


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
        rows = concatenate(tables)
        if has_whole_ids:
            rows = rows.set_column(0, "item_id", whole_ids(rows["item_id"].combine_chunks()))
        rows = _distinct_rows(rows)
        self.name = name
        self.categories = {key for part in parts for key in part.categories}
        self.columns = {key: rows[key].combine_chunks() for key in sorted(rows.column_names)}
        self.ids = self.columns["item_id"]

        same_as_previous = pc.equal(self.ids[1:], self.ids[:-1])
        repeated = self.ids[1:].filter(same_as_previous)
        if len(repeated):
            raise BanditError(f"{name} lists the item '{repeated[0]}' twice, with different features")

    def encode(self, features: Sequence[Feature]) -> Items:
        encoder = Encoder(features)
        columns, faults = encoder.read(self._columns_of(features))
        if faults:
            fault = faults[0]
            item = self.ids[fault.first_row]
            raise BanditError(f"{self.name}: for the item '{item}' {fault.reason}: '{fault.first_text}'")
        return Items(self.ids, encoder.encode_columns(columns, len(self.ids), np.float64))

    def _columns_of(self, features: Sequence[Feature]) -> dict[str, pa.Array]:
        """The table may since have been saved with its names in another spelling."""
        folded = {fold(key): column for key, column in self.columns.items()}
        columns = {}
        for feature in features:
            key = FEATURE + feature.name
            if fold(key) not in folded:
                raise BanditError(f"{self.name} has no column '{feature.name}', which the log was started with")
            columns[key] = self.columns.get(key, folded[fold(key)])
        return columns


def _distinct_rows(rows: pa.Table) -> pa.Table:
    """In order of the first column."""
    places = [str(place) for place in range(rows.num_columns)]  # Arrow reads a name with a dot as a path.
    keys = [digests(column.combine_chunks()) if holds_lists(column) else column for column in rows.columns]
    numbered = pa.table([*keys, np.arange(len(rows))], [*places, "row"])
    distinct = numbered.group_by(places, use_threads=False).aggregate([("row", "min")])
    return rows.take(distinct.sort_by(places[0])["row_min"])
