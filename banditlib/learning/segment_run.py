"""Passing one segment's events to every policy, and keeping each shard's sums."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from banditlib.learning.binding import Bound, Flaws
from banditlib.learning.breakdowns import GroupSums, Judged, add_by_group, add_within_pages
from banditlib.learning.learner import Learner
from banditlib.learning.loop import DETAILS, Outcomes
from banditlib.learning.plan import Plan, Segment
from banditlib.learning.sums import add_pairs, empty_sums

# Receives positions, and each policy's choices and match weights as rows.
Observer = Callable[[np.ndarray, np.ndarray, np.ndarray], None]

# Events per call of the loop: few enough to stay in cache while every policy passes over them.
_STRIDE = 32_768


class ShardSums(NamedTuple):
    periods: np.ndarray  # SUMS by policy, period and kind of traffic.
    pairs: np.ndarray
    groups: GroupSums
    flaws: Flaws


class Span(NamedTuple):
    """The rows from `first` up to `stop` of some events."""

    events: Bound
    first: int
    stop: int


class SegmentRun:
    def __init__(
        self,
        plan: Plan,
        segment: Segment,
        learners: Sequence[Learner],
        shards: Sequence[int],
        observer: Observer | None,
    ) -> None:
        self.segment = segment
        self._plan = plan
        self._learners = learners
        self._rules = [plan.rules(learner.key, segment) for learner in learners]
        self._observer = observer
        self.sums = {shard: self._no_sums() for shard in shards}
        self._choices = np.empty((len(learners), _STRIDE), np.int32)
        self._weights = np.empty((len(learners), _STRIDE))
        self._details = np.empty((len(learners), _STRIDE if plan.questions.cuts else 0, len(DETAILS)))

    def learn(self, shard: int, spans: Iterable[Span]) -> None:
        for events, first, stop in spans:
            for at in range(first, stop, _STRIDE):
                self._learn_stride(self.sums[shard], Span(events, at, min(at + _STRIDE, stop)))

    def _no_sums(self) -> ShardSums:
        count = len(self._learners)
        questions = self._plan.questions
        return ShardSums(
            periods=empty_sums(count, self._plan.periods(self.segment)),
            pairs=np.zeros((count, count, 3)),
            groups=GroupSums.empty(questions.cuts, count, has_pages=questions.position is not None),
            flaws=Flaws(),
        )

    def _learn_stride(self, sums: ShardSums, span: Span) -> None:
        (events, given, _), first, stop = span
        for index, learner in enumerate(self._learners):
            outcomes = Outcomes(self._choices[index], self._weights[index], self._details[index])
            learner.run(
                self._rules[index], events, first, stop, sums.periods[index], outcomes, given.get(learner.label)
            )
        simulated = len(events.payoffs) > 0
        if len(self._learners) > 1 and not simulated:
            add_pairs(sums.pairs, self._weights, events.reward[first:stop])
        self._break_down(sums.groups, span)
        if self._observer:
            count = stop - first
            self._observer(events.position[first:stop], self._choices[:, :count], self._weights[:, :count])

    def _break_down(self, total: GroupSums, span: Span) -> None:
        events, rows = span.events.columns, slice(span.first, span.stop)
        rules = self._rules[0]
        judged = Judged(events.time[rows], rules.teach_until, rules.kappa, self._weights, self._details)
        pages = events.page[rows]
        for grouped in span.events.grouped:
            groups, rewards = grouped.groups[rows], grouped.rewards[rows]
            add_by_group(total, judged, groups, rewards, rules.doubly_robust and not grouped.is_outcome)
            if len(pages):
                add_within_pages(total, judged, groups, rewards, pages, np.lexsort((groups, pages)))
