"""hLinUCB: Algorithm 1 of Wang, Wu and Wang, "Learning Hidden Features for Contextual Bandits" (CIKM 2016)."""

import math
from typing import Any, ClassVar, Literal

import numpy as np
from pydantic import Field, NonNegativeFloat, PositiveFloat

from banditlib.compiled.draws import normals, uniforms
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
from banditlib.compiled.linalg import add_outer, add_scaled, dot, invert, limit_norm, multiply, observe
from banditlib.policies.base import Event, Layout, Policy, Shape
from banditlib.policies.ridge import (
    copy,
    copy_hidden,
    fade_hidden,
    fade_ridge,
    item_variance_lanes,
    join_feature_lanes,
    join_features,
    start_ridge,
)


class HLinUCB(Policy):
    """Scores zᵀθ + αᵘ‖z‖_{A⁻¹} + αᵃ‖θᵛ‖_{C⁻¹} (equation 6), where z = (x, v) and v is learnt per item.

    A user's `gram` and `moment` are the paper's A and b; an item's are its C and d. The printed start, v = 0, never
    leaves zero and makes the algorithm LinUCB, so v starts from seeded noise.
    """

    name: ClassVar[str] = "hlinucb"
    can_forget: ClassVar[bool] = True

    hidden: int = Field(5, ge=0, le=64)
    """Length of v. With 0 the policy is `linucb`."""
    alpha_user: NonNegativeFloat = 0.3
    """αᵘ, the weight of the bonus for uncertainty about the user."""
    alpha_item: NonNegativeFloat = 0.1
    """αᵃ, the same for the item."""
    lambda_user: PositiveFloat = 5.0
    """The ridge penalty λ₁. A starts at λ₁I."""
    lambda_item: PositiveFloat = 2.0
    """The ridge penalty λ₂. C starts at λ₂I."""
    start: Literal["normal", "uniform"] = "uniform"
    """v starts from U(0, 1), or from N(0, 1) with `"normal"`."""
    start_scale: NonNegativeFloat = 0.3
    """Multiplies that start."""
    max_user_norm: PositiveFloat = 10.0
    """S: θ is scaled down until ‖θ‖ ≤ S."""
    max_item_norm: PositiveFloat = 10.0
    """L: v is scaled down until ‖(x, v)‖ ≤ L."""
    item_step_theta: Literal["before", "after"] = "before"
    """The item's update uses θ from before the event, as the paper prints it. With `"after"` it uses the new θ, as the
    authors' code does."""
    exploration: Literal["constant", "lemma1"] = "constant"
    """`"lemma1"` replaces both α by the confidence bounds of the paper's Lemma 1, with t the user's or the item's own
    updates."""
    delta: float = Field(0.1, gt=0, lt=1)
    """Lemma 1's δ, the probability that its bounds fail."""
    convergence_rate: float = Field(0.5, gt=0, lt=1)
    """Lemma 1's q + ε, the rate at which the estimates are assumed to converge."""
    max_update_window: int = Field(1, ge=1)
    """The most updates between two solutions of a user's or an item's regression. The gaps grow as 1, 2, 3, … up to
    this size."""

    def layout(self, shape: Shape) -> Layout:
        hidden = self.hidden
        size = shape.item_features + hidden
        return Layout(
            user={"alpha": (), "theta": (size,), "inverse": (size, size), "gram": (size, size), "moment": (size,)},
            item={"hidden": (hidden,), "alpha": (), "inverse": (hidden, hidden)},
            item_sums={"gram": (hidden, hidden), "moment": (hidden,)},
        )

    def constants(self, shape: Shape) -> dict[str, float]:
        return super().constants(shape) | {
            "lemma1": self.exploration == "lemma1",
            "new_theta": self.item_step_theta == "after",
        }

    def start_users(self, users: np.ndarray, keys: np.ndarray) -> None:
        start_ridge(users, self.lambda_user)
        users["alpha"] = self.alpha_user
        if self.exploration == "lemma1":
            observed = users["theta"].shape[1] - self.hidden
            users["alpha"] = _user_bound(self, observed, 0.0)

    def start_items(self, items: np.ndarray, keys: np.ndarray) -> None:
        start_ridge(items, self.lambda_item)
        draw = normals if self.start == "normal" else uniforms
        items["hidden"] = self.start_scale * draw(keys, self.hidden)
        items["alpha"] = _item_bound(self, 0.0) if self.exploration == "lemma1" else self.alpha_item

    @staticmethod
    @kernel
    def score(
        settings: Record, shared: Record, user: Record, items: Any, candidates: Any, event: Event, scores: Any
    ) -> float:
        z = lanes_like(user.theta)
        for first in range(0, len(candidates), LANES):
            a, b, c, d = four(items, candidates, first)
            join_feature_lanes(a, b, c, d, z)
            score = dot_lanes(user.theta, z)
            if event.explore:
                user_variance = quadratic_lanes(user.inverse, z)
                score += user.alpha * root(user_variance)
                item_variance = item_variance_lanes(a, b, c, d, user.theta)
                score += lanes(a.alpha, b.alpha, c.alpha, d.alpha) * root(item_variance)
            store(scores, first, score)
        return 0.0

    @staticmethod
    @kernel
    def update(settings: Record, shared: Record, user: Record, item: Record, event: Event, reward: float) -> None:
        z = scratch_like(user.theta)
        join_features(item, z)
        theta = scratch_like(user.theta)
        copy(user.theta, theta)
        if _add_event(settings, user, z, reward):  # Lines 14–16.
            _solve_user(settings, user, len(item.features))
        if settings.new_theta:
            copy(user.theta, theta)

        theta_hidden = scratch_like(item.hidden)
        copy_hidden(theta, theta_hidden)
        unexplained = reward - dot(item.features, theta)
        if _add_event(settings, item, theta_hidden, unexplained):  # Lines 17–19.
            _solve_item(settings, item)

    @staticmethod
    @kernel
    def refresh_item(settings: Record, item: Record) -> None:
        if item.updates > 0:
            invert(item.gram, item.inverse)
            _solve_item(settings, item)

    @staticmethod
    @kernel
    def forget_user(settings: Record, user: Record, keep: float) -> None:
        fade_ridge(user, settings.lambda_user, keep)
        invert(user.gram, user.inverse)
        observed = len(user.theta) - int(settings.hidden)
        _solve_user(settings, user, observed)

    @staticmethod
    @kernel
    def forget_item(settings: Record, item: Record, start: Record, keep: float) -> None:
        fade_hidden(item, start, settings.lambda_item, keep)


