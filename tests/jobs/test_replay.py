import gzip
import shutil

import pandas as pd
import pytest

import banditlib
from banditlib.config import load_config
from banditlib.engines.opening import open_engine
from banditlib.engines.spark import engine as spark_engine
from banditlib.engines.spark import learning
from banditlib.store.local import LocalTables
from tests.formats.test_table import clicks
from tests.jobs.conftest import CONFIG
from tests.logs import ORDER, assert_same_rows, assert_same_tables, replay_in_process, stored


def test_a_stored_run_equals_the_in_process_engine_to_the_bit(unbroken, days):
    local, _ = replay_in_process(days, load_config(CONFIG))
    assert stored(unbroken, "metrics").equals(local.metrics.sort_by([(name, "ascending") for name in ORDER["metrics"]]))
    for table, key, records in (("user_state", "user_id", local.users), ("item_state", "item_id", local.items)):
        found = {(row["policy"], row[key]): row["state"] for row in stored(unbroken, table).to_pylist()}
        assert found == {(label, id_): one.tobytes() for label in local.labels for id_, one in records(label).items()}


def test_both_engines_write_the_same_rows_for_a_yahoo_log(spark, unbroken, days, tmp_path):
    run = tmp_path / unbroken.name
    banditlib.replay(days[0].parent, run, config=CONFIG | {"tasks": 2}, engine="spark")
    assert_same_rows(run, unbroken)


def test_both_engines_write_the_same_rows_for_a_table(spark, tmp_path):
    rows = clicks(900).astype({"age": object})
    rows.loc[5, "age"] = "old"
    (tmp_path / "in").mkdir()
    rows[:300].to_csv(tmp_path / "in" / "at 00:00.csv", index=False)
    rows[300:600].to_parquet(tmp_path / "in" / "b.parquet")
    config = {"table": {"user_features": ["age", "device"]}, "policies": {"ucb1": {}}, "window": 100, "tasks": 2}
    for engine in ("embedded", "spark"):
        banditlib.replay([tmp_path / "in", rows[600:]], tmp_path / engine, config=config, engine=engine)
    assert stored(tmp_path / "spark", "segments")["events"].to_pylist() == [299, 300, 300]
    assert_same_rows(tmp_path / "spark", tmp_path / "embedded")


def test_either_engine_resumes_the_others_run(spark, unbroken, days, tmp_path):
    for day, engine in zip(days, ["embedded", "spark", "embedded"], strict=True):
        banditlib.replay(day, tmp_path, config=CONFIG, engine=engine)
    assert_same_tables(tmp_path, unbroken)


def test_one_file_at_a_time_on_two_tasks_with_a_crash_before_each_commit(engine, unbroken, days, tmp_path, monkeypatch):
    config = CONFIG | {"engine": engine, "tasks": 2}
    banditlib.replay(days[0], tmp_path, config=config)
    append, failing = LocalTables.append, ["events", "items", "segments", "user_state", "item_state", "progress"]

    def fail_once(tables, name, rows):
        if failing[:1] == [name]:
            raise OSError(f"no room for {failing.pop(0)}")
        append(tables, name, rows)

    monkeypatch.setattr(LocalTables, "append", fail_once)
    for name in list(failing):
        with pytest.raises(OSError, match=f"no room for {name}"):
            banditlib.replay(days[1], tmp_path, config=config)
        assert banditlib.report(tmp_path)["events"] == 3_000
    banditlib.replay(days, tmp_path, config=config)
    assert_same_tables(tmp_path, unbroken)
    assert sum(stored(tmp_path, "events")["events"].to_pylist()) == 9_000
    assert not (tmp_path / "_staging").exists()


def test_upkeep_after_every_commit_changes_no_row(engine, unbroken, days, tmp_path):
    config = CONFIG | {"engine": engine, "upkeep_commits": 1, "keep_seconds": 0}
    for day in days:
        banditlib.replay(day, tmp_path / "run", config=config)
    assert_same_tables(tmp_path / "run", unbroken)
    assert [len(list((tmp_path / "run" / name).glob("*.parquet"))) for name in ("events", "metrics")] == [1, 1]
    banditlib.replay(tmp_path / "run", tmp_path / "again", config=config | {"commit_events": 1})
    assert_same_tables(tmp_path / "again", unbroken)


@pytest.mark.parametrize("through_driver", [2**28, 0], ids=["copies", "filtered scan"])
@pytest.mark.long
def test_scanning_the_stored_users_equals_looking_them_up(spark, unbroken, days, tmp_path, monkeypatch, through_driver):
    """Other file systems are scanned: all users, or with a filter if the batch may touch few."""
    few_users, scanned, dealt_rows = iter([False, False, True]), [], learning._dealt_rows

    def scan(session, work):
        scanned.append(bool(work.user_bytes))
        return dealt_rows(session, work._replace(few_users=next(few_users)))

    monkeypatch.setattr(learning.FileInput, "of", lambda work: None)
    monkeypatch.setattr(learning, "_dealt_rows", scan)
    monkeypatch.setattr(learning, "_LOOKED_UP_BYTES", through_driver)
    monkeypatch.setattr(spark_engine, "DRIVER_STATE_ROWS", 0)  # Executors also drop the replaced rows.
    banditlib.replay(unbroken, tmp_path, config=CONFIG | {"commit_events": 1, "tasks": 2})
    assert scanned == [False, True, True]
    assert_same_tables(tmp_path, unbroken)


