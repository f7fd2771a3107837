import sys

import numpy as np
import pytest

from banditlib.formats.clusters import by_feature, fit_centres, nearest_centre, nearest_centres


@pytest.mark.parametrize("width", [1, 6, 20])
@pytest.mark.parametrize(("scale", "shift"), [(1, 0), (1, 300), (1e-25, 0), (1e25, 0)])
def test_nearest_centre_matches_a_plain_search_even_between_two(width, scale, shift):
    rng = np.random.default_rng(0)
    centres = scale * rng.random((37, width)) + shift
    halfway = (centres[:, None] + centres).reshape(-1, width) / 2
    users = np.concatenate([scale * rng.random((1000, width)) + shift, halfway]).astype(np.float32)
    expected = ((users[:, None] - centres) ** 2).cumsum(axis=2)[:, :, -1].argmin(axis=1)
    assert nearest_centres(users, centres).tolist() == expected.tolist()
    assert [nearest_centre(user, by_feature(centres)) for user in users] == expected.tolist()


def test_fewer_distinct_users_than_clusters_get_one_each_largest_first():
    users = np.array([[0, 1]] + [[1, 0]] * 3 + [[2, 2]] * 2, np.float32)
    assert fit_centres(users, 160).tolist() == [[1, 0], [2, 2], [0, 1]]


def test_scikit_learn_is_not_imported_unless_there_is_something_to_fit(monkeypatch):
    monkeypatch.setitem(sys.modules, "sklearn.cluster", None)
    users = np.eye(3, dtype=np.float32)
    assert len(fit_centres(users, 3)) == 3
    with pytest.raises(ImportError):
        fit_centres(users, 2)


def test_separate_groups_are_found():
    rng = np.random.default_rng(1)
    users = np.concatenate([rng.normal(5, 0.1, (100, 2)), rng.normal(0, 0.1, (300, 2))]).astype(np.float32)
    np.testing.assert_allclose(fit_centres(users, 2), [[0, 0], [5, 5]], atol=0.05)
