"""Small seeded logs and simulations, built straight in memory."""

from pathlib import Path

import numpy as np
import pyarrow as pa

from banditlib.config import load_config
from banditlib.core.events import Events, Items
from banditlib.learning.local import LocalRun

DATA = Path(__file__).parent / "data"
# One shape for most tests, because each new shape compiles each policy again.
FEATURES = 6


def ids(count):
    return pa.array([str(number) for number in range(count)])


def make_items(features):
    return Items(ids(len(features)), np.asarray(features, float))


def make_events(users, pools, *, shown=None, reward=None, propensity=None, payoffs=None, context=None, time=None):
    """Events from plain lists. Users and items are numbers, and `shown` is a place in the pool."""
    count, sizes = len(users), np.array([len(pool) for pool in pools])
    pool_items = np.concatenate(pools).astype(np.int32)
    return Events(
        position=np.arange(count),
        time=np.arange(count) if time is None else np.asarray(time),
        user=np.asarray(users, np.int32),
        pool=np.arange(count, dtype=np.int32),
        shown=np.zeros(count, np.int32) if shown is None else np.asarray(shown, np.int32),
        reward=np.zeros(count) if reward is None else np.asarray(reward, float),
        propensity=1 / sizes if propensity is None else np.asarray(propensity, float),
        context=np.ones((count, FEATURES), np.float32) if context is None else np.asarray(context, np.float32),
        user_ids=ids(max(users) + 1),
        item_ids=ids(pool_items.max() + 1),
        pool_offsets=np.concatenate([[0], sizes.cumsum()]),
        pool_items=pool_items,
        payoffs=None if payoffs is None else np.concatenate(payoffs).astype(float),
    )


def random_world(seed, count=600, users=5, items=12, pool_size=7, simulated=False):
    """Items, and events whose rewards depend on observed and hidden features."""
    rng = np.random.default_rng(seed)
    vectors = rng.normal(0, 0.4, (items, FEATURES + 2))
    expected = rng.normal(0, 0.4, (users, FEATURES + 2)) @ vectors.T
    user = rng.integers(users, size=count)
    pools = rng.random((count, items)).argsort(axis=1)[:, :pool_size]
    payoffs, noise = expected[user[:, None], pools], rng.normal(0, 0.1, count)
    context = rng.random((users, FEATURES))[user]
    if simulated:
        events = make_events(user, pools, reward=noise, payoffs=payoffs, context=context)
    else:
        shown = rng.integers(pool_size, size=count)
        events = make_events(user, pools, shown=shown, reward=payoffs[np.arange(count), shown] + noise, context=context)
    return make_items(vectors[:, :FEATURES]), events


def local_run(items, policies, score_all=False, **settings):
    """An in-process run of {name: settings}, on one shard unless told otherwise."""
    return LocalRun(load_config({"shards": 1, "policies": policies} | settings), items, score_all)
