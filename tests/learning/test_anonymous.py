from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest

from banditlib.core.events import ANONYMOUS
from tests.policies.harness import LABEL, start, world


@pytest.mark.parametrize("name", ["hlinucb", "hlinucb-pooled", "linucb"])
def test_anonymous_visits_are_learnt_as_if_each_had_a_user_of_its_own(name):
    items, events = world(1)
    own_ids = pa.array([f"visitor {number}" for number in range(len(events))])
    one_each = replace(events, user=np.arange(len(events), dtype=np.int32), user_ids=own_ids)
    anonymous = replace(events, user=np.zeros(len(events), np.int32), user_ids=pa.array([ANONYMOUS]))
    one_person = replace(anonymous, user_ids=pa.array(["someone"]))

    weights = [
        start(name, items, shards=1).feed(one).weight[LABEL].tolist() for one in (anonymous, one_each, one_person)
    ]

    assert weights[0] == weights[1] != weights[2]
