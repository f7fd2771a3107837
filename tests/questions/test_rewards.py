"""Costs, limits, several rewards for one event, and further outcomes."""

import os

import numpy as np
import pandas as pd
import pytest

import banditlib
from banditlib.reporting.text import render
from tests.questions.reference import assert_part_is_right, finding, report_of
from tests.questions.shop import POLICIES, Shop

RANDOM = {"random": {}}
CHOICE = {"by-choice": POLICIES["by-choice"]}


def replayed(log, out=None, engine="embedded", **table):
    return banditlib.replay(log, out, config={"policies": RANDOM, "table": table}, engine=engine)


def test_a_cost_is_learnt_as_its_negative_and_reported_as_it_is(shop_log):
    config = {"policies": {"hlinucb-pooled": {}, "linucb-disjoint": {}}, "learn_from": "all", "engine": "embedded"}
    costs = banditlib.replay(shop_log, config=config | {"minimise": True})
    negated = banditlib.replay(shop_log.assign(reward=-shop_log["reward"]), config=config)
    assert costs.metrics["matched"].equals(negated.metrics["matched"])
    for name in ("clicks", "robust"):
        assert np.allclose(costs.metrics[name], -negated.metrics[name])
    model = banditlib.load_model(costs, "hlinucb-pooled", exploration=0)
    assert model.rank("u1", ["sku-7", "sku-0"]).items == ["sku-0"]


def test_the_lowest_cost_wins_and_chooses_a_sweeps_settings():
    log = Shop(exploration=1.0).log(60_000)
    policies = CHOICE | RANDOM | {"epsilon-greedy": {"epsilon": [0.1, 0.9]}}
    report = report_of(log, policies=policies, minimise=True, learn_from="all", slices="device")
    assert report["verdict"]["winner"] == "epsilon-greedy"
    assert (
        report["sweep"]["groups"]["epsilon-greedy"]["chosen"] == report["best"]["name"] == "epsilon-greedy[epsilon=0.1]"
    )
    assert all(pair["ctr_difference"] <= 0 for pair in report["differences"])
    assert "a mean cost of" in report["answer"] and "below the log's" in report["answer"]
    table = render(report).partition("\nReplay\n")[2].splitlines()
    assert "cost ratio" in table[0] and "epsilon=0.1" in table[1]
    assert "minimise=true" in report_of(log, policies={"ucb1": {}}, minimise=True)["training"]["options"]
    assert {loss["value"] for loss in report["losses"]} <= {"tablet"}


def test_a_run_of_rewards_is_no_start_for_one_of_costs(shop_log, tmp_path):
    report_of(shop_log, tmp_path, policies=RANDOM)
    with pytest.raises(banditlib.BanditError, match="has minimise = false, not true"):
        report_of(shop_log, policies=RANDOM, minimise=True, start_from=tmp_path)


def test_limits_clip_or_reject(shop_log, tmp_path):
    shop_log.assign(reward=shop_log["reward"].mask(shop_log.index == 3, 900).mask(shop_log.index == 8, -5)).to_csv(
        tmp_path / "log.csv", index=False
    )
    clipped = replayed(tmp_path / "log.csv", reward_min=0, reward_max=2)
    assert clipped.events["reward"][[3, 8]].tolist() == [2, 0]
    assert "seen 2 times" in finding(banditlib.report(clipped), "limited_reward")
    assert finding(banditlib.report(clipped), "dominant_rewards") is None

    rejected = replayed(tmp_path / "log.csv", reward_max=2, beyond_limits="reject")
    assert rejected.rejects[["line", "detail"]].to_numpy().tolist() == [[5, "900.0"]]
    assert rejected.events["position"].tolist() == list(range(len(shop_log) - 1))


def several_rewards(seed=0):
    """Up to four rows for each of 300 events, hours apart, and then some of those rows again."""
    rng = np.random.default_rng(seed)
    event = np.repeat(np.arange(300), rng.integers(1, 5, 300))
    rows = pd.DataFrame({"event_id": event, "user_id": event % 7, "item_id": event % 3})
    turn = rows.groupby("event_id").cumcount()
    rows = rows.assign(timestamp=1_740_000_000 + 600 * event + 20_000 * turn, reward=rng.integers(-2, 6, len(rows)) / 2)
    rows = rows.assign(revenue=rng.integers(50, size=len(rows)))
    return rows, pd.concat([rows, rows.sample(40, random_state=seed)]).sample(frac=1, random_state=seed)


