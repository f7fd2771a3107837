"""Events for the check of propensities."""

import numpy as np
import pyarrow as pa

from banditlib.core.encoding import Encoding
from banditlib.core.events import Events
from banditlib.core.notices import Notice
from banditlib.formats.propensities.check import check_propensities

_ITEMS, _USERS, _BATCH = 10, 300, 100


def fails_the_check(events):
    encoding = Encoding(item_features=1, user_features=events.context.shape[1])
    return any(isinstance(record, Notice) for record in check_propensities(events, encoding))


def adaptive_log(seed, count=30_000, excess=0.0):
    """A logger that learns what each half of its users likes, explores little, and rounds its propensities.

    It gives its favourite at most 0.6. With an `excess` it shows that so much more often than it claims.
    """
    rng = np.random.default_rng(seed)
    rates, users = rng.uniform(0, 0.2, (2, _ITEMS)), rng.integers(_USERS, size=count)
    clicks, misses = np.ones((2, 2, _ITEMS))
    shown, propensity, reward = np.zeros(count, np.int32), np.zeros(count), np.zeros(count)
    for rows in np.split(np.arange(count), count // _BATCH):
        half = users[rows] % 2
        draws = rng.beta(clicks, misses)
        is_favourite = (draws == draws.max(axis=1, keepdims=True))[half]
        claimed, true = (np.where(is_favourite, top, (1 - top) / (_ITEMS - 1)) for top in (0.6, 0.6 * (1 + excess)))
        shown[rows] = (true.cumsum(axis=1)[:, :-1] < rng.random((_BATCH, 1))).sum(axis=1)
        propensity[rows] = claimed[np.arange(_BATCH), shown[rows]].round(3)
        reward[rows] = rng.random(_BATCH) < rates[half, shown[rows]]
        np.add.at(clicks, (half, shown[rows]), reward[rows])
        np.add.at(misses, (half, shown[rows]), 1 - reward[rows])
    return Events(
        position=np.arange(count),
        time=np.arange(count),
        user=users.astype(np.int32),
        pool=np.zeros(count, np.int32),
        shown=shown,
        reward=reward,
        propensity=propensity,
        context=np.column_stack([np.ones(count), users % 2, rng.normal(size=count)]).astype(np.float32),
        user_ids=pa.array(map(str, range(_USERS))),
        item_ids=pa.array(map(str, range(_ITEMS))),
        pool_offsets=np.array([0, _ITEMS]),
        pool_items=np.arange(_ITEMS, dtype=np.int32),
    )
