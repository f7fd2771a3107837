import shutil

import pandas as pd
import pyarrow as pa
import pytest
from deltalake import DeltaTable, write_deltalake

import banditlib
from banditlib.core.markers import DUPLICATE_MESSAGE
from banditlib.live.join import ORPHAN
from banditlib.store.local import LocalTables
from tests.live.traffic import as_learnt, as_sent, drop_file, impression, learn, part, reward, split_rewards, visits
from tests.live.versions import state
from tests.logs import stored

POLICY = {"policies": {"ucb1": {}}}


@pytest.fixture(scope="module")
def folder_run(tmp_path_factory):
    """Two micro-batches of one stream with upkeep after the second, and a copy of the run after the first."""
    root = tmp_path_factory.mktemp("live")
    config = POLICY | {"live": {"impressions": {"folder": str(root / "in")}}, "upkeep_commits": 3, "keep_seconds": 0}
    drop_file(root / "in", "1.jsonl", [*visits(200), "not json"])
    banditlib.learn(config, root / "run", drain=True)
    shutil.copytree(root / "run", root / "earlier")
    model = banditlib.load_model(root / "run")
    records = [model.rank("new user", ["item-1", "new item"]).record | {"reward": 1} for _ in range(20)]
    drop_file(root / "in", "2.jsonl", [*visits(110, first=200), *visits(200), *records])
    banditlib.learn(config, root / "run", drain=True)
    return root, config


def test_every_event_is_learnt_once_and_decision_records_are_read_as_they_are(folder_run):
    run = banditlib.open_run(folder_run[0] / "run")
    assert run.progress[["events", "rejected"]].to_numpy().tolist() == [[0, 0], [200, 1], [130, 200]]
    assert run.user_state["updates"].sum() == run.item_state["updates"].sum() == 330
    assert run.user_state.set_index("user_id")["logged_reward"]["new user"] == 20
    assert run.rejects["reason"].value_counts()[DUPLICATE_MESSAGE] == 200
    assert (run.progress[["events_per_second", "lag_seconds"]][1:] > 0).all(axis=None)
    assert banditlib.report(run.path)["events"] == 330


def test_upkeep_leaves_one_file_and_one_row_for_each_user(folder_run):
    run = folder_run[0] / "run"
    assert len(stored(run, "user_state")) == 31
    assert [len(list((run / name).glob("*.parquet"))) for name in ("user_state", "metrics", "progress")] == [1, 1, 1]


@pytest.mark.parametrize(
    ("restored", "message"),
    [
        ("user_state", "user_state does not agree with progress"),
        ("item_state", "item_state does not agree with progress"),
        ("metrics", "metrics does not agree with progress"),
        ("progress", "does not agree with progress"),
        ("events", "events does not agree with segments"),
        ("rejects", "rejects does not agree with segments"),
        ("messages", "messages does not agree with segments"),
        ("segments", "which the log .* does not hold"),
    ],
)
def test_parts_from_another_moment_are_refused_before_anything_changes(folder_run, tmp_path, restored, message):
    root, config = folder_run
    run = shutil.copytree(root / "run", tmp_path / "run")
    shutil.rmtree(run / restored)
    shutil.copytree(root / "earlier" / restored, run / restored)
    before = sorted(run.rglob("*.json"))
    with pytest.raises(banditlib.BanditError, match=message):
        banditlib.learn(config, run, drain=True)
    assert sorted(run.rglob("*.json")) == before


def test_a_run_that_was_restored_whole_reads_its_sources_again_from_there(folder_run, tmp_path):
    root, config = folder_run
    run = banditlib.learn(config, shutil.copytree(root / "earlier", tmp_path / "run"), drain=True)
    assert state(run) == state(root / "run")


def test_progress_restored_by_one_commit_is_refused_though_it_looks_like_a_crash(folder_run, tmp_path):
    root, config = folder_run
    run = shutil.copytree(root / "earlier", tmp_path / "run")
    progress = DeltaTable(run / "progress")
    progress.restore(progress.version() - 1)
    with pytest.raises(banditlib.BanditError, match="does not agree with progress"):
        banditlib.learn(config, run, drain=True)


