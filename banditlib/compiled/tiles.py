"""Symmetric matrices, stored as the 4 × 4 tiles on and above the diagonal, one row of tiles after another.

That takes about half the room of a square, and each row of a tile fills a vector register. The side is a multiple of 4.
"""

from typing import Any

import numpy as np
from numba import uint64

from banditlib.compiled.jit import kernel, rare_kernel
from banditlib.compiled.lanes import LANES, lane, lanes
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
def factorise(matrix: Any, diagonal: Any) -> None:
    """Write a positive semidefinite `matrix` plus a positive `diagonal` as UᵀDU, where U has ones on its diagonal.

    The `matrix` becomes U without those ones, and the `diagonal` becomes D⁻¹.
    """
    side, corner = len(diagonal), 0
    for top in range(0, side, LANES):  # Four pivots at a time. Their tile on the diagonal starts at `corner`.
        first, second, third = load(matrix, corner), load(matrix, corner + 4), load(matrix, corner + 8)
        a = _pivot(diagonal, top, lane(first, 0))
        first = lanes(0.0, 1.0, 1.0, 1.0) * first
        second = second + lane(first, 1) * (a * first)
        b = _pivot(diagonal, top + 1, lane(second, 1))
        second = lanes(0.0, 0.0, 1.0, 1.0) * second
        third = third + lane(first, 2) * (a * first) + lane(second, 2) * (b * second)
        c = _pivot(diagonal, top + 2, lane(third, 2))
        third = lanes(0.0, 0.0, 0.0, 1.0) * third
        last = load(matrix, corner + 12) + lane(first, 3) * (a * first) + lane(second, 3) * (b * second)
        d = _pivot(diagonal, top + 3, lane(last + lane(third, 3) * (c * third), 3))
        _put_tile(matrix, corner, -a * first, -b * second, -c * third, zeros())

        stop = corner + LANES * (side - top)
        for across in range(corner + _TILE, stop, _TILE):  # The tiles to the right, each with those below it.
            one = a * load(matrix, across)
            put(matrix, across + 4, load(matrix, across + 4) + lane(first, 1) * one)
            two = b * load(matrix, across + 4)
            put(matrix, across + 8, load(matrix, across + 8) + lane(first, 2) * one + lane(second, 2) * two)
            three = c * load(matrix, across + 8)
            last = load(matrix, across + 12) + lane(first, 3) * one + lane(second, 3) * two + lane(third, 3) * three
            put(matrix, across + 12, last)
            at = across
            for down in range(corner + _TILE, across + 1, _TILE):
                at += stop - down  # One tile lower.
                for row in (0, 1, 2, 3):
                    part = load(matrix, at + LANES * row) + _at(matrix, down + row) * one
                    part = part + _at(matrix, down + 4 + row) * two + _at(matrix, down + 8 + row) * three
                    put(matrix, at + LANES * row, part + _at(matrix, down + 12 + row) * (d * last))
        for at in range(corner + _TILE, stop, _TILE):
            one, two, three, last = load(matrix, at), load(matrix, at + 4), load(matrix, at + 8), load(matrix, at + 12)
            _put_tile(matrix, at, -a * one, -b * two, -c * three, -d * last)
        corner = stop


@kernel
def _pivot(diagonal: Any, k: int, entry: float) -> float:
    """Set one entry of D⁻¹, and return its negative."""
    diagonal[uint64(k)] = inverse = 1.0 / (max(entry, 0.0) + _at(diagonal, k))  # Only rounding makes an entry negative.
    return -inverse


@kernel
def _put_tile(matrix: Any, at: int, first: Any, second: Any, third: Any, fourth: Any) -> None:
    put(matrix, at, first)
    put(matrix, at + 4, second)
    put(matrix, at + 8, third)
    put(matrix, at + 12, fourth)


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
    """The diagonal of U⁻¹D⁻¹U⁻ᵀ. `block` is scratch for four columns of −U⁻ᵀ, with a set of lanes for each row."""
    side = len(scales)
    for top in range(0, side, LANES):
        sums = zeros()
        for left in range(top, side, LANES):  # Four rows at a time, whose sums stay in registers.
            one = 1.0 if left == top else 0.0
            a, b = lanes(one, 0.0, 0.0, 0.0), lanes(0.0, one, 0.0, 0.0)
            c, d = lanes(0.0, 0.0, one, 0.0), lanes(0.0, 0.0, 0.0, one)
            at = _place(side, top, left)
            for down in range(top, left, LANES):
                for k in (down, down + 1, down + 2, down + 3):
                    known = load(block, LANES * k)
                    a, b = a + _at(factor, at) * known, b + _at(factor, at + 1) * known
                    c, d = c + _at(factor, at + 2) * known, d + _at(factor, at + 3) * known
                    at += LANES
                at += LANES * (side - down) - 2 * _TILE  # To the tile below.
            b = b + -_at(factor, at + 1) * a
            c = c + -_at(factor, at + 2) * a + -_at(factor, at + 6) * b
            d = d + -_at(factor, at + 3) * a + -_at(factor, at + 7) * b + -_at(factor, at + 11) * c
            row = left
            for known in (a, b, c, d):
                sums += _at(scales, row) * known * known
                put(block, LANES * row, -1.0 * known)
                row += 1
        put(out, top, sums)
