import re
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pyarrow.compute as pc
import pytest

import banditlib
from banditlib import BanditError, open_run
from banditlib.core.markers import FORMAT_VERSION
from banditlib.store import snapshot
from tests.reporting.edits import change, read, with_column, write
from tests.worlds import DATA

TABLES_PAGE = Path(__file__).parents[2] / "docs" / "reference" / "tables.md"
DATA_TABLES = ("user_state", "item_state", "metrics")


def append_third_segment(run, names):
    """What a job writes for one more segment: here the second again, with every count of updates set to -1."""
    for name in names:
        rows = with_column(read(run, name).filter(pc.field("segment") == 1), "segment", 2)
        write(run, name, with_column(rows, "updates", -1) if "updates" in rows.schema.names else rows, "append")


def test_reading_a_run_loads_neither_spark_nor_numba_nor_matplotlib(swept):
    script = (
        "import sys, banditlib; run = banditlib.open_run(sys.argv[1]); run.metrics, run.user_state, run.item_state; "
        "banditlib.report(sys.argv[1]); print({'pyspark', 'numba', 'matplotlib'} & sys.modules.keys())"
    )
    assert subprocess.check_output([sys.executable, "-c", script, swept], text=True) == "set()\n"


def test_frames_hold_the_run(swept):
    run = open_run(swept)
    assert repr(run) == "<Run of 9 policies on 200,000 synthetic events>"
    for column in ("events", "matched", "clicks"):
        by_user, by_period = (frame.groupby("policy")[column].sum() for frame in (run.user_state, run.metrics))
        pd.testing.assert_series_equal(by_user, by_period)
    assert len(run.user_state) == 9 * 16
    assert {len(hidden) for hidden in run.item_state["hidden"].dropna()} == {5}
    assert run.rejects.empty


def test_half_a_commit_is_invisible_and_a_whole_one_replaces_state(swept, copy):
    append_third_segment(copy, DATA_TABLES)
    during = open_run(copy)
    append_third_segment(copy, ["progress"])
    for name in DATA_TABLES:
        pd.testing.assert_frame_equal(getattr(during, name), getattr(open_run(swept), name))
    assert banditlib.report(during) == banditlib.report(swept)
    after = open_run(copy)
    assert len(after.user_state) == len(during.user_state)
    assert set(after.user_state["updates"]) == {-1}


def test_a_commit_and_compaction_while_opening_lose_no_user(copy, monkeypatch):
    real_open = snapshot.open_table

    def open_after_the_job_moves_on(root, name):
        if name == "user_state" and len(read(copy, "progress")) == 2:
            append_third_segment(copy, [*DATA_TABLES, "progress"])
            write(copy, "user_state", read(copy, "user_state").filter(pc.field("segment") == 2))
        return real_open(root, name)

    monkeypatch.setattr(snapshot, "open_table", open_after_the_job_moves_on)
    run = open_run(copy)
    assert (len(run.progress), len(run.user_state), run.metrics["segment"].max()) == (3, 9 * 16, 2)


def test_a_log_is_not_a_run_but_holds_the_rejects_of_its_runs(engine, tmp_path):
    banditlib.ingest(DATA / "r6a-bad-lines.txt", tmp_path / "log", engine=engine)
    with pytest.raises(BanditError, match="holds a log but no run"):
        banditlib.report(tmp_path / "log")
    banditlib.replay(tmp_path / "log", tmp_path / "run", policies=["random"], engine=engine)
    assert list(open_run(tmp_path / "run").rejects["line"]) == [21, 202]

    shutil.rmtree(tmp_path / "log")
    summary = banditlib.report(tmp_path / "run", html=tmp_path / "page.html")
    assert (summary["events"], summary["rejected"], summary["synthetic"]) == (300, 2, False)
    assert "synthetic" not in (tmp_path / "page.html").read_text()
    with pytest.raises(BanditError, match="no longer there"):
        _ = open_run(tmp_path / "run").rejects


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (shutil.rmtree, "does not exist"),
        (lambda run: [shutil.rmtree(run / name) for name in ("progress", "segments")], "is not a run"),
        (lambda run: shutil.rmtree(run / "metrics"), "has lost its table metrics"),
        (lambda run: [file.unlink() for file in run.glob("metrics/*.parquet")], "cannot read the tables"),
        (lambda run: [file.write_text("cut") for file in run.glob("progress/*.parquet")], "cannot read the tables"),
        (lambda run: change(run, "progress", "format_version", lambda version: FORMAT_VERSION + 1), "upgrade"),
        (lambda run: change(run, "progress", "segment", lambda segment: 0), "skips or repeats"),
    ],
)
def test_an_unreadable_run_is_a_one_line_error(copy, damage, message):
    damage(copy)
    with pytest.raises(BanditError, match=message) as caught:
        banditlib.report(copy)
    assert "\n" not in str(caught.value)


@pytest.mark.long
def test_the_documented_sql_reads_what_open_run_reads(spark, copy):
    append_third_segment(copy, [*DATA_TABLES, "progress"])
    write(copy, "user_state", with_column(read(copy, "user_state"), "segment", 3), "append")
    write(copy, "metrics", with_column(read(copy, "metrics").slice(0, 5), "segment", 3), "append")
    queries = re.findall(r"```sql\n(.*?)```", TABLES_PAGE.read_text(), re.DOTALL)
    ratios, users = (spark.sql(query.replace("/data/run", str(copy))).toPandas() for query in queries)
    expected = {label: result["ctr_ratio"] for label, result in banditlib.report(copy)["policies"].items()}
    assert dict(zip(ratios["policy"], ratios["ctr_ratio"], strict=True)) == pytest.approx(expected)
    columns = ["policy", "user_id", "updates"]
    assert sorted(users[columns].values.tolist()) == open_run(copy).user_state[columns].values.tolist()
