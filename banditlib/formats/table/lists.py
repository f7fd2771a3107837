"""Columns of lists of numbers, whether they are typed or written as text.

Every number is rounded to float32 first. So an embedding is the same whether a file holds it in 32 bits, in 64, or as
the shortest text for either.
"""

import hashlib
import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from banditlib.formats.table.columns import FEATURE
from banditlib.formats.table.values import (
    as_mask,
    as_text,
    lacks_number,
    lengths_of,
    matching,
    offsets_of,
    with_entries,
)

NUMBER_LISTS = pa.list_(pa.float32())

_SLICE_VALUES = 2**18  # Arithmetic in float64 takes this many at a time, so that its copies stay small.
_OPENS_LIST = r"^\s*((array\()?\[|\{(?:[-+.\d]|NULL|NaN))"  # PostgreSQL's arrays are in braces.
_NUMPY_ARRAY = r"^array\((\[[^\]]*\])[^\]]*\)$"  # As in array([1., 2.], dtype=float32).
_NUMPY_SCALAR = r"np\.\w+\(([^()]*)\)"  # As in [np.float32(1.0), np.float32(2.0)].
_ENTRY = r"(?i)^[-+]?(nan|inf|infinity|(\d+\.?\d*|\.\d+)(e[-+]?\d+)?)$"
_LIST_TYPES = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)
_ENTRY_TYPES = (pa.types.is_floating, pa.types.is_integer, pa.types.is_decimal, pa.types.is_boolean, pa.types.is_null)


def holds_lists(column: pa.Array | pa.ChunkedArray) -> bool:
    """Whether its type is a list of numbers."""
    kind = column.type
    return isinstance(kind, _LIST_TYPES) and any(is_type(kind.value_type) for is_type in _ENTRY_TYPES)


def as_feature(column: pa.Array) -> pa.Array:
    """NUMBER_LISTS if its type is a list of numbers, and otherwise text."""
    if holds_lists(column):
        return as_lists(column)
    return as_tags(column) if isinstance(column.type, _LIST_TYPES) else as_text(column)


def as_tags(column: pa.Array) -> pa.Array:
    """Text, with a flat list of any type written as JSON writes a list of text."""
    if not isinstance(column.type, _LIST_TYPES):
        return as_text(column)
    escaped = pc.replace_substring_regex(as_text(column.flatten()).fill_null(""), r'(["\\])', r"\\\1")
    quoted = pc.binary_join_element_wise('"', pc.replace_substring_regex(escaped, r"[\x00-\x1f]", " "), '"', "")
    return pc.binary_join_element_wise("[", pc.binary_join(with_entries(column, quoted), ", "), "]", "")


def as_lists(column: pa.Array) -> pa.Array:
    """NUMBER_LISTS, from lists or text. Faults are kept for the encoder to name.

    A missing list is null, an entry that is no number is null, and text that is no list is an empty list.
    """
    if column.type == NUMBER_LISTS:
        return column
    if holds_lists(column):
        return _lists_of(column.flatten(), lengths_of(column), as_mask(column.is_null()))
    split = _split(column)
    entries = pc.ascii_trim_whitespace(split.flatten())
    return _lists_of(entry_numbers(entries), lengths_of(split), lacks_number(column))


def as_list_text(column: pa.Array) -> pa.Array:
    """Text, from which `as_lists` would give the same lists again."""
    if not holds_lists(column):
        return column
    entries = column.flatten().cast(pa.string()).fill_null("null")
    inside = pc.binary_join(with_entries(column, entries), ", ")
    return pc.binary_join_element_wise("[", inside, "]", "")


def count_lengths(column: pa.Array) -> Counter[int]:
    """How many of a feature's values are lists of each length above 0. The entries of text are not parsed."""
    if not holds_lists(column):
        if not _is_written_as_list(column).any():
            return Counter()
        column = _split(column)
    lengths = lengths_of(column)
    return Counter(lengths[lengths > 0].tolist())


def commonest_length(counts: Counter[int]) -> int:
    return min(counts, key=lambda length: (-counts[length], length))


def is_cut_short(column: pa.Array) -> np.ndarray:
    """For each row, whether it is text in which NumPy left out the middle of a long array."""
    if holds_lists(column):
        return np.zeros(len(column), bool)
    return matching(column, _OPENS_LIST + r"[^\]]{0,200}\.\.\.")


def mostly_lists(parts: Sequence[pa.Array]) -> bool:
    """Whether most of the values that a feature has in these parts are lists, or text that is written as one."""
    lists = 0
    given = 0
    for part in parts:
        if holds_lists(part):
            lists += len(part) - part.null_count
            given += len(part) - part.null_count
        else:
            lists += int(_is_written_as_list(part).sum())
            given += int((~lacks_number(part)).sum())
    return 2 * lists > given


def compact(column: pa.Array) -> pa.Array:
    """Text as NUMBER_LISTS, which take a fifth of the memory, if that loses nothing. Otherwise the column itself."""
    if holds_lists(column) or not mostly_lists([column]):
        return column
    lists = as_lists(column)
    has_other_text = (lengths_of(lists) == 0).sum() > lists.null_count
    return column if has_other_text or lists.flatten().null_count else lists


