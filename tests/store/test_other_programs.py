"""Our tables beside other writers of Delta: `deltalake` and Spark."""

import errno
import os
import time
from pathlib import Path

import pyarrow as pa
import pytest
from deltalake import DeltaTable, write_deltalake

import banditlib
from banditlib import BanditError
from banditlib.engines.opening import open_engine
from banditlib.store import table_rules
from banditlib.store.local import LocalTables
from banditlib.store.storage import Disk
from tests.live.versions import served
from tests.logs import assert_same_tables
from tests.store.test_local import held, segments

DAY = 86_400
CHANGES = {
    "append": (lambda tables: tables.append("table", segments(4)), [0, 1, 2, 3, 4]),
    "merge": (lambda tables: tables.merge_small_files("table"), [0, 1, 2, 3]),
    "discard": (lambda tables: tables.discard_from("table", 2), [0, 1]),
    "overwrite": (lambda tables: tables.overwrite("table", segments(0), last_segment=1), [0, 2, 3]),
    "shorten": (lambda tables: tables.shorten_log("table", 3600), [0, 1, 2, 3]),
}


@pytest.fixture
def tables(tmp_path):
    tables = LocalTables(str(tmp_path))
    for rows in (segments(0), segments(1, 2), segments(3)):
        tables.append("table", rows)
    return tables


def delta(tables):
    return DeltaTable(f"{tables.root}/table")


def age(files, seconds):
    for file in files:
        os.utime(file, (0, time.time() - seconds))


def compact_before_the_next_call(monkeypatch, owner, method, tables):
    original = getattr(owner, method)

    def compact_first(*arguments):
        monkeypatch.setattr(owner, method, original)
        assert delta(tables).optimize.compact()["numFilesRemoved"] == 3
        return original(*arguments)

    monkeypatch.setattr(owner, method, compact_first)


@pytest.mark.parametrize("moment", [(LocalTables, "_commit"), (Disk, "create")], ids=["planned", "committing"])
@pytest.mark.parametrize("change", CHANGES)
def test_a_compaction_in_the_middle_of_a_change_neither_doubles_nor_loses_rows(tables, monkeypatch, change, moment):
    make, expected = CHANGES[change]
    compact_before_the_next_call(monkeypatch, *moment, tables)

    make(tables)

    assert held(tables) == expected
    assert "delta-rs" in Path(tables.root, "table", "_delta_log", f"{3:020}.json").read_text()


