"""Alternating least squares with ε-greedy exploration: the hLinUCB paper's extension of Zhao et al. (CIKM 2013)."""

from typing import Any, ClassVar, Literal

import numpy as np
from pydantic import Field, NonNegativeFloat, PositiveFloat

from banditlib.compiled.draws import normals, uniforms
from banditlib.compiled.jit import Record, kernel
from banditlib.compiled.lanes import LANES, dot_lanes, four, lanes_like, scratch_like, store
from banditlib.compiled.linalg import dot
from banditlib.policies.base import Event, Layout, Policy, Shape
from banditlib.policies.ridge import (
    copy_hidden,
    fade_hidden,
    fade_ridge,
    join_feature_lanes,
    join_features,
    regress,
    solve,
    start_ridge,
)


class ALSGreedy(Policy):
    """hLinUCB's model without its bounds: plays the best (x, v)ᵀθ, or uniformly with probability min(1, c/t)."""

    name: ClassVar[str] = "als-greedy"
    can_forget: ClassVar[bool] = True

    hidden: int = Field(5, ge=0, le=64)
    """Length of v."""
    epsilon_scale: NonNegativeFloat = 100.0
    """c. A higher value explores for longer."""
    lambda_user: PositiveFloat = 0.2
    """Penalty on θ."""
    lambda_item: PositiveFloat = 0.2
    """Penalty on v."""
    start: Literal["normal", "uniform"] = "uniform"
    """As for `hlinucb`."""
    start_scale: NonNegativeFloat = 1.0
    """As for `hlinucb`."""

    def layout(self, shape: Shape) -> Layout:
        hidden = self.hidden
        size = shape.item_features + hidden
        return Layout(
            user={"theta": (size,), "inverse": (size, size), "gram": (size, size), "moment": (size,)},
            item={"hidden": (hidden,), "inverse": (hidden, hidden)},
            item_sums={"gram": (hidden, hidden), "moment": (hidden,)},
        )

    def start_users(self, users: np.ndarray, keys: np.ndarray) -> None:
        start_ridge(users, self.lambda_user)

    def start_items(self, items: np.ndarray, keys: np.ndarray) -> None:
        start_ridge(items, self.lambda_item)
        draw = normals if self.start == "normal" else uniforms
        items["hidden"] = self.start_scale * draw(keys, self.hidden)

    @staticmethod
    @kernel
    def score(
        settings: Record, shared: Record, user: Record, items: Any, candidates: Any, event: Event, scores: Any
    ) -> float:
        z = lanes_like(user.theta)
        for first in range(0, len(candidates), LANES):
            a, b, c, d = four(items, candidates, first)
            join_feature_lanes(a, b, c, d, z)
            store(scores, first, dot_lanes(user.theta, z))
        if not event.explore:
            return 0.0
        return min(1.0, settings.epsilon_scale / (1.0 + shared.evidence))

    @staticmethod
    @kernel
    def update(settings: Record, shared: Record, user: Record, item: Record, event: Event, reward: float) -> None:
        z = scratch_like(user.theta)
        join_features(item, z)
        regress(user, z, reward, user.theta)

        theta_hidden = scratch_like(item.hidden)
        copy_hidden(user.theta, theta_hidden)
        unexplained = reward - dot(item.features, user.theta)
        regress(item, theta_hidden, unexplained, item.hidden)

    @staticmethod
    @kernel
    def refresh_item(settings: Record, item: Record) -> None:
        if item.updates > 0:
            solve(item, item.hidden)

    @staticmethod
    @kernel
    def forget_user(settings: Record, user: Record, keep: float) -> None:
        fade_ridge(user, settings.lambda_user, keep)
        solve(user, user.theta)

    @staticmethod
    @kernel
    def forget_item(settings: Record, item: Record, start: Record, keep: float) -> None:
        fade_hidden(item, start, settings.lambda_item, keep)
