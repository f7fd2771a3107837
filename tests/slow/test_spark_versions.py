"""Each supported Spark, in an environment of its own, gives the same tables to the bit."""

import json
import subprocess
import sys

import pandas as pd
import pytest

import banditlib
from tests.live.traffic import drop_file, split_rewards, visits
from tests.logs import assert_same_tables, stored
from tests.slow.processes import BIN, ROOT

pytestmark = pytest.mark.sparks

VERSIONS = ("4.0.5", "4.1.4", "4.2.0")


def make_input(folder, broker):
    banditlib.generate(folder / "days", 60_000, days=2)
    table = pd.DataFrame(visits(3_000)).sample(frac=1, random_state=0)  # Out of order, so that it is shuffled.
    table.to_parquet(folder / "table.parquet", index=False)
    table.assign(candidates=table["candidates"].map(json.dumps)).to_csv(folder / "table.csv", index=False)
    impressions, clicks = split_rewards(visits(400))
    drop_file(folder / "rewards", "all.jsonl", [*clicks, "bad"])
    for first in (50, 0):
        drop_file(folder / "stream", f"{first}.jsonl", visits(50, first=first))
    topic = broker.create_topic()
    broker.send(topic, impressions)
    (folder / "topic").write_text(topic)


def test_the_main_jobs_give_the_same_tables(s3, bucket, broker, tmp_path, monkeypatch):
    def call(*command):
        return subprocess.run(command, cwd=tmp_path, check=True, stdout=subprocess.PIPE, text=True).stdout

    make_input(tmp_path, broker)
    for name in ("PYSPARK_PYTHON", "SPARK_HOME", "PYTHONPATH"):
        monkeypatch.delenv(name, raising=False)
    for version in VERSIONS:
        python, out = f"env-{version}/bin/python", tmp_path / version
        call(BIN / "uv", "venv", "--python", sys.executable, f"env-{version}")
        call(
            BIN / "uv",
            "pip",
            "install",
            "--system-certs",
            "--python",
            python,
            "--editable",
            ROOT,
            f"pyspark=={version}",
        )
        printed = call(python, ROOT / "tests/slow/main_jobs.py", tmp_path, out, f"{bucket}/{version}", broker.address)
        assert printed.split()[-1] == version

        first = tmp_path / VERSIONS[0]
        for name in ("days", "table", "frame", "live", "stream"):
            assert_same_tables(out / name, first / name)
            assert stored(out / name, "segments")["checksum"].equals(stored(first / name, "segments")["checksum"])
        assert_same_tables(f"{bucket}/{version}/live", first / "live")
        assert (out / "scores.json").read_text() == (first / "scores.json").read_text()
    assert len(json.loads((first / "scores.json").read_text())) == 400  # A drain also learns the last wait.
