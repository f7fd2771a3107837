"""Kills in a rollback and in the upkeep that runs beside micro-batches; and both on another file system."""

import os
import shutil
import signal

import pytest

import banditlib
from banditlib.live.joiner import UNDONE
from banditlib.store.local import LocalTables
from banditlib.training.snapshots import kept_snapshots
from tests.live.traffic import drop_file, impression, part, split_rewards, visits
from tests.live.versions import served, state
from tests.logs import stored
from tests.slow.processes import COMMAND, commits, killed_after, output_of, run, started, wait_for

pytestmark = pytest.mark.slow

# Where the job is killed in each batch.
KILLS = (
    None,
    "arm_sums",
    "sightings",
    "user_snapshots",
    "item_snapshots",
    "overwrite:snapshots",
    "overwrite:user_state",
)
VISITS, CLICKS = split_rewards(visits(50 * len(KILLS), items=3_000))
IMPRESSIONS = [
    visit | {"ab_test": "main: control=0.5; ucb1=0.5", "arm": ("control", "ucb1")[unit % 2], "ab_unit": str(unit % 40)}
    for unit, visit in enumerate(VISITS)
]


def configure(root):
    """Each batch has new items, retires old ones, takes a snapshot, and gives every table its upkeep."""
    drop_file(root / "rewards", "early.jsonl", CLICKS[::2])
    (root / "live.toml").write_text(
        f"""upkeep_commits = 1
        keep_seconds = 0
        policies.ucb1 = {{}}
        [live]
        wait_seconds = 10
        retire_hours = 0.02
        snapshot_hours = 0.01
        impressions = {{ folder = "{root / "in"}" }}
        rewards = {{ folder = "{root / "rewards"}" }}
        """
    )
    return root / "live.toml"


def send(root, number):
    """Half of the clicks come a batch late."""
    drop_file(root / "rewards", f"{number}.jsonl", part(CLICKS[1::2], number - 1))
    drop_file(root / "in", f"{number}.jsonl", [*part(IMPRESSIONS, number), IMPRESSIONS[max(50 * number - 5, 0)]])


@pytest.fixture(scope="module")
def unbroken(spark, tmp_path_factory):
    root = tmp_path_factory.mktemp("unbroken")
    config = configure(root)
    for number in range(len(KILLS)):
        send(root, number)
        learnt = banditlib.learn(config, root / "run", drain=True)
    assert "retired_items" in [one["code"] for one in banditlib.report(learnt)["findings"]]
    assert learnt.progress["late_rewards"].sum() > 20
    assert len(kept_snapshots(LocalTables(learnt.path))) > 1
    return root / "run"


def assert_same_versions(folder, unbroken):
    assert state(folder) == state(unbroken)
    assert stored(folder, "metrics").equals(stored(unbroken, "metrics"))
    rejects = [banditlib.open_run(one).rejects[["segment", "line", "reason"]] for one in (folder, unbroken)]
    assert rejects[0].equals(rejects[1])
    (test,) = banditlib.report(folder)["ab_tests"]
    assert [test] == banditlib.report(unbroken)["ab_tests"]
    for segment in range(len(KILLS)):
        assert served(folder, "ucb1", segment=segment) == served(unbroken, "ucb1", segment=segment)


def test_sigkill_after_each_commit_of_arms_retirement_snapshots_and_upkeep(engine, unbroken, tmp_path):
    config, out = configure(tmp_path), tmp_path / "run"
    command = ["learn", "--config", config, "--out", out, "--drain", "--engine", engine]
    for number, table in enumerate(KILLS):
        send(tmp_path, number)
        if table:
            assert run(*killed_after(table), *command) == -signal.SIGKILL, table
        banditlib.learn(config, out, drain=True, engine=engine)
    assert_same_versions(out, unbroken)


@pytest.mark.parametrize("table", ["items", "segments", "user_state", "item_state", "progress"])
def test_sigkill_after_each_commit_of_a_rollback(unbroken, tmp_path, table):
    expected, folder = (shutil.copytree(unbroken, tmp_path / name) for name in ("expected", "run"))
    banditlib.rollback(expected, 3)
    assert run(*killed_after(f"{folder}/{table}"), "rollback", folder, "--to", 3) == -signal.SIGKILL
    assert state(folder) == state(expected if table == "progress" else unbroken)
    banditlib.rollback(folder, 3)
    assert_same_versions(folder, expected)
    assert len(stored(folder, "progress")) == len(stored(expected, "progress"))


def test_a_rollback_is_refused_while_the_job_runs(tmp_path):
    config = configure(tmp_path)
    send(tmp_path, 0)
    with started(*COMMAND, "learn", "--config", config, "--out", tmp_path) as process:
        wait_for(lambda: commits(tmp_path, "progress") > 1, process)
        refused = output_of(*COMMAND, "rollback", tmp_path, "--to", 1)
    assert (refused.returncode, "another job is writing" in refused.stderr) == (1, True)


def test_a_run_on_another_file_system_learns_retires_and_rolls_back_as_a_local_one(remote, tmp_path, traffic_goes_on):
    impressions, clicks = split_rewards(visits(150, items=300))
    sources = {name: {"folder": str(tmp_path / name)} for name in ("impressions", "rewards")}
    live = sources | {"wait_seconds": 10, "retire_hours": 0.01, "snapshot_hours": 0.02}
    config = {"policies": {"ucb1": {}}, "live": live}
    runs = tmp_path / "local", f"{remote}/remote"
    for number in range(3):
        repeated = impressions[max(50 * number - 5, 0)]
        drop_file(tmp_path / "impressions", f"{number}.jsonl", [*part(impressions, number), repeated, "bad"])
        drop_file(tmp_path / "rewards", f"{number}.jsonl", part(clicks, number))
        for out in runs:
            banditlib.learn(config, out, drain=True)
    assert state(tmp_path / "remote") == state(tmp_path / "local")

    drop_file(tmp_path / "impressions", "last.jsonl", [impression("far later", 1_000)])
    for out in runs:
        banditlib.rollback(out, 2)
        banditlib.learn(config, out, drain=True)
    local, other = (banditlib.open_run(tmp_path / name) for name in ("local", "remote"))
    assert state(other.path) == state(local.path)
    assert other.events.drop(columns=["candidates", "context"]).equals(
        local.events.drop(columns=["candidates", "context"])
    )
    assert other.rejects.equals(local.rejects)
    assert (len(local.events), (local.rejects["reason"] == UNDONE).sum()) == (140, 10)


def test_sigterm_to_the_job_and_any_jvm_together_is_no_failure(engine, tmp_path):
    config = configure(tmp_path)
    send(tmp_path, 0)
    with started(*COMMAND, "learn", "--config", config, "--out", tmp_path, "--engine", engine) as process:
        wait_for(lambda: commits(tmp_path, "progress") > 1, process)
        send(tmp_path, 1)
        os.killpg(process.pid, signal.SIGTERM)
        assert process.wait(120) == 0
    assert len(banditlib.learn(config, tmp_path, drain=True).events) == 100
