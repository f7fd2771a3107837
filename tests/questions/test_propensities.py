"""Propensities that are missing, wrong or estimated name no winner."""

import numpy as np
import pytest

import banditlib
from banditlib.reporting.text import render
from tests.evaluation.coverage import KINDS, World
from tests.formats.claims import adaptive_log, fails_the_check
from tests.questions.people import POLICIES, favourites_log, people_log
from tests.questions.reference import finding, report_of

FEATURES = {"user_features": ["segment", "age"]}
NO_VERDICT = {"supported": False, "winner": None}


def test_without_propensities_there_is_no_winner_and_no_lift_but_a_model(tmp_path):
    run = banditlib.replay(
        favourites_log(0, "user_id"), config={"policies": POLICIES | {"ucb1": {}}}, engine="embedded"
    )
    report = banditlib.report(run, html=tmp_path / "page.html")
    assert report["verdict"] == NO_VERDICT
    assert all(own["ctr_ratio"] is own["low"] is None for own in [*report["policies"].values(), report["single_item"]])
    assert "shown to the same users far too often" in finding(report, "no_propensities")
    assert "--policy ucb1 --set learn_from=all" in render(report)
    assert "CTR ratio (dashed" not in (tmp_path / "page.html").read_text()


def test_a_log_can_be_declared_uniform_at_once_or_afterwards(tmp_path):
    log, policies = people_log(0, events=20_000, sigma=0), {"a": POLICIES["a"], "random": {}}
    assert "set table.uniform = true" in finding(report_of(log, tmp_path, policies=policies), "no_propensities")
    at_once, later = (report_of(one, policies=policies, table={"uniform": True}) for one in (log, tmp_path))
    assert at_once["verdict"]["winner"] == "a"
    assert at_once == later
    with pytest.raises(banditlib.BanditError, match=r"table\.uniform = false, not true"):
        report_of(log, tmp_path, policies=policies, table={"uniform": True})


@pytest.mark.parametrize(
    ("by", "words"),
    [
        ("segment", "with the same segment"),
        ("age", "with the same age"),
        ("user_id", "to the same users"),
        ("hour", "at some times"),
        ("nothing", "to all visitors"),
    ],
)
def test_false_claims_withhold_the_verdict_and_true_ones_do_not(by, words):
    log = favourites_log(0, by)
    report = report_of(log.assign(propensity=0.25), policies=POLICIES, table=FEATURES)
    assert (report["verdict"], report["policies"]["a"]["ctr_ratio"]) == (NO_VERDICT, None)
    assert words in finding(report, "wrong_propensities")
    honest = report_of(log, policies=POLICIES, table=FEATURES | {"propensity": "chance"})
    assert honest["propensities"] == {"source": "known", "checked": len(log), "are_wrong": False}


def test_a_slice_shows_false_claims_too():
    log = favourites_log(0, "segment").drop(columns="user_id")
    report = report_of(log, policies=POLICIES, slices="segment", table={"uniform": True})
    assert report["verdict"] == NO_VERDICT
    assert "where segment is" in finding(report, "wrong_propensities")


def test_honest_loggers_pass():
    assert not any(fails_the_check(World(kind).log(seed, 10_000)) for kind in KINDS for seed in range(20))
    assert not any(fails_the_check(adaptive_log(seed, 10_000)) for seed in range(10))
    assert fails_the_check(adaptive_log(0, excess=0.5))


def test_rows_of_one_day_may_be_sorted_by_item():
    log = people_log(0, events=20_000, users=0)
    log = log.assign(timestamp=log["timestamp"] // 86_400 * 86_400).sort_values(["timestamp", "item_id"])
    assert not report_of(log, policies=POLICIES, table={"uniform": True})["propensities"]["are_wrong"]


@pytest.mark.parametrize("by", ["segment", "age", "hour"])
@pytest.mark.long
def test_estimates_undo_the_bias_and_name_a_winner_only_when_asked(by):
    log = favourites_log(0, by, share=0.6, events=40_000)
    run = banditlib.replay(log, config={"policies": POLICIES, "table": FEATURES | {"estimate_propensities": True}})
    report, trusting = banditlib.report(run), banditlib.report(run, trust_estimates=True)
    logged = report_of(log, policies=POLICIES, table={"propensity": "chance"})
    assumed = report_of(log, policies=POLICIES)

    errors = [abs(one["policies"]["a"]["ctr"] - logged["policies"]["a"]["ctr"]) for one in (report, assumed)]
    assert errors[0] < errors[1] / 3
    assert report["verdict"] == NO_VERDICT and "Replay on estimated propensities, not ranked" in render(report)
    assert trusting["verdict"]["supported"] and "rests on estimated propensities" in trusting["answer"]


def test_an_event_has_no_part_in_its_own_estimate():
    log = favourites_log(0, "segment", events=3_000).drop(columns="user_id")
    config = {"policies": {"random": {}}, "table": {"user_features": ["segment"], "estimate_propensities": True}}
    estimates = banditlib.replay(log, config=config).events["propensity"]
    alike = log.groupby(["segment", "item_id"])["reward"].transform("size")
    in_segment = log.groupby("segment")["reward"].transform("size")
    assert any(np.allclose(estimates, (alike - 1 + prior / 4) / (in_segment - 1 + prior)) for prior in (0.3, 3, 30))


@pytest.mark.parametrize(
    ("table", "message"), [({"propensity": "chance"}, "the log has propensities"), ({"uniform": True}, "are known")]
)
def test_known_propensities_are_not_estimated(table, message):
    with pytest.raises(banditlib.BanditError, match=message):
        report_of(
            favourites_log(0, "hour", events=100), policies=POLICIES, table=table | {"estimate_propensities": True}
        )


@pytest.mark.parametrize("size", [1.0, 20.0])
def test_a_doubly_robust_mean_of_rewards_that_are_never_negative_is_not_negative(size):
    log = people_log(0, events=400, users=0).assign(propensity=0.25)
    log["reward"] = size * (log["item_id"] != "a")
    log.loc[log.index[log["item_id"] == "a"][5], "propensity"] = 1e-4
    run = banditlib.replay(log, config={"policies": POLICIES}, engine="embedded")
    assert run.metrics.query("policy == 'a'")["robust"].sum() < 0
    found = banditlib.report(run)["policies"]["a"]["estimates"]["dr"]
    assert found["ctr"] == found["ctr_low"] == 0 < found["ctr_high"]
