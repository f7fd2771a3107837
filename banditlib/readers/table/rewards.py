"""Finding the few rewards that outweigh all others, while their lines are still known."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from banditlib.core.notices import DOMINANT_SHARE, FEW_REWARDS, Code, Notice
from banditlib.readers.records import LargeReward, RewardSizes

_TIMES_THE_OTHERS = 10
_CLICK = 1.0  # What a segment's only reward is compared with.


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
