"""Kafka, Delta tables and folders as one stream of unparsed payloads."""

from functools import reduce

from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as sql

from banditlib.backends.spark.folders import unshared
from banditlib.backends.spark.internals import in_session
from banditlib.backends.spark.kafka import reader_options
from banditlib.backends.spark.query import FILES_OF_ANY_AGE, whole_files
from banditlib.backends.spark.session import load_kafka, require_delta
from banditlib.core.errors import BanditError
from banditlib.core.live_settings import LiveSettings, SourceSettings
from banditlib.store.listing import Files
from banditlib.store.paths import for_spark, literal_for_spark, normalise


def payload_stream(users_spark: SparkSession, own: SparkSession, files: Files, live: LiveSettings) -> DataFrame:
    """Rows of PAYLOADS. Folders give none: the checkpoint names each batch's files, and `folders` reads them."""
    frames = []
    for number, source in enumerate(live.streams):
        # Under Spark's default settings, a micro-batch would start a task for each of its files, only to look it up.
        frame = (
            in_session(users_spark, _read(own, files, source)) if source.folder else _read(users_spark, files, source)
        )
        frames.append(frame.withColumn("is_reward", sql.lit(number > 0)))
    return reduce(DataFrame.union, frames)


def _read(spark: SparkSession, files: Files, source: SourceSettings) -> DataFrame:
    if source.kafka:
        load_kafka(spark)
        messages = spark.readStream.format("kafka").options(**reader_options(source)).load()
        partition = sql.concat_ws("/", "topic", "partition")
        return _columns(messages, partition, sql.col("offset"), sql.col("value"), sql.col("timestamp"))

    path = normalise(source.delta or source.folder or "")
    if not files.exists(f"{path}/_delta_log" if source.delta else path):
        raise BanditError(f"no such {'Delta table' if source.delta else 'folder'}: {path}")
    limits = {"maxFilesPerTrigger": str(source.batch_limit)} | FILES_OF_ANY_AGE
    limits["maxCachedFiles"] = "0"  # The end of a cached listing is a short batch, which would hide a backlog.
    reader = spark.readStream.options(**limits | source.options)
    if source.delta:
        require_delta(spark)
        rows = reader.format("delta").load(for_spark(path))
        message = sql.to_json(sql.struct("*"), _JSON_OPTIONS)
        return _columns(rows, sql.input_file_name(), sql.lit(0), message, sql.current_timestamp())
    nothing = whole_files(reader, literal_for_spark(path)).where(sql.col("length") < 0)
    return _columns(nothing, sql.col("path"), sql.lit(None), sql.lit(None), sql.col("modificationTime"))


_MICROSECONDS = "yyyy-MM-dd'T'HH:mm:ss.SSSSSS"
_JSON_OPTIONS = {"timestampFormat": f"{_MICROSECONDS}XXX", "timestampNTZFormat": _MICROSECONDS, "timeZone": "UTC"}


def _columns(rows: DataFrame, file: Column, line: Column, payload: Column, arrived: Column) -> DataFrame:
    return rows.select(
        file.alias("file"),
        line.cast("long").alias("line"),
        payload.cast("binary").alias("payload"),
        sql.lit(None).cast("string").alias("local_path"),
        sql.unix_micros(arrived).alias("arrived"),
        *unshared(),
    )
