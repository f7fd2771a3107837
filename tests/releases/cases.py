"""What each release is made to store, and what it is asked afterwards.

This file uses only the public interface, so that it runs on every release. A case keeps its input in `folder/input`
and its tables in `folder/out`. `begin` stores the first part of the input, and `resume` adds the rest.
"""

import json
import shutil
import threading
import time

import numpy as np
import pandas as pd
from pyspark.sql import SparkSession

import banditlib
from tests.live.traffic import START, drop_file, impression, split_rewards, visits
from tests.worlds import DATA

YAHOO = {"clusters": 4, "window": 150, "metric_period": 100}
SMALL_POLICIES = {
    "als-greedy": {"epsilon_scale": 20},
    "epsilon-greedy": {},
    "explore-commit": {"explore_updates": 150},
    "hlinucb": {},
    "hlinucb-pooled": {},
    "linucb": {},
    "linucb-disjoint": {},
    "linucb-hybrid": {},
    "pts": {"particles": 4, "factors": 3, "noise_variance": 0.1},
    "random": {},
    "sgd-mf": {},
    "ucb-pmf": {},
    "ucb1": {},
}


class YahooReplay:
    name = "yahoo-replay"
    config = YAHOO | {"policies": {"hlinucb": {"half_life_hours": 30}, "hlinucb-pooled": {}}}
    visitors = (("0", None), (None, [1.0, 0.1, 0.4, 0.2, 0.05, 0.25]))

    def make_input(self, folder):
        banditlib.generate(folder / "input", 900, days=3, seed=11)
        shutil.rmtree(folder / "input" / "_truth")

    def begin(self, folder):
        """Two commits, so that the tables have been compacted once."""
        first_days = sorted((folder / "input").iterdir())[:2]
        banditlib.replay(first_days, folder / "out", config=self.config | {"commit_events": 1})

    def resume(self, folder, **settings):
        banditlib.replay(folder / "input", folder / "out", config=self.config | settings)
        return folder / "out"


class EveryPolicy(YahooReplay):
    name = "every-policy"
    config = YAHOO | {"learn_from": "all", "policies": SMALL_POLICIES}


class IngestedLog(YahooReplay):
    name = "ingested-log"
    config = YAHOO | {"policies": {"hlinucb": {}}}

    def make_input(self, folder):
        super().make_input(folder)
        first, *_ = sorted((folder / "input").iterdir())
        first.unlink()
        shutil.copy(DATA / "r6a-bad-lines.txt", folder / "input")

    def begin(self, folder):
        first_files = sorted((folder / "input").iterdir())[:2]
        banditlib.ingest(first_files, folder / "out", config=self.config)

    def resume(self, folder, **settings):
        banditlib.ingest(folder / "input", folder / "out", config=self.config | settings)
        banditlib.replay(folder / "out", folder / "out", config=self.config | settings)
        return folder / "out"


class TableReplay:
    name = "table-replay"
    config = {  # noqa: RUF012
        "window": 100,
        "metric_period": 100,
        "learn_from": "matches",
        "table": {"user_features": ["age", "plan"]},
        "policies": {"hlinucb-pooled": {}, "linucb-disjoint": {}},
    }
    visitors = (("u3", {"age": 30, "plan": "pro"}), ("a new user", {"age": None, "plan": "unheard of"}))

    def make_input(self, folder):
        rng, count = np.random.default_rng(12), 600
        (folder / "input").mkdir()
        items = pd.DataFrame({"item_id": list("abcdef"), "price": [3, 1, 4, 1, 5, 9], "kind": list("wxyzwx")})
        items.to_csv(folder / "input" / "items.csv", index=False)
        chances = np.array([0.4, 0.2, 0.1, 0.1, 0.1, 0.1])
        shown = rng.choice(6, count, p=chances)
        rows = pd.DataFrame(
            {
                "timestamp": pd.date_range("2024-03-01", periods=count, freq="min"),
                "user_id": [f"u{number}" for number in rng.integers(8, size=count)],
                "item_id": items["item_id"][shown].to_numpy(),
                "reward": rng.random(count).round(2) * (shown % 2),
                "propensity": chances[shown],
                "age": rng.integers(18, 80, count),
                "plan": rng.choice(["free", "plus", "pro", "team"], count),
            }
        )
        rows.loc[7, "propensity"] = 2.0
        rows[:200].to_csv(folder / "input" / "1.csv", index=False)
        rows[200:400].to_csv(folder / "input" / "frame.txt", index=False)
        rows[400:].to_json(folder / "input" / "3.jsonl", orient="records", lines=True)

    def begin(self, folder):
        self._replay(folder, ["1.csv"])

    def resume(self, folder, **settings):
        self._replay(folder, ["1.csv", "3.jsonl"], **settings)
        return folder / "out"

    def _replay(self, folder, names, frame=True, **settings):
        """A pandas frame is known by a digest of its values, which a later release must therefore reproduce."""
        inputs = [folder / "input" / name for name in names]
        if frame:
            inputs.append(pd.read_csv(folder / "input" / "frame.txt", parse_dates=["timestamp"]))
        banditlib.replay(inputs, folder / "out", config=self.config | settings, items=folder / "input" / "items.csv")


