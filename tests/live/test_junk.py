"""Any client can send any id."""

import pyarrow as pa

import banditlib
from banditlib.core.messages import catalogue_digest
from banditlib.ingestion import log
from banditlib.live import retirement
from banditlib.store.local import LocalTables
from banditlib.store.schemas import ITEMS
from tests.live.traffic import drop_file, impression
from tests.live.versions import state
from tests.logs import stored


def config(root, policy="ucb1", **more):
    return {"policies": {policy: {}}, "live": {"impressions": {"folder": str(root / "in")}}} | more


def learn(root, number, shown, policy="ucb1", offered=(), rewarded=(), **more):
    """One batch, with an impression for each `shown` item."""
    messages = [
        impression(
            f"{number} {place}",
            100 * number + place,
            item=item,
            candidates=[*{item, *offered}],
            reward=item in rewarded,
        )
        for place, item in enumerate(shown)
    ]
    drop_file(root / "in", f"{number}.jsonl", messages)
    return banditlib.learn(config(root, policy, **more), root / "run", drain=True)


def catalogue(model):
    record = model.rank("u").record
    found = sorted(model._current_catalogue().ids)
    assert record["catalogue_digest"] == catalogue_digest(found)
    return found


def test_an_item_is_stored_once_it_is_shown_and_joins_the_catalogue_once_it_has_proved_real(tmp_path):
    junk = [f"junk {number}" for number in range(8_000)]
    run = learn(tmp_path, 0, ["twice", "twice", "paid", "once", "junk 7"], offered=junk, rewarded=["paid"])
    model = banditlib.load_model(run)
    assert sorted(run.item_state["item_id"]) == ["junk 7", "once", "paid", "twice"]
    assert catalogue(model) == ["paid", "twice"]
    assert len(run.events["candidates"][0]) == 8_001

    run = learn(tmp_path, 1, ["once"], offered=["junk 7"])
    assert model.refresh()
    assert catalogue(model) == catalogue(banditlib.load_model(run)) == ["once", "paid", "twice"]
    drop_file(tmp_path / "in", "whole.jsonl", [model.rank("u").record])
    run = banditlib.learn(config(tmp_path), run, drain=True)
    assert sorted(run.events["candidates"].iloc[-1]) == ["once", "paid", "twice"]

    banditlib.rollback(run, 1)
    assert model.refresh()
    assert catalogue(model) == ["paid", "twice"]
    (tmp_path / "next" / "in").mkdir(parents=True)
    started = banditlib.learn(config(tmp_path / "next", start_from=run.path), tmp_path / "next" / "run", drain=True)
    assert catalogue(banditlib.load_model(started)) == ["paid", "twice"]


def test_a_replay_of_the_log_judges_a_candidate_that_was_not_stored_yet_as_the_job_did(tmp_path):
    for number in range(4):
        items = [f"item {n}" for n in range(3 * number + 3)]
        run = learn(tmp_path, number, items * 3, "hlinucb-pooled", [f"item {n}" for n in range(30)], items[::2])
    again = banditlib.replay(run, config=config(tmp_path, "hlinucb-pooled"), engine="embedded")
    assert state(again.path) == state(run.path)
    assert again.metrics["weight"].tolist() == run.metrics["weight"].tolist()


def test_the_oldest_items_on_trial_make_room(tmp_path, monkeypatch):
    monkeypatch.setattr(retirement, "LEAST_ON_TRIAL", 10)
    for number in range(6):
        run = learn(tmp_path, number, ["real", "real", *(f"junk {number} {n}" for n in range(6))])
    kept = set(run.item_state["item_id"])
    assert {"real", "junk 5 0"} <= kept
    assert "junk 0 0" not in kept
    assert len(kept) <= 1 + 12 + 6


def test_a_full_log_retires_its_least_known_items_and_goes_on(tmp_path, monkeypatch, engine):
    monkeypatch.setattr(log, "MAX_ITEMS", 10)
    learn(tmp_path, 0, [f"old {n}" for n in range(9) for _ in range(2 + n)], engine=engine)
    run = learn(tmp_path, 1, ["old 0", "new 1", "new 2", "new 3"], engine=engine)
    assert set(run.item_state["item_id"]) == {"old 0", *(f"old {n}" for n in range(4, 9)), "new 1", "new 2", "new 3"}
    assert len(banditlib.rollback(run, 1).item_state) == 9


def test_a_run_that_had_stored_what_was_merely_offered_sheds_it(tmp_path, monkeypatch):
    monkeypatch.setattr(retirement, "LEAST_ON_TRIAL", 10)
    (tmp_path / "items.csv").write_text("\n".join(["item_id", *(f"junk {n}" for n in range(50))]))
    learn(tmp_path, 0, ["real", "real"], table={"items": str(tmp_path / "items.csv")})
    rows = stored(tmp_path / "run", "items")
    LocalTables(str(tmp_path / "run")).overwrite(
        "items", rows.set_column(3, ITEMS.field(3), pa.nulls(len(rows), pa.bool_()))
    )

    assert learn(tmp_path, 1, ["real"]).item_state["item_id"].tolist() == ["real"]
