"""What was parsed from text files, kept on disk. Ingestion goes over a file's rows up to four times."""

import itertools
import os
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import IO, NamedTuple

import numpy as np
import pyarrow as pa

from banditlib.core.errors import BanditError
from banditlib.core.notices import Notice
from banditlib.formats.records import INPUT_CHANGED, Duplicates, Reject
from banditlib.formats.table.columns import Raw
from banditlib.formats.table.files import Read
from banditlib.formats.table.text import BlockLines
from banditlib.store.arrays import from_bytes, to_bytes

# Beyond these a file is parsed again.
_MOST_BYTES = 2**31
_MOST_REMARKS = 10_000  # Rejects and the like, which stay in memory.


class _Block(NamedTuple):
    number: int  # Among the file's.
    shell: Raw  # Without its lines, columns and text.
    has_text: bool
    start: int
    size: int


_Record = _Block | Reject | Duplicates | Notice


class ParsedFiles:
    def __init__(self) -> None:
        self._file: IO[bytes] | None = None  # It has no name, so it ends with the process at the latest.
        self._size = self._remarks = 0
        self._lock = threading.Lock()
        self._records: dict[str, list[_Record]] = {}

    def close(self) -> None:
        if self._file:
            self._file.close()

    def parts(self, key: str, parse: Callable[[], Read], count: int, keeps: bool) -> list[Callable[[], Read]]:
        """Reads that together give what `parse` does. If it was kept under this `key`, there are up to `count`."""
        if key not in self._records:
            return [partial(self._keeping, key, parse) if keeps else parse]
        records = self._records[key]
        blocks = [place for place, record in enumerate(records) if isinstance(record, _Block)]
        count = min(count, len(blocks))
        starts = [0, *(blocks[len(blocks) * part // count] for part in range(1, count))]
        stops = [*starts[1:], len(records)]
        return [partial(self._kept, records[start:stop], parse) for start, stop in zip(starts, stops, strict=True)]

    def _keeping(self, key: str, parse: Callable[[], Read]) -> Read:
        records: list[_Record] = []
        blocks = itertools.count()
        read = parse()
        for record in read:
            kept = self._stored(record, next(blocks)) if isinstance(record, Raw) else self._held(record)
            yield record
            if kept is None:
                yield from read
                return
            records.append(kept)
        self._records[key] = records

    def _held(self, remark: Reject | Duplicates | Notice) -> _Record | None:
        self._remarks += len(remark.lines) if isinstance(remark, Duplicates) else 1
        return remark if self._remarks <= _MOST_REMARKS else None

    def _stored(self, raw: Raw, number: int) -> _Block | None:
        """None if there is no room."""
        content = to_bytes(pa.record_batch([raw.lines, *raw.columns.values()], ["", *raw.columns]), compression=None)
        with self._lock, suppress(OSError):
            self._file = self._file or tempfile.TemporaryFile()  # noqa: SIM115
            start, size = self._size, len(content)
            if start + size <= _MOST_BYTES and os.pwrite(self._file.fileno(), content, start) == size:
                self._size += size
                shell = raw._replace(lines=np.zeros(0, np.int64), columns={}, text=None)
                return _Block(number, shell, raw.text is not None, start, size)
        return None

    def _kept(self, records: Sequence[_Record], parse: Callable[[], Read]) -> Read:
        originals = _Originals(parse)
        for record in records:
            if not isinstance(record, _Block):
                yield record
                continue
            assert self._file is not None
            rows = from_bytes(os.pread(self._file.fileno(), record.size, record.start))
            lines, *columns = (column.chunk(0) for column in rows.columns)
            yield record.shell._replace(
                lines=lines.to_numpy().copy(),
                columns=dict(zip(rows.column_names[1:], columns, strict=True)),
                text=_LinesOnDemand(originals, record.number) if record.has_text else None,
            )


class _Originals:
    """Parses the file again, as far as a block whose text a reject must quote. Blocks are asked for in order."""

    def __init__(self, parse: Callable[[], Read]) -> None:
        self._parse = parse
        self._blocks: Iterator[Raw] | None = None
        self._number = -1
        self._block: Raw | None = None

    def text_of(self, number: int) -> BlockLines:
        self._blocks = self._blocks or (record for record in self._parse() if isinstance(record, Raw))
        while self._number < number:
            self._number, self._block = self._number + 1, next(self._blocks, None)
        if self._number > number or self._block is None or self._block.text is None:
            raise BanditError(INPUT_CHANGED)
        return self._block.text


class _LinesOnDemand(BlockLines):
    def __init__(self, originals: _Originals, block: int) -> None:
        self._text = partial(originals.text_of, block)

    def at(self, number: int) -> str:
        return str(self.take(np.array([number]))[0].as_py())

    def take(self, numbers: np.ndarray) -> pa.Array:
        try:
            return self._text().take(numbers)
        except pa.ArrowIndexError:
            raise BanditError(INPUT_CHANGED) from None
