"""Logs and policies that would give a wrong answer if nothing were said or done about them."""

import datetime

import numpy as np
import pandas as pd
import pytest

from tests.questions.reference import finding, report_of

ITEMS = np.array(["bag", "belt", "hat", "shoes"])
POSITION = {"position": "position"}


def uniform_log(count=6_000):
    """All items are equally good."""
    rng = np.random.default_rng(0)
    columns = {"timestamp": 1_700_000_000 + np.arange(count), "user_id": rng.integers(1, 50, count)}
    columns |= {"item_id": rng.choice(ITEMS, count), "reward": rng.integers(2, size=count), "propensity": 0.25}
    return pd.DataFrame(columns).assign(candidates="|".join(ITEMS), bag="bag", hat="hat")


def fixed(**settings):
    return {"type": "fixed"} | settings


def test_a_policy_does_not_win_by_leaving_out_the_visitors_who_never_click():
    log = uniform_log()
    is_bot = log.index % 25 == 0
    log = log.assign(reward=log["reward"] * ~is_bot, new=np.where(is_bot, "novel", "bag"))
    report = report_of(log, policies={"new": fixed(choice="new"), "old": fixed(choice="bag")})
    assert report["differences"][0]["low"] > 0
    assert report["verdict"]["winner"] is None
    assert "leave out the 4.0% of the events" in report["answer"]
    assert "leaves them out" in finding(report, "too_close")


@pytest.mark.parametrize("every", [50, 10**6])
def test_a_policy_with_hardly_any_cost_wins(every):
    log = uniform_log()
    log["reward"] *= (log["item_id"] != "bag") | (log.index % every == every - 1)
    report = report_of(log, minimise=True, policies={"bag": fixed(choice="bag"), "hat": fixed(choice="hat")})
    assert report["verdict"] == {"supported": True, "winner": "bag"}


@pytest.mark.parametrize("less", [0, 0.2, 5])
def test_an_outcome_that_has_no_ratio_is_still_named(less):
    log = uniform_log()
    log["profit"] = log["reward"] * (log["item_id"] != "bag") - less
    report = report_of(log, policies={"bag": fixed(choice="bag")}, table={"outcomes": "profit"})
    assert "Its profit is " in report["answer"]
    assert "the mean profit is below the log's" in finding(report, "lower_outcome")


@pytest.mark.parametrize("minimise", [False, True])
def test_a_few_rows_at_position_0_shift_no_slot(carousel_log, minimise):
    config = {"policies": {"new": fixed(scores="new_scores")}, "table": POSITION, "minimise": minimise}
    is_stray = (carousel_log["position"] == 1) & (carousel_log.index < 120)
    report = report_of(carousel_log.assign(position=carousel_log["position"].mask(is_stray, 0)), **config)
    assert report["policies"]["new"]["ctr"] == report_of(carousel_log, **config)["policies"]["new"]["ctr"]
    assert list(report["positions"]) == ["1", "2", "3"]
    assert "too few rows (40)" in finding(report, "stray_position")


def test_one_item_in_every_slot_is_a_severe_finding(carousel_log):
    log = carousel_log.assign(top=carousel_log.groupby("timestamp")["new_item"].transform("first"))
    report = report_of(log, policies={"top": fixed(choice="top"), "new": fixed(choice="new_item")}, table=POSITION)
    assert finding(report, "repeated_choices").startswith("top makes pages that cannot be shown")
    assert report["answer"].endswith("Severe findings put this in doubt.")


def test_a_candidate_that_is_ruled_out_is_never_chosen():
    log = uniform_log()
    log["scores"] = np.where(log.index < 30, "-inf|-inf|-inf|-inf", "1|-inf|-inf|-inf")
    report = report_of(log, policies={"new": fixed(scores="scores")})
    assert report["policies"]["new"]["matched"] == (log["item_id"][30:] == "bag").sum()
    assert "above -inf (30 times" in finding(report, "faulty_choices")


@pytest.mark.parametrize("has_candidates", [True, False])
def test_the_best_score_by_item_may_be_for_an_item_that_the_log_lacks(has_candidates):
    scores = {"bag": np.float64(0.7), "belt": -np.inf, "hat": 0.2, "shoes": 0}
    log = uniform_log().drop(columns=[] if has_candidates else "candidates")
    log["scores"] = np.where(log.index < 60, str(scores | {"new": 5}), str(scores | {"new": 0.1}))
    choices = report_of(log, policies={"new": fixed(scores="scores")})["policies"]["new"]["choices"]
    assert (choices["faulty"], choices["outside_pool"]) == (0, 0 if has_candidates else 0.01)


def frames_given(inputs):
    frames = []

    def remember(rows):
        frames.append(rows.copy())
        return rows["item_id"] == "bag"

    report = report_of(inputs, policies={"new": fixed(model=remember)})
    return pd.concat(frames), report


def test_a_model_gets_the_types_of_a_typed_log():
    moment = pd.Timestamp("2023-05-06 07:08:09.5").as_unit("ns")
    values = {"naive": moment, "zoned": moment.tz_localize("UTC"), "day": datetime.date(2023, 5, 6)}
    values |= {"narrow": np.float32(0.1), "round": 1.0, "country": "NULL"}
    log = uniform_log(200).assign(**values)
    rows, _ = frames_given(log)
    pd.testing.assert_frame_equal(rows[list(values)][:1], log[list(values)][:1])


def test_a_model_gets_what_pandas_reads_of_files_whose_columns_change(tmp_path):
    log = uniform_log(400).assign(country=["NA", "None", "DE", "US"] * 100, coupon=[None] * 200 + ["SAVE"] * 200)
    log[:200].to_csv(tmp_path / "1.csv", index=False)
    log[200:].drop(columns="hat").to_csv(tmp_path / "2.csv", index=False)
    rows, report = frames_given(tmp_path)
    assert set(rows["country"].dropna()) == {"DE", "US"}
    assert set(rows["coupon"].dropna()) == {"SAVE"}
    assert "hat" in finding(report, "absent_column")
