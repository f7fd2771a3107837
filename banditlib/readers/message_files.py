"""The lines of a file of messages, in chunks."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from banditlib.compiled.bytes import line_ends
from banditlib.readers.lines import MAX_LINE_BYTES
from banditlib.readers.table.values import as_mask

CHUNK_BYTES = 2**24  # Of a file's lines, parsed together.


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
        lines += data.count(b"\n")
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
