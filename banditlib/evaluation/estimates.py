"""Estimates of a policy's mean reward, and their 95% intervals by the delta method.

Each estimate is V = Σy/Σg over events, so its error is about Σe with e = (y − Vg)/Σg, and the covariance of two
estimates on one log is Σe₁e₂. docs/reference/estimates.md lists y and g. Where users recur, e is that of a whole
group of users. Otherwise in a carousel it is that of a page.
"""

from collections.abc import Callable
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
import pandas as pd

from banditlib.evaluation.totals import BY_USER, MOMENTS, Sums, events_through, rewards_are_clicks, totals
from banditlib.evaluation.users import Timeline, errors_of, with_users

Z = NormalDist().inv_cdf(0.975)
_ROUNDING = 1e-12

quietly = np.errstate(all="ignore")


class Estimate(NamedTuple):
    value: np.float64
    variance: np.float64  # NaN where the events show no spread, as when none was clicked.
    with_log: np.float64  # The covariance with the log's own mean reward.
    errors: np.ndarray | None = None  # By group of users, if those are the unit.


def within_pages_key(one: str, other: str) -> str:
    return f"{one}*{other}"


def _within_pages(sums: Sums, one: str, other: str) -> float:
    """Σaᵢbⱼ over the pairs of different rows of one page, where the two are named by their sums. 0 without pages."""
    return sums.get(within_pages_key(one, other), 0.0)


@quietly
def _estimate(
    sums: Sums, y: str, g: str, *, yy: np.float64, yg: np.float64, gg: np.float64, yr: np.float64, gr: np.float64
) -> Estimate:
    """`y` and `g` name sums. Each other argument is the sum over events of the product that it spells."""
    value = sums[y] / sums[g]
    log_value = sums["logged_reward"] / sums["events"]

    def paged(term: str) -> np.float64:
        """The errors of one page are added before they are squared, which brings in these products."""
        return _within_pages(sums, y, term) - value * _within_pages(sums, g, term)

    spread = yy - 2 * value * yg + value**2 * gg + (paged(y) - value * paged(g))
    variance = spread / sums[g] ** 2 if spread > _ROUNDING * yy else np.float64("nan")
    with_log = yr - value * gr + (paged("logged_reward") - log_value * paged("events"))
    return Estimate(value, variance, with_log / (sums[g] * sums["events"]))


@quietly
def _by_user(sums: Sums, y: str, g: str) -> Estimate:
    value, errors = sums[y] / sums[g], errors_of(sums[BY_USER], y, g)
    variance = errors @ errors
    has_spread = (_ROUNDING * value) ** 2 < variance < np.inf
    with_log = errors @ errors_of(sums[BY_USER], "logged_reward", "events")
    return Estimate(value, variance if has_spread else np.float64("nan"), with_log, errors)


def _self_normalised(sums: Sums, weight: str) -> Estimate:
    """y = wr and g = w."""
    if BY_USER in sums:
        return _by_user(sums, f"{weight}_reward", weight)
    _, wr, wrr, ww, wwr, wwrr = (sums[weight + moment] for moment in MOMENTS)
    return _estimate(sums, f"{weight}_reward", weight, yy=wwrr, yg=wwr, gg=ww, yr=wrr, gr=wr)


def _mean(sums: Sums, y: str, yy: str, yr: str) -> Estimate:
    """g = 1."""
    if BY_USER in sums:
        return _by_user(sums, y, "events")
    return _estimate(
        sums, y, "events", yy=sums[yy], yg=sums[y], gg=sums["events"], yr=sums[yr], gr=sums["logged_reward"]
    )


def logged(sums: Sums) -> Estimate:
    return _mean(sums, "logged_reward", "logged_reward2", "logged_reward2")


def replay(sums: Sums) -> Estimate:
    return _self_normalised(sums, "match_weight")


ESTIMATORS: dict[str, Callable[[Sums], Estimate]] = {
    "replay": replay,
    "ips": lambda sums: _mean(sums, "weight_reward", "weight2_reward2", "weight_reward2"),
    "snips": lambda sums: _self_normalised(sums, "weight"),
    "dr": lambda sums: _mean(sums, "robust", "robust2", "robust_reward"),
    "rejection": lambda sums: _self_normalised(sums, "kept_weight"),
}

_WEIGHTS = {"replay": "match_weight", "ips": "weight", "snips": "weight", "dr": "weight", "rejection": "kept_weight"}


@quietly
def _unseen_variance(sums: Sums, estimator: str) -> np.float64:
    """What a small slice's rewards may hide: if its few heavily weighted events earned nothing, they show no spread.

    It is what Σw²r² falls short of rewards that ignore the weights, up to half a reward at the largest weight.
    """
    weight, weighted_reward, weighted_square, ww, _, wwrr = (sums[_WEIGHTS[estimator] + moment] for moment in MOMENTS)
    shortfall = ww * weighted_square / weight - wwrr
    usual_reward = weighted_square / weighted_reward  # For clicks it is 1.
    allowance = np.clip(shortfall, 0.0, (sums["max_weight"] * usual_reward) ** 2 / 2)
    return allowance / (sums["events"] if estimator in ("ips", "dr") else weight) ** 2


