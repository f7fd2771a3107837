"""What windows and shards cost in true CTR, on synthetic logs whose click probabilities are known."""

import argparse

from common import true_ctr_ratios

from banditlib.config import load_config
from banditlib.research.world import EVENTS_PER_DAY, World

POLICIES = ["hlinucb", "hlinucb-pooled", "linucb", "random"]
ENGINES = {
    "sequential": {"shards": 1},
    "default": {},
    "16 shards": {"shards": 16},
    "frozen": {"item_updates": "frozen"},
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--events", type=int, default=5_000_000)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2, 3, 4])
    options = parser.parse_args()
    configs = {name: load_config(settings, policies=POLICIES) for name, settings in ENGINES.items()}
    days = max(1, round(options.events / EVENTS_PER_DAY))
    results = [true_ctr_ratios(World(options.events, days, seed), configs) for seed in options.seeds]
    print("True CTR over the log's: the mean over seeds, and the lowest share of the sequential run's")
    print("| Engine | " + " | ".join(POLICIES) + " |\n" + "| --- " * (len(POLICIES) + 1) + "|")
    for name in ENGINES:
        means = [sum(result[name, policy] for result in results) / len(results) for policy in POLICIES]
        kept = [min(result[name, policy] / result["sequential", policy] for result in results) for policy in POLICIES]
        print(f"| {name} | " + " | ".join(f"{m:.3f} ({k:.1%})" for m, k in zip(means, kept, strict=True)) + " |")
