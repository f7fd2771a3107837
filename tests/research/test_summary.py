import pytest

from banditlib.core.errors import BanditError
from banditlib.research.summary import is_experiment, mean_interval, render, summarise
from tests.research.trials import small_simulation, summary_of


def test_the_interval_is_students_and_needs_two_values():
    assert mean_interval([1.0, None, 2.0, 3.0]) == pytest.approx(
        {"mean": 2, "low": -0.48414, "high": 4.48414}, abs=1e-5
    )
    assert mean_interval([1.0]) == {"mean": 1.0, "low": None, "high": None}
    assert mean_interval([None]) == {"mean": None, "low": None, "high": None}


def test_the_main_study_has_plain_names_and_sweeps_name_their_settings():
    study = {"title": "Widths", "max_seeds": 1, "window": [50], "policies": {"linucb": {"alpha": [0, 1]}}}

    summary = summary_of(small_simulation(studies={"widths": study}))

    linucb, random = summary["policies"]["linucb"], summary["policies"]["random"]
    assert (summary["events"], summary["seeds"]) == (2_000, [0, 1, 2])
    assert linucb["low"] < linucb["regret"] < linucb["high"] < random["regret"]
    assert list(summary["studies"]["widths"]["policies"]) == ["linucb[window=50,alpha=0]", "linucb[window=50,alpha=1]"]
    text = render(summary)
    assert f"{random['regret']:,.0f} [{random['low']:,.0f}, {random['high']:,.0f}]" in text
    assert "Widths\nsynthetic" in text


def test_an_empty_folder_is_no_experiment(tmp_path):
    assert not is_experiment(tmp_path)
    with pytest.raises(BanditError, match="holds no results"):
        summarise(tmp_path)
