"""Vowpal Wabbit's CTR ratio beside ours, on one synthetic log. Its settings are chosen on a log of another seed."""

import re
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import peer
from common import clustered_days

from banditlib.config import load_config
from banditlib.learning.local import LocalRun
from banditlib.research.world import World

EVENTS, TUNING_SEED = 1_000_000, 100
EXPLORERS = (
    *(f"--epsilon {share}" for share in (0.03, 0.1, 0.3)),
    *(f"--squarecb --gamma_scale {scale}" for scale in (1, 10, 100)),
)
FIRST_RATE, OTHER_RATES = 0.05, (0.005, 0.015, 0.15, 0.5)


class Log:
    def __init__(self, seed: int, folder: Path) -> None:
        self.world, self.path = World(EVENTS, 1, seed), folder / f"{seed}.vw"
        self.events, _ = next(clustered_days(self.world))
        peer.write_log(self.events, self.path, EVENTS)

    def peer_ratio(self, options: str) -> float:
        """Its own IPS estimate. The multiplier is the largest that keeps its rejection sampling exact."""
        output = peer.run(self.path, "--multiplier", f"{self.events.propensity.min():.6g}", *options.split()).output
        ratio = -float(re.search(r"average loss = (\S+)", output)[1]) / self.events.reward.mean()
        print(f"  {self.path.name} {options}: {ratio:.3f}", flush=True)
        return ratio

    def ratios(self, settings: list[str]) -> dict[str, float]:
        with ThreadPoolExecutor(2) as pool:
            return dict(zip(settings, pool.map(self.peer_ratio, settings), strict=True))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        tuning, reported = (Log(seed, Path(scratch)) for seed in (TUNING_SEED, 0))
        tried = tuning.ratios([f"{explorer} -l {FIRST_RATE}" for explorer in EXPLORERS])
        explorer = max(tried, key=tried.get).rpartition(" -l ")[0]
        tried |= tuning.ratios([f"{explorer} -l {rate}" for rate in OTHER_RATES])
        best = max(tried, key=tried.get)
        print(f"| Vowpal Wabbit, `{best}` | {reported.peer_ratio(best):.2f} |")
    run = LocalRun(load_config(policies=["linucb-disjoint", "hlinucb", "hlinucb-pooled"]), reported.world.items)
    for policy, weight in run.feed(reported.events).weight.items():
        print(f"| `{policy}` | {np.mean(weight * reported.events.reward) / reported.events.reward.mean():.2f} |")
