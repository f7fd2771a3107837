"""Every policy against its slow reference."""

from dataclasses import replace

import numpy as np
import pytest

from banditlib.core.times import DAY
from banditlib.learning.learner import Learner
from banditlib.policies.registry import built_in_policies
from tests.policies.harness import LABEL, pool_of, scores_of, start, world
from tests.policies.references import REFERENCES, MergedPTS, Visit, mix
from tests.worlds import FEATURES, ids

# No two settings share a value, so that one used in place of another shows.
UNUSUAL = [
    ("als-greedy", {"lambda_user": 0.7, "lambda_item": 0.4, "start": "normal", "epsilon_scale": 3}),
    ("epsilon-greedy", {"epsilon": 0.0}),
    ("hlinucb", {"lambda_user": 0.7, "lambda_item": 0.4, "item_step_theta": "after", "start": "normal"}),
    ("hlinucb", {"max_user_norm": 0.6, "max_item_norm": 1.05}),
    ("hlinucb", {"exploration": "lemma1", "max_user_norm": 1.2, "max_item_norm": 1.7, "lambda_item": 0.4}),
    ("hlinucb", {"max_update_window": 4}),
    ("hlinucb", {"max_update_window": 50, "exploration": "lemma1", "item_step_theta": "after"}),
    ("linucb-disjoint", {"alpha": 0.8, "lambda_item": 0.4}),
    ("linucb-hybrid", {"alpha": 0.8, "lambda_item": 0.4, "lambda_shared": 2.5}),
    ("pts", {"resample_below": 0.99, "user_variance": 0.7, "item_variance": 0.4}),
    ("sgd-mf", {"learning_rate": 0.2, "penalty": 0.05, "item_bias": False}),
    ("ucb-pmf", {"alpha": 0.8, "user_variance": 0.7, "item_variance": 0.4}),
    ("ucb1", {"alpha": 0.3}),
]


def untrained(run, users):
    plan = run.worker.plan
    learner = Learner(plan.config.variants()[0], plan.shape, run.worker.items, plan.frozen)
    learner.add_users(ids(users))
    learner.users = learner.users[:users]  # Without its spare rows.
    return learner


def visits(run, events):
    segment_key = mix(run.learner(LABEL).key, 0)
    for position, user, context, time in zip(events.position, events.user, events.context, events.time, strict=True):
        yield position, Visit(user, context.astype(float), time, mix(segment_key, position))


def assert_same_scores(run, reference, events):
    items, last = range(len(reference.items)), events.time[-1]
    for time, explore in [(last, True), (last, False), (last + DAY, True)]:
        for user in range(len(reference.users)):
            visit = Visit(user, events.context[user].astype(float), time, 100 + user, explore)
            scores, epsilon = scores_of(run, user, items, *visit[1:])
            np.testing.assert_allclose(scores, [reference.score(visit, item) for item in items], rtol=1e-7, atol=1e-9)
            if explore:
                assert epsilon == pytest.approx(reference.epsilon())


def widen(features, width):
    """The first columns, or as many random mixtures of them."""
    if width <= FEATURES:
        return features[:, :width]
    mixtures = np.random.default_rng(0).normal(0, width**-0.5, (FEATURES, width))
    return (features @ mixtures).astype(features.dtype)


def assert_follows(reference_type, name, settings=None, widths=(FEATURES, FEATURES), count=290, **config):
    """Simulate, checking each choice that is not left to chance, and then every score."""
    items, events = world(11, count=count, users=2, simulated=True)
    item_features, user_features = widths
    items = items._replace(features=widen(items.features, item_features))
    events = replace(events, context=widen(events.context, user_features))
    run = start(name, items, settings, **config)
    choices = run.feed(events).choice[LABEL]
    reference = reference_type(untrained(run, 2))
    strays = allowed = 0
    for position, visit in visits(run, events):
        pool, choice = pool_of(events, position), choices[position]
        scores = [reference.score(visit, item) for item in pool]
        strayed = scores[choice] < max(scores) - 1e-9
        assert reference.epsilon() > 0 or not strayed, f"event {position}"
        strays += strayed
        allowed += reference.epsilon() * np.mean(np.array(scores) < max(scores))
        payoff = events.payoffs[events.pool_offsets[position] + choice]
        reference.observe(visit, pool[choice], payoff + events.reward[position])
    assert abs(strays - allowed) <= 3 * np.sqrt(allowed) + 1e-9
    assert_same_scores(run, reference, events)
    return reference


def test_every_policy_has_a_reference():
    # The pooled policy's is in test_hlinucb_pooled.py.
    assert built_in_policies().keys() - REFERENCES.keys() <= {"hlinucb-pooled"}


@pytest.mark.parametrize(("name", "settings"), [(name, {}) for name in REFERENCES] + UNUSUAL, ids=str)
def test_choices_and_scores_match_the_reference(name, settings):
    assert_follows(REFERENCES[name], name, settings)


@pytest.mark.parametrize("item_updates", ["shard-copy", "frozen"])
@pytest.mark.parametrize("name", REFERENCES)
def test_merging_after_every_event_loses_nothing(name, item_updates):
    reference_type = MergedPTS if name == "pts" else REFERENCES[name]
    assert_follows(reference_type, name, shards=2, window=1, item_updates=item_updates)


@pytest.mark.parametrize("item_updates", ["shard-copy", "frozen"])
@pytest.mark.parametrize("name", ["epsilon-greedy", "linucb", "linucb-disjoint", "linucb-hybrid", "ucb1"])
def test_plain_sums_merge_exactly_over_long_windows(name, item_updates):
    items, events = world(12, count=700)
    settings = {"lambda_item": 0.4} if name.startswith("linucb-") else {}
    run = start(name, items, settings, shards=3, window=300, item_updates=item_updates, pretrain_days=100)

    run.feed(events)

    reference = REFERENCES[name](untrained(run, 5))
    for position, visit in visits(run, events):
        reference.observe(visit, pool_of(events, position)[events.shown[position]], events.reward[position])
    assert_same_scores(run, reference, events)


def test_lazy_resampling_holds_when_the_table_of_ancestors_wraps_round():
    reference = assert_follows(REFERENCES["pts"], "pts", {"resample_below": 1.0})

    assert reference.resamplings > len(reference.shared["ancestors"])


@pytest.mark.long
def test_hybrid_takes_user_and_item_features_of_different_lengths():
    assert_follows(REFERENCES["linucb-hybrid"], "linucb-hybrid", widths=(FEATURES, 2), shards=2, window=1)


@pytest.mark.parametrize(("name", "widths"), [("hlinucb", (256, 256)), ("linucb-disjoint", (1, 136))])
@pytest.mark.long
def test_the_widest_features_match_the_reference(name, widths):
    assert_follows(REFERENCES[name], name, widths=widths, count=40, shards=2, window=1)
