import pytest

from tests.evaluation.coverage import KINDS, fixed_policy


@pytest.mark.parametrize("kind", [pytest.param(kind, marks=[pytest.mark.long] * (kind != "skewed")) for kind in KINDS])
def test_estimates_are_unbiased_and_intervals_cover_the_truth(kind):
    """A shorter form of the benchmark. With 200 logs, chance alone moves a coverage by ±1.5 points."""
    found = fixed_policy(kind, logs=200, events=10_000)
    assert (found["bias"].abs() < 3.5 * found["bias_error"]).all(), found
    assert found[["ctr", "ratio"]].stack().between(90, 99).all(), found
