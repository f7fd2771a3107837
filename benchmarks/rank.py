"""The time of one `rank` over 20 candidates, against Vowpal Wabbit's Python `predict` in the same process.

    python benchmarks/rank.py [RUN [--policy NAME]]

RUN is a replay of files in Yahoo's format. Without it, one is made from a synthetic log.
"""

import argparse
import itertools
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
from common import hardware
from vowpalwabbit import Workspace

import banditlib

CANDIDATES, VISITS, ROUNDS = 20, 200, 40
BASELINE = "Vowpal Wabbit, from text"


def make_run(folder: Path, policy: str | None) -> Path:
    files = banditlib.generate(folder / "log", 200_000, days=1)
    banditlib.replay(files, folder / "run", policies=[policy] if policy else None)
    return folder / "run"


def namespace(name: str, values) -> str:
    return f"|{name} " + " ".join(f"{index}:{value:.6f}" for index, value in enumerate(values))


def microseconds(calls: dict) -> dict[str, float]:
    """The median round of each call. They take turns, so that a busy machine slows all of them alike."""
    rounds = {name: [] for name in calls}
    for _, (name, call) in itertools.product(range(ROUNDS), calls.items()):
        started = time.thread_time()
        for visit in range(VISITS):
            call(visit)
        rounds[name].append((time.thread_time() - started) / VISITS * 1e6)
    return {name: statistics.median(times) for name, times in rounds.items()}


def compare(run: Path, policy: str | None) -> None:
    model, rng = banditlib.load_model(run, policy), np.random.default_rng(0)
    items = banditlib.open_run(run).item_state.drop_duplicates("item_id").set_index("item_id")["features"]
    if len(items) < CANDIDATES:
        raise SystemExit(f"{run} has fewer than {CANDIDATES} items")
    pools = [rng.choice(items.index, CANDIDATES, replace=False).tolist() for _ in range(VISITS)]
    width = len(model.rank("0", pools[0]).record["context"])
    contexts = [[1.0, *shares] for shares in rng.dirichlet(np.ones(width - 1), VISITS).tolist()]
    users = [model.rank(None, pools[0], features=context).record["user_id"] for context in contexts]
    strangers = (f"visitor {number}" for number in itertools.count())

    # Building its input is not timed, and neither is the draw from the distribution that it returns.
    peer = Workspace("--cb_explore_adf -q ui --quiet")
    texts = [
        [f"shared {namespace('u', context)}", *(namespace("i", items[item]) for item in pool)]
        for context, pool in zip(contexts, pools, strict=True)
    ]
    for shared, shown, *others in texts:
        peer.learn([shared, f"0:{-rng.integers(2)}:{1 / CANDIDATES} {shown}", *others])
    parsed = [peer.parse(text) for text in texts]

    times = microseconds(
        {
            BASELINE: lambda at: peer.predict(texts[at]),
            "Vowpal Wabbit, parsed beforehand": lambda at: peer.predict(parsed[at]),
            "rank, known user": lambda at: model.rank(users[at], pools[at], features=contexts[at]),
            "rank, known user, k=20": lambda at: model.rank(users[at], pools[at], CANDIDATES, features=contexts[at]),
            "rank, user from features": lambda at: model.rank(None, pools[at], features=contexts[at]),
            "rank, unseen user": lambda at: model.rank(next(strangers), pools[at], features=contexts[at]),
        }
    )
    print(f"{model}\n{hardware()}\n\n| Call | µs of CPU | Over the first row |\n| --- | --- | --- |")
    for name, spent in times.items():
        print(f"| {name} | {spent:.0f} | {spent / times[BASELINE]:.2f} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run", nargs="?", type=Path)
    parser.add_argument("--policy")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        compare(arguments.run or make_run(Path(scratch), arguments.policy), arguments.policy)
