"""Events per CPU-second of the compiled loop, beside Vowpal Wabbit's replay from its cache. The log is synthetic."""

import argparse
import tempfile
import time
from pathlib import Path

import peer
from common import clustered_days, hardware

from banditlib.config import load_config
from banditlib.engine.local import describe
from banditlib.engine.plan import Plan
from banditlib.engine.worker import Piece, Worker
from banditlib.events import Events, Items
from banditlib.policies.registry import built_in_policies
from banditlib.synthetic.world import World


def loop_rate(policy: str, items: Items, events: Events, score_all: bool = False) -> float:
    """With default settings, so window merges and metrics are included. The best of three, after compiling."""
    config, segment = load_config(policies=[policy]), describe(0, events)
    plan = Plan(config, items.features.shape[1], events.context.shape[1], segment, score_all)
    pieces = [Piece(0, shard, part) for shard, part in events.split(config.shards)]
    times = []
    for _ in range(3):
        worker = Worker(plan, items, range(config.shards))
        started = time.process_time()
        worker.run_segment(segment, pieces)
        times.append(time.process_time() - started)
    return len(events) / min(times)


def print_rates(policies: list[str], world: World, events: Events, peer_rate: float) -> None:
    print(
        "| Policy | M events per CPU-second | Over Vowpal Wabbit | Scoring every candidate |\n| --- | --- | --- | --- |"
    )
    for policy in policies:
        rate, full = (loop_rate(policy, world.items, events, score_all) for score_all in (False, True))
        print(f"| `{policy}` | {rate / 1e6:.2f} | {rate / peer_rate:.0f}× | {full / 1e6:.2f} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--policy", action="append", help="default: all")
    chosen = parser.parse_args().policy or list(built_in_policies())
    synthetic = World(2_000_000, 1, seed=0)
    day, _ = next(clustered_days(synthetic))
    with tempfile.TemporaryDirectory() as folder:
        theirs = peer.rates(day, Path(folder)).cache_per_cpu_second
    print(f"{hardware()}. Vowpal Wabbit from its cache: {theirs:,.0f} events per CPU-second\n")
    print_rates(chosen, synthetic, day, theirs)
