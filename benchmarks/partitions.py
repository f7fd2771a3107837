"""The work of a large live micro-batch's busiest tasks, and of its driver, when it is cut into 1 to 32 partitions.

python benchmarks/partitions.py

The tasks run one after another, so the machine needs no more cores. They are those that Spark runs, but its scheduling
and the network are left out. The traffic is synthetic, in two streams.
"""

import tempfile
import time
from contextlib import contextmanager
from pathlib import Path
from threading import Event
from unittest.mock import patch

import numpy as np
import pandas as pd
from common import hardware
from live_traffic import as_lines, as_streams, drop, events, write_items

from banditlib.config import load_config
from banditlib.engines.embedded import EmbeddedEngine
from banditlib.engines.outcome import Outcome, run_task
from banditlib.live import job
from banditlib.training.upkeep import Chores

PARTITIONS = (1, 2, 8, 32)
CHUNK = 2**14  # A quarter of the usual, so that a batch which is quick to measure has work for 32 tasks.
EVENTS = max(PARTITIONS) * CHUNK
BATCHES, USERS, SECONDS, SHARDS = 3, 10_000, 10, 32


class InTurns(EmbeddedEngine):
    """It notes the CPU seconds of each round of tasks."""

    def __init__(self, partitions: int) -> None:
        super().__init__()
        self._partitions = partitions
        self.rounds: list[list[float]] = []

    @property
    def cores(self) -> int:
        return self._partitions

    slots = cores

    @contextmanager
    def run(self, tasks, into):
        results, seconds = [], []
        with into.staging() as staging:
            for task in tasks:
                started = time.process_time()
                results += run_task(task, staging)
                seconds.append(time.process_time() - started)
            self.rounds.append(seconds)
            yield Outcome(results)

    @contextmanager
    def learn(self, learning, on_events):
        """These tasks wait for each other, so they run side by side, and each is timed by its own thread's clock."""
        seconds = []

        def timed(share):
            started = time.thread_time()
            yield from learning.task(share)
            seconds.append(time.thread_time() - started)

        with (
            patch("banditlib.engines.threads.thread_count", lambda: self.slots),
            super().learn(learning._replace(task=timed), on_events) as outcome,
        ):
            self.rounds.append(seconds)
            yield outcome


def measure(root: Path, partitions: int) -> dict[str, float]:
    """Of the last batch, in which the impressions of the one before fall due."""
    sources = {name: {"folder": str(root / name)} for name in ("impressions", "rewards")}
    live = {name: source | {"max_per_batch": 1} for name, source in sources.items()} | {"wait_seconds": SECONDS}
    config = load_config({"live": live, "table": {"items": str(root / "items.csv")}, "shards": SHARDS})
    engine, batches, learn = InTurns(partitions), [], job._Attempt.learn

    def timed(attempt, batch):
        engine.rounds, started = [], time.process_time()
        if has_news := learn(attempt, batch):
            batches.append((engine.rounds, time.process_time() - started))
        return has_news

    with (
        patch.object(job._Attempt, "learn", timed),
        patch.object(job, "Chores", lambda _: Chores(in_background=False)),
        patch("banditlib.live.folder_source.FolderSource._hold_the_clock"),  # The files are in order of time.
        patch("banditlib.live.log.LiveLog.end_pause"),
        patch("banditlib.live.log.CHUNK_MESSAGES", CHUNK),
        patch("banditlib.live.message_rows.CHUNK_MESSAGES", CHUNK),
    ):
        job.Learn(engine, config, config.live, Event()).run(str(root / f"run-{partitions}"), drain=True)
    (parse, *join, learning), total = batches[-1]
    busiest = {"parse": max(parse), "join": sum(map(max, join)), "learn": max(learning)}
    return busiest | {"driver": total - sum(map(sum, [parse, *join, learning]))}


def main() -> None:
    print(hardware())
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        write_items(root / "items.csv")
        for number, users in enumerate(np.random.default_rng(0).integers(USERS, size=(BATCHES, EVENTS))):
            for name, rows in as_streams(events(number * EVENTS, users, EVENTS / SECONDS), 2).items():
                drop(root / name, number, as_lines(rows))
        figures = pd.DataFrame({count: measure(root, count) for count in PARTITIONS}).T
    figures["events per second"] = EVENTS / figures.sum(axis=1)
    figures["join over that of one"] = figures["join"] / figures["join"].iloc[0]
    print(f"CPU seconds of the busiest task of each step, and of the driver, for a batch of {EVENTS:,} events")
    print(figures.to_string(float_format="{:,.3f}".format))


if __name__ == "__main__":
    main()
