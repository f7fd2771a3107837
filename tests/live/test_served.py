"""What `learn` and the report make of the records of A/B tests and of whole catalogues."""

import shutil

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from deltalake import write_deltalake

import banditlib
from banditlib.core.messages import catalogue_digest
from banditlib.live.served import MAX_CATALOGUE, Catalogues
from banditlib.reporting.text import render
from banditlib.store.local import LocalTables
from banditlib.store.schemas import ITEMS
from tests.live.traffic import START, drop_file, impression, reward

TEST = "spring: control=0.5; ucb1=0.5"


def in_test(number, user, arm, test=TEST, **more):
    return impression(f"e{number}", number / 100, user, ab_test=test, arm=arm, ab_unit=f"unit of {user}", **more)


def codes(summary):
    return {finding["code"] for finding in summary["findings"]}


@pytest.fixture(scope="module")
def tested(tmp_path_factory):
    """Two jobs, between which decisions wait. The run starts from a replay, and has a feature and a kept column."""
    root, rng = tmp_path_factory.mktemp("ab"), np.random.default_rng(0)
    shown = rng.choice(["a", "b"], 2_000)
    log = pd.DataFrame({"timestamp": START + np.arange(2_000), "user_id": "u", "item_id": shown, "device": "tv"})
    log = log.assign(reward=1 * (rng.random(2_000) < np.where(shown == "a", 0.1, 0.4)), age=rng.random(2_000))
    config = {
        "policies": {"ucb1": {}},
        "learn_from": "all",
        "table": {"user_features": ["age"], "uniform": True},
        "slices": ["device"],
    }
    before = banditlib.replay(log, root / "before", config=config, engine="embedded")

    users = rng.integers(400, size=3_000)
    sent = pd.DataFrame({"user": users, "arm": np.where(users % 2, "ucb1", "control")})
    sent["reward"] = 1 * (rng.random(3_000) < np.where(users % 2, 0.4, 0.1))
    decisions = [in_test(row.Index, f"u{row.user}", row.arm, age=0.5, device="tv") for row in sent.itertuples()]
    decisions += [impression("outside", 1, arm="a column of the user's own"), in_test(9.5, "x", "no such arm")]
    decisions += [in_test(number + 0.5, f"v{number}", "ucb1", "old: control=1; ucb1=1") for number in range(100, 200)]
    drop_file(root / "decisions", "0.jsonl", decisions)
    drop_file(root / "rewards", "0.jsonl", [reward(f"e{row}", row / 100 + 1) for row in sent.index[sent["reward"] > 0]])
    live = {"impressions": {"folder": str(root / "decisions")}, "rewards": {"folder": str(root / "rewards")}}
    config |= {"start_from": before.path, "live": live | {"wait_seconds": 15}}
    banditlib.learn(config, root / "run", drain=True)
    drop_file(root / "decisions", "1.jsonl", [impression("last", 50)])
    return banditlib.learn(config, root / "run", drain=True), sent, before


def test_the_report_counts_each_decision_for_its_user_and_arm(tested):
    run, sent, before = tested
    summary = banditlib.report(run)
    _, test = summary["ab_tests"]
    for name, own in sent.groupby("arm"):
        arm = test["arms"][name]
        assert (arm["users"], arm["decisions"]) == (own["user"].nunique(), len(own))
        assert arm["ctr"] == pytest.approx(own["reward"].mean())
    arm = test["arms"]["ucb1"]
    assert (arm["claim"], test["split_is_off"]) == ("better", False)
    assert 0 < arm["lift_low"] < 3 < arm["lift_high"]
    assert arm["offline_before"]["ctr"] == banditlib.report(before)["policies"]["ucb1"]["ctr"]
    assert " A/B test spring: ucb1 beats control, with +" in summary["answer"]
    assert "beside the offline estimates" in render(summary)
    assert summary["slices"]["device"]["tv"]["events"] == 3_000
    assert "unknown_arm" in codes(summary)


def test_an_arm_without_records_is_flagged(tested):
    summary = banditlib.report(tested[0])
    old, _ = summary["ab_tests"]
    assert (old["split_is_off"], old["arms"]["control"]["users"], old["arms"]["ucb1"]["claim"]) == (True, 0, None)
    assert "uneven_split" in codes(summary)


