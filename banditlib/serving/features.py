"""A visitor's features, encoded as the run encoded those in its log."""

from typing import Any

import numpy as np

from banditlib.errors import BanditError
from banditlib.formats.clusters import nearest_centres
from banditlib.formats.records import MAX_FEATURE
from banditlib.serving.commits import Description


class Features:
    def __init__(self, description: Description) -> None:
        self._shape = description.shape
        self._centres = np.array(description.encoding.get("centres") or ())

    def encode(self, features: Any) -> tuple[np.ndarray, dict[str, Any]]:
        """The context that the policy sees, and the fields that a decision's record needs to rebuild it."""
        count = self._shape.user_features
        try:
            values = [0.0] * count if features is None else [float(value) for value in features]
        except (TypeError, ValueError):
            values = []
        if len(values) != count or not all(abs(value) <= MAX_FEATURE for value in values):
            raise BanditError(f"features must be a list of {count} finite numbers")
        return np.array(values, np.float32), {"context": values}

    def cluster(self, context: np.ndarray) -> str:
        return str(nearest_centres(context[None], self._centres)[0])

    def of_unseen_item(self, item_id: str) -> np.ndarray:
        return np.ones((1, 1)) if self._shape.item_features == 1 else np.zeros((1, self._shape.item_features))
