"""Making one shard's `Tally` of a segment."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from banditlib.compiled.jit import routine
from banditlib.compiled.lanes import borrow
from banditlib.core import tally
from banditlib.core.tally import Effects, Keyed, Part, Tally, largest_of
from banditlib.core.times import HOUR
from banditlib.learning.binding import Bound
from banditlib.learning.breakdowns import Judged, event_weight
from banditlib.learning.loop import IMPORTANCE, KEPT, ROBUST, Rules, explores
from banditlib.learning.plan import Plan, Segment
from banditlib.learning.sums import TRAFFIC
from banditlib.learning.yardsticks import Standings, weigh_yardsticks

_YARDSTICK_COLUMN, _POLICY_COLUMN = len(tally.LOG_TERMS), tally.FIRST_POLICY_COLUMN
_YARDSTICK_TERMS, _POLICY_TERMS = len(tally.YARDSTICK_TERMS), len(tally.POLICY_TERMS)


class Tallier:
    def __init__(self, plan: Plan, segment: Segment, labels: Sequence[str], standings: Standings) -> None:
        self.effects = Effects()
        self._plan = plan
        self._segment = segment
        self._standings = standings.for_a_shard()
        self._order = np.argsort(labels)  # A resumed run may list its policies in another.
        self._hours: dict[int, np.ndarray] = defaultdict(lambda: np.zeros(2))
        self._largest = largest_of()
        cuts = plan.questions.cuts
        self._parts = [Part(cut.column, value, cut.outcome) for cut in cuts for value in cut.values or [None]]
        self._first_traffic = len(self._parts)
        self._parts += [Part(traffic=name) for name in TRAFFIC if plan.config.learning_share < 1]
        self._first_stretch = len(self._parts)
        self._parts += [Part(stretch=number) for number in range(plan.stretches(segment))]
        columns = _POLICY_COLUMN + _POLICY_TERMS * len(labels)
        self._users = np.zeros((len(self._parts), tally.user_groups(len(labels)), columns))

    def add(self, events: Bound, rows: slice, judged: Judged, rules: Rules, sign: float) -> None:
        """A late reward's event is added with it, and taken out as it was before. The `rules` then learn nothing."""
        columns, plan = events.columns, self._plan
        yardsticks = np.empty((len(tally.YARDSTICKS), rows.stop - rows.start))
        weigh_yardsticks(self._standings, columns, (rows.start, rows.stop), rules.learns, yardsticks)
        groups, rewards = events.user_groups[rows], columns.reward[rows]
        stretches = self._first_stretch + plan.stretch_of(self._segment, columns.position[rows])
        ways = [(stretches, rewards, plan.doubly_robust)]
        if rules.learning_share < 1:
            kinds = _kinds_of_traffic(columns.position[rows], rules)
            ways.append(((self._first_traffic + kinds).astype(np.uint32), rewards, False))
        for cut, one in zip(plan.questions.cuts, events.grouped, strict=True):
            if cut.column or cut.outcome:
                ways.append((one.groups[rows], one.rewards[rows], plan.doubly_robust and not one.is_outcome))
        for parts, earned, robust in ways:
            _add_terms(self._users, parts, groups, earned, judged, yardsticks, self._order, robust, sign)

        self._add_hours(columns.time[rows], rewards, sign)
        if not rules.learns:
            self._amend_items(events, rows, sign)
        if sign > 0:
            rises = rewards - events.earlier.columns.reward[rows] if events.earlier else rewards
            self._add_largest(rises, groups, yardsticks, judged)

    def _add_largest(self, rewards: np.ndarray, groups: np.ndarray, yardsticks: np.ndarray, judged: Judged) -> None:
        unusual = np.flatnonzero((rewards != 0) & (rewards != 1))
        unusual = unusual[judged.time[unusual] >= judged.first_time]
        if len(unusual):
            top = unusual[np.argsort(-np.abs(rewards[unusual]), kind="stable")[: tally.LARGEST_REWARDS]]
            about = [rewards[top], groups[top], *yardsticks[:, top], *judged.weights[:, top][self._order]]
            self._largest = largest_of(self._largest, np.transpose(about))

    def _add_hours(self, times: np.ndarray, rewards: np.ndarray, sign: float) -> None:
        runs = np.empty((len(times), 3))
        runs = runs[: _runs_of_hours(times, rewards, runs)]
        for hour, sums in zip(runs[:, 0].astype(np.int64).tolist(), sign * runs[:, 1:], strict=True):
            self._hours[hour] += sums

    def _amend_items(self, events: Bound, rows: slice, sign: float) -> None:
        """No score moves until its item is shown again, so a late reward cannot earn itself a match."""
        columns = events.columns
        items = columns.pool_items[columns.pool_offsets[columns.pool[rows]] + columns.shown[rows]]
        rewards = sign * columns.reward[rows]
        lessons = rewards * (columns.scale[rows] if len(columns.scale) else 1.0)
        np.add.at(self._standings.added[:, tally.REWARD], items, rewards)
        np.add.at(self._standings.added[:, tally.WEIGHTED_LESSON], items, lessons / columns.propensity[rows])

    def item_sums(self, item_ids: pa.Array) -> np.ndarray:
        """Each item's row and its sums, in order of id."""
        rows = np.flatnonzero(self._standings.added.any(axis=1))
        rows = rows[pc.sort_indices(item_ids.take(rows)).to_numpy()]
        return np.column_stack([rows, self._standings.added[rows]])

    def finished(self, item_ids: pa.Array) -> Tally:
        users = {part: sums for part, sums in zip(self._parts, self._users, strict=True) if sums.any()}
        hours = Keyed(pa.array(self._hours, pa.int64()), np.reshape(list(self._hours.values()), (-1, 2)))
        return Tally(users, keyed_items(self.item_sums(item_ids), item_ids), hours, self._largest, self.effects)


