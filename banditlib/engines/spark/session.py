"""Finding or starting Spark, and giving each command a session of its own."""

import json
import os
import re
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pyarrow as pa
from deltalake import Schema
from pyspark import SparkConf
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql.types import StructType
from pyspark.sql.utils import is_remote

from banditlib.core.errors import BanditError
from banditlib.engines.spark import internals
from banditlib.engines.spark.launch import (
    delta_jars,
    delta_package,
    kafka_jars,
    launch_settings,
    on_this_machine,
    require_java,
    s3_jars,
    spark_line,
)
from banditlib.engines.spark.query import LOG_LEVEL
from banditlib.store.direct import SMALL_FILE_BYTES
from banditlib.store.s3_access import DEFAULT_REGION, endpoint_in_environment, region_in_environment
from banditlib.store.schemas import BULKY_COLUMNS, TABLE_PROPERTIES

_DELTA_EXTENSION = "io.delta.sql.DeltaSparkSessionExtension"
_KAFKA_SOURCE = "org.apache.spark.sql.kafka010.KafkaSourceProvider"
_ALL_CORES = "local[*]"
S3A = "org.apache.hadoop.fs.s3a.S3AFileSystem"

# For a session that banditlib creates, unless spark-submit or spark-defaults.conf says otherwise.
_START_DEFAULTS = {
    "spark.app.name": "banditlib",
    "spark.sql.catalog.spark_catalog": "org.apache.spark.sql.delta.catalog.DeltaCatalog",
    "spark.ui.showConsoleProgress": "false",
    "spark.sql.codegen.cache.maxEntries": "2000",  # One micro-batch generates more than the default of 100 classes.
    # A job that has just lost an executor goes on with fewer tasks. By default it would first wait for ten minutes.
    "spark.scheduler.barrier.maxConcurrentTasksCheck.maxFailures": "1",
}
# By default glibc returns each chunk's arrays to the system, and the next chunk pays to have those pages cleared.
_WORKER_ENVIRONMENT = {"MALLOC_MMAP_THRESHOLD_": str(2**25), "MALLOC_TRIM_THRESHOLD_": str(2**27)}
# A live job needs the same memory again for each micro-batch, so it keeps more. Arrow allocates with mimalloc.
_LIVE_ENVIRONMENT = _WORKER_ENVIRONMENT | {"MALLOC_TRIM_THRESHOLD_": str(2**29), "MIMALLOC_PURGE_DELAY": "10000"}
# Spark keeps a thousand of each, even with nobody to see them.
_KEPT_FOR_THE_UI = ("spark.ui.retainedJobs", "spark.ui.retainedStages", "spark.sql.ui.retainedExecutions")
_TASK_SETTINGS = {
    "spark.sql.adaptive.enabled": "false",  # It would merge the partitions that shards are pinned to.
    "spark.sql.artifact.isolation.enabled": "false",  # Or each command would start its Python workers anew.
    "spark.sql.session.timeZone": "UTC",
    "spark.sql.execution.arrow.localRelationThreshold": "0",  # Rows inside a query plan make planning slow.
    "spark.sql.execution.arrow.useLargeVarTypes": "false",  # Tasks read the offsets of texts as 32 bits.
    "spark.sql.execution.arrow.maxBytesPerBatch": "16m",
    "spark.sql.parquet.columnarReaderBatchSize": "128",  # A row of `events` is a block of many kilobytes.
    "spark.sql.sources.parallelPartitionDiscovery.threshold": "10000",
    "spark.sql.sources.parallelPartitionDiscovery.parallelism": "2",
    "spark.sql.sources.partitionColumnTypeInference.enabled": "false",  # A folder called id=007 keeps its zeros.
}
# For the tables that Spark writes itself.
_DELTA_SETTINGS = {
    "parquet.block.size": str(2**24),
    **{f"parquet.enable.dictionary#{column}": "false" for column in BULKY_COLUMNS},
    **{f"parquet.column.statistics.enabled#{column}": "false" for column in BULKY_COLUMNS},
    **{
        f"spark.databricks.delta.properties.defaults.{key.removeprefix('delta.')}": value
        for key, value in TABLE_PROPERTIES.items()
    },
    "spark.databricks.delta.snapshotPartitions": "1",
    "spark.databricks.delta.optimize.minFileSize": str(SMALL_FILE_BYTES),
    "spark.databricks.delta.optimize.maxFileSize": str(2**26),
    "spark.databricks.delta.retentionDurationCheck.enabled": "false",  # `keep_seconds` may be under a week.
    "spark.databricks.delta.vacuum.logging.enabled": "false",  # It would add two commits to each table.
}

