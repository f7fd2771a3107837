import os
from functools import partial

import numpy as np
import pandas as pd
import pytest
from deltalake import write_deltalake

import banditlib
from banditlib import BanditError
from banditlib.config import load_config
from banditlib.engines.opening import open_engine
from banditlib.formats.checksum import MODULUS, events_checksum
from banditlib.formats.table import order
from banditlib.formats.table.columns import log_columns
from banditlib.formats.table.settings import TableSettings
from banditlib.ingestion import table_sources
from banditlib.ingestion.inputs import Inputs
from banditlib.ingestion.summary import Summary
from banditlib.store.listing import Files
from banditlib.store.snapshot import open_table
from tests.formats.local_table import read_log
from tests.formats.test_table import FEATURES, clicks

ODD_NAME = "a.b `c` d"


@pytest.fixture
def ingest(engine):
    return partial(banditlib.ingest, engine=engine)


def stored(root, name):
    return open_table(str(root), name).to_table().sort_by("segment").to_pylist()


def parse(runner, tmp_path, given, config=FEATURES, items=None):
    """Each segment's files and summary, with nothing stored."""
    inputs, tables = Inputs(given, None, items), runner.tables(str(tmp_path / "_unused"))
    reader, _ = inputs.open(runner, tables, load_config(config))
    groups = reader.segments(inputs.sources(reader))
    readings, regroup, _ = reader.parsing(dict(enumerate(groups)), reader.fit(groups[0]))
    with runner.read(readings, tables, regroup) as outcome:
        summaries = [Summary(segment, "the log", outcome) for segment in range(len(groups))]
    return [[source.name for source in group] for group in groups], summaries


def checksum_of_events(summary):
    summary.raise_refusal()
    return sum(chunk.checksum for chunk in summary.chunks) % MODULUS


def test_overlapping_files_are_sorted_across_tasks_as_in_one_process(runner, tmp_path, monkeypatch):
    monkeypatch.setattr(order, "RANGE_ROWS", 512)
    monkeypatch.setattr(table_sources, "BRIEF_BYTES", 0)
    rows = clicks(3_000).drop(columns=["user_id", "candidates"]).astype({"age": object})
    rows["timestamp"] = np.random.default_rng(0).integers(0, 4, len(rows))  # Ties cross the ranges' bounds.
    rows.loc[[5, 2_500], "age"] = "old"
    files = [tmp_path / name for name in ("a.csv.gz", "b.jsonl", "c.parquet")]
    rows[:1_000].to_csv(files[0], index=False)
    rows[2_000:].to_json(files[1], orient="records", lines=True)
    rows[1_000:2_000].to_parquet(files[2])
    config = FEATURES | {"clusters": 4}

    groups, (summary,) = parse(runner, tmp_path, tmp_path, config)
    assert groups == [["a.csv", "b.jsonl", "c.parquet"]]
    assert (summary.events, summary.rejected) == (2_998, 2)
    assert len(summary.chunks) > 3
    assert checksum_of_events(summary) == events_checksum(read_log(files, load_config(config)).events)


def assert_same_events_as_from_pandas(runner, tmp_path, store):
    """`store` takes the rows and the items, and returns them in the form under test."""
    rows = clicks().rename(columns={"age": ODD_NAME})
    rows["candidates"] = rows["candidates"].str.split("|")
    config = {"table": {"user_features": [ODD_NAME, "device"]}}
    items = pd.DataFrame({"item_id": list("abcde"), "price": [1.0, 2, 3, 4, 5]})
    given, given_items = store(rows, items)
    expected = read_log([rows], load_config(config), items)
    _, (summary,) = parse(runner, tmp_path, given, config, given_items)
    assert checksum_of_events(summary) == events_checksum(expected.events)
    assert np.array_equal(list(summary.items.values()), expected.items.features)


@pytest.mark.parametrize("kind", ["pandas", "parquet folder", "delta"])
def test_every_kind_of_table_gives_the_same_events(runner, tmp_path, kind):
    folder = tmp_path / "clicks"

    def store(rows, items):
        if kind == "parquet folder":
            rows.to_parquet(folder, partition_cols=["device"])
        elif kind == "delta":
            write_deltalake(folder, rows[:10], partition_by=["device"])  # Its files stay, but are not the table's.
            write_deltalake(folder, rows, partition_by=["device"], mode="overwrite")
        return rows if kind == "pandas" else folder, items

    assert_same_events_as_from_pandas(runner, tmp_path, store)


