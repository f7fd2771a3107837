"""`decide_frame`. What a task does is tested without Spark, beside `rank` and `slate`."""

import pickle
from collections import Counter

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from pyspark.sql import functions as sql

import banditlib
from banditlib import BanditError, decide_frame, load_model
from banditlib.engines.opening import open_stored_run
from banditlib.engines.spark.deciding import Asked
from banditlib.serving.frames import batches, deciding
from banditlib.serving.frames.batches import Commit
from banditlib.serving.frames.deciding import Campaign, DecidingTask, draw_keys
from banditlib.serving.model import decide
from tests.features.shop import ITEMS, PLANS, learn, settings, visits
from tests.live.traffic import drop_file

NAMES = ["plan", "age", "region"]
VISITOR = {"plan": "free", "age": 40.0, "region": "north"}
VISITORS = "user_id string, plan string, age double, region string"
ID_LISTS = pa.list_(pa.string())
EXPLORATION = 0.3


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Young enough for the default policy to spread its choices."""
    return learn(tmp_path_factory.mktemp("campaign"), visits(400), NAMES, "embedded")


def task_decisions(run, rows, k=1, catalogue=None, **columns):
    commit, users = Commit.of(open_stored_run(run), None), load_model(run)._users
    given = {name: [row.get(name) for row in rows] for name in ("user_id", "candidates", "exclude", "price", *NAMES)}
    asked = Asked(
        users=pa.array(given["user_id"], pa.string()),
        states=pa.array(map(users.get, given["user_id"]), pa.binary()),
        event_ids=pa.array(map(str, range(len(rows))), pa.string()),
        turns=pa.repeat(1, len(rows)),
        times=pa.repeat(0, len(rows)),
        candidates=pa.array(given["candidates"], ID_LISTS),
        excluded=pa.array(given["exclude"], ID_LISTS),
        features=[*(pa.array(given[name]) for name in NAMES), pa.array(given["price"], pa.list_(pa.float64()))],
    )
    task = DecidingTask(commit, Campaign("", True, k, EXPLORATION, catalogue and pa.array(catalogue)))
    return task.decide(asked._replace(**columns)).to_pylist()


def varied_rows(count):
    rng = np.random.default_rng(0)
    for number in range(count):
        candidates = [*rng.choice([*ITEMS, "new", "newer"], 1 + number % 9).tolist(), ITEMS[0]]  # Some repeat.
        yield VISITOR | {
            "user_id": [f"u{number}", "a stranger", None][number % 3],
            "plan": PLANS[number % 2],
            "candidates": candidates,
            "price": rng.uniform(10, 30, len(candidates)).round(2).tolist(),
            "exclude": [ITEMS[2], "never offered"] if number % 4 else None,
        }


@pytest.mark.parametrize("catalogue", [None, sorted(ITEMS)])
@pytest.mark.parametrize("bytes_held", [1, 2**26])
def test_each_row_gets_what_rank_gives_for_the_same_draws(run, monkeypatch, catalogue, bytes_held):
    monkeypatch.setattr(batches, "_ITEM_BYTES", bytes_held)
    rows = [row | ({"price": None} if catalogue else {}) for row in varied_rows(120)]
    model = load_model(run, exploration=EXPLORATION)
    for row, decided in zip(rows, task_decisions(run, rows, catalogue=catalogue), strict=True):
        prices = {} if catalogue else dict(zip(row["candidates"], row["price"], strict=True))
        offered = [{"id": item, "price": prices[item]} for item in sorted(prices)] or None
        (key,) = draw_keys(pa.array([decided["event_id"]])).tolist()
        features = {name: row[name] for name in NAMES}
        record = decide(model, row["user_id"], offered, 1, features, row["exclude"], False, key).record
        assert decided["slots"] == [{"item_id": record["item_id"], "propensity": record["propensity"]}]
        listed = catalogue or row["candidates"]
        kept = [item for place, item in enumerate(listed) if place not in (decided["left_out"] or ())]
        assert sorted(kept) == sorted({*listed} - {*(row["exclude"] or ())})


def test_pages_have_the_chances_of_slate_and_come_that_often(run):
    pool, count = [*ITEMS[:3], "new", "newer"], 6_000  # The two that it has never seen are tied.
    model = load_model(run, exploration=EXPLORATION, seed=0)
    slates = (model.slate("u1", pool, 3, features=VISITOR) for _ in range(1_000))
    expected = {(one["position"], one["item_id"]): one["propensity"] for slate in slates for one in slate.records}

    pages = [one["slots"] for one in task_decisions(run, [VISITOR | {"user_id": "u1", "candidates": pool}] * count, 3)]
    slots = [
        ((position, slot["item_id"]), slot["propensity"]) for page in pages for position, slot in enumerate(page, 1)
    ]
    assert all(len({slot["item_id"] for slot in page}) == 3 for page in pages)
    assert len(set(slots)) == len(expected) == 15
    assert dict(slots) == pytest.approx(expected)
    for cell, times in Counter(cell for cell, _ in slots).items():
        assert abs(times - count * expected[cell]) < 4 * np.sqrt(count * expected[cell]), cell


@pytest.mark.parametrize(
    ("row", "columns", "cause"),
    [
        ({"candidates": None}, {}, "the user 'u1' has no candidates"),
        ({"candidates": [], "user_id": None}, {}, "an anonymous visitor has no candidates"),
        ({"candidates": ["a", "b", ""]}, {}, "a candidate whose id is null or empty"),
        ({"candidates": ["101", "101.0"]}, {}, "fewer than k = 2 distinct"),
        ({"exclude": ITEMS[1:]}, {}, "fewer than k = 2 distinct"),
        ({"exclude": [None]}, {}, "an excluded item whose id is null"),
        ({"price": [1.0]}, {}, "'price' is not a list with a value for each candidate"),
        ({}, {"times": pa.array([0, None])}, "'u1' has no timestamp"),
        ({}, {"event_ids": pa.array(["e", None])}, "'u1' has no event_id"),
        ({}, {"turns": pa.array([1, 2])}, "'u1' has the same event_id as another row"),
    ],
)
def test_a_bad_row_is_named(run, row, columns, cause):
    good = VISITOR | {"user_id": "u0", "candidates": ITEMS}
    with pytest.raises(BanditError, match=cause):
        task_decisions(run, [good, good | {"user_id": "u1"} | row], 2, **columns)


def test_a_task_is_sent_no_item(run):
    sent = pickle.dumps(Commit.of(open_stored_run(run), None))
    assert not any(record in sent for record in load_model(run)._items.values())


@pytest.mark.long
def test_a_row_keeps_its_decision_and_shares_it_with_no_other(spark, run):
    rows = [(user, *VISITOR.values(), ITEMS) for user in ["u1", "u2", None] * 20]
    frame = spark.createDataFrame(rows, f"{VISITORS}, candidates array<string>").coalesce(1)
    # Each action finds another order of the candidates, and another time.
    shuffled = sql.expr("array_sort(transform(candidates, id -> (xxhash64(id, now()) as draw, id as id))).id")
    frame = frame.withColumns({"candidates": shuffled, "loaded": sql.now(), "price": sql.lit([20] * len(ITEMS))})

    def made(decisions):
        return set(map(tuple, decisions.select("event_id", "user_id", "item_id", "propensity").collect()))

    first, second = (decide_frame(run, frame, exploration=1) for _ in range(2))
    decisions = made(first)
    assert len({event_id for event_id, *_ in decisions}) == len(rows)
    assert len({item for _, user, item, _ in decisions if user == "u1"}) > 3
    assert made(first) == decisions
    assert made(second).isdisjoint(decisions)
    spring = [decide_frame(run, one, campaign="spring") for one in (frame, frame.orderBy(sql.rand(0)))]
    assert made(spring[0]) == made(spring[1])


@pytest.mark.parametrize(("k", "lists_candidates"), [(1, False), (3, True)])
@pytest.mark.long
def test_learn_and_replay_read_the_decisions(spark, run, tmp_path, k, lists_candidates):
    rows = [row for row in varied_rows(40) if len({*row["candidates"]} - {ITEMS[2]}) >= k]
    frame = spark.createDataFrame(
        rows, f"{VISITORS}, exclude array<string>, candidates array<string>, price array<double>"
    )
    offers = sql.arrays_zip(sql.col("candidates").alias("id"), "price")
    frame = (
        frame.withColumn("candidates", offers).drop("price") if lists_candidates else frame.drop("candidates", "price")
    )
    decide_frame(run, frame, k).coalesce(1).write.parquet(str(tmp_path / "in"))
    records = pd.read_parquet(tmp_path / "in").set_index("event_id", verify_integrity=True)
    assert len(records) == k * len(rows)

    config = settings(tmp_path, NAMES, policies={"ucb1": {}}, learn_from="all", engine="embedded")
    config["table"] |= {"position": "position"} if k > 1 else {}
    replayed = banditlib.replay(tmp_path / "in", config=config)
    for read in (replayed, banditlib.learn(config, tmp_path / "live", drain=True)):
        assert as_decided(read.events) == as_decided(records)
        assert read.rejects.empty


def as_decided(rows):
    columns = rows["user_id"].fillna(""), rows["item_id"], rows["propensity"], map(sorted, rows["candidates"])
    return sorted(zip(*columns, strict=True))


@pytest.mark.long
def test_a_stream_is_decided_as_a_batch_is_and_a_large_catalogue_is_not_listed(spark, run, tmp_path, monkeypatch):
    monkeypatch.setattr(deciding, "MAX_CATALOGUE", 5)
    messages = [VISITOR | {"event_id": f"e{number}", "user_id": f"u{number % 3}"} for number in range(9)]
    drop_file(tmp_path / "in", "1.json", [message | {"exclude": ITEMS[:1]} for message in messages])
    schema = f"{VISITORS}, event_id string, exclude array<string>"
    stream, batch = (reader.schema(schema).json(str(tmp_path / "in")) for reader in (spark.readStream, spark.read))
    with pytest.raises(BanditError, match=r"lacks the column 'event_id'\. A stream needs it"):
        decide_frame(run, stream.drop("event_id"))

    writer = decide_frame(run, stream).writeStream.format("memory").queryName("decided")
    writer.trigger(availableNow=True).start().awaitTermination()
    streamed, at_once = (
        sorted(one.drop("timestamp").collect()) for one in (spark.table("decided"), decide_frame(run, batch))
    )
    assert streamed == at_once
    assert [row.event_id for row in streamed] == [message["event_id"] for message in messages]
    record = load_model(run).rank("u1", features=VISITOR, exclude=ITEMS[:1]).record
    assert streamed[0].asDict().keys() == record.keys() - {"timestamp"}
    assert all(streamed[0][key] == record[key] for key in ("catalogue_digest", "catalogue_excluded", "model_version"))


@pytest.mark.parametrize(
    ("columns", "options", "cause"),
    [
        ("customer string", {}, "lacks the column 'user_id'"),
        ("user_id string", {}, "lacks the feature 'plan'"),
        (f"{VISITORS}, candidates array<string>", {}, "lacks the feature 'price'"),
        (f"{VISITORS}, candidates array<struct<price: int>>", {}, "need the field 'id'"),
        (f"{VISITORS}, price int", {}, "give it as an array beside them"),
        (f"{VISITORS}, `Item ID` string", {}, "needs the name 'Item ID' itself"),
        (f"{VISITORS}, position int", {"k": 2}, "needs the name 'position' itself"),
        (f"{VISITORS}, timestamp long", {}, "must be of that type, not bigint"),
        (VISITORS, {"k": 7}, "has only 6 items"),
        (VISITORS, {"k": 0}, "k must be a whole number"),
        (VISITORS, {"exploration": 2}, "exploration must be a number from 0 to 1"),
        (VISITORS, {"campaign": ""}, "campaign must be some text"),
    ],
)
def test_a_frame_that_cannot_be_decided_is_refused_at_once(spark, run, columns, options, cause):
    with pytest.raises(BanditError, match=cause):
        decide_frame(run, spark.createDataFrame([], columns), **options)
