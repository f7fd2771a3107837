"""A run: learning a log's new segments on Spark and committing state and metrics exactly once."""

import json
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from typing import Any

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame, Window
from pyspark.sql import functions as sql
from pyspark.sql.pandas.types import from_arrow_schema

from banditlib.config import Config
from banditlib.engine.metrics import segment_metrics
from banditlib.engine.plan import Plan, Segment
from banditlib.engine.sums import SUMS, TRAFFIC
from banditlib.engine.worker import ShardSums
from banditlib.errors import BanditError
from banditlib.ingestion.log import read_items
from banditlib.ingestion.summary import EPOCH
from banditlib.progress import Progress
from banditlib.storage.arrays import unpack
from banditlib.storage.schemas import FORMAT_VERSION, ITEM_STATE, PROGRESS, SEGMENT_FACTS, SEGMENTS, USER_STATE
from banditlib.storage.tables import Tables, computed_once
from banditlib.streaming import task as results
from banditlib.streaming.exchange import PeerLostError, Relay
from banditlib.streaming.identity import check_log, check_settings, run_settings
from banditlib.streaming.partitions import count_tasks, task_input
from banditlib.streaming.state_rows import saved_state
from banditlib.streaming.task import RESULTS, Task

_ATTEMPTS = 3
_COMMITS_PER_COMPACTION = 20


