"""Large rewards: the limits `table.reward_min` and `table.reward_max`, and the few that outweigh all others."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from banditlib.core.notices import DOMINANT_SHARE, FEW_REWARDS, Code, Notice
from banditlib.formats.records import LargeReward, RewardSizes
from banditlib.formats.table.settings import TableSettings

_TIMES_THE_OTHERS = 10
_CLICK = 1.0  # What a segment's only reward is compared with.

BEYOND_LIMITS = "the reward is beyond table.reward_min or table.reward_max"


def reward_sizes(rows: pa.Table) -> RewardSizes:
    """Of checked rows."""
    rewards = rows["reward"].to_numpy()
    rewarded = np.flatnonzero(rewards)
    sizes = np.abs(rewards[rewarded])
    chosen = rewarded[np.argsort(-sizes, kind="stable")[:FEW_REWARDS]]
    places = rows.select(["reward", "file", "line"]).take(chosen).to_pylist()
    return RewardSizes(len(rewarded), float(sizes.sum()), [LargeReward(**place) for place in places])


def dominant_rewards(parts: Sequence[RewardSizes]) -> Iterator[Notice]:
    """Up to ten that together are a third of the total, if each is ten times the mean of the other rewards."""
    count = sum(part.rewarded for part in parts)
    total = math.fsum(part.total for part in parts)
    largest = sorted((one for part in parts for one in part.largest), key=lambda one: (-abs(one.reward), one))
    for taken in range(min(FEW_REWARDS, max(count - 1, 1), count), 0, -1):
        held = math.fsum(abs(one.reward) for one in largest[:taken])
        mean_of_others = (total - held) / (count - taken) if count > taken else _CLICK
        stand_out = abs(largest[taken - 1].reward) >= _TIMES_THE_OTHERS * mean_of_others
        if stand_out and held >= DOMINANT_SHARE * total:
            for reward, file, line in largest[:taken]:
                yield Notice.of(Code.DOMINANT_REWARDS, file, 1, reward=reward, line=line)
            return


class Limited(NamedTuple):
    rows: pa.Table
    refused: np.ndarray  # For each of the given rows, whether it is left out.
    notices: list[Notice]


def within_limits(rows: pa.Table, settings: TableSettings) -> Limited:
    nothing = np.zeros(len(rows), bool)
    if settings.reward_min is None and settings.reward_max is None:
        return Limited(rows, nothing, [])
    rewards = rows["reward"].to_numpy()
    beyond = clipped(rewards, settings) != rewards
    if not beyond.any():
        return Limited(rows, nothing, [])
    if settings.beyond_limits == "reject":
        return Limited(rows.filter(~beyond), beyond, [])
    rows = rows.set_column(rows.column_names.index("reward"), "reward", pa.array(clipped(rewards, settings)))
    return Limited(rows, nothing, [Notice(Code.LIMITED_REWARD, "", int(beyond.sum()))])


def clipped(rewards: np.ndarray, settings: TableSettings) -> np.ndarray:
    least = -math.inf if settings.reward_min is None else settings.reward_min
    most = math.inf if settings.reward_max is None else settings.reward_max
    return rewards.clip(least, most)


def beyond_limits(rewards: np.ndarray, settings: TableSettings) -> np.ndarray:
    """Which are to be rejected."""
    return np.asarray((clipped(rewards, settings) != rewards) & (settings.beyond_limits == "reject"))
