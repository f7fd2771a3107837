"""After each kind of fault, a live run ends with the tables of an unbroken one."""

import random
import signal
import time

import pytest

import banditlib
from tests.live.traffic import drop_file, split_rewards, visits
from tests.logs import assert_same_tables, stored
from tests.slow.processes import COMMAND, commits, is_executor, killed_after, run, started, submit, wait_for

pytestmark = pytest.mark.slow

LEARNT = 1_480
# In the order in which one micro-batch commits them.
TABLES = ("messages", "events", "items", "rejects", "segments", "user_state", "metrics", "item_state", "progress")


def traffic(garbage):
    """Each 200 impressions have new items, duplicates and garbage, so their micro-batch commits to every table."""
    impressions, clicks = split_rewards(visits(1_480, items=3_000))
    for at in range(1_400, 0, -100):
        impressions[at:at] = [garbage, impressions[at - 1]]
    return impressions, clicks


@pytest.fixture(scope="module")
def config(broker, tmp_path_factory):
    """Eight micro-batches of two topics."""
    impressions, clicks = traffic(b"garbage")
    topics = broker.create_topic(), broker.create_topic()
    broker.send(topics[0], impressions)
    broker.send(topics[1], clicks)
    file = tmp_path_factory.mktemp("config") / "live.toml"
    file.write_text(
        f"""tasks = 2
        window = 100
        poll_seconds = 0.2
        [live]
        wait_seconds = 20
        impressions = {{ kafka = "{broker.address}", topic = "{topics[0]}", max_per_batch = 200 }}
        rewards = {{ kafka = "{broker.address}", topic = "{topics[1]}" }}
        """
    )
    return file


@pytest.fixture(scope="module")
def unbroken(spark, config, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    banditlib.learn(config, folder, drain=True)
    assert stored(folder, "progress")["events"].to_pylist().count(0) == 1
    assert banditlib.report(folder)["events"] == LEARNT
    return folder


def assert_same_run(folder, unbroken):
    assert_same_tables(folder, unbroken)
    assert banditlib.open_run(folder).rejects.equals(banditlib.open_run(unbroken).rejects)
    assert sum(stored(folder, "events")["events"].to_pylist()) == LEARNT


def kill_again_and_again(config, out, longest_seconds):
    command, moments = ["learn", "--config", config, "--out", out, "--drain"], random.Random(0)
    for table in TABLES:
        assert run(*killed_after(table), *command) == -signal.SIGKILL, table
    for _ in range(3):
        before = commits(out, "messages")
        with started(*COMMAND, *command) as process:
            wait_for(lambda before=before: commits(out, "messages") > before, process)
            moment = time.monotonic() + moments.uniform(0, longest_seconds)
            # A round reaches two micro-batches at most, so that the next round has some left on a fast machine too.
            while time.monotonic() < moment and commits(out, "messages") == before + 1:
                time.sleep(0.01)


def test_sigkill_after_each_table_commit_and_at_random_moments(config, unbroken, tmp_path):
    kill_again_and_again(config, tmp_path, longest_seconds=1)
    banditlib.learn(config, tmp_path, drain=True)
    assert_same_run(tmp_path, unbroken)


def test_the_same_kills_on_the_embedded_engine_end_as_an_unbroken_run_on_spark(spark, tmp_path):
    impressions, clicks = traffic("garbage")
    for start in range(0, len(impressions), 100):
        drop_file(tmp_path / "in", f"{start:04}.jsonl", impressions[start : start + 100])
    drop_file(tmp_path / "rewards", "all.jsonl", clicks)
    config = tmp_path / "live.toml"
    config.write_text(
        f"""engine = "embedded"
        tasks = 2
        window = 50
        [live]
        wait_seconds = 20
        impressions = {{ folder = "{tmp_path / "in"}", max_per_batch = 1 }}
        rewards = {{ folder = "{tmp_path / "rewards"}" }}
        """
    )
    banditlib.learn(config, tmp_path / "unbroken", drain=True, engine="spark")
    kill_again_and_again(config, tmp_path / "run", longest_seconds=0.1)
    banditlib.learn(config, tmp_path / "run", drain=True)
    assert_same_run(tmp_path / "run", tmp_path / "unbroken")


def test_a_killed_executor(config, unbroken, tmp_path):
    with started(*submit("learn.py"), "--config", config, "--out", tmp_path, "--drain") as process:
        wait_for(lambda: commits(tmp_path, "segments") > 2, process)
        executors = list(filter(is_executor, process.children(True)))
        assert len(executors) == 2
        executors[0].kill()
        assert process.wait(900) == 0
    assert_same_run(tmp_path, unbroken)


def test_a_broker_restart_a_second_writer_and_sigterm(broker, config, unbroken, tmp_path):
    with started(*COMMAND, "learn", "--config", config, "--out", tmp_path) as process:
        wait_for(lambda: commits(tmp_path, "progress") > 1, process)
        with pytest.raises(banditlib.BanditError, match="another job is writing"):
            banditlib.learn(config, tmp_path, drain=True)
        broker.restart()
        wait_for(lambda: commits(tmp_path, "segments") > 3, process)
        process.terminate()
        assert process.wait(300) == 0
    assert commits(tmp_path, "progress") == len(stored(tmp_path, "segments"))
    banditlib.learn(config, tmp_path, drain=True)
    assert_same_run(tmp_path, unbroken)
