"""Fully labelled real data as ordinary `table` logs, in which the shown arm is drawn uniformly.

Every arm's reward is known, so a replay's mean reward is what the policy would have earned. Rows are drawn with
replacement. The folder of data holds:

- `labelled/NAME.csv.gz`: classification sets of the UCI Machine Learning Repository, as distributed by KEEL, with the
  class in `label`;
- `jester/ratings.csv`: ratings of 100 jokes by people who rated them all (Goldberg, Roeder, Gupta and Perkins).
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

DECISIONS = 5_000  # About this many events of a labelled set match a policy's choice.
LIKED = 5  # A joke earns 1 if its rating is above this.


class Labels(NamedTuple):
    contexts: pd.DataFrame
    rewards: np.ndarray  # By row and arm.


class Log(NamedTuple):
    rows: pd.DataFrame
    features: list[str]
    labels: Labels | None = None  # What the rows were drawn from, if they have a context.


def real_sets(data: Path) -> dict[str, Callable[[int], Log]]:
    """By name, what makes a set's log from a seed."""
    sets = {path.name.removesuffix(".csv.gz"): partial(labelled, path) for path in sorted(data.glob("labelled/*.gz"))}
    ratings = data / "jester" / "ratings.csv"
    if ratings.exists():
        sets |= {"jester-context": partial(jester_context, ratings), "jester-users": partial(jester_users, ratings)}
    return sets


def labelled(path: Path, seed: int) -> Log:
    """The arms are the classes, and the row's own class earns 1."""
    table = pd.read_csv(path, dtype={"label": str})
    rewards = pd.get_dummies(table.pop("label"))
    return _uniform_log(table, rewards.to_numpy(), DECISIONS * rewards.shape[1], seed)


def jester_context(path: Path, seed: int) -> Log:
    """A person's ratings of jokes 1 to 32 are the context, and jokes 33 to 40 the arms."""
    ratings = pd.read_csv(path)
    return _uniform_log(ratings.iloc[:, :32], ratings.iloc[:, 32:40].to_numpy() > LIKED, 1_500 * 8, seed)


def jester_users(path: Path, seed: int) -> Log:
    """People are known only by their ids, and are offered 10 random jokes."""
    liked = pd.read_csv(path).to_numpy() > LIKED
    rng, count = np.random.default_rng(seed), 300_000
    users = rng.integers(len(liked), size=count)
    pools = rng.random((count, liked.shape[1])).argsort(axis=1)[:, :10]
    shown = pools[:, 0]
    columns = {"user_id": [f"u{user}" for user in users], "item_id": shown, "candidates": list(pools)}
    return Log(timed(pd.DataFrame(columns | {"reward": liked[users, shown].astype(float)})), [])


def _uniform_log(contexts: pd.DataFrame, rewards: np.ndarray, count: int, seed: int) -> Log:
    rng = np.random.default_rng(seed)
    drawn = rng.integers(len(contexts), size=count)
    shown = rng.integers(rewards.shape[1], size=count)
    rows = contexts.iloc[drawn].reset_index(drop=True)
    rows = rows.assign(item_id=shown, reward=rewards[drawn, shown].astype(float))
    return Log(timed(rows), list(contexts.columns), Labels(contexts, rewards))


def timed(rows: pd.DataFrame) -> pd.DataFrame:
    return rows.assign(timestamp=pd.date_range("2024-01-01", periods=len(rows), freq="s"))
