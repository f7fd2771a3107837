"""The statistics of an A/B test. They hold however often one looks, and take the user as the unit."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

ERROR_RATE = 0.05  # For all arms of a test together, over all looks.
SPLIT_ERROR_RATE = 0.001
# The intervals rest on a central limit theorem. So both arms need this many users, and reason to expect this many
# whose rewards differ from the usual.
LEAST_USERS, LEAST_UNUSUAL_USERS = 30, 10
_TIGHTEST_AT = 10_000  # Decisions. A hundred times more or fewer cost about a fifth or a half in width.
_SPLIT_PRIOR_USERS = (10, 1_000)  # The weak prior finds a gross fault early, and the strong one a slight fault at all.


class ArmUsers(NamedTuple):
    """One arm, with an entry for each user."""

    decisions: np.ndarray
    rewards: np.ndarray

    @property
    def mean(self) -> float:
        """The reward for each decision."""
        return float(self.rewards.sum() / self.decisions.sum())

    @property
    def spread(self) -> float:
        """The mean square of what a user earned beyond the mean of the others, as in a jackknife.

        Against a mean that includes it, a bot with most of the decisions would look like the usual user.
        """
        share_of_others = 1 - self.decisions / self.decisions.sum()
        return float(np.square((self.rewards - self.mean * self.decisions) / share_of_others).mean())

    @property
    def unusual_share(self) -> float:
        """Of users whose own mean is not the median user's. For rare clicks, those who clicked."""
        own_means = self.rewards / self.decisions
        middle = (len(own_means) - 1) // 2
        return float((own_means != np.partition(own_means, middle)[middle]).mean())

    def joined(self, other: Self) -> Self:
        return type(self)(*map(np.append, self, other))


class Interval(NamedTuple):
    low: float
    high: float


class Lift(NamedTuple):
    difference: Interval  # Of the mean rewards.
    relative: Interval | None  # None unless the control's mean is clearly above 0.


def lift(arm: ArmUsers, control: ArmUsers, comparisons: int = 1) -> Lift | None:
    """None while it is too early to say anything."""
    fewest = min(len(arm.rewards), len(control.rewards))
    both = arm.joined(control)
    if fewest < LEAST_USERS or fewest * both.unusual_share < LEAST_UNUSUAL_USERS:
        return None
    errors = standard_errors(both.decisions.sum(), ERROR_RATE / comparisons)
    arm_doubt, control_doubt = (errors**2 * _variance_of_mean(own, both) for own in (arm, control))
    difference, margin = arm.mean - control.mean, math.sqrt(arm_doubt + control_doubt)
    relative = _relative_interval(arm.mean, arm_doubt, control.mean, control_doubt)
    if relative and both.rewards.min() >= 0:  # An arm cannot then lose more than all that the control earns.
        relative = relative._replace(low=max(relative.low, -1.0))
    return Lift(Interval(difference - margin, difference + margin), relative)


def standard_errors(decisions: float, error_rate: float) -> float:
    """How many make the margin: Theorem 2.2 of Waudby-Smith et al., arXiv 2103.06476, with time in decisions.

    Users come back, so their number may stand still while evidence grows. Evidence never grows faster than decisions.
    """
    surprise = -2 * math.log(error_rate)
    scaled = decisions * (surprise + math.log(surprise + 1)) / _TIGHTEST_AT  # tρ², with the ρ of their Appendix B.2.
    return math.sqrt(2 * (scaled + 1) / scaled * math.log(math.sqrt(scaled + 1) / error_rate))


def split_p_value(users: Sequence[int], shares: Sequence[float]) -> float:
    """That the users were split by these shares: 1 over a Dirichlet mixture's Bayes factor, which is a martingale."""
    log_factors = [_log_bayes_factor(users, shares, prior_users) for prior_users in _SPLIT_PRIOR_USERS]
    log_mean = float(np.logaddexp.reduce(log_factors)) - math.log(len(log_factors))
    return math.exp(-max(log_mean, 0.0))


def _log_bayes_factor(users: Sequence[int], shares: Sequence[float], prior_users: int) -> float:
    log_factor = math.lgamma(prior_users) - math.lgamma(prior_users + sum(users))
    for count, share in zip(users, shares, strict=True):
        prior = prior_users * share
        log_factor += math.lgamma(prior + count) - math.lgamma(prior) - count * math.log(share)
    return log_factor


def _variance_of_mean(own: ArmUsers, both: ArmUsers) -> float:
    """An arm that was unlucky so far has little spread of its own, so it gets at least what equal arms would have."""
    return max(_variance_among(own, len(own.rewards)), _variance_among(both, len(own.rewards)))


def _variance_among(users: ArmUsers, count: int) -> float:
    """Of the mean reward of `count` such users."""
    return users.spread / count / float(users.decisions.mean()) ** 2


def _relative_interval(arm: float, arm_doubt: float, control: float, control_doubt: float) -> Interval | None:
    """Fieller's: each r with (arm − r·control)² ≤ arm_doubt + r²·control_doubt. It agrees with the difference's."""
    curvature = control**2 - control_doubt
    if control <= 0 or curvature <= 0:
        return None
    half_width = math.sqrt(arm**2 * control_doubt + arm_doubt * curvature)
    return Interval((arm * control - half_width) / curvature - 1, (arm * control + half_width) / curvature - 1)
