import pytest

import banditlib
from banditlib.config import load_config
from banditlib.core.encoding import Encoding
from banditlib.engines.reading import ByteReading
from banditlib.ingestion.base import Parsing, YahooFormat
from banditlib.ingestion.job import Ingester
from banditlib.ingestion.log import LogWriter
from banditlib.ingestion.parts import to_outputs
from banditlib.learning.local import LocalRun
from banditlib.research.summary import is_experiment, summarise
from banditlib.store.listing import Source
from banditlib.store.snapshot import open_table
from tests.logs import stored
from tests.research.trials import small_simulation, summary_of
from tests.worlds import FEATURES, random_world


def test_stored_trials_equal_those_in_process_and_a_rerun_replaces_them(engine, tmp_path):
    finals = {"figure": "finals", "max_seeds": 2, "policies": {"linucb": {"alpha": [0.01, 1]}, "random": {}}}
    file = small_simulation(studies={"sweep": finals | {"x": "alpha"}, "ranking": finals})

    returned = banditlib.experiment(file, tmp_path, engine=engine)

    assert is_experiment(tmp_path)
    assert returned == summarise(tmp_path) == summary_of(file)
    assert sorted(path.name for path in (tmp_path / "figures").iterdir()) == ["main.png", "ranking.png", "sweep.png"]

    banditlib.experiment(file, tmp_path, policies=["random"], overrides={"seed": 5}, engine=engine)

    assert summarise(tmp_path) == summary_of(file, policies=["random"], overrides={"seed": 5})
    assert open_table(str(tmp_path), "curves").count_rows() == 50
    assert [path.name for path in (tmp_path / "figures").iterdir()] == ["main.png"]


def test_a_trials_error_reaches_the_caller_as_it_is_and_nothing_is_written(engine, tmp_path):
    with pytest.raises(banditlib.BanditError, match=r"^the log has 2 day"):
        banditlib.experiment({"dataset": "clicks", "data": {"training_days": 2}}, tmp_path, engine=engine)

    assert not is_experiment(tmp_path)


def test_a_stored_simulation_is_learnt_as_it_is_in_process(runner, engine, tmp_path):
    items, events = random_world(2, count=900, users=9, simulated=True)
    settings = {"shards": 3, "window": 200, "tasks": 2, "policies": {"hlinucb-pooled": {}}}

    class Simulated(YahooFormat):
        def fit(self, sources):
            return Encoding(item_features=FEATURES, user_features=FEATURES)

        def parsing(self, segments, encoding):
            return Parsing([ByteReading(segments[0][0], lambda opener: to_outputs(0, [items, events]))])

    config = load_config(settings)
    log = LogWriter(runner, runner.tables(str(tmp_path / "log")), {"clusters": config.clusters}, config)
    Ingester(Simulated(runner, config), log).add([Source("/simulation", size=1, modified=0)])
    local = LocalRun(config, items)
    local.feed(events)

    banditlib.replay(tmp_path / "log", tmp_path / "run", config=settings, engine=engine)

    assert stored(tmp_path / "run", "metrics").equals(local.metrics)
    for table, key, records in (("user_state", "user_id", local.users), ("item_state", "item_id", local.items)):
        found = {row[key]: row["state"] for row in stored(tmp_path / "run", table).to_pylist()}
        assert found == {id_: record.tobytes() for id_, record in records("hlinucb-pooled").items()}
    with pytest.raises(banditlib.BanditError, match="holds a run or a log"):
        banditlib.experiment(small_simulation(), tmp_path / "run")
