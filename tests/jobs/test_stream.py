"""A replay on Spark is a Structured Streaming query over its input files."""

import os
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
from pyspark.sql.streaming import StreamingQueryListener

import banditlib
from banditlib.core.markers import Totals
from banditlib.engines.base import Watch
from banditlib.engines.spark.engine import SparkEngine
from banditlib.engines.spark.progress import is_observed
from banditlib.store.local import LocalTables
from banditlib.store.snapshot import open_table
from tests.formats.test_table import clicks
from tests.jobs.conftest import CONFIG
from tests.logs import assert_same_tables
from tests.worlds import DATA

SMALL = {"policies": {"random": {}}, "poll_seconds": 0.2}


class Progresses(StreamingQueryListener):
    def __init__(self):
        self.seen = []

    def onQueryStarted(self, event):
        pass

    def onQueryProgress(self, event):
        self.seen.append(event.progress)

    def onQueryTerminated(self, event):
        pass


@pytest.fixture
def progresses(spark):
    listener = Progresses()
    spark.streams.addListener(listener)
    yield listener.seen
    spark.streams.removeListener(listener)


def wait_until(condition, job=None):
    deadline = time.monotonic() + 120
    while not condition():
        if job is not None and job.done():
            job.result()
        assert time.monotonic() < deadline
        time.sleep(0.05)


@contextmanager
def following(inputs, run, config):
    """Yields a function that waits until the run has so many segments."""
    stop = threading.Event()

    def segments():
        progress = open_table(str(run), "progress")
        return progress.count_rows() if progress else 0

    with ThreadPoolExecutor() as pool:
        job = pool.submit(banditlib.replay, inputs, run, config=config, follow=True, stop=stop)
        try:
            yield lambda count: wait_until(lambda: segments() == count, job)
        finally:
            stop.set()
        job.result()


def write_rows(path, first):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("timestamp,user_id,item_id,reward\n" + "".join(f"{first + n},u,a,1\n" for n in range(5)))


def test_the_query_has_a_name_a_file_source_and_the_totals(progresses, tmp_path):
    banditlib.replay(DATA / "r6a-bad-lines.txt", tmp_path, policies=["random"])
    wait_until(lambda: progresses)
    (progress,) = progresses
    assert progress.name == f"banditlib replay {tmp_path}"
    assert [source.description for source in progress.sources] == [f"FileStreamSource[file:{DATA}/r6a-bad-lines.txt]"]
    assert progress.observedMetrics["banditlib"].asDict() == {"events": 300, "rejected": 2, "ctr": 26 / 300}


@pytest.mark.parametrize("is_seen", [True, False])
def test_a_replay_that_started_spark_has_a_query_only_if_it_is_seen(spark, monkeypatch, tmp_path, is_seen):
    monkeypatch.setattr("banditlib.engines.spark.engine.is_observed", lambda _: is_seen)
    with monkeypatch.context() as before_the_start:
        before_the_start.setattr("banditlib.engines.spark.internals.context_is_running", lambda: False)
        engine = SparkEngine(None, long_running=False)
    queries = []

    def take(found):
        queries.append([query.name for query in spark.streams.active])
        return Totals(), False

    engine.watch(Watch("a replay", [str(DATA / "r6a-bad-lines.txt")], take, None, threading.Event()))
    assert queries == [["a replay"] if is_seen else []]


@pytest.mark.parametrize(
    "setting", ["spark.sql.streaming.streamingQueryListeners", "spark.extraListeners", "spark.eventLog.enabled"]
)
def test_a_setting_that_would_show_a_query_is_noticed(spark, setting):
    settings = spark.sparkContext._conf
    assert not is_observed(spark)
    settings.set(setting, "true")
    try:
        assert is_observed(spark)
    finally:
        settings._jconf.remove(setting)


def test_follow_learns_files_in_order_of_name_as_they_arrive(spark, progresses, unbroken, days, tmp_path):
    inbox, run = tmp_path / "inbox", tmp_path / "run"
    inbox.mkdir()
    shutil.copy(days[0], inbox)
    with following(inbox, run, CONFIG | {"poll_seconds": 0.2}) as wait_for_segments:
        wait_for_segments(1)
        assert [query.name for query in spark.streams.active] == [f"banditlib replay {run}"]

        # The second day is there but empty, while the third is whole and seems far older.
        (inbox / days[1].name).touch()
        shutil.copy(days[2], inbox / ".partial")
        os.utime(inbox / ".partial", (0, 0))
        (inbox / ".partial").replace(inbox / days[2].name)
        wait_until(lambda: sum(progress.numInputRows > 0 for progress in progresses) == 2)
        wait_for_segments(1)
        (inbox / days[1].name).write_bytes(days[1].read_bytes())
        wait_for_segments(3)
        with pytest.raises(banditlib.BanditError, match="another job is writing"):
            banditlib.replay(inbox, run, config=CONFIG)
    assert_same_tables(run, unbroken)
    assert spark.streams.active == []


