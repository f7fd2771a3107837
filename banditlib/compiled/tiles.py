"""Symmetric matrices, stored as the 4 × 4 tiles on and above the diagonal, one row of tiles after another.

That takes about half the room of a square, and each row of a tile fills a vector register. The side is a multiple of 4.
"""

from typing import Any

import numpy as np
from numba import uint64

from banditlib.compiled.jit import kernel, rare_kernel
from banditlib.compiled.lanes import LANES, lane, lanes
from banditlib.compiled.vectors import copy_into, load, put, scale, tail, total, zeros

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


def first_row(tiled: np.ndarray, side: int) -> np.ndarray:
    """Of one matrix, or of each row."""
    return tiled[..., _entries(side)[0] == 0]


def as_tiles(square: np.ndarray) -> np.ndarray:
    return square[..., *_entries(square.shape[-1])]


@kernel
def _place(side: int, row: int, column: int) -> int:
    """Of an entry whose tile is on or above the diagonal."""
    down, across = row // LANES, column // LANES
    tile = down * (side // LANES) - down * (down + 1) // 2 + across
    return _TILE * tile + LANES * (row % LANES) + column % LANES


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
def add_outers(matrix: Any, block: Any, weights: Any) -> None:
    """`add_outer` for four vectors, which lie one after another in `block`, with lanes of weights."""
    side = len(block) // LANES
    at = 0
    for top in range(0, side, LANES):
        for left in range(top, side, LANES):
            first, second = lane(weights, 0) * load(block, left), lane(weights, 1) * load(block, side + left)
            third = lane(weights, 2) * load(block, 2 * side + left)
            fourth = lane(weights, 3) * load(block, 3 * side + left)
            for row in (top, top + 1, top + 2, top + 3):
                upper = _at(block, row) * first + _at(block, side + row) * second
                lower = _at(block, 2 * side + row) * third + _at(block, 3 * side + row) * fourth
                put(matrix, at, load(matrix, at) + (upper + lower))
                at += LANES


@kernel
def _at(vector: Any, index: int) -> float:
    return vector[uint64(index)]  # Numba tests every signed index for being negative.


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


@rare_kernel
def factorise(matrix: Any, diagonal: Any, row: Any) -> None:
    """Write a positive semidefinite `matrix` plus a positive `diagonal` as UᵀDU, where U has ones on its diagonal.

    The `matrix` becomes U without those ones, and the `diagonal` becomes D⁻¹. `row` is scratch.
    """
    side = len(diagonal)
    for k in range(side):
        top = k // LANES * LANES
        first = _place(side, k, top)
        pivot = max(matrix[first + k - top], 0.0) + diagonal[k]  # Only rounding could take the first term below zero.
        diagonal[k] = 1.0 / pivot
        kept = lanes(0.0, k < top + 1, k < top + 2, k < top + 3)  # What lies right of the diagonal.
        for left in range(top, side, LANES):
            at = first + LANES * (left - top)
            part = kept * load(matrix, at)
            put(row, left, part)
            put(matrix, at, diagonal[k] * part)
            kept = lanes(1.0, 1.0, 1.0, 1.0)
        add_outer(tail(matrix, _place(side, top, top)), tail(row, top), -diagonal[k])


@rare_kernel
def solve(factor: Any, scales: Any, vector: Any, out: Any) -> None:
    """out = U⁻¹D⁻¹U⁻ᵀ · vector, from `factorise`. With the last `scales` at zero, it solves without those unknowns."""
    side = len(scales)
    copy_into(out, vector)
    at = 0
    for top in range(0, side, LANES):  # Forwards, through U⁻ᵀ and D⁻¹.
        a = -out[top]
        b = -out[top + 1] - a * factor[at + 1]
        c = -out[top + 2] - a * factor[at + 2] - b * factor[at + 6]
        d = -out[top + 3] - a * factor[at + 3] - b * factor[at + 7] - c * factor[at + 11]
        for left in range(top, side, LANES):
            upper = a * load(factor, at) + b * load(factor, at + 4)
            lower = c * load(factor, at + 8) + d * load(factor, at + 12)
            put(out, left, load(out, left) + (upper + lower))
            at += _TILE
        put(out, top, load(scales, top) * load(out, top))
    for top in range(side - LANES, -1, -LANES):  # Backwards, through U⁻¹.
        first = second = third = fourth = zeros()
        for left in range(side - LANES, top, -LANES):
            at -= _TILE
            part = load(out, left)
            first += load(factor, at) * part
            second += load(factor, at + 4) * part
            third += load(factor, at + 8) * part
            fourth += load(factor, at + 12) * part
        at -= _TILE
        d = out[top + 3] - total(fourth)
        c = out[top + 2] - total(third) - d * factor[at + 11]
        b = out[top + 1] - total(second) - d * factor[at + 7] - c * factor[at + 6]
        a = out[top] - total(first) - d * factor[at + 3] - c * factor[at + 2] - b * factor[at + 1]
        put(out, top, lanes(a, b, c, d))


@rare_kernel
def inverse_diagonal(factor: Any, scales: Any, block: Any, out: Any) -> None:
    """The diagonal of U⁻¹D⁻¹U⁻ᵀ. `block` is scratch for four columns of U⁻ᵀ, with a set of lanes for each row."""
    side = len(scales)
    for top in range(0, side, LANES):
        for row in range(top, side):
            put(block, LANES * row, lanes(row == top, row == top + 1, row == top + 2, row == top + 3))
        sums = zeros()
        for k in range(top, side):
            known = load(block, LANES * k)
            sums += scales[k] * known * known
            known = -1.0 * known
            start = k // LANES * LANES
            at = _place(side, k, start)
            for left in range(start, side, LANES):
                for offset in range(LANES):
                    place = LANES * (left + offset)
                    put(block, place, load(block, place) + factor[at + offset] * known)
                at += _TILE
        put(out, top, sums)
