"""Learning one commit in one Spark stage, whose tasks stay alive from its first window to its last.

If an executor is lost while they run, Spark fails the job. If it is lost just before, Spark waits for another, which
may never come. Either way the work can be done again, by fewer tasks.
"""

import itertools
import threading
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial

import pyarrow as pa
from pyspark import TaskContext
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as sql

from banditlib.core.errors import PassingError
from banditlib.core.events import user_buckets
from banditlib.core.tasks import Output
from banditlib.engines.learning import Division, FileInput, Learning, Share
from banditlib.engines.outcome import Failure, Outcome
from banditlib.engines.spark.exchange import Address, Link, Relay
from banditlib.engines.spark.internals import task_slots
from banditlib.engines.spark.outputs import Launcher, launch, launch_plain
from banditlib.engines.spark.query import SPARK_ERRORS, failure_message
from banditlib.engines.spark.tables import read_frame, small_frame
from banditlib.engines.spark.versions import dealt
from banditlib.learning.merging import Exchange, alone
from banditlib.store.blocks import EVERY_BUCKET, Block, blocks_of, user_ids_in
from banditlib.store.direct import DirectTables

_POLL_SECONDS = 1.0

_BROADCAST_EVENTS = 500_000  # The users of this many events can be sent to every executor.
_LOOKED_UP_BYTES = 2**28  # Of the records that may pass through the driver.

_ShareMaker = Callable[[int, Exchange, Iterator[pa.RecordBatch]], Share]


@contextmanager
def needing_slots(spark: SparkSession, tasks: int) -> Iterator[None]:
    """This thread's jobs end with a PassingError if they lose an executor that they need."""
    if tasks == 1:
        yield
        return
    context, tag = spark.sparkContext, uuid.uuid4().hex
    ended, was_short = threading.Event(), threading.Event()

    def watch() -> None:
        with suppress(*SPARK_ERRORS):  # The job fails of the same cause.
            while not ended.wait(_POLL_SECONDS):
                if task_slots(spark) < tasks:
                    was_short.set()
                    context.cancelJobsWithTag(tag)

    context.addJobTag(tag)
    threading.Thread(target=watch, name="banditlib-slots", daemon=True).start()
    try:
        yield
    except SPARK_ERRORS as error:
        if was_short.is_set():
            raise PassingError(f"an executor was lost, and the others cannot run {tasks} tasks at once") from error
        if "failed barrier" in str(error):  # A task's own errors are results, so its process must have died.
            raise PassingError(failure_message(error)) from error
        raise
    finally:
        ended.set()
        with suppress(*SPARK_ERRORS):
            context.removeJobTag(tag)


@contextmanager
def learn_once(spark: SparkSession, learning: Learning, on_events: Callable[[int], None]) -> Iterator[Outcome]:
    """On the executors that there are now. Any number of tasks gives the same results."""
    tasks = max(min(learning.division.tasks, task_slots(spark)), 1)
    learning = learning._replace(division=learning.division._replace(tasks=tasks))
    with ExitStack() as stack:
        try:
            with needing_slots(spark, tasks):
                outcome = stack.enter_context(_launched(spark, learning, on_events))
        except PassingError as error:
            outcome = Outcome([Failure.of(error)])
        yield outcome


@contextmanager
def _launched(spark: SparkSession, learning: Learning, on_events: Callable[[int], None]) -> Iterator[Outcome]:
    tasks = learning.division.tasks
    files = FileInput.of(learning)
    with ExitStack() as stack:
        address = stack.enter_context(_relay(spark, tasks, on_events)).address if tasks > 1 else None
        if files is not None:
            assert isinstance(learning.run, DirectTables)
            own = [partial(_run, learning.task, partial(_share_of_files, files), address, iter(()))] * tasks
            yield stack.enter_context(launch_plain(spark, learning.run, own, together=tasks > 1))
            return

        def outputs(launcher: Launcher) -> DataFrame:
            task = partial(_run, learning.task, partial(_share_of_rows, learning.division), address)
            return launcher.over_frame(_dealt_rows(spark, learning), task, together=tasks > 1)

        yield stack.enter_context(launch(spark, learning.run, outputs))


