import numpy as np
import pandas as pd
import pytest

import banditlib
from banditlib import Bandit, BanditError
from tests.live.traffic import drop_file, impression, visits
from tests.live.versions import CANDIDATES, scores, state

RATES = {"a": 0.1, "b": 0.3, "c": 0.15}


def play(bandit, count, seed=0, sign=1):
    """The share of the later half that went to b."""
    rng, chosen = np.random.default_rng(seed), []
    for _ in range(count):
        decision = bandit.rank(int(rng.integers(50)), list(RATES))
        chosen += decision.items
        bandit.learn(decision, sign * (rng.random() < RATES[chosen[-1]]))
    return chosen[count // 2 :].count("b") / (count - count // 2)


def test_it_learns_the_best_item_or_the_cheapest():
    assert play(Bandit(seed=0), 3_000) > 0.85
    assert play(Bandit({"minimise": True}, seed=0), 3_000, sign=-1) > 0.85


def test_it_learns_what_a_sequential_replay_does(tmp_path):
    """Both start from one calibration. Items and users outgrow their arrays several times."""
    config = {"shards": 1, "learn_from": "all", "doubly_robust": False}
    first, rest = pd.DataFrame(visits(200, items=5, users=2)), pd.DataFrame(visits(600, first=200))
    start = banditlib.replay(first, tmp_path / "start", config=config)
    replayed = banditlib.replay(rest, config=config | {"start_from": start.path})

    bandit = Bandit(start_from=start, exploration=0)
    for record in rest.to_dict("records"):
        bandit.learn(record, record["reward"])

    assert scores(bandit) == scores(banditlib.load_model(replayed, exploration=0))


def test_decisions_are_spread_only_while_some_are_unanswered():
    bandit = Bandit(seed=1)
    play(bandit, 300)
    first, *later = (bandit.rank(None, [*RATES, "new"]) for _ in range(300))
    assert round(first.probability, 9) in (0.0125, 0.9625)
    assert 0.05 < np.mean([decision.items == ["new"] for decision in later]) < 0.8


def test_a_saved_bandit_is_served_goes_on_and_is_taken_up_by_learn(tmp_path):
    bandit = Bandit(exploration=0)
    bandit.save(tmp_path / "saved")
    for event in visits(300):
        bandit.rank(None, CANDIDATES)
        bandit.learn(event, event["reward"])
    bandit.save(tmp_path / "saved")

    assert scores(banditlib.load_model(tmp_path / "saved", exploration=0)) == scores(bandit)
    Bandit(start_from=tmp_path / "saved").save(tmp_path / "again")
    assert state(tmp_path / "again") == state(tmp_path / "saved")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["again", "saved"]

    config = {"start_from": tmp_path / "saved", "live": {"impressions": {"folder": str(tmp_path / "in")}}}
    for number in range(2):
        drop_file(tmp_path / "in", f"{number}.jsonl", [impression(number, 0, "user-1", reward=1)])
        run = banditlib.learn(config, tmp_path / "live", drain=True)
    assert run.item_state["updates"].sum() == run.user_state["updates"].sum() == 302


def test_saving_replaces_nothing_else(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(BanditError, match="holds something other than a saved Bandit"):
        Bandit(policy="ucb1").save(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


@pytest.mark.long
def test_it_uses_the_features_of_the_run_that_it_starts_from(tmp_path):
    log = pd.DataFrame(visits(100)).assign(plan=["free", "pro"] * 50)
    config = {"learn_from": "all", "table": {"user_features": ["plan"]}}
    bandit = Bandit(start_from=banditlib.replay(log, config=config, policies=["linucb-disjoint"]), seed=0)
    liked = {"free": "a", "pro": "b"}
    for plan in list(liked) * 200:
        decision = bandit.rank(None, ["a", "b"], features={"plan": plan})
        bandit.learn(decision, decision.items[0] == liked[plan])
    bandit.save(tmp_path / "saved")

    model = banditlib.load_model(tmp_path / "saved", exploration=0)
    assert {plan: model.rank(None, ["a", "b"], features={"plan": plan}).items[0] for plan in liked} == liked


def test_a_half_life_goes_by_the_wall_clock(monkeypatch):
    bandit = Bandit({"policies": {"ucb1": {"alpha": 0}}, "half_life_hours": 1}, exploration=0)
    for hours, reward in ((0, 1), (1, 0)):
        monkeypatch.setattr("time.time", lambda hours=hours: 1e9 + 3_600 * hours)
        bandit.learn({"item_id": "a"}, reward)
    assert bandit.rank(None).scores == [pytest.approx(0.5 / 1.5)]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda bandit: bandit.rank("u", ["a"], features={"age": 3}), "ucb1 reads no features"),
        (lambda bandit: bandit.rank("u", []), "there must be from 1 to"),
        (lambda bandit: bandit.learn("a", 1), "learn takes a decision"),
        (lambda bandit: bandit.learn({"item_id": "a"}, float("nan")), "reward must be a number"),
        (lambda bandit: bandit.learn({"item_id": "a"}, "1"), "reward must be a number"),
        (lambda _: Bandit({"policies": {"ucb1": {"alpha": [1, 2]}}}), "one value for each setting"),
        (lambda _: Bandit({"policies": {"ucb1": {"alfa": 1}}}), "unknown setting 'alfa'"),
        (lambda _: Bandit({"minimise": True}, start_from="run"), "start_from fixes the settings"),
        (lambda _: Bandit({"window": 5}), "no use for the setting window"),
        (lambda bandit: bandit.learn(bandit.slate("u", ["a", "b"], 2), 1), "a list of 2 rewards"),
    ],
)
def test_bad_input_is_named_and_teaches_nothing(call, message):
    bandit = Bandit(policy="ucb1")
    with pytest.raises(BanditError, match=message):
        call(bandit)
    assert repr(bandit) == "<Bandit ucb1 after 0 rewards>"


