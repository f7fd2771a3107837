"""Do hidden features learn real people's tastes? Nobody is asked about an item that they have been shown.

The folder of data holds `jester/ratings.csv`, as for `real_data.py`, and `lastfm/`, unpacked from
hetrec2011-lastfm-2k.zip (Cantador, Brusilovsky and Kuflik). Each becomes a matrix of people by items, with no features.

- **Unseen pairs.** A random half of the cells is taught, in random order. The model then ranks 10 of a person's other
  cells, 6,000 times. The score is the mean true reward of its first item. Batch ALS gets the penalty with the best mean
  over the reported seeds, which flatters it.
- **Choosing for itself.** In each round everyone visits once, and is offered 10 items that they have not been shown.
  The policy learns only from what it shows. The score is its mean reward, exploration included.
"""

import argparse
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from common import hardware
from real_sets import LIKED

import banditlib
from banditlib.config import load_config
from banditlib.core.events import Items
from banditlib.learning.local import LocalRun
from banditlib.research.dataset import numbered_ids, simulated_events

DEFAULT = "hlinucb-pooled"
POLICIES = {DEFAULT: {}, "hidden-1": {"type": DEFAULT, "hidden": 1}, "hlinucb": {}}
ARTISTS, POOL_SIZE, QUESTIONS = 200, 10, 6_000
ALS_FACTORS, ALS_ROUNDS, ALS_PENALTIES = 10, 12, (4, 8, 16, 24, 32, 48)
VISITS = (3, 50)


class Trial(NamedTuple):
    """What is taught, and what is asked."""

    users: np.ndarray
    items: np.ndarray
    asked_users: np.ndarray
    pools: np.ndarray


def jester(data: Path) -> np.ndarray:
    return (pd.read_csv(data / "jester" / "ratings.csv").to_numpy() > LIKED).astype(float)


def lastfm(data: Path) -> np.ndarray:
    """Whether each person listens to each of the commonest artists."""
    listens = pd.read_csv(data / "lastfm" / "user_artists.dat", sep="\t")
    commonest = listens["artistID"].value_counts().index[:ARTISTS]
    return pd.crosstab(listens["userID"], listens["artistID"])[commonest].to_numpy(float)


