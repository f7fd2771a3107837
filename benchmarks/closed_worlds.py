"""Synthetic worlds for a closed loop, in which a policy makes a micro-batch of decisions before it learns from any."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd

START = 1_700_000_000
HOUR = 3_600


class Batch(NamedTuple):
    times: np.ndarray  # Seconds since the start, for each decision.
    users: np.ndarray
    features: pd.DataFrame  # It has no columns in a world without context.
    pool: np.ndarray  # The numbers of the candidates.
    rates: np.ndarray  # The true click rate, by decision and candidate.

    @property
    def candidates(self) -> list[str]:
        return [f"item-{item}" for item in self.pool]


def _batches(per_second: float, hours: float, seconds: int) -> Iterator[np.ndarray]:
    for first in range(0, round(hours * HOUR), seconds):
        yield first + np.arange(round(per_second * seconds)) / per_second


def _impersonal(rng: np.random.Generator, times: np.ndarray, pool: np.ndarray, rates: np.ndarray) -> Batch:
    users = rng.integers(20_000, size=len(times))
    return Batch(times, users, pd.DataFrame(index=users), pool, np.broadcast_to(rates, (len(times), len(pool))))


def fresh(rng: np.random.Generator) -> Iterator[Batch]:
    """15 articles at a time, and a new one each ten minutes."""
    rates = np.minimum(0.04 * np.exp(0.6 * rng.normal(size=27)), 0.3)
    for times in _batches(10, hours=2, seconds=150):
        pool = int(times[0] // 600) + np.arange(15)
        yield _impersonal(rng, times, pool, rates[pool])


def _ageing(rng: np.random.Generator, half_life: float) -> Iterator[Batch]:
    first_rates = 0.05 * np.exp(0.6 * rng.normal(size=80))
    born = (np.arange(80) - 19) * 1_200
    for times in _batches(2.5, hours=20, seconds=600):
        pool = int(times[0] // 1_200) + np.arange(20)
        yield _impersonal(rng, times, pool, first_rates[pool] * 0.5 ** ((times[:, None] - born[pool]) / half_life))


def fading(rng: np.random.Generator) -> Iterator[Batch]:
    """20 at a time, and a new one each 20 minutes. Each one's rate halves every four hours."""
    return _ageing(rng, 4 * HOUR)


def steady(rng: np.random.Generator) -> Iterator[Batch]:
    return _ageing(rng, np.inf)


def sold_out(rng: np.random.Generator) -> Iterator[Batch]:
    """Halfway, the best of five items falls to 0."""
    for times in _batches(10, hours=23, seconds=600):
        best = 0.1 if times[0] < 11.5 * HOUR else 0.0
        yield _impersonal(rng, times, np.arange(5), np.array([best, 0.05, 0.04, 0.03, 0.03]))


def tastes(rng: np.random.Generator) -> Iterator[Batch]:
    """12 offers at a time, and a new one each half hour. Clicks follow the visit's context and hidden tastes."""
    bias, on_context, traits = rng.normal(-2.6, 0.4, 24), rng.normal(0, 0.4, (3, 24)), rng.normal(0, 0.5, (2, 24))
    likings = rng.normal(size=(500, 2))
    for times in _batches(3, hours=6, seconds=300):
        pool = int(times[0] // 1_800) + np.arange(12)
        users = rng.integers(len(likings), size=len(times))
        context = rng.normal(size=(len(times), 3)).round(3)
        logits = bias + context @ on_context + likings[users] @ traits
        features = pd.DataFrame(context, columns=["basket", "recency", "screen"])
        yield Batch(times, users, features, pool, 1 / (1 + np.exp(-logits[:, pool])))


WORLDS: dict[str, Callable[[np.random.Generator], Iterator[Batch]]] = {
    world.__name__: world for world in (fresh, fading, steady, sold_out, tastes)
}
