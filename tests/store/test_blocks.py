from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest

from banditlib.core.events import BUCKETS, Events, _order_of
from banditlib.formats.checksum import MODULUS, events_checksum
from banditlib.store.blocks import decode_block, encode_block
from tests.logs import plain
from tests.worlds import random_world


@pytest.fixture(params=["uniform", "clicks", "skewed", "simulated"])
def events(request):
    _, events = random_world(0, users=300, simulated=request.param == "simulated")
    if request.param == "clicks":
        return replace(events, reward=(events.reward > 0).astype(float))
    if request.param == "skewed":
        names = pa.array([f"usér '{number}" for number in range(len(events.user_ids))])
        return replace(events, propensity=np.linspace(0.01, 1, len(events)), user_ids=names, time=-events.time)
    return events


def test_events_survive_being_stored_by_bucket(events):
    parts = [decode_block(*encode_block(part)) for _, part in events.split(BUCKETS)]
    restored = Events.concatenate(parts).in_order()
    assert plain(restored) == plain(events)
    if events.payoffs is not None:
        assert restored.payoffs.reshape(len(events), -1)[restored.pool].ravel().tolist() == events.payoffs.tolist()


def test_the_checksum_ignores_chunking_and_notices_any_change(events):
    whole = events_checksum(events)
    assert sum(events_checksum(part) for _, part in events.split(7)) % MODULUS == whole
    for column in ("time", "reward", "propensity", "context", "shown", "user", "pool_items"):
        values = getattr(events, column).copy()
        values[5] = 0 if np.any(values[5]) else 1
        assert events_checksum(replace(events, **{column: values})) != whole, column


@pytest.mark.parametrize("positions", [[5, 3, 4, 9], [2, 1, 2, 1], [10**9, 0, 7], [-3, -5, 0], []])
def test_the_quick_order_of_positions_is_a_stable_sort(positions):
    positions = np.array(positions, np.int64)
    assert _order_of(positions).tolist() == np.argsort(positions, kind="stable").tolist()
