"""A micro-batch of `learn`: its payloads are parsed, joined to the stored messages, and made into a segment."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial, reduce

import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as sql

from banditlib.backends.live import Join, KeptMessages, LiveFile, MicroBatch, ParsedBatch, Parser
from banditlib.backends.outcome import Outcome, with_retries
from banditlib.backends.spark.folders import parse_files
from banditlib.backends.spark.internals import computed_once
from banditlib.backends.spark.joining import decide, remembered, stirs
from banditlib.backends.spark.outputs import Launcher, launch
from banditlib.backends.spark.session import no_rows, spark_schema
from banditlib.backends.spark.tables import read_frame
from banditlib.core.markers import DUPLICATE_MESSAGE
from banditlib.core.messages import PARSED, PARSER_OUTPUT
from banditlib.core.tasks import Output, Rows
from banditlib.store.schemas import MESSAGES

_BROADCAST_IDS = 2_000_000


class SparkMicroBatch(MicroBatch):
    def __init__(self, spark: SparkSession, messages: DataFrame | None, query: str, number: int) -> None:
        """`messages` are the payloads from Kafka and Delta, if there is such a source."""
        super().__init__(query, number)
        self._spark = spark
        self._messages = messages

    @contextmanager
    def parse(self, parser: Parser, files: Sequence[LiveFile]) -> Iterator[ParsedBatch]:
        frames = parse_files(self._spark, files, parser)
        if self._messages is not None:
            spread = self._messages.coalesce(self._spark.sparkContext.defaultParallelism)
            frames.append(spread.mapInArrow(parser, spark_schema(PARSER_OUTPUT)))
        with computed_once(_united(self._spark, frames)) as parsed:
            yield _Parsed(parsed)


def survey(spark: SparkSession, files: Sequence[LiveFile], parser: Parser) -> list[str]:
    return _lanes(_united(spark, parse_files(spark, files, parser)))


def _united(spark: SparkSession, frames: Sequence[DataFrame]) -> DataFrame:
    return reduce(DataFrame.union, frames) if frames else no_rows(spark, spark_schema(PARSER_OUTPUT))


def _lanes(parsed: DataFrame) -> list[str]:
    return [row.lane for row in parsed.where(sql.col("lane").isNotNull()).select("lane").collect()]


class _Parsed(ParsedBatch):
    def __init__(self, rows: DataFrame) -> None:
        self._rows = rows
        self._spark = rows.sparkSession

    def lanes(self) -> list[str]:
        return _lanes(self._rows)

    @contextmanager
    def join(self, join: Join) -> Iterator[Outcome]:
        is_message = sql.col("reason").isNull() & sql.col("lane").isNull()
        if join.copies:
            is_copied = is_message & sql.col("event_id").isNull() & sql.col("file").isin(list(join.copies))
            reason = sql.when(is_copied, DUPLICATE_MESSAGE).otherwise(sql.col("reason"))
            self._rows = self._rows.withColumn("reason", reason)
        new = self._rows.where(is_message).select(*PARSED.names)
        earlier = self._earlier(new, join) if join.any_stored else None
        with computed_once(decide(new, earlier, join.clock, join.two_streams, join.in_order, join.earning)) as decided:

            def outputs(launcher: Launcher) -> DataFrame:
                events = launcher.over_frame(self._settled(decided), join.task)
                kept = launcher.over_frame(_to_keep(decided, join), partial(_keep, join.segment))
                return launcher.united([events, kept])

            with with_retries(partial(launch, self._spark, join.run, outputs)) as outcome:
                yield outcome

    def _earlier(self, new: DataFrame, join: Join) -> DataFrame:
        # Delta's statistics round times down to the millisecond.
        recent = pc.field("time") >= pa.scalar(join.clock.forgotten - 1_000, MESSAGES.field("time").type)
        stored = read_frame(self._spark, join.run, "messages", recent)
        # The ids that stir are broadcast. After a pause in traffic they can be all that were waiting.
        stirring = join.new_messages
        if join.two_streams:
            stirring += stored.where(stirs(join.clock)).count()
        return remembered(
            stored, join.clock, join.two_streams, new if stirring <= _BROADCAST_IDS else None, join.earning
        )

    def _settled(self, decided: DataFrame) -> DataFrame:
        """The impressions that are due and all rejects, in one partition and in an order that no retry can change."""
        rejected = sql.col("reason").isNotNull()
        rows = decided.where(sql.col("due") | rejected).select(*PARSED.names, "reason", "content", "conflicts")
        rows = rows.unionByName(self._rows.where(rejected), allowMissingColumns=True)
        return rows.repartition(1).sortWithinPartitions("time", "event_id", "file", "line", "content")


def _to_keep(decided: DataFrame, join: Join) -> DataFrame:
    messages = decided.where("keep").withColumn("segment", sql.lit(join.segment).cast("long"))
    if not join.two_streams:  # Those that are learnt now are remembered only to spot duplicates.
        waits = ~sql.col("due")
        messages = messages.withColumns({name: sql.when(waits, sql.col(name)) for name in ("candidates", "features")})
    return messages.select(*MESSAGES.names)


def _keep(segment: int, batches: Iterator[pa.RecordBatch]) -> Iterator[Output]:
    count = 0
    for batch in batches:
        count += len(batch)
        yield Rows("messages", segment, batch.cast(MESSAGES))
    yield KeptMessages(count)
