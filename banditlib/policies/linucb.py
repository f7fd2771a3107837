"""LinUCB as the hLinUCB paper runs it: one ridge regression per user over the items' features."""

from typing import Any, ClassVar

import numpy as np
from pydantic import NonNegativeFloat, PositiveFloat

from banditlib.compiled.jit import Record, kernel
from banditlib.compiled.lanes import LANES, dot_lanes, four, lanes, lanes_like, quadratic_lanes, root, store
from banditlib.policies.base import Event, Layout, Policy, Shape
from banditlib.policies.ridge import fade_ridge, regress, solve, start_ridge


class LinUCB(Policy):
    """Scores xᵀθ + α‖x‖_{A⁻¹}, where A = λI + Σ x xᵀ and θ = A⁻¹ Σ r x over the user's own events."""

    name: ClassVar[str] = "linucb"
    can_forget: ClassVar[bool] = True

    alpha: NonNegativeFloat = 0.3
    """α, the weight of the bonus for uncertainty."""
    lambda_user: PositiveFloat = 0.2
    """Ridge penalty."""

    def layout(self, shape: Shape) -> Layout:
        size = shape.item_features
        return Layout(user={"theta": (size,), "inverse": (size, size), "gram": (size, size), "moment": (size,)})

    def start_users(self, users: np.ndarray, keys: np.ndarray) -> None:
        start_ridge(users, self.lambda_user)

    @staticmethod
    @kernel
    def score(
        settings: Record, shared: Record, user: Record, items: Any, candidates: Any, event: Event, scores: Any
    ) -> float:
        alpha = settings.alpha if event.explore else 0.0
        x = lanes_like(user.theta)
        for first in range(0, len(candidates), LANES):
            a, b, c, d = four(items, candidates, first)
            for i in range(len(user.theta)):
                x[i] = lanes(a.features[i], b.features[i], c.features[i], d.features[i])
            mean = dot_lanes(user.theta, x)
            variance = quadratic_lanes(user.inverse, x)
            store(scores, first, mean + alpha * root(variance))
        return 0.0

    @staticmethod
    @kernel
    def update(settings: Record, shared: Record, user: Record, item: Record, event: Event, reward: float) -> None:
        regress(user, item.features, reward, user.theta)

    @staticmethod
    @kernel
    def forget_user(settings: Record, user: Record, keep: float) -> None:
        fade_ridge(user, settings.lambda_user, keep)
        solve(user, user.theta)
