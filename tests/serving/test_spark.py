"""Scoring in bulk, and the way from decisions through `replay` back to a model."""

import json

import numpy as np
import pyarrow as pa
import pytest

import banditlib
from banditlib import BanditError, load_model, score_frame
from banditlib.engines.spark.visits import id_text
from banditlib.formats.table.ids import whole_ids
from banditlib.formats.table.values import as_text
from tests.serving.runs import CONTEXT, ITEM_IDS, UNSEEN_ITEM, StoredRun, served

PLANS = ["free", "plus", "pro", "team"]
CONFIG = {"policies": {"linucb-disjoint": {}}, "learn_from": "all", "table": {"user_features": ["age", "plan"]}}


def test_a_frame_gets_the_learners_scores_as_of_the_call(spark, tmp_path):
    run = StoredRun(tmp_path).commit().commit(users=3)
    pairs = [(user, item) for user in ("0", "4", "new") for item in ("1", "7", UNSEEN_ITEM)] + [("0", "1")]
    expected = [(user, item, run.scores(user, [item])[item]) for user, item in pairs]
    *half_written, _ = run.learn().items()
    run.write(dict(half_written))

    frame = spark.createDataFrame([*pairs, (None, "1"), ("0", None)], "user_id string, item_id string")
    scored = score_frame(tmp_path, frame)
    run.write({"progress": run.marker()})
    assert scored.columns == ["user_id", "item_id", "score"]
    assert sorted(map(tuple, scored.collect()), key=repr) == sorted(
        [*expected, (None, "1", None), ("0", None, None)], key=repr
    )
    assert "Broadcast" not in scored._jdf.queryExecution().executedPlan().toString()


@pytest.mark.long
def test_visitors_without_ids_and_lists_of_candidates(spark, tmp_path):
    StoredRun(tmp_path, "hlinucb-pooled").commit()
    rng, model = np.random.default_rng(1), load_model(tmp_path)
    rows = [(row, rng.random(6).tolist(), rng.permutation(14)[: row % 9].tolist()) for row in range(30)]
    frame = spark.createDataFrame([*rows, (30, CONTEXT, None)], "row int, context array<double>, candidates array<int>")
    *scored, without_list = sorted(score_frame(tmp_path, frame).collect())
    assert without_list.scores is None
    for (_, context, candidates), row in zip(rows, scored, strict=True):
        expected = served(model, None, candidates, context) if candidates else {}
        assert row.scores == [expected[item] for item in candidates]


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ("user_id string", "lacks a column 'item_id' or 'candidates'"),
        ("user_id string, candidates string", "must be an array"),
        ("item_id string", "lacks the feature 'context'"),
        ("userId string, UserID string, item_id string", "2 columns that could be 'user_id'"),
    ],
)
def test_a_frame_of_the_wrong_shape_is_refused(spark, stored, schema, message):
    with pytest.raises(BanditError, match=message):
        score_frame(stored.path, spark.createDataFrame([], schema))


def test_spark_spells_user_ids_as_a_log_does(spark):
    texts = ["7", "007", "7.0", "7,0", "-7.", "7.5", "1.2345678E7", "1.23456785E7", "1e+05", "9.9E15", "NaN", "", None]
    numbers = [7.0, 7.5, 12345678.0, float("nan"), None, 1e15]
    rows = pa.table({"text": texts, "number": numbers + [0.0] * (len(texts) - len(numbers))})
    frame = spark.createDataFrame(rows)
    spelt = frame.select(*(id_text(frame[field.name], field.dataType, True) for field in frame.schema)).toArrow()
    for found, given in zip(spelt.columns, rows.columns, strict=True):
        assert found.to_pylist() == whole_ids(as_text(given.combine_chunks())).to_pylist()


def test_only_a_spark_frame_is_scored(stored):
    with pytest.raises(BanditError, match="needs a Spark DataFrame, not list"):
        score_frame(stored.path, [])


@pytest.mark.long
def test_replay_learns_from_decision_records_as_they_are(spark, tmp_path):
    rng, log, run = np.random.default_rng(2), tmp_path / "log", tmp_path / "it's a `run` [é]; 100%"
    log.mkdir()

    def visitor():
        return f"user {rng.integers(20)}", {"age": int(rng.integers(18, 80)), "plan": str(rng.choice(PLANS))}

    def replay(name, records):
        (log / name).write_text("".join(json.dumps(record) + "\n" for record in records))
        banditlib.replay(log, run, config=CONFIG)

    shown = {"item_id": "0", "candidates": ITEM_IDS[:4], "propensity": 0.25, "reward": 0.0}
    visits = [visitor() for _ in range(40)]
    replay("1.jsonl", [shown | {"timestamp": 1_700_000_000, "user_id": user} | known for user, known in visits])

    model, records = load_model(run, exploration=0.5, seed=0), []
    for user, features in (visitor() for _ in range(600)):
        decision = model.rank(user, ITEM_IDS[:4], features=features)
        records.append(decision.record | {"reward": float(int(decision.items[0]) == PLANS.index(features["plan"]))})
    replay("2.jsonl", records)
    progress = banditlib.open_run(run).progress
    assert (progress["events"].tolist(), progress["rejected"].sum()) == ([40, 600], 0)
    assert progress["min_propensity"][1] == min(record["propensity"] for record in records)

    assert model.refresh()
    expected = [served(model, "user 1", ITEM_IDS[:4], {"age": 30, "plan": plan}) for plan in PLANS]
    assert [max(scores, key=scores.get) for scores in expected] == ITEM_IDS[:4]
    rows = [(plan, 30, "user 1", ITEM_IDS[:4]) for plan in PLANS]
    frame = spark.createDataFrame(rows, "plan string, age int, user_id string, candidates array<string>")
    scored = sorted(score_frame(run, frame).collect())
    assert [dict(zip(ITEM_IDS[:4], row.scores, strict=True)) for row in scored] == expected
