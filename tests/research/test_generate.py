import numpy as np
import pyarrow.parquet as pq
import pytest

import banditlib
from banditlib.config import load_config
from banditlib.core.events import Events
from banditlib.formats.lines import open_bytes
from banditlib.research.generator import truth_path, write_world
from banditlib.research.world import World
from tests.logs import only, parse, plain, replay_in_process


def read(path):
    with open_bytes(path) as stream:
        return Events.concatenate(only(Events, parse(stream.read())))


def test_the_text_holds_the_world_whether_or_not_pools_are_shuffled(tmp_path):
    world = World(2001, 2, seed=3)
    for shuffled in (False, True):
        files = write_world(world, tmp_path / str(shuffled), shuffled)
        for day, file in enumerate(files):
            events, truth = world.day(day)
            assert plain(read(file)) == plain(events)
            np.testing.assert_allclose(pq.read_table(truth_path(file))["shown"], truth, rtol=1e-6)
        assert sum(len(read(file)) for file in files) == 2001


def test_a_seed_gives_the_same_bytes(tmp_path):
    logs = [
        banditlib.generate(tmp_path / name, 500, seed=seed)[0].read_bytes()
        for name, seed in zip("abc", (1, 1, 2), strict=True)
    ]
    assert logs[0] == logs[1] != logs[2]


def test_the_log_has_the_shape_of_r6a():
    world = World(200_000, 2, seed=0)
    events, truth = world.day(1)
    assert 0.03 < events.reward.mean() < 0.042
    assert events.reward.mean() == pytest.approx(truth.mean(), abs=0.002)
    assert set(np.diff(events.pool_offsets)) <= set(range(19, 26))
    assert len(np.unique(world.items.features, axis=0)) < 0.7 * len(world.items.ids)
    assert len(set(events.pool_items) - set(world.day(0)[0].pool_items)) > 15


def test_hidden_features_beat_linucb_and_random_is_at_one(tmp_path):
    files = banditlib.generate(tmp_path, 600_000, seed=0)
    _, (choices,) = replay_in_process(files, load_config({"clusters": 20}, policies=["hlinucb", "linucb", "random"]))
    truth = pq.read_table(truth_path(files[0]))["shown"].to_numpy()
    ratio = {name: np.average(truth, weights=weight) / truth.mean() for name, weight in choices.weight.items()}
    assert ratio["hlinucb"] > ratio["linucb"] > 1.05
    assert ratio["random"] == pytest.approx(1, abs=0.02)


def test_a_folder_with_a_longer_log_is_refused(tmp_path):
    banditlib.generate(tmp_path, 10, days=2)
    with pytest.raises(banditlib.BanditError, match="belongs to another synthetic log"):
        banditlib.generate(tmp_path, 10, days=1)


@pytest.mark.parametrize("arguments", [{"events": 0}, {"events": 5, "days": 6}, {"events": 5, "seed": -1}])
def test_impossible_sizes_are_refused(tmp_path, arguments):
    with pytest.raises(banditlib.BanditError, match="must be"):
        banditlib.generate(tmp_path, **arguments)
