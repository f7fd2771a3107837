"""The package works outside the checkout with no further set-up."""

import json
import subprocess
import sys

import pytest

from tests.slow.processes import BIN, ROOT

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_generate_and_replay(source, tmp_path, monkeypatch):
    def call(*command):
        return subprocess.run(command, cwd=tmp_path, check=True, stdout=subprocess.PIPE, text=True).stdout

    package = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        call("git", "clone", "--quiet", ROOT, "clone")
        call(BIN / "uv", "build", "--system-certs", "--wheel", "--out-dir", "dist", "clone")
        (package,) = (tmp_path / "dist").glob("*.whl")
    call(BIN / "uv", "venv", "--python", sys.executable, "env")
    call(BIN / "uv", "pip", "install", "--system-certs", "--python", "env/bin/python", package)
    for name in ("PYSPARK_PYTHON", "SPARK_HOME", "PYTHONPATH"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))

    call("env/bin/banditlib", "generate", "log", "--events", "5000")
    for engine in ("embedded", "spark"):
        call("env/bin/banditlib", "replay", "log", "--out", engine, "--engine", engine)
        assert json.loads(call("env/bin/banditlib", "report", engine, "--json"))["events"] == 5000
