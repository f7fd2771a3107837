"""An items table that is edited between the segments of a log."""

import os
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pandas as pd
import pytest

import banditlib
from banditlib import BanditError
from banditlib.core.notices import Code, Notice
from banditlib.engines.spark import query
from banditlib.ingestion.log import LogWriter
from banditlib.store import schemas
from banditlib.store.local import LocalTables
from tests.formats.test_table import clicks
from tests.logs import assert_same_tables, stored

POLICIES = {"linucb": {}, "linucb-hybrid": {"half_life_hours": 2}}
CONFIG = {"shards": 2, "window": 40, "learn_from": "all", "policies": POLICIES}
# The first table has mean 2 and deviation 1, so a price's feature is the price less 2.
PRICES = [
    {"a": 1, "b": 1, "c": 3, "d": 3},
    {"a": 5, "b": 1, "d": 3, "e": 4},  # It changes a, drops c and lists e.
    {"a": 1, "b": 2, "d": 3, "e": 4},  # It changes a back, and gives b the mean.
]
WAITS = "The change waits for the next segment"


class Shop:
    """A folder of daily files, and an items table beside it."""

    def __init__(self, root, engine="embedded"):
        self.days, self.items, self.run = root / "days", root / "items.csv", root / "run"
        self.days.mkdir(exist_ok=True)
        self._engine = engine
        self._edits = 0

    def set_prices(self, prices):
        unfinished = self.items.with_suffix(".new")
        pd.DataFrame({"item_id": list(prices), "price": list(prices.values())}).to_csv(unfinished, index=False)
        self._edits += 1
        os.utime(unfinished, (self._edits, self._edits))
        unfinished.replace(self.items)

    def add_day(self, day, without=()):
        rows = clicks(400)[100 * day : 100 * (day + 1)]
        rows.drop(columns=list(without)).to_csv(self.days / f"{day}.csv", index=False)

    def replay(self, **settings):
        return banditlib.replay(self.days, self.run, items=self.items, config=CONFIG | settings, engine=self._engine)

    def three_days(self, without=()):
        for day, prices in enumerate(PRICES):
            self.set_prices(prices)
            self.add_day(day, without)
            self.replay()
        return self

    def touch(self):
        for file in self.days.iterdir():
            os.utime(file, (0, 0))


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return Shop(tmp_path_factory.mktemp("shop")).three_days()


@pytest.fixture
def shop(original, tmp_path):
    shutil.copytree(original.run.parent, tmp_path, dirs_exist_ok=True)
    return Shop(tmp_path)


def prices_in(run):
    rows = banditlib.open_run(run).item_state
    (prices,) = {tuple(own["features"].str[1] + 2) for _, own in rows.sort_values("item_id").groupby("policy")}
    return dict(zip(sorted(set(rows["item_id"])), prices, strict=True))


def wait_until(condition, job):
    deadline = time.monotonic() + 120
    while not condition():
        assert not job.done(), job.result()
        assert time.monotonic() < deadline
        time.sleep(0.1)


def logged_prices(log):
    return [(row["segment"], row["item_id"], row["features"][1] + 2) for row in stored(log, "items").to_pylist()]


def test_each_change_is_stored_with_its_segment_and_reported(original):
    first = [(0, "a", 1), (0, "b", 1), (0, "c", 3), (0, "d", 3), (0, "e", 2)]
    assert logged_prices(original.run) == [*first, (1, "a", 5), (1, "e", 4), (2, "a", 1), (2, "b", 2)]
    assert prices_in(original.run) == {"a": 1, "b": 2, "c": 3, "d": 3, "e": 4}
    assert banditlib.open_run(original.run).item_state["updates"].sum() == 300 * len(POLICIES)

    unlisted, changed = [line for line in banditlib.report(original.run)["warnings"] if "items table" in line]
    assert changed.endswith("from then on: a, b and e (seen 4 times).")
    assert "average features: e (" in unlisted  # The dropped item did not get them.


