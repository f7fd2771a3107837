"""Windows and shards: one worker runs some of the shards, and meets the others at the end of each window."""

import itertools
import math
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from banditlib.core.events import ANONYMOUS, NEW_ITEM, Events, Items
from banditlib.core.extras import EARLIER
from banditlib.core.tally import NO_ITEMS, Keyed, items_of_shards, user_groups
from banditlib.formats.table.rewards import clipped
from banditlib.learning.binding import (
    Bound,
    Flaws,
    Locator,
    StateRows,
    as_columns,
    groups_of_users,
    mark_repeats,
    slots_of,
)
from banditlib.learning.effects import events_at, measure_effects, sampled_positions
from banditlib.learning.forgetting import middle_time
from banditlib.learning.learner import Learner, Saved
from banditlib.learning.loop import NO_ROW, Columns
from banditlib.learning.merging import Exchange, Mergeable, Paused, ShardChanges, alone
from banditlib.learning.plan import Plan, Segment
from banditlib.learning.sampling import Sampling
from banditlib.learning.segment_run import Observer, SegmentRun, Span
from banditlib.learning.tallying import Tallier, keyed_items
from banditlib.learning.yardsticks import Standings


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
        item_sums: Keyed = NO_ITEMS,
        stored_from: np.ndarray | None = None,
    ) -> None:
        """`item_sums` are those of the run's `Tally` so far.

        With `stored_from`, a candidate is scored as NEW_ITEM before that segment, or if it is not among the `items`.
        """
        self._stored_from = stored_from
        self._item_sums = item_sums
        self._unshared: dict[int, Tallier] = {}  # Of the last segment.
        self.plan = plan
        self.items = items
        self.shards = shards
        self._exchange = exchange
        saved = saved or {}
        variants = plan.config.variants()
        self.learners = [Learner(one, plan.shape, items, plan.frozen, saved.get(one.label)) for one in variants]
        self._deciders = {one.label: decide for one in variants if (decide := plan.questions.decider(one))}
        self._merging = [learner for learner in self.learners if learner.merges]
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
                learner.add_users(new_ids)
            spare = len(self.learners[0].users) - len(self.user_seen_in)
            self.user_seen_in = np.concatenate([self.user_seen_in, np.full(spare, -1)])
        return rows

    def run_segment(self, segment: Segment, pieces: Iterable[Piece], observer: Observer | None = None) -> SegmentRun:
        """Learn a segment from pieces that come in order of `start`."""
        run = SegmentRun(self.plan, segment, self.learners, self.shards, self._standings(), observer)
        measures = self.plan.measures_effects(segment)
        sample = sampled_positions(segment.events, self.plan.config.shards) if measures else None
        held = _Held(self.shards, pieces, lambda piece: self._bind(piece, segment, run.sums[piece.shard].flaws), sample)
        if segment.late_rewards:
            self._amend(run, held.take_late())
        if segment.events:
            self._calibrate(segment, segment.events, held.columns_until)
        size = self.plan.config.window
        extra_merges = {learner: learner.extra_merges(segment, size) for learner in self._merging}
        for start in range(0, segment.events, size):
            stop = min(start + size, segment.events)
            held.read_until(stop)
            self._run_window(run, held, range(start, stop), extra_merges)
            held.drop_before(stop)
        for learner in self.learners:
            if not learner.merges:
                learner.item_changed_in[learner.items.take_touched()] = segment.number
        for shard, parts in held.sampled.items():
            rules = self.plan.rules(0, segment)
            run.talliers[shard].effects = measure_effects(
                self.learners, rules, parts, self.plan.features, self.plan.centres
            )
        self._unshared = run.talliers
        return run

    def _standings(self) -> Standings:
        """With what all shards added in the last segment, as the next commit would find it."""
        if self._unshared:
            ids = self.items.ids
            everyone = self._exchange({shard: [own.item_sums(ids)] for shard, own in self._unshared.items()}, 0)
            added = items_of_shards([keyed_items(everyone[shard][0], ids) for shard in sorted(everyone)])
            self._item_sums = self._item_sums.then(added)
        return Standings.of(self._item_sums, self.items.ids)

    def _amend(self, run: SegmentRun, late: Mapping[int, list[Bound]]) -> None:
        """A segment's late rewards are a window of their own."""
        self._calibrate(run.segment, run.segment.late_rewards, lambda shard, _: [one.columns for one in late[shard]])
        changes = {}
        for shard in self.shards:
            run.amend(shard, late[shard])
            changes[shard] = [learner.take_changes(math.nan) for learner in self._merging]
        self._merge(self._merging, changes, run.segment, 0)

    def _calibrate(self, segment: Segment, count: int, columns_until: Callable[[int, int], list[Columns]]) -> None:
        """Shard 0 fits for all, since another kind of CPU could find other axes in the same sample.

        `columns_until` gives a shard's share of the `count` events, at least up to a position.
        """
        learners = [learner for learner in self.learners if learner.wants_sample]
        if not learners:
            return
        sampling = Sampling(count, self.plan.user_features)
        parts = self._exchange({shard: sampling.part(columns_until(shard, sampling.stop)) for shard in self.shards}, 0)
        fitted = {0: [learner.calibrated(list(parts.values())) for learner in learners]} if 0 in self.shards else {}
        for learner, shared_row in zip(learners, self._exchange(fitted, 0)[0], strict=True):
            learner.adopt_calibration(shared_row, segment.number)

    def _run_window(self, run: SegmentRun, held: "_Held", window: range, extra: Mapping[Learner, list[int]]) -> None:
        """Learners also merge at their `extra` positions. That changes no bit of the others' results."""
        # By learner and by the start of each piece between two of its merges, that piece's stop.
        stops = {}
        for learner, cuts in extra.items():
            within = cuts[bisect_right(cuts, window.start) : bisect_left(cuts, window.stop)]
            stops[learner] = dict(itertools.pairwise([window.start, *within, window.stop]))
        ends = {learner: set(own.values()) for learner, own in stops.items()}
        times: dict[tuple[Learner, int], float] = {}
        paused: dict[int, list[tuple[Mergeable, Paused]]] = {shard: [] for shard in self.shards}

        for start, stop in itertools.pairwise(sorted({window.start, window.stop}.union(*ends.values()))):
            merging = [learner for learner in self._merging if stop in ends[learner]]
            waiting = [records for one in self._merging if one not in merging for records in (one.items, one.shared)]
            changes = {}
            for shard in self.shards:
                for learner in self._merging:
                    if learner.forgetting and start in stops[learner]:
                        piece = held.spans(shard, range(start, stops[learner][start]))
                        times[learner, shard] = _fade_users(learner, piece)
                for records, earlier in paused[shard]:
                    records.resume(earlier)
                run.learn(shard, held.spans(shard, range(start, stop)))
                changes[shard] = [learner.take_changes(times.get((learner, shard), math.nan)) for learner in merging]
                paused[shard] = [(records, records.pause()) for records in waiting]
            self._merge(merging, changes, run.segment, stop - start)

    def _merge(
        self, learners: list[Learner], own: dict[int, list[ShardChanges]], segment: Segment, events: int
    ) -> None:
        post = {shard: [matrix for one in changes for matrix in one.as_matrices()] for shard, changes in own.items()}
        everyone = self._exchange(post, events)
        for index, learner in enumerate(learners):
            shards = [ShardChanges.from_matrices(everyone[shard], index) for shard in sorted(everyone)]
            learner.merge(shards, segment.number)

    def _bind(self, piece: Piece, segment: Segment, flaws: Flaws) -> Bound:
        events = self._within_limits(piece.events, flaws)
        user_rows = self.rows_of(events.user_ids)
        anonymous_row = self.user_rows.get(ANONYMOUS, NO_ROW)
        self.user_seen_in[user_rows[user_rows != np.int64(anonymous_row)]] = segment.number
        rows = StateRows(user_rows, self._item_rows(events.item_ids, segment), anonymous_row)
        columns = as_columns(events, rows, segment.positions, self.plan.config.minimise)

        given = {label: decide(events, slots_of(events, segment.positions)) for label, decide in self._deciders.items()}
        count = user_groups(len(self.learners))
        groups = groups_of_users(events, columns, segment.number, self.plan.has_user_ids, count)
        bound = Bound(columns, given, self.plan.questions.grouped(events), groups)
        if events.are_late_rewards:
            before = events.as_earlier()
            earlier = Bound(
                columns._replace(reward=before.reward.copy()), given, self.plan.questions.grouped(before), groups
            )
            return bound._replace(earlier=earlier)
        for label, own in given.items():
            mark_repeats(own, columns._replace(pool_items=events.pool_items))
            flaws.add(label, own.flaw, events.position, piece.locate)
        return bound

    def _item_rows(self, item_ids: pa.Array, segment: Segment) -> np.ndarray:
        places = pc.index_in(item_ids, value_set=self.items.ids)
        if self._stored_from is None:
            return np.asarray(places.to_numpy(), np.uint32)
        new_item = self.items.ids.index(NEW_ITEM).as_py()
        rows = places.fill_null(new_item).to_numpy()
        return np.where(self._stored_from[rows] <= segment.number, rows, new_item).astype(np.uint32)

    def _within_limits(self, events: Events, flaws: Flaws) -> Events:
        """Those that the run has, and that its log was stored without."""
        later = self.plan.config.afterwards
        if later.reward_min is None and later.reward_max is None:
            return events
        rewards, extras = clipped(events.reward, later), dict(events.extras)
        flaws.limited += int((rewards != events.reward).sum())
        if events.are_late_rewards:
            extras[EARLIER] = pa.array(clipped(extras[EARLIER].to_numpy(), later))
        return replace(events, reward=rewards, extras=extras)