@pytest.mark.parametrize("rule", ["first", "last", "sum", "max"])
def test_several_rewards_combine_and_a_repeated_one_counts_once(rule, engine, tmp_path):
    distinct, rows = several_rewards()
    for day, part in rows.groupby(rows["timestamp"] // 86_400):
        part.to_csv(tmp_path / f"{day}.csv", index=False)

    run = replayed(tmp_path, None, engine, combine_rewards=rule, outcomes="revenue")

    expected = distinct.groupby("event_id").agg({"timestamp": "min", "reward": rule, "revenue": rule})
    assert run.events["reward"].tolist() == expected["reward"].tolist()
    assert [time.timestamp() for time in run.events["timestamp"]] == expected["timestamp"].tolist()
    report = banditlib.report(run)
    assert report["outcomes"]["revenue"]["logged_ctr"] == pytest.approx(expected["revenue"].mean())
    assert sorted(run.rejects["reason"].value_counts()) == [40, len(distinct) - 300]
    assert {one["code"] for one in report["findings"]} & {
        "some_rejects",
        "many_rejects",
        "conflicting_duplicates",
    } == set()
    assert f"seen {len(distinct) - 300} times" in finding(report, "combined_rewards")


def test_limits_apply_to_the_combined_reward():
    distinct, rows = several_rewards()
    run = replayed(rows, combine_rewards="sum", reward_max=3)
    assert run.events["reward"].tolist() == distinct.groupby("event_id")["reward"].sum().clip(upper=3).tolist()


def test_a_reward_for_a_stored_event_is_said_and_is_no_new_event(tmp_path):
    distinct, _ = several_rewards()
    is_early = distinct["timestamp"] < 1_740_100_000
    distinct[is_early].to_csv(tmp_path / "1.csv", index=False)
    replayed(tmp_path / "1.csv", tmp_path / "run", combine_rewards="sum")
    distinct[~is_early].to_csv(tmp_path / "2.csv", index=False)
    files = [tmp_path / "1.csv", tmp_path / "2.csv"]

    report = banditlib.report(replayed(files, tmp_path / "run", combine_rewards="sum"))

    late = distinct[~is_early]["event_id"].isin(distinct[is_early]["event_id"]).sum()
    assert report["events"] == 300
    assert f"seen {late} times" in finding(report, "rewards_after_storing")
    for file in files:
        os.utime(file, (0, 0))
    assert banditlib.report(replayed(files, tmp_path / "run", combine_rewards="sum")) == report


def test_outcomes_are_estimated_beside_the_reward_and_a_loss_on_one_is_said(engine):
    """The new policy gets its clicks from cheap items."""
    log = Shop(exploration=1.0).log(30_000)
    blank_for_none = log.assign(revenue=log["revenue"].mask(log["revenue"] == 0))
    run = banditlib.replay(blank_for_none, config={"policies": CHOICE, "table": {"outcomes": "revenue"}}, engine=engine)
    report = banditlib.report(run)
    assert_part_is_right(report["outcomes"]["revenue"], log, "revenue")
    assert report["policies"]["by-choice"]["low"] > 1
    assert "its revenue is" in report["answer"].lower() and "below the log's" in finding(report, "lower_outcome")
    assert f"seen {(log['revenue'] == 0).sum():,} times" in finding(report, "missing_outcome")
    assert "Other outcomes" in render(report)
    assert (
        run.outcomes.query("estimator == 'replay'")["ctr"].item()
        == report["outcomes"]["revenue"]["policies"]["by-choice"]["ctr"]
    )


def test_an_outcome_is_read_as_a_reward_is(shop_log, tmp_path):
    log = shop_log[:500].assign(revenue=["1.200", "950", "3,5", "", "free"] * 100)
    log.to_csv(tmp_path / "log.csv", index=False, sep=";", decimal=",")
    report = report_of(tmp_path / "log.csv", policies=RANDOM, table={"outcomes": "revenue"}, max_reject_share=0.5)
    assert report["rejected"] == 100
    assert report["outcomes"]["revenue"]["logged_ctr"] == pytest.approx((1_200 + 950 + 3.5) / 4)


def test_without_times_rows_keep_their_order_and_ids_still_find_duplicates(shop_log):
    log = shop_log[:200].drop(columns="timestamp").assign(event_id=range(200, 0, -1))
    run = replayed(pd.concat([log, log[:20]]), timestamp="")
    assert run.events["item_id"].tolist() == log["item_id"].tolist()
    assert len(run.rejects) == 20


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"reward_min": 2, "reward_max": 1}, "reward_min = 2 is above reward_max = 1"),
        ({"beyond_limits": "reject"}, "needs reward_min or reward_max"),
        ({"combine_rewards": "sum"}, "no column 'event_id'"),
        ({"outcomes": ["reward"]}, "other than the reward"),
        ({"outcomes": ["profit"]}, r"no column 'profit' \(table.outcomes sets the name\)"),
        ({"outcomes": ["revenue"], "user_features": ["revenue"]}, "'revenue' cannot be a user feature"),
    ],
)
def test_bad_settings_name_their_cause(shop_log, table, message):
    with pytest.raises(banditlib.BanditError, match=message):
        replayed(shop_log, **table)
