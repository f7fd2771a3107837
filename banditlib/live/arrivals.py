"""Whether the rewards of one micro-batch came in time: for each impression, and in all."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from banditlib.core.markers import DELAY_EDGES
from banditlib.core.tasks import TaskResult
from banditlib.core.times import MICROSECONDS
from banditlib.live.join import ORPHAN, UNPLACED
from banditlib.live.joiner import Joined

_LONGEST_LAG = 600 * MICROSECONDS  # A reward that is read later still is taken to come from a stall.


class Arrivals(NamedTuple):
    """One value for each message of a join. Only impressions have any but 0."""

    rewards: np.ndarray  # How many it is learnt or amended with now.
    late: np.ndarray
    lost: np.ndarray
    delay: np.ndarray  # Of the last of its `rewards`, in seconds. NaN without any.

    @classmethod
    def of(cls, joined: Joined) -> "Arrivals":
        """For a join of two streams."""
        found, times = joined.decided.rewards, joined.entries.time
        assert found is not None
        impression = found.impression.clip(min=0)
        is_late = found.is_fresh & found.amended[impression]
        is_learnt_now = is_late | (found.counts & joined.decided.due[impression])
        delay = np.full(len(times), np.nan)
        seconds = (times - times[impression])[is_learnt_now] / MICROSECONDS
        np.fmax.at(delay, impression[is_learnt_now], seconds.clip(min=0.0))
        counts = [np.bincount(impression[own], minlength=len(times)) for own in (is_learnt_now, is_late, found.is_lost)]
        return cls(counts[0], counts[1], counts[2], delay)


@dataclass(frozen=True)
class RewardTally(TaskResult):
    """What one task of a join adds to the `RewardFlow`."""

    rewards: int
    late: int
    lost: int
    unmatched: int  # New ones without an impression.
    matched: int  # Earlier ones that now have theirs.
    delays: list[int]  # How many are up to each of the DELAY_EDGES.


def tally_rewards(joined: Joined, clock: int, segment: int) -> RewardTally:
    """`clock` is as it was before the micro-batch."""
    entries, decided, found = joined.entries, joined.decided, joined.decided.rewards
    assert found is not None
    is_new = entries.is_reward & (entries.segment == segment)
    is_alone = decided.rejected[ORPHAN] | decided.rejected[UNPLACED] | (decided.keep & ~found.counts)
    unmatched = is_new & is_alone & ~found.withdraws
    impression = found.impression.clip(min=0)

    # The wait must also cover the time by which the stream of rewards is behind that of the impressions.
    awaited = found.is_fresh | found.withdraws
    times = entries.time[awaited]
    delays = np.clip(clock, times, times + _LONGEST_LAG) - entries.time[impression[awaited]]
    return RewardTally(
        rewards=int((is_new & (found.is_fresh | found.is_lost | unmatched)).sum()),
        late=int((found.is_fresh & found.amended[impression]).sum()),
        lost=int(found.is_lost.sum()),
        unmatched=int(unmatched.sum()),
        matched=int((found.is_fresh & ~is_new).sum()),
        delays=np.bincount(np.searchsorted(DELAY_EDGES[:-1], delays), minlength=len(DELAY_EDGES)).tolist(),
    )
