"""Features that a candidate brings for one visit."""

import json

import numpy as np
import pandas as pd
import pytest

import banditlib
from tests.features.shop import ITEMS, learn, scores, settings, visits
from tests.live.versions import state
from tests.service.running import records, served

NAMES = ["plan", "age", "region"]
VISITOR = {"plan": "free", "age": 40, "region": "north"}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    folder = tmp_path_factory.mktemp("offers")
    learn(folder, visits(3_000), NAMES)
    return folder


def replayed(root, source, out):
    config = settings(root, NAMES, start_from=str(root / "run"), learn_from="all", max_reject_share=0.5)
    return banditlib.replay(source, out, config=config)


def test_the_price_of_the_visit_counts(root):
    model = banditlib.load_model(root / "run", exploration=0)
    assert scores(model, price=12, **VISITOR) - scores(model, price=28, **VISITOR) == pytest.approx(16 / 70, abs=0.06)


def test_a_new_item_is_judged_by_what_it_brings_in_any_order(root):
    model = banditlib.load_model(root / "run", exploration=0)
    offered = [{"id": f"new {price}", "Price": price} for price in (25, 11, 18)]
    for candidates in (offered, offered[::-1]):
        assert model.rank("u1", candidates, 3, features=VISITOR).items == ["new 11", "new 18", "new 25"]


def test_an_excluded_candidate_takes_its_features_along(root):
    model = banditlib.load_model(root / "run", exploration=0)
    offered = [{"id": "x", "price": 11}, "y", {"id": "z", "price": 12}]
    record = model.rank("u1", offered, features=VISITOR, exclude=["x"]).record
    assert (record["item_id"], record["candidates"], record["price"]) == ("z", ["y", "z"], [None, 12])


@pytest.mark.parametrize(
    ("candidate", "cause"),
    [
        ({"price": 3}, "the key 'id'"),
        ({"item_id": "a", "reward": 1}, "cannot be named reward"),
        ({"item_id": "a", "plan": "pro"}, "cannot be named plan"),
    ],
)
def test_a_bad_candidate_is_refused(root, candidate, cause):
    with pytest.raises(banditlib.BanditError, match=cause):
        banditlib.load_model(root / "run").rank("u1", [candidate, "b"], features=VISITOR)


def test_every_kind_of_file_gives_the_same_model(root, tmp_path):
    log = pd.DataFrame(visits(200, 5_000))
    log.to_parquet(tmp_path / "log.parquet")
    (tmp_path / "log.jsonl").write_text("\n".join(map(json.dumps, visits(200, 5_000))))
    log.to_csv(tmp_path / "log.csv", index=False)
    log.assign(price=["|".join(map(str, own)) for own in log["price"]]).to_csv(tmp_path / "bars.csv", index=False)
    expected = state(replayed(root, log, tmp_path / "frame").path)
    for name in ("log.parquet", "log.jsonl", "log.csv", "bars.csv"):
        assert state(replayed(root, tmp_path / name, tmp_path / f"{name}-run").path) == expected, name


def with_objects(event):
    objects = [
        {"id": item, "Price": price, "shelf": 1}
        for item, price in zip(event["candidates"], event["price"], strict=True)
    ]
    return {key: value for key, value in event.items() if key != "price"} | {"candidates": objects}


def test_a_logs_candidates_may_be_objects(root, tmp_path):
    events = list(map(with_objects, visits(200, 5_000)))
    log = pd.DataFrame(events)
    log.to_parquet(tmp_path / "log.parquet")
    log.to_csv(tmp_path / "log.csv", index=False)
    (tmp_path / "log.jsonl").write_text("\n".join(map(json.dumps, events)))
    expected = state(replayed(root, pd.DataFrame(visits(200, 5_000)), tmp_path / "lists").path)
    for number, source in enumerate([log, *sorted(tmp_path.glob("log.*"))]):
        run = replayed(root, source, tmp_path / str(number))
        assert state(run.path) == expected, number
        assert any("shelf (seen 200 times)" in text for text in banditlib.report(run)["warnings"])
    with pytest.raises(banditlib.BanditError, match=r"no column 'price' .* not objects"):
        replayed(root, pd.DataFrame(visits(9)).drop(columns="price"), tmp_path / "neither")


def test_so_may_a_messages(tmp_path):
    for name, events in (("lists", visits(100)), ("objects", map(with_objects, visits(100)))):
        (tmp_path / name).mkdir()
        learn(tmp_path / name, events, NAMES)
    assert state(tmp_path / "objects" / "run") == state(tmp_path / "lists" / "run")


def test_a_list_that_does_not_fit_the_candidates_is_rejected(root, tmp_path):
    events = list(visits(20, 5_000))
    events[3]["price"], events[4]["price"], events[5]["price"][2] = [1.0], None, None
    (tmp_path / "log.jsonl").write_text("\n".join(map(json.dumps, events)))
    run = replayed(root, tmp_path / "log.jsonl", tmp_path / "run")
    assert len(run.events) == 19
    assert run.rejects["reason"].tolist() == ["the feature 'price' is not a list with a value for each candidate"]


def test_the_order_of_a_logs_candidates_changes_nothing(root, tmp_path):
    log = pd.DataFrame(visits(200, 5_000))
    turned = log.assign(**{name: [own[::-1] for own in log[name]] for name in ("candidates", "price")})
    runs = replayed(root, log, tmp_path / "1"), replayed(root, turned, tmp_path / "2")
    assert state(runs[0].path) == state(runs[1].path)
    assert banditlib.report(runs[0])["policies"] == banditlib.report(runs[1])["policies"]


def test_the_service_takes_them_and_records_them(root, tmp_path):
    prices = np.linspace(29, 11, len(ITEMS)).tolist()
    offered = [{"id": item, "price": price} for item, price in zip(ITEMS, prices, strict=True)]
    expected = banditlib.load_model(root / "run", exploration=0).rank("u", offered, 2, features=VISITOR)
    with served(root / "run", "--log", tmp_path, "--exploration", 0) as service:
        answer = service.rank(candidates=offered, k=2, features=VISITOR).json()
        service.until(lambda: records(tmp_path / "decisions"))
    assert (answer["items"], answer["scores"]) == (expected.items, expected.scores)
    assert records(tmp_path / "decisions")[0]["price"] == prices
