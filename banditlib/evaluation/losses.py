"""The slices in which the best policy does worse than the log or than another policy."""

from collections.abc import Iterator, Sequence
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from banditlib.evaluation.breakdowns import Slices
from banditlib.evaluation.comparison import Comparison
from banditlib.evaluation.estimates import Z, quietly
from banditlib.evaluation.verdict import effective_matches

FALSE_ALARMS = 0.025  # The chance of naming any loss where there is none. It is one tail of a 95% interval.
MIN_MATCHES = 30
MIN_EXPECTED_REWARDS = 5  # With fewer on either side, one lucky click would look like a sure lead.


class Loss(NamedTuple):
    column: str
    value: str
    policy: str
    other: str | None  # None is the logging policy.
    ctr: float
    other_ctr: float
    low: float  # Of ctr − other_ctr, widened for the number of comparisons.
    high: float


class Losses(NamedTuple):
    found: list[Loss]  # The surest first.
    slices: int  # That were large enough to look at.


class _Gap(NamedTuple):
    column: str
    value: str
    other: str | None
    ctr: float
    other_ctr: float
    error: float


def find_losses(slices: Slices, label: str, rivals: Sequence[str], minimise: bool) -> Losses:
    """Bonferroni's rule divides the chance of a false alarm among all comparisons."""
    gaps = [
        _Gap(column, value, *gap)
        for column, by_value in slices.items()
        for value, comparison in by_value.items()
        for gap in _gaps(comparison, label, rivals)
    ]
    errors_needed = NormalDist().inv_cdf(1 - FALSE_ALARMS / max(len(gaps), 1))
    sign = -1 if minimise else 1
    found = []
    for gap in sorted(gaps, key=lambda gap: sign * (gap.ctr - gap.other_ctr) / gap.error):
        difference, margin = gap.ctr - gap.other_ctr, errors_needed * gap.error
        if sign * difference < -margin:
            interval = difference - margin, difference + margin
            found.append(Loss(gap.column, gap.value, label, gap.other, gap.ctr, gap.other_ctr, *interval))
    return Losses(found, len({(gap.column, gap.value) for gap in gaps}))


def differs_from_log(comparison: Comparison, label: str) -> bool:
    """Whether the 95% interval of the difference leaves out zero. Unlike a ratio's, it exists at any sign."""
    gap = comparison.estimates[label].value - comparison.log.value
    return bool(abs(gap) > Z * _error_of_gap(comparison, label, None))


def _gaps(
    comparison: Comparison, label: str, rivals: Sequence[str]
) -> Iterator[tuple[str | None, float, float, float]]:
    for other in [None, *rivals]:
        error = _error_of_gap(comparison, label, other)
        if error > 0:
            theirs = comparison.log if other is None else comparison.estimates[other]
            yield other, comparison.estimates[label].value, theirs.value, error


@quietly
def _error_of_gap(comparison: Comparison, label: str, other: str | None) -> float:
    """NaN if the slice is too small.

    A policy with few clicks understates its own spread, and one with none shows none. So the error is at least what
    it would be if both sides' rewards were spread as the slice's are.
    """
    sums, own = comparison.sums[label], comparison.estimates[label]
    matches = effective_matches(sums)
    other_matches: float
    overlap: float
    if other is None:
        other_matches = sums["events"]
        overlap = 1 / sums["events"]
        variance = own.variance + comparison.log.variance - 2 * own.with_log
    else:
        other_matches = effective_matches(comparison.sums[other])
        overlap = comparison.overlap(label, other)
        variance = own.variance + comparison.estimates[other].variance - 2 * comparison.covariance(label, other)

    mean, mean_square = sums["logged_reward"] / sums["events"], sums["logged_reward2"] / sums["events"]
    rewarded_share = mean**2 / mean_square if sums["logged_reward"] > 0 else 1.0  # For clicks, it is the CTR.
    fewest = min(matches, other_matches)
    if fewest < MIN_MATCHES or fewest * rewarded_share < MIN_EXPECTED_REWARDS:
        return np.nan
    if_alike = (mean_square - mean**2) * (1 / matches + 1 / other_matches - 2 * overlap)
    least = 1e-12 * mean_square / fewest  # Below this, two policies that always agree differ only by rounding.
    variance = np.fmax(variance, if_alike)
    return float(np.sqrt(variance)) if variance > least else np.nan