class RunWriter:
    def __init__(self, run: Tables, log: Tables, config: Config, show_progress: bool = False) -> None:
        self._run, self._log, self._config, self._show_progress = run, log, config, show_progress
        self._labels = [variant.label for variant in config.variants()]
        self._learnt = run.markers("progress", PROGRESS)
        if self._learnt:
            check_settings(run.root, self._learnt[-1]["settings"], config)
            check_log(run.root, self._learnt, log.root, log.markers("segments", SEGMENTS))
        for name in ("user_state", "item_state", "metrics"):
            run.discard_from(name, len(self._learnt))

    def learn_through(self, last_segment: int, stopping: Callable[[], bool]) -> None:
        """`progress`, not the stream's checkpoint, says where to start. So a repeated micro-batch learns nothing."""
        log = self._log.markers("segments", SEGMENTS)
        pending = log[len(self._learnt) : last_segment + 1]
        if not pending:
            return
        items, _ = read_items(self._log, 0)
        user_features = json.loads(log[0]["encoding"])["user_features"]
        plan = Plan(self._config, items.features.shape[1], user_features, _segment(log[0]))
        done = 0
        with Progress("Learning", sum(row["events"] for row in pending), "events", self._show_progress) as bar:
            while pending and not stopping():
                sizes = np.cumsum([row["events"] for row in pending])
                count = max(1, int((sizes <= self._config.commit_events).sum()))
                self._commit_with_retries(plan, pending[:count], bar, done)
                pending, done = pending[count:], done + int(sizes[count - 1])
                bar.reach(done)
                if self._commits() % _COMMITS_PER_COMPACTION == 0:
                    self.compact()

    def compact(self) -> None:
        """Drop the rows of state that later commits have replaced."""
        if self._commits() < 2:
            return
        for name, key in (("user_state", "user_id"), ("item_state", "item_id")):
            rows = self._run.read(name)
            if rows.groupBy("policy", key).count().where(sql.col("count") > 1).isEmpty():
                continue
            age = sql.row_number().over(Window.partitionBy("policy", key).orderBy(sql.desc("segment")))
            self._run.overwrite(name, rows.withColumn("age", age).where(sql.col("age") == 1).drop("age"))

    def _commits(self) -> int:
        return sum(row["shared_state"] is not None for row in self._learnt)

    def _commit_with_retries(self, plan: Plan, rows: list[dict[str, Any]], bar: Progress, done: int) -> None:
        for attempts_left in reversed(range(_ATTEMPTS)):
            bar.reach(done)
            try:
                return self._commit(plan, rows, bar)
            except PeerLostError as error:
                if not attempts_left:
                    raise BanditError(f"{error}; --set tasks=1 needs no connection between tasks") from None
        return None

    def _commit(self, plan: Plan, rows: list[dict[str, Any]], bar: Progress) -> None:
        started, spark = time.monotonic(), self._run.spark
        segments = [_segment(row) for row in rows]
        items, item_segments = read_items(self._log, segments[-1].number)
        shared = {entry["policy"]: entry["state"] for entry in self._learnt[-1]["shared_state"]} if self._learnt else {}
        saved = saved_state(items, self._run.collect("item_state", ITEM_STATE), shared)
        tasks = count_tasks(spark, self._config, sum(segment.events for segment in segments))
        task = Task(plan, segments, items, item_segments, saved, tasks, None)

        window = self._config.window
        sizes = (
            min(window, segment.events - start) for segment in segments for start in range(0, segment.events, window)
        )
        settings = spark.sparkContext.getConf()
        host = settings.get("spark.driver.host", "")
        bind_host = settings.get("spark.driver.bindAddress", host)
        with Relay(host, bind_host, tasks, lambda: bar.advance(next(sizes))) if tasks > 1 else nullcontext() as relay:
            task = replace(task, relay=relay.address if relay else None)
            source = task_input(self._log, self._run if self._learnt else None, task)
            with computed_once(source.mapInArrow(task, from_arrow_schema(RESULTS), barrier=tasks > 1)) as output:
                self._write(plan, rows, output, started)

    def _write(self, plan: Plan, rows: list[dict[str, Any]], output: DataFrame, started: float) -> None:
        for_driver = output.where(sql.col("kind") != results.USER).select(
            "kind", "segment", "bucket", "policy", "state"
        )
        returned = defaultdict(list)
        for row in for_driver.toArrow().to_pylist():
            returned[row["kind"]].append(row)
        for kind, error in ((results.FAILED, BanditError), (results.LOST, PeerLostError)):
            if returned[kind]:
                raise error(returned[kind][0]["state"].decode())

        metrics, markers = zip(*(self._measure(plan, row, returned[results.SUMS]) for row in rows), strict=True)
        item_state = [
            pa.ipc.read_record_batch(pa.py_buffer(row["state"]), ITEM_STATE) for row in returned[results.ITEMS]
        ]
        self._run.append("user_state", output.where(sql.col("kind") == results.USER).select(*USER_STATE.names))
        self._run.append("item_state", pa.Table.from_batches(item_state, ITEM_STATE))
        self._run.append("metrics", pa.concat_tables(metrics))
        markers[-1]["shared_state"] = [
            {key: row[key] for key in ("policy", "state")} for row in returned[results.SHARED]
        ]
        markers[-1].update(committed_at=datetime.now(UTC), seconds=time.monotonic() - started)
        self._run.append("progress", pa.Table.from_pylist(list(markers), PROGRESS))
        self._learnt += markers

    def _measure(
        self, plan: Plan, row: dict[str, Any], returned: list[dict[str, Any]]
    ) -> tuple[pa.Table, dict[str, Any]]:
        """A segment's metrics, and its row of `progress`."""
        count, shards = len(self._labels), {}
        for result in returned:
            if result["segment"] == row["segment"]:
                columns = unpack(result["state"])
                periods = columns["periods"].to_numpy().view(SUMS).reshape(count, -1, len(TRAFFIC))
                shards[result["bucket"]] = ShardSums(periods, columns["pairs"].to_numpy().reshape(count, count, 3))
        metrics, pairs = segment_metrics(row["segment"], self._labels, shards)
        return metrics, {name: row[name] for name in SEGMENT_FACTS} | {
            "format_version": FORMAT_VERSION,
            "log": None if self._log.root == self._run.root else self._log.root,
            "settings": json.dumps(run_settings(self._config)),
            "pairs": [
                (self._labels[one], self._labels[other], *pairs[one, other].tolist())
                for one in range(count)
                for other in range(one)
            ],
            "shared_state": None,
        }


def _segment(row: dict[str, Any]) -> Segment:
    first, last = ((row[key] - EPOCH) // timedelta(microseconds=1) for key in ("first_time", "last_time"))
    return Segment(row["segment"], row["events"], first, row["min_propensity"], row["max_propensity"], last)
