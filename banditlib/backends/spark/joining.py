"""The stored messages that a micro-batch's join needs, from tables that tasks cannot read themselves."""

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as sql

from banditlib.backends.live import Clock
from banditlib.core.messages import BULK


def stirs(clock: Clock, two_streams: bool) -> Column:
    """Whether a stored message falls due, or may become an orphan."""
    if not two_streams:
        return _passes(clock, 0)
    return (_passes(clock, 1) & ~sql.col("is_reward")) | (_passes(clock, 2) & sql.col("is_reward"))


def remembered(stored: DataFrame, clock: Clock, two_streams: bool, new: DataFrame, few_ids: bool) -> DataFrame:
    """The stored messages that stir, and those that share an id with one of them or with a `new` one."""
    recent = stored.where(sql.col("time") > sql.timestamp_micros(sql.lit(clock.forgotten)))
    stirring = recent.where(stirs(clock, two_streams))
    others = recent.where(~stirs(clock, two_streams)).drop(*BULK)
    ids = new.select("event_id").union(stirring.select("event_id"))
    hashes = ids.select(sql.xxhash64("event_id").alias("stirring")).hint("broadcast" if few_ids else "merge")
    others = others.join(hashes, sql.xxhash64("event_id") == sql.col("stirring"), "left_semi")
    return stirring.unionByName(others, allowMissingColumns=True)


def _passes(clock: Clock, waits: int) -> Column:
    """In this form Parquet's statistics can skip the other messages."""
    times = clock.passing(waits)
    start, stop = (sql.timestamp_micros(sql.lit(time)) for time in (times.start, times.stop))
    return (sql.col("time") >= start) & (sql.col("time") < stop)
