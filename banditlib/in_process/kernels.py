"""One decision and one lesson, by the kernels that serving and the loop call."""

from typing import Any

from banditlib.learning.loop import EventRecords, count_update
from banditlib.policies.base import Event, Policy
from banditlib.policies.recall import Known
from banditlib.serving.kernels import decide, score_into

# `specialise` binds these names to one policy's kernels.
score = Policy.score
recall_user = Policy.recall_user
update = Policy.update
revise = Policy.revise


def rank_one(arrays: Any, user_row: int, pool: Any, visit: Any, exploration: float, figures: Any, places: Any) -> float:
    """`arrays` are those of `Memory`, and `visit` has the context, the time, the key and the offers."""
    settings, shared, users, items, keys, rows, found = arrays
    context, time, key, offers = visit
    model = EventRecords(settings[0], shared[0], users[user_row], items)
    recall_user(model.settings, model.shared, model.user, Known(items, keys, rows, found))
    epsilon = score_into(score, model, pool, Event(context, time, key, True, offers), figures, 0)
    return decide(figures, max(exploration, epsilon), key, places)


def learn_one(arrays: Any, user_row: int, item_row: int, visit: Any, reward: float) -> None:
    settings_rows, shared_rows, users, items, keys, rows, found = arrays
    context, time, key, offers = visit
    settings, shared, user, item = settings_rows[0], shared_rows[0], users[user_row], items[item_row]
    known = Known(items, keys, rows, found)
    recall_user(settings, shared, user, known)
    count_update(shared, user, item)
    update(settings, shared, user, item, Event(context, time, key, True, offers), reward)
    revise(settings, shared, user, known, 0)
