"""The default policy on real data, beside tuned `linucb-disjoint`, tuned Vowpal Wabbit and forests of trees.

The score is a replay's mean reward, exploration included. Each peer gets the setting with the best mean over the
reported seeds, chosen in hindsight, which flatters it. For `linucb-disjoint` that includes the number of shards. The
default policy has one set of defaults. The forests meet it in a second trial, which forests.py describes.
"""

import argparse
import re
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import geometric_mean

import numpy as np
import pandas as pd
import peer
from common import hardware
from forests import each_row_once
from real_sets import Log, real_sets

import banditlib

DEFAULT, LINUCB, VW = "hlinucb-pooled", "linucb-disjoint", "vowpal-wabbit"
LINUCB_SETTINGS = {"type": LINUCB, "alpha": [0.1, 0.3, 1.0], "lambda_item": [0.3, 3.0]}
POLICIES = {DEFAULT: {}, LINUCB: LINUCB_SETTINGS, "random": {}}
VW_SETTINGS = (
    "--epsilon 0.02",
    "--epsilon 0.1",
    "--epsilon 0.02 -l 0.05",
    "--squarecb --gamma_scale 10",
    "--squarecb --gamma_scale 100",
    "--squarecb --gamma_scale 1000",
    "--squarecb --gamma_scale 100 -l 0.05",
)


def replay(log: Log, seed: int, policies: dict, folder: Path, **settings) -> dict[str, float]:
    config = {"seed": seed, "policies": policies, "table": {"user_features": log.features}} | settings
    run = banditlib.replay(log.rows, folder, config=config, engine="embedded")
    return {label: result["ctr"] for label, result in banditlib.report(run)["policies"].items()}


def write_for_peer(events: pd.DataFrame, has_context: bool, path: Path) -> None:
    """The features that our policies see, without their zeros. Users with no features are known by their ids."""
    with path.open("w") as file:
        for event in events.itertuples():
            values = (f"{place}:{event.context[place]:.6g}" for place in np.flatnonzero(event.context))
            file.write(f"shared |u {' '.join(values) if has_context else f'0 {event.user_id}'}\n")
            for item in event.candidates:
                label = f"0:{-event.reward:g}:{event.propensity:.9g} " if item == event.item_id else ""
                file.write(f"{label}|i item{item}\n")
            file.write("\n")


def peer_rewards(path: Path, propensity: float, seed: int) -> dict[str, float]:
    """Its own estimate, as a share of the events that it learnt from. Its first run writes its cache."""

    def reward(options: str) -> float:
        fixed = ("--multiplier", f"{propensity:.9g}", "--random_seed", str(seed))
        output = peer.run(path, *fixed, *options.split(), cached=True).output
        return -float(re.search(r"average loss = (\S+)", output)[1])

    rewards = [reward(VW_SETTINGS[0])]
    with ThreadPoolExecutor(2) as pool:
        rewards += pool.map(reward, VW_SETTINGS[1:])
    return {f"{VW}[{options}]": value for options, value in zip(VW_SETTINGS, rewards, strict=True)}


def measure(log: Log, seed: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as scratch:
        run, text = Path(scratch, "run"), Path(scratch, "peer.vw")
        rewards = replay(log, seed, POLICIES, run)
        rewards |= replay(log, seed, {f"{LINUCB}-one-shard": LINUCB_SETTINGS}, Path(scratch, "one"), shards=1)
        events = banditlib.open_run(run).events
        write_for_peer(events, bool(log.features), text)
        return rewards | peer_rewards(text, events["propensity"].min(), seed)


def best_setting(means: pd.Series, name: str) -> str:
    return means[means.index.str.startswith(name)].idxmax()


def compare(name: str, by_seed: pd.DataFrame) -> float:
    """Print the set's row, and return the default's share of the best peer's reward."""
    means = by_seed.mean()
    peers = [best_setting(means, LINUCB), best_setting(means, VW)]
    best = means[peers].idxmax()
    share, worst = means[DEFAULT] / means[best], (by_seed[DEFAULT] / by_seed[best]).min()
    cells = [f"{means[label]:.3f}" for label in ("random", *peers)]
    cells += [f"{means[DEFAULT]:.4f} ± {by_seed[DEFAULT].sem():.3f}", f"{share:.3f} ({worst:.3f})"]
    print(f"| {name} | {' | '.join(cells)} | {', '.join(peers)} |", flush=True)
    return share


def compare_with_forests(name: str, by_seed: pd.DataFrame) -> None:
    best = best_setting(by_seed.mean(), "forests")
    ours, theirs = by_seed["default"], by_seed[best]
    share = f"{ours.mean() / theirs.mean():.3f} ({(ours / theirs).min():.3f})"
    print(f"| {name} | {theirs.mean():.3f} | {ours.mean():.3f} | {share} | {best} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that real_sets.py describes")
    parser.add_argument("--set", action="append", help="default: all")
    parser.add_argument("--seeds", type=int, nargs="+", default=range(5))
    options = parser.parse_args()
    sets = real_sets(options.data)
    if not sets:
        parser.error(f"{options.data} has neither labelled/ nor jester/")
    print(f"{hardware()}; seeds {list(options.seeds)}")
    print(f"| Set | Random | `{LINUCB}` | VW | Default ± s.e. | Share of best (worst seed) | Settings |")
    shares = []
    for chosen in options.set or sets:
        rewards = pd.DataFrame([measure(sets[chosen](seed), seed) for seed in options.seeds])
        shares.append(compare(chosen, rewards))
    print(f"Geometric mean of the shares: {geometric_mean(shares):.3f}")
    print("| Each row once | Forests | Default | Share (worst seed) | Setting |")
    for chosen in options.set or sets:
        if labels := sets[chosen](0).labels:
            compare_with_forests(chosen, pd.DataFrame([each_row_once(labels, seed) for seed in options.seeds]))
