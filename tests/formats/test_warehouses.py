"""Exports of warehouses and trackers. Each has the events of `clean.csv`."""

import csv

import pandas as pd
import pytest

import banditlib
from banditlib.core.markers import DUPLICATE_ROW
from tests.worlds import DATA

EXPORTS = DATA / "warehouses"
FACTS = ["timestamp", "user_id", "item_id", "reward", "propensity"]


def replayed(log, items=None, **table):
    config = {"policies": {"random": {}}, "table": table}
    return banditlib.replay(EXPORTS / log, items=items and EXPORTS / items, config=config, engine="embedded")


@pytest.fixture(scope="module")
def clean():
    return replayed("clean.csv").events[FACTS]


@pytest.mark.parametrize("name", ["stray-quotes.tsv", "spark-escapes.csv", "postgres.csv", "omitted-nulls"])
def test_an_export_gives_the_clean_events(clean, name):
    run = replayed(name)
    assert run.events[FACTS].equals(clean) and run.rejects.empty


@pytest.mark.parametrize("delimiter", [",", "\t"])
@pytest.mark.parametrize("rows", [[30], [30, 31], [30, 150], [10, 60, 198]])
def test_stray_quotes_lose_no_row(clean, tmp_path, delimiter, rows):
    log = pd.read_csv(EXPORTS / "clean.csv")
    queries = dict(zip(rows, ['"pine shelf', 'screen 24"', '"oak'], strict=False))
    log.insert(1, "query", [queries.get(row, "lamp") for row in log.index])
    log.to_csv(tmp_path / "log.csv", sep=delimiter, index=False, quoting=csv.QUOTE_NONE, quotechar="'")
    assert replayed(tmp_path / "log.csv").events[FACTS].equals(clean)


@pytest.mark.parametrize(
    "value", ["C:\\dir\\", 'say "hi", twice', '{"a": "b\\"c"}', "two\nlines, with, commas", "\\N\\x"]
)
def test_values_that_are_quoted_as_usual_keep_their_text(tmp_path, value):
    log = pd.read_csv(EXPORTS / "clean.csv")[:8].assign(user_id=value, note=value)
    log.to_csv(tmp_path / "log.csv", index=False, quoting=csv.QUOTE_NONNUMERIC)
    assert replayed(tmp_path / "log.csv").events["user_id"].tolist() == [value] * 8


def test_sparks_escapes_are_read_as_quotes():
    run = banditlib.replay(EXPORTS / "spark-escapes.csv", config={"policies": {"random": {}}, "slices": ["meta"]})
    assert list(banditlib.report(run)["slices"]["meta"]) == ['{"k":"v","n":1}']


def test_an_array_of_postgres_is_a_list_of_numbers():
    run = replayed("postgres.csv", user_features=["taste"])
    first_numbers = pd.read_csv(EXPORTS / "postgres.csv")["taste"].str[1:4].astype(float)
    assert run.features["feature"].tolist() == ["taste", "taste"]
    assert run.events["context"].str[1].corr(first_numbers) == pytest.approx(1)


def test_a_value_means_the_same_in_a_request(tmp_path):
    log = pd.read_csv(EXPORTS / "clean.csv")
    log = log.assign(member=["t", "f"] * 100, sex=["f", "f", "f", "m"] * 50, system=["iOS", "Android"] * 100)
    log.to_csv(tmp_path / "log.csv", index=False)
    config = {
        "policies": {"linucb-disjoint": {}},
        "learn_from": "all",
        "table": {"user_features": ["member", "sex", "system"]},
    }
    run = banditlib.replay(tmp_path / "log.csv", config=config)
    assert run.features["category"].fillna("").tolist() == ["", "f", "m", "Android", "iOS"]
    spellings = [("t", "iOS"), (True, "ios"), (False, "ios")]
    model = banditlib.load_model(run)
    logged, same, other = (
        model.rank("1", ["101"], features={"member": member, "sex": "f", "system": system}).scores
        for member, system in spellings
    )
    assert logged == same != other


