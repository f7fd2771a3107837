"""Each file in tests/data/exports is one clean log of 200 events, as some export would spoil it."""

import os
import shutil
from pathlib import Path

import pandas as pd
import pytest

import banditlib
from banditlib import BanditError
from banditlib.formats.table.spelling import Habits
from banditlib.ingestion.surveyor import Surveyor
from banditlib.ingestion.table import TableFormat

EXPORTS = Path(__file__).parents[1] / "data" / "exports"
CONFIG = {"policies": {"hlinucb": {}}}
MARCH = pd.Timestamp("2024-03-01", tz="UTC")


def replay(inputs, out=None, engine="embedded", **table):
    return banditlib.replay(inputs, out, config=CONFIG | {"table": table}, engine=engine)


def totals(run):
    report = banditlib.report(run)
    return report["events"], report["rejected"], pytest.approx(report["logged_ctr"])


def warning(run, words):
    (found,) = [sentence for sentence in banditlib.report(run)["warnings"] if words in sentence]
    return found


def test_overlapping_exports_count_once_together_and_one_after_the_other(engine, tmp_path):
    together = replay(EXPORTS / "overlap", engine=engine)
    replay(EXPORTS / "overlap" / "morning.csv", tmp_path, engine)
    in_turn = replay(EXPORTS / "overlap" / "afternoon.csv", tmp_path, engine)
    for run in (together, in_turn):
        assert totals(run) == (200, 40, 0.2)
        assert sorted(run.rejects["detail"]) == sorted(f"e{number}" for number in range(80, 120))
        assert "40 times" in warning(run, "counted once")
    assert together.events["timestamp"].equals(in_turn.events["timestamp"])


def test_a_second_download_adds_nothing_and_the_log_goes_on(tmp_path):
    folder, out = tmp_path / "in", tmp_path / "run"
    folder.mkdir()
    shutil.copy(EXPORTS / "overlap" / "morning.csv", folder)
    replay(folder, out)
    shutil.copy(folder / "morning.csv", folder / "morning (1).csv")
    assert totals(replay(folder, out)) == (120, 120, 0.2)
    shutil.copy(EXPORTS / "overlap" / "afternoon.csv", folder)
    assert totals(replay(folder, out)) == (200, 160, 0.2)

    for file in folder.iterdir():  # Touched files are read again, and must give the events that they gave.
        os.utime(file, (0, 0))
    assert totals(replay(folder, out)) == (200, 160, 0.2)


@pytest.mark.parametrize("in_turn", [False, True])
def test_a_copy_without_event_ids_is_left_out_and_named(tmp_path, in_turn):
    if in_turn:
        replay(EXPORTS / "copy" / "clicks.csv", tmp_path)
    run = replay(EXPORTS / "copy", tmp_path)
    assert totals(run) == (200, 200, 0.2)
    assert "clicks (1).csv repeats clicks.csv" in warning(run, "same rows")
    assert not any("identical" in sentence for sentence in banditlib.report(run)["warnings"])


def test_rows_that_a_join_repeated_count_once():
    run = replay(EXPORTS / "repeated-clicks.csv")
    assert totals(run) == (200, 40, 0.2)
    assert run.rejects.sort_values("line")["text"].iloc[0] == "e0,1709251200,1,101,1,0.25"


def test_without_event_ids_repeated_rows_are_kept_with_a_warning():
    run = replay(EXPORTS / "repeated-clicks.csv", event_id="")
    assert totals(run) == (240, 0, 80 / 240)
    assert "40 times" in warning(run, "identical")


def test_ids_that_passed_through_floats_are_the_same_ids(tmp_path):
    run = replay(EXPORTS / "float-ids", tmp_path)
    assert totals(run) == (400, 0, 0.2)
    assert sorted(run.item_state["item_id"]) == ["101", "102", "103", "104"]
    assert sorted(run.user_state["user_id"]) == list("1234567")


def test_serving_knows_an_id_in_each_spelling(spark, tmp_path):
    replay(EXPORTS / "float-ids", tmp_path)
    model = banditlib.load_model(tmp_path, exploration=0)
    known = model.rank("3", ["101", "104"], k=2)
    assert known.scores != model.rank("3", ["new", "newer"], k=2).scores
    for user, candidates in [(3, [101, 104]), (3.0, [101.0, 104.0]), ("3.0", ["101.0", "104.0"])]:
        decision = model.rank(user, candidates, k=2)
        assert decision.scores == known.scores
        assert (decision.record["user_id"], decision.record["candidates"]) == ("3", ["101", "104"])
    frame = spark.createDataFrame([("3.0", ["101.0", "104.0"])], "user_id string, candidates array<string>")
    assert sorted(banditlib.score_frame(tmp_path, frame).first().scores) == pytest.approx(sorted(known.scores))


def test_an_anonymous_visitor_is_served_and_the_record_is_read_back_as_one(tmp_path):
    replay(EXPORTS / "null-users.csv", tmp_path)
    records = [banditlib.load_model(tmp_path).rank(user, [101, 104]).record for user in (None, 1)]
    assert replay(pd.DataFrame(records)).events["user_id"].isna().tolist() == [True, False]


