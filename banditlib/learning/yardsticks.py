"""Two policies that every run is measured against: uniform choice, and the single item that has earned most so far."""

from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numba import uint64

from banditlib.compiled.jit import kernel, routine
from banditlib.compiled.lanes import borrow, stretch
from banditlib.core.tally import (
    CHOSEN,
    EVENTS,
    ITEM_COLUMNS,
    ITEM_PRIOR,
    REWARD,
    WEIGHT,
    WEIGHTED_LESSON,
    Keyed,
    item_scores,
)
from banditlib.learning.loop import Columns


class Standings(NamedTuple):
    """What one shard knows of each item: the earlier segments, and its own events of this one."""

    earlier: Any
    added: Any
    overall: Any  # The sums of all items together.
    scores: Any

    @classmethod
    def of(cls, known: Keyed, item_ids: pa.Array) -> "Standings":
        places = pc.index_in(item_ids, known.keys).fill_null(-1).to_numpy()
        earlier = np.vstack([known.sums, np.zeros(len(ITEM_COLUMNS))])[places]
        scores = np.append(item_scores(known.sums), -np.inf)[places]
        return cls(earlier, np.zeros(earlier.shape), known.sums.sum(axis=0), scores)

    def for_a_shard(self) -> "Standings":
        return Standings(self.earlier, np.zeros(self.earlier.shape), self.overall.copy(), self.scores.copy())


@routine
def weigh_yardsticks(standings: Standings, events: Columns, rows: tuple[int, int], learns: bool, weights: Any) -> None:
    """Fill a row of π/ρ for each yardstick. An event teaches the standings only after it has been judged."""
    standings, events, weights = borrow((standings, events, weights))
    first, stop = uint64(rows[0]), uint64(rows[1])  # Numba tests every signed index for being negative.
    leader = 0  # The place that was best in a recent pool. It mostly shows at once that the logged item is not.
    for row in range(first, stop):
        start = events.pool_offsets[uint64(events.pool[row])]
        pool = stretch(events.pool_items, start, events.pool_offsets[uint64(events.pool[row] + 1)] - start)
        shown, weight = events.shown[row], 1.0 / events.propensity[row]
        slot = events.slot[row] if len(events.slot) else 0
        rival = pool[uint64(min(leader, len(pool) - 1))]
        weights[0, row - first] = 0.0
        if slot > 0 or standings.scores[rival] <= standings.scores[pool[uint64(shown)]]:
            rank, leader = _rank(standings.scores, pool, shown)
            weights[0, row - first] = weight * (rank == slot)
            standings.added[pool[uint64(shown)], CHOSEN] += weight * (learns and rank == slot == 0)
        weights[1, row - first] = weight / len(pool)
        if learns:
            scale = events.scale[row] if len(events.scale) else 1.0
            _teach(standings, pool[uint64(shown)], weight, events.reward[row], scale)


@kernel
def _rank(scores: Any, pool: Any, shown: int) -> tuple[int, int]:
    """The shown item's, counted from 0, and the best one's place. Of equal scores, the first in the pool is ahead."""
    own, ahead = scores[pool[uint64(shown)]], 0
    best, best_place = -np.inf, 0
    for place in range(len(pool)):
        score = scores[pool[place]]
        ahead += (score > own) | ((score == own) & (place < shown))
        if score > best:
            best, best_place = score, place
    return ahead, best_place


@kernel
def _teach(standings: Standings, item: int, weight: float, reward: float, scale: float) -> None:
    """The score is as in `item_scores`."""
    added, earlier, overall = standings.added, standings.earlier, standings.overall
    lesson = weight * reward * scale
    added[item, EVENTS] += 1.0
    added[item, REWARD] += reward
    added[item, WEIGHT] += weight
    added[item, WEIGHTED_LESSON] += lesson
    overall[EVENTS] += 1.0
    overall[WEIGHT] += weight
    overall[WEIGHTED_LESSON] += lesson
    prior = ITEM_PRIOR / overall[EVENTS]
    lessons = earlier[item, WEIGHTED_LESSON] + added[item, WEIGHTED_LESSON] + prior * overall[WEIGHTED_LESSON]
    standings.scores[item] = lessons / (earlier[item, WEIGHT] + added[item, WEIGHT] + prior * overall[WEIGHT])