def test_days_since_1970_are_not_taken_for_seconds():
    with pytest.raises(banditlib.BanditError, match=r'time_format to "s" or "days"'):
        replayed("epoch-days.csv")
    assert replayed("epoch-days.csv", time_format="days").events["timestamp"][0] == pd.Timestamp("2024-03-01", tz="UTC")


def test_a_feature_that_json_left_out_is_missing_unless_no_row_has_it(clean):
    run = replayed("omitted-nulls", user_features=["age"])
    assert run.events[FACTS].equals(clean)
    assert any("age (seen 100 times)" in text for text in banditlib.report(run)["warnings"])
    with pytest.raises(banditlib.BanditError, match=r"has no column 'aeg'.*'age'"):
        replayed("omitted-nulls", user_features=["aeg"])


def item_features(items):
    run = replayed("clean.csv", items)
    return dict(zip(run.item_state["item_id"], map(list, run.item_state["features"]), strict=True))


def test_a_total_under_the_items_is_no_item(tmp_path, caplog):
    rows = pd.read_csv(EXPORTS / "items-total.csv")
    rows[:-1].to_csv(tmp_path / "items.csv", index=False)
    assert item_features("items-total.csv") == item_features(tmp_path / "items.csv")
    assert "'Total', adds up the others" in caplog.text
    rows.replace({"price": {100: 7}}).to_csv(tmp_path / "items.csv", index=False)
    assert "Total" in item_features(tmp_path / "items.csv")


@pytest.mark.parametrize("pattern", ["%Y-%m-%d", "%m/%d/%Y", "%d %b %Y", "%Y-%m-%dT%H:%M:%SZ"])
def test_dates_of_items_are_numbers_in_any_spelling(tmp_path, pattern):
    rows = pd.read_csv(EXPORTS / "items-dates.csv")
    rows["added"] = pd.to_datetime(rows["added"], dayfirst=True).dt.strftime(pattern)
    rows.to_csv(tmp_path / "items.csv", index=False)
    found = item_features(tmp_path / "items.csv")
    assert found == item_features("items-dates.csv")
    assert found["101"][1] < found["102"][1] < found["103"][1] < found["104"][1]


def test_clicks_that_were_sent_again_count_once(clean):
    run = replayed("resent-clicks.csv")
    assert run.events[FACTS].equals(clean)
    assert run.rejects["reason"].tolist() == [DUPLICATE_ROW] * 20


@pytest.mark.parametrize(("gap", "user", "events"), [(2, 4, 200), (3_600, 4, 200), (3_601, 4, 201), (2, 5, 201)])
def test_a_later_file_may_repeat_the_last_row_of_the_log(tmp_path, gap, user, events):
    last = pd.read_csv(EXPORTS / "clean.csv")[-1:]
    last.assign(timestamp=last["timestamp"] + gap, user_id=user).to_csv(tmp_path / "later.csv", index=False)
    files = [EXPORTS / "clean.csv", tmp_path / "later.csv"]
    together = banditlib.ingest(files, tmp_path / "together", engine="embedded")
    *_, in_turn = (banditlib.ingest(file, tmp_path / "in-turn", engine="embedded") for file in files)
    assert together["events"] == in_turn["events"] == events


def test_a_sampled_log_has_the_whole_logs_ctr():
    summary = banditlib.report(replayed("sampled.csv", weight="weight"))
    assert (summary["events"], summary["evaluated"], summary["logged_ctr"]) == (80, 200, pytest.approx(0.2))


@pytest.mark.parametrize(("name", "times"), [("decisions.dsjson", FACTS[:1]), ("decisions.vw", [])])
def test_vowpal_wabbits_logs_give_the_clean_events_and_their_features(clean, name, times):
    run, facts = replayed(name), [*times, "item_id", "reward", "propensity"]
    assert run.events[facts].equals(clean[facts]) and run.rejects.empty
    assert run.events["candidates"][0].tolist() == ["101", "102", "103", "104"]
    features = run.features[["side", "feature"]].drop_duplicates()
    assert features.to_numpy().tolist() == [["user", "plan"], ["candidate", "price"]]
    assert not any("does not use" in text for text in banditlib.report(run)["warnings"])
