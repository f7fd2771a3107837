"""Parts shared by the policies that keep ridge regressions in fields named `gram`, `inverse` and `moment`."""

from typing import Any

import numpy as np

from banditlib.compiled.jit import Record, kernel
from banditlib.compiled.lanes import lanes


def start_ridge(records: np.ndarray, penalty: float) -> None:
    """Set A = λI, and its inverse."""
    identity = np.eye(records["gram"].shape[-1])
    records["gram"] = identity * penalty
    records["inverse"] = identity / penalty


@kernel
def join_features(item: Record, z: Any) -> None:
    """z = (x, v)"""
    observed = len(item.features)
    for i in range(observed):
        z[i] = item.features[i]
    for i in range(len(item.hidden)):
        z[observed + i] = item.hidden[i]


@kernel
def join_feature_lanes(a: Record, b: Record, c: Record, d: Record, z: Any) -> None:
    """z = (x, v) for four items."""
    observed = len(a.features)
    for i in range(observed):
        z[i] = lanes(a.features[i], b.features[i], c.features[i], d.features[i])
    for i in range(len(a.hidden)):
        z[observed + i] = lanes(a.hidden[i], b.hidden[i], c.hidden[i], d.hidden[i])


@kernel
def item_variance_lanes(a: Record, b: Record, c: Record, d: Record, theta: Any) -> Any:
    """θᵛᵀC⁻¹θᵛ for four items, where θᵛ is the end of `theta`."""
    size = len(a.inverse)
    skip = len(theta) - size
    half = lanes(0.0, 0.0, 0.0, 0.0)
    for i in range(size):
        row = (0.5 * theta[skip + i]) * lanes(a.inverse[i, i], b.inverse[i, i], c.inverse[i, i], d.inverse[i, i])
        for j in range(i + 1, size):
            row += theta[skip + j] * lanes(a.inverse[i, j], b.inverse[i, j], c.inverse[i, j], d.inverse[i, j])
        half += theta[skip + i] * row
    return 2.0 * half
