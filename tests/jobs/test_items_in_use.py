"""A replay's tasks hold only the items that a commit needs, and learn as if they had them all."""

import numpy as np
import pandas as pd

import banditlib
from banditlib.training import commit, task
from tests.live.versions import state
from tests.logs import assert_same_tables

DAYS, DAY = 4, 86_400


def day(number):
    """It has five items of its own, and two of the day before. Its regulars recall older ones."""
    rng = np.random.default_rng(number)
    pool = [f"item-{item}" for item in range(max(5 * number - 2, 0), 5 * number + 5)]
    users = [f"regular-{user}" for user in range(6 if number < DAYS - 1 else 0)] + [f"guest-{number}"]
    rows = {"timestamp": 1_700_000_000 + DAY * number + np.arange(300), "user_id": rng.choice(users, 300)}
    rows |= {"item_id": rng.choice(pool, 300), "candidates": "|".join(pool), "reward": rng.integers(2, size=300)}
    return pd.DataFrame(rows)


def test_a_commit_holds_the_offered_and_recalled_items_and_gives_the_same_tables(engine, tmp_path, monkeypatch):
    (tmp_path / "in").mkdir()
    for number in range(DAYS):
        day(number).to_csv(tmp_path / "in" / f"{number}.csv", index=False)
    config = {"policies": {"hlinucb-pooled": {}, "ucb1": {}}, "learn_from": "all", "tasks": 2, "commit_events": 300}
    banditlib.replay(tmp_path / "in", tmp_path / "all", config=config, engine="embedded")

    held, worker = [], task.Worker
    monkeypatch.setattr(commit, "_FEW_ITEM_BYTES", 0)
    monkeypatch.setattr(task, "Worker", lambda plan, items, *rest: held.append(items) or worker(plan, items, *rest))
    banditlib.replay(tmp_path / "in", tmp_path / "few", config=config, engine=engine)

    assert state(tmp_path / "few") == state(tmp_path / "all")
    assert_same_tables(tmp_path / "few", tmp_path / "all")
    if engine == "embedded":
        assert [len(items.ids) for items in held[::2]] == [5, 10, 15, 7]
