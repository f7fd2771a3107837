"""What `learn` asks of an engine besides `Backend`: a stream of messages, and their join. Only Spark has them."""

import re
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import NamedTuple

import pyarrow as pa

from banditlib.backends.base import Backend
from banditlib.backends.outcome import Outcome
from banditlib.core.live_settings import LiveSettings, SourceSettings
from banditlib.core.tasks import Output, TaskResult
from banditlib.store.listing import Source
from banditlib.store.tables import Tables

# A reward may be a wait away from its impression, and is an orphan after two more.
MEMORY_WAITS = 3

# It turns rows of PAYLOADS into rows of PARSER_OUTPUT.
Parser = Callable[[Iterable[pa.RecordBatch]], Iterator[pa.RecordBatch]]


class LiveFile(NamedTuple):
    source: Source
    is_reward: bool


def from_hadoop(path: str) -> str:
    """A normalised path. Hadoop spells a URI that has no host with one slash or with three."""
    spelt_out = re.sub(r"^([\w+.-]+):/(?!/)", r"\1:///", path)
    return spelt_out.removeprefix("file://")


class Clock(NamedTuple):
    """Event time in microseconds, before and after a micro-batch."""

    before: int
    after: int
    wait: int

    @property
    def forgotten(self) -> int:
        """Messages up to this time can no longer matter."""
        return self.before - MEMORY_WAITS * self.wait


class Earning(NamedTuple):
    """How the messages of the stream of rewards make an impression's reward and outcomes."""

    rule: str | None = None  # That of `table.combine_rewards`. Without one, all but the first are duplicates.
    outcome_places: tuple[int, ...] = ()  # In the list `features`.


class Join(NamedTuple):
    """How the new messages of one micro-batch become a segment."""

    run: Tables
    segment: int
    clock: Clock
    two_streams: bool
    earning: Earning
    in_order: bool  # Whether the events of a single stream wait for the clock.
    new_messages: int
    any_stored: bool  # Whether the table `messages` holds earlier ones.
    copies: Sequence[str]  # The files whose messages without an id are duplicates.
    # It is given the rejects and the impressions that are due, in order.
    task: Callable[[Iterable[pa.RecordBatch]], Iterator[Output]]


@dataclass(frozen=True)
class KeptMessages(TaskResult):
    """How many rows a task made for `messages`."""

    count: int


class ParsedBatch(ABC):
    @abstractmethod
    def lanes(self) -> list[str]:
        """The parser's notes on each partition or file."""

    @abstractmethod
    def join(self, join: Join) -> AbstractContextManager[Outcome]: ...


class MicroBatch(ABC):
    def __init__(self, query: str, number: int) -> None:
        self.query = query  # The id that its checkpoint gives the stream.
        self.number = number

    @abstractmethod
    def parse(self, parser: Parser, files: Sequence[LiveFile]) -> AbstractContextManager[ParsedBatch]:
        """The batch's messages, and the `files` that it takes from folders."""


class Stream(NamedTuple):
    name: str
    sources: LiveSettings
    checkpoint: str  # A normalised path.
    poll_seconds: float | None  # None reads what is there now, and ends.
    stop: threading.Event
    on_idle: Callable[[], None]  # Called now and then while no micro-batch comes, and never during one.


class LiveBackend(Backend):
    @abstractmethod
    def failures_passing(self, secrets: Collection[str]) -> AbstractContextManager[None]:
        """Inside this, a failure of the engine that a new start may get over is raised as a PassingError.

        No error quotes any of the `secrets`.
        """

    @abstractmethod
    def stream(self, stream: Stream, prepare: Callable[[], Callable[[MicroBatch], None]]) -> None:
        """Open the sources, call `prepare`, and give each micro-batch to the function that it returns."""

    @abstractmethod
    def list_folder(self, source: SourceSettings) -> list[Source]:
        """The files that a folder source sees, read or not, less the empty ones."""

    @abstractmethod
    def survey(self, files: Sequence[LiveFile], parser: Parser) -> list[str]:
        """The parser's notes on files that belong to no micro-batch yet."""

    @abstractmethod
    def kafka_offsets(self, source: SourceSettings, partitions: Sequence[str]) -> dict[str, range]:
        """What the brokers hold now of partitions such as `clicks/0`. It is empty if they cannot be asked."""