@kernel
def _add_event(settings: Record, record: Record, vector: Any, target: float) -> bool:
    """Add an event to a user's or an item's sums, and say whether its inverse is now up to date."""
    add_scaled(record.moment, vector, target)
    if settings.max_update_window == 1:
        observe(record.gram, record.inverse, vector, record.updates)
        return True
    add_outer(record.gram, vector, 1.0)
    due = _ends_update_window(int(record.updates), int(settings.max_update_window))
    if due:
        invert(record.gram, record.inverse)
    return due


@kernel
def _ends_update_window(updates: int, largest: int) -> bool:
    growing = largest * (largest + 1) // 2
    if updates > growing:
        return (updates - growing) % largest == 0
    windows = int(math.sqrt(2 * updates))
    return windows * (windows + 1) // 2 == updates


@kernel
def _solve_user(settings: Record, user: Record, observed: int) -> None:
    multiply(user.inverse, user.moment, user.theta)
    limit_norm(user.theta, settings.max_user_norm**2)  # Line 20.
    if settings.lemma1:
        user.alpha = _user_bound(settings, observed, user.evidence)


@kernel
def _solve_item(settings: Record, item: Record) -> None:
    multiply(item.inverse, item.moment, item.hidden)
    room = settings.max_item_norm**2 - dot(item.features, item.features)
    limit_norm(item.hidden, max(room, 0.0))  # Line 20.
    if settings.lemma1:
        item.alpha = _item_bound(settings, item.evidence)


@kernel
def _user_bound(settings: Record, observed: int, updates: float) -> float:
    """Equation 4, with t the user's own updates."""
    return _bound(
        observed,
        updates,
        settings.lambda_user,
        settings.max_item_norm,
        settings.max_user_norm,
        settings.delta,
        settings.convergence_rate,
    )


@kernel
def _item_bound(settings: Record, updates: float) -> float:
    """Equation 5, with t the item's own updates."""
    return _bound(
        int(settings.hidden),
        updates,
        settings.lambda_item,
        settings.max_user_norm,
        settings.max_item_norm,
        settings.delta,
        settings.convergence_rate,
    )


@kernel
def _bound(size: int, t: float, penalty: float, input_norm: float, own_norm: float, delta: float, q: float) -> float:
    if size == 0:
        return 0.0
    growth = (penalty * size + t * input_norm**2) / (penalty * size * delta)
    from_noise = math.sqrt(size * math.log(growth))
    from_prior = math.sqrt(penalty) * own_norm
    from_convergence = 2.0 / math.sqrt(penalty) * q * (1.0 - q**t) / (1.0 - q)
    return from_noise + from_prior + from_convergence
