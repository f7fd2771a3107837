"""Pages and pins, retries, and decisions that were never shown."""

from collections import Counter

import numpy as np
import pandas as pd
import pytest

import banditlib
from banditlib.core.markers import NEVER_SHOWN
from banditlib.serving.http.arms import Arm
from banditlib.serving.http.messages import SlateRequest
from tests.service.running import records, served

ITEMS = list("abcde")
UCB = "[policies.ucb1]\nalpha = 0\n[live]\nwait_seconds = 1\n"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """The earlier an item is in the alphabet, the more it earns. The last two are level."""
    log = pd.DataFrame({"timestamp": 1.7e9 + np.arange(5), "user_id": "u", "item_id": ITEMS, "reward": [4, 3, 2, 1, 1]})
    config = {"policies": {"ucb1": {"alpha": 0}}, "learn_from": "all"}
    return banditlib.load_model(banditlib.replay(log, config=config, engine="embedded"), exploration=0.4, seed=0)


@pytest.mark.parametrize("baseline", [None, "control", "random"])
@pytest.mark.parametrize("pins", [None, {"b": 1, "promotion": 3}])
@pytest.mark.long
def test_each_slots_propensity_is_how_often_its_item_stands_there(model, baseline, pins):
    arm, counts, chances = Arm(model, baseline, 0.4), Counter(), {}
    for number in range(3_000):
        page = arm.slate(SlateRequest(user="u", candidates=ITEMS, k=4, pins=pins, event_id=f"e{number}"))
        assert len(set(page.items)) == 4
        for record in page.records:
            counts[record["position"], record["item_id"]] += 1
            assert (
                chances.setdefault((record["position"], record["item_id"]), record["propensity"])
                == record["propensity"]
            )
    assert {slot: count / 3_000 for slot, count in counts.items()} == pytest.approx(chances, abs=0.03)
    assert all(chances[position, item] == 1 for item, position in (pins or {}).items())


def test_a_replay_of_pinned_pages_credits_the_first_choice_in_the_first_free_slot(model):
    pages = [model.slate("u", ITEMS[:3], 3, pins={"promotion": 1}) for _ in range(1_500)]
    rows = [one | {"reward": one["item_id"] == "a"} for page in pages for one in page.records]
    config = {"policies": {"ucb1": {"alpha": 0}}, "learn_from": "all", "table": {"position": "position"}}
    summary = banditlib.report(banditlib.replay(pd.DataFrame(rows), config=config, engine="embedded"))
    by_position = {name: own["policies"]["ucb1"]["ctr"] for name, own in summary["slices"]["position"].items()}
    assert (summary["rejected"], by_position) == (0, pytest.approx({"1": 0, "2": 1, "3": 0}, abs=0.02))
    assert "wrong_propensities" not in {finding["code"] for finding in summary["findings"]}


@pytest.mark.parametrize(
    ("more", "cause"),
    [
        ({"pins": {"a": 0}}, "from 1 to k"),
        ({"pins": {"a": 1, "b": 1}}, "each position once"),
        ({"pins": {"a": 1}, "exclude": ["a"]}, "both pinned and excluded"),
        ({"pins": {"a": 1}, "exclude": ["b", "c", "d"]}, "too few for the 2 other slots"),
        ({"pins": ["a"]}, "a position for each pinned item"),
    ],
)
def test_bad_pins_are_refused(model, more, cause):
    with pytest.raises(banditlib.BanditError, match=cause):
        model.slate("u", ITEMS, 3, **more)


@pytest.mark.long
def test_one_command_learns_from_pages_retries_and_withdrawals_and_reports(tmp_path):
    (tmp_path / "config.toml").write_text(UCB)
    with served(tmp_path / "run", "--learn", "--config", tmp_path / "config.toml", token="sesame") as service:
        client = service.client
        assert client.get("/report").headers["WWW-Authenticate"].startswith("Basic")
        assert client.post("/rank", json={}, auth=("", "sesame")).status_code == 401
        client.headers["Authorization"] = "Bearer sesame"

        def post(route, **body):
            return client.post(route, json=body).raise_for_status().json()

        asked = {"user": "page", "candidates": ITEMS, "k": 5, "pins": {"e": 2}, "event_id": "mine"}
        page = post("/slate", **asked)
        post("/reward", event_id="mine", item_id=page["items"][3], reward=1)
        post("/reward", event_id="mine", item_id=page["items"][4], never_shown=True)
        post("/reward", event_id=post("/slate", user="unseen", candidates=ITEMS, k=2)["event_id"], never_shown=True)
        ranked = post("/rank", user="ranked", candidates=ITEMS, k=5)
        post("/reward", event_id=ranked["event_id"], item_id=ranked["items"][3], reward=1)

        def learnt():
            return banditlib.open_run(tmp_path / "run")

        service.until(
            lambda: (
                service.rank(user="later").json()["model_version"] > 2 and "ranked" in set(learnt().events["user_id"])
            )
        )
        assert post("/slate", **asked) == page
        assert client.post("/slate", json=asked | {"user": "another"}).status_code == 409
        service.until(lambda: len(learnt().rejects) == 3 + 5)
        assert client.get("/report?format=json").json()["live"]["intake"]["rejects"][NEVER_SHOWN] == 3
        assert "<html" in client.get("/report", auth=("anyone", "sesame")).text
        service.until(lambda: not records(tmp_path / "run" / "_traffic" / "decisions"))
        service.stop()

    events = learnt().events.query("user_id != 'later'")
    earned = [("page", item, float(slot == 3)) for slot, item in enumerate(page["items"][:4])]
    found = events[["user_id", "item_id", "reward"]].itertuples(index=False, name=None)
    assert sorted(found) == sorted([*earned, ("ranked", ranked["items"][0], 0.0)])
    assert page["items"][1] == "e"

    (tmp_path / "run").rename(tmp_path / "moved")
    with served(tmp_path / "moved", "--learn", "--config", tmp_path / "config.toml") as service:
        assert service.client.post("/slate", json=asked).json() == page


@pytest.mark.long
def test_a_name_that_one_client_gave_a_visitors_feature_still_serves_another_for_its_candidates(tmp_path):
    (tmp_path / "config.toml").write_text(
        '[table]\nuser_features = ["price"]\ncandidate_features = ["kind"]\n'
        '[live.impressions]\noptions.cleanSource = "off"'
    )
    with served(tmp_path / "run", "--learn", "--config", tmp_path / "config.toml") as service:
        service.rank(candidates=[{"id": "a", "price": 1.5}]).raise_for_status()
        service.rank(features={"kind": "new"}).raise_for_status()
        service.until(lambda: len(banditlib.open_run(tmp_path / "run").events) == 2)
        assert service.rank(features={"Dev": "x", "DEV": "y"}).status_code == 400
        for wrong in ({"item_id": "-"}, {"timestamp": 1e13}):
            assert service.client.post("/reward", json={"event_id": "e", "reward": 1} | wrong).status_code == 400
        service.stop()

    first, second = records(tmp_path / "run" / "_traffic" / "decisions")
    assert (first["candidate price"], second["user kind"]) == ([1.5], "new")