def test_follow_finds_a_later_match_of_a_glob_and_refuses_an_edit(spark, progresses, tmp_path):
    with (
        pytest.raises(banditlib.BanditError, match=r"differs from the 00:00\.csv"),
        following(tmp_path / "{in}" / "**" / "*.csv", tmp_path / "run", SMALL) as wait_for_segments,
    ):
        write_rows(tmp_path / "{in}" / "day 1" / "00:00.csv", first=0)
        wait_for_segments(1)
        wait_until(lambda: any(progress.observedMetrics.get("banditlib") for progress in progresses))
        write_rows(tmp_path / "{in}" / "day 1" / "00:00.csv", first=100)


def test_follow_learns_what_is_added_to_an_ingested_log(spark, tmp_path):
    log = tmp_path / "a [log]"
    for number in (1, 2):
        write_rows(tmp_path / f"{number}.csv", first=10 * number)
    banditlib.ingest(tmp_path / "1.csv", log, engine="embedded")
    with following(log, tmp_path / "run", SMALL) as wait_for_segments:
        wait_for_segments(1)
        banditlib.ingest(tmp_path / "2.csv", log, engine="embedded")
        wait_for_segments(2)


@pytest.mark.parametrize(
    ("given", "name", "in_a_query"),
    [
        ("glob", "{hour}, {{x}} [y].csv", True),
        ("many", "{hour}, {{x}} [y].csv", True),
        ("glob", "{hour}:00.csv", False),
        ("two", "_{hour}.csv", False),
    ],
)
@pytest.mark.long
def test_any_name_that_python_can_list_is_replayed(progresses, tmp_path, given, name, in_a_query):
    files = [tmp_path / "in" / name.format(hour=hour) for hour in range(10)]
    for hour, file in enumerate(files):
        write_rows(file, first=10 * hour)
    inputs = {"glob": tmp_path / "in" / "*.csv", "many": files, "two": files[:2]}[given]
    run = banditlib.replay(inputs, tmp_path / "run", config=SMALL)
    assert len(run.events) == (10 if given == "two" else 50)
    if in_a_query:
        wait_until(lambda: progresses)
        assert progresses[0].observedMetrics["banditlib"].events == 50


@pytest.mark.parametrize("follow", [False, True])
def test_a_commit_that_fails_as_the_job_stops_is_raised_and_never_repeated(spark, tmp_path, monkeypatch, follow):
    append, stop = LocalTables.append, threading.Event()

    def stop_and_fail(tables, name, rows):
        if name == "segments" and not stop.is_set():
            stop.set()
            time.sleep(0.5)
            raise OSError("no room")
        append(tables, name, rows)

    monkeypatch.setattr(LocalTables, "append", stop_and_fail)
    write_rows(tmp_path / "1.csv", first=0)
    with pytest.raises(OSError, match="no room"):
        banditlib.replay(tmp_path / "1.csv", tmp_path / "run", config=SMALL, follow=follow, stop=stop)
    assert len(banditlib.replay(tmp_path / "1.csv", tmp_path / "run", config=SMALL, engine="embedded").events) == 5


def test_a_file_may_be_cleared_away_once_it_is_stored(spark, tmp_path, monkeypatch):
    append = LocalTables.append

    def append_and_clear(tables, name, rows):
        append(tables, name, rows)
        if name == "segments":
            (tmp_path / "in" / "1.csv").unlink()

    monkeypatch.setattr(LocalTables, "append", append_and_clear)
    write_rows(tmp_path / "in" / "1.csv", first=0)
    assert len(banditlib.replay(tmp_path / "in", tmp_path / "run", config=SMALL).events) == 5


def test_follow_learns_a_frame_and_waits(spark, tmp_path):
    with following(clicks(), tmp_path, SMALL) as wait_for_segments:
        wait_for_segments(1)
    assert banditlib.report(tmp_path)["events"] == 200


@pytest.mark.long
def test_overlapping_calls_leave_the_users_session_as_it_was(spark, unbroken, days, tmp_path):
    before = spark.conf.getAll
    write_rows(tmp_path / "in" / "1.csv", first=0)
    with following(tmp_path / "in", tmp_path / "first", SMALL) as wait_for_segments:
        wait_for_segments(1)
        assert spark.conf.getAll == before
        banditlib.replay(days, tmp_path / "second", config=CONFIG | {"tasks": 2})
    assert spark.conf.getAll == before
    banditlib.replay(clicks(), config=SMALL)
    assert spark.active() is spark
    assert_same_tables(tmp_path / "second", unbroken)
