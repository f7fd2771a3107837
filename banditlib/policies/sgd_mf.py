"""Matrix factorisation by stochastic gradient descent, published once a day: the hLinUCB paper's "CF"."""

from typing import Any, ClassVar

import numpy as np
from pydantic import Field, NonNegativeFloat

from banditlib.compiled.draws import normals
from banditlib.compiled.jit import Record, kernel
from banditlib.compiled.lanes import scratch_like
from banditlib.compiled.linalg import add_scaled, dot
from banditlib.core.times import HOUR
from banditlib.policies.base import Event, Layout, Policy, Shape
from banditlib.policies.ridge import copy


class SGDMF(Policy):
    """Plays the best pᵀq, with the vectors as they stood when the period (a day) began.

    Training in order as events come gives the same vectors as one pass over them each night. So a record has a vector
    in training and a published one, `theta` or `hidden`, which is replaced on its first update in a new period.
    Entry 0 of q is the item's bias, and entry 0 of p stays fixed.

    An item's vector in training is `trained` + `moved`. Adding the moves of shards that each went most of the way to
    the optimum would overshoot, so `pull` bounds the share of the way that each went, and a merge divides by the total.
    """

    name: ClassVar[str] = "sgd-mf"

    factors: int = Field(10, ge=1, le=64)
    """Length of p and q."""
    learning_rate: float = Field(0.02, gt=0, le=1)
    """η, the size of a step on the error δ."""
    penalty: float = Field(0.01, ge=0, le=1)
    """λ, the penalty on p and q."""
    item_bias: bool = True
    """Adds a learnt constant per item."""
    start_scale: NonNegativeFloat = 0.1
    """Standard deviation of the seeded starts."""
    period_hours: float = Field(24.0, ge=1e-9, le=1e6)
    """How often new vectors take effect, by the events' own times."""

    def layout(self, shape: Shape) -> Layout:
        vector = (1 + self.factors,)
        return Layout(
            user={"period": (), "theta": vector, "trained": vector},
            item={"period": (), "hidden": vector, "trained": vector},
            item_sums={"moved": vector, "pull": (), "steps": (), "step_periods": ()},
        )

    def constants(self, shape: Shape) -> dict[str, float]:
        return super().constants(shape) | {"period": round(self.period_hours * HOUR)}

    def start_users(self, users: np.ndarray, keys: np.ndarray) -> None:
        self._start(users, "theta", self.item_bias, keys)

    def start_items(self, items: np.ndarray, keys: np.ndarray) -> None:
        self._start(items, "hidden", 0.0, keys)

    def _start(self, records: np.ndarray, published: str, first: float, keys: np.ndarray) -> None:
        records["trained"][:, 0] = first
        records["trained"][:, 1:] = self.start_scale * normals(keys, self.factors)
        records[published] = records["trained"]
        records["period"] = -(2.0**63)

    @staticmethod
    @kernel
    def score(
        settings: Record, shared: Record, user: Record, items: Any, candidates: Any, event: Event, scores: Any
    ) -> float:
        period = event.time // int(settings.period)
        p = user.trained if period > user.period else user.theta
        for k in range(len(candidates)):
            item = items[candidates[k]]
            if period > item.period:
                total = 0.0
                for i in range(len(p)):
                    total += p[i] * (item.trained[i] + item.moved[i])
                scores[k] = total
            else:
                scores[k] = dot(p, item.hidden)
        return 0.0

    @staticmethod
    @kernel
    def update(settings: Record, shared: Record, user: Record, item: Record, event: Event, reward: float) -> None:
        period = event.time // int(settings.period)
        rate = settings.learning_rate
        p = user.trained
        q = scratch_like(item.trained)
        for i in range(len(q)):
            q[i] = item.trained[i] + item.moved[i]
        _publish(user, period, p, user.theta)
        _publish(item, period, q, item.hidden)

        step_share = rate * (dot(p, p) + settings.penalty)
        item.pull += (1.0 - item.pull) * min(1.0, step_share)
        item.steps += 1.0
        item.step_periods += period
        error = reward - dot(p, q)
        for i in range(len(q)):
            item.moved[i] += rate * (error * p[i] - settings.penalty * q[i])
            if i > 0:
                p[i] += rate * (error * q[i] - settings.penalty * p[i])

    @staticmethod
    @kernel
    def refresh_item(settings: Record, item: Record) -> None:
        if item.steps > 0:
            # A frozen window keeps nothing but the sums, so they must tell when its steps were taken.
            period = item.step_periods // item.steps
            _publish(item, period, item.trained, item.hidden)
            add_scaled(item.trained, item.moved, 1.0 / max(1.0, item.pull))
            for i in range(len(item.moved)):
                item.moved[i] = 0.0
            item.pull = item.steps = item.step_periods = 0.0


@kernel
def _publish(record: Record, period: float, trained: Any, published: Any) -> None:
    if period > record.period:
        record.period = period
        copy(trained, published)