@pytest.mark.long
def test_a_log_is_ingested_from_another_file_system(remote, unbroken, days, tmp_path):
    shutil.copytree(days[0].parent, tmp_path / "days")
    totals = banditlib.ingest(f"{remote}/days/*.gz", tmp_path / "log", config=CONFIG)
    assert totals == {"events": 9_000, "rejected": 0, "segments": 3}
    banditlib.replay(tmp_path / "log", tmp_path / "run", config=CONFIG)
    assert_same_tables(tmp_path / "run", unbroken)
    with pytest.raises(banditlib.BanditError, match="ingested with clusters = 12, not 40"):
        banditlib.replay(tmp_path / "log", tmp_path / "other", overrides={"clusters": 40})


def test_the_same_events_again_change_nothing_even_gunzipped(engine, unbroken, days, tmp_path):
    (tmp_path / days[0].stem).write_bytes(gzip.decompress(days[0].read_bytes()))
    before = sorted(unbroken.rglob("*.json"))
    banditlib.replay([tmp_path, *days[1:]], unbroken, config=CONFIG, engine=engine)
    assert sorted(unbroken.rglob("*.json")) == before


def test_a_local_run_has_one_writer(runner, engine, days, tmp_path):
    with runner.sole_writer(str(tmp_path)), pytest.raises(banditlib.BanditError, match="another job is writing"):
        banditlib.replay(days, tmp_path, engine=engine)


@pytest.mark.long
def test_spark_resumes_a_run_on_another_file_system_as_its_one_writer(remote, spark, unbroken, days, tmp_path):
    banditlib.replay(days[0], tmp_path / "run", config=CONFIG, engine="embedded")
    with (
        open_engine("spark") as runner,
        runner.sole_writer(f"{remote}/run"),
        pytest.raises(banditlib.BanditError, match="another job is writing"),
    ):
        banditlib.replay(days, f"{remote}/run", config=CONFIG)

    run = banditlib.replay(days[:2], f"{remote}/run", config=CONFIG | {"tasks": 2})

    assert repr(run) == f"<Run at {remote}/run>"
    assert banditlib.read_events(run, spark).count() == 6_000
    banditlib.replay(days, tmp_path / "run", config=CONFIG, engine="embedded")
    assert_same_tables(tmp_path / "run", unbroken)


def test_copied_items_fade_from_the_start_whatever_the_commits(engine, tmp_path):
    """The item `late` comes with the model, and the log first mentions it in its second file."""
    for name, first, items in (("source", 0, ["early", "late"]), ("1", 100, ["early"]), ("2", 200, ["late"])):
        rows = [f"{1_700_000_000 + 60 * (first + n)},u{n % 3},{items[n % len(items)]},{n % 2}" for n in range(40)]
        (tmp_path / f"{name}.csv").write_text("\n".join(["timestamp,user_id,item_id,reward", *rows]))
    config = {"policies": {"ucb1": {}}, "half_life_hours": 1, "learn_from": "all", "window": 10, "engine": engine}
    banditlib.replay(tmp_path / "source.csv", tmp_path / "source", config=config)
    config["start_from"] = str(tmp_path / "source")
    for file in ("1.csv", "2.csv"):
        banditlib.replay(tmp_path / file, tmp_path / "apart", config=config)
    banditlib.replay(tmp_path / "apart", tmp_path / "together", config=config)
    assert_same_tables(tmp_path / "apart", tmp_path / "together")


def test_a_run_of_several_policies_resumes_after_anonymous_visits(tmp_path):
    rows = pd.DataFrame({"timestamp": range(40), "user_id": ["u", None] * 20, "item_id": "a", "reward": 1})
    config = {"policies": {"ucb1": {}, "random": {}}, "engine": "embedded"}
    banditlib.replay(rows[:20], tmp_path, config=config)
    assert len(banditlib.replay([rows[:20], rows[20:]], tmp_path, config=config).events) == 40


def test_blocks_by_bucket_give_what_whole_chunks_do(days, unbroken, engine, tmp_path, monkeypatch):
    monkeypatch.setattr("banditlib.ingestion.parts._LEAST_SPLIT_VALUES", 0)
    banditlib.ingest(days[0].parent, tmp_path / "log", config=CONFIG, engine="embedded")

    banditlib.replay(tmp_path / "log", tmp_path / "run", config=CONFIG | {"tasks": 2}, engine=engine)

    assert set(stored(unbroken, "events")["bucket"].to_pylist()) == {-1}
    assert set(stored(tmp_path / "log", "events")["bucket"].to_pylist()) == set(range(CONFIG["clusters"]))
    assert_same_tables(tmp_path / "run", unbroken)
