"""How long impressions wait for their rewards. All of it follows from the messages, so a restart changes nothing."""

from collections.abc import Sequence

import numpy as np

from banditlib.core.live_settings import LiveSettings
from banditlib.core.markers import DELAY_EDGES, Horizons, Position, RewardFlow
from banditlib.core.times import HOUR, MICROSECONDS
from banditlib.engines.live import Clock
from banditlib.live.arrivals import RewardTally
from banditlib.live.lanes import Lane, newest_of, tail_of

_FIRST_WAIT = 10 * MICROSECONDS  # Until a reward has come.
_LEAST_WAIT = 2 * MICROSECONDS
_SHARE_AWAITED = 0.95  # Of the rewards,
_MOST_MEDIANS = 5  # unless the slow ones take so many times as long as a usual one.
_REMEMBERED_REWARDS = 1_000
_MISSED_REWARDS = 30  # If so many should have come since the last, their stream has stalled.
_LONGEST_LEAD = 600 * MICROSECONDS  # Of a reward over its impression, by their producers' clocks.


class Waiting:
    def __init__(self, live: LiveSettings) -> None:
        self._has_rewards = live.rewards is not None
        self._given = None if live.wait_seconds is None else round(live.wait_seconds * MICROSECONDS)
        self.attribution = max(round(live.attribution_hours * HOUR), self._given or 0)
        self._lead = min(self.attribution, _LONGEST_LEAD)

    def first_flow(self) -> RewardFlow | None:
        return RewardFlow(attribution=self.attribution) if self._has_rewards else None

    def wait(self, flow: RewardFlow | None) -> int:
        if flow is None:
            return 0
        if self._given is not None:
            return self._given
        if not flow.delays:
            return min(_FIRST_WAIT, self.attribution)
        shares = np.cumsum(flow.delays) / sum(flow.delays)
        median, awaited = DELAY_EDGES[np.searchsorted(shares, [0.5, _SHARE_AWAITED])].tolist()
        return int(min(max(min(awaited, _MOST_MEDIANS * median), _LEAST_WAIT), self.attribution))

    def clock(self, before: Position, after: int, wait: int) -> Clock:
        closed = after - self.attribution
        orphaned = closed - self._lead
        # A reward is judged as it is orphaned, and its impression must still be known then.
        horizons = Horizons(after - wait, closed, orphaned, forgotten=orphaned - self.attribution)
        now = horizons.at_least(before.horizons)
        return Clock(before.clock, after, before.horizons, now, self.attribution, self._lead)

    def after_reading(self, flow: RewardFlow, lanes: Sequence[Lane]) -> RewardFlow:
        newest = newest_of(lanes, is_reward=True, earlier=flow.newest)
        impressions = flow.impressions + sum(lane.accepted for lane in lanes if not lane.is_reward)
        rewards = flow.rewards + sum(lane.accepted for lane in lanes if lane.is_reward)
        steps = [*flow.unanswered, *(step for lane in lanes for step in lane.tail)]
        times, counts = np.array([step for step in steps if step[0] > newest], np.int64).reshape(-1, 2).T
        missed = counts.sum() * min(rewards / max(impressions - counts.sum(), 1), 1.0)
        stall = int(times.max()) - newest if min(missed, rewards) >= _MISSED_REWARDS else 0
        news = {"impressions": impressions, "newest": newest, "unanswered": tail_of(times, counts), "stall": stall}
        return flow.model_copy(update=news | {"attribution": self.attribution})

    def clock_limit(self, flow: RewardFlow, newest_impression: int) -> int:
        """A stall holds the clock, or its impressions would be learnt as misses. It does so for one attribution."""
        return max(flow.newest, newest_impression - self.attribution) if flow.stall else newest_impression


def with_tallies(flow: RewardFlow, tallies: Sequence[RewardTally]) -> RewardFlow:
    """Those of one micro-batch."""
    delays = np.sum([tally.delays for tally in tallies], axis=0, dtype=float)
    delays[: len(flow.delays)] += np.array(flow.delays) * np.exp(-delays.sum() / _REMEMBERED_REWARDS)
    counts = {
        "rewards": flow.rewards + sum(tally.rewards for tally in tallies),
        "late": flow.late + sum(tally.late for tally in tallies),
        "lost": flow.lost + sum(tally.lost for tally in tallies),
        "unmatched": max(flow.unmatched + flow.just_unmatched - sum(tally.matched for tally in tallies), 0),
        "just_unmatched": sum(tally.unmatched for tally in tallies),
    }
    return flow.model_copy(update=counts | {"delays": tuple(np.trim_zeros(delays.round(2), "b").tolist())})
