"""What every policy must do."""

from dataclasses import replace

import numpy as np
import pytest

from banditlib.core.events import Items
from banditlib.core.times import DAY
from banditlib.learning.loop import NO_CHOICE
from banditlib.learning.records import as_matrix
from banditlib.policies.registry import built_in_policies
from tests.policies.harness import LABEL, restart, scores_of, start, state_of, world
from tests.worlds import FEATURES, make_events, make_items

every_policy = pytest.mark.parametrize("name", built_in_policies())
every_learner = pytest.mark.parametrize("name", [name for name in built_in_policies() if name != "random"])
every_sharding = pytest.mark.parametrize(
    "sharding",
    [{"shards": 1}, {"shards": 3, "window": 50}, {"shards": 2, "window": 50, "item_updates": "frozen"}],
    ids=["sequential", "shard-copy", "frozen"],
)


@every_policy
@every_sharding
def test_a_resumed_run_equals_an_unbroken_one(name, sharding):
    items, first = world(1, count=300, simulated=True)
    _, second = world(2, first_day=7, count=300, users=7, simulated=True)
    unbroken, resumed = start(name, items, **sharding), start(name, items, **sharding)
    unbroken.feed(first)
    resumed.feed(first)

    restart(resumed, items)

    np.testing.assert_array_equal(resumed.feed(second).choice[LABEL], unbroken.feed(second).choice[LABEL])
    assert state_of(resumed) == state_of(unbroken)


@every_policy
@every_sharding
def test_items_that_arrive_mid_run_start_as_if_they_had_been_known(name, sharding):
    _, first = world(1, count=100, items=8, simulated=True)
    items, second = world(2, first_day=3, count=300, items=12, pool_size=2, simulated=True)
    knowing = start(name, items, **sharding)
    surprised = start(name, Items(items.ids[:8], items.features[:8]), **sharding)
    knowing.feed(first)
    surprised.feed(first)

    restart(surprised, Items(items.ids[::-1], items.features[::-1]))

    np.testing.assert_array_equal(surprised.feed(second).choice[LABEL], knowing.feed(second).choice[LABEL])
    assert state_of(surprised) == state_of(knowing)
    assert sum(surprised.items(LABEL)[str(item)]["updates"] for item in range(8, 12)) > 0


@every_policy
@pytest.mark.parametrize("learning_share", [1.0, 1e-9], ids=["exploring", "greedy"])
def test_ties_are_drawn_fairly(name, learning_share):
    # One item in every place ties under any policy, however long it learns.
    count, size = 3_500, 7
    events = make_events([0] * count, [[0] * size] * count, payoffs=[[0.5] * size] * count)

    choices = start(name, make_items(np.ones((1, FEATURES))), learning_share=learning_share).feed(events).choice[LABEL]

    np.testing.assert_allclose(np.bincount(choices, minlength=size), count / size, rtol=0.18)


@every_policy
def test_a_pool_of_one_always_matches_and_is_learnt_from(name):
    items, events = world(3, count=100, pool_size=1)
    run = start(name, items)

    outcome = run.feed(events)

    assert not outcome.choice[LABEL].any()
    assert (outcome.weight[LABEL] == 1.0).all()
    assert run.learner(LABEL).items.records["updates"].sum() == 100


@every_policy
def test_probing_gives_the_results_of_scoring_every_candidate(name):
    items, events = world(4, count=3_000, pool_size=9)
    probing, thorough = (start(name, items, score_all=flag, learning_share=0.8) for flag in (False, True))

    probed, scored = probing.feed(events).choice[LABEL], thorough.feed(events).choice[LABEL]

    known = probed != NO_CHOICE
    np.testing.assert_array_equal(probed[known], scored[known])
    assert (scored[~known] != events.shown[~known]).all()
    assert probing.metrics.equals(thorough.metrics)
    assert state_of(probing) == state_of(thorough)


@every_policy
def test_scoring_changes_nothing_and_ignores_the_other_candidates(name):
    items, events = world(5, count=200, simulated=True)
    run = start(name, items)
    run.feed(events)
    before, visit = state_of(run), {"context": events.context[0], "time": 9 * DAY, "key": 7}

    together, epsilon = scores_of(run, 0, range(11), **visit)

    for item in range(11):
        alone, own_epsilon = scores_of(run, 0, [item], **visit)
        assert (alone[0], own_epsilon) == (together[item], epsilon)
    assert state_of(run) == before


@every_learner
def test_the_greedy_choice_leaves_nothing_to_chance(name):
    items, events = world(5, count=60, simulated=True)
    run = start(name, items)
    run.feed(events)

    one, other = (scores_of(run, 0, range(12), events.context[0], key=key, explore=False) for key in (1, 2))

    np.testing.assert_array_equal(one[0], other[0])
    assert one[1] == other[1] == 0.0


@pytest.fixture(scope="module")
def collinear():
    """A million events of one user, on two items whose features are parallel and pay 0.25 and 0.5."""
    count, rng = 1_000_000, np.random.default_rng(6)
    direction = rng.uniform(0.2, 0.6, FEATURES)
    events = make_events([0], [[0, 1]], context=[direction]).take(np.zeros(count, int))
    shown = rng.integers(2, size=count, dtype=np.int32)
    reward = 0.25 * (1 + shown) + rng.normal(0, 0.02, count)
    return make_items([direction, 2 * direction]), replace(
        events, position=np.arange(count), shown=shown, reward=reward
    )


@every_learner
@pytest.mark.long
def test_scores_are_finite_and_right_after_a_million_collinear_updates(name, collinear):
    items, events = collinear
    run = start(name, items, pretrain_days=1)

    run.feed(events)

    learner = run.learner(LABEL)
    assert learner.shared.records["updates"] == len(events)
    for records in (learner.users, learner.items.records, learner.shared.records):
        assert np.isfinite(as_matrix(records)).all()
    assert np.isfinite(scores_of(run, 0, [0, 1], events.context[0], DAY)[0]).all()
    greedy, _ = scores_of(run, 0, [0, 1], events.context[0], DAY, explore=False)
    np.testing.assert_allclose(greedy, [0.25, 0.5], atol=0.05)


@every_learner
@every_sharding
def test_it_learns_to_beat_random(name, sharding):
    items, events = world(7, count=4_000, users=2, simulated=True)
    runs = [start(policy, items, **sharding) for policy in (name, "random")]

    for run in runs:
        run.feed(events)

    regret, random_regret = (run.metrics["regret"].to_numpy().sum() for run in runs)
    assert regret < 0.6 * random_regret
