"""Three ways in which time misleads: a falling level, a stalled stream of rewards, and an arm that converts slowly."""

import tempfile
from concurrent.futures import Executor
from pathlib import Path

import numpy as np
import pandas as pd
from closed_worlds import HOUR, START
from live_traffic import as_lines, drop

import banditlib


def impressions(count: int, seconds: float, items: np.ndarray, propensities=0.5) -> pd.DataFrame:
    numbers = np.arange(count)
    columns = {"event_id": numbers, "timestamp": START + numbers * seconds / count, "user_id": numbers % 5_000}
    return pd.DataFrame(columns | {"item_id": items, "candidates": [["a", "b"]] * count, "propensity": propensities})


def learn_as_it_comes(root: Path, shown: pd.DataFrame, rewards: pd.DataFrame, arrivals: pd.Series, ends: np.ndarray):
    """The run after each of some micro-batches, at default settings."""
    config = {"live": {name: {"folder": str(root / name)} for name in ("impressions", "rewards")}}
    for number, (first, last) in enumerate(zip([0, *ends], ends, strict=False)):
        for name, rows, times in (("impressions", shown, shown["timestamp"]), ("rewards", rewards, arrivals)):
            drop(root / name, number, as_lines(rows[(times >= first) & (times < last)]))
        yield banditlib.learn(config, root / "run", drain=True)


def confounded(seed: int, count: int = 40_000) -> str:
    """a earns 0.10 and then 0.03, and b 0.14 and then 0.05. 90% of the traffic is first on a and then on b."""
    rng = np.random.default_rng(seed)
    is_late, is_usual = np.arange(count) >= count // 2, rng.random(count) < 0.9
    is_b = is_late == is_usual
    log = impressions(count, 4 * HOUR, np.where(is_b, "b", "a"), np.where(is_usual, 0.9, 0.1))
    log["reward"] = (rng.random(count) < np.array([[0.10, 0.14], [0.03, 0.05]])[1 * is_late, 1 * is_b]).astype(int)
    model = banditlib.load_model(banditlib.replay(log, config={"learn_from": "all"}), seed=seed)
    share = np.mean([model.rank(None, ["a", "b"]).items == ["b"] for _ in range(2_000)])
    return f"b gets {share:.0%}"


def stalled(seed: int, count: int = 72_000) -> str:
    """The rewards of the last three hours of four come only at the end."""
    rng = np.random.default_rng(seed)
    shown = impressions(count, 4 * HOUR, rng.choice(["a", "b"], count))
    rewards = shown.loc[rng.random(count) < 0.008, ["event_id", "timestamp"]].assign(reward=1)
    rewards["timestamp"] += rng.exponential(2, len(rewards))
    arrivals = rewards["timestamp"].where(rewards["timestamp"] < START + HOUR, START + 4.25 * HOUR)
    with tempfile.TemporaryDirectory() as folder:
        *_, run = learn_as_it_comes(Path(folder), shown, rewards, arrivals, START + HOUR * np.arange(0.5, 5, 0.5))
        return f"CTR {banditlib.report(run)['logged_ctr']:.5f} of {len(rewards) / count:.5f}"


def slow_arm(seed: int, count: int = 216_000) -> str:
    """Control converts at 1.0% after a mean of 200 s, and the policy at 1.3% after 1,200 s."""
    rng = np.random.default_rng(seed)
    shown = impressions(count, 6 * HOUR, rng.choice(["a", "b"], count))
    is_slow = shown["user_id"] % 2 == 1
    shown = shown.assign(ab_test="main: control=0.5; slow=0.5", arm=np.where(is_slow, "slow", "control"))
    shown["ab_unit"] = "unit-" + shown["user_id"].astype(str)
    converts = rng.random(count) < np.where(is_slow, 0.013, 0.01)
    rewards = shown.loc[converts, ["event_id", "timestamp"]].assign(reward=1)
    rewards["timestamp"] += rng.exponential(np.where(is_slow, 1_200, 200)[converts])
    ends = START + 60 * np.array([2, 5, 10, 15, 20, 30, 45, 60, 90, 120, 150, 180, 240, 300, 360, 480])
    with tempfile.TemporaryDirectory() as folder:
        runs = learn_as_it_comes(Path(folder), shown, rewards, rewards["timestamp"], ends)
        looks = [banditlib.report(run)["ab_tests"][0]["arms"]["slow"] for run in runs]
    worse = sum(look["claim"] == "worse" for look in looks)
    return f"worse in {worse} of {len(looks)} looks, then {looks[-1]['claim']} by {looks[-1]['lift']:+.0%}"


def report(seeds: list[int], pool: Executor) -> None:
    for case in (confounded, stalled, slow_arm):
        print(f"\n{case.__name__}: {'; '.join(pool.map(case, seeds))}", flush=True)
