"""Running tasks on executors, and carrying their outputs as rows of a DataFrame.

For tables that they can reach, the tasks write files and only small results come back. Otherwise their rows stay on
the executors until Spark's own writer takes them.
"""

import gc
import pickle
import sys
import threading
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from functools import cache, partial, reduce
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from py4j.protocol import Py4JError
from pyspark import RDD
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as sql

from banditlib.core.tasks import Output, Parcel, Rows, Task, TaskResult
from banditlib.engines.outcome import Outcome, run_task
from banditlib.engines.reading import Regroup
from banditlib.engines.spark.internals import computed_once
from banditlib.engines.spark.query import SPARK_ERRORS
from banditlib.engines.spark.session import no_rows, spark_schema
from banditlib.engines.spark.tables import small_frame
from banditlib.engines.spark.versions import dealt
from banditlib.store.arrays import from_bytes, to_bytes
from banditlib.store.direct import DirectTables
from banditlib.store.schemas import TASK_SCHEMAS
from banditlib.store.staging import Staging
from banditlib.store.tables import Staged, Tables

# `kind` is one of the two below, or the name of a table. `number` is a parcel's group, or the segment of rows.
_OUTPUTS = pa.schema({"kind": pa.string(), "number": pa.int64(), "content": pa.binary()})
_RESULT, _PARCEL = "result", "parcel"
_TASKS_PER_CORE = 4  # Beyond this, a Spark task runs several of ours in turn.

FrameTask = Callable[[Iterator[pa.RecordBatch]], Iterator[Output]]


def spare_lasting_objects() -> None:
    """Call this at the start of a task, when few of the worker's objects are the task's own.

    PySpark searches all of a worker's objects for garbage after each task. Nearly all of them were made by imports and
    will never be garbage, and the search takes longer than a small live task does.
    """
    _freeze_once(len(sys.modules))


@cache
def _freeze_once(imported_modules: int) -> None:
    """Only after new imports: a frozen cycle is never freed, so freezing in every task could leak without end."""
    gc.collect()
    gc.freeze()


def in_shares(tasks: Sequence[Task], most: int) -> list[list[Task]]:
    """In their order. The longer shares come first, since one that began last would leave the other cores idle."""
    shares = np.array_split(np.arange(len(tasks)), min(len(tasks), most))
    return [[tasks[number] for number in share] for share in shares]


def _most_tasks(spark: SparkSession) -> int:
    return _TASKS_PER_CORE * spark.sparkContext.defaultParallelism


class Launcher:
    """Each method describes some tasks as a DataFrame of their outputs."""

    def __init__(self, spark: SparkSession, staging: Staging | None) -> None:
        self.spark = spark
        self._staging = staging
        self._schema = spark_schema(_OUTPUTS)

    def over_frame(self, frame: DataFrame, task: FrameTask, together: bool = False) -> DataFrame:
        """One task for each partition. Those that run `together` all start at once."""
        return frame.mapInArrow(partial(_run_on_partition, task, self._staging), self._schema, barrier=together)

    def on_executors(self, tasks: Sequence[Task]) -> DataFrame:
        shares = in_shares(tasks, _most_tasks(self.spark))
        numbers = self.spark.range(0, len(shares), 1, len(shares))
        return numbers.mapInArrow(partial(_run_share, shares, self._staging), self._schema)

    def on_driver(self, task: Task) -> DataFrame:
        return small_frame(self.spark, pa.Table.from_batches(_encoded(task, self._staging), _OUTPUTS))

    def united(self, outputs: Sequence[DataFrame]) -> DataFrame:
        return reduce(DataFrame.union, outputs) if outputs else no_rows(self.spark, self._schema)

    def regrouped(self, outputs: DataFrame, regroup: Regroup) -> DataFrame:
        group = sql.when(sql.col("kind") == _PARCEL, sql.col("number")).otherwise(0)
        return dealt(outputs, regroup.groups, group).mapInArrow(
            partial(_run_group, regroup, self._staging), self._schema
        )


@contextmanager
def _cancelled_by_ctrl_c(spark: SparkSession) -> Iterator[None]:
    """The jobs that this thread starts meanwhile. PySpark's own handler cannot reach Spark while the thread waits."""
    context, tag = spark.sparkContext, f"banditlib-{uuid.uuid4()}"
    context.addJobTag(tag)
    try:
        yield
    except KeyboardInterrupt:
        with suppress(*SPARK_ERRORS):  # In a terminal, Ctrl-C may have ended the JVM too.
            context.cancelJobsWithTag(tag)
        raise
    finally:
        with suppress(*SPARK_ERRORS):
            context.removeJobTag(tag)