def test_undone_decisions_are_left_out_until_the_rollback_is_undone(tested, tmp_path):
    copy = shutil.copytree(tested[0].path, tmp_path / "run")
    whole = banditlib.report(copy)["ab_tests"][-1]

    summary = banditlib.report(banditlib.rollback(copy, 1))
    test = summary["ab_tests"][-1]
    assert sum(arm["decisions"] for arm in test["arms"].values()) == 3_000 - test["undone"]
    assert test["undone"] == pytest.approx(1_500, abs=1)  # Those of the last 15 seconds were learnt in segment 2.
    assert f"leaves out {test['undone']:,} decisions" in summary["answer"]

    nothing_left = banditlib.report(banditlib.rollback(copy, 0))
    assert "too few users" in nothing_left["answer"]
    assert banditlib.report(banditlib.rollback(copy, 2))["ab_tests"][-1] == whole


def test_a_replay_of_the_run_does_not_judge_its_tests_by_other_settings(tested):
    what_if = banditlib.replay(tested[0].path, policies=["ucb1"], config={"minimise": True}, engine="embedded")
    assert banditlib.report(what_if)["ab_tests"] == []


def test_another_run_in_the_place_of_start_from_gives_no_offline_estimate(tested, tmp_path):
    run, _, before = tested
    kept = shutil.move(before.path, tmp_path / "kept")
    try:
        banditlib.replay(run.path, before.path, policies=["ucb1"], engine="embedded")
        arms = banditlib.report(run.path)["ab_tests"][-1]["arms"]
    finally:
        shutil.rmtree(before.path)
        shutil.move(kept, before.path)
    assert [arm["offline_before"] for arm in arms.values()] == [None, None]


def test_a_lost_table_is_said_and_gives_no_lift(tested, tmp_path):
    copy = shutil.copytree(tested[0].path, tmp_path / "run", ignore=shutil.ignore_patterns("arm_sums"))
    summary = banditlib.report(copy)
    assert summary["ab_tests"] == []
    assert "lost_ab_tests" in codes(summary)


def test_a_record_that_refers_to_the_catalogue_is_learnt_as_if_it_listed_it(tmp_path):
    config = {"policies": {"ucb1": {}}, "live": {"impressions": {"folder": str(tmp_path / "in")}}}
    drop_file(
        tmp_path / "in",
        "0.jsonl",
        [impression(item, 0, item=item, candidates=list("abcd"), reward=1) for item in "abcd"],
    )
    model = banditlib.load_model(banditlib.learn(config, tmp_path / "run", drain=True), exploration=0.5)
    exclusions = [None, ["a"], ["b", "d", "unknown"], []] * 5
    records = [model.rank("u", exclude=exclude).record for exclude in exclusions]
    elsewhere = model.rank("u").record | {"catalogue_digest": catalogue_digest(["another"]), "item_id": "b"}
    altered = model.rank("u", exclude=["c"]).record | {"item_id": "c"}
    drop_file(tmp_path / "in", "1.jsonl", [impression("a new item", 1, item="e", candidates=list("ae"), reward=1)])
    banditlib.learn(config, tmp_path / "run", drain=True)
    drop_file(tmp_path / "in", "2.jsonl", [*records, elsewhere, altered])

    run = banditlib.learn(config, tmp_path / "run", drain=True)
    pools = [sorted(set("abcd") - set(exclude or ())) for exclude in exclusions]
    assert list(map(list, run.events["candidates"][5:])) == [*pools, ["b"], ["c"]]
    assert list(run.events["propensity"][5:]) == [*(record["propensity"] for record in records), 1, 1]
    (finding,) = [one for one in banditlib.report(run)["findings"] if one["code"] == "unlisted_pool"]
    assert "seen 2 times" in finding["message"]


def test_a_restarted_job_knows_the_catalogues_that_an_unbroken_one_does(tmp_path):
    rng, items, rows, expected = np.random.default_rng(0), set(), [], []
    log, crowd = LocalTables(str(tmp_path)), {f"x{number}" for number in range(MAX_CATALOGUE)}
    unbroken = Catalogues(log, 0, items)
    for segment in range(60):
        ended = crowd if segment == 26 else {item for item in sorted(items - crowd) if rng.random() < 0.1}
        written = crowd if segment == 25 else {str(rng.integers(8))} - ended  # New, or with new features.
        rows += [{"segment": segment, "item_id": item, "features": None} for item in ended]
        rows += [{"segment": segment, "item_id": item, "features": [1.0]} for item in written]
        items = (items - ended) | written
        unbroken.follow(items)
        expected.append((items, unbroken.by_digest))
    write_deltalake(tmp_path / "items", pa.Table.from_pylist(rows, ITEMS))

    for segments, (items, known) in enumerate(expected, 1):
        restarted = Catalogues(log, segments, items).by_digest
        restarted.pop(catalogue_digest([]), None)
        assert restarted == known
    assert 1 < len(known) <= 16