def keyed_items(item_sums: np.ndarray, item_ids: pa.Array) -> Keyed:
    return Keyed(item_ids.take(item_sums[:, 0].astype(np.int64)), item_sums[:, 1:])


@routine
def _runs_of_hours(times: Any, rewards: Any, runs: Any) -> int:
    """Fill in the hour, the number of events and their reward, for each run within one hour. Return how many."""
    count = event = 0
    while event < len(times):
        first, start, reward = event, times[event] // HOUR * HOUR, 0.0
        while event < len(times) and start <= times[event] < start + HOUR:
            reward += rewards[event]
            event += 1
        runs[count, 0], runs[count, 1], runs[count, 2] = start // HOUR, event - first, reward
        count += 1
    return count


@routine
def _kinds_of_traffic(positions: Any, rules: Rules) -> Any:
    """Their places in TRAFFIC."""
    kinds = np.empty(len(positions), np.int64)
    for row in range(len(positions)):
        kinds[row] = not explores(rules, positions[row])
    return kinds


@routine
def _add_terms(
    users: Any,
    parts: Any,
    groups: Any,
    rewards: Any,
    judged: Judged,
    yardsticks: Any,
    order: Any,
    robust: bool,
    sign: float,
) -> None:
    """In the order of the terms in `core.tally`."""
    users, parts, groups, rewards, judged, yardsticks = borrow((users, parts, groups, rewards, judged, yardsticks))
    for event in range(len(rewards)):
        if judged.time[event] >= judged.first_time:
            sums, reward = users[parts[event], groups[event]], rewards[event]
            sums[0] += sign * event_weight(judged, event)
            sums[1] += sign * event_weight(judged, event) * reward
            for yardstick in range(2):
                at, weight = _YARDSTICK_COLUMN + _YARDSTICK_TERMS * yardstick, yardsticks[yardstick, event]
                sums[at] += sign * weight
                sums[at + 1] += sign * weight * reward
    for place in range(len(order)):
        at, details = _POLICY_COLUMN + _POLICY_TERMS * place, judged.details[order[place]]
        for event in range(len(rewards)):
            if robust:
                users[parts[event], groups[event], at + 6] += sign * details[event, ROBUST]
            if details[event, IMPORTANCE] != 0.0:
                sums = users[parts[event], groups[event]]
                weights = (
                    judged.weights[order[place], event],
                    details[event, IMPORTANCE],
                    details[event, KEPT] / judged.kappa,
                )
                for kind in range(len(weights)):
                    sums[at + 2 * kind] += sign * weights[kind]
                    sums[at + 2 * kind + 1] += sign * weights[kind] * rewards[event]
