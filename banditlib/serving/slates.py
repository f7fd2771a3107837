"""Filling the slots of a page so that the probability of each item in each slot is known exactly.

With probability ε the page is a uniform draw. Otherwise it holds the best candidates in order, with ties shuffled.
"""

from typing import NamedTuple

import numpy as np


class Filled(NamedTuple):
    places: list[int]  # Among the candidates, for each slot.
    probabilities: list[float]  # Of that candidate in that slot, whatever the other slots hold.


def fill_slots(scores: np.ndarray, k: int, epsilon: float, key: int) -> Filled:
    draws = np.random.default_rng(key)
    if draws.random() < epsilon:
        places = draws.choice(len(scores), k, replace=False)
    else:
        contenders = np.flatnonzero(scores >= np.partition(scores, -k)[-k])
        shuffled = draws.permutation(contenders)
        places = shuffled[np.argsort(-scores[shuffled], kind="stable")[:k]]

    ascending = np.sort(scores)
    better = len(scores) - np.searchsorted(ascending, scores[places], "right")
    ties = len(scores) - np.searchsorted(ascending, scores[places], "left") - better
    slots = np.arange(k)
    can_stand_there = (better <= slots) & (slots < better + ties)
    probabilities = epsilon / len(scores) + (1 - epsilon) * can_stand_there / ties
    return Filled(places.tolist(), probabilities.tolist())
