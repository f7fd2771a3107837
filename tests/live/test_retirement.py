"""A news site: each hour has ten items of its own, and they retire after two hours."""

import pytest

import banditlib
from banditlib.ingestion import log
from tests.live.traffic import drop_file, impression
from tests.live.versions import scores, served, state, write_items
from tests.questions.reference import finding

HOUR = 3_600


def hour(number, stories):
    pool = ["item-0", *(f"item-{stories}{story}" for story in range(10))]
    for visit in range(40):
        shown = {"item": pool[visit % 11], "candidates": pool, "reward": int(visit % 3 == 0)}
        yield impression(f"{number} {visit}", number * HOUR + visit, f"user-{visit % 3}", **shown)


@pytest.mark.parametrize("upkeep_commits", [1, 50])
@pytest.mark.long
def test_items_retire_come_back_as_new_and_stay_under_the_limit(tmp_path, monkeypatch, upkeep_commits):
    monkeypatch.setattr(log, "MAX_ITEMS", 35)
    write_items(tmp_path / "items.csv", [1, 2])
    live = {"impressions": {"folder": str(tmp_path / "in"), "max_per_batch": 1}, "retire_hours": 1.5}
    config = {"live": live, "table": {"items": str(tmp_path / "items.csv")}, "upkeep_commits": upkeep_commits}
    config["policies"] = {"hlinucb-pooled": {}}
    for numbers in ([0, 1], [2, 3, 4]):
        for number in numbers:
            drop_file(tmp_path / "in", f"{number}.jsonl", hour(number, stories=1 + number % 4))
        run = banditlib.learn(config, tmp_path / "run", drain=True)
        if number == 1:
            service = banditlib.load_model(run, exploration=0)
            before = state(run.path)

    updates = run.item_state.set_index("item_id")["updates"]
    assert set(updates.index) == {"item-0", "item-1", *(f"item-{n}" for n in [*range(10, 20), *range(40, 50)])}
    assert updates[["item-0", "item-1", "item-10"]].tolist() == [20, 0, 4]  # The table's items stay.
    assert "(seen 30 times)" in finding(banditlib.report(run), "retired_items")
    assert service.refresh()
    assert scores(service) == served(run, None)
    assert state(banditlib.replay(run, config=config, engine="embedded").path) == state(run.path)

    banditlib.replay(run, tmp_path / "next", config=config | {"start_from": run.path}, engine="embedded")
    banditlib.replay(run, tmp_path / "next", config=config | {"start_from": run.path}, engine="embedded")
    banditlib.rollback(run, 2)
    assert state(run.path) == before
    assert len(banditlib.learn(config, tmp_path / "run", drain=True).item_state) == 22