def draw_pools(is_open: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """For each row, some of its open columns in random order."""
    return np.where(is_open, rng.random(is_open.shape), np.inf).argsort(axis=1)[:, :POOL_SIZE]


def draw_trial(rewards: np.ndarray, seed: int) -> Trial:
    rng = np.random.default_rng(seed)
    taught = rng.permutation(rewards.size)[: rewards.size // 2]
    is_hidden = np.ones(rewards.shape, bool)
    is_hidden.flat[taught] = False
    asked_users = rng.integers(len(rewards), size=QUESTIONS)
    return Trial(*np.unravel_index(taught, rewards.shape), asked_users, draw_pools(is_hidden[asked_users], rng))


def score_of(predicted: np.ndarray, rewards: np.ndarray, trial: Trial) -> float:
    rows = trial.asked_users[:, np.newaxis]
    best = predicted[rows, trial.pools].argmax(axis=1)
    return rewards[rows, trial.pools][np.arange(QUESTIONS), best].mean()


def item_means(rewards: np.ndarray, trial: Trial) -> np.ndarray:
    means = np.bincount(trial.items, rewards[trial.users, trial.items]) / np.bincount(trial.items)
    return np.broadcast_to(means, rewards.shape)


def batch_als(rewards: np.ndarray, trial: Trial, penalty: float, seed: int) -> np.ndarray:
    """Alternating least squares on standardised rewards, with a bias for each person and each item."""
    taught = np.zeros(rewards.shape)
    taught[trial.users, trial.items] = 1.0
    known = rewards[trial.users, trial.items]
    targets = (rewards - known.mean()) / known.std()

    def solve(taught: np.ndarray, targets: np.ndarray, others: np.ndarray) -> np.ndarray:
        """Each row's bias and factors, given the bias and factors of each column."""
        features = np.column_stack([np.ones(len(others)), others[:, 1:]])
        grams = np.tensordot(taught, np.einsum("ci,cj->cij", features, features), axes=1)
        moments = (taught * (targets - others[:, 0])) @ features
        return np.linalg.solve(grams + penalty * np.eye(1 + ALS_FACTORS), moments[..., np.newaxis])[..., 0]

    items = np.random.default_rng(seed).normal(0, 0.1, (rewards.shape[1], 1 + ALS_FACTORS))
    for _ in range(ALS_ROUNDS):
        users = solve(taught, targets, items)
        items = solve(taught.T, targets.T, users)
    return users[:, :1] + items[:, 0] + users[:, 1:] @ items[:, 1:].T


def served_scores(rewards: np.ndarray, trial: Trial, seed: int) -> dict[str, float]:
    """By the public interface: a replay that teaches every event, and then `rank`."""
    log = pd.DataFrame({"user_id": trial.users, "item_id": trial.items, "reward": rewards[trial.users, trial.items]})
    log["timestamp"] = pd.date_range("2024-01-01", periods=len(log), freq="s")
    config = {"seed": seed, "learn_from": "all", "policies": POLICIES}
    scores = {}
    with tempfile.TemporaryDirectory() as run:
        banditlib.replay(log, run, config=config, engine="embedded")
        for label in POLICIES:
            model = banditlib.load_model(run, label, exploration=0, seed=seed)
            questions = zip(trial.asked_users.tolist(), trial.pools.tolist(), strict=True)
            scores[label] = np.mean([rewards[user, model.rank(user, pool).items[0]] for user, pool in questions])
    return scores


def unseen_pairs(rewards: np.ndarray, seed: int) -> dict[str, float]:
    trial = draw_trial(rewards, seed)
    scores = {"random": rewards[trial.asked_users[:, np.newaxis], trial.pools].mean()}
    scores["item means"] = score_of(item_means(rewards, trial), rewards, trial)
    for penalty in ALS_PENALTIES:
        scores[f"ALS {penalty}"] = score_of(batch_als(rewards, trial, penalty, seed), rewards, trial)
    return scores | served_scores(rewards, trial, seed)


# Takes a round's people, their pools and each candidate's reward, and returns a place in each pool.
Chooser = Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]


def thompson_sampler(item_count: int, seed: int) -> Chooser:
    """Each item has a Beta(1 + hits, 1 + misses), and learns each reward at once."""
    rng, counts = np.random.default_rng(seed), np.ones((item_count, 2))

    def choose(users: np.ndarray, pools: np.ndarray, payoffs: np.ndarray) -> np.ndarray:
        places = np.empty(len(users), int)
        for row, pool in enumerate(pools):
            places[row] = place = rng.beta(counts[pool, 1], counts[pool, 0]).argmax()
            counts[pool[place], int(payoffs[row, place])] += 1
        return places

    return choose


def our_policy(settings: dict, item_count: int, seed: int) -> Chooser:
    config = load_config({"seed": seed, "policies": {"ours": {"type": DEFAULT} | settings}})
    run = LocalRun(config, Items(numbered_ids(item_count), np.ones((item_count, 1))))

    def choose(users: np.ndarray, pools: np.ndarray, payoffs: np.ndarray) -> np.ndarray:
        return run.feed(simulated_events(users, pools, payoffs, noise=np.zeros(len(users)))).choice["ours"]

    return choose


def rewards_by_round(rewards: np.ndarray, choose: Chooser, rounds: int, seed: int) -> np.ndarray:
    rng, is_unseen, means = np.random.default_rng(seed), np.ones(rewards.shape, bool), []
    for _ in range(rounds):
        users = rng.permutation(len(rewards))
        pools = draw_pools(is_unseen[users], rng)
        shown = pools[np.arange(len(users)), choose(users, pools, rewards[users[:, np.newaxis], pools])]
        is_unseen[users, shown] = False
        means.append(rewards[users, shown].mean())
    return np.array(means)


def choosing(rewards: np.ndarray, seed: int) -> dict[tuple[int, str], float]:
    """By the number of visits and the policy."""
    count = rewards.shape[1]
    choosers = {"Thompson": thompson_sampler(count, seed)}
    choosers |= {label: our_policy({"type": label} | settings, count, seed) for label, settings in POLICIES.items()}
    by_round = {label: rewards_by_round(rewards, choose, max(VISITS), seed) for label, choose in choosers.items()}
    return {(visits, label): means[:visits].mean() for visits in VISITS for label, means in by_round.items()}


def print_row(name: str, by_seed: pd.DataFrame, peer: str) -> None:
    cells = ", ".join(f"{label} {mean:.3f}" for label, mean in by_seed.mean().items())
    ratio, worst = by_seed[DEFAULT].mean() / by_seed[peer].mean(), (by_seed[DEFAULT] / by_seed[peer]).min()
    print(f"{name}: {cells}\n  Default over {peer}: {ratio:.3f}, worst seed {worst:.3f}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="the folder that holds jester/ and lastfm/")
    parser.add_argument("--seeds", type=int, nargs="+", default=range(5))
    options = parser.parse_args()
    print(f"{hardware()}; seeds {list(options.seeds)}")
    for read in (jester, lastfm):
        matrix = read(options.data)
        unseen = pd.DataFrame([unseen_pairs(matrix, seed) for seed in options.seeds])
        print_row(f"{read.__name__}, unseen pairs", unseen, unseen.filter(like="ALS").mean().idxmax())
        chosen = pd.DataFrame([choosing(matrix, seed) for seed in options.seeds])
        for visits in VISITS:
            of_visits = chosen[[key for key in chosen if key[0] == visits]].rename(columns=lambda key: key[1])
            print_row(f"{read.__name__}, choosing for {visits} visits", of_visits, "Thompson")