def test_a_time_far_in_the_future_is_rejected_and_the_next_day_can_follow(tmp_path):
    replay(EXPORTS / "future-time" / "day1.csv", tmp_path)
    run = replay(EXPORTS / "future-time", tmp_path)
    assert totals(run) == (399, 1, 79 / 399)
    assert run.rejects["line"].tolist() == [52]
    assert "future" in run.rejects["reason"][0]


def test_even_a_small_file_may_have_one_stray_time():
    assert totals(replay(pd.read_csv(EXPORTS / "future-time" / "day1.csv")[20:60]))[:2] == (39, 1)


def test_compact_times_are_dates():
    run = replay(EXPORTS / "compact-hours.csv")
    assert run.events["timestamp"].tolist() == [MARCH + pd.Timedelta(hours=minute // 60) for minute in range(200)]
    assert replay(EXPORTS / "compact-hours.csv", time_format="s").events["timestamp"][0].year == 2034


def test_a_log_that_counted_compact_times_from_1970_goes_on_counting(tmp_path, monkeypatch):
    rows = pd.read_csv(EXPORTS / "compact-hours.csv")
    with monkeypatch.context() as first_release:
        first_release.setattr(Surveyor, "_stored_habits", lambda _: Habits(counts_seconds=True))
        fit = TableFormat.fit
        first_release.setattr(TableFormat, "fit", lambda *given: fit(*given).model_copy(update={"whole_ids": None}))
        replay(rows[:120], tmp_path)
    assert replay(rows[120:], tmp_path).events["timestamp"].dt.year.tolist() == [2034] * 200


def test_rounded_times_are_an_error():
    with pytest.raises(BanditError, match="digits were lost"):
        replay(EXPORTS / "rounded-times.csv")


def test_rounded_times_that_lost_their_exponent_too_get_a_warning():
    assert "200 times" in warning(replay(pd.read_csv(EXPORTS / "rounded-times.csv")), "may have rounded")


@pytest.mark.parametrize("table", [{}, {"decimal": ","}])
def test_thousands_marks_beside_decimal_commas(table):
    assert totals(replay(EXPORTS / "thousands.csv", **table)) == (200, 0, 537.5)


def test_visitors_without_an_id_are_evaluated_and_no_user(engine, tmp_path):
    run = replay(EXPORTS / "null-users.csv", tmp_path, engine)
    assert totals(run) == (200, 0, 0.2)
    assert (len(run.user_state), run.user_state["events"].sum()) == (4, 113)
    assert run.events["user_id"].isna().sum() == 87
    assert run.item_state["updates"].sum() > run.user_state["updates"].sum()
    assert "87 times" in warning(run, "without a user id")
    assert totals(replay(EXPORTS / "float-ids" / "day2.csv", tmp_path, engine))[0] == 400


def test_a_propensity_just_above_one_is_one():
    run = replay(EXPORTS / "propensity-rounding.csv")
    assert totals(run) == (200, 0, 0.2)
    assert run.events["propensity"].max() == 1.0


def test_a_reward_that_outweighs_the_rest_is_kept_and_its_line_named():
    run = replay(EXPORTS / "outlier.csv")
    assert totals(run) == (200, 0, 649.7)
    assert "129,900 on line 153 of outlier.csv" in warning(run, "outweigh")


@pytest.mark.parametrize("others", [[20, 35, 12], []])
def test_a_reward_outweighs_the_rest_however_few_they_are(others):
    rows = pd.DataFrame({"timestamp": 1, "item_id": "a", "reward": [0, 129_900, *others]})
    assert "129,900 on line 2" in warning(replay(rows), "outweigh")


def test_a_reward_that_outweighs_only_its_own_file_is_no_finding(tmp_path):
    replay(EXPORTS / "outlier.csv", tmp_path)
    later = pd.DataFrame({"timestamp": range(1_709_400_000, 1_709_400_500), "user_id": 1, "item_id": 101})
    run = replay(later.assign(reward=1000), tmp_path)
    assert "dominant_rewards" not in [finding["code"] for finding in banditlib.report(run)["findings"]]


def test_a_log_without_exploration_names_no_winner():
    config = {"policies": {"hlinucb": {}, "random": {}}}
    report = banditlib.report(banditlib.replay(EXPORTS / "no-exploration.csv", config=config, engine="embedded"))
    assert (report["events"], report["verdict"]) == (200, {"supported": False, "winner": None})
    assert "cannot judge other policies" in " ".join(report["warnings"])


@pytest.mark.parametrize("indent", [None, 2])
def test_a_json_array_is_read_like_its_rows(tmp_path, indent):
    file = tmp_path / "clicks.json"
    pd.read_csv(EXPORTS / "repeated-clicks.csv").to_json(file, orient="records", indent=indent)
    assert totals(replay(file)) == (200, 40, 0.2)
    file.write_text(file.read_text()[:-5])
    with pytest.raises(BanditError, match="starts as one JSON array, but is not one"):
        replay(file)


def test_nested_keys_are_columns():
    names = {"item_id": "action.id", "propensity": "action.probability", "user_features": ["context.plan"]}
    run = replay(EXPORTS / "nested.jsonl", **names)
    assert totals(run) == (200, 0, 0.2)
    assert run.events["item_id"][:2].tolist() == ["101", "102"]
    assert run.events["context"][1].tolist() == [1, 0, 1]
    with pytest.raises(BanditError, match=r"no column 'action\.item'.*'action\.id'"):
        replay(EXPORTS / "nested.jsonl", item_id="action.item")