class ChangedItems(TableReplay):
    """Format version 2: a price changes before the second segment, and again before the third."""

    name = "changed-items"

    def begin(self, folder):
        self._replay(folder, ["1.csv"], frame=False)
        self._raise_price(folder)
        self._replay(folder, ["1.csv"])

    def resume(self, folder, **settings):
        self._raise_price(folder)
        return super().resume(folder, **settings)

    def _raise_price(self, folder):
        items = pd.read_csv(folder / "input" / "items.csv")
        items.loc[1, "price"] += 2
        items.to_csv(folder / "input" / "items.csv", index=False)


class FloatIds:
    """Version 1 kept ids such as 101.0, counted duplicates, and rejected visits without a user."""

    name = "float-ids"
    config = {"max_reject_share": 0.1, "policies": {"hlinucb": {}}}  # noqa: RUF012
    visitors = (("3.0", None),)

    def make_input(self, folder):
        (folder / "input").mkdir()
        rows = pd.read_csv(DATA / "exports" / "float-ids" / "day1.csv", dtype={"user_id": str, "item_id": str})
        rows.loc[5, "user_id"] = None
        rows.loc[6, "user_id"] = "NULL"
        pd.concat([rows[:100], rows[90:100]]).to_csv(folder / "input" / "1.csv", index=False, sep=";", decimal=",")
        rows[100:].to_csv(folder / "input" / "2.csv", index=False)

    def begin(self, folder):
        banditlib.replay(folder / "input" / "1.csv", folder / "out", config=self.config)

    def resume(self, folder, **settings):
        banditlib.replay(folder / "input", folder / "out", config=self.config | settings)
        return folder / "out"


class Exports(FloatIds):
    """Format version 2: the second export overlaps the first, whose event keys must still find its rows."""

    name = "exports"
    visitors = (("3", None),)

    def make_input(self, folder):
        (folder / "input").mkdir()
        rows = pd.read_csv(DATA / "exports" / "null-users.csv")
        rows[:120].to_csv(folder / "input" / "1.csv", index=False)
        rows[80:].to_csv(folder / "input" / "2.csv", index=False)


class Questions:
    """Format version 3: a carousel with a fixed policy, slices, an outcome, combined rewards and a reward model."""

    name = "questions"
    config = {  # noqa: RUF012
        "slices": ["device"],
        "reward_model": "context",
        "learn_from": "all",
        "table": {
            "user_features": ["age"],
            "position": "slot",
            "outcomes": ["revenue"],
            "combine_rewards": "sum",
            "reward_max": 1.5,
        },
        "policies": {"linucb-disjoint": {}, "new": {"type": "fixed", "choice": "new_item"}},
    }
    visitors = (("u3", {"age": 30}),)

    def make_input(self, folder):
        rng, pages = np.random.default_rng(13), 400
        page, slot = np.divmod(np.arange(2 * pages), 2)
        shown = rng.random((pages, 4)).argsort(axis=1)[page, slot]
        rewards = (rng.random(len(page)) < (1 + shown) / (6 + 4 * slot)).astype(int)
        rows = pd.DataFrame(
            {
                "event_id": page,
                "timestamp": 1_700_000_000 + 120 * page,
                "user_id": [f"u{number % 8}" for number in page],
                "slot": slot + 1,
                "item_id": np.array(list("abcd"))[shown],
                "candidates": "a|b|c|d",
                "propensity": 0.25,
                "reward": rewards,
                "revenue": rewards * (9.5 - shown),
                "age": rng.integers(18, 80, pages)[page],
                "device": rng.choice(["phone", "tablet"], pages)[page],
                "new_item": np.array(["d", "c"])[slot],
            }
        )
        (folder / "input").mkdir()
        for number, part in enumerate((rows[:400], rows[400:]), 1):
            clicked_again = part.query("reward > 0")[::5].eval("timestamp = timestamp + 30")
            pd.concat([part, clicked_again]).to_csv(folder / "input" / f"{number}.csv", index=False)

    def begin(self, folder):
        banditlib.replay(folder / "input" / "1.csv", folder / "out", config=self.config)

    def resume(self, folder, **settings):
        banditlib.replay(folder / "input", folder / "out", config=self.config | settings)
        return folder / "out"


class Costs(Exports):
    """Format version 3: the rewards are costs."""

    name = "costs"
    config = Exports.config | {"minimise": True}


