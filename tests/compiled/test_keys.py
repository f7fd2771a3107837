import numpy as np
import pytest

from banditlib.compiled.keys import first_not_below


@pytest.mark.parametrize("count", [0, 1, 2, 7, 8, 33])
def test_a_search_from_any_start_ends_where_numpys_does(count):
    stored = np.sort(np.random.default_rng(count).integers(20, size=count))
    for start in range(count + 1):
        found = [first_not_below(stored, key, start) for key in range(-1, 22)]
        assert found == (start + np.searchsorted(stored[start:], range(-1, 22))).tolist()
