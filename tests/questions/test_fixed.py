"""Fixed policies that are given by a column."""

import json
import os

import numpy as np
import pandas as pd
import pytest

import banditlib
from tests.logs import assert_same_rows, stored
from tests.questions.reference import assert_part_is_right, figures, finding, report_of, weights_of
from tests.questions.shop import POLICIES, Shop

CHOICE = {"mine": POLICIES["by-choice"]}
SCORES = {"mine": POLICIES["by-scores"]}


def test_each_way_gives_the_reference_figures(shop_log, engine):
    report = report_of(shop_log, engine=engine, policies=POLICIES)
    assert_part_is_right(report, shop_log)
    assert report["policies"]["by-choice"]["choices"] == {"faulty": 0, "outside_pool": 0, "unsupported": 0}
    assert finding(report, "ignored_features") is None


@pytest.mark.long
def test_both_engines_store_the_same_rows_however_the_work_is_divided(spark, carousel_log, tmp_path):
    carousel_log.to_csv(tmp_path / "log.csv", index=False)
    policies = POLICIES | {"model": {"type": "fixed", "model": lambda rows: rows["age"] * rows["item_id"].map(hash_of)}}
    table = {"position": "position", "outcomes": ["revenue"], "user_features": ["age"]}
    config = {"policies": policies, "slices": ["device"], "table": table, "window": 5_000, "reward_model": "context"}
    banditlib.replay(tmp_path / "log.csv", tmp_path / "one", config=config | {"tasks": 1}, engine="embedded")
    banditlib.replay(tmp_path / "log.csv", tmp_path / "other", config=config | {"tasks": 2}, engine="spark")
    assert_same_rows(tmp_path / "one", tmp_path / "other")
    for name in ("breakdowns", "position_sums"):
        assert stored(tmp_path / "one", name).equals(stored(tmp_path / "other", name))


def hash_of(item_id):
    return int(item_id[-1]) - 3.5


@pytest.mark.long
def test_spark_frames_and_tables_that_only_spark_reaches(spark, remote, tmp_path):
    log = Shop(seen=(1.0, 0.5)).log(1_500)
    frame = spark.createDataFrame(log.assign(new_scores=log["new_scores"].map(json.loads)))
    config = {"policies": POLICIES, "slices": ["device"], "table": {"position": "position"}}
    for _ in range(2):  # The second checks what the first has stored.
        banditlib.replay(frame, f"{remote}/run", config=config)
    report = banditlib.report(tmp_path / "run")
    assert_part_is_right(report, log)
    assert_part_is_right(report["slices"]["device"]["phone"], log[log["device"] == "phone"])


def test_a_fixed_policy_changes_no_bit_of_a_learner(shop_log):
    faulty = shop_log.assign(new_item=shop_log["new_item"].mask(shop_log.index == 5))
    alone = banditlib.replay(shop_log, policies=["ucb1"], engine="embedded")
    beside = banditlib.replay(faulty, config={"policies": CHOICE | {"ucb1": {}}, "slices": "device"}, engine="embedded")
    assert beside.metrics.query("policy == 'ucb1'").reset_index(drop=True).equals(alone.metrics)


