"""How far a live log has got, as each marker records it, and whether Spark's checkpoint agrees."""

import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Self

from banditlib.core.errors import BanditError
from banditlib.jobs.live.checkpoint import CHECKPOINT, Checkpoint
from banditlib.jobs.live.lanes import Lane
from banditlib.store.history import LogHistory

_BEFORE_ALL = -(2**55)  # Microseconds: about the year 828, which Spark can still take as a time.


@dataclass(frozen=True)
class Position:
    query: str | None = None
    batch: int = -1
    clock: int = _BEFORE_ALL
    newest_impression: int = _BEFORE_ALL
    offsets: dict[str, int] = field(default_factory=dict)  # The next of each Kafka partition.
    messages_segment: int = -1  # The last segment that stored messages, and how many.
    messages: int = 0
    lost_until: dict[str, int] = field(default_factory=dict)  # Each Kafka partition's losses are recorded up to here.
    refused_batch: int | None = None  # The last that stopped the job because of a loss.
    # For each Delta source that is behind: the version that ends its backlog, and the time that it has reached.
    backlogs: dict[str, list[int]] = field(default_factory=dict)
    checksums: dict[str, int] = field(default_factory=dict)  # Of the last batch's files that lack event ids, by name.

    @classmethod
    def of(cls, history: LogHistory) -> Self:
        return cls.from_json(history.last.stream or "") if history else cls()

    @classmethod
    def from_json(cls, text: str) -> Self:
        return cls(**json.loads(text))

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    def with_clock(self, lanes: Sequence[Lane], limits: Sequence[int]) -> Self:
        """The clock is the newest impression's time, but passes none of the `limits` that backlogs set."""
        times = [lane.newest for lane in lanes if not lane.is_reward and lane.newest is not None]
        newest = max([self.newest_impression, *times])
        allowed = min([newest, *limits])
        return replace(self, clock=max(allowed, self.clock), newest_impression=newest)

    def check_checkpoint(self, checkpoint: Checkpoint, run: str) -> None:
        """The checkpoint must have planned the last committed batch, and finished none after it."""
        planned = checkpoint.last_planned()
        finished = checkpoint.last_finished()
        if finished > self.batch:
            raise BanditError(
                f"the checkpoint of {run} has finished batch {finished}, but its tables end at {self.batch}: "
                f"they were restored, and events would be lost. {self.advice(run)}"
            )
        if planned < self.batch:
            state = "is missing" if planned < 0 else f"is stale, at batch {planned}"
            raise BanditError(
                f"the checkpoint of {run} {state}, but its tables have batch {self.batch}: "
                f"events would be repeated. {self.advice(run)}"
            )

    def advice(self, run: str) -> str:
        topics: dict[str, dict[str, int]] = defaultdict(dict)
        for partition, offset in sorted(self.offsets.items()):
            topic, _, number = partition.rpartition("/")
            topics[topic][number] = offset
        offsets = f"; the next Kafka offsets are {json.dumps(topics)}" if topics else ""
        return (
            f"Put back the matching {CHECKPOINT}, or begin a new --out with start_from = '{run}' "
            f"and sources that hold only unread messages{offsets}"
        )
