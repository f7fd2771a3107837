"""Estimates and intervals worked out slowly from a log's rows, with each group of users or each page as a unit."""

import functools

import numpy as np
import pandas as pd
import pyarrow as pa
from scipy import stats

import banditlib
from banditlib.compiled.draws import mix, text_keys

Z = 1.959963984540054


def report_of(log, out=None, engine="embedded", **config):
    return banditlib.report(banditlib.replay(log, out, config=config, engine=engine))


def finding(report, code):
    """The message of the one finding with this code, or None."""
    (message,) = [one["message"] for one in report["findings"] if one["code"] == code] or [None]
    return message


def weights_of(log):
    """Of the shop's fixed policies."""
    chosen = (log["new_item"] == log["item_id"]) / log["propensity"]
    return {"by-choice": chosen, "by-scores": chosen, "by-probability": log["new_chance"] / log["propensity"]}


@functools.cache
def group_of(user_id):
    with np.errstate(over="ignore"):
        return mix(text_keys(pa.array([user_id]))[0], 0) % 256


def errors(log, y, g):
    """The estimate Σy/Σg, and what each unit adds to its error."""
    value = y.sum() / g.sum()
    if "user_id" not in log:
        return value, ((y - value * g) / g.sum()).groupby(log["timestamp"]).sum()
    groups = log["user_id"].map(group_of)
    without_each = (y.sum() - y.groupby(groups).sum()) / (g.sum() - g.groupby(groups).sum())
    freedom = len(log) ** 2 / (groups.value_counts() ** 2).sum() - 1
    return value, (value - without_each) * stats.t.ppf(0.975, freedom) / Z


def unseen_variance(weight, rewards, g):
    """What a slice's interval allows for."""
    shortfall = (weight**2).sum() * np.average(rewards**2, weights=weight) - ((weight * rewards) ** 2).sum()
    usual_reward = np.average(rewards, weights=weight * rewards)
    return min(max(shortfall, 0), (weight.max() * usual_reward) ** 2 / 2) / g.sum() ** 2


def figures(log, weight, estimator="replay", outcome="reward", is_slice=False):
    ones = pd.Series(1.0, log.index)
    g = ones if estimator == "ips" else weight
    value, own = errors(log, weight * log[outcome], g)
    unseen = unseen_variance(weight, log[outcome], g) if is_slice else 0
    logged, of_log = errors(log, log[outcome], ones)
    spread = np.exp(Z * np.sqrt(((own / value - of_log / logged) ** 2).sum() + unseen / value**2))
    return {"ctr": value, "ctr_ratio": value / logged, "low": value / logged / spread, "high": value / logged * spread}


def difference(log, weight, other_weight):
    (one, own), (other, theirs) = (errors(log, w * log["reward"], w) for w in (weight, other_weight))
    margin = Z * np.sqrt(((own - theirs) ** 2).sum())
    return {"ctr_difference": one - other, "low": one - other - margin, "high": one - other + margin}


def assert_part_is_right(part, log, outcome="reward"):
    """`part` is a report, a slice or an outcome, and `log` holds its rows."""
    is_slice = outcome == "reward" and "verdict" not in part
    assert part["events"] == len(log)
    assert np.isclose(part["logged_ctr"], log[outcome].mean())
    weights = {label: weight for label, weight in weights_of(log).items() if label in part["policies"]}
    assert weights
    for label, weight in weights.items():
        result = part["policies"][label]
        assert result["matched"] == (weight > 0).sum()
        for estimator, found in (("replay", result), *((name, result["estimates"][name]) for name in ("ips", "snips"))):
            for key, expected in figures(log, weight, estimator, outcome, is_slice).items():
                assert np.isclose(found[key], expected, rtol=1e-5), (label, estimator, key)
    for pair in part["differences"]:
        labels = pair["policy"], pair["other"]
        if outcome == "reward" and "by-probability" in labels and "random" not in labels:
            for key, expected in difference(log, *map(weights.get, labels)).items():
                assert np.isclose(pair[key], expected, rtol=1e-5, atol=1e-6), (labels, key)
