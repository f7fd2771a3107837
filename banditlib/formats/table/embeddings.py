"""The rules for a feature that is a list of numbers: how it is fitted, checked and written into a vector."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from banditlib.core.encoding import Embedding
from banditlib.core.errors import BanditError
from banditlib.core.notices import Code, Notice
from banditlib.formats.records import MAX_FEATURE
from banditlib.formats.table.lists import as_lists, commonest_length, count_lengths, is_cut_short, plain_numbers, slices
from banditlib.formats.table.values import (
    MAX_RAW_FEATURE,
    Fault,
    as_mask,
    as_text,
    lengths_of,
    offsets_of,
    python_text,
    refuse_faults,
)

MAX_LIST_LENGTH = 4_096

_CUT_SHORT = "has '...' where NumPy left out the middle of a long array (save it with .tolist(), or as Parquet)"


class EmbeddingRules:
    def __init__(self, feature: Embedding, first_place: int) -> None:
        self.name = feature.name
        self._means = np.array(feature.means)
        self._scale = feature.scale
        self._length = len(feature.means)
        self._places = slice(first_place, first_place + self._length)

    # These two take one list or a matrix of them, as float64.
    def _standardised(self, numbers: np.ndarray) -> np.ndarray:
        return (numbers - self._means) / self._scale + 0.0  # The sum drops a -0, which some spellings lose.

    def _usable(self, numbers: np.ndarray) -> np.ndarray:
        """False for NaN too."""
        near_mean = np.abs(numbers - self._means) <= MAX_FEATURE * self._scale
        return near_mean & (np.abs(numbers) <= MAX_RAW_FEATURE)

    def read(self, column: pa.Array) -> tuple[pa.Array, list[Fault]]:
        lists = as_lists(column)
        faults = [Fault(is_cut_short(column), f"the feature '{self.name}' {_CUT_SHORT}", column), *self._faults(lists)]
        return lists, [fault for fault in faults if fault.rows.any()]

    def _faults(self, lists: pa.Array) -> Iterator[Fault]:
        """A whole list is too long to show, so these show its length or the place of its first bad entry."""
        feature = f"the feature '{self.name}'"
        lengths = lengths_of(lists)
        given = as_mask(lists.is_valid())
        sizes = _labelled("length", lengths)
        yield Fault(given & (lengths == 0), f"{feature} is not a list of numbers in square brackets", sizes)

        first_null = _first_nulls(lists)
        yield Fault(first_null >= 0, f"{feature} has text or null in its list", _labelled("index", first_null))
        fits = lengths == self._length
        yield Fault(given & ~fits, f"{feature} is a list whose length is not {self._length:,}", sizes)

        first_bad = np.full(len(lists), -1)
        is_nan = np.zeros(len(lists), bool)
        for rows, numbers in slices(lists, fits, self._length):
            usable = self._usable(numbers)
            first = usable.argmin(axis=1)
            first_bad[rows] = np.where(usable.all(axis=1), -1, first)
            is_nan[rows] = np.isnan(numbers[np.arange(len(rows)), first])
        places = _labelled("index", first_bad)
        yield Fault(is_nan, f"{feature} has NaN in its list", places)
        yield Fault(first_bad >= 0, f"{feature} is too large", places)

    def notices(self, column: pa.Array) -> Iterator[Notice]:
        yield Notice(Code.MISSING_FEATURE, self.name, column.null_count)

    def write_column(self, matrix: np.ndarray, column: pa.Array) -> None:
        lists = as_lists(column)
        for rows, numbers in slices(lists, lengths_of(lists) == self._length, self._length):
            usable = self._usable(numbers).all(axis=1)
            matrix[rows[usable], self._places] = self._standardised(numbers[usable])

    def write_value(self, vector: np.ndarray, value: Any) -> None:
        numbers = plain_numbers(value)
        if numbers is not None and len(numbers) == self._length:
            with np.errstate(over="ignore"):
                rounded = numbers.astype(np.float32).astype(np.float64)
            if self._usable(rounded).all():
                vector[self._places] = self._standardised(rounded)
                return
        # Anything else is rare enough to be read, or refused, as a column of one row.
        text = as_text(pa.array([python_text(value)], pa.string()))
        lists, faults = self.read(text)
        refuse_faults(faults)
        self.write_column(vector[np.newaxis], lists)


def fit_embedding(name: str, column: pa.Array) -> Embedding:
    """For a column in which most values are lists. Those with a fault are left out."""
    lists = as_lists(column)
    half_of_given = (len(lists) - lists.null_count) / 2
    if is_cut_short(column).sum() > half_of_given:
        raise BanditError(f"the feature '{name}' {_CUT_SHORT}")
    counts = count_lengths(lists)
    if not counts or (_first_nulls(lists) >= 0).sum() > half_of_given:
        raise not_numbers_error(name)
    length = checked_length(name, counts)
    if counts[length] < counts.total() / 2:
        raise BanditError(
            f"the feature '{name}' holds lists of different lengths, from {min(counts):,} to {max(counts):,}; "
            "they must all have one length, unless table.words names it as tags"
        )

    usable = lengths_of(lists) == length
    for rows, numbers in slices(lists, usable, length):
        usable[rows] = (np.abs(numbers) <= MAX_RAW_FEATURE).all(axis=1)
    count = int(usable.sum())
    if not count:
        return unscaled_embedding(name, length)
    sums = np.zeros(length)
    for _, numbers in slices(lists, usable, length):
        sums += numbers.sum(axis=0)
    means = sums / count
    squares = sum(np.square(numbers - means).sum() for _, numbers in slices(lists, usable, length))
    scale = float(np.sqrt(squares / (count * length)))
    return Embedding(name=name, means=means.tolist(), scale=scale or 1.0)


def unscaled_embedding(name: str, length: int) -> Embedding:
    """For a feature that has no good list to be fitted on."""
    return Embedding(name=name, means=(0.0,) * length, scale=1.0)


def checked_length(name: str, counts: Counter[int]) -> int:
    """The commonest of the lengths that were counted, unless it is over the limit."""
    length = commonest_length(counts)
    if length > MAX_LIST_LENGTH:
        raise BanditError(
            f"the feature '{name}' holds lists of {length:,} numbers, over the limit of {MAX_LIST_LENGTH:,}; "
            "shorten them, for example by PCA"
        )
    return length


def not_numbers_error(name: str) -> BanditError:
    return BanditError(
        f"the feature '{name}' holds lists or objects that are not flat lists of numbers or of tags; "
        "give each value a column of its own"
    )


def _first_nulls(lists: pa.Array) -> np.ndarray:
    """For each list, the index of its first null entry, or -1."""
    first = np.full(len(lists), -1)
    entries = lists.flatten()
    if entries.null_count:
        nulls = np.flatnonzero(as_mask(entries.is_null()))
        offsets = offsets_of(lengths_of(lists))
        owners = np.searchsorted(offsets, nulls, "right") - 1
        rows, earliest = np.unique(owners, return_index=True)
        first[rows] = nulls[earliest] - offsets[rows]
    return first


def _labelled(label: str, numbers: np.ndarray) -> pa.Array:
    return pc.binary_join_element_wise(label, pa.array(numbers).cast(pa.string()), " ")
