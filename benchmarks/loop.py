"""Events per CPU-second of the compiled loop, beside Vowpal Wabbit's replay from its cache. The log is synthetic."""

import argparse
import re
import tempfile
import time
from pathlib import Path

import numpy as np
from common import clustered_days, hardware
from numba import njit
from peer import Peer

from banditlib.config import load_config
from banditlib.core.events import Events, Items
from banditlib.learning.local import LocalRun, describe
from banditlib.learning.loop import run_events
from banditlib.learning.origin import Origin
from banditlib.learning.plan import Plan
from banditlib.learning.worker import Piece, Worker
from banditlib.policies.registry import built_in_policies
from banditlib.research.world import World


def loop_rate(policy: str, items: Items, events: Events, score_all: bool = False) -> float:
    """With default settings, so window merges and metrics are included. The best of three, after compiling."""
    config, segment = load_config(policies=[policy]), describe(0, events)
    widths = items.features.shape[1], events.context.shape[1]
    config = config.sized(config.shape(*widths), len(np.unique(events.pool_items)))
    plan = Plan(config, *widths, segment, score_all)
    pieces = [Piece(0, shard, part) for shard, part in events.split(config.shards)]
    times = []
    for _ in range(3):
        worker = Worker(plan, items, range(config.shards))
        started = time.process_time()
        worker.run_segment(segment, pieces)
        times.append(time.process_time() - started)
    return len(events) / min(times)


def first(events: Events, count: int) -> Events:
    return events.take(np.arange(min(count, len(events))))


def print_rates(policies: list[str], items: Items, events: Events, peer_rate: float) -> None:
    print("| Policy | M events per CPU-second | Over Vowpal Wabbit | Scoring every candidate |")
    for policy in policies:
        rate, full = (loop_rate(policy, items, events, score_all) for score_all in (False, True))
        print(f"| `{policy}` | {rate / 1e6:.2f} | {rate / peer_rate:.0f}× | {full / 1e6:.2f} |", flush=True)


def print_instructions(policy: str, items: Items, events: Events) -> None:
    """The arithmetic in the loop's x86 code. It is compiled afresh, because Numba's cache keeps no assembly."""
    run = LocalRun(load_config(policies=[policy]), items)
    run.feed(first(events, 1_000))
    cached = Origin(run.worker.plan.config.variants()[0], run.worker.plan.shape).compile(run_events)
    fresh = njit(cached.signatures[0], error_model="numpy")(cached.py_func)
    assembly = fresh.inspect_asm(fresh.signatures[0])
    for kind, pattern in (("four-wide", r"pd\s.*%ymm"), ("scalar", r"sd\s")):
        counts = {name: len(re.findall(rf"\bv{name}{pattern}", assembly)) for name in ("mul", "add", "sqrt")}
        print(f"{kind} instructions in the loop of {policy}: {counts}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--policy", action="append", help="default: all")
    parser.add_argument("--instructions", action="store_true", help="count vector instructions instead")
    options = parser.parse_args()
    chosen, synthetic = options.policy or list(built_in_policies()), World(1_000_000, 1, seed=0)
    day, _ = next(clustered_days(synthetic))
    if options.instructions:
        for name in chosen:
            print_instructions(name, synthetic.items, day)
    else:
        print(hardware())
        with tempfile.TemporaryDirectory() as folder:
            print_rates(chosen, synthetic.items, day, Peer(day, Path(folder)).rate(cached=True).per_cpu_second)
