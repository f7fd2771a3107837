"""Every use of PySpark's private names, and of the JVM behind them. PySpark has no public way to do these things.

`tests/engines/test_spark_internals.py` has a test for each, and another that no other module uses such names.
"""

import json
import os
import subprocess
import threading
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from typing import Any

from pyspark import SparkConf, SparkContext, StorageLevel
from pyspark.java_gateway import launch_gateway
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql.types import StructType

_active_session_lock = threading.Lock()


def context_is_running() -> bool:
    return SparkContext._active_spark_context is not None


def context_was_stopped(spark: SparkSession) -> bool:
    context: Any = spark.sparkContext._jsc
    return context is None or bool(context.sc().isStopped())


def jvm_exists() -> bool:
    """spark-submit starts the JVM before Python, and names its port."""
    return SparkContext._gateway is not None or "PYSPARK_GATEWAY_PORT" in os.environ


def launch_jvm(settings: SparkConf, quiet: bool) -> None:
    """Start the JVM but no SparkContext, so that jars can still be added to it."""
    streams = {"stderr": subprocess.DEVNULL, "stdout": subprocess.DEVNULL} if quiet else {}
    SparkContext._ensure_initialized(gateway=launch_gateway(settings, streams))


def connect_to_jvm() -> None:
    SparkContext._ensure_initialized()


def java_property(name: str) -> str | None:
    value: str | None = _jvm().System.getProperty(name)
    return value


def spark_version() -> str:
    """Of the JVM, before there is a context."""
    return str(_jvm().org.apache.spark.SparkBuildInfo.spark_version())


def hadoop_version() -> str:
    return str(_jvm().org.apache.hadoop.util.VersionInfo.getVersion())


def driver_has_class(name: str) -> bool:
    return _class_loader().getResource(name.replace(".", "/") + ".class") is not None


def add_driver_jars(uris: Sequence[str]) -> None:
    for uri in uris:
        _class_loader().addURL(_jvm().java.net.URL(uri))


def add_executor_jars(spark: SparkSession, uris: Sequence[str]) -> None:
    context: Any = spark.sparkContext._jsc
    for uri in uris:
        context.addJar(uri)


def task_slots(spark: SparkSession) -> int:
    """How many tasks the executors that are alive can run at once. `defaultParallelism` may be set to anything."""
    context: Any = spark.sparkContext._jsc
    profile = context.sc().resourceProfileManager().defaultResourceProfile()
    return int(context.sc().maxNumConcurrentTasks(profile))


def create_frame(spark: SparkSession, rows: Any, schema: StructType) -> DataFrame:
    """`createDataFrame`, which would also make `spark` the active session in place of the user's."""
    sessions = SparkSession._get_j_spark_session_class(_jvm())
    with _active_session_lock:
        in_python = SparkSession._activeSession
        in_jvm = sessions.getActiveSession()
        try:
            return spark.createDataFrame(rows, schema)
        finally:
            SparkSession._activeSession = in_python
            if in_jvm.isDefined():
                sessions.setActiveSession(in_jvm.get())
            else:
                sessions.clearActiveSession()


def in_session(spark: SparkSession, stream: DataFrame) -> DataFrame:
    """A stream whose query will start in `spark`. Its source keeps the session that it was made in."""
    plan = stream._jdf.queryExecution().analyzed()
    return DataFrame(_jvm().org.apache.spark.sql.classic.Dataset.ofRows(spark._jsparkSession, plan), spark)  # type: ignore[call-arg]


def hadoop_path(path: str) -> Any:
    return _jvm().org.apache.hadoop.fs.Path(path)


def hadoop_file_system(spark: SparkSession, path: str) -> Any:
    """Hadoop's FileSystem for a path, with the session's connectors and credentials."""
    return hadoop_path(path).getFileSystem(spark._jsparkSession.sessionState().newHadoopConf())


def planned_offsets(spark: SparkSession) -> list[tuple[Any, Any]]:
    """For each source of the query whose micro-batch this thread is in: where that ends, and the newest offset.

    The query's progress has the same JSON, but only once the micro-batch is over.
    """
    query = spark.streams.get(spark.sparkContext.getLocalProperty("sql.streaming.queryId") or "")
    assert query is not None
    execution = query._jsq.streamingQuery()
    ends, latest = execution.availableOffsets(), execution.latestOffsets()

    def parsed(offset: Any) -> Any:
        return json.loads(offset.get().json()) if offset.isDefined() and offset.get() is not None else None

    sources = execution.sources()
    return [(parsed(ends.get(one)), parsed(latest.get(one))) for one in map(sources.apply, range(sources.size()))]


def kafka_offsets(settings: dict[str, str], topics: Sequence[str]) -> dict[str, range]:
    """The offsets that the brokers hold, by partition such as `clicks/0`. `settings` are those of a Kafka client."""
    kafka = _jvm().org.apache.kafka
    isolation = kafka.common.IsolationLevel.valueOf(settings["isolation.level"].upper())
    options = kafka.clients.admin.ListOffsetsOptions(isolation)
    # Spark adds its delegation token, if it has one for these brokers.
    updater = _jvm().org.apache.spark.kafka010.KafkaConfigUpdater("source", _jvm().PythonUtils.toScalaMap(settings))
    with closing(kafka.clients.admin.AdminClient.create(updater.setAuthenticationConfigIfNeeded().build())) as admin:
        described = admin.describeTopics(list(topics)).allTopicNames().get()
        counts = {topic: described[topic].partitions().size() for topic in topics}
        keys = {f"{topic}/{n}": kafka.common.TopicPartition(topic, n) for topic in topics for n in range(counts[topic])}

        def offsets(which: Any) -> dict[str, int]:
            found = admin.listOffsets(dict.fromkeys(keys.values(), which), options)
            return {partition: found.partitionResult(key).get().offset() for partition, key in keys.items()}

        earliest = offsets(kafka.clients.admin.OffsetSpec.earliest())
        latest = offsets(kafka.clients.admin.OffsetSpec.latest())
    return {partition: range(earliest[partition], latest[partition]) for partition in keys}


@contextmanager
def computed_once(frame: DataFrame) -> Iterator[DataFrame]:
    """Keep a frame's rows on the executors' disks, so that several uses do not each run its function again."""
    kept = frame.localCheckpoint(eager=False, storageLevel=StorageLevel.DISK_ONLY)
    try:
        yield kept
    finally:
        kept._jdf.queryExecution().analyzed().rdd().unpersist(False)


def _jvm() -> Any:
    return SparkContext._jvm


def _class_loader() -> Any:
    return _jvm().Thread.currentThread().getContextClassLoader()
