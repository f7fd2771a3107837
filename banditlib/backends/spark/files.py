"""Listing files on any file system that Spark has a connector for."""

from collections.abc import Callable
from contextlib import closing
from typing import Any

from pyspark.sql import SparkSession

from banditlib.backends.spark.internals import hadoop_path
from banditlib.backends.spark.session import file_system
from banditlib.store.listing import Files, Source, is_hidden
from banditlib.store.paths import is_local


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
