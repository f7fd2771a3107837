import numpy as np
import pytest

from banditlib.evaluation.online import SPLIT_ERROR_RATE, ArmUsers, lift, split_p_value, standard_errors

LOOKS = 50


def looks(rng, users, visits, share=0.5, gain=1.0, spread=1.0, ctr=0.05, revenue=False):
    """Both arms after each batch. Users differ in how often they come and in how readily they click."""
    in_arm = rng.random(users) < share
    activity = rng.lognormal(0, spread, users)
    chance = np.minimum(ctr * rng.lognormal(-(spread**2) / 2, spread, users), 0.5) * np.where(in_arm, gain, 1.0)
    decisions = rng.poisson(visits * activity / activity.sum(), (LOOKS, users))
    rewards = rng.binomial(decisions, chance) * (rng.lognormal(0, 1, decisions.shape) if revenue else 1.0)
    for seen, earned in zip(decisions.cumsum(axis=0), rewards.cumsum(axis=0), strict=True):
        yield [ArmUsers(seen[own & (seen > 0)], earned[own & (seen > 0)]) for own in (in_arm, ~in_arm)]


def claims(found):
    return found is not None and not found.difference.low <= 0 <= found.difference.high


A_A_WORLDS = [
    {"users": 1_000, "visits": 500},
    {"users": 200, "visits": 4_000},  # Few users who come back all the time.
    {"users": 1_000, "visits": 2_000, "spread": 0.0},
    {"users": 1_500, "visits": 1_000, "share": 0.1, "ctr": 0.01},
    {"users": 1_000, "visits": 500, "revenue": True},
]


@pytest.mark.long
def test_of_a_thousand_a_a_tests_that_are_looked_at_after_every_batch_few_ever_claim_a_lift():
    rng = np.random.default_rng(0)
    ever = [[any(claims(lift(*arms)) for arms in looks(rng, **world)) for _ in range(200)] for world in A_A_WORLDS]
    print("A/A tests that ever claimed a lift, of 200 in each world:", np.sum(ever, axis=1))
    assert np.mean(ever, axis=1).max() <= 0.05


def test_taking_each_decision_for_a_user_would_claim_lifts_that_are_not_there():
    def by_decision(arm):
        return ArmUsers(np.ones(arm.decisions.sum()), 1.0 * (np.arange(arm.decisions.sum()) < arm.rewards.sum()))

    rng = np.random.default_rng(1)
    last_looks = [list(looks(rng, 200, 1_000))[-1] for _ in range(20)]
    assert sum(claims(lift(*map(by_decision, arms))) for arms in last_looks) >= 5
    assert not any(claims(lift(*arms)) for arms in last_looks)


@pytest.mark.parametrize("times_the_others", [1, 5, 20, 1_000])
def test_a_bot_in_one_arm_makes_no_winner(times_the_others):
    rng = np.random.default_rng(6)
    for _ in range(50):
        arm, control = (ArmUsers(np.full(300, 3), rng.binomial(3, 0.1, 300)) for _ in range(2))
        assert not claims(lift(arm.joined(ArmUsers(900 * times_the_others, 0)), control))


def test_a_true_lift_is_found_and_lies_in_every_interval():
    rng = np.random.default_rng(2)
    for _ in range(10):
        found = [lift(*arms) for arms in looks(rng, 5_000, 2_000, gain=1.5, spread=0.5)]
        assert found[-1].relative.low > 0
        assert all(one.relative.low < 0.5 < one.relative.high for one in found if one and one.relative)
        assert all((one.relative.low > 0) == (one.difference.low > 0) for one in found if one and one.relative)


def test_an_arm_that_earns_nothing_is_found_to_lose():
    *_, arms = looks(np.random.default_rng(3), 1_000, 200, gain=0.0)
    assert lift(*arms).difference.high < 0
    assert lift(*arms).relative.low == -1


def test_an_arm_with_negative_rewards_can_lose_more_than_the_control_earns():
    rng = np.random.default_rng(7)
    arm, control = (ArmUsers(np.ones(2_000), rng.normal(mean, 1, 2_000)) for mean in (-1, 1))
    assert lift(arm, control).relative.low < -2 < lift(arm, control).relative.high


@pytest.mark.parametrize("rewards", [np.arange(29.0), np.zeros(500), np.ones(500), 1.0 * (np.arange(500) < 9)])
def test_too_few_users_or_rewards_give_no_interval(rewards):
    arm = ArmUsers(np.ones(len(rewards)), rewards)
    assert lift(arm, arm) is None


def test_the_margin_is_crossed_by_about_as_many_random_walks_as_it_allows():
    steps = np.unique(np.geomspace(10, 1e9, 2_000).astype(int))
    walks = np.random.default_rng(4).normal(0, np.sqrt(np.diff(steps, prepend=0)), (2_000, len(steps))).cumsum(axis=1)
    margins = np.sqrt(steps) * [standard_errors(step, 0.05) for step in steps]
    assert 0.025 < (np.abs(walks) > margins).any(axis=1).mean() <= 0.055


def test_a_fair_split_is_not_flagged_at_any_look_and_a_leaking_one_is():
    rng, shares = np.random.default_rng(5), [0.2, 0.3, 0.5]
    fair = rng.multinomial(500, shares, (200, 100)).cumsum(axis=1)
    assert min(split_p_value(users, shares) for test in fair.tolist() for users in test) > SPLIT_ERROR_RATE
    assert split_p_value([18_000, 30_000, 50_000], shares) < SPLIT_ERROR_RATE
    assert split_p_value([0, 150, 250], shares) < SPLIT_ERROR_RATE
    assert split_p_value([0, 30], [0.5, 0.5]) < SPLIT_ERROR_RATE
