"""A live batch loads the items that it offers and those that its users recall, and learns as if it had them all."""

import numpy as np
import pytest

import banditlib
from tests.live.traffic import drop_file, impression
from tests.live.versions import state
from tests.logs import stored

BATCHES, USERS = 4, 8


def batch(number):
    """It has five items of its own. In the last batch, one of the users comes alone."""
    rng, pool = np.random.default_rng(number), [f"item-{number}{item}" for item in range(5)]
    users = range(1) if number == BATCHES - 1 else range(USERS)
    if number == 0:
        yield from (impression(f"once {n}", 0, f"once-{n}", f"other-{n}", candidates=[f"other-{n}"]) for n in range(9))
    for visit in range(80):
        shown = {"item": pool[visit % 5], "candidates": pool, "reward": int(rng.random() < 0.4)}
        yield impression(f"{number} {visit}", 100 * number + visit, f"user-{rng.choice(users)}", **shown)


@pytest.mark.parametrize("place", ["local", pytest.param("only Spark can read it", marks=pytest.mark.long)])
def test_small_batches_give_the_state_of_one_replay(request, tmp_path, place):
    for number in range(BATCHES):
        drop_file(tmp_path / "in", f"{number}.jsonl", ({"reward": 0} | message for message in batch(number)))
    config = {"live": {"impressions": {"folder": str(tmp_path / "in"), "max_per_batch": 1}}, "tasks": 2}

    banditlib.learn(
        config, tmp_path / "run" if place == "local" else f"{request.getfixturevalue('remote')}/run", drain=True
    )

    replayed = banditlib.replay(tmp_path / "run", config=config, engine="embedded")
    assert state(replayed.path) == state(tmp_path / "run")
    rows = stored(tmp_path / "run", "item_state").to_pandas()
    rewritten = set(rows.query("segment == segment.max()")["item_id"])
    assert {item[:-1] for item in rewritten} == {f"item-{number}" for number in range(BATCHES)}