def concatenate(tables: Sequence[pa.Table]) -> pa.Table:
    """One table, although some may have a feature as lists and others as text."""
    tables = list(tables)
    keys = {key for table in tables for key in table.column_names if key.startswith(FEATURE)}
    for key in keys:
        parts = {place: table[key] for place, table in enumerate(tables) if key in table.column_names}
        if not any(map(holds_lists, parts.values())):
            continue
        chunks = [chunk for part in parts.values() for chunk in part.chunks]
        convert = as_lists if mostly_lists(chunks) else as_list_text
        for place, part in parts.items():
            converted = pa.chunked_array([convert(chunk) for chunk in part.chunks])
            tables[place] = tables[place].set_column(tables[place].column_names.index(key), key, converted)
    return pa.concat_tables(tables, promote_options="default")


def slices(lists: pa.Array, chosen: np.ndarray, length: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The places and the float64 matrix of some of the `chosen` rows at a time, which all have this length."""
    rows = np.flatnonzero(chosen)
    if not len(rows):
        return
    # NumPy copies a row at once, where Arrow's `take` goes number by number.
    entries = lists.flatten().to_numpy(zero_copy_only=False)
    row_starting_at = np.lib.stride_tricks.sliding_window_view(entries, length)
    offsets = offsets_of(lengths_of(lists))
    step = max(1, _SLICE_VALUES // length)
    for first in range(0, len(rows), step):
        places = rows[first : first + step]
        yield places, row_starting_at[offsets[places]].astype(np.float64)


def digests(lists: pa.Array) -> pa.Array:
    """For each of some NUMBER_LISTS, bytes that stand for it where lists are compared."""
    entries = lists.flatten().to_numpy(zero_copy_only=False)
    bounds = offsets_of(lengths_of(lists)).tolist()
    hashed = [hashlib.sha256(entries[first:stop].data).digest() for first, stop in itertools.pairwise(bounds)]
    return pa.array(hashed, pa.binary(), mask=as_mask(lists.is_null()))


def plain_numbers(value: Any) -> np.ndarray | None:
    """One Python value as float64, if it is a flat list or array of nothing but numbers."""
    if value is None or isinstance(value, str):
        return None
    try:
        numbers = np.asarray(value)
    except (TypeError, ValueError):
        return None
    is_plain = numbers.ndim == 1 and numbers.dtype.kind in "fiub"
    return numbers.astype(np.float64, copy=False) if is_plain else None


def from_arrays(arrays: Sequence[np.ndarray | None]) -> pa.Array:
    """NUMBER_LISTS, from what `plain_numbers` gives. At least one must be an array."""
    missing = np.array([array is None for array in arrays])
    lengths = np.array([0 if array is None else len(array) for array in arrays])
    with np.errstate(over="ignore"):
        entries = np.concatenate([array for array in arrays if array is not None], dtype=np.float32)
    return _lists_of(pa.array(entries), lengths, missing)


def _is_written_as_list(text: pa.Array) -> np.ndarray:
    """Not so a category such as "[18, 25)" or "[new] phone"."""
    opens = matching(text, _OPENS_LIST)
    if not opens.any():
        return opens
    text = pc.ascii_rtrim_whitespace(text)
    closes = as_mask(pc.or_(pc.ends_with(text, "]"), pc.ends_with(text, "}")))
    return opens & (closes | matching(text, r"^\s*array\("))


def _lists_of(entries: pa.Array, lengths: np.ndarray, missing: np.ndarray) -> pa.Array:
    if entries.type != pa.float32():
        entries = entries.cast(pa.float64(), safe=False).cast(pa.float32(), safe=False)
    offsets = offsets_of(lengths).astype(np.int32)
    return pa.ListArray.from_arrays(offsets, entries, mask=pa.array(missing))


def _split(text: pa.Array) -> pa.Array:
    """The entries of each text that is in square brackets or braces and has any. Null for the others."""
    text = pc.ascii_trim_whitespace(text)
    if as_mask(pc.starts_with(text, "array(")).any():
        text = pc.replace_substring_regex(text, _NUMPY_ARRAY, r"\1")
    if matching(text, r"\(").any():
        text = pc.replace_substring_regex(text, _NUMPY_SCALAR, r"\1")
    bracketed = pc.and_(pc.starts_with(text, "["), pc.ends_with(text, "]"))
    bracketed = pc.or_(bracketed, pc.and_(pc.starts_with(text, "{"), pc.ends_with(text, "}")))
    text = pc.if_else(bracketed, text, None)
    # By bytes, which is far quicker than by characters, and safe since a bracket is one byte.
    inside = pc.binary_slice(text.view(pa.binary()), 1, -1).view(pa.string())
    inside = as_text(pc.ascii_trim_whitespace(inside))

    has_commas = matching(inside, ",")
    if not has_commas.any():
        return pc.ascii_split_whitespace(inside)
    by_commas = pc.split_pattern(inside, ",")
    if has_commas.sum() + inside.null_count == len(inside):
        return by_commas
    return pc.if_else(has_commas, by_commas, pc.ascii_split_whitespace(inside))


def entry_numbers(entries: pa.Array) -> pa.Array:
    """Null for an entry that is no number. As in a typed list, true is 1 and false is 0."""
    try:
        entries[:1].cast(pa.float64())  # A cast that fails is slow, since it words an error for each entry.
        return entries.cast(pa.float64())
    except pa.ArrowInvalid:
        truth_places = pc.index_in(pc.ascii_lower(entries), pa.array(["false", "true"]))
        readable = pc.if_else(matching(entries, _ENTRY), entries, truth_places.cast(pa.string()))
        return readable.cast(pa.float64())
