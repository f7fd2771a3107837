"""A synthetic log in DSJSON: our estimates beside those of `vw-estimators`, and ingest beside Vowpal Wabbit's reading.

python benchmarks/dsjson.py FOLDER [--events N]
"""

import argparse
import json
import shutil
import statistics
import sys
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
from common import hardware, measure
from estimators.bandits import ips, snips

import banditlib

POOL, ITEMS, EPSILON, TURNS = 10, 200, 0.4, 3
READERS = {"only reads it": "--cb_explore_adf --noop", "reads it without learning": "--cb_explore_adf -t"}


def decisions(count):
    """As Personalizer writes them. The logging policy favours the first candidate."""
    rng = np.random.default_rng(0)
    for number in range(count):
        chances = np.full(POOL, EPSILON / POOL) + (1 - EPSILON) * (np.arange(POOL) == 0)
        shown, prices = int(rng.choice(POOL, p=chances)), rng.uniform(5, 50, POOL).round(2).tolist()
        ranking = [shown, *(place for place in range(POOL) if place != shown)]
        candidates = [
            {
                "_tag": f"a{item}",
                "i": {"constant": 1, "id": f"a{item}"},
                "j": [{"price": price, "kind": f"k{item % 7}"}],
            }
            for item, price in zip(rng.permutation(ITEMS)[:POOL].tolist(), prices, strict=True)
        ]
        visit = {"User": [{"plan": f"p{rng.integers(4)}", "age": int(rng.integers(18, 80))}]}
        yield {
            "_label_cost": -int(rng.random() < 2 / prices[shown]),
            "_label_probability": chances[shown],
            "_label_Action": shown + 1,
            "_labelIndex": shown,
            "Timestamp": f"{datetime.fromtimestamp(1_700_000_000 + number, UTC):%Y-%m-%dT%H:%M:%S}.1234567Z",
            "Version": "1",
            "EventId": rng.bytes(16).hex(),
            "a": [place + 1 for place in ranking],
            "c": visit | {"_multi": candidates},
            "p": chances[ranking].tolist(),
        }


def write(path, count):
    path.write_text("".join(json.dumps(line, separators=(",", ":")) + "\n" for line in decisions(count)))
    return path


def highest_id(rows):
    return rows["item_id"].str[1:].astype(int)


def compare_estimates(log):
    theirs = {(policy, kind): kind.Estimator() for policy in ("random", "highest") for kind in (ips, snips)}
    for line in map(json.loads, log.read_text().splitlines()):
        ids = [int(candidate["_tag"][1:]) for candidate in line["c"]["_multi"]]
        chances = {"random": 1 / POOL, "highest": float(ids[line["_labelIndex"]] == max(ids))}
        for (policy, _), estimator in theirs.items():
            estimator.add_example(line["_label_probability"], -line["_label_cost"], chances[policy])
    policies = {"random": {}, "highest": {"type": "fixed", "model": highest_id}}
    ours = banditlib.report(banditlib.replay(log, config={"policies": policies}))["policies"]
    for (policy, kind), estimator in theirs.items():
        name = kind.__name__.rpartition(".")[2]
        print(f"{policy}, {name}: {ours[policy]['estimates'][name]['ctr']:.9f}, and theirs {estimator.get():.9f}")


def ingest_seconds(log):
    shutil.rmtree(log.with_suffix(".log"), ignore_errors=True)
    return measure(sys.executable, "-m", "banditlib", "ingest", log, "--out", log.with_suffix(".log")).seconds


def compare_speed(log):
    ingest_seconds(log)
    ratios = {name: [] for name in READERS}
    for _ in range(TURNS):
        ours = ingest_seconds(log)
        for name, options in READERS.items():
            theirs = measure(sys.executable, "-m", "vowpalwabbit", "--dsjson", "--quiet", "-d", log, *options.split())
            ratios[name].append(theirs.seconds / ours)
    for name, own in ratios.items():
        print(f"Ingest takes {ours:.1f} s: {statistics.median(own):.2f} times the rate at which Vowpal Wabbit {name}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--events", type=int, default=1_000_000)
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    print(hardware())
    compare_estimates(write(arguments.folder / "small.dsjson", 50_000))
    compare_speed(write(arguments.folder / "large.dsjson", arguments.events))
