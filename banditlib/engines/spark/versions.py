"""What Spark 4.0 lacks, and the way round it. Later versions take the quicker way."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import pyarrow as pa
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as sql
from pyspark.sql.types import DataType, StructField, StructType

# From batches of some columns, one column for each batch.
ColumnFunction = Callable[[Iterator[tuple[pa.Array, ...]]], Iterator[pa.Array]]
_KEYS_TRIED = 64  # For each partition. The chance that none of them falls into it is e to the power of minus this.


def dealt(rows: DataFrame, partitions: int, number: Column) -> DataFrame:
    """Each row goes to the partition with its `number`. Spark would hash that, and could put two in one partition."""
    if hasattr(rows, "repartitionById"):
        return rows.repartitionById(partitions, number.cast("int"))
    return dealt_by_hash(rows, partitions, number)


def dealt_by_hash(rows: DataFrame, partitions: int, number: Column) -> DataFrame:
    """Each number is replaced by a key that Spark hashes to that partition."""
    tried = rows.sparkSession.range(0, _KEYS_TRIED * partitions, 1, 1)
    keys = dict(map(tuple, tried.select(sql.pmod(sql.hash("id"), sql.lit(partitions)), "id").collect()))
    in_order = sql.array(*(sql.lit(keys[partition]).cast("long") for partition in range(partitions)))
    return rows.repartition(partitions, sql.get(in_order, number.cast("int")))


def with_computed(
    frame: DataFrame, name: str, kind: DataType, function: ColumnFunction, arguments: Sequence[Column]
) -> DataFrame:
    """The frame with one more column."""
    if not hasattr(sql, "arrow_udf"):
        return with_computed_by_map(frame, name, kind, function, arguments)

    def on_batches(batches: Iterator[tuple[pa.Array, ...]]) -> Iterator[pa.Array]:
        return function(batch if isinstance(batch, tuple) else (batch,) for batch in batches)  # A lone one comes bare.

    arrow_udf: Any = sql.arrow_udf  # Its stubs lack the form that reads the kind of function from its annotations.
    return frame.withColumn(name, arrow_udf(on_batches, kind)(*arguments))


def with_computed_by_map(
    frame: DataFrame, name: str, kind: DataType, function: ColumnFunction, arguments: Sequence[Column]
) -> DataFrame:
    """All columns pass through Python. A pandas function would need no more, but turns whole numbers into floats."""
    named = [argument.alias(f"{name}_{number}") for number, argument in enumerate(arguments)]
    append = partial(_appended, name, function, len(frame.columns))
    return frame.select("*", *named).mapInArrow(append, StructType([*frame.schema, StructField(name, kind)]))


def _appended(
    name: str, function: ColumnFunction, kept: int, batches: Iterable[pa.RecordBatch]
) -> Iterator[pa.RecordBatch]:
    to_keep, to_use = itertools.tee(batches)
    computed = function(tuple(batch.columns[kept:]) for batch in to_use)
    for batch, column in zip(to_keep, computed, strict=True):
        yield batch.select(range(kept)).append_column(name, column)
