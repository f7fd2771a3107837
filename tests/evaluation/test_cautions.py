from dataclasses import replace

import numpy as np
import pytest

from banditlib.config import load_config
from banditlib.evaluation.findings import listing
from banditlib.evaluation.verdict import cautions, judge
from banditlib.policies.base import Shape
from banditlib.policies.registry import traits_of
from banditlib.training.checks import run_settings
from tests.evaluation.coverage import FIXED, World
from tests.evaluation.logs import run_on, with_amounts

UNIFORM, SKEWED = World("uniform"), World("skewed")


def warnings_for(world, events, policies=FIXED, **settings):
    comparison = run_on(world, events, policies, **settings)[-1]
    config = load_config({"policies": policies} | settings)
    groups = {variant.label: variant.group for variant in config.variants()}
    traits = {variant.label: traits_of(variant.policy, Shape(1, 1), False) for variant in config.variants()}
    least = events.propensity.min()
    found = judge(comparison, groups, least, {}).findings + cautions(comparison, run_settings(config), traits, least)
    return "\n".join(finding.message for finding in found)


@pytest.mark.parametrize("change", [lambda events: events, with_amounts])
def test_a_long_sound_log_has_no_warning(change):
    assert warnings_for(UNIFORM, change(UNIFORM.log(0, 50_000))) == ""


def test_a_short_log_cannot_rank():
    found = warnings_for(UNIFORM, UNIFORM.log(0, 500))
    assert "cannot rank policies that have so few matched clicks: fixed (" in found
    assert "effective sample size is under 1,000 events for fixed (" in found
    assert "cannot rank policies whose matched rewards" in warnings_for(UNIFORM, with_amounts(UNIFORM.log(0, 500)))


def test_one_huge_weight_outweighs_many_clicks():
    events = UNIFORM.log(0, 50_000)
    matched = run_on(UNIFORM, events)[1].weight["fixed"]
    events.propensity[np.flatnonzero(matched * events.reward)[0]] = 1e-6
    found = warnings_for(UNIFORM, events)
    assert "worth 1 after weighting" in found
    assert "effective sample size is under" in found


def test_wrong_propensities_show_in_the_mean_weight():
    events = SKEWED.log(0, 50_000)
    assert "do not average 1" not in warnings_for(SKEWED, events)
    assert "do not average 1 for fixed (0." in warnings_for(SKEWED, replace(events, propensity=np.full(50_000, 0.1)))


def test_policies_within_noise_of_each_other_are_not_ranked():
    twins = {"one": {"type": "random", "seed": 1}, "other": {"type": "random", "seed": 2}}
    assert "cannot tell" in warnings_for(UNIFORM, UNIFORM.log(0, 50_000), twins)


def test_starved_learners_are_told_which_settings_help():
    events = SKEWED.log(0, 20_000)
    events.propensity[0] = 1e-4
    policies = FIXED | {"learner": {"type": "epsilon-greedy"}, "blind": {"type": "epsilon-greedy", "epsilon": 1}}
    (starved,) = [line for line in warnings_for(SKEWED, events, policies).splitlines() if "barely trained" in line]
    assert all(word in starved for word in ("learner (", "rejection_floor", "learn_from", "0.0001"))
    assert not any(name in starved for name in ("random", "fixed", "blind"))
    assert "to learn from" not in warnings_for(SKEWED, events, policies, learn_from="matches")
    floored = warnings_for(SKEWED, events, policies, rejection_floor=0.05)
    assert "to learn from" not in floored
    assert "rejection_floor = 0.05 is above" in floored


def test_a_log_of_costs_has_no_ratios():
    assert "no ratios" in warnings_for(UNIFORM, with_amounts(UNIFORM.log(0, 5_000), shift=-100))


def test_listing():
    assert [listing(list("abcd"[:count]), 2) for count in (1, 2, 4)] == ["a", "a and b", "a, b and 2 more"]