SPELLINGS = {
    "pipes": lambda scores, ids: "|".join(map(str, scores)),
    "spaces": lambda scores, ids: " ".join(map(str, scores)),
    "decimal commas": lambda scores, ids: ";".join(map(str, scores)).replace(".", ","),
    "numpy": lambda scores, ids: str(np.array(scores)),
    "numpy scalars": lambda scores, ids: str(list(np.array(scores))),
    "postgres": lambda scores, ids: "{" + ",".join(map(str, scores)) + "}",
    "json by item": lambda scores, ids: json.dumps(dict(sorted(zip(ids, scores, strict=True)))),
    "python by item": lambda scores, ids: str(dict(zip(ids, scores, strict=True))),
    "typed list": lambda scores, ids: scores,
    "typed float32": lambda scores, ids: np.array(scores, np.float32),
    "typed by item": lambda scores, ids: dict(zip(ids, scores, strict=True)),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_scores_are_read_however_they_are_written(shop_log, spelling, tmp_path):
    log = shop_log[:1_500]
    pairs = zip(log["new_scores"].map(json.loads), log["candidates"].str.split("|"), strict=True)
    spelt = log.assign(new_scores=[SPELLINGS[spelling](*pair) for pair in pairs])
    spelt.to_csv(tmp_path / "log.csv", index=False)
    spelt.to_json(tmp_path / "log.jsonl", orient="records", lines=True, date_format="iso")
    spelt.to_parquet(tmp_path / "log.parquet")
    inputs = (
        [spelt, tmp_path / "log.jsonl", tmp_path / "log.parquet"] if "typed" in spelling else [tmp_path / "log.csv"]
    )
    for given in inputs:
        result = report_of(given, policies=SCORES)["policies"]["mine"]
        assert result["choices"]["faulty"] == 0
        assert result["ctr"] == pytest.approx(figures(log, weights_of(log)["by-choice"])["ctr"])


def test_equal_scores_share_the_choice(shop_log):
    log = shop_log.assign(new_scores="[1, 1, 0, 0, 0, -inf]")
    in_first_two = [item in pool.split("|")[:2] for item, pool in zip(log["item_id"], log["candidates"], strict=True)]
    found = report_of(log, policies=SCORES)["policies"]["mine"]["estimates"]["ips"]
    assert found["ctr"] == pytest.approx((0.5 * np.array(in_first_two) * log["reward"] / log["propensity"]).mean())


def test_a_list_of_scores_needs_candidates(shop_log):
    with pytest.raises(banditlib.BanditError, match="nothing says which item each score in 'new_scores' is for"):
        report_of(shop_log.drop(columns="candidates"), policies=SCORES)


def test_ids_that_went_through_floats_are_still_the_choice(shop_log, tmp_path):
    log = shop_log.replace("sku-", "10", regex=True)
    log.assign(new_item=log["new_item"].astype(float)).to_csv(tmp_path / "log.csv", index=False)
    assert_part_is_right(report_of(tmp_path / "log.csv", policies={"by-choice": POLICIES["by-choice"]}), log)


@pytest.mark.parametrize(
    ("way", "value", "cause"),
    [
        ("by-choice", None, "missing or NaN"),
        ("by-probability", np.nan, "missing or NaN"),
        ("by-probability", 1.2, "not a number from 0 to 1"),
        ("by-probability", "high", "not a number from 0 to 1"),
        ("by-scores", None, "missing or NaN"),
        ("by-scores", "[0.1, 0.2]", "more or fewer scores"),
        ("by-scores", "[1, 2, 3, nan, 5, 6]", "a score is NaN"),
        ("by-scores", '{"sku-1": 0.5}', "a score is NaN"),
    ],
)
def test_faults_are_reported_with_their_rows(shop_log, tmp_path, way, value, cause):
    (column,) = set(POLICIES[way].values()) - {"fixed"}
    log = shop_log[:2_000].astype({column: object})
    log.loc[[10, 1_500], column] = value
    log.sample(frac=1, random_state=0).sort_index(key=lambda rows: rows != 1_500, kind="stable").to_csv(
        tmp_path / "log.csv", index_label="row"
    )
    lines = pd.read_csv(tmp_path / "log.csv").reset_index().set_index("row")["index"] + 2
    banditlib.ingest(tmp_path / "log.csv", tmp_path / "log", config={"table": {"keep": [column]}}, engine="embedded")

    report = report_of(tmp_path / "log", policies={"mine": POLICIES[way]})

    message = finding(report, "faulty_choices")
    assert cause in message
    assert f"2 times: line {lines[10]} of log.csv, line 2 of log.csv" in message
    good = log.drop(index=[10, 1_500]).infer_objects()
    assert (report["events"], report["rejected"]) == (2_000, 0)
    assert report["policies"]["mine"]["ctr"] == pytest.approx(figures(good, weights_of(good)[way])["ctr"])


def test_many_faults_are_an_error_that_names_rows(shop_log):
    log = shop_log.assign(new_scores="[0.5, 0.5]")
    with pytest.raises(
        banditlib.BanditError, match=r"on 12,000 of the 12,000 events.*fewer scores.*line 1 of DataFrame"
    ):
        report_of(log, policies=SCORES)


@pytest.mark.parametrize(("every", "code"), [(50, "unsupported_choices"), (4, "many_unsupported_choices")])
def test_choices_outside_the_pool_are_counted_and_named(shop_log, every, code):
    log = shop_log.assign(new_item=shop_log["new_item"].mask(shop_log.index % every == 3, "not on sale"))
    report = report_of(log, policies=CHOICE)
    assert report["policies"]["mine"]["choices"]["unsupported"] == 1 / every
    assert f"never have shown {1 / every:.1%} of the choices of mine" in finding(report, code)
    assert f"line 4 of DataFrame, line {4 + every} of" in finding(report, code)


def test_candidates_that_the_logger_never_shows_are_found_from_the_weights(shop_log):
    on_phone = shop_log["device"] == "phone"
    log = shop_log.assign(
        candidates=shop_log["candidates"] + "|new", new_item=shop_log["new_item"].mask(on_phone, "new")
    )
    report = report_of(log, policies=CHOICE)
    assert report["policies"]["mine"]["choices"]["outside_pool"] == 0
    assert report["policies"]["mine"]["choices"]["unsupported"] == pytest.approx(on_phone.mean(), abs=0.05)
    assert "never or hardly ever shows" in finding(report, "many_unsupported_choices")
    assert not report["verdict"]["supported"]


def test_an_ingested_log_serves_the_columns_that_it_kept(shop_log, tmp_path):
    shop_log.rename(columns={"new_item": "New Item"}).to_csv(tmp_path / "log.csv", index=False)
    for name, keep in (("all", "*"), ("some", ["device"])):
        banditlib.ingest(tmp_path / "log.csv", tmp_path / name, config={"table": {"keep": keep}}, engine="embedded")
    assert_part_is_right(report_of(tmp_path / "all", policies=POLICIES), shop_log)
    with pytest.raises(banditlib.BanditError, match=r"not kept the column 'new_item' \(it has kept device\)"):
        report_of(tmp_path / "some", policies=CHOICE)
    with pytest.raises(banditlib.BanditError, match=r'ingested with table.outcomes = \[\], not \["revenue"\]'):
        report_of(tmp_path / "all", policies=CHOICE, table={"outcomes": "revenue"})


def test_a_file_whose_choices_were_edited_is_refused(shop_log, tmp_path):
    file = tmp_path / "log.csv"
    shop_log.to_csv(file, index=False)
    first = report_of(file, tmp_path / "run", policies=CHOICE)
    os.utime(file, (0, 0))
    assert report_of(file, tmp_path / "run", policies=CHOICE) == first
    shop_log.assign(new_item=shop_log["item_id"]).to_csv(file, index=False)
    with pytest.raises(banditlib.BanditError, match="differs from the"):
        report_of(file, tmp_path / "run", policies=CHOICE)


def test_the_context_model_narrows_the_doubly_robust_interval(shop_log):
    """The reward here is mostly a function of the visit's context, which the model of means cannot see."""
    log = shop_log.assign(reward=shop_log["reward"] + 3.0 * shop_log["age"])
    truth = Shop().truth()["by-choice"] + 3.0 * 2
    widths = {}
    for model in ("means", "context"):
        report = report_of(log, policies=CHOICE, reward_model=model, table={"user_features": ["age", "device"]})
        found = report["policies"]["mine"]["estimates"]["dr"]
        assert found["ctr_low"] < truth < found["ctr_high"]
        widths[model] = found["ctr_high"] - found["ctr_low"]
    assert widths["context"] < 0.4 * widths["means"]


def test_the_reward_model_has_not_seen_the_event_that_it_predicts():
    """Each visit has a category of its own, so a model that had seen its reward would predict some of it."""
    count = 40
    log = pd.DataFrame({"timestamp": range(count), "user_id": range(count), "tag": [f"t{n}" for n in range(count)]})
    log = log.assign(item_id="a", candidates="a|b", propensity=0.5, new_item="a", reward=[0] * (count - 1) + [1])
    table = {"user_features": "tag", "max_categories": count}
    found = report_of(log, policies=CHOICE, reward_model="context", table=table)["policies"]["mine"]["estimates"]
    assert found["dr"]["ctr"] == found["ips"]["ctr"] == 2 / count


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"policies": {"mine": {"type": "fixed"}}}, "exactly one of choice, probability, scores and model"),
        ({"policies": {"fixed": {"choice": "a", "scores": "b"}}}, "exactly one of"),
        ({"policies": {"fixed": {"choice": "nowhere"}}}, "no column 'nowhere' .slices, a fixed policy or table.keep"),
        ({"reward_model": "context"}, "reads the user features, and the log has none"),
        ({"reward_model": "context", "doubly_robust": False}, "doubly_robust is false"),
    ],
)
def test_bad_settings_name_their_cause(shop_log, config, message):
    with pytest.raises(banditlib.BanditError, match=message):
        report_of(shop_log, **config)


def test_a_fixed_policy_cannot_be_served_and_does_not_hide_the_one_learner(shop_log):
    run = banditlib.replay(shop_log, config={"policies": CHOICE | {"ucb1": {}}, "learn_from": "all"}, engine="embedded")
    assert "ucb1" in repr(banditlib.load_model(run))
    with pytest.raises(banditlib.BanditError, match="mine is a fixed policy"):
        banditlib.load_model(run, "mine")
