"""UCB-PMF (Nakamura, ACML 2014), as the authors of hLinUCB read it."""

from typing import Any, ClassVar

import numpy as np
from pydantic import NonNegativeFloat

from banditlib.compiled.draws import normals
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
from banditlib.policies.base import Event, Layout, Shape
from banditlib.policies.factor_model import FactorModel
from banditlib.policies.ridge import copy, inverse_lanes, regress, solve, start_ridge


class UCBPMF(FactorModel):
    """Scores the mean of pᵀq plus α standard deviations: pᵀq + α√(tr(SᵤSₐ) + qᵀSᵤq + pᵀSₐp).

    The priors are centred on seeded noise. Centred on zero, a first reward of 0 would set both means to zero, and two
    zero vectors can teach each other nothing.
    """

    name: ClassVar[str] = "ucb-pmf"

    alpha: NonNegativeFloat = 0.1
    """α, the weight of the bonus."""
    start_scale: NonNegativeFloat = 0.1
    """Standard deviation of the seeded prior means."""

    def layout(self, shape: Shape) -> Layout:
        vector = (self.factors,)
        matrix = (self.factors, self.factors)
        return Layout(
            user={"theta": vector, "inverse": matrix, "gram": matrix, "moment": vector},
            item={"hidden": vector, "inverse": matrix},
            item_sums={"gram": matrix, "moment": vector},
        )

    def start_users(self, users: np.ndarray, keys: np.ndarray) -> None:
        self._start(users, "theta", self.user_penalty, keys)

    def start_items(self, items: np.ndarray, keys: np.ndarray) -> None:
        self._start(items, "hidden", self.item_penalty, keys)

    def _start(self, records: np.ndarray, mean: str, penalty: float, keys: np.ndarray) -> None:
        start_ridge(records, penalty)
        records[mean] = self.start_scale * normals(keys, self.factors)
        records["moment"] = penalty * records[mean]

    @staticmethod
    @kernel
    def score(
        settings: Record, shared: Record, user: Record, items: Any, candidates: Any, event: Event, scores: Any
    ) -> float:
        # tr(SᵤSₐ) + pᵀSₐp = tr(M Sₐ), where M = Sᵤ + p pᵀ is the same for every candidate.
        size = len(user.theta)
        second_moment = scratch_like(user.inverse)
        for i in range(size):
            for j in range(i, size):
                second_moment[i, j] = settings.noise_variance * user.inverse[i, j] + user.theta[i] * user.theta[j]
        q = lanes_like(user.theta)
        for first in range(0, len(candidates), LANES):
            a, b, c, d = four(items, candidates, first)
            for i in range(size):
                q[i] = lanes(a.hidden[i], b.hidden[i], c.hidden[i], d.hidden[i])
            score = dot_lanes(user.theta, q)
            if event.explore:
                spread = quadratic_lanes(user.inverse, q) + _trace_lanes(second_moment, a, b, c, d)
                score += settings.alpha * root(settings.noise_variance * spread)
            store(scores, first, score)
        return 0.0

    @staticmethod
    @kernel
    def update(settings: Record, shared: Record, user: Record, item: Record, event: Event, reward: float) -> None:
        p = scratch_like(user.theta)
        copy(user.theta, p)
        regress(user, item.hidden, reward, user.theta)
        regress(item, p, reward, item.hidden)

    @staticmethod
    @kernel
    def refresh_item(settings: Record, item: Record) -> None:
        solve(item, item.hidden)


@kernel
def _trace_lanes(matrix: Any, a: Record, b: Record, c: Record, d: Record) -> Any:
    """tr(M A⁻¹) for four items, from the upper halves of both symmetric matrices."""
    half = lanes(0.0, 0.0, 0.0, 0.0)
    for i in range(len(matrix)):
        row = (0.5 * matrix[i, i]) * inverse_lanes(a, b, c, d, i, i)
        for j in range(i + 1, len(matrix)):
            row += matrix[i, j] * inverse_lanes(a, b, c, d, i, j)
        half += row
    return 2.0 * half
