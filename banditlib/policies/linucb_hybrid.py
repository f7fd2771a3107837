"""LinUCB with hybrid models: Algorithm 2 of Li, Chu, Langford and Schapire (WWW 2010)."""

import math
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
from pydantic import NonNegativeFloat, PositiveFloat

from banditlib.compiled.jit import Record, kernel
from banditlib.compiled.lanes import (
    LANES,
    dot_lanes,
    four,
    lanes,
    lanes_like,
    quadratic_lanes,
    root,
    scratch_like,
    store,
)
from banditlib.compiled.linalg import add_outer, add_scaled, dot, multiply
from banditlib.policies.base import Event, Layout, Shape
from banditlib.policies.per_item import PerItemRidge, predict_lanes
from banditlib.policies.ridge import copy, inverse_lanes, regress, solve, start_ridge


class HybridLinUCB(PerItemRidge):
    """One ridge regression r ≈ (x ⊗ f)ᵀβ + xᵀθₐ, for user features x and item features f, solved by blocks.

    All of an item's events count under its current f, so Li's B is (A − λI) ⊗ fᵀ and need not be stored. With
    g = λA⁻¹x ⊗ f, the score is

        xᵀA⁻¹b + gᵀβ + α√(xᵀA⁻¹x + gᵀA₀⁻¹g)

    and each item gives λ(I − λA⁻¹) ⊗ f fᵀ to the shared A₀, and λA⁻¹b ⊗ f to b₀. Those are not linear in the item's
    sums, so it keeps count of what the shards have `given`, and a merge makes up the difference.
    """

    name: ClassVar[str] = "linucb-hybrid"
    can_forget: ClassVar[bool] = True

    alpha: NonNegativeFloat = 0.3
    """Weight of the bonus."""
    lambda_shared: PositiveFloat = 1.0
    """Penalty on β."""

    def layout(self, shape: Shape) -> Layout:
        own = super().layout(shape)
        given = {"given_gram": own.item_sums["gram"], "given_moment": own.item_sums["moment"]}
        size = shape.user_features * shape.item_features
        return replace(
            own,
            item_sums={**own.item_sums, **given},
            shared={"beta": (size,), "inverse": (size, size)},
            shared_sums={"gram": (size, size), "moment": (size,)},
        )

    def start_shared(self, shared: np.ndarray, keys: np.ndarray) -> None:
        start_ridge(shared, self.lambda_shared)

    def refold_item(self, shared: np.void, item: np.void, features: np.ndarray) -> None:
        # Otherwise forgetting would take back under the new f what was given under the old, and A₀ could turn negative.
        before = item["features"]
        squares_change = np.outer(features, features) - np.outer(before, before)
        shared["gram"] += np.kron(item["given_gram"], squares_change)
        shared["moment"] += np.kron(item["given_moment"], features - before)

    @staticmethod
    @kernel
    def score(
        settings: Record, shared: Record, user: Record, items: Any, candidates: Any, event: Event, scores: Any
    ) -> float:
        x = scratch_like(items[0].weights)
        copy(event.context, x)
        direction = lanes_like(x)
        g = lanes_like(shared.beta)
        for first in range(0, len(candidates), LANES):
            a, b, c, d = four(items, candidates, first)
            width = len(a.features)
            for i in range(len(x)):
                row = lanes(0.0, 0.0, 0.0, 0.0)
                for j in range(len(x)):
                    row += x[j] * inverse_lanes(a, b, c, d, i, j)
                direction[i] = row
                for j in range(width):
                    features = lanes(a.features[j], b.features[j], c.features[j], d.features[j])
                    g[i * width + j] = (settings.lambda_item * row) * features
            score = predict_lanes(a, b, c, d, x) + dot_lanes(shared.beta, g)
            if event.explore:
                variance = dot_lanes(x, direction) + quadratic_lanes(shared.inverse, g)
                score += settings.alpha * root(variance)
            store(scores, first, score)
        return 0.0

    @staticmethod
    @kernel
    def update(settings: Record, shared: Record, user: Record, item: Record, event: Event, reward: float) -> None:
        # With θₐ eliminated, the event observes gᵀβ as the item's own error, with variance 1 + xᵀA⁻¹x.
        x = scratch_like(item.weights)
        copy(event.context, x)
        direction = scratch_like(x)
        multiply(item.inverse, x, direction)
        variance = 1.0 + max(dot(x, direction), 0.0)
        deviation = math.sqrt(variance)
        error = (reward - dot(x, item.weights)) / deviation

        g = scratch_like(shared.beta)
        width = len(item.features)
        for i in range(len(x)):
            direction[i] *= settings.lambda_item / deviation
            for j in range(width):
                g[i * width + j] = direction[i] * item.features[j]
        regress(shared, g, error, shared.beta)
        add_outer(item.given_gram, direction, 1.0)
        add_scaled(item.given_moment, direction, error)
        regress(item, x, reward, item.weights)

    @staticmethod
    @kernel
    def fold_item(settings: Record, shared: Record, item: Record) -> None:
        penalty = settings.lambda_item
        f = item.features
        width = len(f)
        for i in range(len(item.weights)):
            owed = penalty * item.weights[i] - item.given_moment[i]
            item.given_moment[i] += owed
            for k in range(width):
                shared.moment[i * width + k] += owed * f[k]
            for j in range(len(item.weights)):
                identity = 1.0 if i == j else 0.0
                owed = penalty * (identity - penalty * item.inverse[i, j]) - item.given_gram[i, j]
                item.given_gram[i, j] += owed
                for k in range(width):
                    for m in range(width):
                        shared.gram[i * width + k, j * width + m] += owed * (f[k] * f[m])

    @staticmethod
    @kernel
    def refresh_shared(settings: Record, shared: Record) -> None:
        solve(shared, shared.beta)
