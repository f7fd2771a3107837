"""What a model is asked, what it answers, and the record of both."""

from datetime import UTC, datetime
from typing import Any, NamedTuple

import numpy as np

from banditlib.compiled.lanes import LANES
from banditlib.core.errors import BanditError
from banditlib.serving.candidates import Pool
from banditlib.serving.kernels import CHANCES, SCORES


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


class Ranked(NamedTuple):
    places: list[int]  # The top k, among the candidates.
    epsilon: float  # The chance of a uniform choice.
    figures: np.ndarray  # As the kernels fill them.

    @property
    def scores(self) -> np.ndarray:
        return self.figures[SCORES, :-LANES]

    @property
    def chances(self) -> np.ndarray:
        """Of coming first, if the choice is not uniform."""
        return self.figures[CHANCES, :-LANES]


class Request(NamedTuple):
    event_id: str
    time: float  # In seconds.
    key: int  # For its draws.
    user_id: str
    context: np.ndarray
    logged_features: dict[str, Any]
    pool: Pool
    offers: np.ndarray  # A row for each candidate, if the model has features for them.

    def decision(self, policy: str, model_version: int, ranked: Ranked) -> Decision:
        places, epsilon, figures = ranked
        probability = epsilon / len(self.pool.ids) + (1 - epsilon) * figures.item(CHANCES, places[0])
        items = [self.pool.given[place] for place in places]
        scores = [figures.item(SCORES, place) for place in places]
        return Decision(items, scores, probability, self.record(policy, model_version, places[0], probability))

    def slate(self, policy: str, model_version: int, ranked: Ranked, k: int) -> Slate:
        if np.isnan(ranked.scores).any():
            raise BanditError(f"a score of {policy} is not a number; scale the features")
        filled = fill_slots(ranked, k, self.key)
        return self.filled_with(policy, model_version, filled, ranked.scores[filled.places].tolist())

    def filled_with(self, policy: str, model_version: int, filled: "Filled", scores: list[float]) -> Slate:
        records = [self.record(policy, model_version, *slot) for slot in zip(*filled, strict=True)]
        return Slate([self.pool.given[place] for place in filled.places], scores, filled.probabilities, records)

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


def fill_slots(ranked: Ranked, k: int, key: int) -> Filled:
    """With probability ε the page is a uniform draw.

    Otherwise its first item is drawn by the chances, and the others follow by score, with ties shuffled.
    """
    scores, chances, epsilon = ranked.scores, ranked.chances, ranked.epsilon
    draws = np.random.default_rng(key)
    if draws.random() < epsilon:
        places = draws.choice(len(scores), k, replace=False)
    else:
        first = draws.choice(len(scores), p=chances)
        contenders = np.flatnonzero(scores >= np.partition(scores, -k)[-k])
        shuffled = draws.permutation(contenders[contenders != first])
        places = np.append(first, shuffled[np.argsort(-scores[shuffled], kind="stable")[: k - 1]])

    order = np.argsort(-scores)
    better, level = (np.searchsorted(-scores[order], -scores[places], side) for side in ("left", "right"))
    ties = level - better
    # The chances that the first item scores better than this one, the same, or worse.
    up_to = np.append(0.0, chances[order].cumsum())
    of_better, of_tie, of_worse = (
        up_to[better],
        up_to[level] - up_to[better] - chances[places],
        up_to[-1] - up_to[level],
    )
    slots = np.arange(k)
    in_slot = of_better * ((better <= slots) & (slots < level)) / ties
    in_slot += of_tie * ((better < slots) & (slots < level)) / np.maximum(ties - 1, 1)
    in_slot += of_worse * ((better < slots) & (slots <= level)) / ties
    in_slot[0] = chances[places[0]]
    probabilities = epsilon / len(scores) + (1 - epsilon) * in_slot.clip(0.0, 1.0)
    return Filled(places.tolist(), probabilities.tolist())
