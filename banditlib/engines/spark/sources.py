"""The query of `learn`. It reads Kafka and Delta tables as one stream of unparsed payloads.

It starts where the run's markers say, so its checkpoint is only temporary.
"""

import json
import tempfile
from collections import defaultdict
from collections.abc import Mapping
from functools import reduce
from typing import Any

from delta.tables import DeltaTable
from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as sql

from banditlib.core.errors import BanditError
from banditlib.core.live_settings import SourceSettings
from banditlib.core.markers import SourcePosition
from banditlib.engines.live import DeltaPlan, KafkaPlan, MicroBatch, Stream
from banditlib.engines.spark import internals
from banditlib.engines.spark.query import SPARK_ERRORS, Query
from banditlib.store.paths import for_spark, normalise

ONLY_COMMITTED = {"kafka.isolation.level": "read_committed"}
_ADMIN_CLIENT = "org.apache.kafka.clients.admin.Admin"
_EARLIEST = -2  # Spark's name for a partition's first offset.
_ALL_FILES = 2**31 - 1
_IN_HASTE = {"kafka.default.api.timeout.ms": "3000", "kafka.request.timeout.ms": "3000"}
_USUAL_FETCH, _LARGEST_FETCH = 2**20, 2**23  # Bytes of one partition. The first is Kafka's default.
_FETCHED_BYTES = 2**24  # Of all partitions together, if they are few.


def run_query(users_spark: SparkSession, own: SparkSession, stream: Stream) -> None:
    sources = stream.sources.streams
    streamed = [number for number, source in enumerate(sources) if not source.folder]
    frames = []
    for number in streamed:
        source, start = sources[number], stream.start.sources[number]
        frame = _kafka(users_spark, source, start) if source.kafka else _delta(users_spark, own, source, start)
        frames.append(frame.withColumn("is_reward", sql.lit(number > 0)))
    has_folder = len(streamed) < len(sources)
    if has_folder and (stream.poll_seconds is not None or not streamed):
        frames.append(_ticks(users_spark))

    def on_batch(payloads: DataFrame, number: int) -> None:
        if not streamed:
            stream.on_batch(MicroBatch())
            return
        planned = zip(streamed, internals.planned_offsets(internals.current_query(users_spark)), strict=False)
        plans = {number: _plan(sources[number], end, latest) for number, (end, latest) in planned if end}
        stream.on_batch(MicroBatch(payloads, plans))

    payloads = reduce(DataFrame.union, frames)
    with (
        tempfile.TemporaryDirectory(prefix="banditlib-") as checkpoint,
        Query(stream.name, payloads, on_batch, stream.poll_seconds, checkpoint) as query,
    ):
        while not stream.stop.is_set() and not query.ended(0.2):
            query.if_idle(stream.on_idle)


def _plan(source: SourceSettings, end: Any, latest: Any) -> KafkaPlan | DeltaPlan:
    """From the JSON in which a query's progress shows a source's offsets."""
    if source.kafka:
        return KafkaPlan(_by_partition(end), _by_partition(latest or end))
    assert end["index"] < 0, "a micro-batch takes whole versions"
    return DeltaPlan(end["reservoirId"], end["reservoirVersion"])


def _by_partition(offsets: Mapping[str, Mapping[str, int]]) -> dict[str, int]:
    return {f"{topic}/{number}": offset for topic, own in offsets.items() for number, offset in own.items()}


def _ticks(spark: SparkSession) -> DataFrame:
    """A micro-batch without rows at each poll, in which the job lists its folders.

    Spark's file source would need a lasting checkpoint, or else look every file up again at each start.
    """
    ticks = spark.readStream.format("rate-micro-batch").options(rowsPerBatch=1, numPartitions=1).load()
    nothing = _columns(ticks.where("value < 0"), sql.lit(""), sql.lit(None), sql.lit(None), sql.col("timestamp"))
    return nothing.withColumn("is_reward", sql.lit(False))


def _kafka(spark: SparkSession, source: SourceSettings, start: SourcePosition) -> DataFrame:
    partitions = held_offsets(source) if start.offsets else _offsets_in_haste(source)
    options = _fetch_size(len(partitions)) | _kafka_options(source)
    if start.offsets:
        by_topic: dict[str, dict[str, int]] = defaultdict(dict)
        for partition in partitions or start.offsets:  # Spark must be given just those that exist.
            topic, _, number = partition.rpartition("/")
            by_topic[topic][number] = start.offsets.get(partition, _EARLIEST)
        options = {name: value for name, value in options.items() if not name.startswith("starting")}
        options["startingoffsets"] = json.dumps(by_topic)
    messages = spark.readStream.format("kafka").options(**options).load()
    place = sql.concat_ws("/", "topic", "partition")
    return _columns(messages, place, sql.col("offset"), sql.col("value"), sql.col("timestamp"))