@contextmanager
def launch(spark: SparkSession, into: Tables | None, tasks: Callable[[Launcher], DataFrame]) -> Iterator[Outcome]:
    """One attempt at the tasks. Without `into` they yield no rows."""
    room = into.staging() if isinstance(into, DirectTables) else nullcontext()
    with room as staging, _cancelled_by_ctrl_c(spark):
        outputs = tasks(Launcher(spark, staging))
        if into is None or staging is not None:
            yield Outcome(_results(outputs))
        else:
            with computed_once(outputs) as kept:
                yield _KeptOutcome(kept)


@contextmanager
def launch_plain(
    spark: SparkSession, into: DirectTables, tasks: Sequence[Task], together: bool = False
) -> Iterator[Outcome]:
    """One attempt at tasks that read and write files themselves. Planning a query would take longer than many do."""
    shares = in_shares(tasks, len(tasks) if together else _most_tasks(spark))
    partitions: RDD[Any] = spark.sparkContext.parallelize([], len(shares))
    with into.staging() as staging, _cancelled_by_ctrl_c(spark):
        run = partial(_run_plain, shares, staging)
        results = (partitions.barrier() if together else partitions).mapPartitionsWithIndex(run).collect()
        yield Outcome(results)


def _run_plain(shares: list[list[Task]], staging: Staging, number: int, nothing: Iterable[Any]) -> Iterator[Any]:
    spare_lasting_objects()
    yield from nothing  # Spark cannot use a worker again that has left its input unread.
    for task in shares[number]:
        yield from run_task(task, staging)


class _KeptOutcome(Outcome):
    def __init__(self, outputs: DataFrame) -> None:
        super().__init__(_results(outputs.where(sql.col("kind") == _RESULT)))
        self._outputs = outputs

    def rows(self, table: str) -> Staged:
        return KeptRows(table, self._outputs.where(sql.col("kind") == table))


class KeptRows(NamedTuple):
    """Rows for one table, on the executors' disks."""

    table: str
    outputs: DataFrame

    def before(self, segment: int) -> Self:
        return self._replace(outputs=self.outputs.where(sql.col("number") < segment))

    def frame(self) -> DataFrame:
        schema = TASK_SCHEMAS[self.table]
        return self.outputs.mapInArrow(partial(_decoded_rows, schema), spark_schema(schema))


def _run_on_partition(
    task: FrameTask, staging: Staging | None, batches: Iterable[pa.RecordBatch]
) -> Iterator[pa.RecordBatch]:
    batches = iter(batches)
    yield from _encoded(partial(task, batches), staging)
    for _ in batches:  # Spark cannot use a worker again that has left some of its input unread.
        pass


def _run_share(
    shares: list[list[Task]], staging: Staging | None, batches: Iterable[pa.RecordBatch]
) -> Iterator[pa.RecordBatch]:
    for batch in batches:
        for task in shares[batch["id"][0].as_py()]:
            yield from _encoded(task, staging)


def _run_group(
    regroup: Regroup, staging: Staging | None, batches: Iterable[pa.RecordBatch]
) -> Iterator[pa.RecordBatch]:
    """The first round's other outputs pass through."""
    group = None
    contents = []
    for batch in batches:
        is_parcel = pc.equal(batch["kind"], _PARCEL)
        yield batch.filter(pc.invert(is_parcel))
        for parcel in batch.filter(is_parcel).to_pylist():
            group = parcel["number"]
            contents.append(parcel["content"])
    if group is not None:
        yield from _encoded(partial(regroup.task, group, contents), staging)


def _encoded(task: Task, staging: Staging | None) -> Iterator[pa.RecordBatch]:
    for output in run_task(task, staging):
        if isinstance(output, Rows):
            row = output.table, output.segment, to_bytes(output.batch)
        elif isinstance(output, Parcel):
            row = _PARCEL, output.group, output.content
        else:
            row = _RESULT, 0, pickle.dumps(output)  # Only on its way to the driver, as with any result in PySpark.
        yield pa.record_batch([[value] for value in row], schema=_OUTPUTS)


def _results(outputs: DataFrame) -> list[TaskResult]:
    return [pickle.loads(row.content) for row in outputs.collect()]


def _decoded_rows(schema: pa.Schema, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    for batch in batches:
        for content in batch["content"]:
            yield from from_bytes(content.as_buffer()).cast(schema).to_batches()


@contextmanager
def finished_tasks(spark: SparkSession, on_share: Callable[[float], None]) -> Iterator[None]:
    """Twice a second, report the share of the running stages' tasks that have finished."""
    tracker = spark.sparkContext.statusTracker()
    done = threading.Event()

    def watch() -> None:
        with suppress(Py4JError, ConnectionError):
            while not done.wait(0.5):
                found = map(tracker.getStageInfo, tracker.getActiveStageIds())
                stages = [stage for stage in found if stage is not None]
                total = sum(stage.numTasks for stage in stages)
                if total:
                    on_share(sum(stage.numCompletedTasks for stage in stages) / total)

    thread = threading.Thread(target=watch, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
