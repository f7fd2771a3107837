"""The weights that all users and items share, which give the prior means of each item's own.

They are a matrix W, with a column for each entry of an item's x and a row for 1 and for each component of the context,
and then weights on the items' full width.
"""

from typing import Any

import numpy as np

from banditlib.compiled.jit import Record, kernel, rare_kernel
from banditlib.compiled.lanes import stretch
from banditlib.compiled.vectors import add_rows, flat, inner, tail
from banditlib.policies.pooled import separate


@rare_kernel
def solve_weights(shared: Record) -> None:
    weights, gram, moment = flat(shared.weights), flat(shared.gram), flat(shared.moment)
    for i in range(len(weights)):
        weights[i] = moment[i] / (gram[i] + shared.penalty[int(shared.weight_kinds[i])])


@kernel
def _columns(shared: Record) -> int:
    return 1 + len(shared.item_axes)


@kernel
def _rest(shared: Record, values: Any) -> Any:
    """The part of `values` for the items' full width."""
    return tail(values, (1 + len(shared.context_scales)) * _columns(shared))


@kernel
def visit_weights(shared: Record, u: Any, weights: Any) -> None:
    """What anyone would make of each entry of x on this visit: (1, c)ᵀW"""
    for i in range(len(weights)):
        weights[i] = 0.0
    add_rows(weights, flat(shared.weights), stretch(u, 0, 1 + len(shared.context_scales)))


@kernel
def rest_baseline(shared: Record) -> float:
    return inner(_rest(shared, flat(shared.weights)), flat(shared.item_mean))


@kernel
def rest_effect(shared: Record, item: Record, baseline: float) -> float:
    """Of the item's features at their full width, beyond the `baseline` of an average item."""
    return item.feature_scale * (inner(_rest(shared, flat(shared.weights)), flat(item.features)) - baseline)


@kernel
def item_prior(shared: Record, item: Record, prior: Any) -> None:
    """What the shared weights expect of the item's bias, and of its weight on each component of the context."""
    weights, summary = flat(shared.weights), flat(item.summary)
    for i in range(len(prior)):
        prior[i] = 0.0
    for row in range(1 + len(shared.context_scales)):
        prior[row] = inner(summary, tail(weights, row * len(summary)))
    prior[0] += rest_effect(shared, item, rest_baseline(shared))


def prior_of(shared: np.void, item: np.void) -> np.ndarray:
    """`item_prior`, for use outside the loop."""
    components = len(shared["context_scales"])
    matrix, rest = np.split(shared["weights"], [(1 + components) * len(item["summary"])])
    by_row = (matrix.reshape(1 + components, -1) * item["summary"]).sum(axis=1)
    centred = item["features"] - shared["item_mean"]
    prior = np.zeros(len(item["weights"]))
    prior[: len(by_row)] = by_row
    prior[0] += item["feature_scale"] * (rest * centred[: len(rest)]).sum()
    return prior


@kernel
def find_pulls(shared: Record, item: Record, gain: Any, pulls: Any) -> None:
    """The slope of the prediction in each shared weight, once the item has made up for its change: λ·gain·x

    So an item with many plays, which no longer leans on its prior, does not drag the shared weights.
    """
    columns = len(item.summary)
    for row in range(1 + len(shared.context_scales)):
        lean = item.penalty[row] * gain[row]
        for k in range(columns):
            pulls[row * columns + k] = lean * item.summary[k]
    item_lean = item.penalty[0] * gain[0]
    rest = _rest(shared, pulls)
    for i in range(len(rest)):
        rest[i] = item_lean * item.feature_scale * (item.features[i] - shared.item_mean[i])


@kernel
def weigh(shared: Record, pulls: Any, slopes: Any) -> float:
    """Add the prediction's `slopes` in each ln λ, and return its variance over σ²."""
    variance = 0.0
    for i in range(len(pulls)):
        kind = int(shared.weight_kinds[i])
        gain = pulls[i] / (shared.gram[i] + shared.penalty[kind])
        variance += gain * pulls[i]
        slopes[kind] -= shared.penalty[kind] * gain * shared.weights[i]
    return variance


@kernel
def learn(shared: Record, pulls: Any, error: float, variance: float) -> None:
    for i in range(len(pulls)):
        penalty = shared.penalty[int(shared.weight_kinds[i])]
        to_gram, to_moment = separate.additions(pulls[i], shared.gram[i], shared.moment[i], penalty, error, variance)
        shared.gram[i] += to_gram
        shared.moment[i] += to_moment


@kernel
def amend(shared: Record, pulls: Any, rise: float) -> None:
    for i in range(len(pulls)):
        shared.moment[i] += pulls[i] * rise
