"""How the cost of a live micro-batch changes with a run's age, its attribution, its size and its executors.

python benchmarks/live.py soak|attribution|million|executors

The traffic is synthetic, from a folder, and the policy is the default. Each part needs a JVM of its own.
"""

import argparse
import math
import os
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import pyspark
from common import hardware
from live_traffic import as_lines, as_streams, drop, events, write_items
from pyspark.sql import SparkSession

import banditlib
from banditlib.engines.spark import engine, learning, outputs
from banditlib.engines.spark.session import start_spark


class Feed:
    """A run, and the folders that it takes one file from in each micro-batch."""

    def __init__(
        self, root: Path, streams: int = 1, wait: int | None = 10, with_items: bool = True, **settings
    ) -> None:
        self.root, self.streams, self.files, self.sent = root, streams, 0, 0
        names = ("impressions", "rewards")[:streams]
        for name in names:
            (root / name).mkdir(parents=True)
        sources = {name: {"folder": str(root / name), "max_per_batch": 1} for name in names}
        self.config = {"live": sources | {"wait_seconds": wait}, "engine": "spark"} | settings
        if with_items:
            self.config["table"] = {"items": write_items(root / "items.csv")}
        self._rng = np.random.default_rng(0)
        self.delay_clicks = np.zeros  # It gives some seconds for each.
        self._coming = pd.DataFrame()  # The clicks that are not sent yet.

    def send(self, batches: int, size: int, users: int, per_second: int = 1_000, items: int = 100) -> None:
        for _ in range(batches):
            self.add(events(self.sent, self._rng.integers(users, size=size), per_second, items))

    def add(self, rows: pd.DataFrame) -> None:
        streams = as_streams(rows, self.streams)
        if (clicks := streams.get("rewards")) is not None:
            clicks["timestamp"] += self.delay_clicks(len(clicks))
            clicks = pd.concat([self._coming, clicks])
            has_come = clicks["timestamp"] <= rows["timestamp"].max()
            streams["rewards"], self._coming = clicks[has_come], clicks[~has_come]
        for name, own in streams.items():
            drop(self.root / name, self.files, as_lines(own))
        self.files += 1
        self.sent += len(rows)

    def learn(self) -> pd.Series:
        """The seconds from each commit to the next, by segment."""
        progress = banditlib.learn(self.config, self.root / "run", drain=True).progress
        return progress["committed_at"].diff().dt.total_seconds()


def compare(what: str, before: float, after: float, unit: str = "s") -> None:
    print(f"{what}: {before:,.2f} {unit} and {after:,.2f} {unit}, a ratio of {after / before:.2f}", flush=True)


def soak(root: Path) -> None:
    """1,000 batches of 1,000 events among 2,000 users. Replaced files are kept for a minute, so they are vacuumed."""
    spark = start_spark(long_running=True)
    feeds = {batches: Feed(root / str(batches), keep_seconds=60) for batches in (20, 220, 1_020)}
    feed = feeds[1_020]
    feed.send(20, 1_000, users=2_000)
    feed.learn()

    feed.send(1_000, 1_000, users=2_000)
    memory, heaps, halted = [], [], []
    with ThreadPoolExecutor() as pool:
        job = pool.submit(feed.learn)
        while not job.done():
            memory.append(megabytes())
            if (segment := segments_of(feed)) >= (220, 970, math.inf)[len(heaps)]:
                heaps.append(live_heap_megabytes(spark))
                halted += range(segment - 1, segments_of(feed) + 1)  # Learning is up to one segment behind the log.
            time.sleep(5)
        gaps = job.result().iloc[-999:]  # The first batch waits for the job's start, and for the look ahead.

    compare("The median batch and the longest", gaps.median(), gaps.drop(halted).max())
    print("Left out, since measuring the heap halted the JVM:", gaps[halted].round(2).to_dict())
    print("The longest, by segment:", gaps.nlargest(12).round(2).to_dict())
    print("Median seconds of each hundred:", *(f"{np.median(part):.2f}" for part in np.array_split(gaps.values, 10)))
    compare("Means of the second hundred and of the last", gaps.iloc[99:199].mean(), gaps.iloc[-100:].mean())
    tenth = len(memory) // 10
    for name, sizes in pd.DataFrame(memory).items():
        compare(
            f"Memory of {name}, second tenth and last", sizes[tenth : 2 * tenth].mean(), sizes[-tenth:].mean(), "MB"
        )
        print("  Each tenth:", *(f"{part.mean():.0f}" for part in np.array_split(sizes.values, 10)))
    compare("The JVM's heap after a full collection, near batch 200 and near batch 950", *heaps, "MB")

    for batches in (20, 220):
        feeds[batches].send(batches, 1_000, users=2_000)
        feeds[batches].learn()
    starts = start_up_seconds(feeds)
    for batches in (20, 220):
        compare(f"A start in a running JVM, after {batches} batches and after 1,020", starts[batches], starts[1_020])


