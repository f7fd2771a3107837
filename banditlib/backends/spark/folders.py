"""The files of a live folder as payloads. No large file is ever held whole in memory."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from functools import partial, reduce
from pathlib import Path
from tempfile import TemporaryDirectory

import pyarrow as pa
from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as sql

from banditlib.backends.live import LiveFile, Parser, from_hadoop
from banditlib.backends.spark.session import spark_schema
from banditlib.backends.spark.text_files import joined, lines_of
from banditlib.core.live_settings import SourceSettings
from banditlib.core.messages import PARSER_OUTPUT, PAYLOADS
from banditlib.readers.messages import holds_json
from banditlib.store.listing import Source
from banditlib.store.paths import is_local, literal_for_spark, normalise

WHOLE_BYTES = 2**23  # Up to this size, Spark hands over a file of another file system as one value.
_BYTES_PER_FILE = 2**16  # Opening a file costs about as much as parsing this many bytes.
_COPY_BYTES = 2**20
_LEAST_SPAN_BYTES = 2**22  # A file is shared among tasks only if each gets this much.


def list_folder(spark: SparkSession, source: SourceSettings) -> list[Source]:
    """Spark lists it, so that the same files are hidden or filtered as in the stream. Empty ones are left out."""
    reader = spark.read.format("binaryFile").options(**source.options).option("recursiveFileLookup", True)
    found = reader.load(literal_for_spark(normalise(source.folder or "")))
    rows = found.select("path", "length", sql.unix_millis("modificationTime")).coalesce(1).collect()
    return [Source(from_hadoop(path), size, modified) for path, size, modified in rows]


def parse_files(spark: SparkSession, files: Sequence[LiveFile], parser: Parser) -> list[DataFrame]:
    """Frames of PARSER_OUTPUT, which together cover the files."""
    schema = spark_schema(PARSER_OUTPUT)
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


def local_payloads(files: Sequence[LiveFile], cores: int) -> list[pa.RecordBatch]:
    """One batch for each task. Each file or span of one, from the largest down, goes where there is least work."""
    total = sum(file.source.size + _BYTES_PER_FILE for file in files)
    span_bytes = max(total // cores, _LEAST_SPAN_BYTES)
    pieces = [piece for file in files for piece in _pieces(file, span_bytes)]
    shares: list[list[dict[str, object]]] = [[] for _ in range(min(cores, len(pieces), 1 + total // _LEAST_SPAN_BYTES))]
    work = [0] * len(shares)
    for size, payload in sorted(pieces, key=lambda piece: -piece[0]):
        lightest = work.index(min(work))
        shares[lightest].append(payload)
        work[lightest] += size + _BYTES_PER_FILE
    return [pa.RecordBatch.from_pylist(share, PAYLOADS) for share in shares]


def _pieces(file: LiveFile, span_bytes: int) -> Iterator[tuple[int, dict[str, object]]]:
    """Payloads with their sizes."""
    path, size = file.source.path, file.source.size
    payload = _payload(file, f"file:{path}", path)
    count = round(size / span_bytes) if holds_json(path) and not path.lower().endswith(".gz") else 1
    if count <= 1:
        yield size, payload
        return
    for first, stop in itertools.pairwise(size * number // count for number in range(count + 1)):
        yield size // count, payload | {"first_byte": first, "stop_byte": stop}


def unshared() -> list[Column]:
    """The last columns of PAYLOADS, for a row that is no span of a file."""
    return [sql.lit(None).cast("long").alias(name) for name in ("first_byte", "stop_byte")]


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
                sql.lit(None).cast("string").alias("local_path"),
                sql.unix_micros("modificationTime").alias("arrived"),
                *unshared(),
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
        yield from parser([pa.RecordBatch.from_pylist([_payload(file, file.source.path, str(copy))], PAYLOADS)])


def _payload(file: LiveFile, name: str, local_path: str) -> dict[str, object]:
    return {"is_reward": file.is_reward, "file": name, "local_path": local_path, "arrived": file.source.modified * 1000}
