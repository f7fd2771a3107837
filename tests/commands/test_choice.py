import pytest

import banditlib
from banditlib import choice
from banditlib.config import load_config
from banditlib.ingestion.inputs import Inputs
from tests.formats.test_table import clicks

ROWS = clicks(20_000)


@pytest.fixture
def choose(tmp_path, monkeypatch, caplog):
    """The sentence that says which engine a command picks, in a process without Spark."""
    monkeypatch.setattr(choice, "_spark_is_running", lambda: False)
    ROWS[:10].to_csv(tmp_path / "a.csv")

    def sentence(inputs=tmp_path / "a.csv", out="/out", master=None, follow=False, items=None, **settings):
        with caplog.at_level("INFO", "banditlib"):
            engine = choice.choose_engine(load_config(settings), Inputs(inputs, None, items), out, master, follow)
        assert engine in caplog.messages[-1].lower()
        return caplog.messages[-1]

    return sentence


def test_small_local_input_runs_embedded(choose, monkeypatch):
    assert choose().startswith("Using the embedded engine, because the input is local")
    assert choose(ROWS).startswith("Using the embedded engine")
    assert choose(engine="spark") == "Using the Spark engine, as asked"
    monkeypatch.setattr(choice, "EMBEDDED_EVENTS", 9)
    assert choose() == "Using the Spark engine, because the input seems to hold over 9 events"
    assert choose(engine="embedded") == "Using the embedded engine, as asked"


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ({"follow": True}, "--follow needs Spark"),
        ({"master": "local[1]"}, "--master names a Spark master"),
        ({"inputs": "hdfs://cluster/in"}, "hdfs://cluster/in is not on the local"),
        ({"items": "hdfs://cluster/items.csv"}, "hdfs://cluster/items.csv is not on the local"),
        ({"out": "hdfs://cluster/out"}, "hdfs://cluster/out is not on the local"),
        ({"start_from": "hdfs://cluster/run"}, "hdfs://cluster/run is not on the local"),
    ],
)
def test_what_needs_spark_gets_it_or_is_refused(choose, arguments, reason):
    assert choose(**arguments).startswith(f"Using the Spark engine, because {reason}")
    with pytest.raises(banditlib.BanditError, match=f"cannot be used, because {reason}"):
        choose(engine="embedded", **arguments)


def test_a_running_session_is_used(spark, tmp_path):
    assert choice.choose_engine(load_config(), Inputs(ROWS, None, None), str(tmp_path), None) == "spark"
    with pytest.raises(banditlib.BanditError, match="a Spark DataFrame was given"):
        banditlib.replay(spark.range(1), engine="embedded")


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ({"kafka": "127.0.0.1:1", "topic": "t"}, "a source is Kafka"),
        ({"delta": "table"}, "a source is a Delta table"),
        ({"folder": "s3a://bucket/in"}, "is not on the local file system"),
        ({"folder": "in", "options": {"pathGlobFilter": "*.json"}}, "has options for Spark's reader"),
    ],
)
def test_learn_is_embedded_only_for_local_folders(tmp_path, source, cause):
    with pytest.raises(banditlib.BanditError, match=cause):
        banditlib.learn({"engine": "embedded", "live": {"impressions": source}}, tmp_path)