def test_a_mount_without_hard_links_keeps_the_other_commit_too(tables, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(Path, "hardlink_to", refuse)
    compact_before_the_next_call(monkeypatch, Disk, "create", tables)
    tables.append("table", segments(4))
    assert (held(tables), delta(tables).version()) == ([0, 1, 2, 3, 4], 4)


def test_checkpoints_go_on_when_another_program_takes_every_other_version(tables):
    for number in range(4, 34):
        tables.append("table", segments(number))
        delta(tables).alter.set_table_description(str(number))
    ours = {commit["version"] for commit in delta(tables).history() if commit.get("engineInfo") == "banditlib"}
    assert ours & {int(file.name[:20]) for file in Path(tables.root).glob("table/_delta_log/*.checkpoint.parquet")}


def test_vacuum_spares_a_file_that_another_program_may_be_about_to_commit(tables):
    recent, abandoned = (Path(tables.root, "table", f"part-0000{n}-a-c000.snappy.parquet") for n in (1, 2))
    for file, seconds in ((recent, DAY / 2), (abandoned, 2 * DAY)):
        file.touch()
        age([file], seconds)
    tables.vacuum("table", 0)
    assert (recent.exists(), abandoned.exists()) == (True, False)


def test_files_that_another_program_replaced_stay_for_keep_seconds(tables):
    old = [Path(path) for path in tables.files("table")]
    age(old, DAY)
    delta(tables).optimize.compact()
    tables.vacuum("table", 600)
    assert all(file.exists() for file in old)
    tables.vacuum("table", 0)
    assert not any(file.exists() for file in old)


def test_retention_follows_keep_seconds_until_the_user_sets_it(tables):
    def retention_after(keep_seconds):
        tables.shorten_log("table", keep_seconds)
        properties = delta(tables).metadata().configuration
        return properties[table_rules.LOG_RETENTION], properties[table_rules.FILE_RETENTION]

    before = delta(tables).metadata()
    assert retention_after(3600) == ("interval 3600 seconds",) * 2
    assert retention_after(600) == ("interval 600 seconds",) * 2
    delta(tables).alter.set_table_properties({table_rules.LOG_RETENTION: "interval 7 days"})
    assert retention_after(900) == ("interval 7 days", "interval 600 seconds")
    after = delta(tables).metadata()
    assert (after.id, after.created_time) == (before.id, before.created_time)
    assert before.configuration.items() <= after.configuration.items()


def test_our_pair_of_intervals_is_known_without_its_mark(tables):
    pair = (table_rules.LOG_RETENTION, table_rules.FILE_RETENTION)
    delta(tables).alter.set_table_properties(dict.fromkeys(pair, "interval 3600 seconds"))
    tables.vacuum("table", 600)  # This reads the log anew.
    tables.shorten_log("table", 600)
    assert {delta(tables).metadata().configuration[name] for name in pair} == {"interval 600 seconds"}


def test_a_log_is_not_trimmed_if_its_table_forbids_that():
    assert table_rules.may_trim_log({})
    assert not table_rules.may_trim_log({"delta.enableExpiredLogCleanup": "false"})


@pytest.mark.parametrize(("interval", "stays"), [("interval 90 days", True), ("90 days", True), ("1 week", False)])
def test_the_log_and_the_files_stay_as_long_as_the_user_asks(tmp_path, interval, stays):
    properties = dict.fromkeys((table_rules.LOG_RETENTION, table_rules.FILE_RETENTION), interval)
    write_deltalake(tmp_path / "table", segments(), configuration=properties)
    tables = LocalTables(str(tmp_path))
    tables.append("table", segments(0))
    (replaced,) = map(Path, tables.files("table"))
    tables.overwrite("table", segments(1))
    delta(tables).create_checkpoint()
    age(tmp_path.glob("table/_delta_log/*"), 40 * DAY)

    tables.vacuum("table", 0)
    tables.shorten_log("table", 0)

    assert replaced.exists()
    assert (tmp_path / "table" / "_delta_log" / f"{1:020}.json").exists() == stays


def test_a_table_that_is_append_only_loses_no_row(tables):
    delta(tables).alter.set_table_properties({"delta.appendOnly": "true"})
    tables.append("table", segments(4))
    tables.merge_small_files("table")
    tables.discard_from("table", 5)
    for change in ("discard", "overwrite"):
        with pytest.raises(BanditError, match=r"its property delta\.appendOnly is set; unset it"):
            CHANGES[change][0](tables)
    assert held(tables) == [0, 1, 2, 3, 4]


def test_a_rule_that_we_do_not_check_is_refused_until_it_is_dropped(tables):
    delta(tables).alter.add_constraint({"small": "segment < 4"})
    with pytest.raises(BanditError, match=r"lacks \(delta\.constraints\.small\); drop them"):
        tables.append("table", segments(4))
    delta(tables).alter.drop_constraint("small")
    tables.append("table", segments(4))
    assert held(tables) == [0, 1, 2, 3, 4]


@pytest.mark.long
def test_a_change_data_feed_gets_each_insert_and_delete_once(spark, tables):
    path = f"{tables.root}/table"
    spark.sql(f"ALTER TABLE delta.`{path}` SET TBLPROPERTIES (delta.enableChangeDataFeed = true)")
    first = delta(tables).version()

    tables.append("table", segments(4, 5))
    tables.merge_small_files("table")
    tables.discard("table", 2, 4)

    feed = spark.read.format("delta").options(readChangeFeed=True, startingVersion=first).load(path)
    changes = sorted((row["_change_type"], row["segment"]) for row in feed.collect())
    assert changes == [("delete", 2), ("delete", 3), ("delete", 4), ("insert", 4), ("insert", 5)]
    assert held(tables) == [0, 1, 5]


@pytest.mark.long
def test_sparks_own_writer_trims_a_live_log_and_respects_the_users_retention(spark, remote, tmp_path):
    rows, folder = segments(0), tmp_path / "a `run" / "table"
    with open_engine("spark") as runner, runner.sole_writer(f"{remote}/a `run") as tables:
        tables.append("table", rows)
        (replaced,) = folder.glob("*.parquet")
        tables.overwrite("table", rows)
        tables.shorten_log("table", 3600)
        wanted = {table_rules.FILE_RETENTION: "interval 30 minutes", "delta.checkpointInterval": "1"}
        DeltaTable(folder).alter.set_table_properties(wanted)
        tables.append("table", rows)
        tables.vacuum("table", 0)
        age(folder.glob("_delta_log/*"), 3 * DAY)
        tables.append("table", rows)

    assert replaced.exists()
    assert not (folder / "_delta_log" / f"{0:020}.json").exists()


@pytest.mark.parametrize("writer", ["ours", "spark"])
@pytest.mark.long
def test_a_table_gains_a_column_that_is_null_in_earlier_rows(spark, remote, tmp_path, writer):
    wider = pa.table({"segment": [1], "note": ["new"]})
    with open_engine("spark") as engine, engine.sole_writer(remote if writer == "spark" else str(tmp_path)) as tables:
        tables.append("table", segments(0))
        tables.append("table", wider)
        tables.merge_small_files("table")
        ours = tables.collect("table", wider.schema)

    expected = [{"segment": 0, "note": None}, {"segment": 1, "note": "new"}]
    for rows in (ours, DeltaTable(tmp_path / "table").to_pyarrow_dataset().to_table()):
        assert rows.sort_by("segment").to_pylist() == expected


def test_a_run_that_deltalake_has_compacted_is_served_reported_and_resumed(tmp_path):
    days = banditlib.generate(tmp_path / "days", 9_000, days=3)
    options = {"config": {"commit_events": 1, "policies": {"hlinucb": {}}}, "engine": "embedded"}
    run, untouched = (banditlib.replay(days[:2], tmp_path / name, **options).path for name in ("run", "untouched"))
    for log in Path(run).glob("*/_delta_log"):
        DeltaTable(log.parent).optimize.z_order(["segment"])

    assert served(run, "hlinucb") == served(untouched, "hlinucb")
    assert served(run, "hlinucb", segment=0) == served(untouched, "hlinucb", segment=0)
    assert banditlib.report(run)["policies"] == banditlib.report(untouched)["policies"]
    assert banditlib.open_run(run).events.equals(banditlib.open_run(untouched).events)
    assert_same_tables(*(banditlib.replay(days, out, **options).path for out in (run, untouched)))
