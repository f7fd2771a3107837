"""What the policies with one ridge regression per item, over the user's features, have in common."""

from typing import Any, ClassVar

import numpy as np
from pydantic import PositiveFloat

from banditlib.compiled.jit import Record, kernel
from banditlib.compiled.lanes import LANES, dot_lanes, four, lanes, lanes_like, root, scratch_like, store
from banditlib.policies.base import Layout, Policy, Shape
from banditlib.policies.ridge import copy, fade_ridge, item_variance_lanes, regress, solve, start_ridge


class PerItemRidge(Policy):
    """Each item has A = λI + Σ x xᵀ and b = Σ r x over its own events, and `weights` = A⁻¹b."""

    uses_context: ClassVar[bool] = True

    lambda_item: PositiveFloat = 1.0
    """Ridge penalty on each θₐ."""

    def layout(self, shape: Shape) -> Layout:
        size = shape.user_features
        return Layout(
            item={"weights": (size,), "inverse": (size, size)},
            item_sums={"gram": (size, size), "moment": (size,)},
        )

    def start_items(self, items: np.ndarray, keys: np.ndarray) -> None:
        start_ridge(items, self.lambda_item)

    @staticmethod
    @kernel
    def refresh_item(settings: Record, item: Record) -> None:
        solve(item, item.weights)

    @staticmethod
    @kernel
    def forget_item(settings: Record, item: Record, start: Record, keep: float) -> None:
        fade_ridge(item, settings.lambda_item, keep)


@kernel
def score_context(items: Any, candidates: Any, context: Any, alpha: float, scores: Any) -> None:
    """Score each candidate as xᵀA⁻¹b + α‖x‖_{A⁻¹}."""
    x = scratch_like(items[0].weights)
    copy(context, x)
    for first in range(0, len(candidates), LANES):
        a, b, c, d = four(items, candidates, first)
        score = predict_lanes(a, b, c, d, x)
        if alpha > 0.0:
            variance = item_variance_lanes(a, b, c, d, x)
            score += alpha * root(variance)
        store(scores, first, score)


@kernel
def predict_lanes(a: Record, b: Record, c: Record, d: Record, x: Any) -> Any:
    """xᵀA⁻¹b for four items."""
    weights = lanes_like(x)
    for i in range(len(x)):
        weights[i] = lanes(a.weights[i], b.weights[i], c.weights[i], d.weights[i])
    return dot_lanes(x, weights)


@kernel
def regress_context(item: Record, context: Any, reward: float) -> None:
    x = scratch_like(item.weights)
    copy(context, x)
    regress(item, x, reward, item.weights)
