import json
from typing import ClassVar

import numpy as np
import pytest

from banditlib.policies.hlinucb import HLinUCB
from tests.worlds import DATA, local_run, make_events, make_items

VECTORS = json.loads((DATA / "hlinucb.json").read_text())


class GivenStart(HLinUCB):
    name: ClassVar[str] = "given-start"

    def start_items(self, items, keys):
        super().start_items(items, keys)
        items["hidden"] = VECTORS["hidden_start"]


@pytest.mark.parametrize("case", VECTORS["cases"], ids=lambda case: f"{case['item_step_theta']}-{case['shards']}")
def test_choices_and_final_state_match_the_vectors(case):
    settings = {key: VECTORS[key] for key in ("lambda_user", "lambda_item", "alpha_user", "alpha_item")}
    settings |= {"type": f"{__name__}:GivenStart", "hidden": 2, "item_step_theta": case["item_step_theta"]}
    settings |= {"max_user_norm": 1e9, "max_item_norm": 1e9}
    users, pools, rewards = ([event[key] for event in VECTORS["events"]] for key in ("user", "pool", "rewards"))
    run = local_run(make_items(VECTORS["item_features"]), {"h": settings}, shards=case["shards"], window=case["window"])

    places = run.feed(make_events(users, pools, payoffs=rewards)).choice["h"]

    assert [pool[place] for pool, place in zip(pools, places, strict=True)] == case["choices"]
    theta = [record["theta"] for _, record in sorted(run.users("h").items())]
    np.testing.assert_allclose(theta, case["theta"], rtol=0, atol=1e-9)
    np.testing.assert_allclose(run.learner("h").items.records["hidden"], case["hidden"], rtol=0, atol=1e-9)
