"""The estimates that come from streamed sums, against formulas applied to each event."""

from collections import defaultdict
from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

from banditlib.evaluation.comparison import Comparison
from banditlib.evaluation.estimates import ESTIMATORS, curves, describe, weights
from banditlib.evaluation.totals import totals, with_kept_weights
from tests.evaluation.coverage import FIXED, FirstFeature, World
from tests.evaluation.logs import run_on, with_amounts
from tests.worlds import local_run

Z = stats.norm.ppf(0.975)
WORLD = World("skewed")


def chances_of_fixed_policy(pool):
    epsilon = FirstFeature().epsilon
    chances = np.full(len(pool), epsilon / len(pool))
    chances[WORLD.items.features[pool, 0].argmax()] += 1 - epsilon
    return chances


def importance_and_robust_terms(events):
    """w and Y of each event, with a reward model that is updated only after it has predicted."""
    total, count = defaultdict(float), defaultdict(int)

    def item_mean(item):
        return (total[item] + 50 * total["all"] / (count["all"] + 1)) / (count[item] + 50)

    terms = []
    for i in range(len(events)):
        pool, user, shown, reward = (
            WORLD.pools[events.pool[i]],
            f"user {events.user[i]}",
            events.shown[i],
            events.reward[i],
        )
        predicted = np.array([item_mean(item) + total[user] / (count[user] + 50) for item in pool])
        chances = chances_of_fixed_policy(pool)
        weight = chances[shown] / events.propensity[i]
        terms.append((weight, chances @ predicted + weight * (reward - predicted[shown])))
        for key, value in ((user, reward - item_mean(pool[shown])), (pool[shown], reward), ("all", reward)):
            total[key] += value
            count[key] += 1
    return np.array(terms).T


def influence(y, g):
    return y / y.sum() - g / g.sum()


@pytest.fixture(scope="module", params=["clicks", "amounts"])
def case(request):
    events = WORLD.log(1, 3_000)
    events = events if request.param == "clicks" else with_amounts(events)
    _, choices, metrics, comparison = run_on(WORLD, events, metric_period=1)
    weight, robust = importance_and_robust_terms(events)
    reward, one = events.reward, np.ones(len(events))
    matched = {label: (choice == events.shown) / events.propensity for label, choice in choices.choice.items()}
    kept = metrics.query("policy == 'fixed'")["kept"].to_numpy()
    terms = {
        "replay": (matched["fixed"] * reward, matched["fixed"]),
        "ips": (weight * reward, one),
        "snips": (weight * reward, weight),
        "dr": (robust, one),
        "rejection": (kept * reward, kept),
        "random": (matched["random"] * reward, matched["random"]),
        "log": (reward, one),
    }
    return comparison, terms, metrics


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_estimate_and_intervals_equal_the_per_event_formulas(case, estimator):
    comparison, terms, _ = case
    (y, g), (reward, one) = terms[estimator], terms["log"]
    value = y.sum() / g.sum()
    ratio = value / reward.mean()
    margin = Z * np.linalg.norm(influence(y, g) - influence(reward, one)) * np.array([-1, 1])
    own_margin = Z * np.linalg.norm(influence(y, g)) * np.array([-1, 1])
    own = value * (np.exp(own_margin) if reward.max() == 1 else 1 + own_margin)
    assert list(describe(comparison.sums["fixed"], estimator).values()) == pytest.approx(
        [value, ratio, *(ratio * np.exp(margin)), *own], rel=1e-9
    )


def test_difference_equals_the_per_event_formula(case):
    comparison, terms, _ = case
    (first, first_errors), (second, second_errors) = (
        (y.sum() / g.sum(), y.sum() / g.sum() * influence(y, g)) for y, g in (terms["replay"], terms["random"])
    )
    gap, margin = first - second, Z * np.linalg.norm(first_errors - second_errors)
    assert list(comparison.difference("fixed", "random").values()) == pytest.approx([gap, gap - margin, gap + margin])


def test_weights_equal_those_of_the_events(case):
    comparison, terms, _ = case
    w = terms["snips"][1]
    assert list(weights(comparison.sums["fixed"]).values()) == pytest.approx(
        [w.mean(), stats.sem(w, ddof=0), w.max(), w.sum() ** 2 / (w**2).sum()]
    )


