"""A synthetic log the size of Yahoo's, through whole commands with default settings, beside Vowpal Wabbit."""

import argparse
import json
import os
import shutil
import sys
import time
from dataclasses import replace
from pathlib import Path

import loop
import numpy as np
import peer
import pyarrow as pa
from common import Cost, clustered_days, hardware, measure, true_ctr_ratios

import banditlib
from banditlib.config import load_config
from banditlib.engine.local import LocalRun
from banditlib.formats.lines import BLOCK_BYTES, open_bytes
from banditlib.formats.yahoo import YahooReader
from banditlib.policies.registry import built_in_policies
from banditlib.synthetic.world import World
from banditlib.synthetic.writer import write_world

EVENTS, DAYS = 45_811_883, 10
SWEEP = ("policies.hlinucb.alpha_user=[0.1,0.2,0.3,0.4]", "policies.hlinucb.alpha_item=[0.05,0.1,0.2,0.4]")


class Bench:
    def __init__(self, folder: Path, events: int) -> None:
        self.folder, self.events = folder, events
        self.world = World(events, DAYS, seed=0)
        self.first_day, _ = next(clustered_days(self.world))

    def log(self, name: str, world: World, shuffled: bool = False) -> Path:
        """Logs are kept between runs of the benchmark."""
        folder = self.folder / f"{name}-{world.events}"
        if len(list(folder.glob("*.gz"))) < world.days:
            write_world(world, folder, shuffled)
        return folder

    def replay(self, source: Path, name: str, *settings: str, one_core: bool = False, memory: bool = False) -> Cost:
        shutil.rmtree(self.folder / name, ignore_errors=True)
        pin = ["taskset", "-c", min(os.sched_getaffinity(0))] if one_core else []
        command = [*pin, sys.executable, "-m", "banditlib", "replay", source, "--out", self.folder / name]
        command += ["--policy", "hlinucb", *(part for setting in settings for part in ("--set", setting))]
        cost = measure(*command, watch_memory=memory)
        print(f"  {name}: {cost.seconds:.1f} s" + (f", {cost.peak_bytes / 1e9:.2f} GB" if memory else ""), flush=True)
        return cost

    def speed(self) -> None:
        full, tiny = self.log("log", self.world), self.log("log", World(100_000, DAYS, seed=0))
        self.replay(tiny, "compiling")
        theirs = peer.rates(self.first_day, self.folder)
        print(f"Vowpal Wabbit on the first million events, less its start-up, events per second: {theirs}", flush=True)
        start, raw = self.replay(tiny, "start-up"), self.replay(full, "raw", memory=True)
        tenth = self.replay(self.log("log", World(self.events // 10, DAYS, seed=0)), "tenth", memory=True)
        ingested, swept = (
            self.replay(self.folder / "raw", "ingested"),
            self.replay(self.folder / "raw", "sweep", *SWEEP),
        )
        start_alone, raw_alone = (
            self.replay(tiny, "start-up-1", one_core=True),
            self.replay(full, "raw-1", one_core=True),
        )
        scaling = (raw_alone.seconds - start_alone.seconds) / (raw.seconds - start.seconds)
        compiled = loop.loop_rate("hlinucb", self.world.items, self.first_day)
        learning = banditlib.open_run(self.folder / "raw").progress["seconds"].sum()
        for name, figure in {
            "Raw gzip to report, over VW from text": f"{self.events / raw.seconds / theirs.text:.1f}×",
            "Ingested log, over VW from its cache": f"{self.events / ingested.seconds / theirs.cache:.1f}×",
            "Compiled loop per CPU-second, over VW from its cache": f"{compiled / theirs.cache_per_cpu_second:.0f}×",
            "A sweep of 16 settings, in time of one": f"{swept.seconds / ingested.seconds:.2f}×",
            "All cores over one, after start-up": f"{scaling:.2f}×",
            "Peak memory": f"{raw.peak_bytes / 1e9:.2f} GB, {raw.peak_bytes / tenth.peak_bytes:.2f}× that of a tenth",
            "Learning and its commits, of the raw run": f"{learning:.1f} s",
            "Inflating alone": f"{DAYS * inflate_seconds(min(full.glob('*.gz'))):.0f} CPU-seconds",
            "Report": json.dumps(banditlib.report(self.folder / "raw")["policies"]["hlinucb"]["ctr_ratio"]),
        }.items():
            print(f"| {name} | {figure} |", flush=True)
        loop.print_rates(
            list(built_in_policies()), self.world, self.first_day.take(np.arange(500_000)), theirs.cache_per_cpu_second
        )

    def quality(self) -> None:
        policies = ["hlinucb", "hlinucb-pooled"]
        configs = {
            "default": load_config(policies=policies),
            "sequential": load_config({"shards": 1}, policies=policies),
        }
        ratios = true_ctr_ratios(self.world, configs)
        for policy in policies:
            default, sequential = ratios["default", policy], ratios["sequential", policy]
            print(
                f"| True CTR ratio of {policy} | {default:.3f}, {default / sequential:.1%} of sequential |", flush=True
            )

    def habits(self) -> None:
        """The reader and the loop on logs that lack the generator's habits, in this process."""
        usual, wide = World(500_000, 1, seed=0), World(20_000, 1, seed=0, pool_size=1_000)
        for name, world, shuffled in (
            ("usual", usual, False),
            ("shuffled", usual, True),
            ("wide", wide, False),
            ("wide-shuffled", wide, True),
        ):
            (file,) = self.log(name, world, shuffled).glob("*.gz")
            started = time.process_time()
            with open_bytes(file) as stream:
                for _ in YahooReader(name).read(stream):
                    pass
            reading = world.events / (time.process_time() - started)
            inflating = world.events / inflate_seconds(file)
            print(f"| Reading, {name} | {reading:,.0f} lines per CPU-second; inflating alone {inflating:,.0f} |")
        wide = World(300_000, 1, seed=0, pool_size=1_000)
        users = np.random.default_rng(0).integers(100_000, size=len(self.first_day), dtype=np.int32)
        crowd = replace(self.first_day, user=users, user_ids=pa.array([f"user-{n}" for n in range(100_000)]))
        for name, world, events in (
            ("pools of 1,000", wide, next(clustered_days(wide))[0]),
            ("100,000 users", self.world, crowd),
        ):
            print(
                f"| Loop, {name} | {loop.loop_rate('hlinucb', world.items, events):,.0f} events per CPU-second |",
                flush=True,
            )

    def peer_ctr(self) -> None:
        """Both on one log of a million events. Vowpal Wabbit's settings are chosen on another seed."""
        logs = {}
        for seed in (100, 0):
            world = World(1_000_000, 1, seed)
            events, _ = next(clustered_days(world))
            logs[seed] = self.folder / f"peer-{seed}.vw"
            logs[seed].with_suffix(".cache").unlink(missing_ok=True)
            peer.write_log(events, logs[seed], len(events), true_propensity=True)
        explorers = (("--epsilon", "0.05"), ("--epsilon", "0.2"), ("--squarecb", "--gamma_scale", "10"))
        tried = {(*explorer, "-l", rate): 0.0 for explorer in explorers for rate in ("0.02", "0.2")}
        tried = {options: peer.ctr(logs[100], *options) for options in tried}
        print(f"Vowpal Wabbit's CTR on the tuning log: {tried}")
        best = max(tried, key=tried.__getitem__)
        print(
            f"| CTR ratio of Vowpal Wabbit, {' '.join(best)} | {peer.ctr(logs[0], *best) / events.reward.mean():.3f} |"
        )
        run = LocalRun(load_config(policies=["hlinucb", "hlinucb-pooled"]), world.items)
        for policy, weight in run.feed(events).weight.items():
            print(f"| CTR ratio of {policy} | {np.mean(weight * events.reward) / events.reward.mean():.3f} |")


def inflate_seconds(file: Path) -> float:
    started, buffer = time.process_time(), bytearray(BLOCK_BYTES)
    with open_bytes(file) as stream:
        while stream.readinto(buffer):
            pass
    return time.process_time() - started


if __name__ == "__main__":
    names = ["speed", "quality", "habits", "peer_ctr"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="needs about 8 GB")
    parser.add_argument("--events", type=int, default=EVENTS)
    parser.add_argument("--part", action="append", choices=names, help="default: all")
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    print(f"{hardware()}; a synthetic log of {options.events:,} events", flush=True)
    bench = Bench(options.folder.resolve(), options.events)
    for part in options.part or names:
        getattr(bench, part)()