def test_each_event_is_learnt_with_the_features_of_its_segment(original):
    run = banditlib.open_run(original.run)
    prices = [{"c": 3, "e": 2} | day for day in PRICES]
    events = run.events.query("user_id == '007'")
    x = np.array([[1, prices[event.segment][event.item_id] - 2] for event in events.itertuples()])
    penalty = run.settings["policies"]["linucb"]["lambda_user"]
    expected = np.linalg.solve(penalty * np.eye(2) + x.T @ x, x.T @ events["reward"].to_numpy())
    (theta,) = run.user_state.query("policy == 'linucb' and user_id == '007'")["theta"]
    np.testing.assert_allclose(theta, expected)


@pytest.mark.parametrize("division", [{"tasks": 1}, {"tasks": 2}, {"commit_events": 200}], ids=str)
def test_a_replay_of_the_log_gives_the_same_bits(original, tmp_path, engine, division):
    banditlib.replay(original.run, tmp_path, config=CONFIG | division, engine=engine)
    assert_same_tables(tmp_path, original.run)


def test_a_table_is_closed_to_older_releases(shop, monkeypatch):
    shop.add_day(3)
    shop.replay()
    assert [marker.changes_items for marker in LocalTables(str(shop.run)).segments()] == [False, True, True, False]

    monkeypatch.setattr(schemas, "FORMAT_VERSION", 1)
    with pytest.raises(BanditError, match="has format version 5"):
        shop.replay()
    with pytest.raises(BanditError, match="has format version 5"):
        LocalTables(str(shop.run)).segments(2)
    with pytest.raises(BanditError, match="has format version 5"):
        banditlib.load_model(shop.run, "linucb")


def test_a_change_waits_for_a_segment_and_then_reaches_a_served_model(shop, caplog):
    model = banditlib.load_model(shop.run, "linucb", exploration=0)
    shop.replay()
    assert WAITS not in caplog.text
    shop.set_prices(PRICES[-1] | {"d": 4})
    shop.replay()
    assert caplog.text.count(WAITS) == 1
    assert not model.refresh()
    assert len(set(model.rank("7", ["d", "e"], k=2).scores)) == 2

    # The segment does not offer the item.
    clicks(400)[300:].assign(item_id="a", candidates="a|b").to_csv(shop.days / "3.csv", index=False)
    shop.replay()
    assert model.refresh()
    assert len(set(model.rank("7", ["d", "e"], k=2).scores)) == 1
    shop.touch()
    shop.set_prices(PRICES[0])
    shop.replay()


@pytest.mark.parametrize("without", [(), ("candidates", "propensity")], ids=["own pools", "every item"])
def test_a_touched_file_is_recognised_whatever_the_table_has_become(tmp_path, engine, without):
    Shop(tmp_path).three_days(without)
    shop = Shop(tmp_path, engine)
    shop.touch()
    shop.set_prices({"a": 7, "c": 8, "new": 9})
    assert len(shop.replay().progress) == 3

    pd.read_csv(shop.days / "1.csv", dtype=str, na_filter=False).assign(reward=1).to_csv(shop.days / "1.csv")
    with pytest.raises(BanditError, match=r"differs from the 1\.csv"):
        shop.replay()


@pytest.mark.long
def test_a_touched_file_is_recognised_by_a_log_on_another_file_system(remote, tmp_path):
    shop = Shop(tmp_path)
    shop.add_day(0, without=["candidates", "propensity"])
    for prices in (PRICES[0], {"a": 7, "new": 9}):
        shop.set_prices(prices)
        assert banditlib.ingest(shop.days, f"{remote}/log", items=shop.items)["segments"] == 1
        shop.touch()


