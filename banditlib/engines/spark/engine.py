"""The Spark engine. Tasks run on executors, and a Structured Streaming query finds their input."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cached_property, partial
from typing import Any

from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as sql

from banditlib.core.errors import BanditError, PassingError, SparkError
from banditlib.core.live_settings import FrameSettings, SourceSettings
from banditlib.core.tasks import Task
from banditlib.engines.base import Result, StateScan, Value, Watch
from banditlib.engines.learning import Learning
from banditlib.engines.live import LiveEngine, LiveFile, MicroBatch, ParsedBatch, Parser, Stream, need_of_spark
from banditlib.engines.outcome import Outcome, with_retries
from banditlib.engines.reading import Reading, Regroup, file_tasks, is_spark_frame
from banditlib.engines.spark import folders, frames, internals, live, sources
from banditlib.engines.spark.file_stream import FileStream
from banditlib.engines.spark.files import SparkFiles
from banditlib.engines.spark.frame_query import FrameQuery
from banditlib.engines.spark.launch import on_this_machine
from banditlib.engines.spark.learning import learn_once
from banditlib.engines.spark.outputs import Launcher, finished_tasks, launch, launch_plain
from banditlib.engines.spark.places import remote_tables, sole_remote_writer
from banditlib.engines.spark.progress import is_observed
from banditlib.engines.spark.query import SPARK_ERRORS, failure_message
from banditlib.engines.spark.reading import Divided, SparkSources
from banditlib.engines.spark.session import load_kafka, own_session, refuse_connect, require_delta, start_spark
from banditlib.engines.spark.tables import latest_frame, read_frame
from banditlib.engines.threads import peek_here, scan_state_here
from banditlib.formats.table.columns import Wanted
from banditlib.store.direct import DirectTables
from banditlib.store.erasing import finish_erasure
from banditlib.store.listing import Source
from banditlib.store.local import LocalTables
from banditlib.store.paths import is_local
from banditlib.store.schemas import ID_COLUMNS
from banditlib.store.tables import Tables

DRIVER_STATE_ROWS = 1_000_000  # Up to this many, the driver scans a state table sooner than a shuffle could.
_DESCRIPTION = "spark.job.description"


@contextmanager
def spark_engine(master: str | None = None, long_running: bool = False) -> Iterator["SparkEngine"]:
    """Spark starts when it is first needed, and is left running. Its failures become one-line errors."""
    try:
        yield SparkEngine(master, long_running)
    except SPARK_ERRORS as error:
        raise SparkError(failure_message(error)) from error


class SparkEngine(LiveEngine):
    def __init__(self, master: str | None, long_running: bool) -> None:
        super().__init__(SparkFiles(lambda: self._spark))
        self._master = master
        self._long_running = long_running
        self._starts_spark = not internals.context_is_running()
        self._sources = SparkSources(self.frames)
        self._streams: list[DataFrame] = []  # The payloads of the user's DataFrames.

    @cached_property
    def _users_spark(self) -> SparkSession:
        """Queries start here, where the user's listeners and `spark.streams` see them."""
        running = start_spark(self._master, self._long_running)
        return self._streams[0].sparkSession if self._streams else running

    @cached_property
    def _spark(self) -> SparkSession:
        """Tasks run here."""
        return own_session(self._users_spark)

    @property
    def cores(self) -> int:
        return self._spark.sparkContext.defaultParallelism

    @property
    def slots(self) -> int:
        if (self._spark.conf.get("spark.dynamicAllocation.enabled", "false") or "").strip().lower() == "true":
            return 1  # Spark refuses barrier stages under dynamic allocation.
        return internals.task_slots(self._spark)

    @property
    def on_one_machine(self) -> bool:
        return on_this_machine(self._spark.sparkContext.master or "")

    def tables(self, root: str) -> Tables:
        return LocalTables(root) if is_local(root) else remote_tables(self._spark, root)

    @contextmanager
    def sole_writer(self, root: str) -> Iterator[Tables]:
        with ExitStack() as stack:
            tables: Tables
            if is_local(root):
                tables = local = LocalTables(root)
                stack.enter_context(local.sole_writer())
            else:
                tables = stack.enter_context(sole_remote_writer(self._spark, root))
            finish_erasure(tables)
            yield tables

    def hold(self, frame: Any, wanted: Wanted) -> Source:
        if not is_spark_frame(frame):
            return super().hold(frame, wanted)
        refuse_connect(frame)
        return self._sources.hold(self._spark, frame, wanted)

    def read(
        self,
        readings: Sequence[Reading],
        into: Tables,
        regroup: Regroup | None = None,
        on_share: Callable[[float], None] = lambda share: None,
    ) -> AbstractContextManager[Outcome]:
        @contextmanager
        def attempt() -> Iterator[Outcome]:
            with finished_tasks(self._spark, on_share), self._launch(readings, into, regroup) as outcome:
                yield outcome

        return with_retries(attempt)

    def peek(self, readings: Sequence[Reading], brief: bool, regroup: Regroup | None = None) -> Outcome:
        here: list[Task] = []
        for reading in readings:
            if reading.source in self.frames:
                here.append(self.frames.task(reading))
            elif brief and (tasks := file_tasks(reading)) is not None:
                here += tasks
            else:  # All must then run there, for their parcels to meet.
                with with_retries(partial(self._launch, readings, None, regroup)) as outcome:
                    return outcome
        return peek_here(here, regroup)

    def _launch(
        self, readings: Sequence[Reading], into: Tables | None, regroup: Regroup | None
    ) -> AbstractContextManager[Outcome]:
        divided = self._sources.divide(readings)
        if divided.of_files and not divided.others and regroup is None and isinstance(into, DirectTables):
            return launch_plain(self._spark, into, divided.of_files)
        return launch(self._spark, into, partial(self._outputs, divided, regroup))

    def _outputs(self, divided: Divided, regroup: Regroup | None, launcher: Launcher) -> DataFrame:
        first_round = self._sources.outputs(divided, launcher)
        return first_round if regroup is None else launcher.regrouped(first_round, regroup)

    def learn(self, learning: Learning, on_events: Callable[[int], None]) -> AbstractContextManager[Outcome]:
        return with_retries(partial(learn_once, self._spark, learning, on_events))

    def scan_state(self, scan: StateScan, into: Tables) -> AbstractContextManager[Outcome]:
        is_direct = scan.tables.is_direct and into.is_direct
        if is_direct and (scan.beside_batches or scan.tables.count(scan.name) <= DRIVER_STATE_ROWS):
            assert isinstance(into, DirectTables)
            return with_retries(partial(scan_state_here, scan, into))
        rows = read_frame(self._spark, scan.tables, scan.name, scan.first_segment)
        rows = rows.where(sql.col("segment").between(scan.first_segment, scan.last_segment))
        current = latest_frame(rows, ID_COLUMNS[scan.name]).select(*scan.columns)
        return with_retries(partial(launch, self._spark, into, lambda tasks: tasks.over_frame(current, scan.task)))

    def watch(self, watch: Watch) -> None:
        is_seen = not self._starts_spark or is_observed(self._users_spark)
        FileStream(self._users_spark, self.files, watch).run(is_seen)

    def map(self, function: Callable[[Value, Any], Result], values: Sequence[Value], shared: Any) -> Iterator[Result]:
        """One job for each value, so that the first failure ends them all."""
        context = self._spark.sparkContext
        shipped = context.broadcast(shared)

        def task(value: Value) -> Result | BanditError:
            try:
                return function(value, shipped.value)
            except BanditError as error:
                return error

        def submit(value: Value) -> Result:
            (result,) = context.parallelize([value], 1).map(task).collect()
            if isinstance(result, BanditError):
                raise result
            return result

        pool = ThreadPoolExecutor(self.cores)
        try:
            yield from pool.map(submit, values)
        finally:
            pool.shutdown(cancel_futures=True)
            shipped.destroy()

    @contextmanager
    def described(self, text: str) -> Iterator[None]:
        context = self._spark.sparkContext
        before = context.getLocalProperty(_DESCRIPTION)
        context.setLocalProperty(_DESCRIPTION, text)
        try:
            yield
        finally:
            context.setLocalProperty(_DESCRIPTION, before)  # type: ignore[arg-type]

    @contextmanager
    def failures_passing(self, secrets: Collection[str]) -> Iterator[None]:
        spark = self._spark
        try:
            yield
        except SPARK_ERRORS as error:
            kind = SparkError if internals.context_was_stopped(spark) else PassingError
            # A traceback would print Spark's own error, which may quote an option.
            raise kind(failure_message(error, secrets)) from (None if secrets else error)

    def hold_streams(self, given: Mapping[str, Any]) -> dict[str, FrameSettings]:
        for frame in given.values():
            refuse_connect(frame)
        described = {name: frames.describe(frame, name) for name, frame in given.items()}
        self._streams = [frames.as_payloads(frame, name == "rewards") for name, frame in given.items()]
        return described

    def check_source(self, source: SourceSettings) -> None:
        if isinstance(source, FrameSettings):
            return
        if source.kafka:
            load_kafka(self._users_spark)
            return
        super().check_source(source)
        if source.delta:
            require_delta(self._users_spark)

    def stream(self, stream: Stream) -> None:
        if self._streams:
            FrameQuery(self._users_spark, self._streams, stream).run()
        else:
            sources.run_query(self._users_spark, self._spark, stream)

    def parse(
        self, parser: Parser, batch: MicroBatch, files: Sequence[LiveFile], run: Tables
    ) -> AbstractContextManager[ParsedBatch]:
        return live.parse(self, self._spark, parser, batch, files, run)

    def run(self, tasks: Sequence[Task], into: DirectTables) -> AbstractContextManager[Outcome]:
        return with_retries(partial(launch_plain, self._spark, into, tasks))

    def folder_names(self, source: SourceSettings) -> list[str]:
        return folders.folder_names(self._spark, source) if need_of_spark(source) else super().folder_names(source)

    def folder_files(self, source: SourceSettings) -> list[Source]:
        return folders.folder_files(self._spark, source) if need_of_spark(source) else super().folder_files(source)

    def kafka_offsets(self, source: SourceSettings) -> dict[str, range]:
        return sources.held_offsets(source)
