"""Items that get other features between two segments."""

import numpy as np
import pytest

from banditlib.core.events import Items
from banditlib.learning.records import as_matrix
from banditlib.policies.registry import built_in_policies
from tests.policies.harness import LABEL, restart, start, state_of, world

ROWS = np.array([7, 2, 3])
SHARDINGS = {
    "sequential": {"shards": 1},
    "shard-copy": {"shards": 3, "window": 50},
    "frozen": {"shards": 2, "window": 50, "item_updates": "frozen"},
}


def edited(items):
    features = items.features.copy()
    features[ROWS] = np.random.default_rng(0).normal(0, 0.4, features[ROWS].shape)
    return Items(items.ids, features)


RARE = ("als-greedy", "linucb-hybrid", "pts", "sgd-mf", "ucb-pmf")  # Few other tests need them compiled.


@pytest.mark.parametrize(
    "name", [pytest.param(one, marks=[pytest.mark.long] * (one in RARE)) for one in built_in_policies()]
)
@pytest.mark.parametrize("sharding", SHARDINGS)
def test_an_item_keeps_what_it_learnt_and_a_restart_changes_nothing(name, sharding):
    items, first = world(1, count=300, simulated=True)
    _, second = world(2, first_day=7, count=300, simulated=True)
    after = edited(items)
    settings = SHARDINGS[sharding] | {"half_life_hours": 100 if built_in_policies()[name].can_forget else 0}
    unbroken, resumed = start(name, items, **settings), start(name, items, **settings)
    for run in (unbroken, resumed):
        run.feed(first)
        learner = run.learner(LABEL)
        expected = learner.items.records.copy()
        expected["features"] = after.features
        learner.change_features(ROWS, after.features[ROWS])
        if name == "hlinucb-pooled":  # Which restates these in the new features.
            for field in ("summary", "feature_scale", "moment", "feature_change", "summary_shift"):
                expected[field][ROWS] = learner.items.records[field][ROWS]
        np.testing.assert_array_equal(as_matrix(learner.items.records), as_matrix(expected))

    restart(resumed, after)

    np.testing.assert_array_equal(resumed.feed(second).choice[LABEL], unbroken.feed(second).choice[LABEL])
    assert state_of(resumed) == state_of(unbroken)
    np.testing.assert_array_equal(unbroken.learner(LABEL).items.records["features"], after.features)


@pytest.mark.parametrize("half_life", [0, 50])
@pytest.mark.parametrize("sharding", ["sequential", "shard-copy"])
def test_the_hybrid_is_the_regression_on_the_items_current_features(sharding, half_life):
    items, first = world(1, count=300)
    _, second = world(2, first_day=8, count=300)
    after = edited(items)
    settings = SHARDINGS[sharding] | {"learn_from": "all", "half_life_hours": half_life}
    changed, always = start("linucb-hybrid", items, **settings), start("linucb-hybrid", after, **settings)

    def assert_same_shared_model():
        found, expected = (run.learner(LABEL).shared.records for run in (changed, always))
        for field in ("gram", "moment", "inverse", "beta"):
            np.testing.assert_allclose(found[field], expected[field], atol=1e-9)

    changed.feed(first)
    always.feed(first)
    changed.learner(LABEL).change_features(ROWS, after.features[ROWS])
    assert_same_shared_model()
    changed.feed(second)
    always.feed(second)
    assert_same_shared_model()


def test_forgetting_returns_an_item_to_the_start_that_its_new_features_give():
    items, first = world(1, count=50)
    after = edited(items)
    run = start("linucb", items, half_life_hours=10)
    run.feed(first)
    run.learner(LABEL).change_features(ROWS, after.features[ROWS])
    np.testing.assert_array_equal(run.learner(LABEL).forgetting._starts["features"], after.features)
