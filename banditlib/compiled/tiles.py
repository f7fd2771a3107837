"""Symmetric matrices, stored as the 4 × 4 tiles on and above the diagonal, one row of tiles after another.

That takes about half the room of a square, and each row of a tile fills a vector register. The side is a multiple of 4.
"""

from typing import Any

import numpy as np

from banditlib.compiled.jit import kernel, rare_kernel
from banditlib.compiled.lanes import LANES, lanes
from banditlib.compiled.vectors import copy_into, load, put, scale, total, zeros

_TILE = LANES * LANES


def tiled_size(side: int) -> int:
    count = side // LANES
    return _TILE * count * (count + 1) // 2


def _entries(side: int) -> tuple[np.ndarray, np.ndarray]:
    """The row and the column of each stored number."""
    downs, acrosses = np.triu_indices(side // LANES)
    rows, columns = np.divmod(np.arange(_TILE), LANES)
    return np.add.outer(LANES * downs, rows).ravel(), np.add.outer(LANES * acrosses, columns).ravel()


def as_square(tiled: np.ndarray, side: int) -> np.ndarray:
    """Of one matrix, or of each row."""
    square = np.zeros((*tiled.shape[:-1], side, side))
    square[..., *_entries(side)] = tiled
    return np.triu(square) + np.triu(square, 1).mT


def as_tiles(square: np.ndarray) -> np.ndarray:
    return square[..., *_entries(square.shape[-1])]


@kernel
def _place(side: int, row: int, column: int) -> int:
    """Of an entry whose tile is on or above the diagonal."""
    down, across = row // LANES, column // LANES
    tile = down * (side // LANES) - down * (down + 1) // 2 + across
    return _TILE * tile + LANES * (row % LANES) + column % LANES


@kernel
def take_diagonal(matrix: Any, diagonal: Any) -> None:
    for i in range(len(diagonal)):
        diagonal[i] = matrix[_place(len(diagonal), i, i)]


@rare_kernel
def quadratic(matrix: Any, vector: Any) -> float:
    """vectorᵀ · matrix · vector"""
    half = zeros()
    at = 0
    for top in range(0, len(vector), LANES):
        first = second = third = fourth = zeros()
        share = 0.5  # The tile on the diagonal has no mirror image.
        for left in range(top, len(vector), LANES):
            part = share * load(vector, left)
            first += load(matrix, at) * part
            second += load(matrix, at + 4) * part
            third += load(matrix, at + 8) * part
            fourth += load(matrix, at + 12) * part
            share = 1.0
            at += _TILE
        half += (vector[top] * first + vector[top + 1] * second) + (vector[top + 2] * third + vector[top + 3] * fourth)
    return 2.0 * total(half)


@rare_kernel
def multiply(matrix: Any, vector: Any, out: Any) -> None:
    """out = matrix · vector"""
    for top in range(0, len(vector), LANES):
        put(out, top, zeros())
    at = 0
    for top in range(0, len(vector), LANES):
        first = second = third = fourth = zeros()
        a, b, c, d = vector[top], vector[top + 1], vector[top + 2], vector[top + 3]
        for left in range(top, len(vector), LANES):
            rows = load(matrix, at), load(matrix, at + 4), load(matrix, at + 8), load(matrix, at + 12)
            part = load(vector, left)
            first += rows[0] * part
            second += rows[1] * part
            third += rows[2] * part
            fourth += rows[3] * part
            if left > top:
                mirrored = (a * rows[0] + b * rows[1]) + (c * rows[2] + d * rows[3])
                put(out, left, load(out, left) + mirrored)
            at += _TILE
        put(out, top, load(out, top) + lanes(total(first), total(second), total(third), total(fourth)))


@rare_kernel
def add_outer(matrix: Any, vector: Any, weight: float) -> None:
    """matrix += weight · vector vectorᵀ"""
    at = 0
    for top in range(0, len(vector), LANES):
        factors = vector[top], vector[top + 1], vector[top + 2], vector[top + 3]
        for left in range(top, len(vector), LANES):
            part = weight * load(vector, left)
            for factor in factors:
                put(matrix, at, load(matrix, at) + factor * part)
                at += LANES


@rare_kernel
def invert(matrix: Any, diagonal: Any, inverse: Any, column: Any) -> None:
    """Invert a positive semidefinite matrix plus a positive diagonal, by the sweep operator. `column` is scratch."""
    side = len(diagonal)
    copy_into(inverse, matrix)
    for k in range(side):
        inverse[_place(side, k, k)] += diagonal[k]
    for k in range(side):
        for i in range(side):
            column[i] = inverse[_place(side, min(i, k), max(i, k))]
        pivot = max(column[k], diagonal[k])  # Only rounding could take it lower.
        add_outer(inverse, column, -1.0 / pivot)
        column[k] = -1.0
        for i in range(side):
            if i // LANES <= k // LANES:
                inverse[_place(side, i, k)] = column[i] / pivot
            if i // LANES >= k // LANES:
                inverse[_place(side, k, i)] = column[i] / pivot
    scale(inverse, -1.0)


@kernel
def solve(matrix: Any, diagonal: Any, vector: Any, inverse: Any, out: Any) -> None:
    """out = (matrix + diagonal)⁻¹ · vector"""
    invert(matrix, diagonal, inverse, out)
    multiply(inverse, vector, out)
