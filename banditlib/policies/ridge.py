"""Parts shared by the policies that keep ridge regressions in fields named `gram`, `inverse` and `moment`."""

from typing import Any

import numpy as np

from banditlib.compiled.jit import Record, kernel
from banditlib.compiled.lanes import lanes
from banditlib.compiled.linalg import add_scaled, invert, multiply, observe


def start_ridge(records: np.ndarray, penalty: float) -> None:
    """Set A = λI, and its inverse."""
    identity = np.eye(records["gram"].shape[-1])
    records["gram"] = identity * penalty
    records["inverse"] = identity / penalty


@kernel
def fade_ridge(record: Record, penalty: float, keep: float) -> None:
    """A ← λI + keep·(A − λI) and b ← keep·b. Scaling A itself would let its inverse grow without bound."""
    for i in range(len(record.gram)):
        for j in range(len(record.gram)):
            prior = penalty if i == j else 0.0
            record.gram[i, j] = prior + keep * (record.gram[i, j] - prior)
    moment = record.moment
    for index in np.ndindex(moment.shape):
        moment[index] *= keep


@kernel
def fade_hidden(item: Record, start: Record, penalty: float, keep: float) -> None:
    """Fade an item so that v returns to its seeded start. If every v faded to zero, none could ever leave it."""
    fade_ridge(item, penalty, keep)
    add_scaled(item.moment, start.hidden, (1.0 - keep) * penalty)


@kernel
def join_features(item: Record, z: Any) -> None:
    """z = (x, v)"""
    observed = len(item.features)
    for i in range(observed):
        z[i] = item.features[i]
    for i in range(len(item.hidden)):
        z[observed + i] = item.hidden[i]


@kernel
def copy_hidden(theta: Any, theta_hidden: Any) -> None:
    """Fill θᵛ from the end of θ."""
    observed = len(theta) - len(theta_hidden)
    for i in range(len(theta_hidden)):
        theta_hidden[i] = theta[observed + i]


@kernel
def join_feature_lanes(a: Record, b: Record, c: Record, d: Record, z: Any) -> None:
    """z = (x, v) for four items."""
    observed = len(a.features)
    for i in range(observed):
        z[i] = lanes(a.features[i], b.features[i], c.features[i], d.features[i])
    for i in range(len(a.hidden)):
        z[observed + i] = lanes(a.hidden[i], b.hidden[i], c.hidden[i], d.hidden[i])


@kernel
def inverse_lanes(a: Record, b: Record, c: Record, d: Record, i: int, j: int) -> Any:
    """One entry of the inverses of four items."""
    return lanes(a.inverse[i, j], b.inverse[i, j], c.inverse[i, j], d.inverse[i, j])


@kernel
def item_variance_lanes(a: Record, b: Record, c: Record, d: Record, theta: Any) -> Any:
    """θᵛᵀC⁻¹θᵛ for four items, where θᵛ is the end of `theta`."""
    size = len(a.inverse)
    observed = len(theta) - size
    half = lanes(0.0, 0.0, 0.0, 0.0)
    for i in range(size):
        row = (0.5 * theta[observed + i]) * inverse_lanes(a, b, c, d, i, i)
        for j in range(i + 1, size):
            row += theta[observed + j] * inverse_lanes(a, b, c, d, i, j)
        half += theta[observed + i] * row
    return 2.0 * half


@kernel
def regress(record: Record, vector: Any, target: float, weights: Any) -> None:
    """Add one observation to the record's sums, and set weights = A⁻¹b."""
    observe(record.gram, record.inverse, vector, record.updates)
    add_scaled(record.moment, vector, target)
    multiply(record.inverse, record.moment, weights)


@kernel
def solve(record: Record, weights: Any) -> None:
    """Set weights = A⁻¹b from the sums alone, as after a merge."""
    invert(record.gram, record.inverse)
    multiply(record.inverse, record.moment, weights)


@kernel
def copy(source: Any, target: Any) -> None:
    """Fill `target` from the start of `source`."""
    for i in range(len(target)):
        target[i] = source[i]
