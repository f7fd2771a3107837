"""The policies in each slice and on each further outcome, and the slices in which the best one loses."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
import pandas as pd

from banditlib.core.columns import PAIR_SUMS
from banditlib.core.profile import OTHER_SLICE, PAGE_TERMS
from banditlib.core.tally import Part
from banditlib.evaluation.comparison import Comparison, PagePairs, Pairs
from banditlib.evaluation.estimates import Z, quietly, within_pages_key
from banditlib.evaluation.totals import Sums, totals
from banditlib.evaluation.users import UserSums, with_users
from banditlib.evaluation.verdict import effective_matches

_PAGE_KEYS = [within_pages_key(*pair) for pair in itertools.product(PAGE_TERMS, repeat=2)]

Slices = Mapping[str, Mapping[str, Comparison]]  # By column and value.

FALSE_ALARMS = 0.025  # The chance of naming any loss where there is none. It is one tail of a 95% interval.
MIN_MATCHES = 30
MIN_EXPECTED_REWARDS = 5  # With fewer on either side, one lucky click would look like a sure lead.


class Breakdown(NamedTuple):
    whole: Comparison
    slices: Slices
    outcomes: Mapping[str, Comparison]


def break_down(
    rows: pd.DataFrame, by_rows: Comparison, max_values: int, position: str | None, by_user: Mapping[Part, np.ndarray]
) -> Breakdown:
    """`rows` have their kept weights. `by_rows` is the whole log's comparison, which takes no notice of pages.

    `by_user` is empty unless users are the unit.
    """

    def users_of(parts: Iterable[Part]) -> UserSums | None:
        return UserSums(np.sum([by_user[part] for part in parts], axis=0), list(by_rows.sums)) if by_user else None

    whole = by_rows
    of_pages = rows[rows["slice_column"].isna() & rows["outcome"].isna()]
    if len(of_pages) and not by_user:
        with_pages = _compare(of_pages, by_rows, None)
        sums = {label: {**with_pages.sums[label], **own} for label, own in by_rows.sums.items()}
        whole = with_pages.with_sums(sums)

    slices = {}
    for column, own in rows.groupby("slice_column", sort=False):
        names = _in_order_of_position(own) if column == position else _commonest(own, max_values)
        groups = own.groupby(own["slice_value"].where(own["slice_value"].isin(names), OTHER_SLICE))
        compared = {
            value: _compare(part, by_rows, users_of(Part(column, one) for one in part["slice_value"].unique()))
            for value, part in groups
        }
        slices[column] = {value: compared[value] for value in [*names, OTHER_SLICE] if value in compared}
    outcomes = {
        name: _compare(own, by_rows, users_of([Part(outcome=name)]), is_outcome=True)
        for name, own in rows.groupby("outcome", sort=False)
    }
    return Breakdown(whole, slices, outcomes)


def _commonest(rows: pd.DataFrame, count: int) -> list[str]:
    events = rows.groupby("slice_value")["events"].sum().drop(OTHER_SLICE, errors="ignore")
    return list(events.sort_values(ascending=False, kind="stable").index[:count])


def _in_order_of_position(rows: pd.DataFrame) -> list[str]:
    return sorted(set(rows["slice_value"]), key=lambda name: int(name.rstrip("+")))


def _compare(rows: pd.DataFrame, whole: Comparison, users: UserSums | None, is_outcome: bool = False) -> Comparison:
    """With too many policies for their pairs to be stored, they are taken to be as correlated as in the whole log."""
    sums = totals(rows)
    ordered = {label: _with_pages(sums[label], rows, label) for label in whole.sums}
    pairs, page_pairs = _pairs(rows["policy"], rows["pairs"])
    return Comparison(
        with_users(ordered, users),
        pairs,
        None if pairs else whole,
        page_pairs,
        minimise=whole.minimise and not is_outcome,
    )


def _with_pages(sums: Sums, rows: pd.DataFrame, label: str) -> Sums:
    if rows["within_pages"].iloc[0] is None:
        return sums
    products = np.sum(rows["within_pages"][rows["policy"] == label].tolist(), axis=0)
    return {**sums, **dict(zip(_PAGE_KEYS, products, strict=True))}


def _pairs(labels: Sequence[str], stored: Sequence[Sequence[Mapping]]) -> tuple[Pairs, PagePairs]:
    pairs: dict[frozenset[str], np.ndarray] = {}
    page_pairs: dict[tuple[str, str], np.ndarray] = {}
    for label, own in zip(labels, stored, strict=True):
        for pair in own:
            other = pair["other"]
            both = frozenset((label, other))
            pairs[both] = pairs.get(both, 0.0) + np.array([pair[name] for name in PAIR_SUMS])
            if pair["within_pages"] is not None:
                page_pairs[label, other] = page_pairs.get((label, other), 0.0) + pair["within_pages"].reshape(2, 2)
                page_pairs[other, label] = page_pairs[label, other].T
    return {both: sums.tolist() for both, sums in pairs.items()}, page_pairs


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


@quietly
def widening_by_users(one: Comparison, other: Comparison) -> float:
    """How much wider the interval of the ratio of two slices' logged means is, with the user as the unit."""
    if one.log.errors is None or other.log.errors is None:
        return 1.0
    by_users = np.square(one.log.errors / one.log.value - other.log.errors / other.log.value).sum()
    logs = (next(iter(part.sums.values())) for part in (one, other))
    by_events = sum(log["logged_reward2"] / log["logged_reward"] ** 2 - 1 / log["events"] for log in logs)
    return float(np.sqrt(np.fmax(by_users / by_events, 1.0)))
