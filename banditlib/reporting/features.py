"""A run's features by name, and how much each matters to each policy."""

from typing import Any

import numpy as np
import pandas as pd

from banditlib.core.encoding import Encoding
from banditlib.core.tally import Effects

_ROUNDING = 1e-9


def feature_frame(encoding: Encoding) -> pd.DataFrame:
    rows = [
        (span.side, place, span.name, span.categories[place - span.start] if span.categories else None)
        for span in encoding.spans()
        for place in range(span.start, span.stop)
    ]
    return pd.DataFrame(rows, columns=["side", "place", "feature", "category"])


def importance(encoding: Encoding, labels: list[str], effects: Effects) -> dict[str, list[dict[str, Any]]]:
    """By label, with the most important first. A policy whose scores no feature moves is left out."""
    found: dict[str, list[dict[str, Any]]] = {}
    if effects.squares.shape[1] != len(encoding.spans()):  # The features have changed since they were measured.
        return found
    for label, squares in zip(sorted(labels), effects.squares, strict=False):
        sizes = np.sqrt(squares / effects.events)
        if sizes.max(initial=0.0) > _ROUNDING:
            features = [
                {"side": span.side, "feature": span.name, "effect": size, "share": square / squares.sum()}
                for span, size, square in zip(encoding.spans(), sizes, squares, strict=True)
            ]
            found[label] = sorted(features, key=lambda feature: -feature["effect"])
    return {label: found[label] for label in labels if label in found}
