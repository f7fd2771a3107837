"""A log in which most misses were dropped gives the figures and the model of the whole log."""

import numpy as np
import pandas as pd
import pytest

import banditlib

CTRS = np.array([0.02, 0.05, 0.3])
CONFIG = {"slices": ["half"], "policies": {"third": {"type": "fixed", "choice": "third"}, "ucb1": {}}}


@pytest.fixture(scope="module")
def logs():
    rng, count = np.random.default_rng(0), 60_000
    items = rng.integers(3, size=count)
    columns = {"timestamp": np.arange(count) + 10**9, "item_id": items, "reward": rng.random(count) < CTRS[items]}
    whole = pd.DataFrame(columns).assign(propensity=1 / 3, third=2, half=np.arange(count) % 2)
    weights = np.where(whole["reward"], 1, 7.5)
    return whole, whole.assign(weight=weights)[rng.random(count) < 1 / weights]


def replayed(log, **settings):
    table = {"weight": "weight"} if "weight" in log else {}
    return banditlib.replay(log, config=CONFIG | {"table": table} | settings, engine="embedded")


def test_estimates_are_the_whole_logs_with_wider_intervals(logs):
    whole, sampled = (banditlib.report(replayed(log, doubly_robust=True)) for log in logs)
    assert sampled["logged_ctr"] == pytest.approx(whole["logged_ctr"], rel=0.03)
    assert sampled["slices"]["half"]["0"]["logged_ctr"] == pytest.approx(whole["logged_ctr"], rel=0.05)
    own, full = sampled["policies"]["third"], whole["policies"]["third"]
    for estimate in (own, *own["estimates"].values()):
        assert estimate["ctr"] == pytest.approx(0.3, rel=0.06)
    assert 1.3 < (own["ctr_high"] - own["ctr_low"]) / (full["ctr_high"] - full["ctr_low"]) < 2.5
    assert sampled["verdict"]["supported"] and not sampled["propensities"]["are_wrong"]


@pytest.mark.parametrize("learn_from", ["all", "auto"])
def test_a_model_learns_the_whole_logs_means(logs, learn_from, recwarn):
    run = replayed(logs[1], policies={"epsilon-greedy": {}}, learn_from=learn_from)
    assert banditlib.load_model(run).rank("0", [2]).scores == [pytest.approx(0.3, rel=0.1)]


def test_a_weight_that_is_no_number_of_events_rejects_its_row(logs):
    log = logs[1][:1_000].copy()
    log.iloc[:3, -1] = [0.5, np.nan, 1e9]
    assert replayed(log).rejects["line"].tolist() == [1, 2, 3]