@pytest.mark.long
def test_two_kafka_topics_survive_a_failed_write_and_replay_to_the_same_state(
    traffic_goes_on, spark, broker, tmp_path, monkeypatch
):
    impressions, clicks = split_rewards(visits(300))
    append, failing = LocalTables.append, ["segments", "progress"]

    def fail_once(tables, name, rows):
        if name in failing and tables.exists(name):
            failing.remove(name)
            raise ConnectionError("the store went away")
        append(tables, name, rows)

    monkeypatch.setattr(LocalTables, "append", fail_once)
    live = {name: {"kafka": broker.address, "topic": broker.create_topic()} for name in ("impressions", "rewards")}
    config = POLICY | {"live": live | {"wait_seconds": 30, "attribution_hours": 0.01}}
    broker.send(live["impressions"]["topic"], [*impressions, b"\xff", impressions[0]])
    broker.send(
        live["rewards"]["topic"],
        [*(c for c in clicks if c["timestamp"] < impressions[280]["timestamp"]), reward("nobody", 5)],
    )
    banditlib.learn(config, tmp_path / "run", drain=True)
    assert banditlib.report(tmp_path / "run")["events"] == 270  # The last 30 seconds still wait for rewards.

    broker.send(live["rewards"]["topic"], [c for c in clicks if c["timestamp"] >= impressions[280]["timestamp"]])
    broker.send(live["impressions"]["topic"], [impression("much later", 1000)])
    banditlib.learn(config, tmp_path / "run", drain=True)

    run = banditlib.open_run(tmp_path / "run")
    assert not failing
    assert (run.progress["events"].sum(), run.progress["logged_reward"].sum()) == (300, len(clicks))
    assert sorted(run.rejects["reason"]) == [
        DUPLICATE_MESSAGE,
        "the message is not one JSON object of at most 1 MiB",
        ORPHAN,
    ]
    banditlib.replay(tmp_path / "run", tmp_path / "again", config=config)
    for name in ("user_state", "item_state"):
        assert getattr(banditlib.open_run(tmp_path / "again"), name).equals(getattr(run, name))
    assert stored(tmp_path / "again", "metrics").equals(stored(tmp_path / "run", "metrics"))


@pytest.mark.long
def test_a_delta_table_continues_a_replays_model_as_if_the_replay_had_gone_on(spark, tmp_path):
    days = [pd.DataFrame(visits(100, first=first)).assign(age=range(100)) for first in (0, 100)]
    settings = POLICY | {"learn_from": "all", "doubly_robust": False, "table": {"user_features": ["age"]}}
    banditlib.replay(days[0], tmp_path / "replay", config=settings)
    spark.createDataFrame(days[1]).write.format("delta").save(str(tmp_path / "traffic"))
    live = {"start_from": str(tmp_path / "replay"), "live": {"impressions": {"delta": str(tmp_path / "traffic")}}}
    banditlib.learn(settings | live, tmp_path / "live", drain=True)
    banditlib.replay(days[1], tmp_path / "replay", config=settings)

    continued, replayed = (banditlib.open_run(tmp_path / name) for name in ("live", "replay"))
    assert (
        stored(tmp_path / "replay", "progress")["shared_state"][-1]
        == stored(tmp_path / "live", "progress")["shared_state"][-1]
    )
    assert continued.user_state["updates"].tolist() == replayed.user_state["updates"].tolist()
    assert continued.user_state["events"].sum() == 100
    latest = [
        {row["item_id"]: row["state"] for row in stored(run.path, "item_state").to_pylist()}
        for run in (continued, replayed)
    ]
    assert latest[0] == latest[1]


@pytest.mark.long
def test_a_delta_table_is_read_on_from_its_version_and_refused_once_it_is_made_anew(spark, tmp_path):
    sent, table = list(visits(400)), tmp_path / "table"
    for numbers, events in (((3, 1, 2, 0), 200), ((), 200), ((4, 6, 7, 5), 400)):
        for number in numbers:
            write_deltalake(table, pa.Table.from_pylist(part(sent, number)), mode="append")
        run = learn(tmp_path, wait_seconds=5, impressions={"delta": str(table)})
        assert as_learnt(run) == as_sent(sent[:events])
    assert len(run.progress) == 3

    shutil.rmtree(table)
    write_deltalake(table, pa.Table.from_pylist(sent))
    with pytest.raises(banditlib.BanditError, match="was made anew"):
        learn(tmp_path, wait_seconds=5, impressions={"delta": str(table)})
