import numpy as np

from banditlib.formats.clusters import fit_centres, nearest_centres


def test_nearest_centre_matches_a_plain_search():
    rng = np.random.default_rng(0)
    users, centres = rng.random((1000, 6), np.float32), rng.random((37, 6))
    expected = ((users[:, None] - centres) ** 2).sum(axis=2).argmin(axis=1)
    assert nearest_centres(users, centres).tolist() == expected.tolist()


def test_fewer_distinct_users_than_clusters_get_one_each_largest_first():
    users = np.array([[0, 1]] + [[1, 0]] * 3 + [[2, 2]] * 2, np.float32)
    assert fit_centres(users, 160).tolist() == [[1, 0], [2, 2], [0, 1]]


def test_separate_groups_are_found():
    rng = np.random.default_rng(1)
    users = np.concatenate([rng.normal(5, 0.1, (100, 2)), rng.normal(0, 0.1, (300, 2))]).astype(np.float32)
    np.testing.assert_allclose(fit_centres(users, 2), [[0, 0], [5, 5]], atol=0.05)