_starting = threading.Lock()


def start_spark(master: str | None = None, long_running: bool = False) -> SparkSession:
    """The running session, or a new one with Delta that is left running."""
    if is_remote() or os.environ.get("SPARK_REMOTE"):
        raise _connect_error()
    with _starting:
        if not internals.context_is_running():
            return _new_spark(master, long_running)
    spark = SparkSession.builder.getOrCreate()
    spark_line(spark.version)
    running = spark.sparkContext.master
    if master not in (None, running) and (master, running) != (_ALL_CORES, _with_a_spare_slot()):
        raise BanditError(f"cannot use the master {master}: Spark is already running on {running}")
    return spark


def is_connect(session_or_frame: object) -> bool:
    return type(session_or_frame).__module__.startswith("pyspark.sql.connect")


def refuse_connect(session_or_frame: object) -> None:
    if is_connect(session_or_frame):
        raise _connect_error()


def _connect_error() -> BanditError:
    return BanditError(
        "this is a Spark Connect session, and a job on Spark needs a classic one: it runs RDDs in barrier stages, "
        "whose tasks call the driver, and it reaches files through the driver's JVM. Use spark-submit or a dedicated "
        "cluster on Databricks, or give local files or a pandas frame to the embedded engine"
    )


def own_session(spark: SparkSession) -> SparkSession:
    """A session with the user's settings and ours on top. Theirs is never changed, so commands may overlap."""
    own = spark.newSession()
    inherited = own.conf.getAll
    changed = {key: value for key, value in spark.conf.getAll.items() if inherited.get(key) != value}
    for key, value in (changed | _TASK_SETTINGS | _DELTA_SETTINGS).items():
        own.conf.set(key, value)
    return own


def adopt(own: SparkSession, frame: DataFrame) -> DataFrame:
    """Another session's frame, to be run under the settings of `own`. A union belongs to its left side's session."""
    return no_rows(own, frame.schema).union(frame)


def no_rows(spark: SparkSession, schema: StructType) -> DataFrame:
    empty = internals.create_frame(spark, [], schema)
    return empty.limit(0)  # The limit lets Spark see that it need start no task.


def spark_schema(schema: pa.Schema) -> StructType:
    """Delta spells a schema as Spark does."""
    return StructType.fromJson(json.loads(Schema.from_arrow(schema).to_json()))


def require_delta(spark: SparkSession) -> None:
    if _DELTA_EXTENSION not in (spark.conf.get("spark.sql.extensions", None) or "") and not _has_delta_built_in():
        raise BanditError(
            f"the running Spark session lacks Delta; start it with the package {delta_package(spark.version)} and "
            f"spark.sql.extensions={_DELTA_EXTENSION}, or let banditlib start Spark"
        )


def _has_delta_built_in() -> bool:
    return "DATABRICKS_RUNTIME_VERSION" in os.environ


def load_kafka(spark: SparkSession) -> None:
    internals.add_executor_jars(spark, _load_on_driver(_KAFKA_SOURCE, lambda: kafka_jars(spark.version)))


def file_system(spark: SparkSession, path: str) -> Any:
    """Hadoop's FileSystem for a path. The connector for S3 is fetched if the platform has none."""
    if path.startswith("s3a://"):
        added = _load_on_driver(S3A, lambda: s3_jars(internals.hadoop_version()))
        if _executors_are_apart(spark.sparkContext.master or ""):
            internals.add_executor_jars(spark, added)
    return internals.hadoop_file_system(spark, path)


