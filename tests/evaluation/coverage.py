"""Synthetic logs whose truth is known, and how often each estimator's interval covers it."""

from collections.abc import Iterator
from typing import Any, ClassVar

import numpy as np
import pandas as pd
import pyarrow as pa

from banditlib.compiled.jit import Record, kernel
from banditlib.config import load_config
from banditlib.core.events import Events, Items
from banditlib.evaluation.comparison import Comparison, Pairs
from banditlib.evaluation.estimates import ESTIMATORS, describe
from banditlib.evaluation.totals import totals, with_kept_weights
from banditlib.learning.local import Choices, LocalRun
from banditlib.policies.base import Event, Policy

KINDS = ("uniform", "skewed", "mixed pools")
EVENTS = 30_000
_USERS, _ITEMS, _FEATURES, _SITUATIONS = 8, 60, 6, 200
_EPSILON, _SEEDS = 0.2, [0, 1, 2]


class FirstFeature(Policy):
    """A fixed policy: the candidate with the highest first feature, or with probability ε any."""

    name: ClassVar[str] = "first-feature"

    epsilon: float = _EPSILON

    @staticmethod
    @kernel
    def score(
        settings: Record, shared: Record, user: Record, items: Any, candidates: Any, event: Event, scores: Any
    ) -> float:
        for k in range(len(candidates)):
            scores[k] = items[candidates[k]].features[0]
        return settings.epsilon


FIXED = {"fixed": {"type": f"{__name__}:FirstFeature"}, "random": {}}


class World:
    """Events are independent draws from a few (user, pool) situations, so that every true value is a finite sum."""

    def __init__(self, kind: str) -> None:
        self.number = KINDS.index(kind)
        rng = np.random.default_rng(self.number)
        features = rng.normal(0, 0.4, (_ITEMS, _FEATURES))
        tastes = rng.normal(0, 0.4, (_USERS, _FEATURES)) + np.eye(_FEATURES)[0]
        self.items = Items(_ids(_ITEMS), features)
        self.users = rng.integers(_USERS, size=_SITUATIONS)
        sizes = rng.choice([2, 5, 20, 50], _SITUATIONS) if kind == "mixed pools" else np.full(_SITUATIONS, 10)
        self.pools = [rng.permutation(_ITEMS)[:size] for size in sizes]
        self.offsets = np.concatenate([[0], sizes.cumsum()])
        # Small pools are clicked more, which misleads any estimate that over-counts them.
        self.chances = [
            1 / (1 + np.exp(1.2 + 0.4 * np.log(len(pool)) - features[pool] @ tastes[user]))
            for user, pool in zip(self.users, self.pools, strict=True)
        ]
        # The skewed logger favours what the fixed policy avoids.
        liking = [np.exp(-3.0 * (kind == "skewed") * features[pool, 0]) for pool in self.pools]
        self.propensities = [0.85 * like / like.sum() + 0.15 / len(like) for like in liking]

        favourites = [chance[features[pool, 0].argmax()] for chance, pool in zip(self.chances, self.pools, strict=True)]
        self.random_ctr = np.mean([chance.mean() for chance in self.chances])
        self.fixed_ctr = (1 - _EPSILON) * np.mean(favourites) + _EPSILON * self.random_ctr
        self.logged_ctr = np.mean(list(map(np.dot, self.chances, self.propensities)))

    def log(self, seed: int, count: int) -> Events:
        rng = np.random.default_rng([self.number, seed, count])
        chance, propensity = np.concatenate(self.chances), np.concatenate(self.propensities)
        entry = rng.choice(len(chance), count, p=propensity / _SITUATIONS)
        situation = np.searchsorted(self.offsets, entry, side="right") - 1
        return Events(
            position=np.arange(count),
            time=np.arange(count),
            user=self.users[situation].astype(np.int32),
            pool=situation.astype(np.int32),
            shown=(entry - self.offsets[situation]).astype(np.int32),
            reward=(rng.random(count) < chance[entry]).astype(float),
            propensity=propensity[entry],
            context=np.ones((count, _FEATURES), np.float32),
            user_ids=_ids(_USERS),
            item_ids=self.items.ids,
            pool_offsets=self.offsets,
            pool_items=np.concatenate(self.pools).astype(np.int32),
        )

    def true_ctr(self, events: Events, choice: np.ndarray) -> float:
        return float(np.concatenate(self.chances)[self.offsets[events.pool] + choice].mean())


