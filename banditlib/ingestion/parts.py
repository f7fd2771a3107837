"""What a parsing task yields: blocks of events and rejected lines for the log, and results for the driver."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from banditlib.core.errors import BanditError
from banditlib.core.events import BUCKETS, Events, Items
from banditlib.core.extras import KEPT, POSITION, names_after
from banditlib.core.notices import Notice
from banditlib.core.profile import MAX_TRACKED_VALUES
from banditlib.core.tasks import Output, Rows, TaskResult
from banditlib.evaluation.attention import Cells
from banditlib.formats.checksum import events_checksum
from banditlib.formats.records import Checked, Duplicates, Parsed, Reject, RewardSizes
from banditlib.formats.table.kept import commonest_slices
from banditlib.store.blocks import EVERY_BUCKET, LATE_START, encode_block
from banditlib.store.schemas import EVENTS, REJECTS

CHUNK_EVENTS = 2**19
_CHUNK_VALUES = 2**23  # Wide features or many distinct pools end a chunk sooner.
_LEAST_SPLIT_VALUES = 2**21  # Each block has a fixed cost, so a smaller chunk is not worth dividing into buckets.
_VALUES_OF_AN_EVENT = 8  # Besides its context and its pool.
_COUNTED_VALUES = 4 * MAX_TRACKED_VALUES  # Of each kept column of a chunk.
_REJECTS_PER_BATCH = 10_000
_HOPELESS_REJECTS = 100_000


@dataclass(frozen=True)
class SegmentResult(TaskResult):
    segment: int


@dataclass(frozen=True)
class Chunk(SegmentResult):
    """A stretch of consecutive events that were stored together."""

    events: int
    logged_reward: float
    first_time: int
    last_time: int
    min_propensity: float
    max_propensity: float
    min_reward: float
    checksum: int
    event_weight: float | None


@dataclass(frozen=True)
class Amended(SegmentResult):
    """A chunk of late rewards."""

    events: int
    rise: float  # In their rewards together.
    min_propensity: float
    max_propensity: float
    min_reward: float
    checksum: int


@dataclass(frozen=True)
class Tallied(SegmentResult):
    """What a chunk's extras add to the log's profile."""

    start: int
    values: dict[str, Counter[str]]  # By kept column.
    cells: Cells | None


@dataclass(frozen=True)
class FoundItems(SegmentResult):
    after_events: int  # An item keeps the features that it is first found with.
    items: Items


@dataclass(frozen=True)
class Noticed(SegmentResult):
    notice: Notice


@dataclass(frozen=True)
class SizedRewards(SegmentResult):
    sizes: RewardSizes


@dataclass(frozen=True)
class CheckedEvents(SegmentResult):
    events: int


@dataclass(frozen=True)
class DuplicateTally(SegmentResult):
    file: str
    reason: str
    count: int


@dataclass(frozen=True)
class RejectTally(SegmentResult):
    """How often one reason was given."""

    first: Reject
    count: int


@dataclass(frozen=True)
class Refusal(SegmentResult):
    """The segment cannot be read. This is no failure of the task, since the segments before it are still stored."""

    message: str


def refusing(segment: int, outputs: Iterator[Output]) -> Iterator[Output]:
    """The outputs, ending in a Refusal in place of any BanditError."""
    try:
        yield from outputs
    except BanditError as error:
        yield Refusal(segment, str(error))


def to_outputs(segment: int, parsed: Iterable[Parsed], max_reject_share: float = 1.0) -> Iterator[Output]:
    """Pack one task's share of a segment. Its events must have consecutive positions and known users."""
    return refusing(segment, _packed(segment, parsed, gives_up=max_reject_share < 1))


def _packed(segment: int, parsed: Iterable[Parsed], gives_up: bool) -> Iterator[Output]:
    chunks = _Chunks(segment)
    rejects = _Rejects(segment)
    for record in parsed:
        if isinstance(record, Events):
            yield from chunks.add(record)
        elif isinstance(record, Items):
            yield FoundItems(segment, chunks.accepted, record)
        elif isinstance(record, Notice):
            yield Noticed(segment, record)
        elif isinstance(record, RewardSizes):
            yield SizedRewards(segment, record)
        elif isinstance(record, Checked):
            yield CheckedEvents(segment, record.events)
        elif isinstance(record, Duplicates):
            yield Rows("rejects", segment, _duplicate_rejects(segment, record))
            yield DuplicateTally(segment, record.file, record.reason, len(record.lines))
        else:
            yield from rejects.add(record)
            if gives_up and not chunks.accepted and rejects.count >= _HOPELESS_REJECTS:
                break
    yield from chunks.flush()
    yield from rejects.flush()
    yield from rejects.tallies()


