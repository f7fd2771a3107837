"""A table that was restored is refused, and the same tables after a crash are not."""

import shutil

import pandas as pd
import pytest
from deltalake import DeltaTable

import banditlib
from banditlib.engines.opening import open_engine
from banditlib.store.local import LocalTables
from tests.live.traffic import visits
from tests.logs import assert_same_tables

CONFIG = {"policies": {"ucb1": {}}, "max_reject_share": 0.1, "engine": "embedded"}
TABLES = ("events", "items", "rejects", "segments", "user_state", "item_state", "metrics", "progress")


@pytest.fixture(scope="module")
def days(tmp_path_factory):
    """Each has new items and a reject, so that it commits to every table. No user or item comes again."""
    folder = tmp_path_factory.mktemp("days")
    for day in range(2):
        rows = pd.DataFrame(visits(200, first=200 * day)).astype(str).drop(columns="propensity")
        rows = rows.replace({"item-": f"item-{day}-", "user-": f"user-{day}-"}, regex=True)
        rows.loc[0, "reward"] = "?"
        rows.to_csv(folder / f"{day}.csv", index=False)
    return sorted(folder.iterdir())


@pytest.fixture(scope="module")
def whole(days, tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole")
    for day in days:
        banditlib.replay(day, folder, config=CONFIG)
    return folder


def restore_one_commit(run, name):
    table = DeltaTable(run / name)
    table.restore(table.version() - 1)


def assert_refused(run, resume):
    before = sorted(run.rglob("*.json"))
    with pytest.raises(banditlib.BanditError, match=r"was restored|does not hold"):
        resume()
    assert sorted(run.rglob("*.json")) == before


@pytest.mark.parametrize("name", TABLES)
def test_any_table_of_a_replay_restored_by_one_commit_is_refused(days, whole, tmp_path, name):
    run = shutil.copytree(whole, tmp_path / "run")
    restore_one_commit(run, name)
    assert_refused(run, lambda: banditlib.replay(days, run, config=CONFIG))


def test_progress_without_its_last_commit_is_refused(engine, days, whole, tmp_path):
    run = shutil.copytree(whole, tmp_path / "run")
    max((run / "progress" / "_delta_log").glob("*.json")).unlink()
    assert_refused(run, lambda: banditlib.replay(days, run, config=CONFIG, engine=engine))


def test_the_segments_of_an_ingested_log_restored_by_one_commit_are_refused(days, tmp_path):
    for day in days:
        banditlib.ingest(day, tmp_path, config=CONFIG)
    restore_one_commit(tmp_path, "segments")
    assert_refused(tmp_path, lambda: banditlib.ingest(days, tmp_path, config=CONFIG))


def test_all_tables_restored_together_resume_even_through_a_crash(days, whole, tmp_path, monkeypatch):
    run = shutil.copytree(whole, tmp_path / "run")
    for name in TABLES:
        restore_one_commit(run, name)
    append = LocalTables.append

    def fail_at_progress(tables, name, rows):
        if name == "progress":
            raise OSError("no room")
        append(tables, name, rows)

    monkeypatch.setattr(LocalTables, "append", fail_at_progress)
    with pytest.raises(OSError, match="no room"):
        banditlib.replay(days, run, config=CONFIG)
    monkeypatch.undo()
    banditlib.replay(days, run, config=CONFIG)
    assert_same_tables(run, whole)


def test_a_receipt_is_kept_on_another_file_system(spark, remote, tmp_path):
    with open_engine("spark") as runner, runner.sole_writer(remote) as tables:
        assert tables.read_file("_progress_receipt") == b""
        for content in (b"12", b"7"):
            tables.write_file("_progress_receipt", content)
            assert tables.read_file("_progress_receipt") == (tmp_path / "_progress_receipt").read_bytes() == content
