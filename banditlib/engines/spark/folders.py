"""The files of a live folder as payloads. No large file is ever held whole in memory."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial, reduce
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.parse import unquote

import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as sql
from pyspark.sql.types import StructType

from banditlib.core.live_settings import SourceSettings
from banditlib.core.messages import PAYLOADS
from banditlib.engines.live import LiveFile, Parser
from banditlib.engines.spark.files import joined, lines_of
from banditlib.engines.spool import file_payload, local_payloads
from banditlib.store.listing import Source
from banditlib.store.paths import from_hadoop, is_local, literal_for_spark, normalise

WHOLE_BYTES = 2**23  # Up to this size, Spark hands over a file of another file system as one value.
_COPY_BYTES = 2**20


def folder_names(spark: SparkSession, source: SourceSettings) -> list[str]:
    """This takes no job."""
    return [from_hadoop(unquote(uri)) for uri in _folder(spark, source).inputFiles()]


def folder_files(spark: SparkSession, source: SourceSettings) -> list[Source]:
    rows = _folder(spark, source).select("path", "length", sql.unix_millis("modificationTime")).coalesce(1).collect()
    return [Source(from_hadoop(path), size, modified) for path, size, modified in rows]


def _folder(spark: SparkSession, source: SourceSettings) -> DataFrame:
    reader = spark.read.format("binaryFile").options(**source.reader_options)
    reader = reader.options(recursiveFileLookup=True, ignoreMissingFiles=True)
    return reader.load(literal_for_spark(normalise(source.folder or "")))


def parse_files(spark: SparkSession, files: Sequence[LiveFile], parser: Parser, schema: StructType) -> list[DataFrame]:
    """Frames of what the parser gives, which together cover the files."""
    cores = spark.sparkContext.defaultParallelism
    local = [file for file in files if is_local(file.source.path)]
    remote = [file for file in files if not is_local(file.source.path)]
    small = [file for file in remote if file.source.size <= WHOLE_BYTES]
    large = [file for file in remote if file.source.size > WHOLE_BYTES]

    frames = []
    if local:
        shares = local_payloads(local, cores)
        numbers = spark.range(0, len(shares), 1, len(shares))
        frames.append(numbers.mapInArrow(partial(_parse_local, parser, shares), schema))
    if small:
        frames.append(_whole_files(spark, small).coalesce(cores).mapInArrow(parser, schema))
    for file in large:
        frames.append(lines_of(spark, file.source.path).mapInArrow(partial(_parse_lines, parser, file), schema))
    return frames


def _whole_files(spark: SparkSession, files: Sequence[LiveFile]) -> DataFrame:
    frames = []
    for is_reward in sorted({file.is_reward for file in files}):
        paths = [literal_for_spark(file.source.path) for file in files if file.is_reward == is_reward]
        payloads = (
            spark.read.format("binaryFile")
            .load(paths)
            .select(
                sql.lit(is_reward).alias("is_reward"),
                sql.col("path").alias("file"),
                sql.lit(None).cast("long").alias("line"),
                sql.col("content").alias("payload"),
                sql.unix_micros("modificationTime").alias("arrived"),
            )
        )
        frames.append(payloads)
    return reduce(DataFrame.union, frames)


def _parse_local(
    parser: Parser, shares: Sequence[pa.RecordBatch], numbers: Iterable[pa.RecordBatch]
) -> Iterator[pa.RecordBatch]:
    for batch in numbers:
        for number in batch["id"].to_pylist():
            yield from parser([shares[number]])


def _parse_lines(parser: Parser, file: LiveFile, lines: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """The lines are put together again on the executor's disk. That serves Parquet too, whatever its bytes are."""
    with TemporaryDirectory() as folder:
        copy = Path(folder, file.source.name[-100:])  # Its end tells the format.
        with copy.open("wb") as target, joined(lines) as source:
            while block := source.read(_COPY_BYTES):
                target.write(block)
            target.truncate(max(target.tell() - 1, 0))  # The last line was given a line feed that it may not have had.
        yield from parser([pa.RecordBatch.from_pylist([file_payload(file, file.source.path, str(copy))], PAYLOADS)])