def test_a_spark_frame_gives_the_same_events_in_any_time_zone(spark, tmp_path):
    def store(rows, items):
        rows["timestamp"] = rows["timestamp"].dt.floor("h")  # Ties keep the order of the rows, across partitions.
        return spark.createDataFrame(rows), spark.createDataFrame(items)

    with open_engine("spark") as runner:
        assert_same_events_as_from_pandas(runner, tmp_path, store)

    frame, names = spark.createDataFrame(clicks()), set()
    for zone in ("Asia/Kolkata", spark.conf.get("spark.sql.session.timeZone")):
        spark.conf.set("spark.sql.session.timeZone", zone)
        with open_engine("spark") as runner:
            names.add(runner.hold(frame, log_columns(TableSettings())).name)
    assert len(names) == 1


@pytest.mark.long
def test_a_delta_table_with_column_mapping_needs_spark(spark, tmp_path):
    def store(rows, items):
        writer = spark.createDataFrame(rows).write.format("delta").option("delta.columnMapping.mode", "name")
        writer.partitionBy("device").save(str(tmp_path / "clicks"))
        return tmp_path / "clicks", items

    with open_engine("spark") as runner:
        assert_same_events_as_from_pandas(runner, tmp_path, store)
    with pytest.raises(BanditError, match="has features that only Spark reads"):
        banditlib.ingest(tmp_path / "clicks", tmp_path / "log", engine="embedded")


@pytest.mark.long
def test_a_shallow_clone_of_a_delta_table_needs_spark(spark, tmp_path):
    write_deltalake(tmp_path / "clicks", clicks())
    spark.sql(f"CREATE TABLE delta.`{tmp_path}/clone` SHALLOW CLONE delta.`{tmp_path}/clicks`")
    assert banditlib.ingest(tmp_path / "clone", tmp_path / "log")["events"] == 200
    with pytest.raises(BanditError, match="has features that only Spark reads"):
        banditlib.ingest(tmp_path / "clone", tmp_path / "other", engine="embedded")


def test_a_column_that_a_delta_table_gained_later_is_empty_in_its_older_files(tmp_path):
    rows, folder = clicks(), tmp_path / "clicks"
    write_deltalake(folder, rows[:100].drop(columns="age"))
    write_deltalake(folder, rows[100:], mode="append", schema_mode="merge")
    with open_engine("embedded") as runner:
        _, (summary,) = parse(runner, tmp_path, folder)
    expected = read_log([rows.assign(age=rows["age"].where(rows.index >= 100))], load_config(FEATURES))
    assert checksum_of_events(summary) == events_checksum(expected.events)


def test_files_one_at_a_time_equal_all_at_once_and_what_cannot_follow_is_refused(runner, ingest, tmp_path):
    rows = clicks().drop(columns=["candidates", "propensity"])
    rows.loc[100:, "item_id"] = rows["item_id"][100:].replace("a", "new")
    folder, log = tmp_path / "in", tmp_path / "log"
    folder.mkdir()
    (folder / "empty.csv").write_text(",".join(rows.columns) + "\n")
    rows[:100].to_csv(folder / "z.csv", index=False)
    ingest(folder, log, config=FEATURES)
    rows[100:].to_csv(folder / "a.csv", index=False)
    with (folder / "a.csv").open("a") as file:
        file.write("cut,short\n")
    assert ingest(folder, log, config=FEATURES) == {"events": 200, "rejected": 1, "segments": 2}

    groups, summaries = parse(runner, tmp_path, folder)
    assert groups == [["z.csv"], ["a.csv"]]
    assert [row["checksum"] for row in stored(log, "segments")] == [summary.checksum for summary in summaries]
    assert sorted(summaries[1].items) == ["a", "b", "c", "d", "e", "new"]
    assert [(row["file"], row["line"]) for row in stored(log, "rejects")] == [(str(folder / "a.csv"), 102)]
    assert "uniform_assumed" in [notice["code"] for notice in stored(log, "segments")[0]["notices"]]

    with pytest.raises(BanditError, match=r"was ingested with table\.user_features"):
        ingest(folder, log)
    rows[150:160].to_csv(folder / "late.csv", index=False)
    with pytest.raises(BanditError, match=r"late\.csv is older than a\.csv"):
        ingest(folder, log, config=FEATURES)


