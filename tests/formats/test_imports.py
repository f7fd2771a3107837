import subprocess
import sys

import pytest


@pytest.mark.parametrize(
    ("modules", "unwanted"),
    [
        ("banditlib.core.messages", {"numba"}),
        (
            "banditlib.formats.messages.parser, banditlib.formats.yahoo.reader",
            {"banditlib.store", "pyspark", "sklearn"},
        ),
    ],
)
def test_readers_load_only_what_they_need(modules, unwanted):
    code = f"import sys, {modules}; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not unwanted & set(loaded)