@pytest.mark.parametrize("cumulative", [True, False])
def test_curve_equals_the_events_of_each_stretch(case, cumulative):
    _, terms, metrics = case
    curve = curves(metrics, 3, cumulative).query("policy == 'fixed'")
    y, g = (values.reshape(3, -1).sum(axis=1) for values in terms["replay"])
    assert list(curve["events"]) == [1_000, 2_000, 3_000]
    assert list(curve["ctr"]) == pytest.approx(y.cumsum() / g.cumsum() if cumulative else y / g)


def test_rejection_keeps_a_share_kappa_and_teaches_only_what_it_keeps():
    events = WORLD.log(2, 100_000)
    run, _, _, comparison = run_on(WORLD, events)
    sums, expected = comparison.sums["fixed"], len(events) * events.propensity.min()
    assert sums["kept"] == pytest.approx(expected, abs=3 * expected**0.5)
    assert sum(item["updates"] for item in run.items("fixed").values()) == sums["kept"] < sums["matched"]


def test_a_segment_that_keeps_more_does_not_count_for_more():
    world = World("uniform")
    small_pools = World("mixed pools")
    days = [
        replace(world.log(1, 50_000), reward=np.ones(50_000)),
        replace(small_pools.log(2, 50_000), reward=np.zeros(50_000)),
    ]
    run = local_run(world.items, FIXED)
    for day in days:
        run.feed(day)
    metrics = with_kept_weights(run.metrics.to_pandas(), np.array([day.propensity.min() for day in days]))
    sums = totals(metrics)["random"]
    assert sums["kept_reward"] / sums["kept"] > 0.8
    assert describe(sums, "rejection")["ctr"] == pytest.approx(0.5, abs=0.03)


def test_the_logging_policy_itself_has_a_ratio_of_exactly_one():
    world = World("uniform")
    found = describe(run_on(world, world.log(0, 2_000))[-1].sums["random"], "ips")
    assert [found["low"], found["ctr_ratio"], found["high"]] == pytest.approx([1, 1, 1])


@pytest.mark.parametrize("reward", [0.0, 1.0])
def test_rewards_without_spread_give_no_interval(reward):
    comparison = run_on(WORLD, replace(WORLD.log(0, 500), reward=np.full(500, reward)))[-1]
    found = describe(comparison.sums["fixed"])
    assert found["ctr"] == reward
    assert np.isnan([found["low"], found["ctr_high"], comparison.difference("fixed", "random")["low"]]).all()


def test_a_negative_mean_reward_has_an_interval_but_no_ratio():
    events = with_amounts(WORLD.log(0, 2_000))
    plain, shifted = (
        describe(run_on(WORLD, replace(events, reward=events.reward - cost))[-1].sums["fixed"]) for cost in (0, 100)
    )
    assert np.isnan(shifted["ctr_ratio"])
    assert [shifted["ctr_low"], shifted["ctr_high"]] == pytest.approx([plain["ctr_low"] - 100, plain["ctr_high"] - 100])


def test_seeds_get_a_t_interval_widened_by_the_luck_they_share():
    events = WORLD.log(3, 20_000)
    _, choices, _, comparison = run_on(WORLD, events, {"fixed": FIXED["fixed"] | {"seed": [1, 2, 3]}})
    reward, log = events.reward, influence(events.reward, np.ones(len(events)))
    ratios = np.log([(w @ reward) / w.sum() / reward.mean() for w in choices.weight.values()])
    errors = np.array([influence(w * reward, w) - log for w in choices.weight.values()])
    shared = (errors @ errors.T)[np.tril_indices(3, -1)].mean()
    margin = np.hypot(stats.t.ppf(0.975, 2) * stats.sem(ratios), Z * shared**0.5)
    found = comparison.over_seeds(list(choices.weight))
    assert [found["low"], found["ctr_ratio"], found["high"]] == pytest.approx(
        np.exp(ratios.mean() + np.array([-margin, 0, margin]))
    )


def test_part_of_a_log_borrows_the_correlations_of_the_whole():
    twins = {"one": FIXED["fixed"], "other": FIXED["fixed"]}
    _, _, metrics, whole = run_on(WORLD, WORLD.log(4, 10_000), twins)
    part = Comparison(totals(metrics[metrics["period"] > 2]), {}, whole)
    assert part.covariance("one", "other") == pytest.approx(part.estimates["one"].variance)