def sums_of(run: LocalRun, events: Events) -> tuple[pd.DataFrame, Pairs]:
    """What `report` would read from the tables of a run of one segment."""
    metrics = with_kept_weights(run.metrics.to_pandas(), np.array([events.propensity.min()]))
    places = zip(*np.tril_indices(len(run.labels), -1), strict=True)
    return metrics, {frozenset((run.labels[one], run.labels[other])): run.pairs[one, other] for one, other in places}


def evaluate(world: World, events: Events, policies: dict[str, Any], seed: int) -> tuple[Comparison, Choices]:
    config = load_config({"policies": policies, "seed": seed, "doubly_robust": True, "window": 5_000})
    run = LocalRun(config, world.items, score_all=True)
    choices = run.feed(events)
    metrics, pairs = sums_of(run, events)
    return Comparison(totals(metrics), pairs), choices


def fixed_policy(kind: str, logs: int, events: int = EVENTS) -> pd.DataFrame:
    world, rows = World(kind), []
    for seed in range(logs):
        comparison, _ = evaluate(world, world.log(seed, events), FIXED, seed)
        rows += _judge(comparison, "fixed", world.fixed_ctr, world.logged_ctr)
        found, truth = comparison.difference("fixed", "random"), world.fixed_ctr - world.random_ctr
        covered = found["low"] <= truth <= found["high"]
        rows.append({"estimator": "difference", "error": found["ctr_difference"] / truth - 1, "ctr": covered})
    return _summarise(rows)


def learning_policy(kind: str, logs: int, events: int = EVENTS) -> pd.DataFrame:
    """hLinUCB against two truths: the true CTR of its choices in that run, and the mean of that over all runs."""
    world, runs = World(kind), []
    for seed in range(logs):
        log = world.log(seed, events)
        seeds = [len(_SEEDS) * seed + offset for offset in _SEEDS]
        learner = {"alpha_user": 0.2, "lambda_user": 0.2, "lambda_item": 0.2, "start": "normal", "seed": seeds}
        comparison, choices = evaluate(world, log, {"hlinucb": learner}, seed)
        runs.append((comparison, {label: world.true_ctr(log, choice) for label, choice in choices.choice.items()}))
    expected = np.mean([list(truths.values()) for _, truths in runs])
    rows = []
    for comparison, truths in runs:
        label, truth = next(iter(truths.items()))
        own, overall = (_judge(comparison, label, value, world.logged_ctr) for value in (truth, expected))
        rows += [row | {"mean of runs": other["ratio"]} for row, other in zip(own, overall, strict=True)]
        found = comparison.over_seeds(list(truths))
        covered = found["low"] <= expected / world.logged_ctr <= found["high"]
        rows.append({"estimator": "3 seeds", "error": found["ctr"] / expected - 1, "mean of runs": covered})
    return _summarise(rows)


def _judge(comparison: Comparison, label: str, truth: float, logged_ctr: float) -> Iterator[dict[str, Any]]:
    for name in ESTIMATORS:
        found = describe(comparison.sums[label], name)
        yield {
            "estimator": name,
            "error": found["ctr"] / truth - 1,
            "ctr": found["ctr_low"] <= truth <= found["ctr_high"],
            "ratio": found["low"] <= truth / logged_ctr <= found["high"],
        }


def _summarise(rows: list[dict[str, Any]]) -> pd.DataFrame:
    """In percent: the bias with its standard error, the spread of one estimate, and how often each interval covers."""
    groups = pd.DataFrame(rows).set_index("estimator").astype(float).groupby("estimator", sort=False)
    errors = groups["error"].agg(bias="mean", bias_error="sem", spread="std")
    return 100 * errors.join(groups.mean().drop(columns="error"))


def _ids(count: int) -> pa.Array:
    return pa.array([str(number) for number in range(count)])
