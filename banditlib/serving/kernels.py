"""The compiled side of serving. `specialise` binds `score` to the kernel that the learner calls."""

from typing import Any

import numpy as np

from banditlib.compiled.draws import uniform
from banditlib.compiled.jit import kernel
from banditlib.compiled.lanes import LANES
from banditlib.learning.choice import Draws, chance_of, choose, rank
from banditlib.policies.base import Event, Policy

score = Policy.score

# Draws from a decision's key. Policies use the numbers from 0 up, and the engine those just below.
_CHOICE_DRAWS = Draws(explore=-11, pick=-12)
_SHUFFLE_DRAW = -13


def rank_candidates(
    settings_rows: Any,
    shared_rows: Any,
    user_rows: Any,
    items: Any,
    context: Any,
    time: int,
    key: int,
    explore: bool,
    exploration: float,
    scores: Any,
    scored: int,
    places: Any,
    ranked_scores: Any,
) -> tuple[float, float]:
    """Score the next part of a pool, of which `scored` candidates are done. `scores` has LANES places to spare.

    After the last part, fill `places` and `ranked_scores` with the top of the ranking, and return the chance of its
    first item and the chance of exploring.
    """
    count = len(scores) - LANES
    part = _every_place(len(items))
    event = Event(context, time, key, explore)
    epsilon = score(settings_rows[0], shared_rows[0], user_rows[0], items, part, event, scores[scored:])
    if scored + len(items) < count:
        return 0.0, 0.0

    ranking = rank(scores, count, max(exploration, epsilon), key)
    first = choose(ranking, key, _CHOICE_DRAWS)

    places[0] = first
    ranked_scores[0] = scores[first]
    if len(places) > 1:
        pool = _every_place(count)
        _shuffle(pool, key)  # So that equal scores come in a fair order.
        _fill_by_score(pool, scores, places, ranked_scores)
    return chance_of(ranking, scores[first]), ranking.epsilon


def score_pools(
    settings_rows: Any,
    shared_rows: Any,
    users: Any,
    items: Any,
    contexts: Any,
    time: int,
    keys: Any,
    offsets: Any,
    pool_items: Any,
) -> Any:
    """The score of each entry of `pool_items`. Row r has `users[r]` and the entries from `offsets[r]` on."""
    scores = np.empty(len(pool_items) + LANES)
    for row in range(len(users)):
        pool = pool_items[offsets[row] : offsets[row + 1]]
        if len(pool):
            event = Event(contexts[row], time, keys[row], True)
            pool_scores = scores[offsets[row] :]
            score(settings_rows[0], shared_rows[0], users[row], items, pool, event, pool_scores)
    return scores[: len(pool_items)]


@kernel
def _every_place(count: int) -> Any:
    """`np.arange`, which is slow to compile."""
    pool = np.empty(count, np.uint32)
    for place in range(count):
        pool[place] = place
    return pool


@kernel
def _shuffle(pool: Any, key: int) -> None:
    for last in range(len(pool) - 1, 0, -1):
        other = int(uniform(key, _SHUFFLE_DRAW - last) * (last + 1))
        pool[last], pool[other] = pool[other], pool[last]


@kernel
def _fill_by_score(pool: Any, scores: Any, places: Any, ranked_scores: Any) -> None:
    """Insert the best of the pool behind the first place, which is taken."""
    filled = 1
    for place in pool:
        if place == places[0]:
            continue
        at = filled
        while at > 1 and ranked_scores[at - 1] < scores[place]:
            if at < len(places):
                places[at] = places[at - 1]
                ranked_scores[at] = ranked_scores[at - 1]
            at -= 1
        if at < len(places):
            places[at] = place
            ranked_scores[at] = scores[place]
        filled = min(filled + 1, len(places))
