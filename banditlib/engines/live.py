"""What `learn` asks of an engine besides `Engine`: micro-batches, and the tasks that parse and join their messages."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path, PurePath
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from banditlib.core.errors import BanditError
from banditlib.core.live_settings import FrameSettings, LiveSettings, SourceSettings
from banditlib.core.markers import Horizons, Position, QueryBatch, Totals
from banditlib.core.tasks import Output, Task
from banditlib.engines.base import Engine
from banditlib.engines.outcome import Outcome
from banditlib.store.direct import DirectTables
from banditlib.store.listing import Source, files_below
from banditlib.store.paths import is_local, normalise
from banditlib.store.tables import Tables

# It turns rows of PAYLOADS into rows of PARSER_OUTPUT.
Parser = Callable[[Iterable[pa.RecordBatch]], Iterator[pa.RecordBatch]]


class LiveFile(NamedTuple):
    source: Source
    is_reward: bool


class Clock(NamedTuple):
    """Event time in microseconds, before and after a micro-batch."""

    before: int
    after: int
    was: Horizons
    now: Horizons
    attribution: int  # How long after its impression a reward may come,
    lead: int  # and how long before it.

    @property
    def falling_due(self) -> range:
        """The times of the stored impressions whose wait ends in the micro-batch."""
        return range(self.was.learnt + 1, self.now.learnt + 1)

    @property
    def being_orphaned(self) -> range:
        """Those of the stored rewards that can wait no longer for an impression."""
        return range(self.was.orphaned + 1, self.now.orphaned + 1)


def within(times: np.ndarray, span: range) -> np.ndarray:
    return (times >= span.start) & (times < span.stop)


def overlap(one: range, other: range) -> bool:
    return one.start < other.stop and other.start < one.stop


class JoinShare(NamedTuple):
    """What one of the tasks of a join is given. It takes its own part of the `rows`, which are mapped from files."""

    rows: Sequence[pa.RecordBatch]
    number: int = 0
    tasks: int = 1


class Join(NamedTuple):
    """How the new messages of one micro-batch become a segment, in two rounds of tasks."""

    # It is given rows of PARSER_OUTPUT. Where tasks cannot read the run, they include the stored messages that matter,
    # with a `segment`. The bare batches that it yields are the second round's rows.
    settle: Callable[[JoinShare], Iterator[Output | pa.RecordBatch]]
    make_events: Callable[[JoinShare], Iterator[Output]]
    tasks: int  # How many are worth starting.
    clock: Clock
    two_streams: bool
    new_messages: int
    any_stored: bool  # Whether the table `messages` holds earlier ones.


class ParsedBatch(ABC):
    @abstractmethod
    def lanes(self) -> list[str]:
        """The parser's notes on each partition or file."""

    @abstractmethod
    def join(self, join: Join) -> AbstractContextManager[Outcome]: ...


class KafkaPlan(NamedTuple):
    """By partition, such as `clicks/0`."""

    ends: dict[str, int]  # The offset after those of the micro-batch.
    latest: dict[str, int]  # The same for all that the brokers had when it was planned.


class DeltaPlan(NamedTuple):
    table: str  # Its id.
    next_version: int


class Portion(NamedTuple):
    """What a micro-batch takes of a source that limits it. Only a source of files has any numbers."""

    files: int = 0
    size: int = 0
    most_files: int | None = None
    most_bytes: int | None = None


class FramePlan(NamedTuple):
    """Once the query finds nothing new, its last micro-batch is planned again without messages or portions."""

    batch: QueryBatch
    portions: tuple[Portion, ...] = ()  # Of the DataFrame's sources that may hold more.


Plan = KafkaPlan | DeltaPlan | FramePlan


class MicroBatch(NamedTuple):
    """What the engine has taken from Kafka, Delta or DataFrames. The job itself adds the files of folders."""

    messages: Any = None  # Rows of PAYLOADS, in the engine's own form.
    plans: Mapping[int, Plan] = MappingProxyType({})  # By source: 0 is the impressions.


class Stream(NamedTuple):
    root: str  # Of the run.
    sources: LiveSettings
    start: Position
    poll_seconds: float | None  # None reads what is there now, and ends.
    stop: threading.Event
    on_batch: Callable[[MicroBatch], None]  # With a folder among the sources, it is called at each poll.
    on_idle: Callable[[], None]  # Called now and then while no micro-batch comes, and never during one.
    totals: Callable[[], Totals]  # Of what is stored.

    @property
    def name(self) -> str:
        return f"banditlib learn {self.root}"


class LiveEngine(Engine):
    @abstractmethod
    def stream(self, stream: Stream) -> None:
        """Read on from `start`. Only for DataFrames does the engine keep anything from one call to the next."""

    @abstractmethod
    def parse(
        self, parser: Parser, batch: MicroBatch, files: Sequence[LiveFile], run: Tables
    ) -> AbstractContextManager[ParsedBatch]:
        """The batch's messages, and those of the `files`."""

    @abstractmethod
    def run(self, tasks: Sequence[Task], into: DirectTables) -> AbstractContextManager[Outcome]:
        """Tasks that need no input from the engine."""

    def hold_streams(self, given: Mapping[str, Any]) -> dict[str, FrameSettings]:
        """Take streaming DataFrames for the sources, before any other call. Both are by the name of the stream."""
        raise NotImplementedError

    def check_source(self, source: SourceSettings) -> None:
        path = normalise(source.delta or source.folder or "")
        if not self.files.exists(f"{path}/_delta_log" if source.delta else path):
            raise BanditError(f"no such {'Delta table' if source.delta else 'folder'}: {path}")
        if source.cleaning != "archive":
            return
        archive = PurePath(normalise(source.option("sourceArchiveDir", "")))
        if archive.is_relative_to(path):
            raise BanditError(f"sourceArchiveDir must lie outside {path}, or its files would be read again")

    def failures_passing(self, secrets: Collection[str]) -> AbstractContextManager[None]:
        """Inside this, a failure of the engine that a new start may get over is raised as a PassingError.

        No error quotes any of the `secrets`.
        """
        return nullcontext()

    def folder_names(self, source: SourceSettings) -> list[str]:
        """The paths of a folder's files, read or not."""
        if need := need_of_spark(source):
            raise BanditError(f"the embedded engine cannot be used, because {need}; use --engine spark")
        return files_below(normalise(source.folder or ""))

    def folder_files(self, source: SourceSettings) -> list[Source]:
        """The same with their sizes and times, which takes longer."""
        return [file for file in map(self.files.status, self.folder_names(source)) if file]

    def kafka_offsets(self, source: SourceSettings) -> dict[str, range]:
        """What the brokers hold now, by partition. It is empty if they cannot be asked."""
        return {}


def need_of_spark(source: SourceSettings) -> str | None:
    """Why only Spark can read a source, if that is so."""
    if not source.folder:
        return f"a source is {'Kafka' if source.kafka else 'a Delta table'}"
    folder = normalise(source.folder)
    if not is_local(folder):
        return f"{folder} is not on the local file system"
    if source.reader_options:
        return f"the source {folder} has options for Spark's reader"
    if Path(folder, "_spark_metadata").exists():
        return f"a query of Spark writes {folder}, and only its log says which files are whole"
    return None