def _offsets_in_haste(source: SourceSettings) -> dict[str, range]:
    """Empty unless the brokers answer at once. Spark's reader then waits for them, or says what is wrong."""
    try:
        return held_offsets(source, _IN_HASTE)
    except SPARK_ERRORS:
        return {}


def _fetch_size(partitions: int) -> dict[str, str]:
    """Each fetch costs Spark two more requests. But it keeps the rest of each partition's last one in memory."""
    size = min(_FETCHED_BYTES // partitions, _LARGEST_FETCH) if partitions else 0
    return {"kafka.max.partition.fetch.bytes": str(max(size, _USUAL_FETCH))}


def _kafka_options(source: SourceSettings) -> dict[str, str]:
    """Spark takes the names of its options in any case."""
    options = {
        "kafka.bootstrap.servers": source.kafka or "",
        "subscribe": source.topic or "",
        "startingoffsets": "earliest",
        **ONLY_COMMITTED,
        "maxoffsetspertrigger": str(source.batch_limit),
        # Spark's cost is by the poll, and Kafka's own defaults are 500 messages and a socket buffer of 64 KB.
        "kafka.max.poll.records": "50000",
        "kafka.receive.buffer.bytes": "-1",  # The system's choice.
    }
    for name, value in source.reader_options.items():
        options[name if name.startswith("kafka.") else name.lower()] = value
    if _can_ask_brokers():
        options["failondataloss"] = "false"  # The job stops by itself, once it has recorded what was lost.
    return options


def held_offsets(source: SourceSettings, further: Mapping[str, str] | None = None) -> dict[str, range]:
    if not _can_ask_brokers():
        return {}
    options = {**_kafka_options(source), **(further or {})}
    settings = {name.removeprefix("kafka."): value for name, value in options.items() if name.startswith("kafka.")}
    return internals.kafka_offsets(settings, source.topics)


def _can_ask_brokers() -> bool:
    """Some platforms ship Kafka's client under another name."""
    return internals.driver_has_class(_ADMIN_CLIENT)


def _delta(users_spark: SparkSession, own: SparkSession, source: SourceSettings, start: SourcePosition) -> DataFrame:
    """A micro-batch takes all new versions whole, since a query cannot start in the middle of one."""
    path = normalise(source.delta or "")
    if start.table not in (None, DeltaTable.forPath(own, for_spark(path)).detail().collect()[0].id):
        raise BanditError(
            f"the Delta table {path} was made anew since the run last read it; "
            "begin a new --out, with start_from to keep the model"
        )
    options = source.reader_options | {"maxFilesPerTrigger": str(_ALL_FILES)}
    if start.version is not None:
        options = {name: value for name, value in options.items() if not name.lower().startswith("starting")}
        options["startingVersion"] = str(start.version)
    own.conf.set("spark.databricks.delta.changeDataFeed.timestampOutOfRange.enabled", "true")  # It may not exist yet.
    rows = own.readStream.options(**options).format("delta").load(for_spark(path))
    payloads = rows_as_payloads(rows, sql.input_file_name())
    if start.read_files:
        payloads = payloads.where(~sql.substring_index("file", "/", -1).isin(*start.read_files))
    return internals.in_session(users_spark, payloads)


_MICROSECONDS = "yyyy-MM-dd'T'HH:mm:ss.SSSSSS"
_JSON_OPTIONS = {"timestampFormat": f"{_MICROSECONDS}XXX", "timestampNTZFormat": _MICROSECONDS, "timeZone": "UTC"}


def rows_as_payloads(rows: DataFrame, place: Column) -> DataFrame:
    message = sql.to_json(sql.struct("*"), _JSON_OPTIONS)
    return _columns(rows, place, sql.lit(0), message, sql.current_timestamp())


def _columns(rows: DataFrame, file: Column, line: Column, payload: Column, arrived: Column) -> DataFrame:
    return rows.select(
        file.alias("file"),
        line.cast("long").alias("line"),
        payload.cast("binary").alias("payload"),
        sql.unix_micros(arrived).alias("arrived"),
    )
