import sys

import pytest

from tests.slow.processes import ROOT, output_of

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("engine", ["auto", "spark"])
def test_the_demo_ends_with_an_a_b_report_that_the_learner_wins(engine, tmp_path):
    demo = output_of(sys.executable, ROOT / "examples" / "live_demo.py", tmp_path, "--engine", engine)

    assert demo.returncode == 0, demo.stderr
    assert "A/B test main: hlinucb-pooled beats control" in demo.stdout
