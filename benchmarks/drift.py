"""What forgetting gains on a synthetic log whose rewards change, and what it costs on one whose rewards do not.

    python benchmarks/drift.py [--policy NAME]...

Each policy's half-life is chosen on one set of seeds, and the figures come from another.
"""

import argparse
from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from banditlib.config import load_config
from banditlib.core.events import Events, Items
from banditlib.core.times import DAY
from banditlib.learning.local import LocalRun

POLICIES = ["hlinucb-pooled", "hlinucb", "linucb"]
SETTINGS = {"hlinucb": {"alpha_user": 0.2, "lambda_user": 0.2, "lambda_item": 0.2, "start": "normal"}}
HALF_LIVES = [12, 24, 48, 96, 192]
TUNING_SEEDS, REPORTED_SEEDS = (100, 101), (0, 1, 2, 3, 4)

DAYS, EVENTS_PER_DAY, WINDOW = 28, 150_000, 5_000
USERS, ITEMS, POOL, GROUPS, TASTES = 40, 30, 10, 5, 3
CTR = 0.1
MEMORY_DAYS = 7  # In this time an effect's correlation with its old value falls to 1/e.


class DriftingWorld:
    """Clicks depend on observed features, an item's quality and hidden tastes, and each of the three wanders."""

    def __init__(self, seed: int, drifts: bool) -> None:
        self._rng = rng = np.random.default_rng(seed)
        self._kept = np.exp(-1 / MEMORY_DAYS) if drifts else 1.0
        users, items = (
            np.column_stack([np.ones(count), rng.dirichlet(np.full(GROUPS, 0.4), count)]) for count in (USERS, ITEMS)
        )
        self._users, self.items = users, Items(pa.array(map(str, range(ITEMS))), items)
        self._user_tastes = rng.normal(size=(USERS, TASTES)) / np.sqrt(TASTES)

    def days(self) -> Iterator[tuple[Events, np.ndarray]]:
        """Each day's uniformly logged events, and the true probability of each logged click."""
        rng, count = self._rng, EVENTS_PER_DAY
        effects = [rng.normal(size=shape) for shape in ((GROUPS, GROUPS), (ITEMS,), (TASTES, ITEMS))]
        for day in range(DAYS):
            effects = [self._kept * old + np.sqrt(1 - self._kept**2) * rng.normal(size=old.shape) for old in effects]
            affinity, quality, tastes = effects
            observed = self._users[:, 1:] @ affinity @ self.items.features[:, 1:].T
            odds = np.exp(0.6 * observed + 0.35 * quality + 0.3 * self._user_tastes @ tastes)
            pools = np.sort(rng.random((500, ITEMS)).argsort()[:, :POOL]).astype(np.int32)
            user, pool, shown = (rng.integers(size, size=count, dtype=np.int32) for size in (USERS, len(pools), POOL))
            truth = np.minimum(CTR * odds / odds.mean(), 1.0)[user, pools[pool, shown]]
            events = Events(
                position=np.arange(count),
                time=day * DAY + np.arange(count) * (DAY // count),
                user=user,
                pool=pool,
                shown=shown,
                reward=(rng.random(count) < truth).astype(float),
                propensity=np.full(count, 1 / POOL),
                context=self._users[user].astype(np.float32),
                user_ids=pa.array(map(str, range(USERS))),
                item_ids=self.items.ids,
                pool_offsets=np.arange(len(pools) + 1) * POOL,
                pool_items=pools.reshape(-1),
            )
            yield events, truth


def true_ctr_ratios(policy: str, half_lives: list[int], seeds: tuple[int, ...], drifts: bool) -> np.ndarray:
    """By seed and half-life: the true click probability of the matched events, over that of all events."""
    ratios = []
    for seed in seeds:
        world = DriftingWorld(seed, drifts)
        settings = SETTINGS.get(policy, {}) | {"half_life_hours": half_lives}
        config = load_config({"seed": seed, "window": WINDOW, "policies": {policy: settings}})
        run, sums, logged = LocalRun(config, world.items), np.zeros((2, len(half_lives))), 0.0
        for events, truth in world.days():
            weights = np.array(list(run.feed(events).weight.values()))
            sums += (weights * truth).sum(axis=1), weights.sum(axis=1)
            logged += truth.mean() / DAYS
        ratios.append(sums[0] / sums[1] / logged)
    return np.array(ratios)


def describe(ratios: np.ndarray) -> str:
    gains = ratios[:, 1] / ratios[:, 0] - 1
    never, forgetful = ratios.mean(axis=0)
    return f"{never:.2f} → {forgetful:.2f} | {gains.mean():+.1%} ({gains.min():+.1%} to {gains.max():+.1%})"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--policy", action="append")
    print(f"Synthetic logs of {DAYS * EVENTS_PER_DAY:,} events. True CTR over random, without and with forgetting.\n")
    print("| Policy | Half-life | Drifting | Gain (range over seeds) | Steady | Gain |\n" + "| --- " * 6 + "|")
    for name in parser.parse_args().policy or POLICIES:
        hours = HALF_LIVES[true_ctr_ratios(name, HALF_LIVES, TUNING_SEEDS, True).mean(axis=0).argmax()]
        cells = [describe(true_ctr_ratios(name, [0, hours], REPORTED_SEEDS, drifts)) for drifts in (True, False)]
        print(f"| `{name}` | {hours} h | {' | '.join(cells)} |", flush=True)
