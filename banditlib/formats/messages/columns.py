"""Between checked rows, whose columns follow a run's settings, and the columns that every stored message has."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from banditlib.compiled.hashes import mixed_with_numbers, mixed_with_texts
from banditlib.core.encoding import Encoding
from banditlib.core.extras import KEPT, OUTCOME, POSITION, UNPINNED
from banditlib.core.messages import AB_UNIT, CATALOGUE_DIGEST, CATALOGUE_EXCLUDED, ID_BUCKETS, PARSED, SERVED_KEYS
from banditlib.formats.table.columns import FEATURE, OFFERED
from banditlib.formats.table.ids import without
from banditlib.formats.table.kept import kept_text
from banditlib.formats.table.lists import as_list_text
from banditlib.formats.table.offers import joined, parted
from banditlib.formats.table.settings import TableSettings
from banditlib.formats.table.values import as_id_lists, as_mask

_PREFIXES = {"features": FEATURE, "outcomes": OUTCOME, "kept": KEPT}  # Of their keys in checked rows.


class Carried(NamedTuple):
    """The names in each of a message's lists of names and values."""

    features: Sequence[str]  # Those of candidates go by their whole keys.
    outcomes: Sequence[str]
    kept: Sequence[str]
    has_position: bool

    @classmethod
    def of(cls, encoding: Encoding, settings: TableSettings) -> Self:
        features = [feature.name for feature in encoding.user_columns]
        features += [OFFERED + feature.name for feature in encoding.candidate_columns]
        return cls(features, settings.outcomes, settings.keep, bool(settings.position))

    def packed(self, rows: pa.Table) -> dict[str, pa.Array]:
        """Those lists, for checked rows."""
        lists = {}
        for column, prefix in _PREFIXES.items():
            kind = PARSED.field(column).type
            values = {
                name: _value(rows, _key(prefix, name), kind.value_type["value"].type) for name in getattr(self, column)
            }
            lists[column] = _side_by_side(values, len(rows), kind)
        return lists

    def checked_rows(self, messages: pa.Table) -> pa.Table:
        """Parsed impressions as `check_rows` would have given them, but with their features as text."""
        columns = {name: messages[name] for name in ("file", "line", "user_id", "item_id", "reward", "propensity")}
        columns |= {"candidates": messages["candidates"], "time": messages["time"].cast(pa.int64())}
        for column, prefix in _PREFIXES.items():
            names = getattr(self, column)
            columns |= by_key(messages[column], prefix, names)
        if self.has_position:
            columns |= {key: messages[key] for key in (POSITION, UNPINNED)}
        return pa.table(columns)


def by_key(lists: pa.ChunkedArray, prefix: str, names: Sequence[str]) -> dict[str, pa.Array]:
    """As the columns of checked rows."""
    columns = {_key(prefix, name): values for name, values in zip(names, named(lists, names), strict=True)}
    return {key: parted(values) if key.startswith(OFFERED) else values for key, values in columns.items()}


def _key(prefix: str, name: str) -> str:
    return name if prefix == FEATURE and name.startswith(OFFERED) else prefix + name


def named(lists: pa.ChunkedArray, names: Sequence[str]) -> list[pa.Array]:
    """For each name, its value in each list. That is null where a list lacks it."""
    if not names:
        return []
    whole = lists.combine_chunks()
    entries = whole.flatten()
    places = np.full((len(names) + 1, len(whole)), -1)  # The last row stands for any other name.
    name_of_entry = pc.index_in(entries.field("name"), pa.array(names)).fill_null(len(names)).to_numpy()
    places[name_of_entry, pc.list_parent_indices(whole).to_numpy()] = np.arange(len(entries))
    return [entries.field("value").take(pa.array(own, mask=own < 0)) for own in places[:-1]]


def id_buckets(messages: pa.Table) -> pa.Array:
    """They rise with the keys in the index of ids. Messages without an id are spread by their times and lines."""
    ids = messages["event_id"].combine_chunks()
    keys = mixed_with_texts(np.zeros(len(ids), np.int64), ids)  # The first of their `wide_keys`.
    if ids.null_count:
        times = messages["time"].cast(pa.int64()).fill_null(0).to_numpy()
        others = mixed_with_numbers(times, messages["line"].fill_null(0).to_numpy())
        keys = np.where(as_mask(ids.is_null()), others, keys)
    return pa.array(buckets_of(keys), pa.int32())


def buckets_of(keys: np.ndarray) -> np.ndarray:
    return keys // (2**64 // ID_BUCKETS) + ID_BUCKETS // 2


def served_columns(columns: Mapping[str, pa.Array], count: int) -> dict[str, pa.Array]:
    """What a service adds to a decision's record. A log's own column `arm` is not enough to mean a test."""
    if AB_UNIT not in columns and CATALOGUE_DIGEST not in columns:
        return {}
    texts = {key: without(kept_text(columns.get(key, pa.nulls(count))), ("",)) for key in SERVED_KEYS[:-1]}
    return texts | {CATALOGUE_EXCLUDED: as_id_lists(columns.get(CATALOGUE_EXCLUDED, pa.nulls(count)), None)}


def _value(rows: pa.Table, key: str, kind: pa.DataType) -> pa.Array:
    if key not in rows.column_names:
        return pa.nulls(len(rows), kind)
    as_one_value = joined if key.startswith(OFFERED) else as_list_text
    return as_one_value(rows[key].combine_chunks()).cast(kind)


def _side_by_side(columns: Mapping[str, pa.Array], count: int, kind: pa.ListType) -> pa.Array:
    """For each row, a list of each column's name and value."""
    width = len(columns)
    if not width:
        return pa.ListArray.from_arrays(np.zeros(count + 1, np.int32), pa.nulls(0, kind.value_type))
    by_column = pa.concat_arrays(list(columns.values()))
    row_order = np.arange(width * count).reshape(width, count).T.reshape(-1)
    names = pa.array(list(columns), pa.string()).take(np.tile(np.arange(width), count))
    entries = pa.StructArray.from_arrays([names, by_column.take(row_order)], type=kind.value_type)
    return pa.ListArray.from_arrays(np.arange(count + 1, dtype=np.int32) * width, entries)