def _fade_users(learner: Learner, spans: Sequence[Span]) -> float:
    """Bring the users of one shard's piece to its time, and return that time."""
    times = [events.columns.time[first:stop] for events, first, stop in spans]
    time = middle_time(np.concatenate(times) if times else [])
    for events, first, stop in spans:
        if stop > first:
            learner.fade_users(events.columns.user[first:stop], time)
    return time


class _Held:
    """Each shard's events that have been read, and not yet learnt."""

    def __init__(
        self, shards: Sequence[int], pieces: Iterable[Piece], bind: Callable[[Piece], Bound], sample: np.ndarray | None
    ) -> None:
        self.events: dict[int, list[Bound]] = {shard: [] for shard in shards}
        self.sampled: dict[int, list[Columns]] = {}  # The events at the positions of `sample`, which stay.
        self._sample = sample
        self._bind = bind
        self._upcoming: Iterator[Piece] = iter(pieces)
        self._next = next(self._upcoming, None)

    def read_until(self, stop: int) -> None:
        while self._next is not None and self._next.start < stop:
            bound = self._bind(self._next)
            self.events[self._next.shard].append(bound)
            if self._sample is not None and self._next.start >= 0:
                self.sampled.setdefault(self._next.shard, []).append(events_at(bound.columns, self._sample))
            self._next = next(self._upcoming, None)

    def take_late(self) -> dict[int, list[Bound]]:
        """The late rewards, whose pieces start below 0."""
        self.read_until(0)
        late, self.events = self.events, {shard: [] for shard in self.events}
        return late

    def columns_until(self, shard: int, stop: int) -> list[Columns]:
        self.read_until(stop)
        return [events.columns for events in self.events[shard]]

    def spans(self, shard: int, positions: range) -> list[Span]:
        bounds = [positions.start, positions.stop]
        return [Span(one, *np.searchsorted(one.columns.position, bounds).tolist()) for one in self.events[shard]]

    def drop_before(self, stop: int) -> None:
        for shard, parts in self.events.items():
            self.events[shard] = [events for events in parts if events.columns.position[-1] >= stop]
