"""Columns of any type as text, numbers, times and lists. What cannot be read becomes null or NaN."""

import ast
import json
import re
import warnings
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from banditlib.core.errors import BanditError
from banditlib.formats.table.settings import TIME_UNITS

NO_TIME = np.iinfo(np.int64).min
ID_LISTS = pa.list_(pa.string())
ISO_TYPES = (pa.timestamp("us", "UTC"), pa.timestamp("us"), pa.timestamp("ns", "UTC"))  # .NET writes seven decimals.

_NUMBER = r"^[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$"
_NO_NUMBER = r"(?i)^\s*(na|n/a|#n/a|nan|null|none|\\n|-|)\s*$"
_TRUTHS = {"true": "1", "yes": "1", "t": "1", "false": "0", "no": "0", "f": "0"}
EXACT_FLOATS = 2.0**53
_LATEST_TIME = 9e15  # Microseconds, in 2255: pandas goes little further.
_EXCEL_EPOCH = 25_569 * TIME_UNITS["excel"]
_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_LIST_MARKS = "|;,"
# Lists such as ["a", "b"], ['a', 'b'] and [1, 2], whose ids hold nothing that needs a parser.
_WORD = r"""[^\x00-\x20,'"\\\[\]]+"""
_PLAIN_ENTRIES = (f'"{_WORD}( {_WORD})*"', f"'{_WORD}( {_WORD})*'", r"\d+")
_PLAIN_LIST = "|".join(rf"^\[{entry}(, ?{entry})*\]$" for entry in _PLAIN_ENTRIES)

MAX_RAW_FEATURE = 1e15


def matching(text: pa.Array, pattern: str) -> np.ndarray:
    return as_mask(pc.match_substring_regex(text, pattern))


def as_mask(flags: pa.Array) -> np.ndarray:
    return (flags.fill_null(False) if flags.null_count else flags).to_numpy(zero_copy_only=False)


def is_text(column: pa.Array | pa.ChunkedArray) -> bool:
    kind = column.type.value_type if pa.types.is_dictionary(column.type) else column.type
    return kind in (pa.string(), pa.large_string(), pa.string_view())


def contains_bytes(text: pa.Array, *needles: bytes) -> bool:
    """False only if no text holds any of them. One search of the whole buffer is far quicker than one of each text."""
    characters = bytes(text.buffers()[2] or b"")
    return any(needle[:1] in characters and needle in characters for needle in needles)


def cast_whole(text: pa.Array, *types: pa.DataType) -> pa.Array | None:
    """The column in the first of these types that can hold all its values."""
    for kind in types:
        with suppress(pa.ArrowInvalid):
            text[:16].cast(kind)  # A cast that fails is slow, since it words an error for each row.
            return text.cast(kind)
    return None


def lacks_number(text: pa.Array) -> np.ndarray:
    """For each text, whether it is one of the ways to say that there is no value."""
    return as_mask(text.is_null()) | matching(text, _NO_NUMBER)


def as_text(column: pa.Array) -> pa.Array:
    """Empty text and NaN are null. 7.0 is "7", because one gap turns a pandas column of integers into floats."""
    if pa.types.is_dictionary(column.type) and len(column.dictionary) <= len(column):
        return as_text(column.dictionary).take(column.indices)
    column = uncoded(column)
    text = column if column.type == pa.string() else column.cast(pa.string())
    if pa.types.is_floating(column.type):
        values = as_numbers(column)
        whole = (np.abs(values) < EXACT_FLOATS) & (values == np.floor(values))
        integers = pa.array(np.where(whole, values, 0).astype(np.int64))
        text = pc.if_else(whole, integers.cast(pa.string()), text)
        return pc.if_else(np.isnan(values), None, text)
    is_empty = pc.equal(text, "")
    return pc.if_else(is_empty, None, text) if is_empty.true_count else text


def python_text(value: Any) -> str | None:
    """One value as the text that `as_text` would give, or as JSON if it is a list."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, float):
        if np.isnan(value):
            return None
        return str(int(value)) if value.is_integer() and abs(value) < EXACT_FLOATS else repr(value)
    if isinstance(value, bool | list | tuple | dict):
        return json.dumps(value, default=python_text)
    # A lone surrogate, which JSON can spell, has no UTF-8 form.
    return None if value is None else str(value).encode(errors="backslashreplace").decode()


def as_numbers(column: pa.Array) -> np.ndarray:
    """True, yes and PostgreSQL's t are 1; false, no and f are 0."""
    column = uncoded(column)
    if not (pa.types.is_integer(column.type) or pa.types.is_floating(column.type)):
        column = as_text(column)
        try:
            column = column.cast(pa.float64())
        except pa.ArrowInvalid:
            column = _only_numbers(column)
    numbers = column.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    return numbers + 0.0  # A copy, in which -0 has become 0.


def _only_numbers(text: pa.Array) -> pa.Array:
    """Each text in a spelling that Arrow can cast to a number, or null."""
    text = pc.utf8_lower(pc.utf8_trim_whitespace(text))
    text = pc.replace_substring(text, "−", "-")
    truth_places = pc.index_in(text, pa.array(_TRUTHS.keys()))
    truths = pa.array(_TRUTHS.values()).take(truth_places)
    return pc.if_else(matching(text, _NUMBER), text, truths)