def test_a_dataframe_is_never_ingested_twice(ingest, tmp_path):
    rows, items = clicks(), pd.DataFrame({"item_id": list("abcde"), "price": [1, 2, 3, 4, 5]})
    for _ in range(2):
        assert ingest(rows[:100].copy(), tmp_path, items=items)["events"] == 100
    with pytest.raises(BanditError, match="must start after the log's end"):
        ingest(rows[99:], tmp_path, items=items)
    assert ingest(rows[:100], tmp_path, items=items.assign(price=[9, 2, 3, 4, 5]))["events"] == 100
    assert len(stored(tmp_path, "segments")) == 1


def test_a_snapshot_may_be_touched_and_grow_but_not_change(ingest, tmp_path):
    rows, folder, log = clicks(), tmp_path / "clicks", tmp_path / "log"
    folder.mkdir()
    rows[:100].to_parquet(folder / "0.parquet")
    ingest(folder, log)
    os.utime(folder / "0.parquet", (0, 0))
    assert ingest(folder, log)["events"] == 100
    rows[100:].to_parquet(folder / "1.parquet")
    assert ingest(folder, log)["events"] == 200
    rows[:99].to_parquet(folder / "0.parquet")
    with pytest.raises(BanditError, match="differs from the clicks that"):
        ingest(folder, log)


@pytest.mark.parametrize("name", ["a.csv.gz", "a.parquet"])
def test_a_file_on_another_file_system_gives_the_same_events(remote, tmp_path, name):
    rows = clicks().assign(timestamp=np.arange(200) // 50)
    rows.to_csv(tmp_path / "a.csv.gz")
    rows.to_parquet(tmp_path / "a.parquet")
    with open_engine("spark") as runner:
        _, (summary,) = parse(runner, tmp_path, f"{remote}/{name}")
    assert checksum_of_events(summary) == events_checksum(read_log([rows], load_config(FEATURES)).events)


def test_files_must_agree_on_having_candidates(runner, tmp_path):
    clicks()[:100].to_csv(tmp_path / "a.csv")
    clicks()[100:].drop(columns="candidates").to_csv(tmp_path / "b.csv")
    with pytest.raises(BanditError, match=r"b\.csv: either all of a log has a column of candidates"):
        parse(runner, tmp_path, tmp_path)


def test_a_file_without_a_good_row_fails_before_any_is_stored(ingest, tmp_path):
    rows = clicks()
    rows[:100].to_csv(tmp_path / "a.csv", index=False)
    rows[100:].to_csv(tmp_path / "b.csv", index=False, date_format="%d/%m/%Y %H:%M")
    with pytest.raises(BanditError, match=r"b\.csv: 100 of the 100 .*table\.time_format.*line 2: '01/03/2024"):
        ingest(tmp_path / "*.csv", tmp_path / "log")
    assert open_table(str(tmp_path / "log"), "segments") is None


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["a.csv.gz", "b.TSV"], "table"),
        (["a.json"], "table"),
        (["a.csv", "run/.lock"], "table"),
        (["day=1/a.parquet"], "table"),
        (["men.csv", "item_context.csv"], "open-bandit"),
        (["sample.txt", "clicks.20090501", "clicks.20090502.gz", "notes.json"], "yahoo"),
    ],
)
def test_the_format_is_told_from_the_names(tmp_path, names, expected):
    for name in names:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    assert Inputs(tmp_path, None, None).format_by_names(Files(), load_config()) == expected


def test_an_input_of_another_type_is_refused():
    with pytest.raises(BanditError, match="must be a path, or a Spark or pandas DataFrame, not int"):
        banditlib.ingest(3, "unused")
    with pytest.raises(BanditError, match="expected a path, not int"):
        banditlib.ingest("unused", 3)
