"""Reading a text file, gzipped or not, in blocks of whole lines."""

import codecs
import io
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np
from isal import igzip, isal_zlib

from banditlib.compiled.bytes import line_ends
from banditlib.core.errors import BanditError, is_passing

MAX_LINE_BYTES = 2**20
BLOCK_BYTES = 2**24
_STEP_BYTES = 2**19  # Lines are found while the bytes are still in the processor's cache.
READING_ERRORS: tuple[Any, ...] = (OSError, EOFError, isal_zlib.error)
_GZIP_MAGIC = b"\x1f\x8b"

# Opens one file as a stream of bytes, wherever the file is kept.
Opener = Callable[[], AbstractContextManager[Any]]


@contextmanager
def open_bytes(path: str | Path) -> Iterator[io.BufferedReader]:
    """Open a local file, inflating it if it is gzip. Lasting faults met while reading it name the file."""
    try:
        with Path(path).open("rb") as file:
            yield inflated(file)
    except EOFError:
        raise BanditError(f"{path} is cut short: its gzip data ends early; copy or download it again") from None
    except (igzip.BadGzipFile, isal_zlib.error) as error:  # type: ignore[misc]  # Its stub has an instance.
        raise BanditError(f"{path} is not valid gzip ({error}); copy or download it again") from None
    except OSError as error:
        if is_passing(error):
            raise
        raise BanditError(f"cannot read {path}: {error.strerror or error}") from None


def inflated(file: Any) -> io.BufferedReader:
    """The file itself, unless it is gzip, whatever its name.

    isal's private reader inflates straight into the caller's buffer. `igzip.open` copies, and takes a fifth longer.
    """
    if not file.peek(2).startswith(_GZIP_MAGIC):
        return cast(io.BufferedReader, file)
    return io.BufferedReader(isal_zlib._GzipReader(file, _STEP_BYTES))  # type: ignore[arg-type]


class LineBlock(NamedTuple):
    first_line: int  # Counted from 1.
    data: np.ndarray
    ends: np.ndarray  # The place of each newline.


def line_blocks(stream: Any, name: str, block_bytes: int = BLOCK_BYTES) -> Iterator[LineBlock]:
    """The stream as whole lines, each with a newline. The next block overwrites the bytes of this one."""
    buffer = np.empty(block_bytes + MAX_LINE_BYTES + 8, np.uint8)
    start = stream.read(len(codecs.BOM_UTF8)).removeprefix(codecs.BOM_UTF8)
    held = len(start)  # Bytes at the start of the buffer that no block has had yet.
    buffer[:held] = np.frombuffer(start, np.uint8)
    first_line = 1
    while True:
        filled, ends = _fill(stream, buffer[: held + block_bytes], held)
        is_last = filled < held + block_bytes
        if is_last and filled and buffer[filled - 1] != ord("\n"):
            buffer[filled] = ord("\n")
            ends = np.append(ends, filled)
            filled += 1

        lengths = np.diff(ends, prepend=-1, append=filled) - 1
        too_long = np.flatnonzero(lengths > MAX_LINE_BYTES)
        if len(too_long):
            raise BanditError(f"{name}: line {first_line + too_long[0]} is longer than {MAX_LINE_BYTES:,} bytes")

        used = ends[-1] + 1 if len(ends) else 0
        if used:
            yield LineBlock(first_line, buffer[:used], ends)
        if is_last:
            return
        first_line += len(ends)
        held = filled - used
        buffer[:held] = buffer[used:filled]


def _fill(stream: Any, buffer: np.ndarray, filled: int) -> tuple[int, np.ndarray]:
    """Read on until the buffer is full or the stream ends. Returns the bytes now in it, and its newlines' places."""
    ends = [line_ends(buffer[:filled])]
    while filled < len(buffer):
        step = buffer[filled : filled + _STEP_BYTES]
        added = stream.readinto(step.data)
        if not added:
            break
        ends.append(filled + line_ends(step[:added]))
        filled += added
    return filled, np.concatenate(ends)
