"""How the default policy sizes itself: to the paper's simulation's true hidden dimension, and to wide item features."""

import argparse
from pathlib import Path

import numpy as np

from banditlib.config import load_config
from banditlib.learning.local import LocalRun
from banditlib.research.hetrec import LASTFM, LastFM, read_likes
from banditlib.research.simulation import Simulation

DEFAULT = "hlinucb-pooled"
PAPER = {"type": "hlinucb", "alpha_user": 0.1, "alpha_item": 0.1, "lambda_user": 0.1, "lambda_item": 0.1}
IN_USE = 0.1  # A hidden dimension counts once its effects are this share of the noise's standard deviation.


def dimensions_in_use(run: LocalRun, noise: float) -> int:
    """The rank of what the hidden features add to the predictions, over all users and items."""
    learner = run.learner(DEFAULT)
    hidden = learner.items.records["hidden"]
    users = learner.users[: len(run.worker.user_rows)]
    weights = learner.policy.user_weights(learner.shared.records[0], users)[:, -hidden.shape[1] :]
    effects = (weights - weights.mean(axis=0)) @ (hidden - hidden.mean(axis=0)).T
    sizes = np.linalg.svd(effects, compute_uv=False) / np.sqrt(effects.size)
    return int(np.sum(sizes > IN_USE * noise))


def print_hidden(seeds: list[int]) -> None:
    print("| True dimensions | In use, by seed | Regret | With `hidden = 1` | `hlinucb`, told the true number |")
    for true in (0, 2, 5, 10):
        simulation = Simulation(hidden=true, events=300_000, items=200)
        policies = {DEFAULT: {}, "bias": {"type": DEFAULT, "hidden": 1}, "told": PAPER | {"hidden": true}}
        policies["told"] |= {"start": "normal"}
        in_use, regrets = [], []
        for seed in seeds:
            items, events = simulation.build(seed)
            run = LocalRun(load_config({"seed": seed, "shards": 1, "policies": policies}), items)
            run.feed(events)
            in_use.append(dimensions_in_use(run, simulation.noise))
            regrets.append(run.metrics.to_pandas().groupby("policy")["regret"].sum()[list(policies)])
        print(f"| {true} | {in_use} | {' | '.join(f'{mean:,.0f}' for mean in np.mean(regrets, axis=0))} |", flush=True)


def print_widths(data: Path, seeds: list[int]) -> None:
    for components in (25, 384):
        likes = read_likes(LASTFM, data, components)
        outcomes = [LastFM().measure(likes, load_config({"seed": seed, "shards": 1})) for seed in seeds]
        rewards = np.array([outcome.policies[DEFAULT].curve[-1] for outcome in outcomes])
        print(f"LastFM with {components} components: {rewards.mean():.2f} times random, by seed {rewards.round(2)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lastfm", type=Path, help="the folder of hetrec2011-lastfm-2k.zip")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2, 3, 4])
    options = parser.parse_args()
    print_hidden(options.seeds)
    if options.lastfm:
        print_widths(options.lastfm, options.seeds)