class LiveRun:
    """Two streams, stopped with 30 seconds of impressions still waiting for their rewards."""

    name = "live-run"
    config = {  # noqa: RUF012
        "policies": {"ucb1": {}},
        "live": {
            "wait_seconds": 30,
            "impressions": {"folder": "viewfs://released/input/impressions"},
            "rewards": {"folder": "viewfs://released/input/rewards"},
        },
    }
    visitors = (("user-3", None), ("a new user", None))

    def make_input(self, folder):
        impressions, clicks = split_rewards(visits(120))
        (folder / "input").mkdir()
        drop_file(folder / "input" / "impressions", "1.jsonl", [*impressions, "not json"])
        drop_file(folder / "input" / "rewards", "1.jsonl", clicks[:-3])
        later = {"impressions": [impressions[-1], impression("much later", 1_000)], "rewards": clicks[-3:]}
        (folder / "input" / "later.json").write_text(json.dumps(later))

    def begin(self, folder):
        self.learn(folder)

    def resume(self, folder):
        for stream, messages in json.loads((folder / "input" / "later.json").read_text()).items():
            drop_file(folder / "input" / stream, "2.jsonl", messages)
        self.learn(folder)
        return folder / "out"

    def _config(self, folder):
        return self.config

    def learn(self, folder, stop=None):
        """A checkpoint names its files in full. Hadoop's view file system gives them one name on every machine."""
        spark = SparkSession.active()
        view = {
            "fs.viewfs.impl.disable.cache": "true",
            "fs.viewfs.mounttable.released.link./input": (folder / "input").as_uri(),
        }
        for key, value in view.items():
            spark.conf.set(key, value)
        banditlib.learn(self._config(folder), folder / "out", drain=stop is None, stop=stop)


class UndoneRun(LiveRun):
    """Format version 4: items have retired, there are snapshots, and the last segment is a rollback."""

    name = "undone-run"
    config = LiveRun.config | {"live": LiveRun.config["live"] | {"retire_hours": 0.01, "snapshot_hours": 0.01}}

    def make_input(self, folder):
        impressions, clicks = split_rewards(visits(300, items=200))
        (folder / "input").mkdir()
        drop_file(folder / "input" / "rewards", "1.jsonl", clicks)
        (folder / "input" / "impressions").mkdir()
        (folder / "input" / "sent.json").write_text(json.dumps(impressions))
        later = {"impressions": impressions[239:]}
        (folder / "input" / "later.json").write_text(json.dumps(later))

    def begin(self, folder):
        impressions = json.loads((folder / "input" / "sent.json").read_text())
        for first in (0, 80, 160):
            drop_file(folder / "input" / "impressions", f"from-{first}.jsonl", impressions[first : first + 80])
            self.learn(folder)
        banditlib.rollback(folder / "out", 2)


class Editions(TableReplay):
    """Both editions of the default policy by name, with a setting that only one had. They forget, and learn it all."""

    name = "editions"
    config = TableReplay.config | {
        "learn_from": "all",
        "half_life_hours": 20,
        "policies": {"hlinucb-pooled": {"edition": [1, 2]}, "bold": {"type": "hlinucb-pooled", "user_optimism": 0.5}},
    }


class Started(TableReplay):
    """It began with another run's model, and that run is gone. Some users have not come since."""

    name = "started"
    config = TableReplay.config | {"reward_model": "context", "policies": {"hlinucb-pooled": {}}}

    def begin(self, folder):
        self._replay(folder, ["1.csv"], learn_from="all")
        (folder / "out").rename(folder / "source")
        rows = pd.read_json(folder / "input" / "3.jsonl", lines=True, convert_dates=False)
        rows[:100].query("user_id != 'u3'").to_json(folder / "input" / "2.jsonl", orient="records", lines=True)
        rows[100:].to_json(folder / "input" / "3.jsonl", orient="records", lines=True)
        self._replay(folder, ["2.jsonl"], frame=False, start_from=str(folder / "source"))
        shutil.rmtree(folder / "source")

    def resume(self, folder, **settings):
        self._replay(folder, ["2.jsonl", "3.jsonl"], frame=False, **settings)
        return folder / "out"


class UndoneDefault(UndoneRun):
    """The default policy, live and without features."""

    name = "undone-default"
    config = UndoneRun.config | {"policies": {"hlinucb-pooled": {}}}


