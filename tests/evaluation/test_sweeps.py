from dataclasses import replace

import numpy as np
import pytest

from banditlib.config import load_config
from banditlib.evaluation.sweeps import choose_and_judge, grid_points, is_sweep
from banditlib.training.checks import run_settings
from tests.evaluation.coverage import FIXED, World, sums_of
from tests.evaluation.logs import run_on

WORLD = World("uniform")
SWEEP = {"fixed": FIXED["fixed"] | {"epsilon": [0.0, 1.0], "seed": [1, 2]}, "random": {}}


def points_of(policies):
    return grid_points(run_settings(load_config({"policies": policies}))["policies"])


def test_seeds_are_not_settings():
    assert {name: len(point.labels) for name, point in points_of(SWEEP).items()} == {
        "fixed[epsilon=0.0]": 2,
        "fixed[epsilon=1.0]": 2,
        "random": 1,
    }
    assert is_sweep(points_of(SWEEP))
    assert not is_sweep(points_of({"random": {"seed": [1, 2]}}))


def test_the_choice_is_blind_to_the_part_that_judges_it():
    events = WORLD.log(0, 60_000)
    # Clicks are inverted after the first fifth, so what is best early is worst on the rest and on the whole.
    events = replace(events, reward=np.where(events.position < 12_000, events.reward, 1 - events.reward))
    run, choices, _, whole = run_on(WORLD, events, SWEEP)
    found = choose_and_judge(*sums_of(run, events), points_of(SWEEP), 0.2)
    group = found["groups"]["fixed"]
    assert (found["early_events"], found["rest_events"], group["chosen"]) == (12_000, 48_000, "fixed[epsilon=0.0]")
    assert "epsilon=0.0" in whole.ranked()[-1]
    weight, reward = choices.weight["fixed[epsilon=0.0,seed=1]"][12_000:], events.reward[12_000:]
    rest = group["points"][group["chosen"]]["rest"]
    assert rest["ctr_ratio"] == pytest.approx(weight @ reward / weight.sum() / reward.mean())
    assert rest["low"] < rest["ctr_ratio"] < rest["high"] < 1


@pytest.mark.parametrize(("count", "share", "early"), [(2_000, 0.5, None), (5_000, 0.01, 2_000), (5_000, 0.99, 4_000)])
def test_each_part_has_at_least_one_period(count, share, early):
    events = WORLD.log(0, count)
    found = choose_and_judge(*sums_of(run_on(WORLD, events, SWEEP)[0], events), points_of(SWEEP), share)
    assert (found and found["early_events"]) == early