@pytest.mark.long
def test_rare_costs_are_no_sign_of_change():
    rates, spent = {"a": 0.005, "b": 0.01, "c": 0.02, "d": 0.04}, []
    for seed in range(4):
        bandit, draws = Bandit({"minimise": True}, seed=seed), np.random.default_rng(seed).random(10_000)
        for draw in draws:
            decision = bandit.rank(None, list(rates))
            spent.append(rates[decision.items[0]])
            bandit.learn(decision, draw < spent[-1])
    assert np.mean(spent) < 1.5 * rates["a"]


def test_it_learns_what_items_earn_whatever_their_slots():
    bandit, rng = Bandit({"policies": {"ucb1": {"alpha": 0}}}, exploration=0.5, seed=0), np.random.default_rng(0)
    rates, seen = {"a": 0.8, "b": 0.6, "c": 0.3}, [1.0, 0.5, 0.25]
    for _ in range(3_000):
        slate = bandit.slate(None, list(rates), 3)
        bandit.learn(slate, [rng.random() < rates[item] * share for item, share in zip(slate.items, seen, strict=True)])
    found = bandit.rank(None, list(rates), 3)
    assert dict(zip(found.items, found.scores, strict=True)) == pytest.approx(rates, abs=0.08)


def test_an_items_table_gives_it_a_catalogue_and_features(tmp_path):
    items = pd.DataFrame({"item_id": ["cheap", "dear", "dear too"], "price": [1, 9, 9]})
    bandit = Bandit({"policies": {"linucb": {"alpha": 0}}}, items, exploration=0)
    for _ in range(20):
        bandit.learn({"user_id": "u", "item_id": "cheap"}, 0)
        bandit.learn({"user_id": "u", "item_id": "dear"}, 1)
    bandit.save(tmp_path / "saved")
    items.loc[3] = "new", 12
    assert Bandit(items=items, start_from=tmp_path / "saved", exploration=0).rank("u", k=4).items[::3] == [
        "new",
        "cheap",
    ]
    with pytest.raises(banditlib.BanditError, match="other features"):
        Bandit(items=items.assign(price=5), start_from=tmp_path / "saved")
