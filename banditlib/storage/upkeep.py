"""Keeping tables from slowing down and growing as commits pile up."""

from collections.abc import Iterable

from pyspark.sql import DataFrame, Window
from pyspark.sql import functions as sql

from banditlib.storage.session import session_settings
from banditlib.storage.tables import Tables

STATE_KEYS = {"user_state": "user_id", "item_state": "item_id"}

_UPKEEP = {
    # Only small files are merged, so that the cost does not grow with the table.
    "spark.databricks.delta.optimize.minFileSize": str(2**22),
    "spark.databricks.delta.optimize.maxFileSize": str(2**26),
    "spark.databricks.delta.retentionDurationCheck.enabled": "false",  # Safe because this job is the only writer.
    "spark.sql.sources.parallelPartitionDiscovery.parallelism": "2",
}


def current_rows(rows: DataFrame, key: str) -> DataFrame:
    """The latest row of each policy and user, or item."""
    age = sql.row_number().over(Window.partitionBy("policy", key).orderBy(sql.desc("segment")))
    return rows.withColumn("age", age).where(sql.col("age") == 1).drop("age")


def drop_replaced_state(run: Tables, tolerated_share: float = 0.0) -> None:
    """Rewrite each state table that has more than this many replaced rows for each current one."""
    for name, key in STATE_KEYS.items():
        rows = run.read(name)
        stored, current = rows.select(sql.count("*"), sql.count_distinct("policy", key)).collect()[0]
        if stored - current > tolerated_share * current:
            run.overwrite(name, current_rows(rows, key))


def merge_and_vacuum(tables: Tables, names: Iterable[str], keep_seconds: float) -> None:
    """Merge small files, and delete those that no version of the last `keep_seconds` has needed."""
    with session_settings(tables.spark, _UPKEEP):
        for name in filter(tables.exists, names):
            table = tables.delta(name)
            table.optimize().executeCompaction()
            table.vacuum(keep_seconds / 3600)