class ServedPages(LiveRun):
    """Its waiting messages have features, outcomes, kept columns, positions and arms. A fixed policy has flaws."""

    name = "served-pages"
    table = {"user_features": ["age", "plan"], "outcomes": ["revenue"], "position": "slot"}  # noqa: RUF012
    visitors = (("user-3", {"age": 30, "plan": "pro"}),)

    def make_input(self, folder):
        impressions, clicks = split_rewards(visits(160))
        for number, shown in enumerate(impressions):
            shown |= {"age": 20 + number % 50, "plan": ["free", "pro"][number % 2], "slot": 1 + number % 2}
            shown |= {"device": ["phone", "tablet"][number % 3 == 0], "mine": "item-1" if number % 7 else None}
            shown |= {"ab_test": "main: control=0.5; new=0.5", "ab_unit": shown["user_id"]}
            shown["arm"] = ["control", "new"][int(shown["user_id"][5:]) % 2]
        clicks = [click | {"revenue": 2.5} for click in clicks]
        (folder / "input").mkdir()
        pd.DataFrame(impressions[:40]).assign(revenue=0).to_parquet(folder / "input" / "sample.parquet")
        drop_file(folder / "input" / "impressions", "1.jsonl", impressions[40:])
        drop_file(folder / "input" / "rewards", "1.jsonl", clicks)
        later = {"impressions": [impressions[-1] | {"event_id": "last", "timestamp": START + 1_000}]}
        (folder / "input" / "later.json").write_text(json.dumps(later))

    def begin(self, folder):
        config = {"policies": self._config(folder)["policies"], "table": self.table, "max_reject_share": 0.5}
        banditlib.replay(folder / "input" / "sample.parquet", folder / "source", config=config)
        super().begin(folder)

    def _config(self, folder):
        policies = {"linucb-disjoint": {}, "mine": {"type": "fixed", "choice": "mine"}}
        own = {"policies": policies, "table": self.table, "slices": ["device"], "start_from": str(folder / "source")}
        return self.config | own


class DeltaBacklog(LiveRun):
    """It was stopped within the table's initial contents. No message has an id by which a repeat could be told."""

    name = "delta-backlog"
    source = {"delta": "viewfs://released/input/table", "max_per_batch": 2}  # noqa: RUF012
    config = {"policies": {"ucb1": {}}, "live": {"impressions": source}, "poll_seconds": 5}  # noqa: RUF012

    def make_input(self, folder):
        self._add_five_files(folder, first=0)

    def begin(self, folder):
        before = len(banditlib.open_run(folder / "out").progress) if (folder / "out").exists() else 1
        stop = threading.Event()

        def stop_after_a_batch():
            while not (folder / "out" / "segments" / "_delta_log" / f"{before:020}.json").exists():
                time.sleep(0.01)
            stop.set()

        threading.Thread(target=stop_after_a_batch).start()
        self.learn(folder, stop)

    def resume(self, folder):
        self.learn(folder)
        return folder / "out"

    def _add_five_files(self, folder, first):
        rows = pd.DataFrame(visits(100, first=first)).drop(columns="event_id")
        writer = SparkSession.active().createDataFrame(rows).repartition(5).write
        writer.format("delta").mode("append").save(str(folder / "input" / "table"))


class DeltaCommit(DeltaBacklog):
    """It was stopped within a later commit."""

    name = "delta-commit"

    def begin(self, folder):
        self.learn(folder)
        self._add_five_files(folder, first=100)
        super().begin(folder)


LIVE_CASES = [ServedPages(), DeltaBacklog(), DeltaCommit()]
CASES = [IngestedLog(), YahooReplay(), TableReplay(), EveryPolicy(), LiveRun()]
FORMAT_2_CASES = [ChangedItems(), Exports()]
FORMAT_3_CASES = [Questions(), Costs()]
UNDONE_RUN = UndoneRun()
FLOAT_IDS = FloatIds()
EDITION_CASES = [Editions(), Started()]
UNDONE_DEFAULT = UndoneDefault()
EVERY_CASE = [*CASES, FLOAT_IDS, *FORMAT_2_CASES, *FORMAT_3_CASES, UNDONE_RUN, *EDITION_CASES, UNDONE_DEFAULT]
EVERY_CASE += LIVE_CASES


def answers(case, run):
    """The run's report, and for each of the case's visitors each policy's ranking and its best guess at each reward."""
    opened = banditlib.open_run(run)
    candidates = [*sorted(set(opened.item_state["item_id"]))[:6], "a new item"]
    rankings, guesses, top = {}, {}, min(len(candidates), 4)
    for label in [label for label, own in opened.settings["policies"].items() if own["type"] != "fixed"]:
        model = banditlib.load_model(run, label, seed=0)
        decisions = [model.rank(user, candidates, top, features=features) for user, features in case.visitors]
        rankings[label] = [[one.items, one.scores, one.probability] for one in decisions]
        guesses[label] = [[guess(model, *visitor, item) for item in candidates] for visitor in case.visitors]
    return {"report": banditlib.report(run), "rankings": rankings, "guesses": guesses}


def guess(model, user, features, item):
    (parts,) = model.rank(user, [item], features=features, explain=True).parts
    return sum(value for name, value in parts.items() if name != "bonus")
