"""The DataFrames that users get: a log's events, and for `score_frame` each row joined to its user's record."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import pyarrow as pa
from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as sql
from pyspark.sql.types import ArrayType, DoubleType, StringType

from banditlib.core.errors import BanditError
from banditlib.engines.spark.places import remote_tables
from banditlib.engines.spark.session import refuse_connect, spark_schema
from banditlib.engines.spark.tables import latest_frame, read_files, read_frame
from banditlib.engines.spark.versions import with_computed
from banditlib.formats.table.columns import find_column
from banditlib.store.event_rows import EVENT_ROWS, STORED_ROWS, event_batches
from banditlib.store.local import LocalTables
from banditlib.store.paths import is_local
from banditlib.store.schemas import USER_STATE
from banditlib.store.snapshot import Snapshot
from banditlib.store.tables import Tables

_USER, _STATE, _SCORES = "_banditlib_user", "_banditlib_state", "_banditlib_scores"

# Each takes what was shipped to the executors, and batches of columns. It yields one column for each batch.
BatchFunction = Callable[[Any, Iterator[tuple[pa.Array, ...]]], Iterator[pa.Array]]


class Scoring(NamedTuple):
    snapshot: Snapshot
    label: str
    shipped: Any
    name_users: BatchFunction  # From the user ids, which may be null, and the features.
    score: BatchFunction  # From the user ids, their stored records, the lists of items and the features.


class FrameToScore:
    def __init__(self, frame: Any) -> None:
        if not isinstance(frame, DataFrame):
            raise BanditError(f"score_frame needs a Spark DataFrame, not {type(frame).__name__}")
        refuse_connect(frame)
        self._frame = frame
        self._item = self._find("item_id")
        self._pools = self._candidates() if self._item is None else sql.array(self._item)
        self._user = self._find("user_id")

    @property
    def has_user_ids(self) -> bool:
        return self._user is not None

    @property
    def has_single_items(self) -> bool:
        return self._item is not None

    def lacks(self, what: str) -> BanditError:
        return BanditError(f"the frame lacks {what}; its columns are {', '.join(self._frame.columns)}")

    def scored(self, scoring: Scoring, feature_names: Sequence[str]) -> DataFrame:
        features = [self._feature(name) for name in feature_names]
        shipped = self._frame.sparkSession.sparkContext.broadcast(scoring.shipped)
        given_user = sql.lit(None).cast("string") if self._user is None else self._user
        naming, scorer = (partial(_on_executor, function, shipped) for function in (scoring.name_users, scoring.score))
        named = with_computed(self._frame, _USER, StringType(), naming, [given_user, *features])
        joined = named.join(self._current_users(scoring), _USER, "left")
        arguments = [sql.col(_USER), sql.col(_STATE), self._pools, *features]
        scored = with_computed(joined, _SCORES, ArrayType(DoubleType()), scorer, arguments)
        if self._item is None:
            return scored.withColumn("scores", sql.col(_SCORES)).drop(_USER, _STATE, _SCORES)
        return scored.withColumn("score", sql.get(_SCORES, 0)).drop(_USER, _STATE, _SCORES)

    def _current_users(self, scoring: Scoring) -> DataFrame:
        # Naming the files pins the commit, however long the result waits to be used, and needs no Delta in the session.
        rows = read_files(self._frame.sparkSession, scoring.snapshot.files("user_state"), USER_STATE)
        counted = sql.col("segment").between(scoring.snapshot.base.first_segment, scoring.snapshot.last_segment)
        rows = rows.where((sql.col("policy") == scoring.label) & counted)
        users = latest_frame(rows, "user_id").select(sql.col("user_id").alias(_USER), sql.col("state").alias(_STATE))
        return users.hint("merge")  # Judging by the compressed files, Spark might broadcast them through the driver.

    def _candidates(self) -> Column:
        candidates = self._find("candidates")
        if candidates is None:
            raise self.lacks("a column 'item_id' or 'candidates'")
        if not isinstance(self._frame.select(candidates).schema[0].dataType, ArrayType):
            raise BanditError("the frame's column 'candidates' must be an array of item ids")
        return candidates

    def _feature(self, name: str) -> Column:
        column = self._find(name)
        if column is None:
            raise self.lacks(f"the feature '{name}'")
        return column

    def _find(self, name: str) -> Column | None:
        place = find_column(self._frame.columns, name, "the frame")
        if place is None:
            return None
        escaped = self._frame.columns[place].replace("`", "``")
        return sql.col(f"`{escaped}`")


def _on_executor(function: BatchFunction, shipped: Any, batches: Iterator[tuple[pa.Array, ...]]) -> Iterator[pa.Array]:
    return function(shipped.value, batches)


def tables_in_session(spark: SparkSession, root: str) -> Tables:
    """For reading only."""
    refuse_connect(spark)
    if not isinstance(spark, SparkSession):
        raise BanditError(f"expected a SparkSession, not {type(spark).__name__}")
    return LocalTables(root) if is_local(root) else remote_tables(spark, root)


def events_frame(spark: SparkSession, log: Tables, segments: int, has_late_rewards: bool) -> DataFrame:
    """The events of the log's first `segments`."""
    blocks = read_frame(spark, log, "events").where(sql.col("segment") < segments)
    is_late = sql.col("start") < 0
    events, late = (
        blocks.where(own).mapInArrow(event_batches, spark_schema(STORED_ROWS)) for own in (~is_late, is_late)
    )
    if has_late_rewards:
        amended = late.groupBy("key").agg(sql.max_by("reward", "segment").alias("amended"))
        events = events.join(amended, "key", "left").withColumn("reward", sql.coalesce("amended", "reward"))
    return events.select(*EVENT_ROWS.names)
