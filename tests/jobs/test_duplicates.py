"""However a log is cut, copied and repeated, its events are the same."""

import os
import uuid

import numpy as np
import pandas as pd
import pytest

import banditlib
from banditlib import BanditError
from banditlib.formats.records import REJECT_TEXT_LENGTH
from banditlib.formats.table import order
from banditlib.ingestion import surveyor, table_sources
from tests.logs import assert_same_tables

CONFIG = {"window": 150, "table": {"user_features": ["age"]}, "policies": {"hlinucb": {}}}
KEY = ["event_id", "item_id", "timestamp"]


def log(count=600, seed=0):
    """Pages of one or two items, about four of them in each second."""
    rng = np.random.default_rng(seed)
    page = np.arange(count) * 2 // 3
    rows = {
        "event_id": [f"{rng_id:x}" for rng_id in rng.integers(2**60, size=count)[page]],
        "timestamp": 1_709_251_200 + page // 4,
        "user_id": rng.integers(9, size=count)[page],
        "item_id": (rng.integers(4, size=count)[page] + np.arange(count)) % 4,
        "reward": rng.integers(2, size=count),
        "age": rng.integers(18, 80, count),
    }
    return pd.DataFrame(rows)


def write_overlapping(rows, folder, rng):
    """Neighbours share one row or more. Each file has its rows shuffled and some repeated, and a random name."""
    folder.mkdir()
    cuts = np.sort(rng.choice(np.arange(1, len(rows) - 1), rng.integers(1, 5), replace=False))
    written = 0
    for start, stop in zip([0, *cuts], [*cuts, len(rows)], strict=True):
        part = rows[start : stop + rng.choice([1, 1, 7, 200])]
        part = pd.concat([part, part.sample(frac=rng.choice([0, 0.1, 2]), replace=True, random_state=rng)])
        part = part.sample(frac=1, random_state=rng)
        name, kind = folder / f"{rng.integers(10**9)}", rng.integers(3)
        if kind == 0:
            part.to_csv(f"{name}.csv", index=False)
        elif kind == 1:
            part.to_json(f"{name}.jsonl", orient="records", lines=True)
        else:
            part.to_parquet(f"{name}.parquet")
        written += len(part)
    return written


@pytest.fixture
def many_tasks(monkeypatch):
    monkeypatch.setattr(order, "RANGE_ROWS", 256)
    monkeypatch.setattr(surveyor, "_GROUP_BYTES", 2**13)
    monkeypatch.setattr(table_sources, "BRIEF_BYTES", 0)


def assert_cutting_changes_nothing(folder, seed, engine):
    rows = log(seed=seed)
    whole = banditlib.replay(rows, config=CONFIG, engine="embedded")
    written = write_overlapping(rows, folder / "in", np.random.default_rng(seed))

    cut = banditlib.replay(folder / "in" / "*", config=CONFIG, engine=engine)

    assert_same_tables(cut.path, whole.path)
    found, expected = banditlib.report(cut), banditlib.report(whole)
    assert found["policies"] == expected["policies"]
    assert (found["events"], found["rejected"]) == (len(rows), written - len(rows))


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.long
def test_cutting_shuffling_and_repeating_change_no_estimate(many_tasks, tmp_path, seed):
    assert_cutting_changes_nothing(tmp_path, seed, "embedded")


def test_nor_do_they_on_spark(spark, many_tasks, tmp_path):
    assert_cutting_changes_nothing(tmp_path, 12, "spark")


@pytest.mark.parametrize("seed", range(3))
def test_exports_given_one_by_one_keep_what_pandas_would(many_tasks, tmp_path, seed):
    rows, rng = log(seed=seed), np.random.default_rng(seed)
    seconds = rows["timestamp"] - rows["timestamp"][0]
    given = []
    for end in (20, 21, 60, 60, 200):  # Each goes some way back, as far as the start.
        given.append(rows[(seconds <= end) & (seconds >= rng.integers(20))] if given else rows[seconds <= end])
        totals = banditlib.ingest(given[-1], tmp_path / "log", config=CONFIG, engine="embedded")
        assert totals["events"] == len(pd.concat(given).drop_duplicates(KEY))
    assert totals["events"] == len(rows)


@pytest.mark.long
def test_a_log_on_another_file_system_knows_its_events_again(remote):
    rows = log(120)
    banditlib.ingest(rows[:90], f"{remote}/log", config=CONFIG)
    assert banditlib.ingest(rows[50:], f"{remote}/log", config=CONFIG) == {"events": 120, "rejected": 40, "segments": 2}


def test_the_highest_reward_of_an_event_counts_and_the_conflict_is_said():
    rows = log().assign(reward=0)
    run = banditlib.replay(pd.concat([rows, rows[:5].assign(reward=1), rows[:9]]), config=CONFIG, engine="embedded")
    assert (len(run.events), run.events["reward"].sum()) == (600, 5)
    assert any("differ in" in one and "10 times" in one for one in banditlib.report(run)["warnings"])


