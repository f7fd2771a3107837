"""Running one policy, and asking it for scores."""

from dataclasses import replace

import numpy as np
import pyarrow as pa

from banditlib.compiled.jit import specialise
from banditlib.compiled.lanes import LANES
from banditlib.core.times import DAY
from banditlib.learning.learner import Saved
from banditlib.learning.worker import Worker
from banditlib.policies.base import Event, Policy
from tests.worlds import local_run, random_world

LABEL = "policy"
# Settings under which a few hundred events reach every phase of a policy.
SMALL = {
    "als-greedy": {"epsilon_scale": 20},
    "explore-commit": {"explore_updates": 150},
    "pts": {"particles": 4, "factors": 3, "noise_variance": 0.1},
}
EVENTS_PER_DAY = 40

score, recall_user = Policy.score, Policy.recall_user  # `specialise` binds these names.


def start(name, items, settings=None, **config):
    return local_run(items, {LABEL: {"type": name} | SMALL.get(name, {}) | (settings or {})}, **config)


def world(seed, first_day=0, **sizes):
    """A random world whose events span days."""
    items, events = random_world(seed, **sizes)
    return items, replace(events, time=first_day * DAY + events.position * (DAY // EVENTS_PER_DAY))


def pool_of(events, position):
    return events.pool_items[events.pool_offsets[position] : events.pool_offsets[position + 1]]


def _score_rows(settings, shared, users, known, candidates, event, scores):
    recall_user(settings[0], shared[0], users[0], known)
    return score(settings[0], shared[0], users[0], known.items, candidates, event, scores)


def scores_of(run, user, candidates, context, time=0, key=0, explore=True):
    """The scores of these rows of the items, and the chance of a uniform choice."""
    learner = run.learner(LABEL)
    settings, shared, items = learner._settings, learner.shared.records, learner.items.records
    layout = repr((type(learner.policy), settings.dtype, shared.dtype, learner.users.dtype, items.dtype))
    kind = type(learner.policy)
    score_rows = specialise(_score_rows, layout, score=kind.score, recall_user=kind.recall_user)
    offers = np.zeros(len(candidates) * run.worker.plan.shape.candidate_features, np.float32)
    event = Event(np.array(context, np.float32), int(time), int(key), explore, offers)
    scores, row = np.empty(len(candidates) + 2 * LANES), run.worker.user_rows[str(user)]
    epsilon = score_rows(
        settings, shared, learner.users[[row]], learner._known, np.array(candidates, np.uint32), event, scores
    )
    return scores[: len(candidates)], epsilon


def state_of(run):
    """Every number that the run keeps, as bytes by record."""
    users, items = run.users(LABEL), run.items(LABEL)
    return (
        {name: record.tobytes() for name, record in users.items()},
        {name: record.tobytes() for name, record in items.items()},
        run.learner(LABEL).shared.records.tobytes(),
    )


def restart(run, items):
    """Give the run a new worker that knows only what a commit stores. `items` may have grown and changed order."""
    old, learner = run.worker, run.learner(LABEL)
    changed = np.flatnonzero(learner.item_changed_in >= 0)
    rows = np.array([items.ids.index(old.items.ids[row]).as_py() for row in changed])
    saved = Saved(rows, learner.items.records[changed].tobytes(), learner.shared.records.tobytes())
    users = dict(reversed(run.users(LABEL).items()))
    run.worker, run._items = Worker(old.plan, items, old.shards, saved={LABEL: saved}), items
    for row, record in zip(run.worker.rows_of(pa.array(list(users))), users.values(), strict=True):
        run.learner(LABEL).users[row] = record
