"""The compiled side of serving. `specialise` binds `score` to the kernel that the learner calls."""

from typing import Any

import numpy as np

from banditlib.compiled.draws import uniform
from banditlib.compiled.jit import kernel
from banditlib.compiled.lanes import LANES
from banditlib.engine.loop import pick_best
from banditlib.policies.base import Event, Policy

score = Policy.score

# Draws from a decision's key. Policies use the numbers from 0 up, and the engine those just below.
_EXPLORE, _PICK, _SHUFFLE = -11, -12, -13


def rank_candidates(
    settings_rows: Any,
    shared_rows: Any,
    user_rows: Any,
    items: Any,
    context: Any,
    time: int,
    key: int,
    exploration: float,
    places: Any,
    ranked_scores: Any,
) -> float:
    """Fill `places` and `ranked_scores` with the top of the ranking, and return the chance of its first item."""
    count = len(items)
    scores, pool = np.empty(count + LANES), np.arange(count).astype(np.uint32)
    event = Event(context, time, key, True)
    epsilon = max(exploration, score(settings_rows[0], shared_rows[0], user_rows[0], items, pool, event, scores))
    first, best, ties = pick_best(scores, count, key)
    if uniform(key, _EXPLORE) < epsilon:
        first = int(uniform(key, _PICK) * count)

    places[0], ranked_scores[0] = first, scores[first]
    if len(places) > 1:
        _shuffle(pool, key)  # So that equal scores come in a fair order.
        _fill_by_score(pool, scores, places, ranked_scores)
    return epsilon / count + ((1.0 - epsilon) / ties if scores[first] == best else 0.0)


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
            score(settings_rows[0], shared_rows[0], users[row], items, pool, event, scores[offsets[row] :])
    return scores[: len(pool_items)]


@kernel
def _shuffle(pool: Any, key: int) -> None:
    for last in range(len(pool) - 1, 0, -1):
        other = int(uniform(key, _SHUFFLE - last) * (last + 1))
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
                places[at], ranked_scores[at] = places[at - 1], ranked_scores[at - 1]
            at -= 1
        if at < len(places):
            places[at], ranked_scores[at] = place, scores[place]
        filled = min(filled + 1, len(places))
