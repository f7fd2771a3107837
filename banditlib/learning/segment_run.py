"""Passing one segment's events to every policy, and keeping each shard's sums."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from banditlib.learning.binding import Bound, Flaws
from banditlib.learning.breakdowns import GroupSums, Judged, add_by_group, add_within_pages
from banditlib.learning.learner import NO_NOTES, Learner
from banditlib.learning.loop import DETAILS, LEARNT, Outcomes, Rules
from banditlib.learning.plan import Plan, Segment
from banditlib.learning.records import TALLY_PLACES, as_matrix
from banditlib.learning.sums import add_difference, add_pairs, empty_sums
from banditlib.learning.tallying import Tallier
from banditlib.learning.yardsticks import Standings

# Receives positions, and each policy's choices and match weights as rows.
Observer = Callable[[np.ndarray, np.ndarray, np.ndarray], None]

# Events per call of the loop: few enough to stay in cache while every policy passes over them.
_STRIDE = 32_768
_NOTED_NUMBERS = 2**23
_NO_SCORES = np.empty((0, 0))


class ShardSums(NamedTuple):
    periods: np.ndarray  # SUMS by policy, period and kind of traffic.
    pairs: np.ndarray
    groups: GroupSums
    flaws: Flaws

    def add_rise(self, earlier: "ShardSums", later: "ShardSums") -> None:
        """Those two are of the same events, so their counts cancel."""
        add_difference(self.periods, earlier.periods, later.periods)
        add_difference(self.groups.sums, earlier.groups.sums, later.groups.sums)
        plain = [(sums.pairs, *sums.groups[1:]) for sums in (self, earlier, later)]
        for total, before, after in zip(*plain, strict=True):
            total += after - before


class Span(NamedTuple):
    """The rows from `first` up to `stop` of some events."""

    events: Bound
    first: int
    stop: int


def _strides(span: Span) -> Iterator[Span]:
    for first in range(span.first, span.stop, _STRIDE):
        yield Span(span.events, first, min(first + _STRIDE, span.stop))


class SegmentRun:
    def __init__(
        self,
        plan: Plan,
        segment: Segment,
        learners: Sequence[Learner],
        shards: Sequence[int],
        standings: Standings,
        observer: Observer | None,
    ) -> None:
        self.segment = segment
        self._plan = plan
        self._learners = learners
        self._rules = [plan.rules(learner.key, segment) for learner in learners]
        self._observer = observer
        self.sums = {shard: self._no_sums() for shard in shards}
        labels = [learner.label for learner in learners]
        self.talliers = {shard: Tallier(plan, segment, labels, standings) for shard in shards}
        self._choices = np.empty((len(learners), _STRIDE), np.int32)
        self._weights = np.empty((len(learners), _STRIDE))
        self._details = np.empty((len(learners), _STRIDE, len(DETAILS)))

    def learn(self, shard: int, spans: Iterable[Span]) -> None:
        for span in spans:
            for stride in _strides(span):
                self._learn_stride(self.sums[shard], self.talliers[shard], stride, self._rules)

    def amend(self, shard: int, late: Sequence[Bound]) -> None:
        """Every policy judges the events with their late rewards and without, and the sums get the difference.

        Only then are the rewards taught. So no policy can earn them by first learning where they are.
        """
        user_rows = np.unique(np.concatenate([np.zeros(0, np.uint32), *(one.columns.user for one in late)]))
        tallies = np.ix_(user_rows, TALLY_PLACES)
        earlier = [one.earlier for one in late if one.earlier]
        before = [as_matrix(learner.users)[tallies] for learner in self._learners]
        sums_without, tallies_without, _ = self._judged(shard, earlier, tallies, -1.0)
        sums_with, tallies_with, are_learnt = self._judged(shard, late, tallies, 1.0)

        self.sums[shard].add_rise(sums_without, sums_with)
        for index, learner in enumerate(self._learners):
            as_matrix(learner.users)[tallies] = before[index] + (tallies_with[index] - tallies_without[index])
            for events, without, is_learnt in zip(late, earlier, are_learnt, strict=True):
                if len(rows := np.flatnonzero(is_learnt[index])):
                    learner.amend(self._rules[index], events.columns, rows, without.columns.reward)

    def _judged(
        self, shard: int, late: Sequence[Bound], tallies: Any, sign: float
    ) -> tuple[ShardSums, list[np.ndarray], list[np.ndarray]]:
        """The sums of these events alone; each policy's tallies of their users; and which each policy would learn."""
        sums = self._no_sums()
        in_late_periods = sums._replace(
            periods=np.ascontiguousarray(sums.periods[:, self._plan.periods(self.segment) :])
        )
        rules = [own._replace(learns=False) for own in self._rules]
        for learner in self._learners:
            as_matrix(learner.users)[tallies] = 0.0
        are_learnt = []
        for events in late:
            parts = []
            for stride in _strides(Span(events, 0, len(events.columns.time))):
                self._learn_stride(in_late_periods, self.talliers[shard], stride, rules, sign)
                parts.append(self._details[:, : stride.stop - stride.first, LEARNT] != 0)
            are_learnt.append(np.hstack(parts))
        sums.periods[:, self._plan.periods(self.segment) :] = in_late_periods.periods
        return sums, [as_matrix(learner.users)[tallies] for learner in self._learners], are_learnt

    def _no_sums(self) -> ShardSums:
        count = len(self._learners)
        questions = self._plan.questions
        return ShardSums(
            periods=empty_sums(count, self._plan.periods(self.segment) + self._plan.late_periods(self.segment)),
            pairs=np.zeros((count, count, 3)),
            groups=GroupSums.empty(questions.cuts, count, has_pages=questions.position is not None),
            flaws=Flaws(),
        )

    def _learn_stride(
        self, sums: ShardSums, tallier: Tallier, span: Span, rules: Sequence[Rules], sign: float = 1.0
    ) -> None:
        (events, given, *_), first, stop = span
        notes = self._blank_notes(stop - first)
        for index, learner in enumerate(self._learners):
            outcomes = Outcomes(self._choices[index], self._weights[index], self._details[index], _NO_SCORES)
            choices = given.get(learner.label)
            learner.run(rules[index], events, first, stop, sums.periods[index], outcomes, choices, notes[index])
        if not len(events.payoffs):  # A simulation knows the truth, and needs no intervals.
            if len(self._learners) > 1:
                add_pairs(sums.pairs, self._weights, events.reward[first:stop])
            times, weights = events.time[first:stop], events.weight[first:stop]
            judged = Judged(times, rules[0].teach_until, rules[0].kappa, self._weights, self._details, weights)
            tallier.add(span.events, slice(first, stop), judged, rules[0], sign)
            self._break_down(sums.groups, span, judged)
        if self._observer:
            count = stop - first
            self._observer(events.position[first:stop], self._choices[:, :count], self._weights[:, :count])

    @cached_property
    def _notes(self) -> list[np.ndarray]:
        """By learner, the rows that it shares with others. All are calibrated before the segment's first event."""
        kinds = [learner.visit_notes() for learner in self._learners]
        shared = [kind for kind, count in Counter(kinds).items() if kind and count > 1]
        rows = {kind: min(_NOTED_NUMBERS // len(shared) // kind.size, _STRIDE) for kind in shared}
        arrays = {kind: np.empty((rows[kind], kind.size)) for kind in shared}
        return [arrays.get(kind, NO_NOTES) if kind else NO_NOTES for kind in kinds]

    def _blank_notes(self, events: int) -> list[np.ndarray]:
        for notes in {id(notes): notes for notes in self._notes}.values():
            notes[:events, :1] = 0.0
        return self._notes

    def _break_down(self, total: GroupSums, span: Span, judged: Judged) -> None:
        events, rows = span.events.columns, slice(span.first, span.stop)
        pages = events.page[rows]
        for grouped in span.events.grouped:
            groups, rewards = grouped.groups[rows], grouped.rewards[rows]
            add_by_group(total, judged, groups, rewards, self._plan.doubly_robust and not grouped.is_outcome)
            if len(pages):
                add_within_pages(total, judged, groups, rewards, pages, np.lexsort((groups, pages)))
