"""The paper's simulation (section 4.1): linear rewards, with some of each item's features hidden."""

from typing import Any, Literal, Self

import numpy as np
from pydantic import Field, NonNegativeFloat, model_validator

from banditlib.config import Config
from banditlib.core.events import Events, Items
from banditlib.learning.local import LocalRun
from banditlib.research.dataset import (
    Dataset,
    PolicyResult,
    TrialResult,
    chosen_payoffs,
    numbered_ids,
    running_total,
    simulated_events,
)


class Simulation(Dataset):
    events: int = Field(50_000, ge=1, le=5_000_000)
    users: int = Field(100, ge=1, le=1_000_000)
    items: int = Field(1_000, ge=2, le=1_000_000)
    pool_size: int = Field(10, ge=1, le=1_000)
    observed: int = Field(20, ge=1, le=200)
    hidden: int = Field(5, ge=0, le=200)
    hide: Literal["random", "top", "bottom"] = "random"  # Which principal components, by variance.
    noise: NonNegativeFloat = 0.1

    @model_validator(mode="after")
    def _enough_items(self) -> Self:
        if self.items < max(self.pool_size, self.observed + self.hidden):
            raise ValueError("items must be at least pool_size, and at least observed + hidden")
        return self

    def build(self, seed: int) -> tuple[Items, Events]:
        """The largest item vector and every user vector have norm 1; the paper names no scale."""
        rng = np.random.default_rng(seed)
        size = self.observed + self.hidden
        drawn = rng.normal(size=(self.items, size)) * np.sqrt(rng.random(size))
        directions, lengths, axes = np.linalg.svd(drawn - drawn.mean(axis=0), full_matrices=False)
        # LAPACK may return a component with either sign.
        largest_entries = axes[np.arange(size), np.abs(axes).argmax(axis=1)]
        vectors = directions * lengths * np.sign(largest_entries)
        vectors /= np.linalg.norm(vectors, axis=1).max()
        theta = rng.random((self.users, size))
        theta /= np.linalg.norm(theta, axis=1, keepdims=True)
        hidden_first = {"random": rng.permutation(size), "top": np.arange(size), "bottom": np.arange(size)[::-1]}
        observed_columns = np.sort(hidden_first[self.hide][self.hidden :])
        features = np.ascontiguousarray(vectors[:, observed_columns])

        users = rng.integers(self.users, size=self.events)
        pools = self._draw_pools(rng)
        payoffs = np.column_stack([np.einsum("ef,ef->e", theta[users], vectors[column]) for column in pools.T])
        noise = rng.normal(0, self.noise, self.events)
        events = simulated_events(users, pools, payoffs, noise)
        return Items(numbered_ids(self.items), features), events

    def _draw_pools(self, rng: np.random.Generator) -> np.ndarray:
        """Floyd's sampling without replacement, for all events at once."""
        pools = np.empty((self.events, self.pool_size), np.int32)
        for place, last in enumerate(range(self.items - self.pool_size, self.items)):
            drawn = rng.integers(last + 1, size=self.events)
            repeated = (pools[:, :place] == drawn[:, None]).any(axis=1)
            pools[:, place] = np.where(repeated, last, drawn)
        return pools

    def measure(self, loaded: Any, config: Config) -> TrialResult:
        items, events = self.build(config.seed[0])
        assert events.payoffs is not None
        best = events.payoffs.reshape(self.events, -1).max(axis=1)
        policies = {}
        choices = LocalRun(config, items).feed(events).choice
        for label, choice in choices.items():
            regret = best - chosen_payoffs(events, choice)
            counts, totals = running_total(regret)
            values = {"regret": totals[-1], "last_tenth_regret": regret[len(regret) * 9 // 10 :].sum()}
            policies[label] = PolicyResult(values, counts, totals)
        return TrialResult(self.events, "synthetic: the paper's simulation", policies)