def start_up_seconds(feeds: dict[float, Feed], turns: int = 7) -> dict[float, float]:
    """Until each job has checked its tables, found nothing new, and ended."""
    seconds = defaultdict(list)
    for _ in range(turns):  # In turns, since the machine's speed drifts.
        for batches, feed in feeds.items():
            started = time.monotonic()
            feed.learn()
            seconds[batches].append(time.monotonic() - started)
    return {batches: statistics.median(own) for batches, own in seconds.items()}


def segments_of(feed: Feed) -> int:
    return int((feed.root / "run" / "_segments_receipt").read_text() or 0)


def live_heap_megabytes(spark: SparkSession) -> float:
    """The JVM's own size says little: it takes more of its allowed heap whenever that saves it work."""
    spark._jvm.System.gc()
    runtime = spark._jvm.Runtime.getRuntime()
    return (runtime.totalMemory() - runtime.freeMemory()) / 1e6


def megabytes() -> dict[str, float]:
    driver = psutil.Process()
    sizes = defaultdict(float, {"the driver": driver.memory_info().rss / 1e6})
    for child in driver.children(recursive=True):
        with suppress(psutil.Error):
            sizes["the JVM" if child.name() == "java" else "the workers"] += child.memory_info().rss / 1e6
    return sizes


def attribution(root: Path) -> None:
    """Batches of 1,000 events, once two days of traffic at 50 a second are stored. One click in 20 is late."""
    rng = np.random.default_rng(0)
    feeds = {hours: Feed(root / str(hours), 2, None, engine="embedded") for hours in (1 / 6, 24)}
    for hours, feed in feeds.items():
        feed.config["live"]["attribution_hours"] = hours
        feed.delay_clicks = partial(_some_late, rng, min(hours * 3_600, 2 * 3_600))
        feed.send(math.ceil(2.1 * hours * 1.8), 100_000, users=2_000, per_second=50)
        feed.learn()
    gaps = defaultdict(list)
    for _ in range(3):  # In turns, since the machine's speed drifts.
        for hours, feed in feeds.items():
            feed.send(42, 1_000, users=2_000, per_second=50)
            gaps[hours] += feed.learn().iloc[-41:-1].tolist()
    compare("An attribution of ten minutes and of a day", *(1_000 * np.mean(own) for own in gaps.values()), "ms")
    starts = start_up_seconds(feeds, turns=1)
    compare("A start", *starts.values())


def _some_late(rng: np.random.Generator, most_seconds: float, count: int) -> np.ndarray:
    return np.where(rng.random(count) < 0.05, rng.uniform(0, 0.9 * most_seconds, count), 0.0)


def million(root: Path) -> None:
    """Batches of random users, and of 1,280 random items, in a run with 50,000 of each and in one with a million."""
    start_spark(long_running=True)
    feeds = {count: Feed(root / str(count), with_items=False) for count in (50_000, 1_000_000)}
    for count, feed in feeds.items():
        for numbers in np.array_split(np.arange(count), count // 50_000):
            rows = events(feed.sent, numbers, 1_000).drop(columns="candidates")
            feed.add(rows.assign(item_id=np.char.add("item-", numbers.astype(str))))
        feed.learn()
    os.sync()
    for size in (1_000, 10_000):
        seconds = []
        for count, feed in feeds.items():
            feed.send(12, size, users=count, items=count)
            seconds.append(feed.learn().iloc[-10:].mean())
        compare(f"Batches of {size:,} events, among 50,000 of each and among a million", *seconds)


def executors(root: Path) -> None:
    """Batches of 100,000 events on executors of one core, each in a JVM of its own."""
    os.environ |= {"SPARK_HOME": str(Path(pyspark.__file__).parent), "PYSPARK_PYTHON": sys.executable}
    jobs = []  # When each began and ended.

    @contextmanager
    def timed_launch(spark, into, tasks, together=False):
        started = time.monotonic()
        with outputs.launch_plain(spark, into, tasks, together) as outcome:
            jobs.append((started, time.monotonic()))
            yield outcome

    engine.launch_plain = learning.launch_plain = timed_launch
    for count in (1, 2):
        spark = start_spark(f"local-cluster[{count},1,1024]", long_running=True)
        feed = Feed(root / str(count))
        feed.send(9, 100_000, users=10_000, per_second=10_000)
        batch = feed.learn().iloc[-7:-1].mean()
        # A batch is three jobs, or four if its join is shared. One is learnt while the next is parsed and joined.
        each = 2 + count
        starts, ends = np.array(sorted(jobs)[-7 * each : 1 - each]).T
        without_a_job = np.clip(starts[1:] - np.maximum.accumulate(ends)[:-1], 0, None).sum() / 6
        print(
            f"{count} executor(s): {100_000 / batch:,.0f} events per second. A batch takes {batch:.2f} s, of which "
            f"the executors wait {without_a_job:.2f} s for the driver"
        )
        spark.stop()


if __name__ == "__main__":
    parts = {part.__name__: part for part in (soak, attribution, million, executors)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    print(hardware())
    with tempfile.TemporaryDirectory() as scratch:
        parts[parser.parse_args().part](Path(scratch))
