"""An items table that gains a column and a category while `learn` runs."""

import numpy as np
import pandas as pd
import pytest

import banditlib
from tests.features.shop import means
from tests.live.traffic import drop_file, visits
from tests.live.versions import state

KINDS = ["book", "film", "game", "song"]  # An item's number decides its kind and its chance of a click alike.


def write_items(file, count, **columns):
    ids = {"item_id": [f"item-{number}" for number in range(count)], "weight": [n * 7 % 5 for n in range(count)]}
    pd.DataFrame(ids | columns).to_csv(file, index=False)


def scores(run, items, **options):
    found = means(banditlib.load_model(run, exploration=0, **options), "user-1", items)
    return [found[item] for item in items]


@pytest.mark.long
def test_what_was_learnt_of_items_passes_to_their_new_column(tmp_path):
    run, items = tmp_path / "run", tmp_path / "items.csv"
    config = {"table": {"items": str(items)}, "live": {"impressions": {"folder": str(tmp_path / "in")}}}
    write_items(items, 40)
    drop_file(tmp_path / "in", "1.jsonl", visits(6_000, items=40))
    banditlib.learn(config, run, drain=True)
    known = [f"item-{number}" for number in range(40)]
    before = scores(run, known)

    write_items(items, 44, kind=KINDS * 11)
    drop_file(tmp_path / "in", "2.jsonl", visits(3_000, first=6_000, items=40))
    features = banditlib.learn(config, run, drain=True).features
    assert features["category"].dropna().tolist() == KINDS
    assert scores(run, known, segment=2) == pytest.approx(before, abs=0.08)
    never_shown = scores(run, [f"item-{number}" for number in range(40, 44)])
    assert np.diff(never_shown) == pytest.approx(1 / 8, abs=0.06)

    banditlib.replay(run, tmp_path / "again", config=config | {"learn_from": "all"})
    assert state(tmp_path / "again") == state(run)


def test_item_features_without_items_are_refused():
    with pytest.raises(banditlib.BanditError, match="item_features"):
        banditlib.replay(pd.DataFrame(visits(5)), config={"table": {"item_features": ["price"]}})
