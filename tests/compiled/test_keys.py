import numpy as np
import pytest

from banditlib.compiled.keys import first_not_below, numbered


@pytest.mark.parametrize("count", [0, 1, 2, 7, 8, 33])
def test_a_search_from_any_start_ends_where_numpys_does(count):
    stored = np.sort(np.random.default_rng(count).integers(20, size=count))
    for start in range(count + 1):
        found = [first_not_below(stored, key, start) for key in range(-1, 22)]
        assert found == (start + np.searchsorted(stored[start:], range(-1, 22))).tolist()


@pytest.mark.parametrize(("rows", "columns", "values"), [(0, 2, 2), (1, 1, 2), (500, 3, 3), (4_096, 2, 2**62)])
def test_rows_are_numbered_as_a_dictionary_would(rows, columns, values):
    table = np.random.default_rng(rows).integers(-values, values, size=(rows, columns))
    numbers = {}
    expected = [numbers.setdefault(tuple(row), len(numbers)) for row in table.tolist()]
    assert numbered(*table.T).tolist() == expected
