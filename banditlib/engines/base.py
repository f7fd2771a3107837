"""What a job may ask of an engine. The jobs are written against this alone, and each engine fills it in."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, TypeVar

import pyarrow as pa

from banditlib.core.markers import Totals
from banditlib.core.tasks import Output
from banditlib.engines.learning import Learning
from banditlib.engines.outcome import Outcome
from banditlib.engines.reading import PandasFrames, Reading, Regroup
from banditlib.formats.table.columns import Wanted
from banditlib.store.listing import Files, Source
from banditlib.store.schemas import COPIED
from banditlib.store.tables import Tables

Value = TypeVar("Value")
Result = TypeVar("Result")


class StateScan(NamedTuple):
    """A task over some columns of the current rows of a state table. It may be called on several parts of them."""

    tables: Tables
    name: str
    last_segment: int
    columns: Sequence[str]
    task: Callable[[Iterable[pa.RecordBatch]], Iterator[Output]]
    first_segment: int = COPIED
    beside_batches: bool = False  # It runs while micro-batches do, so on local tables it must take no executor.


class Taken(NamedTuple):
    """How a job stands after it has been told of new files."""

    totals: Totals
    waiting: bool = False  # It has left some for later, and must be called again even if no more come.


class Watch(NamedTuple):
    """A job that takes its input as it is found."""

    name: str
    patterns: Sequence[str]  # Normalised files, folders and globs.
    take: Callable[[list[Source]], Taken]  # It is given the files that are new, as far as the engine knows them.
    poll_seconds: float | None  # None takes what is there now, and ends.
    stop: threading.Event
    on_idle: Callable[[], None] = lambda: None  # Called now and then while no file comes, and never during `take`.


class Engine(ABC):
    """One is made for each command.

    The methods that run tasks try again after a passing failure, and raise any other. Their outcome's rows can be
    committed to the tables `into` until its `with` block ends, and are then dropped.
    """

    def __init__(self, files: Files) -> None:
        self.files = files
        self.frames = PandasFrames()

    @property
    @abstractmethod
    def cores(self) -> int:
        """How many tasks are worth starting at once."""

    @property
    @abstractmethod
    def slots(self) -> int:
        """How many tasks are sure to run at the same moment, and so may wait for each other."""

    @property
    def on_one_machine(self) -> bool:
        """Whether every task sees this machine's temporary folder."""
        return True

    @abstractmethod
    def tables(self, root: str) -> Tables:
        """The tables in the folder with this normalised path."""

    @abstractmethod
    def sole_writer(self, root: str) -> AbstractContextManager[Tables]:
        """The same, refusing any second writer."""

    def hold(self, frame: Any, wanted: Wanted) -> Source:
        """Make a DataFrame a source. It is named after its content, so the same one is recognised."""
        return self.frames.hold(frame, wanted)

    @abstractmethod
    def read(
        self,
        readings: Sequence[Reading],
        into: Tables,
        regroup: Regroup | None = None,
        on_share: Callable[[float], None] = lambda share: None,
    ) -> AbstractContextManager[Outcome]:
        """Run each reading's task on its source. `on_share` is told what share of the tasks has finished."""

    @abstractmethod
    def peek(self, readings: Sequence[Reading], brief: bool, regroup: Regroup | None = None) -> Outcome:
        """The same for tasks that yield no rows. `brief` ones may end sooner than a task elsewhere could start."""

    @abstractmethod
    def learn(self, learning: Learning, on_events: Callable[[int], None]) -> AbstractContextManager[Outcome]:
        """Run the tasks of one commit side by side. `on_events` may be told how many more events they have learnt."""

    @abstractmethod
    def scan_state(self, scan: StateScan, into: Tables) -> AbstractContextManager[Outcome]: ...

    @abstractmethod
    def watch(self, watch: Watch) -> None:
        """Call `take` at least once, and then for new files until `stop` is set."""

    @abstractmethod
    def map(self, function: Callable[[Value, Any], Result], values: Sequence[Value], shared: Any) -> Iterator[Result]:
        """`function(value, shared)` for each value, in order. The first BanditError ends it."""

    def described(self, text: str) -> AbstractContextManager[None]:
        """Say what the tasks inside are for, if the engine has a place to show it."""
        return nullcontext()
