"""Features that start from nothing, that are added halfway, and that candidates bring.

python benchmarks/features.py [day-one|candidates|tags]... [--seeds N...] [--sets NAME...] [--data FOLDER]
"""

import argparse
import json
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pandas as pd
from common import measure
from real_sets import real_sets
from sklearn.metrics import mutual_info_score

import banditlib

DECISIONS, BATCH, FIRST_BATCH = 6_000, 100, 3
SETS = ("segment", "spambase", "splice")


@contextmanager
def learning(folder, names, start_from):
    """A running `learn`, with its first commit made."""
    config = {"table": {"user_features": names}, "live": {"impressions": {"folder": str(folder / "in")}}}
    config |= {"start_from": start_from, "poll_seconds": 0.02}
    banditlib.learn(config, folder / "run", drain=True)
    stop = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        job = pool.submit(banditlib.learn, config, folder / "run", stop=stop)
        try:
            yield job
        finally:
            stop.set()


def play(folder, labels, seed, names_by_half, start_from=None):
    """The mean reward over the second half, through `learn` and a served model. The first batch has one class."""
    (folder / "in").mkdir(parents=True)
    rows = np.random.default_rng(seed).integers(len(labels.contexts), size=DECISIONS)
    rows[:FIRST_BATCH] = np.flatnonzero(labels.rewards[:, 0])[:FIRST_BATCH]
    contexts, arms, earned = labels.contexts.to_dict("records"), list(range(labels.rewards.shape[1])), []
    for half, names in zip(np.split(rows, 2), names_by_half, strict=True):
        with learning(folder, names, start_from) as job:
            model = banditlib.load_model(folder / "run", seed=seed + len(earned))
            for batch in np.split(half, [FIRST_BATCH, *range(BATCH, len(half), BATCH)]):
                records = []
                for row in batch:
                    decision = model.rank(None, arms, features={name: contexts[row][name] for name in names})
                    records.append(decision.record | {"reward": float(labels.rewards[row, decision.items[0]])})
                (folder / "next").write_text("\n".join(map(json.dumps, records)))
                (folder / "next").rename(folder / "in" / f"{len(earned)}.jsonl")
                earned += [record["reward"] for record in records]
                while not (model.refresh() or job.done()):
                    time.sleep(0.02)
    assert banditlib.open_run(folder / "run").progress["events"].sum() == DECISIONS
    return np.mean(earned[DECISIONS // 2 :])


def most_telling(labels):
    classes = labels.rewards.argmax(axis=1)

    def information(name):
        column = labels.contexts[name]
        return mutual_info_score(
            classes, pd.qcut(column, 8, labels=False, duplicates="drop") if column.nunique() > 8 else column.astype(str)
        )

    return max(labels.contexts, key=information)


def day_one_of(log, seed):
    """The reference knows the whole log's features, and has learnt none of its rewards."""
    names, added = log.features, most_telling(log.labels)
    fewer = [name for name in names if name != added]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        settings = {"table": {"user_features": names}, "learning_share": 1e-12}
        calibrated = banditlib.replay(log.rows.assign(user_id=None), folder / "calibrated", config=settings)
        return {
            "calibrated": play(folder / "1", log.labels, seed, [names, names], calibrated.path),
            "from nothing": play(folder / "2", log.labels, seed, [names, names]),
            "column added": play(folder / "3", log.labels, seed, [fewer, names]),
        }


def day_one(options):
    sets = real_sets(options.data)
    for name in options.sets:
        earned = pd.DataFrame([day_one_of(sets[name](seed), seed) for seed in options.seeds])
        shares = earned.div(earned["calibrated"], axis=0)
        cells = [f"{way} {shares[way].mean():.3f} (worst {shares[way].min():.3f})" for way in earned.columns[1:]]
        print(f"{name}: calibrated earns {earned['calibrated'].mean():.3f}; {'; '.join(cells)}", flush=True)


def offers_log(seed, events=200_000, items=200, pool=10):
    """The chance of a click falls with a price that is drawn anew for each visit. Pools are in random order."""
    rng = np.random.default_rng(seed)
    pools, prices = rng.random((events, items)).argsort(axis=1)[:, :pool], rng.lognormal(3, 0.5, (events, pool))
    chances, shown = 0.4 / (1 + (prices / 15) ** 3), rng.integers(pool, size=events)
    rows = np.arange(events)
    columns = {"timestamp": 1_700_000_000 + rows, "user_id": rng.integers(5_000, size=events)}
    columns |= {"item_id": pools[rows, shown], "candidates": list(pools), "price": list(prices), "propensity": 1 / pool}
    return pd.DataFrame(columns | {"reward": rng.random(events) < chances[rows, shown]}), chances


def candidates(options):
    closed = []
    for seed in options.seeds:
        log, chances = offers_log(seed)
        run = banditlib.replay(log, config={"seed": seed, "table": {"candidate_features": ["price"]}})
        (result,) = banditlib.report(run)["policies"].values()
        closed.append((result["ctr"] - chances.mean()) / (chances.max(axis=1).mean() - chances.mean()))
    print(f"A replay closes {np.mean(closed):.3f} of the gap from random to the best (worst {min(closed):.3f})")


def tags(options):
    """A whole replay's peak memory, with ever more distinct tags in a log of one size."""
    events, rng = 250_000, np.random.default_rng(0)
    for distinct in (1_000, 1_000, 1_000_000):  # The first one compiles.
        words = np.char.add("tag", (rng.permutation(4 * events) % distinct).astype(str)).reshape(events, 4)
        columns = {"timestamp": np.arange(events), "user_id": rng.integers(1_000, size=events), "tags": words.tolist()}
        log = pd.DataFrame(columns | {"item_id": rng.integers(5, size=events), "reward": rng.integers(2, size=events)})
        with tempfile.TemporaryDirectory() as folder:
            log.to_parquet(f"{folder}/log.parquet")
            command = "replay", f"{folder}/log.parquet", "--out", f"{folder}/run", "--set", "table.user_features=tags"
            cost = measure(sys.executable, "-m", "banditlib", *command, watch_memory=True)
        print(f"{distinct:,} tags: {cost.seconds:.0f} s, and a peak of {cost.peak_bytes / 2**20:,.0f} MB")


PARTS = {"day-one": day_one, "candidates": candidates, "tags": tags}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(PARTS))
    parser.add_argument("--seeds", type=int, nargs="+", default=range(3))
    parser.add_argument("--sets", nargs="+", default=SETS)
    parser.add_argument("--data", type=Path, default=Path("data"))
    arguments = parser.parse_args()
    for part in arguments.parts:
        PARTS[part](arguments)
