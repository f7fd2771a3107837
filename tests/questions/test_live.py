"""The same questions of `learn`."""

import pandas as pd
import pytest

import banditlib
from tests.live.traffic import START, drop_file, impression, reward
from tests.questions.reference import assert_part_is_right, finding
from tests.questions.shop import POLICIES, Shop


def learn(root, two_streams=False, **config):
    live = {"impressions": {"folder": str(root / "shown")}, "wait_seconds": 30}
    if two_streams:
        live["rewards"] = {"folder": str(root / "earned")}
    return banditlib.learn({"policies": {"ucb1": {}}, "live": live} | config, root / "run", drain=True)


def test_fixed_policies_slices_positions_and_outcomes(tmp_path):
    log = Shop(seen=(1.0, 0.5)).log(1_000, first_second=START - 1_740_000_000)
    config = {"policies": POLICIES, "slices": ["device"], "table": {"position": "position", "outcomes": ["revenue"]}}
    for number, part in enumerate((log[:600], log[600:])):
        drop_file(tmp_path / "shown", f"{number}.jsonl", [part.to_json(orient="records", lines=True)])
        report = banditlib.report(learn(tmp_path, **config))
    assert_part_is_right(report, log)
    assert_part_is_right(report["slices"]["device"]["phone"], log[log["device"] == "phone"])
    assert_part_is_right(report["outcomes"]["revenue"], log, "revenue")
    replayed = banditlib.replay(log, config=config | {"learn_from": "all"}, engine="embedded")
    assert report["positions"]["2"] == pytest.approx(banditlib.report(replayed)["positions"]["2"])


def test_the_records_of_slates_are_learnt_with_their_own_rewards(tmp_path, traffic_goes_on):
    for folder in ("shown", "earned"):
        (tmp_path / folder).mkdir()
    config = {"two_streams": True, "table": {"position": "position"}}
    model = banditlib.load_model(learn(tmp_path, **config), seed=0)
    slates = [model.slate("u", ["a", "b", "c", "d"], 3) for _ in range(20)]
    records = [record | {"timestamp": START + number} for number, one in enumerate(slates) for record in one.records]
    drop_file(tmp_path / "shown", "1.jsonl", [*records, impression("much later", 1_000, position=1)])
    drop_file(tmp_path / "earned", "1.jsonl", [reward(one.records[1]["event_id"], 21) for one in slates])
    positions = banditlib.report(learn(tmp_path, **config))["slices"]["position"]
    assert [(part["events"], part["logged_ctr"]) for part in positions.values()] == [(20, 0), (20, 1), (20, 0)]


def test_a_position_that_is_not_named_earns_a_finding_and_limits_reject(tmp_path):
    drop_file(tmp_path / "shown", "1.jsonl", [impression(f"e{n}", n, position=n, reward=10 * n) for n in (1, 2, 3)])
    run = learn(tmp_path, table={"reward_max": 25, "beyond_limits": "reject"})
    assert run.events["reward"].tolist() == [10, 20]
    assert run.rejects["line"].tolist() == [3]
    assert finding(banditlib.report(run), "unused_position")


@pytest.mark.parametrize(
    ("rule", "rewards", "revenue"),
    [("first", [2, 1, 0], 10), ("last", [3, 1, 0], 5), ("sum", [9, 2, 0], 45), ("max", [7, 1, 0], 30)],
)
def test_several_rewards_combine_across_micro_batches(tmp_path, traffic_goes_on, rule, rewards, revenue):
    """One reward comes before its impression, one comes twice, and one too late. The limit clips the sum of 12."""
    config = {"two_streams": True, "table": {"combine_rewards": rule, "outcomes": "revenue", "reward_max": 9}}
    seven = reward("a", 4, 7) | {"revenue": 30}
    drop_file(tmp_path / "shown", "1.jsonl", [impression("a", 0), impression("unrewarded", 2)])
    drop_file(tmp_path / "earned", "1.jsonl", [seven, reward("b", 3)])
    learn(tmp_path, **config)
    drop_file(tmp_path / "shown", "2.jsonl", [impression("b", 1), impression("much later", 1_000)])
    others = [
        reward("a", 9, 3) | {"revenue": 5},
        reward("a", 2, 2) | {"revenue": 10},
        reward("b", 5),
        reward("b", 10**5),
    ]
    drop_file(tmp_path / "earned", "2.jsonl", [seven, *others])

    run = learn(tmp_path, **config)

    assert run.events["reward"].tolist() == rewards
    assert banditlib.report(run)["outcomes"]["revenue"]["logged_ctr"] == pytest.approx(revenue / 3)
    assert pd.Series(run.rejects["reason"]).str.extract("(duplicate|after)")[0].tolist() == ["duplicate", "after"]


def test_one_stream_cannot_combine_rewards(tmp_path):
    (tmp_path / "shown").mkdir()
    with pytest.raises(banditlib.BanditError, match=r"needs a \[live.rewards\] stream"):
        learn(tmp_path, table={"combine_rewards": "sum"})
