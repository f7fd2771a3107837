"""Our compiler gives what Numba's own gives, and neither leaks an array nor frees one that is in use."""

import itertools
import math
import sys
from typing import NamedTuple

import numpy as np
import pytest
from numba import njit

from banditlib.compiled.jit import kernel
from banditlib.compiled.pipeline import RoutineCompiler

RECORD = np.dtype([("none", np.float64, (0,)), ("square", np.float64, (2, 3))], align=True)


class Pair(NamedTuple):
    left: np.ndarray
    right: np.ndarray


def ours(function):
    return njit(function, pipeline_class=RoutineCompiler, error_model="numpy")


def test_indexes_and_arithmetic_mean_what_they_do_in_numba():
    def mixed(matrix, small, records, index, value):
        small[index] = 300 + index
        matrix[index, index - 1] = small[index] // 7 % 5
        records[index].square[index, -2] = value**2
        extremes = min(value, 1), max(1, value), max(small[0], index, 2.5), min(index, *matrix.shape)
        return extremes, records[index].square[1, 1] - matrix[-1, 0], small[0] * -3 / 2, value < index

    functions = ours(mixed), njit(mixed, error_model="numpy")
    for index, value in [(0, 0.5), (1, math.nan), (-1, -3.0)]:
        arguments = [(np.arange(6.0).reshape(2, 3), np.ones(2, np.uint8), np.zeros(2, RECORD)) for _ in functions]
        found, expected = (function(*own, index, value) for function, own in zip(functions, arguments, strict=True))

        assert repr(found) == repr(expected)
        assert [one.tobytes() for one in arguments[0]] == [one.tobytes() for one in arguments[1]]


def test_loops_over_ranges_take_the_steps_that_python_takes():
    def walk(start, stop, step):
        total = last = -7
        for last in range(start, stop, 3):
            total = 3 * total + last
        for number in range(stop):
            for inner in range(number, start):
                total = (5 * total + inner) % 1_009
        for place, number in enumerate(range(start, stop, step)):
            total += place * number
        for number in range(stop, start, -2):
            total -= number
        return total, last, int(total / -4)

    compiled = ours(walk)
    for arguments in itertools.product(range(-4, 8), range(-4, 8), (-2, 1, 5)):
        assert compiled(*arguments) == walk(*arguments)
    with pytest.raises(ValueError, match="must not be zero"):
        compiled(0, 1, 0)


@kernel
def longer(pair):
    return pair.left if len(pair.left) > len(pair.right) else pair.right


@kernel
def through_a_pair(left, right):
    return longer(Pair(left, right))


@kernel
def of_a_new_array(right):
    return through_a_pair(np.full(1_000, 7.0), right)


@pytest.mark.parametrize("compiler", [ours, njit])
def test_views_that_pass_through_kernels_keep_their_references(compiler):
    @compiler
    def both(left, right):
        kept = of_a_new_array(right)
        other = np.full(1_000, 1.0)  # It would take the place of an array that was freed.
        return through_a_pair(left, right), kept, other

    left, right = np.zeros(3), np.zeros(2)
    both(left, right)
    counts = sys.getrefcount(left), sys.getrefcount(right)

    view, kept, _ = both(left, right)

    assert np.shares_memory(view, left)
    assert set(kept) == {7.0}
    del view
    assert (sys.getrefcount(left), sys.getrefcount(right)) == counts


def test_a_branch_for_a_field_of_no_length_is_not_compiled():
    @kernel
    def width(record):
        if len(record.none):
            return record.no_such_field
        return len(record.square)

    assert ours(lambda records: width(records[0]))(np.zeros(1, RECORD)) == 2


def test_a_kernel_may_have_a_comprehension():
    @kernel
    def squares(count):
        return np.array([number**2 for number in range(count)])

    assert ours(lambda: squares(3))().tolist() == [0, 1, 4]
