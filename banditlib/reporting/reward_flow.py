"""Findings on a live run's stream of rewards. Each share is of the rewards, since impressions far outnumber them."""

from collections.abc import Iterator

from banditlib.core.markers import RewardFlow
from banditlib.core.times import HOUR, as_time
from banditlib.evaluation import findings
from banditlib.evaluation.findings import Finding

_SOME, _MANY = 0.01, 0.1


def reward_findings(flow: RewardFlow | None) -> Iterator[Finding]:
    if flow is None or not flow.rewards:
        return
    if flow.is_long_stalled:
        yield findings.STALLED_REWARDS.saying(
            f"No reward has come since {as_time(flow.newest):%Y-%m-%d %H:%M} UTC, though at least "
            f"{flow.unanswered_count:,} impressions have. Up to {_hours(flow)} of those wait for their rewards, and "
            "are not in the figures."
        )
    lost_share = (flow.lost + flow.unmatched) / flow.rewards
    if lost_share > _SOME:
        causes = {f"came over {_hours(flow)} after their impression": flow.lost, "have no impression": flow.unmatched}
        named = " and ".join(f"{count:,} {cause}" for cause, count in causes.items() if count)
        kind = findings.MANY_LOST_REWARDS if lost_share > _MANY else findings.LOST_REWARDS
        yield kind.saying(f"{lost_share:.1%} of the {flow.rewards:,} rewards are not in the figures: {named}.")
    if flow.late / flow.rewards > _MANY:
        yield findings.LATE_REWARDS.saying(
            f"{flow.late / flow.rewards:.1%} of the rewards came after their impression was learnt. They all count. "
            "A learning policy is credited with each by what it chose when the reward came."
        )


def _hours(flow: RewardFlow) -> str:
    return f"{flow.attribution / HOUR:.3g} h"
