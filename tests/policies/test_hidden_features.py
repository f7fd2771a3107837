"""The default policy learns tastes that no feature shows, and ranks each visitor by what is known now."""

from dataclasses import replace

import numpy as np
import pytest

from banditlib.compiled.draws import mix
from banditlib.compiled.tiles import as_square
from banditlib.core.times import HOUR
from banditlib.learning.records import Records
from banditlib.policies.base import Shape
from banditlib.policies.hlinucb_pooled import PooledHLinUCB
from tests.policies.harness import LABEL, scores_of, start
from tests.worlds import FEATURES, make_events, make_items

NAME = "hlinucb-pooled"
SHAPE = {"landmarks": 64}  # What the other tests' worlds have, so that they share the compiled code.
USERS, ITEMS = 600, 60
CONTEXT = np.ones(FEATURES)


def tastes(rank, seed=0):
    """Each user's mean reward for each item, and the pairs that are taught: half of them, in random order."""
    rng = np.random.default_rng(seed)
    means = rng.normal(0, 0.2, ITEMS) + rng.normal(0, 0.6, (USERS, rank)) @ rng.normal(0, 0.6, (rank, ITEMS))
    return means, *np.unravel_index(rng.permutation(means.size)[: means.size // 2], means.shape)


def teach(run, users, items, rewards, cuts=()):
    rewards = rewards + np.random.default_rng(1).normal(0, 0.7, len(users))
    for part in np.split(np.arange(len(users)), cuts):
        run.feed(make_events(users[part], items[part, None], reward=rewards[part]))


def blank_run(**config):
    return start(NAME, make_items(np.ones((ITEMS, FEATURES))), SHAPE, **config)


def share_of_best(run, means, users, items):
    """Among the pairs that were not taught: what the first choices earn, over what the best would."""
    earned, best = [], []
    for user in range(USERS):
        unseen = np.setdiff1d(np.arange(ITEMS), items[users == user])
        earned.append(means[user, unseen[scores_of(run, user, unseen, CONTEXT, explore=False)[0].argmax()]])
        best.append(means[user, unseen].max())
    return np.mean(earned) / np.mean(best)


@pytest.mark.parametrize(
    ("config", "cuts"),
    [
        ({}, []),
        ({"shards": 8}, []),
        ({"shards": 8}, [300]),
        ({"shards": 2}, range(100, 18_000, 100)),
        ({"shards": 2, "item_updates": "frozen"}, []),
    ],
    ids=["one shard", "eight shards", "after a tiny segment", "small batches", "frozen"],
)
@pytest.mark.long
def test_tastes_for_unseen_items_are_learnt(config, cuts):
    means, users, items = tastes(rank=3)
    run = blank_run(**config)

    teach(run, users, items, means[users, items], list(cuts))

    assert share_of_best(run, means, users, items) > 0.8  # Item means give 0.3.


def test_visitors_who_come_once_do_not_hold_the_items_back():
    means, users, items = tastes(rank=3)
    rng, count = np.random.default_rng(2), 2 * len(users)
    their_items, order = rng.integers(ITEMS, size=count), rng.permutation(len(users) + count)
    rewards = np.append(means[users, items], means[rng.integers(USERS, size=count), their_items])
    run = blank_run()

    teach(run, np.append(users, USERS + np.arange(count))[order], np.append(items, their_items)[order], rewards[order])

    assert share_of_best(run, means, users, items) > 0.8


def test_a_user_who_came_before_the_items_were_known_is_ranked_by_what_is_known_now():
    means, users, items = tastes(rank=3)
    by_user = np.argsort(users, kind="stable")
    run = blank_run()

    teach(run, users[by_user], items[by_user], means[users, items][by_user])

    guesses = [scores_of(run, user, range(ITEMS), CONTEXT, explore=False)[0] for user in range(10)]
    assert np.corrcoef(np.ravel(guesses), means[:10].ravel())[0, 1] > 0.8


def test_where_there_are_no_tastes_hidden_features_do_no_harm():
    means, users, items = tastes(rank=0)
    run = blank_run()

    teach(run, users, items, means[users, items])

    assert share_of_best(run, means, users, items) > 0.95


def test_people_seen_once_long_ago_follow_everyone_from_sport_to_politics():
    rng, early, late = np.random.default_rng(3), 2_000, 12_000
    features = np.zeros((ITEMS + 2, FEATURES))
    features[:, 1] = is_politics = np.arange(ITEMS + 2) % 2
    shown = np.append(rng.integers(10, size=early), 10 + rng.integers(ITEMS - 10, size=late))
    is_liked = is_politics[shown] == (np.arange(early + late) >= early)
    clicks = rng.random(early + late) < np.where(is_liked, 0.3, 0.05)
    run = start(NAME, make_items(features), SHAPE)

    run.feed(make_events(np.arange(early + late), shown[:, None], reward=clicks))

    new_stories = np.array([scores_of(run, user, [ITEMS, ITEMS + 1], CONTEXT)[0] for user in range(0, early, 10)])
    assert np.mean(new_stories[:, 1] > new_stories[:, 0]) > 0.95


@pytest.mark.parametrize(
    "config",
    [{}, {"shards": 3, "window": 500}, {"shards": 2, "item_updates": "frozen"}, {"half_life_hours": 3, "window": 500}],
    ids=["one shard", "merged", "frozen", "forgetting"],
)
def test_an_items_sums_hold_each_users_latest_term_and_no_earlier_one(config):
    means, _, _ = tastes(rank=3)
    rng, count = np.random.default_rng(4), 5_000
    users, items = rng.integers(40, size=count), rng.integers(ITEMS, size=count)
    run = blank_run(**config)
    events = make_events(users, items[:, None], reward=means[users, items])
    run.feed(replace(events, time=np.arange(count) * HOUR // 500))

    learner = run.learner(LABEL)
    records, people = learner.items.records, learner.users[:40]
    learner.fade_users(np.arange(40, dtype=np.uint32), learner.shared.records["clock"][0])
    expected = {key: np.zeros((10, 10)) for key in records["key"]}
    for user in people.view(np.recarray):
        for entry in range(int(user.length)):
            with np.errstate(over="ignore"):
                theta = user.taught[mix(int(user.fold_salt), int(user.recalled[entry]) % 2**64) % 4][2 + FEATURES :][
                    :10
                ]
            weight = user.counts[entry] / (1 + user.counts[entry] / user.taught_penalty)
            expected[user.recalled[entry]] += weight * np.outer(theta, theta)
    np.testing.assert_allclose(as_square(records["taste_gram"], 12)[:, :10, :10], list(expected.values()), atol=1e-9)


@pytest.mark.parametrize(
    ("item_features", "numbers"), [(1, 485), (2, 486), (3, 487), (4, 488), (6, 658), (8, 660), (25, 1_676)]
)
def test_a_user_is_no_larger_than_in_format_version_4(item_features, numbers):
    assert Records.of(PooledHLinUCB(), Shape(item_features, 6)).user.itemsize <= 8 * numbers