def as_times(column: pa.Array, time_format: str | None) -> np.ndarray:
    """Microseconds since 1970, or NO_TIME. A time without a zone is UTC."""
    column = uncoded(column)
    if pa.types.is_timestamp(column.type) or pa.types.is_date(column.type):
        times = _microseconds(column)
    elif time_format and time_format not in TIME_UNITS:
        if pa.types.is_floating(column.type):  # Arrow would spell 20240131235959.5 with an exponent.
            column = pa.array(map(python_text, column.to_pylist()), pa.string())
        times = _parse_times(as_text(column), time_format)
    elif column.type in (pa.float64(), pa.int64()):
        times = _epoch_times(column, time_format)
    elif column.type == pa.string() and (iso := cast_whole(column, *ISO_TYPES)) is not None:
        times = _microseconds(iso)
    else:
        text = pc.utf8_trim_whitespace(as_text(column))
        numeric = matching(text, _NUMBER)
        times = np.full(len(text), NO_TIME)
        times[numeric] = _epoch_times(text.filter(numeric), time_format)
        times[~numeric] = _iso_times(text.filter(~numeric))
    return np.where(np.abs(times.astype(np.float64)) < _LATEST_TIME, times, NO_TIME)


def as_id_lists(column: pa.Array, separator: str | None, as_ids: Callable[[pa.Array], pa.Array] = as_text) -> pa.Array:
    """Lists of ids, from a column of lists or of text. `split_ids` says what each text means."""
    column = uncoded(column)
    if pa.types.is_nested(column.type):
        lists = column.cast(pa.list_(column.type.field(0).type))
        return with_entries(lists, as_ids(lists.flatten()))
    texts = as_text(column).dictionary_encode()
    distinct = _split_column(texts.dictionary, separator)
    distinct = with_entries(distinct, as_ids(distinct.flatten()))
    none_repeats = len(distinct) == len(texts)
    return distinct if none_repeats else distinct.take(texts.indices)


def uncoded(column: pa.Array) -> pa.Array:
    return column.dictionary_decode() if pa.types.is_dictionary(column.type) else column


def _microseconds(times: pa.Array) -> np.ndarray:
    times = times.cast(pa.timestamp("us", getattr(times.type, "tz", None)), safe=False)
    return times.cast(pa.int64()).fill_null(NO_TIME).to_numpy()


def _epoch_times(counts: pa.Array, unit: str | None) -> np.ndarray:
    values = as_numbers(counts)
    scale = TIME_UNITS[unit] if unit else _units_by_size(values)
    with np.errstate(over="ignore"):
        scaled = np.rint(values * scale)
    if unit == "excel":
        scaled = np.round(scaled - _EXCEL_EPOCH, -3)  # A spreadsheet keeps milliseconds.
    usable = np.abs(scaled) < _LATEST_TIME
    times = np.where(usable, scaled, NO_TIME).astype(np.int64)
    # A float cannot hold nanoseconds, and rounding them could swap two events.
    exact = usable & (scale == TIME_UNITS["ns"])
    if exact.any():
        text = as_text(counts)
        exact &= matching(text, r"^\d+$")
        times[exact] = text.filter(exact).cast(pa.int64()).to_numpy() // 1_000
    return times


def _units_by_size(values: np.ndarray) -> np.ndarray:
    """The microseconds in the unit that each value is likely to count."""
    units = np.array([TIME_UNITS[name] for name in ("s", "ms", "us", "ns")])
    # Read in the next smaller unit, each limit is in 1973; in its own, it is thousands of years away.
    limits = [1e11, 1e14, 1e17]
    return units[np.searchsorted(limits, np.abs(values), "right")]


def _iso_times(text: pa.Array) -> np.ndarray:
    times = cast_whole(text, *ISO_TYPES)
    if times is not None:
        return _microseconds(times)
    text = pc.replace_substring_regex(text, r" ?(UTC|GMT)$", "Z")
    dated = matching(text, r"^\d{4}[-/]\d")
    zoned = matching(text, r"\d:\d\d[\d:.]* ?(Z|[-+][\d:]+)$")
    parsed = np.full(len(text), NO_TIME)
    # Apart, because pandas gives a time without a zone the offset of the one before it.
    for rows in (dated & zoned, dated & ~zoned):
        parsed[rows] = _parse_times(text.filter(rows), "ISO8601")
    return parsed


def _parse_times(text: pa.Array, pattern: str) -> np.ndarray:
    import pandas as pd  # Slow to import, and the usual spellings do without it.

    text = pc.if_else(matching(text, r"\d"), text, None)  # pandas reads "now" from the clock.
    try:
        times = pd.to_datetime(text.to_pandas(), format=pattern, utc=True, errors="coerce")
    except (ValueError, re.error) as error:
        raise BanditError(f"table.time_format: {error}") from None
    return _microseconds(pa.array(times))


