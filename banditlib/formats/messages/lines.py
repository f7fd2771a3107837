"""Lines of messages in bulk: a file's chunks, and many of them in one call of Arrow. Any unusual one is left over."""

from collections.abc import Iterator
from functools import cached_property, reduce
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from banditlib.compiled.bytes import line_ends
from banditlib.core.extras import all_bytes
from banditlib.formats.lines import MAX_LINE_BYTES
from banditlib.formats.messages.template import fitting, template_of
from banditlib.formats.table.json_lines import read_objects
from banditlib.formats.table.text import BlockLines
from banditlib.formats.table.values import as_mask

FRAME_BYTES = 5  # Confluent's serializers begin with a zero, and the schema's id in four bytes.
_ENDS = ("}", "}\n", "}\r\n")
# One bad message fails the call, so the messages are then read in so many parts, down to parts of this size.
_PARTS = 8
_LEAST_MESSAGES = 256

CHUNK_BYTES = 2**24  # Of a file's lines, parsed together.


class Alike(NamedTuple):
    """Messages that have values for the same keys."""

    places: np.ndarray  # In rising order.
    columns: pa.Table


class MessageLines(BlockLines):
    """The text of messages, by their places."""

    def __init__(self, payloads: pa.Array) -> None:
        super().__init__(0, "")
        self._payloads = payloads

    @cached_property
    def _lines(self) -> pa.Array:
        return pa.array([text.decode(errors="replace").strip() for text in self._payloads.to_pylist()], pa.string())


def unframed(payloads: pa.Array) -> pa.Array:
    is_framed = pc.and_(pc.starts_with(payloads, "\0"), pc.greater(pc.binary_length(payloads), FRAME_BYTES))
    if not is_framed.true_count:
        return payloads
    return pc.if_else(is_framed, pc.binary_slice(payloads, FRAME_BYTES, 2**31), payloads)


def regular_messages(payloads: pa.Array, candidates: str) -> Iterator[Alike]:
    """No object can run on from a payload that ends in } to one that starts with {. So each row is one payload's."""
    is_whole = reduce(pc.or_, [pc.ends_with(payloads, end) for end in _ENDS])
    is_short = pc.less_equal(pc.binary_length(payloads), MAX_LINE_BYTES)
    places = np.flatnonzero(as_mask(reduce(pc.and_, [pc.starts_with(payloads, "{"), is_whole, is_short])))
    if len(places) < len(payloads):
        payloads = payloads.take(places)
    template = template_of(payloads[0].as_py(), candidates) if len(places) else None
    if found := template and fitting(payloads, template):
        fits, columns = found
        yield Alike(places[fits], columns)
        payloads, places = payloads.take(np.flatnonzero(~fits)), places[~fits]
    if len(places):
        yield from _read(payloads, places)


def _read(payloads: pa.Array, places: np.ndarray) -> Iterator[Alike]:
    table = _as_table(payloads)
    if table is not None:
        yield from _by_keys(table, places)
    elif len(places) > _LEAST_MESSAGES:
        step = -(-len(places) // _PARTS)
        for first in range(0, len(places), step):
            yield from _read(payloads[first : first + step], places[first : first + step])


def _as_table(payloads: pa.Array) -> pa.Table | None:
    table = read_objects(_as_lines(payloads), payloads[0].as_py(), len(payloads))
    return table if table is not None and table.column_names else None


def _as_lines(payloads: pa.Array) -> pa.Buffer:
    """Those of a file are lines already, and need no copy."""
    if pc.ends_with(payloads, "\n").false_count:
        return pc.binary_join(pa.ListArray.from_arrays([0, len(payloads)], payloads), pa.scalar(b"\n"))[0].as_buffer()
    return all_bytes(payloads)


def _by_keys(table: pa.Table, places: np.ndarray) -> Iterator[Alike]:
    """A null is an absent key."""
    kinds = np.zeros(len(table), np.int64)
    for column in table.columns:
        if 0 < column.null_count < len(table):
            kinds = pa.array(2 * kinds + column.is_null().to_numpy()).dictionary_encode().indices.to_numpy()
    groups = np.split(np.argsort(kinds, kind="stable"), np.bincount(kinds).cumsum()[:-1])
    for rows in groups:
        alike = table.take(rows) if len(groups) > 1 else table
        present = [name for name in alike.column_names if not alike[name].null_count]
        if present:
            yield Alike(places[rows], alike.select(present))


class Lines(NamedTuple):
    numbers: np.ndarray
    payloads: pa.Array


def line_chunks(stream: Any, span: range | None = None) -> Iterator[Lines]:
    """The lines that are not blank. Of one that is too long, only enough is kept for it to be rejected.

    With a `span` of bytes, they are those that start within it.
    """
    first_number = 1 + (_skip_lines_before(stream, span.start) if span else 0)
    while data := stream.read(CHUNK_BYTES if span is None else min(CHUNK_BYTES, max(span.stop - stream.tell(), 0))):
        if not data.endswith(b"\n"):
            data += _rest_of_line(stream)
        ends = line_ends(np.frombuffer(data, np.uint8)) + 1
        bounds = np.concatenate([[0], ends, [] if data.endswith(b"\n") else [len(data)]]).astype(np.int32)
        count = len(bounds) - 1
        payloads = pa.Array.from_buffers(pa.binary(), count, [None, pa.py_buffer(bounds), pa.py_buffer(data)])
        yield _without_blanks(Lines(first_number + np.arange(count), payloads))
        first_number += count


def _skip_lines_before(stream: Any, start: int) -> int:
    """Return their number."""
    lines = 0
    data = b"\n"
    while stream.tell() < start and (data := stream.read(min(CHUNK_BYTES, start - stream.tell()))):
        lines += len(line_ends(np.frombuffer(data, np.uint8)))
    if not data.endswith(b"\n"):
        _rest_of_line(stream)
        lines += 1
    return lines


def _rest_of_line(stream: Any) -> bytes:
    kept: bytes = stream.readline(MAX_LINE_BYTES + 1)
    rest = kept
    while rest and not rest.endswith(b"\n"):
        rest = stream.readline(MAX_LINE_BYTES)
    return kept


def _without_blanks(lines: Lines) -> Lines:
    keep = as_mask(pc.starts_with(lines.payloads, "{")).copy()
    for place in np.flatnonzero(~keep).tolist():
        line = lines.payloads[place].as_py()
        keep[place] = bool(line.strip()) or len(line) > MAX_LINE_BYTES
    return lines if keep.all() else Lines(lines.numbers[keep], lines.payloads.filter(keep))