@quietly
def ratio_covariance(one: Estimate, other: Estimate, between: np.float64, log: Estimate) -> np.float64:
    """Of the logarithms of two CTR ratios, given the covariance `between` the two estimates."""
    with_log = one.with_log / one.value + other.with_log / other.value
    return between / (one.value * other.value) - with_log / log.value + log.variance / log.value**2


@quietly
def ratio(estimate: Estimate, log: Estimate) -> np.float64:
    """Over a mean reward that is not positive, a higher ratio would not be a better one."""
    return estimate.value / log.value if log.value > 0 else np.float64("nan")


@quietly
def scaled_interval(value: np.float64, margin: np.float64) -> tuple[float, float]:
    """For a positive quantity whose logarithm is known to within `margin`."""
    return (value * np.exp(-margin), value * np.exp(margin)) if value > 0 else (np.nan, np.nan)


@quietly
def describe(sums: Sums, estimator: str = "replay", is_slice: bool = False) -> dict[str, float]:
    """An estimate and its ratio to the log's mean reward, each with its interval."""
    estimate = ESTIMATORS[estimator](sums)
    if is_slice:
        estimate = estimate._replace(variance=estimate.variance + np.nan_to_num(_unseen_variance(sums, estimator)))
    log = logged(sums)
    value = estimate.value
    margin = Z * np.sqrt(estimate.variance)
    ctr_low, ctr_high = value - margin, value + margin
    if estimator == "dr" and (rewards_are_clicks(sums) or not sums.get("negative_rewards", 1)):
        ctr_low = np.maximum(ctr_low, 0.0)  # Its corrections can overshoot.
        if value <= 0:
            estimate, value, ctr_high = estimate._replace(value=np.float64(0)), np.float64(0), margin
    if rewards_are_clicks(sums) and value > 0:
        ceiling = max(value, 1.0)  # A rate cannot pass 1, although a weighted estimate of it can.
        ctr_low, ctr_high = np.minimum(scaled_interval(value, margin / value), ceiling)
    ratio_variance = np.maximum(ratio_covariance(estimate, estimate, estimate.variance, log), 0.0)
    ctr_ratio = ratio(estimate, log)
    low, high = scaled_interval(ctr_ratio, Z * np.sqrt(ratio_variance))
    return {"ctr": value, "ctr_ratio": ctr_ratio, "low": low, "high": high, "ctr_low": ctr_low, "ctr_high": ctr_high}


@quietly
def weights(sums: Sums) -> dict[str, float]:
    """Of w = π/ρ over all events. The mean is 1 in expectation if the propensities are right."""
    events = sums["events"]
    mean = sums["weight"] / events
    paged = _within_pages(sums, "weight", "weight") - 2 * mean * _within_pages(sums, "weight", "events")
    paged += mean**2 * _within_pages(sums, "events", "events")
    variance = np.maximum((sums["weight2"] + paged) / events - mean**2, 0.0)
    error = (
        np.linalg.norm(errors_of(sums[BY_USER], "weight", "events")) if BY_USER in sums else np.sqrt(variance / events)
    )
    return {
        "mean": mean,
        "mean_error": error,
        "max": sums["max_weight"],
        "effective_sample_size": sums["weight"] ** 2 / sums["weight2"] if sums["weight2"] else 0.0,
    }


def cut_points(metrics: pd.DataFrame, timeline: Timeline | None) -> pd.Series:
    """For each row, the number of events up to the first place after it at which the log can be cut."""
    through = events_through(metrics)
    if timeline is None:
        return through
    return pd.Series(timeline.ends[np.searchsorted(timeline.ends[:-1], through)], through.index)


def curves(metrics: pd.DataFrame, points: int, cumulative: bool, timeline: Timeline | None = None) -> pd.DataFrame:
    """For each policy and up to `points` stretches of whole periods, the replay estimate with its interval."""
    through = cut_points(metrics, timeline)
    stretch = np.ceil(through * points / through.max())
    rows = []
    running: dict[str, Sums] = {}
    start = 0
    for _, part in metrics.groupby(stretch):
        place = {"events": through[part.index].max(), "time": part["time"].max()}
        for label, sums in totals(part).items():
            before = running.get(label, {}) if cumulative else {}
            running[label] = {name: value + before.get(name, 0.0) for name, value in sums.items()}
        for label, sums in with_users(running, timeline and timeline.between(start, place["events"])).items():
            rows.append({"policy": label} | place | describe(sums))
        start = 0 if cumulative else place["events"]
    return pd.DataFrame(rows)
