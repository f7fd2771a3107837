import numpy as np
import pytest

from tests.worlds import local_run, random_world


@pytest.mark.parametrize("settings", [{"hidden": 0}, {"start_scale": 0}], ids=str)
def test_without_hidden_features_or_a_start_for_them_it_is_linucb(settings):
    items, events = random_world(1, simulated=True)
    run = local_run(items, {"hlinucb": {"alpha_user": 0.3, "lambda_user": 0.2} | settings, "linucb": {"alpha": 0.3}})

    choices = run.feed(events).choice

    np.testing.assert_array_equal(choices["hlinucb"], choices["linucb"])
    theta, plain = (run.learner(label).users["theta"] for label in run.labels)
    np.testing.assert_allclose(theta[:, : plain.shape[1]], plain, atol=1e-12)
    assert not run.learner("hlinucb").items.records["hidden"].any()
