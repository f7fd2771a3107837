"""The sums that every estimate and interval is computed from. `core.columns` describes each."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from banditlib.compiled.jit import Record, kernel, routine
from banditlib.learning.records import as_matrix

TRAFFIC = ("learning", "deployment")
COUNTS = ("events", "matched", "kept")

# With w a weight and r the reward: Σw, Σwr, Σwr², Σw², Σw²r, Σw²r².
_MOMENTS = ("", "_reward", "_reward2", "2", "2_reward", "2_reward2")
_MAXIMA = ("last_time", "max_weight")
_FIELDS = (
    *_MAXIMA,
    *("events", "logged_reward", "logged_reward2", "matched", "clicks", "regret"),
    *(f"match_weight{moment}" for moment in _MOMENTS),
    *(f"weight{moment}" for moment in _MOMENTS),
    *("kept", "kept_reward", "kept_reward2", "robust", "robust2", "robust_reward", "event_weight"),
)
SUMS = np.dtype([(name, np.float64) for name in _FIELDS], align=True)


def empty_sums(policies: int, periods: int) -> np.ndarray:
    sums = np.zeros((policies, periods, len(TRAFFIC)), SUMS)
    sums["last_time"] = -np.inf
    return sums


def add_shards(shards: Sequence[np.ndarray]) -> np.ndarray:
    """Combine the shards' sums in the order given, which fixes the rounding."""
    total = shards[0].copy()
    values = as_matrix(total.reshape(-1))
    maxima = len(_MAXIMA)
    for shard in shards[1:]:
        more = as_matrix(shard.reshape(-1))
        values[:, :maxima] = np.maximum(values[:, :maxima], more[:, :maxima])
        values[:, maxima:] += more[:, maxima:]
    return total


def add_difference(total: np.ndarray, earlier: np.ndarray, later: np.ndarray) -> None:
    for name in _FIELDS:
        if name in _MAXIMA:
            total[name] = np.maximum(total[name], later[name])
        else:
            total[name] += later[name] - earlier[name]


@kernel
def add_to_events(sums: Record, weight: float, reward: float) -> None:
    """For a row that stands for `weight` events."""
    sums.events += 1.0
    sums.event_weight += weight
    sums.logged_reward += weight * reward
    sums.logged_reward2 += weight * reward * reward


@kernel
def add_event(sums: Record, user: Record, time: int, weight: float, reward: float) -> None:
    sums.last_time = max(sums.last_time, float(time))
    add_to_events(sums, weight, reward)
    user.events += 1.0
    user.logged_reward += reward


@kernel
def add_match(sums: Record, user: Record, weight: float, reward: float) -> None:
    add_to_matches(sums, weight, reward)
    user.matched += 1.0
    user.clicks += reward
    user.match_weight += weight
    user.match_weight_reward += weight * reward


@kernel
def add_to_matches(sums: Record, weight: float, reward: float) -> None:
    sums.matched += 1.0
    sums.clicks += reward
    sums.match_weight += weight
    sums.match_weight_reward += weight * reward
    sums.match_weight_reward2 += weight * reward * reward
    sums.match_weight2 += weight * weight
    sums.match_weight2_reward += weight * weight * reward
    sums.match_weight2_reward2 += (weight * reward) ** 2


@kernel
def add_importance(sums: Record, weight: float, reward: float) -> None:
    sums.max_weight = max(sums.max_weight, weight)
    sums.weight += weight
    sums.weight_reward += weight * reward
    sums.weight_reward2 += weight * reward * reward
    sums.weight2 += weight * weight
    sums.weight2_reward += weight * weight * reward
    sums.weight2_reward2 += (weight * reward) ** 2


@kernel
def add_kept(sums: Record, reward: float) -> None:
    sums.kept += 1.0
    sums.kept_reward += reward
    sums.kept_reward2 += reward * reward


@kernel
def add_robust(sums: Record, value: float, reward: float) -> None:
    sums.robust += value
    sums.robust2 += value * value
    sums.robust_reward += value * reward


@routine
def add_pairs(pairs: Any, weights: Any, rewards: Any) -> None:
    """Add Σw₁w₂, Σw₁w₂r and Σw₁w₂r² to `pairs[p₁, p₂]` for p₂ < p₁: what an interval on a difference needs."""
    matching = np.empty(len(weights), np.int64)
    for event in range(len(rewards)):
        count = 0
        for policy in range(len(weights)):
            matching[count] = policy
            count += weights[policy, event] != 0.0
        for later in range(1, count):
            for earlier in range(later):
                one, other = matching[later], matching[earlier]
                product = weights[one, event] * weights[other, event]
                pairs[one, other, 0] += product
                pairs[one, other, 1] += product * rewards[event]
                pairs[one, other, 2] += product * rewards[event] ** 2
