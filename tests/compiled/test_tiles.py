"""The algebra on flat vectors and tiled matrices, against NumPy's."""

import numpy as np
import pytest
from numba import njit

from banditlib.compiled import tiles, vectors
from banditlib.compiled.lanes import lanes


@njit
def symmetric_algebra(rows, vector, diagonal, gram, inverse, product):
    for row in rows:
        tiles.add_outer(gram, row, 0.5)
    tiles.invert(gram, diagonal, inverse, product)
    tiles.multiply(gram, vector, product)
    return tiles.quadratic(gram, vector)


@njit
def rectangular_algebra(matrix, across, down, product, total):
    vectors.dot_rows(product, matrix, across)
    vectors.add_rows(total, matrix, down)
    return vectors.inner(across, matrix)


@pytest.mark.parametrize("side", [4, 8, 20, 108])
def test_tiled_matrices_act_as_squares(side):
    rng = np.random.default_rng(side)
    rows, vector, diagonal = rng.normal(size=(9, side)), rng.normal(size=side), rng.uniform(0.1, 5, side)
    gram, inverse = np.zeros((2, tiles.tiled_size(side)))
    product = np.empty(side)

    quadratic = symmetric_algebra(rows, vector, diagonal, gram, inverse, product)

    square = 0.5 * rows.T @ rows
    np.testing.assert_allclose(tiles.as_square(gram, side), square, atol=1e-12)
    np.testing.assert_allclose(tiles.as_square(inverse, side), np.linalg.inv(square + np.diag(diagonal)), atol=1e-10)
    np.testing.assert_allclose(product, square @ vector)
    assert quadratic == pytest.approx(vector @ square @ vector)


@pytest.mark.parametrize("rows", [1, 4, 7])
@pytest.mark.parametrize("columns", [0, 3, 16, 39])
def test_products_cover_every_remainder_of_the_lanes(rows, columns):
    rng = np.random.default_rng(rows * columns)
    matrix, across, down = rng.normal(size=(rows, columns)), rng.normal(size=columns), rng.normal(size=rows)
    product, total = np.full(rows, np.nan), np.ones(columns)

    first = rectangular_algebra(matrix.ravel(), across, down, product, total)

    np.testing.assert_allclose(product, matrix @ across)
    np.testing.assert_allclose(total, 1 + down @ matrix)
    assert first == pytest.approx(matrix[0] @ across)


@njit
def ridge(rows, vector, diagonal, gram, scratch, solved, doubts):
    for first in range(0, len(rows), 4):
        tiles.add_outers(gram, rows[first : first + 4].ravel(), lanes(0.5, 1.0, 0.0, 2.0))
    tiles.factorise(gram, diagonal)
    tiles.solve(gram, diagonal, vector, solved[0])
    tiles.inverse_diagonal(gram, diagonal, scratch, doubts)
    diagonal[3:] = 0.0
    tiles.solve(gram, diagonal, vector, solved[1])


@pytest.mark.parametrize("side", [4, 8, 20, 108])
def test_one_factor_solves_a_ridge_regression_its_doubts_and_its_first_unknowns_alone(side):
    rng = np.random.default_rng(side)
    rows, vector, diagonal = rng.normal(size=(8, side)), rng.normal(size=side), rng.uniform(0.1, 5, side)
    square = rows.T * np.tile([0.5, 1, 0, 2], 2) @ rows + np.diag(diagonal)
    solved, doubts = np.full((2, side), np.nan), np.empty(side)

    ridge(rows, vector, diagonal, np.zeros(tiles.tiled_size(side)), np.full(4 * side, np.nan), solved, doubts)

    np.testing.assert_allclose(solved[0], np.linalg.solve(square, vector), atol=1e-10)
    np.testing.assert_allclose(doubts, np.linalg.inv(square).diagonal())
    np.testing.assert_allclose(solved[1], [*np.linalg.solve(square[:3, :3], vector[:3]), *np.zeros(side - 3)])
