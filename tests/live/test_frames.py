"""`learn` from the user's own streaming DataFrames. `tests/slow/test_live_frames.py` has the rest."""

import os
import time

import pandas as pd
import pytest
from pyspark.sql import functions as sql

import banditlib
from banditlib.core.live_settings import FrameSettings
from banditlib.core.markers import BEFORE_ALL_TIME, QueryBatch, SourcePosition
from banditlib.engines.live import FramePlan, Portion
from banditlib.live.frame_source import FrameSource
from banditlib.live.lanes import Lane
from banditlib.live.sources import Review
from tests.live.frames import CONFIG, files, learn_frames
from tests.live.traffic import as_learnt, as_sent, drop_file, visits

HELD = BEFORE_ALL_TIME


def test_rows_without_ids_are_learnt_once_though_spark_gives_their_batch_again(spark, tmp_path):
    events = list(visits(40))
    rows = files(spark, tmp_path / "in").withColumn("item_id", sql.lower("item_id")).drop("event_id")
    drop_file(tmp_path / "in", "first.json", [event | {"item_id": event["item_id"].upper()} for event in events[:20]])
    learn_frames(tmp_path, rows)

    (tmp_path / "run/_query/commits/0").unlink()  # As after a kill just before Spark wrote it.
    drop_file(tmp_path / "in", "second.json", events[20:])
    os.utime(tmp_path / "in/second.json", (0, 0))  # By default Spark would skip so old a file.
    assert as_learnt(learn_frames(tmp_path, rows)) == as_sent(events)


def test_what_cannot_be_learnt_from_is_refused_before_anything_is_read(spark, tmp_path):
    rows = files(spark, tmp_path / "in")
    folder = {"folder": str(tmp_path / "in")}
    refusals = {
        "impressions is not streaming": {"impressions": spark.range(1)},
        "rewards must be a streaming DataFrame": {"impressions": rows, "rewards": pd.DataFrame()},
        "impressions must be a streaming DataFrame": {"impressions": "in"},
        r"needs a \[live.impressions\] section": {"rewards": rows},
        r"has \[live.impressions\]; give all": {"impressions": rows, "overrides": {"live.impressions": folder}},
        r"has \[live.rewards\]; give all": {"impressions": rows, "overrides": {"live.rewards": folder}},
        "has the option latestFirst": {"impressions": files(spark, tmp_path / "in", latestFirst=True)},
        "embedded engine cannot be used": {"impressions": rows, "engine": "embedded"},
        "binary values in the column 'raw'": {"impressions": rows.selectExpr("*", "array(struct(X'FF')) as raw")},
        "impressions has no column 'item_id'": {"impressions": rows.withColumnRenamed("item_id", "sku")},
        "rewards has no column 'event_id'": {"impressions": rows, "rewards": rows.select("reward")},
    }
    for message, arguments in refusals.items():
        with pytest.raises(banditlib.BanditError, match=message):
            banditlib.learn(CONFIG, tmp_path / "run", drain=True, **arguments)
    assert not (tmp_path / "run/segments").exists()


def of_ten(files):
    return (Portion(files, 1, most_files=10),)


def of_a_kilobyte(size):
    return (Portion(1, size, most_bytes=1_000),)


@pytest.mark.parametrize(
    ("was_behind", "batches", "limits"),
    [
        (False, [(), of_ten(9), of_ten(9)], [None, None, None]),
        (False, [of_ten(10), of_ten(3), of_ten(10), of_ten(3), of_ten(3)], [HELD, HELD, HELD, HELD, None]),
        (False, [of_ten(10), ()], [HELD, None]),
        (True, [of_ten(3), of_ten(3)], [HELD, None]),
        (False, map(of_a_kilobyte, [100, 950, 100, 100]), [HELD, HELD, HELD, None]),
        (False, [(Portion(),), (Portion(), *of_ten(10)), ()], [49, HELD, None]),
    ],
)
def test_a_backlog_holds_the_clock(was_behind, batches, limits):
    position = SourcePosition(is_behind=was_behind)
    source = FrameSource(None, FrameSettings(reads="json", columns=()), 0, None, position)
    assert source.clock_limit == (HELD if was_behind else None)
    review, lanes = Review([position]), [Lane(False, "", 3, 3, 50, 60, 70, None, [], [])]
    for number, (portions, limit) in enumerate(zip(batches, limits, strict=True)):
        batch = QueryBatch("id", number, 0)
        source.review(FramePlan(batch, portions), lanes, review)
        assert source.clock_limit == limit
        assert source.has_news(FramePlan(batch), review.positions[0]) == (limit is not None)


def test_traffic_that_fills_every_micro_batch_is_learnt_all_the_same():
    source = FrameSource(None, FrameSettings(reads="json", columns=()), 0, None, SourcePosition())
    now = time.time_ns() // 1_000
    for oldest, limit in ((now - 10**7, HELD), (now + 10**6, now + 10**6 - 1)):
        lanes = [Lane(False, "", 3, 3, oldest, oldest, now + 10**7, None, [], [])]
        source.review(FramePlan(QueryBatch("id", 0, 0), of_ten(10)), lanes, Review([SourcePosition()]))
        assert source.clock_limit == limit
