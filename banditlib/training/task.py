"""What a task does with its shards of one commit."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa

from banditlib.core.events import Events
from banditlib.core.extras import FILE, LINE
from banditlib.core.markers import SharedState
from banditlib.core.notices import Code, Notice
from banditlib.core.tally import Keyed, Tally
from banditlib.core.tasks import Output, Rows, TaskResult
from banditlib.engines.learning import Share
from banditlib.learning.binding import Flaws
from banditlib.learning.breakdowns import GroupSums
from banditlib.learning.learner import Saved
from banditlib.learning.plan import Plan, Questions, Segment
from banditlib.learning.segment_run import ShardSums
from banditlib.learning.sums import SUMS, TRAFFIC
from banditlib.learning.worker import Piece, Worker
from banditlib.store.arrays import pack, unpack
from banditlib.store.blocks import EVERY_BUCKET, Block
from banditlib.store.state_rows import item_rows, restore_users, retired_rows, user_rows
from banditlib.store.tallies import packed
from banditlib.training.items import CommitItems, Narrowing, Recalled


@dataclass(frozen=True)
class Measured(TaskResult):
    """One shard's sums over one segment."""

    segment: int
    shard: int
    packed: bytes
    flaws: Flaws
    tally: bytes

    @classmethod
    def of(cls, segment: int, shard: int, sums: ShardSums, tally: Tally, compressed: bool) -> "Measured":
        arrays = {"periods": sums.periods, "all pairs": sums.pairs} | sums.groups._asdict()
        numbers = {name: array.reshape(-1).view(np.float64) for name, array in arrays.items()}
        return cls(segment, shard, pack(numbers, compressed), sums.flaws, packed(tally, compressed))

    def sums(self, policies: int, questions: Questions) -> ShardSums:
        numbers = unpack(self.packed)
        periods = numbers["periods"].to_numpy().view(SUMS)
        periods = periods.reshape(policies, len(periods) // (policies * len(TRAFFIC)), len(TRAFFIC))
        empty = GroupSums.empty(questions.cuts, policies, has_pages=questions.position is not None)
        groups = [
            numbers[name].to_numpy().view(like.dtype).reshape(like.shape) for name, like in empty._asdict().items()
        ]
        pairs = numbers["all pairs"].to_numpy().reshape(policies, policies, 3)
        return ShardSums(periods, pairs, GroupSums(*groups), self.flaws)


@dataclass(frozen=True)
class PolicyNotices(TaskResult):
    """What the policies have to say of one segment."""

    segment: int
    notices: list[Notice]


@dataclass(frozen=True)
class Merged(TaskResult):
    """What all shards have in common at the end."""

    shared_state: list[SharedState]
    changed_items: int


@dataclass(frozen=True)
class LearningTask:
    plan: Plan
    segments: list[Segment]
    items: CommitItems
    saved: Callable[[], dict[str, Saved]]  # By policy.
    retired: pa.Array  # The ids of the items that retire in the first segment.
    item_sums: Keyed
    recalled: Recalled | None = None  # If the task holds only the items that the commit touches.
    narrowing: Narrowing | None = None  # If it must find those itself. `saved` then has no item's record.

    def __call__(self, share: Share) -> Iterator[Output]:
        items, users = self.items, share.users
        saved = {label: own._replace(some_retire=len(self.retired) > 0) for label, own in self.saved().items()}
        if self.narrowing:
            items, saved = self.narrowing.applied_to(items, saved, share)
        if self.recalled:
            users = list(users)
            items, saved = self.recalled.added_to(items, saved, users, share)
        worker = Worker(self.plan, items.items, share.shards, share.exchange, saved, self.item_sums, items.stored_from)
        if self.recalled:  # The users are at hand, so their records get their room in one go.
            for learner in worker.learners:
                learner.make_room(sum(map(len, users)) // len(worker.learners))
        for stored in users:
            restore_users(worker, stored)

        has_many_sums = len(self.segments) * len(worker.learners) > 1  # The driver holds those of a whole commit.
        for segment, blocks in self._by_segment(share.blocks):
            if segment.number in items.changes:
                for learner in worker.learners:
                    learner.change_features(*items.changes[segment.number])
            before = _notice_counts(worker)
            run = worker.run_segment(segment, self._pieces(blocks, share.shards))
            for shard, sums in run.sums.items():
                tally = run.talliers[shard].finished(worker.items.ids)
                yield Measured.of(segment.number, shard, sums, tally, compressed=has_many_sums)
            if share.number == 0 and (added := _notice_counts(worker) - before):
                yield PolicyNotices(segment.number, [notice._replace(events=count) for notice, count in added.items()])

        for rows in user_rows(worker):
            yield Rows("user_state", self.segments[-1].number, rows)
        if share.number == 0:  # Every task ends with the same item state.
            yield from self._merged_state(worker, items.segments)

    def _by_segment(self, blocks: Iterable[Block]) -> Iterator[tuple[Segment, Iterable[Block]]]:
        """Every segment, even one with no block for this task, since the other tasks wait at each window."""
        groups = itertools.groupby(blocks, key=lambda block: block.segment)
        ahead = next(groups, None)
        for segment in self.segments:
            if ahead is not None and ahead[0] == segment.number:
                yield segment, ahead[1]
                ahead = next(groups, None)
            else:
                yield segment, ()

    def _pieces(self, blocks: Iterable[Block], shards: range) -> Iterator[Piece]:
        is_wanted = self.plan.questions.extras().__contains__
        shard_count = self.plan.config.shards
        for start, chunk in itertools.groupby(blocks, key=lambda block: block.start):
            by_shard = defaultdict(list)
            for block in chunk:
                if block.bucket == EVERY_BUCKET:
                    for shard, events in block.decode(is_wanted).split(shard_count):
                        if shard in shards:
                            yield Piece(start, shard, events, partial(_name_rows, [block]))
                else:
                    by_shard[block.bucket % shard_count].append(block)
            for shard, own in by_shard.items():
                events = Events.concatenate([block.decode(is_wanted) for block in own])
                yield Piece(start, shard, events.in_order(), partial(_name_rows, own))

    def _merged_state(self, worker: Worker, feature_segments: np.ndarray) -> Iterator[Output]:
        first = self.segments[0].number
        retired = retired_rows(self.retired, first, {learner.label: learner.records for learner in worker.learners})
        changed_items = 0
        for items in itertools.chain(retired, item_rows(worker, feature_segments, since=first)):
            changed_items += len(items)
            yield Rows("item_state", self.segments[-1].number, items)
        shared = [SharedState(learner.label, learner.shared.records.tobytes()) for learner in worker.learners]
        yield Merged(shared, changed_items)


def _name_rows(blocks: Sequence[Block], positions: Sequence[int]) -> list[str]:
    """Only a faulty event is worth reading its file and line for."""
    names = {position: f"event {position + 1}" for position in positions}  # In a log that has kept no column.
    for block in blocks:
        events = block._replace(context=None).decode((FILE, LINE).__contains__)
        for row in np.flatnonzero(np.isin(events.position, positions)) if events.extras else ():
            names[events.position[row]] = f"line {events.extras[LINE][row]} of {events.extras[FILE][row]}"
    return list(names.values())


def _notice_counts(worker: Worker) -> Counter[Notice]:
    """Since the model began. A user's own policy names each by a sentence."""
    counts: Counter[Notice] = Counter()
    for learner in worker.learners:
        for name, count in learner.notices().items():
            if isinstance(name, Code):
                counts[Notice(name, learner.label)] = count
            else:
                counts[Notice.of(Code.OTHER_NOTICE, learner.label, message=name)] = count
    return counts
