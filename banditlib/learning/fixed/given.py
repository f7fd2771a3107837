"""What a fixed policy does on some events, as the loop is given it."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from banditlib.compiled.jit import routine
from banditlib.core.events import Events
from banditlib.core.notices import Flaw
from banditlib.learning.choice import chance_of, rank_for_slot
from banditlib.learning.loop import NO_CHOICE

_NOT_A_NUMBER, _ALL_EQUAL, _RULED_OUT = int(Flaw.NOT_A_NUMBER), int(Flaw.ALL_EQUAL), int(Flaw.RULED_OUT)


class Given(NamedTuple):
    """One value for each event."""

    chance: Any  # Of the logged item.
    choice: Any  # The place in the pool, or NO_CHOICE unless the policy chooses one candidate for certain.
    flaw: Any  # A `Flaw`. With a fault, the chance is 0.


# It takes the events, and the slot of each, counted from 0.
Decider = Callable[[Events, np.ndarray], Given]


def by_scores(offsets: np.ndarray, scores: np.ndarray, shown: np.ndarray, slots: np.ndarray) -> Given:
    """`offsets` divides the `scores` among events. Each event's are in the order of its pool."""
    count = len(shown)
    given = Given(np.zeros(count), np.full(count, NO_CHOICE, np.int32), np.zeros(count, np.int8))
    _choose(offsets, np.require(scores, np.float64, ["C", "W"]), shown.astype(np.int64), slots.astype(np.int64), given)
    return given


@routine
def _choose(offsets: Any, scores: Any, shown: Any, slots: Any, given: Given) -> None:
    """Candidates with equal scores share the slot's probability."""
    for event in range(len(shown)):
        own = scores[offsets[event] : offsets[event + 1]]
        has_nan = False
        for score in own:
            has_nan |= math.isnan(score)
        if has_nan:
            given.flaw[event] = _NOT_A_NUMBER
            continue
        ranking = rank_for_slot(own, len(own), 0.0, 0, slots[event])
        if ranking.best_score == -math.inf:
            given.flaw[event] = _RULED_OUT
        else:
            given.chance[event] = chance_of(ranking, own[shown[event]])
            given.choice[event] = ranking.best_place if ranking.ties == 1 else NO_CHOICE
            if ranking.ties == len(own) > 1:
                given.flaw[event] = _ALL_EQUAL
