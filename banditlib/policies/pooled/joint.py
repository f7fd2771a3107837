"""An item's bias and its weights on the context, which are solved together as one ridge regression.

Its `gram` does not include the penalties, since they change as the run goes on. The item holds those that its inverse
was made with.
"""

from typing import Any

from banditlib.compiled import tiles
from banditlib.compiled.jit import Record, kernel, rare_kernel
from banditlib.compiled.lanes import scratch_like
from banditlib.compiled.vectors import flat, inner
from banditlib.policies.pooled.penalties import LANDMARK, LINEAR

EXACT_INVERSE_EVERY = 512  # Updates. Sherman–Morrison drifts on collinear features.
PENALTY_TOLERANCE = 1.25  # An inverse is out of date once a penalty has moved by this factor,
GROWTH = 1.5  # but it is large, and so waits until the updates have grown by this one.


@rare_kernel
def is_due(shared: Record, item: Record) -> bool:
    """Whether to invert again."""
    if item.inverted_at == 0.0 or item.updates >= item.inverted_at + EXACT_INVERSE_EVERY:
        return True
    if item.updates < GROWTH * item.inverted_at:
        return False
    for i in range(len(item.penalty)):
        held, wanted = item.penalty[i], shared.penalty[int(shared.item_kinds[i])]
        if held > PENALTY_TOLERANCE * wanted or wanted > PENALTY_TOLERANCE * held:
            return True
    return False


@kernel
def context_variance(shared: Record) -> float:
    """The prior variance, over σ², of what an item makes of a usual visit."""
    if len(shared.context_scales) == 0:
        return 0.0
    by_landmarks = 1.0 / shared.penalty[LANDMARK] if len(shared.landmark_squares) else 0.0
    return 1.0 / shared.penalty[LINEAR] + by_landmarks


@rare_kernel
def invert(shared: Record, item: Record) -> None:
    for i in range(len(item.penalty)):
        item.penalty[i] = shared.penalty[int(shared.item_kinds[i])]
    tiles.invert(flat(item.gram), flat(item.penalty), flat(item.inverse), flat(scratch_like(item.moment)))
    item.inverted_at = item.updates
    item.held_variance = context_variance(shared)


@rare_kernel
def solve(item: Record, prior: Any) -> None:
    """weights = (G + Λ)⁻¹(b + Λ·prior) − prior"""
    total = flat(scratch_like(item.moment))
    for i in range(len(prior)):
        total[i] = item.moment[i] + item.penalty[i] * prior[i]
    tiles.multiply(flat(item.inverse), total, flat(item.weights))
    for i in range(len(prior)):
        item.weights[i] -= prior[i]
    item.hidden[0] = item.weights[0]


@kernel
def weigh(shared: Record, item: Record, u: Any, gain: Any, slopes: Any) -> float:
    """Set the `gain` (G + Λ)⁻¹u, add the prediction's `slopes` in each ln λ, and return its variance over σ²."""
    tiles.multiply(flat(item.inverse), u, gain)
    for i in range(len(u)):
        slopes[int(shared.item_kinds[i])] -= item.penalty[i] * gain[i] * item.weights[i]
    return max(inner(u, gain), 0.0)


@kernel
def learn(item: Record, u: Any, prior: Any, gain: Any, error: float, weight: float) -> None:
    """G += weight·uuᵀ and b += weight·target·u. The target includes the prior mean, so the sums outlive its changes."""
    target = error + inner(u, prior) + inner(u, flat(item.weights))
    step = weight / (1.0 + weight * max(inner(u, gain), 0.0))
    tiles.add_outer(flat(item.gram), u, weight)
    tiles.add_outer(flat(item.inverse), gain, -step)
    for i in range(len(u)):
        item.moment[i] += weight * target * u[i]
        item.weights[i] += step * error * gain[i]
    item.hidden[0] = item.weights[0]


@kernel
def amend(item: Record, u: Any, gain: Any, rise: float) -> None:
    """b += rise·u, for an event that G has already. It also sets the `gain`."""
    tiles.multiply(flat(item.inverse), u, gain)
    for i in range(len(u)):
        item.moment[i] += rise * u[i]