@pytest.mark.long
def test_a_replay_that_follows_its_input_follows_the_table_too(spark, original, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(query, "IDLE_SECONDS", 0.2)
    shop, stop = Shop(tmp_path), threading.Event()
    shop.set_prices(PRICES[0])
    shop.add_day(0)
    shop.replay()
    model = banditlib.load_model(shop.run, "linucb")
    given = {"items": shop.items, "config": CONFIG | {"poll_seconds": 0.2}, "follow": True, "stop": stop}
    with ThreadPoolExecutor(1) as pool:
        job = pool.submit(banditlib.replay, shop.days, shop.run, **given)
        try:
            for day in (1, 2):
                shop.set_prices(PRICES[day])
                wait_until(lambda day=day: caplog.text.count(WAITS) == day, job)
                shop.add_day(day)
                wait_until(model.refresh, job)
        finally:
            stop.set()
        job.result()
    assert_same_tables(shop.run, original.run)


def test_a_copy_of_a_file_is_recognised_after_the_table_changed(shop):
    shutil.copy(shop.days / "0.csv", shop.days / "copy.csv")
    shop.replay()
    assert "copy.csv repeats 0.csv" in " ".join(banditlib.report(shop.run)["warnings"])


def test_a_log_that_kept_the_first_features_takes_the_changes_with_its_next_segment(tmp_path, monkeypatch):
    shop = Shop(tmp_path)
    with monkeypatch.context() as older:
        older.setattr(LogWriter, "changed_by", lambda log, listed: {})
        older.setattr(LogWriter, "with_dropped", lambda log, listed: listed)
        for day, prices in enumerate([PRICES[0], {"a": 1, "b": 1, "d": 3, "e": 4}]):
            shop.set_prices(prices)
            shop.add_day(day)
            shop.replay()
    assert Notice(Code.FIRST_FEATURES_KEPT, "e") in LocalTables(str(shop.run)).segments()[1].notices

    shop.add_day(2)
    shop.replay()
    assert prices_in(shop.run)["e"] == 4


def test_the_table_changes_the_items_of_start_from_and_leaves_those_it_lacks(original, tmp_path, caplog):
    shop = Shop(tmp_path)
    start = {"start_from": str(original.run)}
    shop.set_prices({"a": 2, "b": 2})
    shop.add_day(2)
    shop.replay(**start)
    assert prices_in(shop.run) == {"a": 2, "b": 2, "c": 3, "d": 3, "e": 4}
    assert "from then on: a (seen 1 time)" in "".join(banditlib.report(shop.run)["warnings"])
    shop.set_prices({"c": 6})
    shop.add_day(3)
    shop.replay(**start)

    banditlib.replay(shop.run, tmp_path / "again", config=CONFIG | start, engine="embedded")
    assert_same_tables(tmp_path / "again", shop.run)
    assert "start_from has other features" not in caplog.text


def test_a_log_that_was_ingested_without_start_from_warns_that_its_features_are_not_used(original, tmp_path, caplog):
    shop = Shop(tmp_path)
    shop.set_prices(PRICES[0])
    shop.add_day(3)
    banditlib.ingest(shop.days, tmp_path / "log", items=shop.items, engine="embedded")
    banditlib.replay(tmp_path / "log", shop.run, config=CONFIG | {"start_from": str(original.run)}, engine="embedded")
    assert "start_from has other features than the log for 1 of its items, such as 'b'" in caplog.text
    assert prices_in(shop.run) == prices_in(original.run)


def test_item_state_from_before_a_change_is_refused_even_if_nothing_was_learnt_since(tmp_path):
    shop = Shop(tmp_path)
    replay = partial(shop.replay, learning_share=1e-9)
    shop.set_prices(PRICES[0])
    shop.add_day(0)
    replay()
    shutil.copytree(shop.run / "item_state", tmp_path / "earlier")
    shop.set_prices(PRICES[1])
    shop.add_day(1)
    replay()
    shutil.rmtree(shop.run / "item_state")
    shutil.copytree(tmp_path / "earlier", shop.run / "item_state")
    with pytest.raises(BanditError, match="item_state does not agree with progress"):
        replay()
