"""Looking up users and items in a table that only Spark can reach, at a cost that does not follow its size.

The driver copies each file of the table once, in the layout in which `lookup` reads single records.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.parquet as pq
from pyspark.sql import SparkSession

from banditlib.backends.spark.internals import hadoop_path
from banditlib.backends.spark.session import file_system
from banditlib.store.copies import Copies
from banditlib.store.lookup import StateFiles
from banditlib.store.paths import for_spark
from banditlib.store.schemas import found_schema
from banditlib.store.staging import parquet_writer
from banditlib.store.storage import Disk

_GROUP_BYTES = 2**24


class StateCopies:
    def __init__(self, spark: SparkSession) -> None:
        self._spark = spark
        self._copies = Copies()

    def files(self, uris: Sequence[str], key: str, record_bytes: Mapping[str, int]) -> StateFiles:
        group_rows = max(_GROUP_BYTES // max(record_bytes.values(), default=1), 1)
        copies = self._copies.of(list(map(unquote, uris)), key, partial(self._copy, found_schema(key), group_rows))
        return StateFiles(Disk(), copies, key, record_bytes, indexes=None)

    def drop(self) -> None:
        self._copies.drop_all()

    def _copy(self, schema: pa.Schema, group_rows: int, path: str, target: Path) -> None:
        with TemporaryDirectory() as folder:
            whole = f"{folder}/whole.parquet"
            file_system(self._spark, path).copyToLocalFile(
                False, hadoop_path(path), hadoop_path(for_spark(whole)), True
            )
            with pq.ParquetFile(whole) as file, parquet_writer(str(target), schema, compressed=False) as writer:
                for batch in file.iter_batches(group_rows, columns=schema.names, use_threads=False):
                    writer.write_batch(batch.select(schema.names).cast(schema))
