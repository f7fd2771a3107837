"""`serve --learn` as it ages: 100,000 files' worth of synthetic traffic, with junk ids mixed in.

python benchmarks/service_soak.py [--files N]

A service writes two files a second. Here its worker is called without HTTP and without a pause, so fourteen hours
pass in minutes. So replaced files are kept for seconds and not for an hour. The learner is the real process.
"""

import argparse
import os
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
from common import hardware

import banditlib
from banditlib.serving.http.learner import kept_learning, learning_settings
from banditlib.serving.http.messages import RewardRequest, ServiceSettings, SlateRequest
from banditlib.serving.http.worker import ServiceWorker

ITEMS, USERS, PARTS = [f"item-{number}" for number in range(50)], 2_000, 10
FILES_A_SECOND = 400
JUNK = {2_500: 8_000, 10: 200}  # Of every so many requests, one has so many ids that were never seen.


def visit(worker: ServiceWorker, number: int, rng: np.random.Generator) -> None:
    junk = next((count for every, count in JUNK.items() if number % every == every - 1), 0)
    candidates = [f"junk-{number}-{one}" for one in range(junk)] or rng.choice(ITEMS, 20, replace=False).tolist()
    page = worker.slate(SlateRequest(user=f"user-{rng.integers(USERS)}", candidates=candidates, k=2))
    worker.reward(RewardRequest(event_id=page["event_id"], item_id=page["items"][0], reward=float(not junk)))
    worker._sink.hand_over()


def measured(run: Path, first_segment: int) -> dict[str, float]:
    opened = banditlib.open_run(run)
    (learner,) = [child for child in psutil.Process().children() if "learner" in child.cmdline()[-1]]
    return {
        "segment": len(opened.progress),
        "batch (s)": opened.progress["seconds"][first_segment:].median(),
        "learner (MB)": learner.memory_info().rss / 1e6,
        "service (MB)": psutil.Process().memory_info().rss / 1e6,
        "files": sum(len(names) for _, _, names in os.walk(run)),
        "of traffic": len(list(run.glob("_traffic/*/*.jsonl"))),
        "items": len(opened.item_state),
    }


def main(root: Path, files: int) -> None:
    run, rng, figures = root / "run", np.random.default_rng(0), [{"segment": 0}]
    of_learner, log = learning_settings(str(run), {"keep_seconds": 8}, None)
    unset = dict.fromkeys(("policy", "segment", "kafka", "token"))
    usual = {"exploration": 0.05, "refresh_seconds": 1, "topic_prefix": ""}
    with kept_learning(str(run), of_learner, log, str(root), threading.Event()):
        worker = ServiceWorker(ServiceSettings(run=str(run), log=log, shared=str(root), **usual, **unset))
        with worker.running():
            for numbers in np.array_split(np.arange(files // 2), PARTS):
                started = time.monotonic()
                for count, number in enumerate(numbers.tolist()):
                    visit(worker, number, rng)
                    time.sleep(max(started + 2 * count / FILES_A_SECOND - time.monotonic(), 0))
                figures.append(measured(run, figures[-1]["segment"]))
    print("After each tenth:")
    print(pd.DataFrame(figures[1:]).to_string(index=False, float_format="{:.2f}".format))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--files", type=int, default=100_000)
    print(hardware())
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch).resolve(), parser.parse_args().files)
