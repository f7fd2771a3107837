import gzip
import os
import subprocess
import sys

import pandas as pd
import pytest

import banditlib
from banditlib.commands import choice
from banditlib.commands.sizing import holds_more_than
from banditlib.config import load_config
from banditlib.jobs.inputs import Inputs
from tests.readers.test_table import clicks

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


def test_learn_is_never_embedded(tmp_path):
    with pytest.raises(banditlib.BanditError, match="learn needs Spark"):
        banditlib.learn({"engine": "embedded", "live": {"impressions": {"folder": "in"}}}, tmp_path)


@pytest.mark.parametrize("kind", ["csv", "gzip", "gzip members", "parquet folder", "frames", "log"])
def test_the_size_is_guessed_within_a_fifth(tmp_path, kind):
    given, text = tmp_path / "clicks", ROWS.to_csv().encode()
    if kind == "csv":
        given.write_bytes(text)
    elif kind.startswith("gzip"):
        step = 50_000 if kind == "gzip members" else len(text)
        given.write_bytes(b"".join(gzip.compress(text[at : at + step]) for at in range(0, len(text), step)))
    elif kind == "parquet folder":
        ROWS.to_parquet(given, partition_cols=["device"])
    elif kind == "log":
        banditlib.ingest(ROWS, given, engine="embedded")
    inputs = Inputs([ROWS[:5], ROWS[5:]] if kind == "frames" else given, None, None)
    assert (holds_more_than(inputs, 16_000), holds_more_than(inputs, 24_000)) == (True, False)


def test_the_command_needs_neither_java_nor_pyspark_and_says_which_engine_it_picked(tmp_path):
    pd.DataFrame(ROWS[:300]).to_csv(tmp_path / "clicks.csv")
    script = "import sys; sys.modules['pyspark'] = None; from banditlib.cli import main; sys.exit(main())"
    command = [sys.executable, "-c", script, "replay", tmp_path / "clicks.csv", "--out", tmp_path / "run"]
    no_java = os.environ | {"PATH": "", "JAVA_HOME": ""}
    done = subprocess.run([*command, "--policy", "random"], env=no_java, capture_output=True, text=True, check=True)
    assert done.stderr.startswith("Using the embedded engine")
    assert "\n300 events, 0 rejected" in done.stdout
