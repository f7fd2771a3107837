"""The default policy beside a forest of extremely randomised trees for each arm (Geurts, Ernst and Wehenkel).

Trees learn rows by heart, so here each row comes once. A learner picks an arm, and is told that arm's reward alone.
An arm's score is its trees' mean plus half their standard deviation. The forests are fitted again whenever the rows so
far have grown by a tenth.
"""

import dataclasses
import math
import tempfile

import numpy as np
import pandas as pd
from real_sets import DECISIONS, Labels, timed
from sklearn.ensemble import ExtraTreesRegressor

import banditlib
from banditlib.config import load_config
from banditlib.core.events import Items
from banditlib.learning.local import LocalRun
from banditlib.research.dataset import numbered_ids, simulated_events

TREES, BONUS, GROWTH = 50, 0.5, 1.1
HOPEFUL_ROWS = (1, 4, 16)  # The settings to choose from.


def each_row_once(labels: Labels, seed: int) -> dict[str, float]:
    """The mean reward of the default policy, and of each setting of the forests."""
    order = np.random.default_rng(seed).permutation(len(labels.contexts))[:DECISIONS]
    contexts, rewards = encoded(labels.contexts.iloc[order]), labels.rewards[order].astype(float)
    choices = {"default": default_choices(contexts, rewards, seed)}
    choices |= {f"forests[{rows}]": forest_choices(contexts, rewards, rows, seed) for rows in HOPEFUL_ROWS}
    return {name: rewards[np.arange(len(order)), arms].mean() for name, arms in choices.items()}


def encoded(table: pd.DataFrame) -> np.ndarray:
    """The vectors that a replay makes of these columns."""
    log = timed(table.assign(item_id=np.arange(len(table)) % 2, reward=0.0))
    config = {"policies": {"random": {}}, "table": {"user_features": list(table.columns)}}
    with tempfile.TemporaryDirectory() as run:
        events = banditlib.replay(log, run, config=config, engine="embedded").events
    return np.stack(events.sort_values("position")["context"]).astype(np.float32)


def default_choices(contexts: np.ndarray, rewards: np.ndarray, seed: int) -> np.ndarray:
    rows, arms = rewards.shape
    events = simulated_events(np.arange(rows), np.tile(np.arange(arms), (rows, 1)), rewards, noise=np.zeros(rows))
    run = LocalRun(load_config({"seed": seed}), Items(numbered_ids(arms), np.ones((arms, 1))))
    return run.feed(dataclasses.replace(events, context=contexts)).choice["hlinucb-pooled"]


def forest_choices(contexts: np.ndarray, rewards: np.ndarray, hopeful_rows: int, seed: int) -> np.ndarray:
    rng, arms = np.random.default_rng(seed), rewards.shape[1]
    # A forest that has seen only misses has no spread, and would never be tried again.
    hopeful = contexts[rng.integers(len(contexts), size=(arms, hopeful_rows))]
    choices = np.zeros(0, int)

    def fitted(arm: int) -> ExtraTreesRegressor:
        own = np.flatnonzero(choices == arm)
        targets = np.append(np.ones(hopeful_rows), rewards[own, arm])
        forest = ExtraTreesRegressor(TREES, random_state=rng.integers(2**31))
        return forest.fit(np.vstack([hopeful[arm], contexts[own]]), targets)

    forests = [fitted(arm) for arm in range(arms)]
    while len(choices) < len(contexts):
        coming = contexts[len(choices) : max(math.ceil(GROWTH * len(choices)), 1)]
        scores = np.column_stack([upper_bound(forest, coming) for forest in forests])
        chosen = (scores + 1e-9 * rng.random(scores.shape)).argmax(axis=1)  # Ties are drawn fairly.
        choices = np.append(choices, chosen)
        for arm in np.unique(chosen):
            forests[arm] = fitted(arm)
    return choices


def upper_bound(forest: ExtraTreesRegressor, contexts: np.ndarray) -> np.ndarray:
    guesses = np.array([tree.predict(contexts, check_input=False) for tree in forest.estimators_])
    return guesses.mean(axis=0) + BONUS * guesses.std(axis=0)
