import numpy as np
import pytest

from banditlib.core.times import DAY
from tests.policies.harness import scores_of, start
from tests.worlds import FEATURES, make_events, make_items


@pytest.mark.parametrize("item_updates", ["shard-copy", "frozen"])
def test_many_shards_do_not_overshoot_and_publish_only_the_next_day(item_updates):
    count, context = 16_000, np.ones(FEATURES)
    events = make_events(np.arange(count) % 16, [[0]] * count, reward=np.ones(count))
    run = start("sgd-mf", make_items([context]), {"start_scale": 0}, shards=16, window=2_000, item_updates=item_updates)

    run.feed(events)

    assert scores_of(run, 0, [0], context, DAY - 1)[0] == 0.0
    assert scores_of(run, 0, [0], context, DAY)[0] == pytest.approx(1.0, abs=0.05)