class _Chunks:
    def __init__(self, segment: int) -> None:
        self.accepted = 0
        self._segment = segment
        self._waiting: list[Events] = []
        self._waiting_events = 0
        self._waiting_values = 0

    def add(self, events: Events) -> Iterator[Output]:
        self.accepted += len(events)
        self._waiting.append(events)
        self._waiting_events += len(events)
        self._waiting_values += events.size
        if self._waiting_events >= CHUNK_EVENTS or self._waiting_values >= _CHUNK_VALUES:
            yield from self.flush()

    def flush(self) -> Iterator[Output]:
        if not self._waiting:
            return
        events = Events.concatenate(self._waiting)
        self._waiting = []
        self._waiting_events = self._waiting_values = 0
        yield Rows("events", self._segment, _blocks(self._segment, events))
        if events.are_late_rewards:
            rise = float(np.sum(events.reward - events.as_earlier().reward))
            propensities = float(events.propensity.min()), float(events.propensity.max())
            yield Amended(
                self._segment, len(events), rise, *propensities, float(events.reward.min()), events_checksum(events)
            )
            return
        weights = events.weights
        yield Chunk(
            self._segment,
            events=len(events),
            event_weight=None if weights is None else float(weights.sum()),
            logged_reward=float(np.sum(events.reward if weights is None else weights * events.reward)),
            first_time=int(events.time.min()),
            last_time=int(events.time.max()),
            min_propensity=float(events.logged_chances.min()),
            max_propensity=float(events.logged_chances.max()),
            min_reward=float(events.reward.min()),
            checksum=events_checksum(events),
        )
        if events.extras:
            yield _tallied(self._segment, events)


def _tallied(segment: int, events: Events) -> Tallied:
    kept = names_after(KEPT, events.extras)
    values = {name: commonest_slices(events.extras[KEPT + name], _COUNTED_VALUES) for name in kept}
    cells = Cells.of(events) if POSITION in events.extras else None
    return Tallied(segment, int(events.position[0]), values, cells)


def _blocks(segment: int, chunk: Events) -> pa.RecordBatch:
    is_late = chunk.are_late_rewards
    start = int(chunk.position[0]) + LATE_START * is_late
    rows = []
    values = _VALUES_OF_AN_EVENT * len(chunk) + chunk.size
    parts = chunk.split(BUCKETS) if values >= _LEAST_SPLIT_VALUES else [(EVERY_BUCKET, chunk.compacted())]
    for bucket, events in parts:
        block, context = encode_block(events)
        place = {"segment": segment, "start": start, "bucket": bucket}
        rows.append(place | {"events": 0 if is_late else len(events), "block": block, "context": context})
    return pa.RecordBatch.from_pylist(rows, EVENTS)


def _duplicate_rejects(segment: int, duplicates: Duplicates) -> pa.RecordBatch:
    count = len(duplicates.lines)
    place = [pa.repeat(segment, count), pa.repeat(duplicates.file, count), duplicates.lines]
    detail = pc.utf8_slice_codeunits(duplicates.event_ids, 0, 100)
    return pa.record_batch([*place, pa.repeat(duplicates.reason, count), detail, duplicates.texts], schema=REJECTS)


class _Rejects:
    def __init__(self, segment: int) -> None:
        self.count = 0
        self._segment = segment
        self._waiting: list[Reject] = []
        self._counts: Counter[str] = Counter()
        self._firsts: dict[str, Reject] = {}

    def add(self, reject: Reject) -> Iterator[Output]:
        self.count += 1
        self._counts[reject.reason] += 1
        first = self._firsts.setdefault(reject.reason, reject)
        if (reject.file, reject.line) < (first.file, first.line):
            self._firsts[reject.reason] = reject
        self._waiting.append(reject)
        if len(self._waiting) == _REJECTS_PER_BATCH:
            yield from self.flush()

    def flush(self) -> Iterator[Output]:
        rows = [{"segment": self._segment} | reject._asdict() for reject in self._waiting]
        self._waiting = []
        if rows:
            yield Rows("rejects", self._segment, pa.RecordBatch.from_pylist(rows, REJECTS))

    def tallies(self) -> Iterator[Output]:
        for reason, count in self._counts.items():
            yield RejectTally(self._segment, self._firsts[reason], count)
