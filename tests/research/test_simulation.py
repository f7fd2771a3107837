import numpy as np
import pytest

from banditlib.learning.local import LocalRun
from banditlib.research.simulation import Simulation
from banditlib.research.trials import plan_trials, run_trial
from tests.research.trials import small_simulation


def test_features_are_orthogonal_and_the_chosen_components_are_hidden():
    whole, top, bottom = (
        Simulation(events=500, observed=25 - hidden, hidden=hidden, hide=hide).build(3)
        for hidden, hide in [(0, "top"), (5, "top"), (5, "bottom")]
    )

    features = whole[0].features
    gram = features.T @ features
    np.testing.assert_allclose(gram, np.diag(np.sort(np.diag(gram))[::-1]), atol=1e-9)
    assert np.linalg.norm(features, axis=1).max() == pytest.approx(1)
    np.testing.assert_array_equal(top[0].features, features[:, 5:])
    np.testing.assert_array_equal(bottom[0].features, features[:, :20])
    np.testing.assert_array_equal(top[1].payoffs, bottom[1].payoffs)


def test_pools_are_uniform_and_without_repeats():
    _, events = Simulation(events=5_000, items=12, pool_size=9, observed=2, hidden=1).build(0)

    assert (np.diff(np.sort(events.pool_items.reshape(-1, 9))) > 0).all()
    np.testing.assert_allclose(np.bincount(events.pool_items) / 5_000, 9 / 12, atol=0.02)


def test_regret_is_the_engines_whatever_the_order_of_the_policies():
    trial = plan_trials(small_simulation(reference="random"))[1]
    items, events = trial.dataset.build(1)
    run = LocalRun(trial.config, items)
    run.feed(events)
    regret = run.metrics.to_pandas().groupby("policy")["regret"].sum()

    rows = run_trial(trial, None)

    found = {(row["policy"], row["metric"]): row["value"] for row in rows.results}
    assert found["linucb", "regret"] == pytest.approx(regret["linucb"])
    assert found["linucb", "relative"] == pytest.approx(regret["linucb"] / regret["random"])
    assert (rows.curves[-1]["x"], rows.curves[-1]["value"]) == (2_000, found["random", "regret"])
    assert run_trial(trial, None, backwards=True) == rows
