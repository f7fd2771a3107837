"""The best single item, the features that matter, and rewards that dwarf the rest."""

import numpy as np
import pandas as pd
import pytest

import banditlib
from banditlib.core.tally import ITEM_PRIOR
from banditlib.reporting.text import render
from tests.logs import assert_same_tables
from tests.questions.people import CONFIG, POLICIES, people_log
from tests.questions.reference import finding, report_of
from tests.questions.shop import Shop


def slow_single_item(log, sign=1):
    """The replay estimate of always showing the candidate with the best weighted mean so far."""
    weights, lessons, scores, matches = {}, {}, {}, []
    for count, row in enumerate(log.itertuples(), 1):
        choice = max(sorted(row.candidates.split("|")), key=lambda item: scores.get(item, -np.inf))
        matches.append((choice == row.item_id) / row.propensity)
        weights[row.item_id] = weights.get(row.item_id, 0) + 1 / row.propensity
        lessons[row.item_id] = lessons.get(row.item_id, 0) + sign * row.reward / row.propensity
        prior_lessons, prior_weight = (ITEM_PRIOR * sum(own.values()) / count for own in (lessons, weights))
        scores[row.item_id] = (lessons[row.item_id] + prior_lessons) / (weights[row.item_id] + prior_weight)
    return np.average(log["reward"], weights=matches)


@pytest.mark.parametrize(("minimise", "item"), [(False, "sku-7"), (True, "sku-1")])
def test_the_single_item_is_chosen_from_earlier_events_alone(shop_log, minimise, item):
    single = report_of(shop_log, policies={"random": {}}, shards=1, minimise=minimise)["single_item"]
    assert single["ctr"] == pytest.approx(slow_single_item(shop_log, -1 if minimise else 1))
    assert single["item"] == item


def test_a_feature_matters_though_each_shard_sees_one_value_of_it():
    rng = np.random.default_rng(0)
    log = pd.DataFrame({"timestamp": range(4_000), "item_id": rng.integers(2, size=4_000), "propensity": 0.5})
    log["device"] = rng.integers(2, size=len(log))
    config = {"policies": {"linucb-disjoint": {}}, "table": {"user_features": ["device"]}, "learn_from": "all"}
    run = banditlib.replay(log.assign(reward=log["item_id"] == log["device"]), config=config)
    assert run.importance["effect"].tolist() == [pytest.approx(0.5, abs=0.1)]


def test_among_many_equal_items_luck_is_not_credited_to_it():
    rng = np.random.default_rng(0)
    log = pd.DataFrame({"timestamp": range(40_000), "item_id": rng.integers(40, size=40_000)})
    log["reward"] = 1 * (rng.random(len(log)) < 0.1)
    single = report_of(log, policies={"random": {}}, table={"uniform": True})["single_item"]
    assert single["ctr_low"] < 0.1 < single["ctr_high"]
    assert single["ctr"] < log.groupby("item_id")["reward"].mean().max()


def test_always_showing_the_best_item_does_not_clearly_beat_it():
    rng = np.random.default_rng(0)
    log = pd.DataFrame({"timestamp": range(50_000), "item_id": rng.integers(30, size=50_000), "always": 0})
    log["reward"] = 1 * (rng.random(len(log)) < np.where(log["item_id"] == 0, 0.06, 0.04))
    report = report_of(log, policies={"first": {"type": "fixed", "choice": "always"}}, table={"uniform": True})
    single = report["single_item"]
    assert single["item_ctr"] == pytest.approx(log["reward"][log["item_id"] == int(single["item"])].mean())
    assert "one best item" in report["answer"] and "clearly beats" not in report["answer"]


def test_it_carries_on_across_segments_however_they_are_committed(tmp_path, engine):
    config = {"policies": {"random": {}}, "tasks": 2}
    for day in range(3):
        banditlib.ingest(Shop().log(2_000, day, 2_000 * day), tmp_path / "log", engine="embedded")
    runs = [
        banditlib.replay(tmp_path / "log", config=config | {"commit_events": events}, engine=runner)
        for events, runner in ((1, "embedded"), (10**6, engine))
    ]
    assert_same_tables(runs[0].path, runs[1].path)


@pytest.mark.long
def test_features_have_names_and_those_that_decide_clicks_matter_most():
    rng, count = np.random.default_rng(0), 20_000
    items = pd.DataFrame({"item_id": range(12), "price": rng.normal(size=12), "weight": rng.normal(size=12)})
    log = pd.DataFrame(
        {"timestamp": range(count), "item_id": rng.integers(12, size=count), "age": rng.normal(size=count)}
    )
    log = log.assign(device=rng.choice(["phone", "tv"], count), user_id=rng.integers(2_000, size=count))
    likes = np.where(log["device"] == "tv", 1, -1) * items["price"].to_numpy()[log["item_id"]]
    log["reward"] = 1 * (rng.random(count) < 0.3 + 0.1 * likes)
    config = {"table": {"user_features": ["age", "device"], "uniform": True}, "learn_from": "all"}

    run = banditlib.replay(log, items=items, config=config | {"policies": {"linucb-hybrid": {}, "ucb1": {}}})

    assert run.features.fillna("").to_numpy().tolist() == [
        ["user", 1, "age", ""],
        ["user", 2, "device", "phone"],
        ["user", 3, "device", "tv"],
        ["item", 1, "price", ""],
        ["item", 2, "weight", ""],
    ]
    assert set(run.importance["policy"]) == {"linucb-hybrid"}
    effects = run.importance.set_index("feature")["effect"]
    assert effects["device"] == pytest.approx(0.1 * items["price"].std(), rel=0.3)
    assert effects["device"] > 4 * effects["age"] and effects["price"] > 3 * effects["weight"]
    text = render(banditlib.report(run))
    assert "What matters to linucb-hybrid" in text and "It clearly beats learning one best item" in text


def test_a_wild_reward_is_also_left_out_and_can_be_limited_afterwards(tmp_path):
    clean = people_log(0, events=40_000, sigma=0)
    clean["reward"] *= (clean["item_id"] != "b") | (clean.index % 2 == 0)
    row = clean.index[(clean["item_id"] == "b") & (clean["reward"] == 0)][0]
    wild = clean.assign(reward=clean["reward"].mask(clean.index == row, 1999))

    report, expected = report_of(wild, tmp_path / "run", **CONFIG), report_of(clean, **CONFIG)

    assert report["verdict"]["winner"] is None and "reward of 1,999" in finding(report, "wild_rewards")
    lead = report["without_wild"]["runner_up"]
    assert {"policy": "a"} | lead == pytest.approx(expected["differences"][0])
    assert "Without the reward of 1,999, a has a mean reward of" in report["answer"]

    limited = report_of(tmp_path / "run", tmp_path / "limited", policies=POLICIES, table={"reward_max": 1})
    ingested = report_of(wild, policies=POLICIES, table={"uniform": True, "reward_max": 1})
    assert limited == ingested and limited["verdict"]["winner"] == "a"
    with pytest.raises(banditlib.BanditError, match=r"table\.reward_max = 1\.0, not null"):
        report_of(tmp_path / "run", tmp_path / "limited", policies=POLICIES)
    with pytest.raises(banditlib.BanditError, match="has no A/B test"):
        banditlib.report(tmp_path / "run", reward_max=1)


def test_amounts_with_a_long_tail_are_not_wild(shop_log):
    amounts = shop_log["reward"] * np.random.default_rng(0).lognormal(3, 1, len(shop_log))
    assert report_of(shop_log.assign(reward=amounts), policies={"random": {}})["without_wild"] is None
