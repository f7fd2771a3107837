"""Synthetic live traffic: pools of 20, six item features, and a click on one event in 25."""

import os
from pathlib import Path

import numpy as np
import pandas as pd

START = 1_700_000_000
ITEMS, POOL = 100, 20
CLICK_DELAY_SECONDS = 2


def events(first: int, users: np.ndarray, per_second: float, items: int = ITEMS) -> pd.DataFrame:
    """The events from number `first` on, one for each of the `users`."""
    rng, count = np.random.default_rng(first), len(users)
    pools = [[f"item-{item}" for item in rng.choice(items, POOL, replace=False)] for _ in range(64)]
    pool, shown = rng.integers(len(pools), size=count), rng.integers(POOL, size=count)
    numbers = np.arange(first, first + count)
    return pd.DataFrame(
        {
            "event_id": np.char.add("event-", numbers.astype(str)),
            "timestamp": (START + numbers / per_second).round(6),
            "user_id": np.char.add("user-", users.astype(str)),
            "item_id": np.array(pools)[pool, shown],
            "candidates": [pools[number] for number in pool],
            "propensity": 1 / POOL,
            "reward": (rng.random(count) < 0.04).astype(int),
        }
    )


def as_streams(rows: pd.DataFrame, streams: int) -> dict[str, pd.DataFrame]:
    if streams == 1:
        return {"impressions": rows}
    clicks = rows.loc[rows["reward"] > 0, ["event_id", "timestamp", "reward"]]
    clicks = clicks.assign(timestamp=clicks["timestamp"] + CLICK_DELAY_SECONDS)
    return {"impressions": rows.drop(columns="reward"), "rewards": clicks}


def as_lines(rows: pd.DataFrame) -> bytes:
    return rows.to_json(orient="records", lines=True).encode()


def drop(folder: Path, number: int, content: bytes, suffix: str = "jsonl") -> None:
    """Spark takes the files of a folder in order of these numbers."""
    folder.mkdir(parents=True, exist_ok=True)
    unfinished = folder / ".unfinished"
    unfinished.write_bytes(content)
    os.utime(unfinished, (START + number, START + number))
    unfinished.replace(folder / f"{number:06}.{suffix}")


def write_items(file: Path, count: int = ITEMS) -> str:
    features = pd.DataFrame(np.random.default_rng(0).random((count, 5)).round(4), columns=list("abcde"))
    features.assign(item_id=[f"item-{number}" for number in range(count)]).to_csv(file, index=False)
    return str(file)
