"""From scores to a choice: the best candidate or, with probability ε, any. Learning and serving share this."""

import math
from typing import Any, NamedTuple

from banditlib.compiled.draws import uniform
from banditlib.compiled.jit import kernel

# Draws from an event's key. Policies use the numbers from 0 up, so the engine and serving use those below.
_TIE_DRAW = -3


class Draws(NamedTuple):
    """The numbers of the draws that decide whether to explore, and what to pick then."""

    explore: int
    pick: int


class Ranking(NamedTuple):
    """All that a choice needs to know of a pool's scores."""

    size: int  # Of the pool.
    epsilon: float  # The chance of choosing uniformly.
    best_place: int  # Drawn fairly among equals.
    best_score: float
    ties: int  # How many candidates have the best score.


@kernel
def rank(scores: Any, size: int, epsilon: float, key: int) -> Ranking:
    """Find the best of the first `size` scores."""
    best_score = scores[0]
    for place in range(1, size):
        best_score = max(best_score, scores[place])

    best_place, ties = 0, 0
    for place in range(size):
        is_best = scores[place] == best_score
        ties += is_best
        best_place = place if is_best else best_place
    if ties == 0:
        raise FloatingPointError("a score is not a number")
    if ties > 1:
        winner = int(uniform(key, _TIE_DRAW) * ties)
        best_place = _nth_place_of(scores, best_score, winner)
    return Ranking(size, epsilon, best_place, best_score, ties)


@kernel
def rank_for_slot(scores: Any, size: int, epsilon: float, key: int, slot: int) -> Ranking:
    """As `rank`, but "best" is what would stand in this slot, counted from 0, if equal scores were shuffled."""
    ranking = rank(scores, size, epsilon, key)
    level, ties = ranking.best_score, ranking.ties
    placed = ties
    while placed <= slot and placed < size:
        above = level
        level, ties = -math.inf, 0
        for place in range(size):
            if scores[place] < above:
                level = max(level, scores[place])
        for place in range(size):
            ties += scores[place] == level
        if ties == 0:
            raise FloatingPointError("a score is not a number")
        placed += ties
    winner = int(uniform(key, _TIE_DRAW) * ties)
    return Ranking(size, epsilon, _nth_place_of(scores, level, winner), level, ties)


@kernel
def choose(ranking: Ranking, key: int, draws: Draws) -> int:
    """The place to play."""
    if ranking.epsilon > 0.0 and uniform(key, draws.explore) < ranking.epsilon:
        return int(uniform(key, draws.pick) * ranking.size)
    return ranking.best_place


@kernel
def chance_of(ranking: Ranking, score: float) -> float:
    """The probability that a candidate with this score is played."""
    chance = ranking.epsilon / ranking.size
    if score == ranking.best_score:
        chance += (1.0 - ranking.epsilon) / ranking.ties
    return chance


@kernel
def _nth_place_of(scores: Any, score: float, n: int) -> int:
    place = -1
    while n >= 0:
        place += 1
        n -= scores[place] == score
    return place
