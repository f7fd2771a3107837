"""An items table that is edited while `learn` runs."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pandas as pd
import pytest

import banditlib
from banditlib.live import job as learn_job
from tests.jobs.test_changing_items import WAITS, wait_until
from tests.live.traffic import drop_file, visits


def set_prices(path, prices):
    rows = pd.DataFrame({"item_id": [f"item-{item}" for item in prices], "price": list(prices.values())})
    rows.to_csv(path.with_suffix(".new"), index=False)
    path.with_suffix(".new").replace(path)


def prices_in(run):
    """The first table has mean 2 and deviation 1."""
    rows = banditlib.open_run(run).item_state.set_index("item_id")
    return [rows["features"][f"item-{item}"][1] + 2 for item in range(3)]


@pytest.mark.long
def test_edits_are_followed_served_and_replayed(spark, tmp_path, caplog, monkeypatch):
    items, run = tmp_path / "items.csv", tmp_path / "run"
    settings = {"policies": {"linucb": {}}, "table": {"items": str(items)}, "poll_seconds": 0.2}
    set_prices(items, {0: 1, 1: 3})
    banditlib.replay(pd.DataFrame(visits(50)), tmp_path / "replay", config=settings, engine="embedded")
    config = settings | {
        "start_from": str(tmp_path / "replay"),
        "live": {"impressions": {"folder": str(tmp_path / "in")}},
    }

    set_prices(items, {0: 4, 1: 3})
    drop_file(tmp_path / "in", "1.jsonl", visits(50, first=50))
    banditlib.learn(config, run, drain=True)
    assert prices_in(run) == [4, 3, 2]
    assert WAITS not in caplog.text
    model = banditlib.load_model(run, exploration=0)

    set_prices(items, {0: 4, 1: 30})
    banditlib.learn(config, run, drain=True)
    assert caplog.text.count(WAITS) == 1

    monkeypatch.setattr(learn_job, "IDLE_SECONDS", 0.2)
    stop = threading.Event()
    set_prices(items, {0: 5, 2: 5})
    with ThreadPoolExecutor(1) as pool:
        job = pool.submit(banditlib.learn, config, run, stop=stop)
        try:
            wait_until(lambda: caplog.text.count(WAITS) == 2, job)
            drop_file(tmp_path / "in", "2.jsonl", ["a batch without events"])
            wait_until(model.refresh, job)
        finally:
            stop.set()
        job.result()
    assert caplog.text.count(WAITS) == 2
    assert prices_in(run) == [5, 3, 5]

    scores = model.rank("user-1", ["item-0", "item-2"], k=2).scores
    frame = spark.createDataFrame([("user-1", "item-0"), ("user-1", "item-2")], "user_id string, item_id string")
    assert scores[0] == scores[1]
    assert [row.score for row in banditlib.score_frame(run, frame).collect()] == pytest.approx(scores)

    banditlib.replay(run, tmp_path / "again", config=config, engine="embedded")
    for name in ("user_state", "item_state"):
        assert getattr(banditlib.open_run(tmp_path / "again"), name).equals(getattr(banditlib.open_run(run), name))
