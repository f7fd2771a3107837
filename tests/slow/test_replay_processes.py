"""A replay's tables are the same, to the bit, however it is run."""

import signal
import sys

import pytest

import banditlib
from tests.logs import assert_same_tables
from tests.slow.processes import COMMAND, commits, killed_after, output_of, run, started, submit, wait_for
from tests.worlds import DATA

pytestmark = pytest.mark.slow

POLICIES = ["hlinucb", "hlinucb-pooled", "linucb", "random"]


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    return banditlib.generate(tmp_path_factory.mktemp("log"), 600_000, days=2)[0].parent


@pytest.fixture(scope="module")
def two_cores(spark, log, tmp_path_factory):
    folder = tmp_path_factory.mktemp("two-cores")
    banditlib.replay(log, folder, policies=POLICIES)
    return folder


def arguments(log, out):
    return [log, "--out", out, *(f"--policy={name}" for name in POLICIES)]


def test_two_executors_under_spark_submit(two_cores, log, tmp_path):
    assert run(*submit("replay.py"), *arguments(log, tmp_path)) == 0
    assert_same_tables(tmp_path, two_cores)


@pytest.mark.parametrize(
    "engine_options", [["--master", "local[1]"], ["--engine", "embedded"]], ids=["spark", "embedded"]
)
def test_sigkill_in_the_middle_of_commits(two_cores, log, tmp_path, engine_options):
    command = ["replay", *arguments(log, tmp_path), *engine_options, "--set", "commit_events=1"]
    with started(*COMMAND, *command) as process:
        wait_for(lambda: list(tmp_path.glob("_staging/*/*.parquet")), process)
    for table in ("events", "items", "segments", "user_state", "metrics", "item_state", "progress"):
        assert run(*killed_after(table), *command) == -signal.SIGKILL, table
    assert run(*COMMAND, *command) == 0
    assert_same_tables(tmp_path, two_cores)
    assert not (tmp_path / "_staging").exists()


@pytest.mark.parametrize("engine_name", ["embedded", "spark"])
def test_a_fault_is_one_line_with_no_stack_trace(tmp_path, engine_name):
    done = output_of(*COMMAND, "replay", DATA / "r6a-cut-short.gz", "--out", tmp_path, "--engine", engine_name)
    lines = [line for line in done.stderr.splitlines() if not line.startswith(("Using", "Reading"))]
    assert (done.returncode, len(lines)) == (1, 1)
    assert "r6a-cut-short.gz is cut short" in lines[0]


@pytest.mark.parametrize("engine_name", ["embedded", "spark"])
def test_ctrl_c_ends_a_replay_and_loses_nothing(two_cores, log, tmp_path, engine_name):
    command = ["replay", *arguments(log, tmp_path), "--engine", engine_name]
    with started(*COMMAND, *command) as process:
        wait_for(lambda: list(tmp_path.glob("_staging/*")), process)
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 130
    assert not commits(tmp_path, "progress")
    assert run(*COMMAND, *command) == 0
    assert_same_tables(tmp_path, two_cores)


INTERRUPTED_PROGRAM = """
import signal, sys, threading, time
from pyspark import SparkContext
from banditlib.engines.spark.engine import spark_engine

def interrupt_the_job():
    while not tracker.getActiveJobsIds():
        time.sleep(0.05)
    signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

with spark_engine("local[1]") as engine, engine.sole_writer(sys.argv[1]) as tables:
    engine.cores
    tracker = SparkContext.getOrCreate().statusTracker()
    if sys.argv[2] == "notebook":
        signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Thread(target=interrupt_the_job).start()
    try:
        with engine.run([lambda: time.sleep(600)], tables):
            pass
    except KeyboardInterrupt:
        deadline = time.monotonic() + 20
        while tracker.getActiveJobsIds() and time.monotonic() < deadline:
            time.sleep(0.05)
        print(tracker.getJobInfo(0).status)
"""


@pytest.mark.parametrize("kind", ["script", "notebook"])
def test_ctrl_c_cancels_the_tasks_of_a_program_that_lives_on(tmp_path, kind):
    assert output_of(sys.executable, "-c", INTERRUPTED_PROGRAM, tmp_path, kind).stdout.split() == ["FAILED"]
