"""A micro-batch of `learn`: its payloads are parsed, and then joined to the stored messages.

If tasks can reach the run, the parsed messages go from one job to the next in files. Otherwise they stay in Spark.
"""

import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial, reduce

import pyarrow as pa
from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as sql

from banditlib.core.messages import BULK, PARSER_OUTPUT, UNCODED_OUTPUT
from banditlib.core.tasks import Output
from banditlib.engines.live import Clock, Join, JoinShare, LiveEngine, LiveFile, MicroBatch, ParsedBatch, Parser
from banditlib.engines.outcome import Outcome, with_retries
from banditlib.engines.spark.folders import parse_files
from banditlib.engines.spark.internals import computed_once, in_session
from banditlib.engines.spark.outputs import Launcher, launch, spare_lasting_objects
from banditlib.engines.spark.session import no_rows, spark_schema
from banditlib.engines.spark.tables import read_frame
from banditlib.engines.spool import Spooled, SpooledBatch, join_alone, mapped_batches, parse_local, spool
from banditlib.store.direct import DirectTables
from banditlib.store.paths import is_local
from banditlib.store.storage import Disk, Storage
from banditlib.store.tables import Tables

_NOTES = pa.schema({"path": pa.string(), "lanes": pa.string()})
_BROADCAST_IDS = 2_000_000
_TASKS_PER_CORE = 2  # With one, the partitions of impressions could share a task while those of rewards have another.


def stirs(clock: Clock, two_streams: bool) -> Column:
    """Whether a stored message falls due, or may become an orphan."""
    if not two_streams:
        return _within(clock.falling_due)
    is_reward = sql.col("is_reward")
    return (_within(clock.falling_due) & ~is_reward) | (_within(clock.being_orphaned) & is_reward)


def remembered(stored: DataFrame, clock: Clock, two_streams: bool, new: DataFrame, few_ids: bool) -> DataFrame:
    """The stored messages that stir, and those that share an id with one of them or with a `new` one."""
    recent = stored.where(sql.col("time") > sql.timestamp_micros(sql.lit(clock.was.forgotten)))
    stirring = recent.where(stirs(clock, two_streams))
    others = recent.where(~stirs(clock, two_streams))
    if not two_streams:  # Only a late reward needs the whole of an impression that does not stir.
        others = others.drop(*BULK)
    ids = new.select("event_id").union(stirring.select("event_id"))
    hashes = ids.select(sql.xxhash64("event_id").alias("stirring")).hint("broadcast" if few_ids else "merge")
    others = others.join(hashes, sql.xxhash64("event_id") == sql.col("stirring"), "left_semi")
    return stirring.unionByName(others, allowMissingColumns=True)


def _within(times: range) -> Column:
    """In this form Parquet's statistics can skip the other messages."""
    start, stop = (sql.timestamp_micros(sql.lit(time)) for time in (times.start, times.stop))
    return (sql.col("time") >= start) & (sql.col("time") < stop)


@contextmanager
def parse(
    engine: LiveEngine, spark: SparkSession, parser: Parser, batch: MicroBatch, files: Sequence[LiveFile], run: Tables
) -> Iterator[ParsedBatch]:
    if not isinstance(run, DirectTables):
        with computed_once(_parsed(spark, partial(_uncoded, parser), UNCODED_OUTPUT, batch, files)) as parsed:
            yield _InSpark(parsed, run)
        return

    # Parsing has a fixed cost for each batch. Rows with lists must not get this: Spark's cost for those is square.
    spark.conf.set("spark.sql.execution.arrow.maxRecordsPerBatch", "50000")
    spark.conf.set("spark.sql.execution.arrow.maxBytesPerBatch", "3m")  # The JVM does not reuse larger buffers.
    with run.temporary_folder() as folder:
        spooled = parse_local(engine, parser, [file for file in files if is_local(file.source.path)], run, folder)
        others = [file for file in files if not is_local(file.source.path)]
        if others or batch.messages is not None:
            notes = _parsed(spark, partial(_only_notes, run.storage, folder, parser), _NOTES, batch, others)
            spooled += [Spooled(note.path, note.lanes.splitlines()) for note in notes.collect()]
        yield SpooledBatch(engine, run, folder, spooled)


def _parsed(
    spark: SparkSession, parser: Parser, output: pa.Schema, batch: MicroBatch, files: Sequence[LiveFile]
) -> DataFrame:
    schema = spark_schema(output)
    frames = parse_files(spark, files, parser, schema)
    if batch.messages is not None:
        spread = in_session(spark, batch.messages).coalesce(_TASKS_PER_CORE * spark.sparkContext.defaultParallelism)
        frames.append(spread.mapInArrow(parser, schema))
    return reduce(DataFrame.union, frames) if frames else no_rows(spark, schema)


def _uncoded(parser: Parser, payloads: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    return (batch.cast(UNCODED_OUTPUT) for batch in parser(payloads))


def _only_notes(
    storage: Storage, folder: str, parser: Parser, payloads: Iterable[pa.RecordBatch]
) -> Iterator[pa.RecordBatch]:
    """A parser that leaves its rows in a file, and gives one row with that file and the lanes."""
    spare_lasting_objects()
    spooled = spool(storage, folder, parser(payloads))
    yield pa.RecordBatch.from_pylist([{"path": spooled.path, "lanes": "\n".join(spooled.lanes)}], _NOTES)


class _InSpark(ParsedBatch):
    def __init__(self, rows: DataFrame, run: Tables) -> None:
        self._rows = rows
        self._run = run
        self._spark = rows.sparkSession

    def lanes(self) -> list[str]:
        return [row.lane for row in self._rows.where(sql.col("lane").isNotNull()).select("lane").collect()]

    def join(self, join: Join) -> AbstractContextManager[Outcome]:
        rows = self._rows.where(sql.col("lane").isNull()).withColumn("segment", sql.lit(None).cast("long"))
        if join.any_stored:
            rows = rows.unionByName(self._earlier(rows, join), allowMissingColumns=True)

        def outputs(launcher: Launcher) -> DataFrame:
            return launcher.over_frame(rows.repartition(1), partial(_join_rows, join))

        return with_retries(partial(launch, self._spark, self._run, outputs))

    def _earlier(self, new: DataFrame, join: Join) -> DataFrame:
        stored = read_frame(self._spark, self._run, "messages")
        # The ids that stir are broadcast. After a pause in traffic they can be all that were waiting.
        stirring = join.new_messages + stored.where(stirs(join.clock, join.two_streams)).count()
        return remembered(stored, join.clock, join.two_streams, new, few_ids=stirring <= _BROADCAST_IDS)


def _join_rows(join: Join, rows: Iterator[pa.RecordBatch]) -> Iterator[Output]:
    with tempfile.TemporaryDirectory() as folder:
        spooled = spool(Disk(), folder, rows, PARSER_OUTPUT.append(pa.field("segment", pa.int64())))
        yield from join_alone(join, Disk(), folder, JoinShare(mapped_batches(spooled.path)))
