"""The Delta tables under one folder. Spark writes them all."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from filelock import FileLock, Timeout
from pyspark import StorageLevel
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as sql
from pyspark.sql.pandas.types import from_arrow_schema

from banditlib.errors import BanditError
from banditlib.storage import listing
from banditlib.storage.paths import for_spark, is_local
from banditlib.storage.schemas import check_version
from banditlib.storage.snapshot import open_table


class Tables:
    def __init__(self, spark: SparkSession, root: str) -> None:
        """`root` is a normalised path."""
        self.spark, self.root = spark, root

    def location(self, name: str) -> str:
        return for_spark(f"{self.root}/{name}")

    def exists(self, name: str) -> bool:
        if is_local(self.root):
            return any(Path(self.root, name, "_delta_log").glob("*.json"))
        return bool(listing.matches(lambda: self.spark, f"{self.root}/{name}/_delta_log/*.json"))

    def read(self, name: str) -> DataFrame:
        return self.spark.read.format("delta").load(self.location(name))

    def collect(self, name: str, schema: pa.Schema) -> pa.Table:
        """A small table on the driver, empty if it does not exist. A local one is read without a Spark job."""
        if not self.exists(name):
            return schema.empty_table()
        snapshot = open_table(self.root, name) if is_local(self.root) else None
        return (snapshot.to_table() if snapshot else self.read(name).toArrow()).select(schema.names).cast(schema)

    def markers(self, name: str, schema: pa.Schema) -> list[dict[str, Any]]:
        """The rows of `segments` or `progress`, in order."""
        check_version(self.collect(name, pa.schema([schema.field("format_version")])), self.root)
        rows = self.collect(name, schema).sort_by("segment").to_pylist()
        if [row["segment"] for row in rows] != list(range(len(rows))):
            raise BanditError(f"{self.root}/{name} skips or repeats a segment: it was edited, or had two writers")
        return rows

    def append(self, name: str, rows: DataFrame | pa.Table) -> None:
        self._write(name, rows, "append")

    def overwrite(self, name: str, rows: DataFrame | pa.Table) -> None:
        self._write(name, rows, "overwrite")

    def discard_from(self, name: str, segment: int) -> None:
        """Remove what an unfinished commit left: rows of this segment or a later one."""
        if not self.exists(name):
            return
        snapshot = open_table(self.root, name) if is_local(self.root) else None
        if snapshot is None or snapshot.count_rows(filter=pc.field("segment") >= segment):
            jvm: Any = self.spark._jvm
            table = jvm.io.delta.tables.DeltaTable.forPath(self.spark._jsparkSession, self.location(name))
            table.delete((sql.col("segment") >= segment)._jc)

    def _write(self, name: str, rows: DataFrame | pa.Table, mode: str) -> None:
        if isinstance(rows, pa.Table):
            rows = self.spark.createDataFrame(rows, from_arrow_schema(rows.schema)).coalesce(1)
        rows.write.format("delta").mode(mode).save(self.location(name))


@contextmanager
def sole_writer(root: str) -> Iterator[None]:
    """Refuse a second writer to a local folder. The system frees the lock however the process ends."""
    if not is_local(root):
        yield
        return
    try:
        Path(root).mkdir(parents=True, exist_ok=True)
        lock = FileLock(Path(root, ".lock")).acquire(timeout=0)
    except Timeout:
        raise BanditError(f"another job is writing to {root}; stop it or choose another folder") from None
    except OSError as error:
        raise BanditError(f"cannot write to {root}: {error.strerror}") from None
    with lock:
        yield


@contextmanager
def computed_once(frame: DataFrame) -> Iterator[DataFrame]:
    """Keep a frame's rows on the executors' disks, so that several writes do not each run its function again."""
    kept = frame.localCheckpoint(eager=False, storageLevel=StorageLevel.DISK_ONLY)
    try:
        yield kept
    finally:
        kept._jdf.queryExecution().analyzed().rdd().unpersist(False)
