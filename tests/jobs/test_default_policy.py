"""What the default policy needs of whole commands: calibration, recorded sizes, and notices."""

import json

import numpy as np
import pandas as pd
import pytest

import banditlib
from tests.logs import assert_same_tables, stored

pytestmark = pytest.mark.long  # It compiles the policy for wide features.

NAME = "hlinucb-pooled"
TABLE = {"table": {"user_features": ["hour", "taste"]}}
ITEMS = pd.DataFrame({"item_id": list("abcd"), "text": list(np.random.default_rng(0).normal(size=(4, 600)))})


def day(number, count=3_000):
    """The best item depends on the hour, and the users' embeddings are noise."""
    rng = np.random.default_rng(number)
    hours, shown = rng.integers(24, size=count), rng.integers(4, size=count)
    return pd.DataFrame(
        {
            "timestamp": pd.date_range(f"2024-03-{number + 1:02}", periods=count, freq="s"),
            "user_id": rng.integers(50, size=count).astype(str),
            "item_id": ITEMS["item_id"].to_numpy()[shown],
            "reward": (hours // 6 == shown).astype(float),
            "hour": hours,
            "taste": list(rng.normal(size=(count, 400)).astype(np.float32)),
        }
    )


def replay(days, out, **settings):
    return banditlib.replay(days, out, items=ITEMS, config=TABLE | {"engine": "embedded"} | settings)


def recorded_settings(run):
    return json.loads(stored(run.path, "progress")["settings"][0].as_py())["policies"][NAME]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return replay([day(0), day(1)], tmp_path_factory.mktemp("run"))


def test_the_hour_is_served_beside_wide_embeddings_to_known_and_new_users(run):
    model = banditlib.load_model(run.path, exploration=0)
    for user in ("7", "a newcomer"):
        served = [model.rank(user, list("abcd"), features={"hour": hour, "taste": None}) for hour in (2, 9, 15, 21)]
        assert [decision.items[0] for decision in served] == list("abcd")
    assert stored(run.path, "user_state")["state"].to_pandas().map(len).max() < 16_000


def test_tasks_engines_and_commits_change_no_bit(run, engine, tmp_path):
    replay([day(0)], tmp_path, tasks=2, engine=engine)
    replay([day(0), day(1)], tmp_path, tasks=2, engine=engine)
    assert_same_tables(tmp_path, run.path)


def test_sizes_are_recorded_and_a_run_that_starts_from_it_keeps_them(run, tmp_path):
    more = pd.concat([ITEMS.assign(item_id=ITEMS["item_id"] + str(copy)) for copy in range(70)] + [ITEMS])
    config = TABLE | {"start_from": run.path, "engine": "embedded"}

    later = banditlib.replay(day(2, count=50), tmp_path, items=more, config=config)

    assert recorded_settings(run)["landmarks"] == 64
    assert recorded_settings(later) == recorded_settings(run)


def test_the_report_counts_clipped_rewards_once_and_estimates_with_their_true_values(tmp_path):
    first = day(0, count=500)
    first.loc[300, "reward"] = 1e9
    replay([first], tmp_path, learn_from="all")

    report = banditlib.report(replay([first, day(1, count=500)], tmp_path, learn_from="all"))

    (warning,) = [warning for warning in report["warnings"] if "clipped" in warning]
    assert warning.endswith(f"{NAME} (seen 1 time).")
    assert banditlib.open_run(tmp_path).progress["logged_reward"].sum() > 1e9
