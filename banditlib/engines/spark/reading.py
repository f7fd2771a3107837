"""Bringing each kind of source to the tasks that read it.

A task opens a local file itself, which is several times faster. Spark reads DataFrames and other file systems.
"""

import hashlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext
from functools import partial, reduce
from typing import Any, NamedTuple
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
from pyspark import StorageLevel
from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as sql
from pyspark.sql.types import ArrayType, StructField, StructType

from banditlib.core.errors import BanditError
from banditlib.core.tasks import Output, Task
from banditlib.engines.reading import FRAME, ByteReading, PandasFrames, Reading, RowReading, file_tasks, frame_source
from banditlib.engines.spark.files import joined, lines_of
from banditlib.engines.spark.outputs import Launcher
from banditlib.engines.spark.session import adopt, require_delta
from banditlib.formats.table.columns import FEATURE, Raw, Wanted, locate_paths, names_a_frame
from banditlib.formats.table.files import is_parquet, read_text
from banditlib.store.listing import Source
from banditlib.store.paths import for_spark, literal_for_spark

_ROW_BITS = 33  # Of Spark's monotonically increasing id; the partition's number is above them.


class Stretch(NamedTuple):
    """Consecutive rows of one file in one partition."""

    first_id: int
    first_line: int
    path: str
    name: str


class Numbering(NamedTuple):
    keys: list[str]
    stretches: list[Stretch]  # In order of id.

    def read(self, batches: Iterable[pa.RecordBatch]) -> Iterator[Raw]:
        first_ids = np.array([stretch.first_id for stretch in self.stretches], np.int64)
        for batch in batches:
            owners = np.searchsorted(first_ids, batch["id"].to_numpy(), "right") - 1
            for owner in np.unique(owners).tolist():
                first_id, first_line, path, name = self.stretches[owner]
                ids, *columns = batch.filter(owners == owner).columns
                lines = ids.to_numpy() - first_id + first_line
                yield Raw(path, name, lines, dict(zip(self.keys, columns, strict=True)))


class NumberedFrame(NamedTuple):
    rows: DataFrame  # An id, then the wanted columns.
    numbering: Numbering
    digest: str  # Of the values, in any order of rows.
    size: int  # Roughly, in bytes.


def number_rows(frame: DataFrame, wanted: Wanted, source: Source | None = None) -> NumberedFrame:
    """`source` is what `frame` was read from. Without one, the rows count as one file, in the order of `collect`."""
    paths = locate_paths(pa.schema(map(_outline, frame.schema)), wanted, source.path if source else FRAME)
    origin = [sql.lit(FRAME), sql.lit(0)]
    if source:
        metadata = frame.metadataColumn("_metadata")
        origin = [metadata["file_path"], metadata["file_block_start"]]

    # Columns go by number, so that no name needs quoting.
    given = [f"c{place}" for place in range(len(frame.columns))]
    used = [f"k{place}" for place in range(len(paths))]
    rows = frame.select(*origin, sql.monotonically_increasing_id(), "*").toDF("file", "offset", "id", *given)
    columns = [
        reduce(Column.getField, path[1:], sql.col(given[frame.columns.index(path[0])])) for path in paths.values()
    ]
    rows = rows.select("file", "offset", "id", *columns)
    # The rows are read several times, and a query need not give the same ones twice.
    rows = rows.toDF("file", "offset", "id", *used).localCheckpoint(False, StorageLevel.DISK_ONLY)

    naming = {name: key for name, key in zip(used, paths, strict=True) if names_a_frame(key)}
    row_hash = sql.lit(0) if source else _row_hash(rows, naming)
    by_stretch = rows.groupBy("file", "offset", sql.shiftright("id", _ROW_BITS))
    found = by_stretch.agg(sql.min("id"), sql.count("*"), sql.sum(row_hash)).collect()

    lines: Counter[str] = Counter()
    stretches = []
    hashes = 0
    for file, _, _, first_id, count, hashed in sorted(found):
        path = unquote(file)
        stretches.append(Stretch(first_id, lines[file] + 1, path, _name(path, source)))
        lines[file] += count
        hashes += int(hashed)
    digest = hashlib.sha256(repr((list(naming.values()), hashes)).encode()).hexdigest()
    numbering = Numbering(list(paths), sorted(stretches))
    return NumberedFrame(rows.select("id", *used), numbering, digest, 8 * len(naming) * lines.total())


