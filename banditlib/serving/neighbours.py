"""Which items appeal to the same users."""

from typing import NamedTuple

import numpy as np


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
