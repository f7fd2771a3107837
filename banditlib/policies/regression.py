"""Updating and solving the ridge regressions that `start_ridge` begins."""

from typing import Any

from banditlib.compiled.jit import Record, kernel
from banditlib.compiled.linalg import add_scaled, invert, multiply, observe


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