def _outline(column: StructField) -> pa.Field:
    """Only its name and those within it, since Arrow has no type for some columns that are not wanted."""
    is_struct = isinstance(column.dataType, StructType)
    return pa.field(column.name, pa.struct(map(_outline, column.dataType)) if is_struct else pa.null())  # type: ignore[call-overload]


def _row_hash(rows: DataFrame, keys: dict[str, str]) -> Column:
    """`keys` are by the column's name. A list of features is hashed as it is, since spelling it out is slow."""
    values = []
    for name, key in keys.items():
        is_list = key.startswith(FEATURE) and isinstance(rows.schema[name].dataType, ArrayType)
        values.append(sql.xxhash64(name).alias(name) if is_list else sql.col(name))
    return sql.xxhash64(sql.to_json(sql.struct(*values))).cast("decimal(38,0)")


def _name(path: str, source: Source | None) -> str:
    if source is None:
        return FRAME
    if not source.is_folder:
        return source.name
    within_folder = path.rpartition(f"/{source.name}/")[2]
    return f"{source.name}/{within_folder}"


class Divided(NamedTuple):
    of_files: list[Task]  # These open their files themselves.
    others: list[Reading]


class SparkSources:
    def __init__(self, pandas_frames: PandasFrames) -> None:
        self._pandas_frames = pandas_frames
        self._numbered: dict[Source, NumberedFrame] = {}

    def hold(self, spark: SparkSession, frame: Any, wanted: Wanted) -> Source:
        if frame.isStreaming:
            raise BanditError("a streaming DataFrame has no end; write it to files, and follow those")
        numbered = number_rows(adopt(spark, frame), wanted)
        source = frame_source(numbered.digest, numbered.size)
        self._numbered[source] = numbered
        return source

    def divide(self, readings: Sequence[Reading]) -> Divided:
        divided = Divided([], [])
        for reading in readings:
            if reading.source not in self._pandas_frames and (tasks := file_tasks(reading)) is not None:
                divided.of_files.extend(tasks)
            else:
                divided.others.append(reading)
        return divided

    def outputs(self, divided: Divided, launcher: Launcher) -> DataFrame:
        outputs = []
        for reading in divided.others:
            if reading.source in self._pandas_frames:
                outputs.append(launcher.on_driver(self._pandas_frames.task(reading)))
            elif isinstance(reading, RowReading) and self._has_types(reading.source):
                numbered = self._load(launcher.spark, reading)
                outputs.append(launcher.over_frame(numbered.rows, partial(_read_rows, reading, numbered.numbering)))
            else:
                lines = lines_of(launcher.spark, reading.source.path)
                outputs.append(launcher.over_frame(lines, partial(_read_lines, reading)))
        if divided.of_files:
            outputs.append(launcher.on_executors(divided.of_files))
        return launcher.united(outputs)

    def _has_types(self, source: Source) -> bool:
        return source in self._numbered or source.is_folder or is_parquet(source.name)

    def _load(self, spark: SparkSession, reading: RowReading) -> NumberedFrame:
        source = reading.source
        if source not in self._numbered:
            if source.delta_version is None:
                frame = spark.read.parquet(literal_for_spark(source.path))
            else:
                require_delta(spark)
                reader = spark.read.format("delta").option("versionAsOf", source.delta_version)
                frame = reader.load(for_spark(source.path))
            self._numbered[source] = number_rows(frame, reading.wanted, source)
        return self._numbered[source]


def _read_rows(reading: RowReading, numbering: Numbering, batches: Iterator[pa.RecordBatch]) -> Iterator[Output]:
    return reading.task(numbering.read(batches))


def _read_lines(reading: Reading, lines: Iterator[pa.RecordBatch]) -> Iterator[Output]:
    stream = joined(lines)
    if isinstance(reading, ByteReading):
        return reading.task(lambda: nullcontext(stream))
    source = reading.source
    return reading.task(read_text(stream, source.path, source.name, reading.wanted, reading.settings))
