"""The report of a live run is about its own traffic."""

import numpy as np
import pandas as pd
import pytest

import banditlib
from banditlib.reporting.text import render
from tests.live.traffic import START, drop_file, learn

RATES = np.array([0.2, *[0.05] * 9])
ITEMS = np.array([f"item-{number}" for number in range(len(RATES))])


def served(count, exploration=0.05, seconds=5 * 86_400):
    """A service that has found the best item, and tries the others now and then."""
    rng = np.random.default_rng(count)
    item = np.where(rng.random(count) < exploration, rng.integers(len(ITEMS), size=count), 0)
    rows = pd.DataFrame({"event_id": np.arange(count).astype(str), "item_id": ITEMS[item]})
    return rows.assign(
        timestamp=START + np.arange(count) * seconds / count,
        user_id=rng.integers(2_000, size=count).astype(str),
        candidates="|".join(ITEMS),
        propensity=exploration / len(ITEMS) + (1 - exploration) * (item == 0),
        reward=1 * (rng.random(count) < RATES[item]),
    )


def send(folder, name, rows):
    drop_file(folder, name, rows.to_json(orient="records", lines=True).splitlines())
    return {"folder": str(folder)}


def test_it_opens_with_what_was_earned_and_shows_no_alarm(tmp_path):
    rows = served(20_000)
    clicks = rows.loc[rows["reward"] > 0, ["event_id", "timestamp", "reward"]]
    impressions = send(tmp_path / "shown", "0.jsonl", pd.concat([rows, rows[:3]]).drop(columns="reward"))
    rewards = send(tmp_path / "clicked", "0.jsonl", clicks.assign(timestamp=clicks["timestamp"] + 3))
    run = learn(tmp_path, impressions=impressions, rewards=rewards)

    summary = banditlib.report(run, html=tmp_path / "page.html")

    live, weights = summary["live"], 0.1 / rows["propensity"]
    assert live["ctr"] == pytest.approx(rows["reward"].mean())
    assert live["lift"]["uniform_ctr"] == pytest.approx(np.average(rows["reward"], weights=weights))
    assert 1 < live["lift"]["low"] < live["ctr"] / RATES.mean() < live["lift"]["high"]
    dates = pd.to_datetime(rows["timestamp"], unit="s").dt.strftime("%Y-%m-%d")
    for key, by in (("by_date", dates), ("by_item", rows["item_id"])):
        expected = rows.groupby(by)["reward"].agg(decisions="size", ctr="mean")
        pd.testing.assert_frame_equal(
            pd.DataFrame(live[key]).T.sort_index(), expected, check_dtype=False, check_names=False
        )
    assert 3 <= live["delay"]["median_seconds"] < 4.5 and sum(live["intake"]["rejects"].values()) == 3
    assert summary["answer"].startswith("The service has a CTR of 0.19") and "Offline" not in summary["answer"]
    assert all(finding["severity"] != "severe" for finding in summary["findings"])
    text, page = render(summary), (tmp_path / "page.html").read_text()
    assert text.index("By date") < text.index("By item") < text.index("Delay of rewards") < text.index("Intake")
    assert ("\nReplay" in text) == summary["verdict"]["supported"]
    assert (
        "<title>run: banditlib report" in page
        and "from 2023-11-14 22:13 to 2023-11-19" in page
        and "time (UTC)" in page
    )


@pytest.mark.parametrize(
    "change", [{"exploration": 0.0}, {"count": 300}, {}], ids=["greedy", "short", "no propensities"]
)
def test_no_lift_is_claimed_that_the_traffic_cannot_show(tmp_path, change):
    rows = served(**{"count": 10_000} | change)
    source = send(tmp_path / "in", "0.jsonl", rows if change else rows.drop(columns="propensity"))
    summary = banditlib.report(learn(tmp_path, impressions=source))
    assert summary["live"]["lift"] is None and "\nReplay" not in render(summary)


