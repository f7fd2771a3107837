"""Texts that are coded by a dictionary. Candidates are most of a log's bytes, and their ids and features recur.

A dictionary has no null, but it may repeat a text, and have some that no entry uses.
"""

from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from banditlib.core.events import renumber, select_pools
from banditlib.core.extras import CODED_LISTS
from banditlib.formats.table.values import as_id_lists, as_text, with_entries

_CODABLE = (pa.string(), pa.float64(), pa.int64())


def is_codable(column: pa.Array) -> bool:
    """Whether it can be coded before it is made text, which then takes only its distinct values."""
    return pa.types.is_dictionary(column.type) or column.type in _CODABLE


def as_coded(column: pa.Array, spell: Callable[[pa.Array], pa.Array] = as_text) -> pa.Array:
    """What `spell` gives for each value."""
    coded = (column if is_codable(column) else as_text(column)).dictionary_encode()
    texts, codes = spell(coded.dictionary), coded.indices.cast(pa.int32())
    if texts.null_count:
        codes = pc.if_else(texts.is_valid().take(codes), codes, None)
    return pa.DictionaryArray.from_arrays(codes, texts.fill_null(""), safe=False)


def as_coded_lists(column: pa.Array, separator: str | None) -> pa.Array:
    return as_id_lists(column, separator, as_coded)


def codes_of(coded: pa.Array, missing: int = 0) -> np.ndarray:
    codes = coded.indices.fill_null(missing) if coded.null_count else coded.indices
    return np.asarray(codes.to_numpy(), np.int32)


def take_lists(lists: pa.Array, rows: np.ndarray) -> pa.Array:
    """`lists.take(rows)` for coded lists. Arrow is many times slower."""
    entries = lists.values
    offsets, codes = select_pools(lists.offsets.to_numpy(), rows, codes_of(entries, missing=-1))
    lacking = codes < 0 if entries.null_count else None
    taken = pa.DictionaryArray.from_arrays(codes, entries.dictionary, mask=lacking, safe=False)
    missing = lists.is_null().take(rows) if lists.null_count else None
    return pa.ListArray.from_arrays(offsets.astype(np.int32), taken, lists.type, mask=missing)


def take_rows(table: pa.Table, rows: np.ndarray) -> pa.Table:
    """`table.take(rows)`, sooner for coded lists and for columns without any value."""
    places = pa.array(rows)

    def taken(column: pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
        if column.null_count == len(column):
            return pa.nulls(len(rows), column.type)
        return take_lists(column.combine_chunks(), rows) if column.type == CODED_LISTS else column.take(places)

    return pa.table(list(map(taken, table.columns)), schema=table.schema)


def with_own_dictionaries(rows: pa.Table) -> pa.Table:
    """For a few of a block's rows, which would otherwise bring along the texts of all."""
    for place in [place for place, kind in enumerate(rows.schema.types) if kind == CODED_LISTS]:
        chunks = pa.chunked_array(map(_trimmed, rows.column(place).chunks), CODED_LISTS)
        rows = rows.set_column(place, rows.field(place), chunks)
    return rows


def _trimmed(lists: pa.Array) -> pa.Array:
    entries = lists.flatten()
    if len(entries.dictionary) <= len(entries) // 4:
        return lists
    used, codes = renumber(codes_of(entries), len(entries.dictionary))
    missing = entries.is_null().to_numpy(zero_copy_only=False) if entries.null_count else None
    own = pa.DictionaryArray.from_arrays(codes, entries.dictionary.take(used), mask=missing, safe=False)
    return with_entries(lists, own)
