"""The whole loop on one machine: a service ranks for simulated visitors, and `learn` follows its logs."""

import argparse
import json
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np

import banditlib

USERS, ITEMS, POOL = 200, 40, 10
VISITS_PER_SECOND, SECONDS_PER_LINE = 1_000, 10


class Visitors:
    """Each item has a hidden quality, and each user a hidden taste."""

    def __init__(self) -> None:
        self._rng = rng = np.random.default_rng(0)
        taste = rng.normal(size=(USERS, 2)) @ rng.normal(size=(2, ITEMS))
        self.chance = 1 / (1 + np.exp(3 - 0.7 * rng.normal(size=ITEMS) - 0.4 * taste))

    def visit(self, model) -> tuple[dict, bool]:
        user, pool = self._rng.integers(USERS), self._rng.permutation(ITEMS)[:POOL]
        decision = model.rank(f"user-{user}", [str(item) for item in pool])
        return decision.record, self._rng.random() < self.chance[user, int(decision.items[0])]


def folder_sink(root: Path):
    def send(stream: str, messages: list[dict]) -> None:
        unfinished = root / stream / ".unfinished"
        unfinished.write_text("".join(f"{json.dumps(message)}\n" for message in messages))
        unfinished.replace(root / stream / f"{time.time_ns()}.jsonl")

    for stream in ("impressions", "rewards"):
        (root / stream).mkdir()
    return send, lambda stream: {"folder": str(root / stream)}


def kafka_sink(servers: str):
    from confluent_kafka import Producer

    producer, prefix = Producer({"bootstrap.servers": servers}), f"demo-{time.time_ns()}"

    def send(stream: str, messages: list[dict]) -> None:
        for message in messages:
            producer.produce(f"{prefix}-{stream}", json.dumps(message))
        producer.flush()

    for stream in ("impressions", "rewards"):
        producer.list_topics(f"{prefix}-{stream}", timeout=30)  # Asking for a topic creates it.
    return send, lambda stream: {"kafka": servers, "topic": f"{prefix}-{stream}"}


def serve(model, send, seconds: int, job) -> None:
    visitors = Visitors()
    print(f"Simulated visitors. A random choice gets a CTR of {visitors.chance.mean():.3f}")
    for elapsed in range(SECONDS_PER_LINE, seconds + 1, SECONDS_PER_LINE):
        clicks = 0
        for _ in range(SECONDS_PER_LINE):
            started = time.monotonic()
            model.refresh()
            visits = [visitors.visit(model) for _ in range(VISITS_PER_SECOND)]
            rewards = [{"event_id": record["event_id"], "reward": 1} for record, clicked in visits if clicked]
            send("impressions", [record for record, _ in visits])
            send("rewards", rewards)
            clicks += len(rewards)
            time.sleep(max(0.0, started + 1 - time.monotonic()))
        ctr = clicks / (VISITS_PER_SECOND * SECONDS_PER_LINE)
        print(f"{elapsed:4} s  CTR {ctr:.3f}  {'█' * round(200 * ctr)}", flush=True)
        if job.done():
            return


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="the folder to make `live-demo` in")
    parser.add_argument("--seconds", type=int, default=90)
    parser.add_argument("--kafka", metavar="SERVERS", help="use Kafka in place of two folders")
    options = parser.parse_args()
    root = options.out / "live-demo"
    shutil.rmtree(root, ignore_errors=True)
    root.mkdir(parents=True)
    send, source = kafka_sink(options.kafka) if options.kafka else folder_sink(root)
    live = {"impressions": source("impressions"), "rewards": source("rewards"), "wait_seconds": 3}

    stop, model = threading.Event(), None
    with ThreadPoolExecutor() as pool:
        job = pool.submit(banditlib.learn, {"live": live, "poll_seconds": 1}, root / "run", stop=stop)
        try:
            print("Starting Spark; the job first commits an empty model", flush=True)
            while model is None and not job.done():
                time.sleep(1)
                with suppress(banditlib.BanditError):
                    model = banditlib.load_model(root / "run")
            if model:
                serve(model, send, options.seconds, job)
        finally:
            stop.set()
        job.result()


if __name__ == "__main__":
    main()
