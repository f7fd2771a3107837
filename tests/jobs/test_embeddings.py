"""Lists of numbers through whole commands, and policies that cannot take their width."""

from typing import ClassVar

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from deltalake import write_deltalake

import banditlib
from banditlib import BanditError
from banditlib.ingestion.table import TableFormat
from banditlib.learning.records import Records
from banditlib.policies.base import Layout, Policy, Shape
from banditlib.policies.registry import find_policy
from banditlib.store.local import LocalTables
from tests.live.traffic import START, drop_file

CONFIG = {"policies": {"random": {}}, "table": {"user_features": ["taste"]}}


def clicks(count=60, length=600):
    random = np.random.default_rng(0)
    tastes = [None, *random.normal(size=(count - 1, length)).astype(np.float32)]
    columns = {"timestamp": START + np.arange(count), "user_id": "u", "item_id": random.choice(["a", "b"], count)}
    return pd.DataFrame(columns | {"reward": random.integers(0, 2, count), "taste": tastes})


def items(length=600):
    return pd.DataFrame({"item_id": ["a", "b"], "text": list(np.eye(2, length))})


def contexts(run):
    return np.stack(run.events["context"])


@pytest.mark.long
def test_a_delta_table_and_a_models_records_give_the_frames_contexts(tmp_path):
    rows = clicks()
    run = banditlib.replay(rows, config=CONFIG, items=items(), engine="embedded")
    assert contexts(run).shape == (60, 601)
    assert [len(features) for features in run.item_state["features"]] == [601, 601]

    write_deltalake(tmp_path / "delta", pa.Table.from_pandas(rows))
    model = banditlib.load_model(run.path)
    records = [model.rank("u", ["a", "b"], features={"taste": taste}).record for taste in rows["taste"]]
    drop_file(tmp_path / "records", "1.jsonl", records)
    for source in ("delta", "records"):
        other = banditlib.replay(tmp_path / source, config=CONFIG, engine="embedded")
        assert contexts(other).tobytes() == contexts(run).tobytes()


@pytest.mark.long
def test_a_spark_frame_and_live_messages_give_the_same_contexts(spark, tmp_path):
    rows = clicks()
    run = banditlib.replay(rows, config=CONFIG, engine="embedded")
    frame = spark.createDataFrame(pa.Table.from_pandas(rows))
    assert contexts(banditlib.replay(frame, config=CONFIG)).tobytes() == contexts(run).tobytes()

    messages = pa.Table.from_pandas(rows).to_pylist()
    drop_file(tmp_path / "in", "1.jsonl", [*messages, messages[1] | {"taste": [1]}])
    live = {"live": {"impressions": {"folder": str(tmp_path / "in")}}, "start_from": str(run.path)}
    learnt = banditlib.learn(CONFIG | live, tmp_path / "live", drain=True)
    assert contexts(learnt).tobytes() == contexts(run).tobytes()
    assert learnt.rejects["reason"].tolist() == ["the feature 'taste' is a list whose length is not 600"]


@pytest.mark.long
def test_a_frame_with_lists_is_scored_as_rank_scores(spark):
    rows = clicks(length=3)
    run = banditlib.replay(rows, config=CONFIG | {"policies": {"linucb-disjoint": {}}}, engine="embedded")
    model = banditlib.load_model(run.path)
    scored = banditlib.score_frame(run.path, spark.createDataFrame(pa.Table.from_pandas(rows))).collect()
    for row in scored:
        assert [row.score] == model.rank("u", [row.item_id], features={"taste": row.taste}).scores


def test_replay_refuses_a_square_policy_before_it_parses_and_ingest_does_not(tmp_path, monkeypatch):
    config = CONFIG | {"policies": {"random": {}, "linucb-disjoint": {}}, "engine": "embedded"}
    refusal = "linucb-disjoint .* each item's state grows with the square of the 601 user features; use hlinucb-pooled"
    assert banditlib.ingest(clicks(), tmp_path / "log", config=config)["events"] == 60
    with pytest.raises(BanditError, match=refusal):
        banditlib.replay(tmp_path / "log", config=config)

    monkeypatch.setattr(TableFormat, "parsing", lambda *_: pytest.fail("the input was parsed"))
    with pytest.raises(BanditError, match=refusal):
        banditlib.replay(clicks(), tmp_path / "run", config=config)
    assert not LocalTables(str(tmp_path / "run")).exists("segments")
    monkeypatch.undo()
    assert len(contexts(banditlib.replay(clicks(), tmp_path / "run", config=CONFIG, engine="embedded"))) == 60


def test_learn_refuses_a_square_policy_before_it_stores(spark, tmp_path):
    items().to_parquet(tmp_path / "items.parquet")
    drop_file(tmp_path / "in", "1.jsonl", [])
    config = {"policies": {"linucb": {}}, "table": {"items": str(tmp_path / "items.parquet")}}
    config["live"] = {"impressions": {"folder": str(tmp_path / "in")}}
    with pytest.raises(BanditError, match="each user's state grows with the square of the 601 item features"):
        banditlib.learn(config, tmp_path / "run", drain=True)
    assert not LocalTables(str(tmp_path / "run")).exists("segments")


class Long(Policy):
    name: ClassVar[str] = "long"

    def layout(self, shape):
        return Layout(user={"weights": (100, shape.user_features)})


@pytest.mark.parametrize(
    ("policy", "shape", "end"),
    [
        (
            find_policy("hlinucb")(),
            Shape(4097, 4097),
            "each user's state grows with the square of the 4,097 item features;",
        ),
        (find_policy("linucb-hybrid")(), Shape(30, 40), "square of the 40 user features and of the 30 item features;"),
        (Long(), Shape(1, 4097), "over the limit of 200,000; use fewer features or another policy"),
    ],
)
def test_a_refusal_blames_only_the_features_that_are_squared(policy, shape, end):
    with pytest.raises(BanditError, match=end):
        Records.of(policy, shape)
