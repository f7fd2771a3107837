"""Windows and shards: one worker runs some of the shards, and meets the others at the end of each window."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from banditlib.core.events import ANONYMOUS, Events, Items
from banditlib.learning.binding import Bound, Flaws, Locator, StateRows, as_columns, mark_repeats, slots_of
from banditlib.learning.forgetting import middle_time
from banditlib.learning.learner import Learner, Saved
from banditlib.learning.loop import NO_ROW, Columns
from banditlib.learning.merging import Exchange, Mergeable, Paused, ShardChanges, alone
from banditlib.learning.plan import Plan, Segment
from banditlib.learning.sampling import Sampling
from banditlib.learning.segment_run import Observer, SegmentRun, ShardSums, Span


class Piece(NamedTuple):
    """One shard's events from the chunk that starts at position `start`."""

    start: int
    shard: int
    events: Events
    locate: Locator | None = None


class Worker:
    def __init__(
        self,
        plan: Plan,
        items: Items,
        shards: Sequence[int],
        exchange: Exchange = alone,
        saved: Mapping[str, Saved] | None = None,
    ) -> None:
        self.plan = plan
        self.items = items
        self.shards = shards
        self._exchange = exchange
        saved = saved or {}
        variants = plan.config.variants()
        self.learners = [Learner(one, plan.shape, items, plan.frozen, saved.get(one.label)) for one in variants]
        self._deciders = {one.label: decide for one in variants if (decide := plan.questions.decider(one))}
        self._merging = [learner for learner in self.learners if learner.merges]
        self._forgets = any(learner.forgetting for learner in self.learners)
        self.user_rows: dict[str, int] = {}
        self.user_seen_in = np.zeros(0, np.int64)

    def rows_of(self, user_ids: pa.Array) -> np.ndarray:
        """The rows of these distinct users, starting any that are new."""
        known = len(self.user_rows)
        numbers = [self.user_rows.setdefault(id_, len(self.user_rows)) for id_ in user_ids.to_pylist()]
        rows = np.array(numbers, np.uint32)
        if len(self.user_rows) > known:
            new_ids = user_ids.filter(rows >= known)
            for learner in self.learners:
                learner.add_users(known, new_ids)
            spare = len(self.learners[0].users) - len(self.user_seen_in)
            self.user_seen_in = np.concatenate([self.user_seen_in, np.full(spare, -1)])
        return rows

    def run_segment(
        self, segment: Segment, pieces: Iterable[Piece], observer: Observer | None = None
    ) -> dict[int, ShardSums]:
        """Learn a segment from pieces that come in order of `start`."""
        run = SegmentRun(self.plan, segment, self.learners, self.shards, observer)
        held = _Held(self.shards, pieces, lambda piece: self._bind(piece, segment, run.sums[piece.shard].flaws))
        if segment.events:
            self._calibrate(segment, held)
        early = {learner: cuts for learner in self.learners if (cuts := learner.early_merges(self.plan.config.window))}
        for start in range(0, segment.events, self.plan.config.window):
            stop = min(start + self.plan.config.window, segment.events)
            held.read_until(stop)
            self._run_window(run, held, range(start, stop), early)
            held.drop_before(stop)
        return run.sums

    def _calibrate(self, segment: Segment, held: "_Held") -> None:
        """Shard 0 fits for all, since another kind of CPU could find other axes in the same sample."""
        learners = [learner for learner in self.learners if learner.wants_sample]
        if not learners:
            return
        sampling = Sampling(segment.events, self.plan.user_features)
        held.read_until(sampling.stop)
        parts = self._exchange({shard: sampling.part(held.columns(shard)) for shard in self.shards}, 0)
        fitted = {0: [learner.calibrated(list(parts.values())) for learner in learners]} if 0 in self.shards else {}
        for learner, shared_row in zip(learners, self._exchange(fitted, 0)[0], strict=True):
            learner.adopt_calibration(shared_row, segment.number)

    def _run_window(self, run: SegmentRun, held: "_Held", window: range, early: Mapping[Learner, list[int]]) -> None:
        """Learners also merge at their `early` positions. That changes no bit of the others' results."""
        times = dict.fromkeys(self.shards, math.nan)
        if self._forgets:
            times = {shard: self._fade_users(held.spans(shard, window)) for shard in self.shards}
        paused: dict[int, list[tuple[Mergeable, Paused]]] = {shard: [] for shard in self.shards}

        cuts = sorted({cut for own in early.values() for cut in own if window.start < cut < window.stop})
        for start, stop in itertools.pairwise([window.start, *cuts, window.stop]):
            merging = [learner for learner in self._merging if stop == window.stop or stop in early.get(learner, ())]
            waiting = [records for one in self._merging if one not in merging for records in (one.items, one.shared)]
            changes = {}
            for shard in self.shards:
                for records, earlier in paused[shard]:
                    records.resume(earlier)
                run.learn(shard, held.spans(shard, range(start, stop)))
                changes[shard] = ShardChanges(times[shard], [learner.take_changes() for learner in merging])
                paused[shard] = [(records, records.pause()) for records in waiting]
            self._merge(merging, changes, run.segment, stop - start)

        for learner in self.learners:
            if not learner.merges:
                touched = learner.items.take_touched()
                learner.item_changed_in[touched] = run.segment.number

    def _fade_users(self, spans: Sequence[Span]) -> float:
        """Bring the users of one shard's part of a window to its time, and return that time."""
        if not spans:
            return math.nan
        times = [events.columns.time[first:stop] for events, first, stop in spans]
        time = middle_time(np.concatenate(times))
        for events, first, stop in spans:
            if stop > first:
                for learner in self.learners:
                    learner.fade_users(events.columns.user[first:stop], time)
        return time

    def _merge(self, learners: list[Learner], own: dict[int, ShardChanges], segment: Segment, events: int) -> None:
        post = {shard: changes.as_matrices() for shard, changes in own.items()}
        everyone = self._exchange(post, events)
        shards = [ShardChanges.from_matrices(everyone[shard]) for shard in sorted(everyone)]
        time = middle_time([shard.time for shard in shards if not math.isnan(shard.time)])
        for index, learner in enumerate(learners):
            learner.merge([shard.policies[index] for shard in shards], segment.number, time)

    def _bind(self, piece: Piece, segment: Segment, flaws: Flaws) -> Bound:
        events = piece.events
        user_rows = self.rows_of(events.user_ids)
        anonymous_row = self.user_rows.get(ANONYMOUS, NO_ROW)
        self.user_seen_in[user_rows[user_rows != np.int64(anonymous_row)]] = segment.number
        item_places = pc.index_in(events.item_ids, value_set=self.items.ids)
        rows = StateRows(user_rows, item_places.to_numpy().astype(np.uint32), anonymous_row)
        columns = as_columns(events, rows, segment.positions, self.plan.config.minimise)

        given = {label: decide(events, slots_of(events, segment.positions)) for label, decide in self._deciders.items()}
        for label, own in given.items():
            mark_repeats(own, columns)
            flaws.add(label, own.flaw, events.position, piece.locate)
        return Bound(columns, given, self.plan.questions.grouped(events))


class _Held:
    """Each shard's events that have been read, and not yet learnt."""

    def __init__(self, shards: Sequence[int], pieces: Iterable[Piece], bind: Callable[[Piece], Bound]) -> None:
        self.events: dict[int, list[Bound]] = {shard: [] for shard in shards}
        self._bind = bind
        self._upcoming: Iterator[Piece] = iter(pieces)
        self._next = next(self._upcoming, None)

    def read_until(self, stop: int) -> None:
        while self._next is not None and self._next.start < stop:
            self.events[self._next.shard].append(self._bind(self._next))
            self._next = next(self._upcoming, None)

    def columns(self, shard: int) -> list[Columns]:
        return [events.columns for events in self.events[shard]]

    def spans(self, shard: int, positions: range) -> list[Span]:
        bounds = [positions.start, positions.stop]
        return [Span(one, *np.searchsorted(one.columns.position, bounds).tolist()) for one in self.events[shard]]

    def drop_before(self, stop: int) -> None:
        for shard, parts in self.events.items():
            self.events[shard] = [events for events in parts if events.columns.position[-1] >= stop]
