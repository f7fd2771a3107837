"""What a model is asked, what it answers, and the record of both."""

from datetime import UTC, datetime
from typing import Any, NamedTuple

import numpy as np

from banditlib.serving.candidates import Pool


class Decision(NamedTuple):
    items: list[Any]  # As they were given. The first is the choice, and the rest follow by score.
    scores: list[float]
    probability: float  # Of the first item coming first.
    record: dict[str, Any]  # One row of a log in the `table` format, ready for JSON.


class ExplainedDecision(NamedTuple):
    """A Decision has no such field, since programs may unpack its four."""

    items: list[Any]
    scores: list[float]
    probability: float
    record: dict[str, Any]
    parts: list[dict[str, float]]  # For each item. They add up to its score.


class Slate(NamedTuple):
    """One entry in each list for each slot, from the first on."""

    items: list[Any]  # As they were given.
    scores: list[float]
    probabilities: list[float]  # Of that item standing in that slot.
    records: list[dict[str, Any]]  # As a decision's, with a `position` that counts from 1.


class Request(NamedTuple):
    event_id: str
    time: float  # In seconds.
    key: int  # For its draws.
    user_id: str
    context: np.ndarray
    logged_features: dict[str, Any]
    pool: Pool

    def record(self, policy: str, model_version: int, place: int, probability: float) -> dict[str, Any]:
        return {
            "policy": policy,  # A feature of the same name replaces these two, since the learner needs it.
            "model_version": model_version,
            **self.logged_features,
            "event_id": self.event_id,
            "timestamp": datetime.fromtimestamp(self.time, UTC).isoformat(timespec="microseconds"),
            "user_id": self.user_id or None,
            "item_id": self.pool.ids[place],
            **self.pool.recorded,
            "propensity": probability,
            "reward": 0.0,
        }


class Neighbour(NamedTuple):
    item: str
    similarity: float  # The cosine between the two items' vectors, from −1 to 1.


class Directions:
    """Each item's vector, scaled to a length of 1. An item whose vector is zero has no direction, and is left out."""

    def __init__(self, ids: list[str], vectors: np.ndarray) -> None:
        lengths = np.linalg.norm(vectors, axis=1)
        rows = np.flatnonzero(lengths > 0)
        self._ids = [ids[row] for row in rows]
        self._rows = {id_: row for row, id_ in enumerate(self._ids)}
        self._directions = vectors[rows] / lengths[rows, np.newaxis]

    def __contains__(self, item_id: str) -> bool:
        return item_id in self._rows

    def nearest(self, item_id: str, count: int) -> list[Neighbour]:
        row = self._rows[item_id]
        cosines = np.clip(self._directions @ self._directions[row], -1.0, 1.0)
        order = np.argsort(-cosines, kind="stable")
        return [Neighbour(self._ids[other], float(cosines[other])) for other in order[order != row][:count]]


class Filled(NamedTuple):
    places: list[int]  # Among the candidates, for each slot.
    probabilities: list[float]  # Of that candidate in that slot, whatever the other slots hold.


def fill_slots(scores: np.ndarray, k: int, epsilon: float, key: int) -> Filled:
    """With probability ε the page is a uniform draw.

    Otherwise it holds the best candidates in order, with ties shuffled.
    """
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
