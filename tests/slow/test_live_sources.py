"""Live sources at sizes, or over numbers of micro-batches, that take too long for every run of the tests."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pytest
from deltalake import write_deltalake

import banditlib
from banditlib.core.notices import Code
from banditlib.live import job as learn_job
from tests.jobs.test_changing_items import wait_until
from tests.live.broker import Broker
from tests.live.traffic import START, as_learnt, as_sent, drop_file, impression, learn, part, split_rewards, visits
from tests.live.versions import notices

pytestmark = pytest.mark.slow


def test_a_file_of_208_mib_is_learnt(spark, tmp_path):
    pool = [f"item-{item}" for item in range(20)]
    (tmp_path / "in").mkdir()
    sent = size = 0
    with (tmp_path / "in" / "large.jsonl").open("w") as file:
        while size < 208 * 2**20:
            event = impression(sent, sent // 100, sent % 5_000, pool[sent % 20], candidates=pool, reward=sent % 2)
            size += file.write(json.dumps(event) + "\n")
            sent += 1
    run = learn(tmp_path, restarts=0, impressions={"folder": str(tmp_path / "in")})
    assert run.progress[["events", "logged_reward", "rejected"]].sum().tolist() == [sent, sent // 2, 0]


def test_rewards_in_a_delta_table_are_read_before_a_folder_moves_the_clock(spark, tmp_path):
    sent = list(visits(190))
    impressions, clicks = split_rewards(sent)
    drop_file(tmp_path / "in", "1.jsonl", [*impressions, impression("far later", 10**6)])
    for number in (3, 1, 2, 0):
        write_deltalake(tmp_path / "table", pa.Table.from_pylist(part(clicks, number)), mode="append")
    rewards = {"delta": str(tmp_path / "table")}
    run = learn(tmp_path, wait_seconds=5, impressions={"folder": str(tmp_path / "in")}, rewards=rewards)
    assert (as_learnt(run), len(run.rejects)) == ([*as_sent(sent), (START + 10**6, "u", "a", 0)], 0)


def test_a_running_job_takes_a_reversed_backlog_and_reports_a_rewritten_file(spark, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(learn_job, "IDLE_SECONDS", 0.5)
    sent = list(visits(600))
    for number in reversed(range(12)):
        drop_file(tmp_path / "in", f"{number}.jsonl", part(sent, number))
    live = {"wait_seconds": 5, "impressions": {"folder": str(tmp_path / "in"), "max_per_batch": 1}}
    assert as_learnt(learn(tmp_path, **live)) == as_sent(sent)

    stop = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        job = pool.submit(banditlib.learn, {"policies": {"ucb1": {}}, "live": live}, tmp_path / "run", stop=stop)
        try:
            drop_file(tmp_path / "in", "11.jsonl", visits(5, first=600))
            wait_until(lambda: "11.jsonl" in caplog.text, job)
        finally:
            stop.set()
    assert notices(job.result()) == {(Code.REWRITTEN_FILE, str(tmp_path / "in" / "11.jsonl")): 1}


def test_a_topic_that_was_made_anew_is_refused_and_recorded_once(spark, tmp_path):
    sent = list(visits(60))
    with Broker(tmp_path) as broker:
        topic = broker.create_topic(2)
        source = {"kafka": broker.address, "topic": topic}
        broker.send(topic, sent[:40])
        learn(tmp_path, impressions=source)
        broker.recreate(topic, partitions=1)
        broker.send(topic, sent[40:50], partitions=1)
        with pytest.raises(banditlib.BanditError, match="from offset 20 to 10, and its offsets 0 to 9 are skipped"):
            learn(tmp_path, impressions=source)
        broker.send(topic, sent[50:], partitions=1)
        with pytest.raises(banditlib.BanditError, match=f"partition {topic}/0 was deleted or cut back"):
            learn(tmp_path, impressions=source)
        run = learn(tmp_path, impressions=source | {"options": {"failOnDataLoss": "false"}})
    assert as_learnt(run) == as_sent(sent[:40] + sent[50:])
    assert [reset.split()[3:6] for _, reset in notices(run)] == [["0", "went", "back"], ["1", "is", "gone"]]
    assert sum(run.progress["notices"].map(len)) == 2
