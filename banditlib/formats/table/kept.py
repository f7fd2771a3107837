"""Columns that are stored with the events as they were written, and the one that gives a row's slot on a page."""

from collections import Counter
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from banditlib.core.events import MAX_POOL_SIZE
from banditlib.core.extras import KEPT
from banditlib.core.profile import MISSING_SLICE, OTHER_SLICE, Kind
from banditlib.formats.table.ids import NULLS, whole_ids, without
from banditlib.formats.table.lists import as_list_text, holds_lists
from banditlib.formats.table.values import as_mask, as_numbers, as_text, is_text, matching, python_text

_LONGEST_VALUE = 200  # Bytes. A longer one is no slice of its own.
_TWO_NUMBERS = r"[\d.fyn)][^\d.a-zA-Z+-]+[-+]?[\d.inIN]"  # As in "0.5|-inf": one ends, and after a gap another starts.


def kept_text(column: pa.Array) -> pa.Array:
    """Any column as text, with "" for no value."""
    if holds_lists(column):
        return as_list_text(column.cast(pa.list_(column.type.value_type))).fill_null("")
    with suppress(pa.ArrowException):
        return as_text(column).fill_null("")
    values = column.to_pylist(maps_as_pydicts="lossy")
    return pa.array(map(python_text, values), pa.string()).fill_null("")


def typed_kind(key: str, column: pa.Array) -> Kind | None:
    """What the column's text alone would not show of its type."""
    if is_text(column):
        return "text"
    if pa.types.is_timestamp(column.type):
        return "UTC time" if column.type.tz else "time"
    if pa.types.is_floating(column.type) and key.startswith(KEPT):  # An id such as 101.0 is 101.
        return "float32" if column.type == pa.float32() else "number"
    return "date" if pa.types.is_date(column.type) else None


def plain_values(text: pa.Array) -> pa.Array:
    """Trimmed, with 1.0 as 1, and null for each way to write that there is no value."""
    return without(whole_ids(pc.utf8_trim_whitespace(text)), (*NULLS, ""))


def slice_names(text: pa.Array) -> pa.Array:
    """The slice that each of a kept column's values would be, if all had one of their own."""
    is_long = pc.greater(pc.binary_length(text), _LONGEST_VALUE)
    return plain_values(pc.if_else(is_long, OTHER_SLICE, text)).fill_null(MISSING_SLICE)


def commonest_slices(column: pa.DictionaryArray, limit: int) -> Counter[str]:
    uses = np.bincount(column.indices.to_numpy(), minlength=len(column.dictionary))
    names = slice_names(column.dictionary).dictionary_encode()
    counts = np.bincount(names.indices.to_numpy(), uses).astype(np.int64)
    tally = pa.table({"name": names.dictionary, "count": counts})
    tally = tally.filter((counts > 0) & as_mask(pc.not_equal(names.dictionary, OTHER_SLICE)))
    top = tally.sort_by([("count", "descending"), ("name", "ascending")])[:limit]
    return Counter(dict(zip(top["name"].to_pylist(), top["count"].to_pylist(), strict=True)))


def may_hold_lists(column: pa.DictionaryArray) -> bool:
    """False only if no value is a list of two or more numbers."""
    return bool(matching(column.dictionary[:1], _TWO_NUMBERS).any() or matching(column.dictionary, _TWO_NUMBERS).any())


def is_position(numbers: np.ndarray) -> np.ndarray:
    return (numbers >= 0) & (numbers <= MAX_POOL_SIZE) & (numbers == np.floor(numbers))


def position_evidence(column: pa.Array) -> dict[str, int]:
    """How many of its values are of each kind. The column was not asked for, so it may have any type."""
    with suppress(pa.ArrowException):
        tally = column.drop_null().value_counts()
        numbers = as_numbers(tally.field("values"))
        counts = tally.field("counts").to_numpy()
        is_slot = is_position(numbers)
        kinds = {"slot": is_slot, "first slot": is_slot & (numbers <= 1), "later slot": is_slot & (numbers > 1)}
        return {"given": int(counts.sum())} | {kind: int(counts[rows].sum()) for kind, rows in kinds.items()}
    return {}
