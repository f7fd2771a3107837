"""A visit's context, as the features on which an item has weights."""

import math
from typing import Any

from banditlib.compiled.jit import Record, kernel, rare_kernel
from banditlib.compiled.lanes import LANES, count_up_to, scratch_like, stretch
from banditlib.compiled.vectors import add_rows, copy_into, dot_rows, flat, inner, load, put, scale, tail

MAX_LENGTH = 8.0  # Of the components, and of the rest. Each is about 1 for a usual visit.
# All that `describe_visit` reads of the shared record.
FITTED_FIELDS = (
    *("context_mean", "context_axes", "context_scales", "rest_scale", "landmarks", "landmark_squares", "whitening"),
    *("curve_count", "curve_columns", "knots", "knot_means"),
)


@kernel
def closeness(squared_distance: Any) -> Any:
    """A rational quadratic kernel. It is near exp(−d²), and unlike that it compiles to vector instructions."""
    value = 1.0 / (1.0 + squared_distance / 16.0)
    for _ in range(4):
        value = value * value
    return value


@rare_kernel
def describe_visit(shared: Record, context: Any, u: Any, details: Any) -> None:
    """Fill u with 1, the components and the landmarks' features, and `details` with the rest and the curves."""
    u[0] = 1.0
    centred = flat(scratch_like(shared.context_mean))
    for i in range(len(centred)):
        centred[i] = context[i] - shared.context_mean[i]
    axes = flat(shared.context_axes)
    components = stretch(u, 1, len(shared.context_scales))
    dot_rows(components, axes, centred)
    scale(components, -1.0)  # For taking them out of the rest.

    rest = stretch(details, 0, len(details) - shared.knots.size)
    if len(rest):
        add_rows(centred, axes, components)
        copy_into(rest, centred)
        scale(rest, shared.rest_scale)
        _limit_length(rest)
    for j in range(len(components)):
        components[j] *= -shared.context_scales[j]
    squared_length = _limit_length(components)

    _describe_by_landmarks(shared, components, squared_length, tail(u, 1 + len(components)))
    _describe_by_curves(shared, context, tail(details, len(rest)))


@kernel
def _limit_length(vector: Any) -> float:
    """One wild feature must not swamp an item's sums. Return the squared length that is left."""
    squared = inner(vector, vector)
    if squared <= MAX_LENGTH**2:
        return squared
    scale(vector, MAX_LENGTH / math.sqrt(squared))
    return MAX_LENGTH**2


@kernel
def _describe_by_landmarks(shared: Record, point: Any, squared_length: float, features: Any) -> None:
    near = flat(scratch_like(shared.landmark_squares))
    copy_into(near, flat(shared.landmark_squares))
    add_rows(near, flat(shared.landmarks), point)  # ‖c − p‖² = ‖c‖² − 2cᵀp + ‖p‖², and `landmarks` holds −2c.
    for j in range(len(near)):
        near[j] = closeness(near[j] + squared_length)
    for j in range(len(features)):
        features[j] = 0.0
    add_rows(stretch(features, 0, len(near)), flat(shared.whitening), near)


@kernel
def _describe_by_curves(shared: Record, context: Any, features: Any) -> None:
    """A feature's value is shared between the two knots around it, so weights on the knots draw a broken line."""
    count = int(shared.curve_count)
    size = shared.knots.shape[1]
    unit = 1.0 / math.sqrt(max(count, 1))
    knots, means = flat(shared.knots), flat(shared.knot_means)
    for curve in range(count):
        value = float(context[int(shared.curve_columns[curve])])
        first, passed = curve * size, 0
        for at in range(first, first + size, LANES):
            put(features, at, -unit * load(means, at))
            passed += count_up_to(load(knots, at), value)
        lower = first + passed - (knots[first] <= value)
        upper_share = 0.0
        if lower < first + size - 1 and value > knots[lower]:
            upper_share = (value - knots[lower]) / (knots[lower + 1] - knots[lower])
            features[lower + 1] += unit * upper_share
        features[lower] += unit * (1.0 - upper_share)