@pytest.mark.parametrize("is_late", [False, True])
def test_one_wild_reward_does_not_spoil_an_a_b_test_for_good(tmp_path, is_late):
    rows = served(8_000, exploration=1.0, seconds=800)
    arm = np.where(rows["user_id"].astype(int) % 2, "new", "control")
    rows = rows.assign(ab_test="main: control=0.5; new=0.5", arm=arm, ab_unit=rows["user_id"])
    rows["reward"] = 1 * (np.random.default_rng(0).random(len(rows)) < np.where(arm == "new", 0.2, 0.1))
    odd = rows[(rows["arm"] == "control") & (rows["reward"] == 0)][:1]
    clicks = rows.loc[rows["reward"] > 0, ["event_id", "timestamp", "reward"]]
    wild = odd[clicks.columns].assign(reward=1999)
    live = {"impressions": send(tmp_path / "shown", "0.jsonl", rows.drop(columns="reward"))}
    live["rewards"] = send(tmp_path / "clicked", "0.jsonl", clicks)
    if is_late:
        learn(tmp_path, **live)
    send(tmp_path / "clicked", "1.jsonl", wild)
    run = learn(tmp_path, **live)

    summary, limited = banditlib.report(run), banditlib.report(run, reward_max=1)

    (test,), (limited_test,) = summary["ab_tests"], limited["ab_tests"]
    control, tame = test["arms"]["control"], test["without_wild"]["arms"]
    assert (test["arms"]["new"]["claim"], tame["new"]["claim"], limited_test["arms"]["new"]["claim"]) == (
        None,
        "better",
        "better",
    )
    assert tame["control"]["ctr"] == pytest.approx(control["ctr"] - 1999 / control["decisions"])
    assert limited_test["arms"]["control"]["ctr"] == pytest.approx(control["ctr"] - 1998 / control["decisions"])
    assert "Without the reward of 1,999, new beats control" in summary["answer"]
    assert summary["live"]["by_item"][odd["item_id"].iloc[0]]["ctr"] > 2

    send(tmp_path / "shown", "1.jsonl", odd.assign(event_id="next", timestamp=START + 900).drop(columns="reward"))
    send(tmp_path / "clicked", "2.jsonl", wild.assign(event_id="next", timestamp=START + 901))
    config = {"policies": {"ucb1": {}}, "live": live, "table": {"reward_max": 1}}
    assert banditlib.learn(config, run, drain=True).events["reward"].iloc[-1] == 1


def test_one_batch_with_false_propensities_is_named_and_outgrown(tmp_path):
    rows = served(20_000, exploration=0.5)
    source = send(tmp_path / "in", "0.jsonl", rows[:150].assign(propensity=0.1))
    assert banditlib.report(learn(tmp_path, impressions=source))["propensities"]["are_wrong"]
    send(tmp_path / "in", "1.jsonl", rows[150:])
    summary = banditlib.report(learn(tmp_path, impressions=source))
    assert summary["live"]["lift"]["low"] > 1
    assert "The propensities failed their check on 150 of the 20,000 events, in segment 1." in summary["warnings"]


def test_a_run_can_be_declared_uniform_when_it_resumes(tmp_path):
    rows = served(4_000, exploration=1.0).drop(columns="propensity")
    source = send(tmp_path / "in", "0.jsonl", rows[:3_900])
    run = learn(tmp_path, impressions=source)
    send(tmp_path / "in", "1.jsonl", rows[3_900:])
    config = {"policies": {"ucb1": {}}, "live": {"impressions": source}, "table": {"uniform": True}}
    resumed = banditlib.learn(config, run, drain=True)
    assert [banditlib.report(one)["propensities"]["source"] for one in (run, resumed)] == ["assumed", "known"]


def test_a_wild_reward_stays_wild_when_more_is_added_to_it(tmp_path):
    rows = served(4_000, exploration=0.5, seconds=400)
    clicks = rows.loc[rows["reward"] > 0, ["event_id", "timestamp", "reward"]]
    live = {"impressions": send(tmp_path / "shown", "0.jsonl", rows.drop(columns="reward"))}
    config = {"policies": {"ucb1": {}}, "live": live, "table": {"combine_rewards": "sum"}}
    for number, late in enumerate([clicks, clicks[:1].assign(reward=1999), clicks[:1].assign(reward=2)]):
        live["rewards"] = send(tmp_path / "clicked", f"{number}.jsonl", late)
        run = banditlib.learn(config, tmp_path / "run", drain=True)
    tame = banditlib.report(run)["without_wild"]
    assert (tame["rewards"], tame["logged_ctr"]) == ([1999], pytest.approx((len(clicks) + 2) / len(rows)))
