"""The user is the unit of every interval, and no verdict rests on one."""

import numpy as np
import pandas as pd
import pytest

import banditlib
from banditlib.evaluation.estimates import curves
from banditlib.reporting.users import Users
from banditlib.store import tallies
from tests.questions.people import CONFIG, POLICIES, people_log
from tests.questions.reference import difference, figures, finding, report_of


def weight_of(log, item):
    return 4.0 * (log["item_id"] == item)


def test_equal_policies_seldom_get_a_winner_though_heavy_users_have_tastes():
    logs = [people_log(seed, events=20_000, users=300) for seed in range(12)]
    winners = sum(report_of(log, **CONFIG)["verdict"]["winner"] is not None for log in logs)
    by_events = [difference(log.drop(columns="user_id"), weight_of(log, "a"), weight_of(log, "b")) for log in logs]
    assert winners <= 2 and sum(not lead["low"] < 0 < lead["high"] for lead in by_events) >= 5


def test_new_visitors_and_clusters_are_independent():
    log = people_log(0, events=8_000, users=0)
    expected = difference(
        log.drop(columns="user_id").assign(timestamp=log.index), weight_of(log, "a"), weight_of(log, "b")
    )
    for table in ({}, {"user_id": "", "user_features": ["device"]}):
        (lead,) = report_of(log, policies=POLICIES, table={"uniform": True} | table)["differences"]
        assert lead["high"] - lead["low"] == pytest.approx(expected["high"] - expected["low"])


def test_anonymous_visits_among_known_users_are_not_one_user():
    log = people_log(0, events=20_000, users=0)
    mixed = log.assign(user_id=np.where(log.index < 10, "regular", None))
    leads = [report_of(one, **CONFIG)["differences"][0] for one in (log, mixed)]
    assert leads[1]["high"] - leads[1]["low"] == pytest.approx(leads[0]["high"] - leads[0]["low"], rel=0.15)


def test_sweeps_curves_and_buckets_take_the_user_too(monkeypatch):
    """The run has totals among its markers, and is resumed."""
    monkeypatch.setattr(tallies, "TOTAL_EVERY", 2)
    log = people_log(1, events=20_000, users=300)
    policies = {"either": {"type": "fixed", "choice": ["always_a", "always_b"]}}
    config = CONFIG | {"policies": policies, "metric_period": 500, "learning_share": 0.5}
    parts = [log[first : first + 4_000] for first in range(0, 20_000, 4_000)]
    run = banditlib.replay(parts[0], config=config, engine="embedded")
    for count in range(2, 6):
        run = banditlib.replay(parts[:count], run.path, config=config, engine="embedded")
    report, label = banditlib.report(run), "either[choice=always_a]"

    rest = log[report["sweep"]["early_events"] :]
    assert len(rest) == 14_000
    found = report["sweep"]["groups"]["either"]["points"][label]["rest"]
    assert found == pytest.approx(figures(rest, weight_of(rest, "a")) | {"seeds": 1}, rel=1e-4)
    for cumulative in (True, False):
        curve, start = curves(run.metrics, 4, cumulative, Users(run).timeline()), 0
        for point in curve[curve["policy"] == label].itertuples():
            part = log[start : point.events]
            assert point.high == pytest.approx(figures(part, weight_of(part, "a"))["high"], rel=1e-4)
            start = 0 if cumulative else point.events
    own = report["policies"][label]
    assert own["high"] == pytest.approx(figures(log, weight_of(log, "a"))["high"], rel=1e-4)
    assert all(bucket["high"] / bucket["low"] > own["high"] / own["low"] * 0.95 for bucket in own["buckets"].values())


def test_no_winner_rests_on_a_bot_and_it_is_named():
    log = people_log(0, events=100_000, users=0)
    log["reward"] *= np.random.default_rng(0).random(len(log)) < np.where(log["item_id"] == "b", 0.35, 0.42)
    is_bot = log.index % 100 == 0
    log = log.assign(
        user_id=log["user_id"].mask(is_bot, "crawler"), reward=log["reward"].mask(is_bot, 1 * (log["item_id"] == "b"))
    )

    report = report_of(log, **CONFIG)

    assert report["policies"]["b"]["ctr"] > report["policies"]["a"]["ctr"]
    assert report["verdict"]["winner"] is None
    others = log[~is_bot].groupby("item_id")["reward"].mean()
    lead = others["b"] - others["a"]
    assert report["best"]["decisive_user"] == {
        "user": "crawler",
        "events": 1_000,
        "ctr_difference": pytest.approx(lead),
    }
    assert f"one user, crawler, who has 1,000 events. Without them, a is ahead of b by {-lead:.4f}" in report["answer"]
    assert report_of(log[~is_bot], **CONFIG)["verdict"]["winner"] == "a"


@pytest.mark.parametrize("users", [1, 3])
def test_a_handful_of_users_is_said(users):
    log = people_log(0, events=8_000, users=users)
    report = report_of(log.assign(reward=log["reward"] * (log["item_id"] != "b")), **CONFIG)
    assert f"has only {users}" in finding(report, "few_users")
    assert users > 1 or report["verdict"]["winner"] is None


def test_the_order_of_the_policies_may_change_on_resuming(tmp_path):
    log = people_log(0, events=8_000, users=300)
    parts, backwards = [log[:4_000], log[4_000:]], dict(reversed(POLICIES.items()))
    report_of(parts[0], tmp_path, **CONFIG)
    found = report_of(parts, tmp_path, **CONFIG | {"policies": backwards})["policies"]["a"]
    expected = pd.Series(figures(log, weight_of(log, "a")))
    assert np.allclose([found[key] for key in expected.index], expected, rtol=1e-4)
