"""A peer for logs with context: a forest of extremely randomised trees for each item (Geurts, Ernst and Wehenkel).

An item's score is its trees' mean plus half their standard deviation. As any policy in a replay, it learns only where
its choice is the logged item. The forests are fitted again whenever those events have grown by a tenth.
"""

import math

import numpy as np
import pandas as pd
from sklearn.ensemble import ExtraTreesRegressor

TREES, BONUS, GROWTH = 50, 0.5, 1.1
HOPEFUL_ROWS = 2


def forest_reward(events: pd.DataFrame, seed: int) -> float:
    """The mean reward of its matches, in a uniform log whose every pool has all items."""
    rng = np.random.default_rng(seed)
    contexts, rewards = np.stack(events["context"]).astype(np.float32), events["reward"].to_numpy()
    shown, items = pd.factorize(events["item_id"])
    # A forest that has seen only misses has no spread, and would never be tried again.
    hopeful = contexts[rng.integers(len(contexts), size=(len(items), HOPEFUL_ROWS))]

    def fitted(item: int, rows: np.ndarray) -> ExtraTreesRegressor:
        own = rows[shown[rows] == item]
        targets = np.append(np.ones(HOPEFUL_ROWS), rewards[own])
        forest = ExtraTreesRegressor(TREES, random_state=rng.integers(2**31))
        return forest.fit(np.vstack([hopeful[item], contexts[own]]), targets)

    matches = np.zeros(0, int)
    forests = [fitted(item, matches) for item in range(len(items))]
    first = 0
    while first < len(events):
        wanted = max(math.ceil(GROWTH * len(matches)) - len(matches), 1)
        coming = np.arange(first, min(first + 2 * wanted * len(items), len(events)))
        scores = np.column_stack([upper_bound(forest, contexts[coming]) for forest in forests])
        choices = (scores + 1e-9 * rng.random(scores.shape)).argmax(axis=1)  # Ties are drawn fairly.
        found = coming[choices == shown[coming]][:wanted]
        first = 1 + (found[-1] if len(found) == wanted else coming[-1])
        matches = np.append(matches, found)
        for item in np.unique(shown[found]):
            forests[item] = fitted(item, matches)
    return rewards[matches].mean()


def upper_bound(forest: ExtraTreesRegressor, contexts: np.ndarray) -> np.ndarray:
    guesses = np.array([tree.predict(contexts, check_input=False) for tree in forest.estimators_])
    return guesses.mean(axis=0) + BONUS * guesses.std(axis=0)