def codes(run):
    return {finding["code"] for finding in banditlib.report(run)["findings"]}


@pytest.mark.parametrize("column", [{"propensity": 0.5}, {"age": 7}])
def test_which_of_two_differing_rows_counts_does_not_depend_on_their_order(column):
    rows = log().assign(propensity=0.25)
    both = pd.concat([rows, rows.assign(**column)])
    runs = [banditlib.replay(given, config=CONFIG, engine="embedded") for given in (both, both[::-1])]
    assert_same_tables(runs[0].path, runs[1].path)
    assert "many_conflicts" in codes(runs[0])


def test_a_column_that_many_users_share_is_no_event_id_unless_it_is_named():
    rows = log().assign(event_id=0)
    run = banditlib.replay(rows, config=CONFIG, engine="embedded")
    assert (len(run.events), "not_event_ids" in codes(run)) == (600, True)
    named = banditlib.replay(rows, config=CONFIG, overrides={"table.event_id": "event_id"}, engine="embedded")
    assert len(named.events) == len(rows.drop_duplicates(KEY))


@pytest.mark.parametrize("stored_as", [lambda id_: id_, lambda id_: id_.bytes])
def test_a_uuid_is_one_id_in_every_type(tmp_path, stored_as):
    rows = log(60).assign(event_id=[uuid.UUID(int=2**127 + number) for number in range(60)])
    rows[:40].to_csv(tmp_path / "first.csv")
    later = rows[20:].assign(event_id=rows["event_id"].map(stored_as))
    banditlib.ingest(tmp_path / "first.csv", tmp_path / "log", config=CONFIG, engine="embedded")
    assert banditlib.ingest(later, tmp_path / "log", config=CONFIG, engine="embedded")["events"] == 60


@pytest.mark.parametrize("share_with_ids", [0, 0.9])
@pytest.mark.parametrize("in_turn", [False, True])
def test_a_copy_is_left_out_also_after_a_sync_has_touched_it(tmp_path, share_with_ids, in_turn):
    rows = log(100)
    rows["event_id"] = rows["event_id"].where(rows.index < 100 * share_with_ids)
    for name in ("a.csv", "a (1).csv"):
        rows.to_csv(tmp_path / name)
        if in_turn:
            banditlib.replay(tmp_path / "*.csv", tmp_path / "run", config=CONFIG, engine="embedded")
    for moment in (1, 2):
        run = banditlib.replay(tmp_path / "*.csv", tmp_path / "run", config=CONFIG, engine="embedded")
        assert (len(run.events), "copied_file" in codes(run)) == (100, True)
        assert ("some_without_ids" in codes(run)) == bool(share_with_ids)
        for file in tmp_path.glob("*.csv"):
            os.utime(file, (moment, moment))


def test_rows_with_no_usable_id_are_never_duplicates_of_each_other():
    rows = log(8).assign(timestamp=1, item_id=1, event_id=["NULL", "NULL", None, None, "", "", "1.2E+18", "1.2E+18"])
    assert len(banditlib.replay(rows, config=CONFIG, engine="embedded").events) == 8


def test_a_new_event_within_what_is_stored_is_still_refused(tmp_path):
    rows = log()
    banditlib.ingest(rows[:300].drop(100), tmp_path, config=CONFIG, engine="embedded")
    with pytest.raises(BanditError, match="is older than"):
        banditlib.ingest(rows, tmp_path, config=CONFIG, engine="embedded")


def test_duplicates_do_not_hide_bad_rows_or_count_as_them(tmp_path):
    rows = log().astype({"reward": object})
    rows.loc[:29, "reward"] = "oops"
    with pytest.raises(BanditError, match=r"30 of the 1,170 lines read are bad.*reward"):
        banditlib.ingest(pd.concat([rows, rows[30:]]), tmp_path, config=CONFIG, engine="embedded")


def test_a_repeated_row_is_kept_in_rejects_with_its_line_and_text(tmp_path):
    lines = log(20).assign(note="café").to_csv(index=False).splitlines()
    long_line = lines[9] + "é" * REJECT_TEXT_LENGTH
    file = tmp_path / "log.csv"
    file.write_text("\n".join([*lines, lines[3], "", long_line]), encoding="utf-8")
    rejects = banditlib.replay(file, config=CONFIG, engine="embedded").rejects
    assert rejects["line"].tolist() == [22, 24]
    assert rejects["text"].tolist() == [lines[3], long_line[:REJECT_TEXT_LENGTH]]


def test_counters_as_event_ids_keep_the_order_of_the_file():
    rows = log(30).assign(timestamp=1, event_id=[f"e{number}" for number in range(30)], reward=range(30))
    assert banditlib.replay(rows, config=CONFIG, engine="embedded").events["reward"].tolist() == list(range(30))