def _relay(spark: SparkSession, tasks: int, on_events: Callable[[int], None]) -> Relay:
    host = spark.conf.get("spark.driver.host", None) or ""
    return Relay(host, spark.conf.get("spark.driver.bindAddress", None) or host, tasks, on_events)


def _run(
    task: Callable[[Share], Iterator[Output]],
    make_share: _ShareMaker,
    relay: Address | None,
    batches: Iterator[pa.RecordBatch],
) -> Iterator[Output]:
    context = TaskContext.get()
    assert context is not None
    if relay is None:
        yield from task(make_share(context.partitionId(), alone, batches))
    else:
        with closing(Link(relay)) as link:
            yield from task(make_share(context.partitionId(), link.exchange, batches))


def _share_of_files(files: FileInput, number: int, exchange: Exchange, batches: Iterator[pa.RecordBatch]) -> Share:
    return files.share(number, exchange)


def _dealt_rows(spark: SparkSession, learning: Learning) -> DataFrame:
    """Each task's stored users, followed by its blocks of events in order. A user's record is in the column `block`."""
    segments = learning.segments
    events = read_frame(spark, learning.log, "events", segments.start)
    events = events.where(sql.col("segment").between(segments.start, segments.stop - 1))
    if not learning.uses_context:
        events = events.withColumn("context", sql.lit(None).cast("binary"))
    no_text = sql.lit(None).cast("string")
    rows = events.drop("events").withColumns({"policy": no_text, "user_id": no_text})

    if learning.user_bytes:
        users = _stored_users(spark, learning, events)
        users = users.select("segment", "bucket", "policy", "user_id", sql.col("state").alias("block"))
        rows = rows.unionByName(users, allowMissingColumns=True)

    shards, tasks = learning.division
    every_task = sql.sequence(sql.lit(0), sql.lit(tasks - 1))
    readers = sql.when(sql.col("bucket") == EVERY_BUCKET, every_task)
    readers = readers.otherwise(sql.array(sql.col("bucket") % shards % tasks))
    rows = rows.withColumn("task", sql.explode(readers))
    return dealt(rows, tasks, sql.col("task")).sortWithinPartitions("segment", "start", "bucket")


def _stored_users(spark: SparkSession, learning: Learning, events: DataFrame) -> DataFrame:
    """At least those that the events touch. A small part of a table is looked up, and a larger is scanned for."""
    if not learning.few_users:
        return read_frame(spark, learning.run, "user_state")
    touched = events.select("block").mapInArrow(_user_ids, "user_id string")
    if learning.events <= _BROADCAST_EVENTS:
        ids = touched.toArrow()["user_id"].cast(pa.string()).unique()
        if len(ids) * sum(learning.user_bytes.values()) <= _LOOKED_UP_BYTES:
            found = learning.run.finder("user_state", ids, learning.user_bytes)()
            return small_frame(spark, found.append_column("bucket", [_buckets(found["user_id"])]))
        touched = sql.broadcast(touched)
    return read_frame(spark, learning.run, "user_state").join(touched, "user_id", "left_semi")


def _buckets(user_ids: pa.ChunkedArray) -> pa.Array:
    return pa.array(user_buckets(user_ids.combine_chunks()), pa.int32())


def _user_ids(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    blocks = (block.as_buffer() for batch in batches for block in batch["block"])
    yield pa.record_batch({"user_id": user_ids_in(blocks)})


def _share_of_rows(division: Division, number: int, exchange: Exchange, batches: Iterator[pa.RecordBatch]) -> Share:
    """`batches` are one partition of `_dealt_rows`."""
    first_events: list[pa.RecordBatch] = []

    def users() -> Iterator[pa.RecordBatch]:
        for batch in batches:
            count = len(batch) - batch["user_id"].null_count
            if count:
                yield batch[:count].rename_columns({"block": "state"})
            if count < len(batch):
                first_events.append(batch[count:])
                return

    def blocks() -> Iterator[Block]:
        for batch in itertools.chain(first_events, batches):
            yield from blocks_of(batch)

    return Share(number, division.shards_of(number), users(), blocks(), exchange)
