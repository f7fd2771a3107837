"""Files on any file system that Spark has a connector for: listing them, and giving one to a task as bytes in order."""

import io
from collections.abc import Callable, Iterable
from contextlib import closing
from typing import Any

import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as sql

from banditlib.core.errors import BanditError
from banditlib.engines.spark.internals import hadoop_path
from banditlib.engines.spark.session import file_system
from banditlib.store.listing import Files, Source, is_hidden
from banditlib.store.paths import is_local, literal_for_spark


class SparkFiles(Files):
    def __init__(self, spark: Callable[[], SparkSession]) -> None:
        """Spark is started only for a path that is not local."""
        self._spark = spark

    def matches(self, pattern: str) -> list[Source]:
        if is_local(pattern):
            return super().matches(pattern)
        statuses = file_system(self._spark(), pattern).globStatus(hadoop_path(pattern))
        return [_source(status) for status in statuses or ()]

    def children(self, folder: str) -> list[Source]:
        if is_local(folder):
            return super().children(folder)
        statuses = file_system(self._spark(), folder).listStatus(hadoop_path(folder))
        return [source for source in map(_source, statuses) if not is_hidden(source.name)]

    def exists(self, path: str) -> bool:
        if is_local(path):
            return super().exists(path)
        return bool(file_system(self._spark(), path).exists(hadoop_path(path)))

    def status(self, path: str) -> Source | None:
        if is_local(path):
            return super().status(path)
        system = file_system(self._spark(), path)
        file = hadoop_path(path)
        return _source(system.getFileStatus(file))._replace(path=path) if system.exists(file) else None

    def read(self, path: str) -> bytes:
        if is_local(path):
            return super().read(path)
        with closing(file_system(self._spark(), path).open(hadoop_path(path))) as stream:
            return bytes(stream.readAllBytes())

    def delete(self, path: str) -> None:
        if is_local(path):
            super().delete(path)
        else:
            file_system(self._spark(), path).delete(hadoop_path(path), False)

    def move(self, path: str, target: str) -> None:
        if is_local(path):
            super().move(path, target)
            return
        system = file_system(self._spark(), path)
        system.mkdirs(hadoop_path(target).getParent())
        if not system.rename(hadoop_path(path), hadoop_path(target)):
            raise OSError(f"cannot move it to {target}")


def _source(status: Any) -> Source:
    return Source(status.getPath().toString(), status.getLen(), status.getModificationTime(), status.isDirectory())


def lines_of(spark: SparkSession, path: str) -> DataFrame:
    """The file's lines, in one partition. Spark inflates it if its name ends in .gz."""
    lines = spark.read.text(literal_for_spark(path), lineSep="\n")
    offset = sql.col("_metadata.file_block_start").alias("offset")
    return lines.select(sql.col("value").cast("binary"), offset).coalesce(1)


def joined(lines: Iterable[pa.RecordBatch]) -> io.BufferedReader:
    """The rows of `lines_of` as a file again."""
    return io.BufferedReader(_JoinedLines(lines))


class _JoinedLines(io.RawIOBase):
    def __init__(self, batches: Iterable[pa.RecordBatch]) -> None:
        self._batches = iter(batches)
        self._text = io.BytesIO()
        self._offset = 0

    def readable(self) -> bool:
        return True

    def readinto(self, target: Any) -> int:
        while not (count := self._text.readinto(target)):
            batch = next(self._batches, None)
            if batch is None:
                return 0
            offsets = [self._offset, *batch["offset"].to_pylist()]
            if offsets != sorted(offsets):
                raise BanditError("Spark read the parts of a file out of order; gzip the file, which keeps it whole")
            self._offset = offsets[-1]
            self._text = io.BytesIO(b"\n".join([*batch["value"].to_pylist(), b""]))
        return count