def _executors_are_apart(master: str) -> bool:
    return not re.fullmatch(r"local(\[.*\])?", master)


def _new_spark(master: str | None, long_running: bool) -> SparkSession:
    os.environ.setdefault("PYSPARK_PYTHON", sys.executable)
    is_our_choice = master is None and not internals.jvm_exists()
    if not internals.jvm_exists():
        _launch(master or _ALL_CORES, long_running)
    internals.connect_to_jvm()

    settings = SparkConf()
    if is_our_choice and long_running and settings.get("spark.master") == _ALL_CORES:
        master = _with_a_spare_slot()
        settings.setIfMissing("spark.default.parallelism", str(internals.java_cores()))
    if master:
        settings.setMaster(master)
    master = settings.get("spark.master", "local") or ""
    for key, value in (_START_DEFAULTS | _s3_address()).items():
        settings.setIfMissing(key, value)
    if not internals.java_property("log4j.configurationFile") and "SPARK_CONF_DIR" not in os.environ:
        settings.setIfMissing("spark.log.level", os.environ.get(LOG_LEVEL, "off").upper())
    if on_this_machine(master):
        os.environ.setdefault("SPARK_SCALA_VERSION", "2.13")
        settings.setIfMissing("spark.ui.enabled", "false")  # It takes a second to start.
        if (settings.get("spark.ui.enabled") or "").strip().lower() == "false":
            for key in _KEPT_FOR_THE_UI:
                settings.setIfMissing(key, "50")
        environment = _LIVE_ENVIRONMENT if long_running else _WORKER_ENVIRONMENT
        for name, value in environment.items():
            settings.setIfMissing(f"spark.executorEnv.{name}", value)
        settings.setIfMissing("spark.driver.host", "127.0.0.1")
        settings.setIfMissing("spark.sql.shuffle.partitions", str(os.cpu_count()))

    # Delta is added to a JVM that was started without it, so that spark-submit needs no --packages.
    _add_to_list(settings, "spark.sql.extensions", [_DELTA_EXTENSION])
    spark_line(internals.spark_version())
    added = _load_on_driver(_DELTA_EXTENSION, lambda: delta_jars(internals.spark_version()))
    if added and _executors_are_apart(master):
        _add_to_list(settings, "spark.jars", added)
    return SparkSession.builder.config(conf=settings).getOrCreate()


def _with_a_spare_slot() -> str:
    """A live job's tasks often wait for each other or for the driver. One more can use that time."""
    return f"local[{internals.java_cores() + 1}]"


def _launch(master: str, long_running: bool) -> None:
    require_java()
    if on_this_machine(master):
        os.environ.setdefault("SPARK_LOCAL_IP", "127.0.0.1")
        os.environ.setdefault("SPARK_SCALA_VERSION", "2.13")
    settings = SparkConf(loadDefaults=False).setMaster(master)
    settings.setAll(list(launch_settings(master, long_running).items()))
    internals.launch_jvm(settings, quiet=LOG_LEVEL not in os.environ)


def _s3_address() -> dict[str, str]:
    """Spark takes the keys from the environment by itself. With these it reads the rest as `deltalake` does."""
    endpoint = endpoint_in_environment()
    if not endpoint:
        return {}
    settings = {"endpoint": endpoint, "endpoint.region": region_in_environment() or DEFAULT_REGION}
    return {f"spark.hadoop.fs.s3a.{name}": value for name, value in (settings | {"path.style.access": "true"}).items()}


def _load_on_driver(class_name: str, jars: Callable[[], list[Path]]) -> list[str]:
    """The jars that had to be added."""
    if internals.driver_has_class(class_name):
        return []
    uris = [jar.as_uri() for jar in jars()]
    internals.add_driver_jars(uris)
    return uris


def _add_to_list(settings: SparkConf, key: str, values: list[str]) -> None:
    present = [value for value in (settings.get(key, "") or "").split(",") if value]
    settings.set(key, ",".join(dict.fromkeys(present + values)))