def lengths_of(lists: pa.Array | pa.ChunkedArray) -> np.ndarray:
    """0 for a missing list."""
    lengths = pc.list_value_length(lists)
    return (lengths.fill_null(0) if lengths.null_count else lengths).to_numpy()


def offsets_of(lengths: np.ndarray) -> np.ndarray:
    """Where each list starts among the flattened entries, and where the last ends."""
    return np.append(0, lengths.cumsum())


def with_entries(lists: pa.Array, entries: pa.Array) -> pa.Array:
    """Lists of the same lengths that hold these entries."""
    offsets = offsets_of(lengths_of(lists)).astype(np.int32)
    return pa.ListArray.from_arrays(offsets, entries, mask=lists.is_null())


def _split_column(texts: pa.Array, separator: str | None) -> pa.Array:
    """`split_ids` of each text. Arrow splits the usual spellings, and Python only the rest."""
    texts = pc.utf8_trim_whitespace(texts)
    if separator is not None:
        return _split_at(texts, separator)
    spellings = _spellings(texts)
    used = pa.array(spellings).unique().to_pylist()
    if len(used) == 1:
        return _split_spelt(texts, used[0])
    parts = [pa.array([], ID_LISTS)]
    parts += [_split_spelt(texts.filter(spellings == spelling), spelling) for spelling in sorted(used)]
    rows_by_spelling = np.argsort(spellings, kind="stable")
    return pa.concat_arrays(parts).take(np.argsort(rows_by_spelling))


def _split_spelt(texts: pa.Array, spelling: str) -> pa.Array:
    if spelling == "other":
        return pa.array([split_ids(text, None) for text in texts.to_pylist()], ID_LISTS)
    if spelling == "plain list":
        lists = pc.split_pattern(texts, ",")
        return with_entries(lists, pc.ascii_trim(lists.flatten(), "[]'\" "))
    if spelling == "spaces":
        return pc.utf8_split_whitespace(texts)
    return _split_at(texts, spelling)


def _spellings(texts: pa.Array) -> np.ndarray:
    """For each trimmed text: the mark that separates its ids, or "spaces", "plain list" or "other"."""
    spellings = np.full(len(texts), "spaces", "U10")
    bracketed_or_empty = matching(texts, r"^([\[({]|$)")
    if bracketed_or_empty.any():
        spellings[bracketed_or_empty] = "other"
        spellings[matching(texts, _PLAIN_LIST)] = "plain list"
    undecided = np.flatnonzero(~bracketed_or_empty)
    for mark in _LIST_MARKS:
        has_mark = as_mask(pc.match_substring(texts.take(undecided), mark))
        spellings[undecided[has_mark]] = mark
        undecided = undecided[~has_mark]
    return spellings


def _split_at(texts: pa.Array, separator: str) -> pa.Array:
    lists = pc.split_pattern(texts, separator)
    entries = pc.utf8_trim_whitespace(lists.flatten())
    return with_entries(lists, as_text(entries))


def split_ids(text: str, separator: str | None) -> list[str | None] | None:
    """The ids in one text, with None for an empty one. The result is None if the text is not a flat list."""
    text = text.strip()
    if separator is None and text[:1] + text[-1:] in ("[]", "()", "{}"):
        with suppress(ValueError, RecursionError):
            return _json_ids(text)
        text = text[1:-1].strip()
        if "..." in re.sub(_QUOTED, "", text):
            return None  # NumPy leaves out the middle of a long array.
        if text.startswith(("'", '"')):
            return _quoted_ids(text)
    if separator is None:
        separator = _first_mark(text)
    return [entry.strip() or None for entry in text.split(separator)]


def _first_mark(text: str) -> str | None:
    for mark in _LIST_MARKS:
        if mark in text:
            return mark
    return None


def _json_ids(text: str) -> list[str | None] | None:
    listed = json.loads(text)
    if not isinstance(listed, list) or any(isinstance(entry, list | dict) for entry in listed):
        return None
    return [python_text(entry) or None for entry in listed]


def _quoted_ids(text: str) -> list[str | None] | None:
    """As Python and NumPy print them."""
    outside_quotes = re.sub(_QUOTED, "", text)
    if outside_quotes.strip(", \n"):
        return None
    with suppress(SyntaxError, ValueError), warnings.catch_warnings(action="ignore"):
        return [python_text(ast.literal_eval(entry)) or None for entry in re.findall(_QUOTED, text)]
    return None


class Fault(NamedTuple):
    """One thing that may be wrong with a column. A row that has several is judged by the first."""

    rows: np.ndarray  # True for each row that has the fault.
    reason: str
    text: pa.Array

    @property
    def first_row(self) -> int:
        return int(self.rows.argmax())

    @property
    def first_text(self) -> str:
        return self.text[self.first_row].as_py()[:100]


def refuse_faults(faults: Iterable[Fault]) -> None:
    """For callers that cannot set a bad row aside."""
    fault = next(iter(faults), None)
    if fault is not None:
        raise BanditError(f"{fault.reason}: {fault.first_text!r}")
