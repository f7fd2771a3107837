"""Messages that are spelt like the first of their chunk, but for their values. One producer's nearly always are.

Arrow's reader takes several times as long, mostly over the candidates. It still reads every message that does not fit.
"""

import json
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numba import uint64

from banditlib.compiled.bytes import find, joined_spans
from banditlib.compiled.draws import text_bytes
from banditlib.compiled.jit import kernel, routine
from banditlib.formats.json_numbers import BAD, end_of_number
from banditlib.formats.table.coded import take_lists, take_rows
from banditlib.formats.table.values import cast_whole, with_entries

_NUMBER, _TEXT, _IDS = range(3)
_LARGEST_NUMBER = 2.0**63  # A larger one may be an id, whose digits a float would lose.
_BRACKETS = {_NUMBER: ("", ""), _TEXT: ('"', '"'), _IDS: ('["', '"]')}
_QUOTE, _BACKSLASH, _BRACKET, _SPACE, _NEWLINE, _RETURN = b'"\\] \n\r'
_NOT_PLAIN = r'["\\\x00-\x1f]'


class Template(NamedTuple):
    keys: list[str]
    kinds: list[int]
    pieces: list[str]  # What stands before each value, and after the last.
    between_ids: str


def template_of(message: bytes, candidates: str) -> Template | None:
    """None unless it has only texts, numbers, and a list of texts under the key `candidates`."""
    try:
        record = json.loads(message.decode())
    except (ValueError, RecursionError):
        return None
    comma, colon = (", ", ": ") if b'": ' in message else (",", ":")
    kinds: list[int] = []
    pieces = ["{"]
    for key, value in record.items():
        is_pool = key == candidates and isinstance(value, list)
        kind = _IDS if is_pool else {int: _NUMBER, float: _NUMBER, str: _TEXT}.get(type(value))
        if kind is None or not key.isprintable():
            return None
        opening, closing = _BRACKETS[kind]
        pieces[-1] += comma * bool(kinds) + json.dumps(key, ensure_ascii=False) + colon + opening
        pieces.append(closing)
        kinds.append(kind)
    pieces[-1] += "}"
    return Template(list(record), kinds, pieces, f'"{comma}"') if kinds else None


def fitting(payloads: pa.Array, template: Template) -> tuple[np.ndarray, pa.Table] | None:
    """Which payloads fit, and their columns. Each payload must end in a brace, or in that and a line's end."""
    pieces = [piece.encode() for piece in template.pieces]
    piece_bounds = np.cumsum([0, *map(len, pieces)])
    bounds, data = text_bytes(payloads)
    fits = np.empty(len(payloads), bool)
    spans = np.empty((len(template.keys), len(payloads), 2), np.int32)
    spelling = np.frombuffer(b"".join(pieces), np.uint8), piece_bounds, np.array(template.kinds)
    count = _find_values(data, bounds, spelling, fits, spans)
    if not count:
        return None
    try:
        columns = [
            _column(_spanned(data, own[:count]), kind, template.between_ids)
            for own, kind in zip(spans, template.kinds, strict=True)
        ]
    except pa.ArrowInvalid:  # It is not UTF-8.
        return None
    if any(column is None for column in columns):
        return None
    table = pa.table(columns, template.keys)
    if _IDS in template.kinds and len(odd := _with_odd_ids(columns[template.kinds.index(_IDS)])):
        fits[np.flatnonzero(fits)[odd]] = False
        table = take_rows(table, np.delete(np.arange(count), odd))
    return (fits, table) if len(table) else None


def _spanned(data: np.ndarray, spans: np.ndarray) -> pa.Array:
    offsets, letters = joined_spans(data, spans[:, 0], spans[:, 1])
    buffers = [None, pa.py_buffer(offsets.astype(np.int32)), pa.py_buffer(letters)]
    return pa.Array.from_buffers(pa.binary(), len(spans), buffers)


def _column(values: pa.Array, kind: int, between_ids: str) -> pa.Array | None:
    if kind == _IDS:
        return _pools(values, between_ids)
    texts = values.cast(pa.string())
    if kind == _TEXT:
        return texts
    numbers = cast_whole(texts, pa.int64(), pa.float64())
    return numbers if numbers is not None and (np.abs(numbers.to_numpy()) < _LARGEST_NUMBER).all() else None


def _pools(values: pa.Array, between_ids: str) -> pa.Array:
    pools = values.dictionary_encode()  # They often recur.
    lists = pc.split_pattern(pools.dictionary.cast(pa.string()), between_ids)
    return take_lists(with_entries(lists, lists.flatten().dictionary_encode()), pools.indices.to_numpy())


def _with_odd_ids(pools: pa.Array) -> np.ndarray:
    """The rows whose list is more than plain texts. The scan has only found its brackets."""
    is_odd = pc.match_substring_regex(pools.values.dictionary, _NOT_PLAIN)
    if not is_odd.true_count:
        return np.zeros(0, np.int64)
    return np.unique(pc.list_parent_indices(pools).filter(is_odd.take(pools.values.indices)))


@routine
def _find_values(data: Any, bounds: Any, spelling: Any, fits: Any, spans: Any) -> int:
    """`spans` gets the start and the stop of each value, by key, for the messages that fit. Return their number."""
    kinds, count = spelling[2], 0
    for message in range(len(fits)):
        stop = bounds[message + 1]
        at = _after_piece(data, bounds[message], stop, spelling, 0)
        for key in range(len(kinds)):
            if at != BAD:
                spans[key, count, 0] = at
                at = _end_of_value(data, at, stop, kinds[key])
                spans[key, count, 1] = at
                at = _after_piece(data, at, stop, spelling, key + 1)
        while at != BAD and at < stop and (data[at] == _NEWLINE or data[at] == _RETURN):
            at += 1
        fits[message] = at == stop
        count += at == stop
    return count


@kernel
def _end_of_value(data: Any, at: int, stop: int, kind: int) -> int:
    if kind == _NUMBER:
        return end_of_number(data, at)
    if kind == _TEXT:
        return _end_of_text(data, at, stop)
    bracket = find(data, _BRACKET, at, stop)
    return bracket - 1 if bracket > at else BAD


@kernel
def _after_piece(data: Any, at: int, stop: int, spelling: Any, piece: int) -> int:
    """BAD unless that piece of the template stands here."""
    letters, bounds, _ = spelling
    first, size = bounds[piece], bounds[piece + 1] - bounds[piece]
    if at == BAD or at + size > stop:
        return BAD
    for place in range(size):
        if data[uint64(at + place)] != letters[uint64(first + place)]:
            return BAD
    return at + size


@kernel
def _end_of_text(data: Any, at: int, stop: int) -> int:
    """It also stops at an escape or a control character, which no piece begins with."""
    while at < stop and data[uint64(at)] >= _SPACE and data[uint64(at)] != _QUOTE and data[uint64(at)] != _BACKSLASH:
        at += 1
    return at
