"""Finding a key among sorted ones, and numbering rows of keys."""

from typing import Any

import numpy as np

from banditlib.compiled.draws import mix
from banditlib.compiled.jit import kernel, routine

_FREE = -1


@kernel
def first_not_below(stored: Any, key: int, start: int) -> int:
    """The first place from `start` on whose key is at least this one. The nearer it is, the sooner it is found."""
    place, step = start, 1
    while place + step <= len(stored) and stored[place + step - 1] < key:
        place += step
        step *= 2
    while step > 1:
        step //= 2
        place += step * (stored[min(place + step, len(stored)) - 1] < key)
    return min(place, len(stored))


def numbered(*columns: np.ndarray) -> np.ndarray:
    """Numbers from 0 up, which are equal for the rows that agree in all these columns."""
    rows = np.ascontiguousarray(np.column_stack(columns), np.int64)
    first_rows = np.full(2 << len(rows).bit_length(), _FREE, np.int32)
    numbers = np.empty(len(rows), np.int64)
    _number_rows(rows, first_rows, numbers)
    return numbers


@routine
def _number_rows(rows: Any, first_rows: Any, numbers: Any) -> None:
    """`first_rows` is a hash table, whose size is a power of two."""
    mask, count = len(first_rows) - 1, 0
    for row in range(len(rows)):
        key = 0
        for column in range(rows.shape[1]):
            key = mix(key, rows[row, column])
        slot = key & mask
        while first_rows[slot] != _FREE and not _are_equal(rows, row, first_rows[slot]):
            slot = (slot + 1) & mask
        if first_rows[slot] == _FREE:
            first_rows[slot], numbers[row] = row, count
            count += 1
        else:
            numbers[row] = numbers[first_rows[slot]]


@kernel
def _are_equal(rows: Any, one: int, other: int) -> bool:
    equal = True
    for column in range(rows.shape[1]):
        equal &= rows[one, column] == rows[other, column]
    return equal
