"""Writing rows as Parquet files that the driver can later commit to a table by naming them."""

import re
import uuid
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from banditlib.core.messages import ID_BUCKET
from banditlib.core.tasks import Rows, TaskResult
from banditlib.formats.table.coded import with_own_dictionaries
from banditlib.store.schemas import BULKY_COLUMNS
from banditlib.store.storage import Storage

_FILE_ROWS = 500_000  # Readers of state hold the ids of one file at a time.
_ROW_GROUP_BYTES = 2**24
# Parquet is read by row group, and a reader wants only its own buckets' blocks, the messages that are due, or a marker.
_SMALL_ROW_GROUP_BYTES = {"events": 2**15, "messages": 2**21, "progress": 2**21}
_SKIPPED_BY = {"messages": ("time", ID_BUCKET), "sightings": ("time",)}  # Besides the segment.
_SELDOM_REPEATED = ("event_id", "time", "line", ID_BUCKET)  # A dictionary of these would only cost time.
_CANDIDATE_IDS = "candidates.list.element"  # Parquet's settings go by the path of a list's entries.


class Staging(NamedTuple):
    """Where the tasks of one step write their files."""

    storage: Storage
    folder: str
    uncompressed: frozenset[str]  # The names of tables.
    by_table: bool = False  # Whether each table has a folder of its own in that one.

    def new_path(self, table: str) -> str:
        folder = f"{self.folder}/{table}" if self.by_table else self.folder
        return f"{folder}/part-{uuid.uuid4()}.parquet"


def is_our_file(path: str) -> bool:
    """Other writers of Delta put a number after "part-", and a codec before ".parquet"."""
    return re.search(r"/part-[0-9a-f-]{36}\.parquet$", path) is not None


@dataclass(frozen=True)
class StagedFile(TaskResult):
    table: str
    segment: int
    path: str
    size: int
    rows: int
    # Of the columns by which readers skip files.
    lowest: dict[str, Any]
    highest: dict[str, Any]


class StagedFiles(NamedTuple):
    schema: pa.Schema
    files: list[StagedFile]

    def before(self, segment: int) -> Self:
        return self._replace(files=[file for file in self.files if file.segment < segment])


class RowWriter:
    """Writes separate files for each table and segment that it is given rows of."""

    def __init__(self, staging: Staging) -> None:
        self._staging = staging
        self._files: dict[tuple[str, int], _OpenFile] = {}
        self._finished: list[StagedFile] = []

    def add(self, rows: Rows) -> None:
        if not len(rows.batch):
            return
        place = rows.table, rows.segment
        if place not in self._files:
            self._files[place] = _OpenFile(self._staging, rows)
        self._files[place].add(rows.batch)
        if self._files[place].rows >= _FILE_ROWS:
            self._finished.append(self._files.pop(place).finish())

    def finish(self) -> list[StagedFile]:
        return self._finished + [file.finish() for file in self._files.values()]

    def close(self) -> None:
        for file in self._files.values():
            file.abandon()


def write_files(staging: Staging, table: str, schema: pa.Schema, batches: Iterable[pa.RecordBatch]) -> StagedFiles:
    """For rows that the driver itself has."""
    writer = RowWriter(staging)
    try:
        for batch in batches:
            writer.add(Rows(table, 0, batch))
        return StagedFiles(schema, writer.finish())
    finally:
        writer.close()


def parquet_writer(target: str | pa.NativeFile, schema: pa.Schema, compressed: bool) -> pq.ParquetWriter:
    plain_columns = [name for name in schema.names if name not in BULKY_COLUMNS]
    return pq.ParquetWriter(
        target,
        schema,
        compression="snappy" if compressed else "none",
        # One page to a row group, and records as they are: `lookup` reads those in place.
        data_page_size=4 * _ROW_GROUP_BYTES,
        max_rows_per_page=2**24,
        use_dictionary=[*(name for name in plain_columns if name not in _SELDOM_REPEATED), _CANDIDATE_IDS],
        write_statistics=plain_columns,
        store_schema=False,
    )


class _OpenFile:
    def __init__(self, staging: Staging, first: Rows) -> None:
        self._table = first.table
        self._segment = first.segment
        self._storage = staging.storage
        self._path = staging.new_path(first.table)
        self._draft = Path(staging.storage.draft(self._path))
        self._group_bytes = _SMALL_ROW_GROUP_BYTES.get(first.table, _ROW_GROUP_BYTES)
        self._waiting: list[pa.RecordBatch] = []
        self._waiting_bytes = 0
        self.rows = 0
        skipped_by = ("segment", *_SKIPPED_BY.get(first.table, ()))
        self._extremes: dict[str, list[Any]] = {name: [] for name in skipped_by if name in first.batch.schema.names}

        self._sink = pa.OSFile(str(self._draft), "wb")
        self._writer = parquet_writer(self._sink, first.batch.schema, first.table not in staging.uncompressed)

    def add(self, batch: pa.RecordBatch) -> None:
        self.rows += len(batch)
        for column, extremes in self._extremes.items():
            extremes += pc.min_max(batch[column]).as_py().values()
        size = batch.nbytes
        step = max(1, len(batch) * self._group_bytes // size)
        for first in range(0, len(batch), step):
            part = batch.slice(first, step)
            self._waiting.append(part)
            self._waiting_bytes += size if step >= len(batch) else part.nbytes
            if self._waiting_bytes >= self._group_bytes // 2:
                self._write_row_group()

    def finish(self) -> StagedFile:
        if self._waiting:
            self._write_row_group()
        self._close()
        size = self._draft.stat().st_size
        self._storage.publish(self._path)
        known = {column: extremes for column, extremes in self._extremes.items() if None not in extremes}
        lowest = {column: min(extremes) for column, extremes in known.items()}
        highest = {column: max(extremes) for column, extremes in known.items()}
        return StagedFile(self._table, self._segment, self._path, size, self.rows, lowest, highest)

    def abandon(self) -> None:
        """Unless it is finished."""
        if not self._sink.closed:
            self._close()
            self._draft.unlink(missing_ok=True)

    def _close(self) -> None:
        with self._sink:
            self._writer.close()

    def _write_row_group(self) -> None:
        self._writer.write_table(with_own_dictionaries(pa.Table.from_batches(self._waiting)))
        self._waiting = []
        self._waiting_bytes = 0
