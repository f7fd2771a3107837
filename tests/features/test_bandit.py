"""A Bandit takes its features from what it is sent."""

import numpy as np
import pytest

import banditlib
from tests.features.shop import ITEMS, PLANS, REGIONS, favourite, learn, scores, visits


def play(bandit, names, count, first=0):
    """The share of its choices that suit the visitor's plan."""
    rng, suited = np.random.default_rng(first), []
    for visit in visits(count, first):
        offered = [{"id": item, "price": 20 + rng.normal()} for item in visit["candidates"]]
        decision = bandit.rank(None, offered, features={name: visit[name] for name in names})
        plan, region = decision.items[0].split()
        bandit.learn(decision, rng.random() < 0.45 * (plan == visit["plan"]) + 0.45 * (region == visit["region"]))
        suited.append(plan == visit["plan"])
    return np.mean(suited)


def test_it_starts_from_nothing_gains_a_feature_and_is_taken_up(tmp_path):
    bandit = banditlib.Bandit(seed=0)
    play(bandit, ["plan", "age"], 1_000)
    names = ["plan", "age", "region"]
    assert play(bandit, names, 700, 1_000) > 0.85
    play(bandit, names, 2_000, 2_000)
    bandit.save(tmp_path / "saved")

    model = banditlib.load_model(tmp_path / "saved", exploration=0)
    assert [favourite(model, plan=plan, region=region) for plan in PLANS for region in REGIONS] == ITEMS
    again = banditlib.Bandit(start_from=tmp_path / "saved", exploration=0)
    visitor = {"plan": "pro", "region": "south"}
    assert scores(again, **visitor) == pytest.approx(scores(model, **visitor), abs=1e-6)
    run = learn(tmp_path, visits(10), names, start_from=str(tmp_path / "saved"))
    assert run.item_state["updates"].sum() == 3_710


@pytest.mark.long
def test_a_feature_is_soon_used_after_a_long_time_with_useless_ones():
    bandit, rng, suited = banditlib.Bandit(seed=0), np.random.default_rng(0), []
    for number, visit in enumerate(visits(12_000)):
        features = {"age": visit["age"]} | ({"plan": visit["plan"]} if number >= 10_000 else {})
        decision = bandit.rank(None, [{"id": plan, "price": rng.random()} for plan in PLANS], features=features)
        suited.append(decision.items[0] == visit["plan"])
        bandit.learn(decision, rng.random() < 0.1 + 0.2 * suited[-1])
    assert np.mean(suited[-500:]) > 0.85


@pytest.mark.parametrize(
    ("policy", "cause"), [("ucb1", "ucb1 reads no features"), ("linucb-disjoint", "cannot gain or refit the user")]
)
def test_a_policy_that_would_ignore_a_feature_refuses_it(policy, cause):
    with pytest.raises(banditlib.BanditError, match=cause):
        banditlib.Bandit(policy=policy).rank("u", ["a"], features={"plan": "pro"})
