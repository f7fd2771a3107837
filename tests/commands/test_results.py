"""What `replay` returns, and reading a run's events."""

import shutil

import numpy as np
import pandas as pd
import pytest

import banditlib
from banditlib.reporting import tables
from tests.formats.test_table import clicks

CONFIG = {"policies": {"random": {}}, "table": {"user_features": ["age"]}}


@pytest.fixture(scope="module")
def rows():
    rows = clicks(400)
    rows.loc[0, ["item_id", "candidates"]] = "<b>", "<b>|a"
    return rows


@pytest.fixture(scope="module")
def run(rows):
    return banditlib.replay([rows[:250], rows[250:]], config=CONFIG, engine="embedded")


def test_a_frame_needs_no_folder_and_its_run_stands_for_a_path(engine, rows):
    run = banditlib.replay(rows, config=CONFIG, engine=engine)
    assert repr(run) == "<Run of 1 policies on 400 events>"
    assert banditlib.report(run) == banditlib.report(run.path)
    assert banditlib.open_run(run).metrics.equals(run.metrics)
    assert banditlib.load_model(run).rank("u", ["a"]).items == ["a"]
    assert "layouts" not in run.settings


def test_a_notebook_shows_the_report_without_restyling_its_own_page(rows):
    page = banditlib.replay(
        rows, config=CONFIG, items=pd.DataFrame({"item_id": ["a"]}), engine="embedded"
    )._repr_html_()
    assert "400 events, 0 rejected" in page
    assert "<svg" in page
    assert ("&lt;b&gt;" in page, "<b>" in page) == (True, False)
    rules = page[: page.index("</style>")].removeprefix("<style>").split("}")[:-1]
    assert all(name.strip().startswith(".banditlib") for rule in rules for name in rule.partition("{")[0].split(","))


def test_events_are_the_rows_that_were_given(run, rows):
    events = run.events
    assert events["segment"].tolist() == [0] * 250 + [1] * 150
    assert events["position"].tolist() == [*range(250), *range(150)]
    assert events["timestamp"].tolist() == pd.to_datetime(rows["timestamp"], utc=True).tolist()
    for column in ("user_id", "item_id", "reward", "propensity"):
        assert events[column].tolist() == rows[column].tolist(), column
    assert events["candidates"].map(list).tolist() == rows["candidates"].str.split("|").map(sorted).tolist()
    ages = (rows["age"] - rows["age"][:250].mean()) / rows["age"][:250].std(ddof=0)
    assert np.stack(events["context"]) == pytest.approx(np.column_stack([np.ones(400), ages]), abs=1e-6)


def test_events_can_be_replayed_again(run):
    again = banditlib.replay(run.events, policies=["random"], engine="embedded")
    columns = ["timestamp", "user_id", "item_id", "reward", "propensity"]
    assert again.events[columns].equals(run.events[columns])


def test_spark_reads_the_same_events_as_of_the_runs_commit(spark, rows, tmp_path):
    banditlib.ingest(rows[:250], tmp_path / "log", config=CONFIG, engine="embedded")
    earlier = banditlib.replay(tmp_path / "log", tmp_path / "run", config=CONFIG, engine="embedded")
    banditlib.ingest(rows[250:], tmp_path / "log", config=CONFIG, engine="embedded")
    assert [banditlib.read_events(tmp_path / name, spark).count() for name in ("run", "log")] == [250, 400]

    banditlib.replay(tmp_path / "log", tmp_path / "run", config=CONFIG, engine="embedded")
    found = banditlib.read_events(earlier, spark).toArrow().to_pandas()
    pd.testing.assert_frame_equal(found.sort_values("position", ignore_index=True), earlier.events)

    shutil.rmtree(tmp_path / "log")
    with pytest.raises(banditlib.BanditError, match="no longer there"):
        banditlib.read_events(tmp_path / "run", spark)
    with pytest.raises(banditlib.BanditError, match="neither a run nor a log"):
        banditlib.read_events(tmp_path, spark)


def test_another_logs_events_are_never_shown(rows, tmp_path):
    banditlib.ingest(rows[:250], tmp_path / "log", engine="embedded")
    run = banditlib.replay(tmp_path / "log", policies=["random"], engine="embedded")
    shutil.rmtree(tmp_path / "log")
    banditlib.ingest(rows[1:251], tmp_path / "log", engine="embedded")
    with pytest.raises(banditlib.BanditError, match="no longer there or was replaced"):
        _ = run.events


def test_too_many_events_for_pandas_are_refused(run, monkeypatch):
    monkeypatch.setattr(tables, "MAX_FRAME_EVENTS", 399)
    with pytest.raises(banditlib.BanditError, match=r"at most 399; use banditlib\.read_events"):
        _ = banditlib.open_run(run).events
