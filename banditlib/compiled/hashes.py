"""Keys of whole rows, a column at a time. Logs store them, so they must never change."""

from typing import Any

import numpy as np
import pyarrow as pa

from banditlib.compiled.bytes import word_at
from banditlib.compiled.draws import mix, text_bytes
from banditlib.compiled.jit import kernel, routine

SPARE_BITS = 12


def mixed_with_numbers(keys: np.ndarray, numbers: np.ndarray) -> np.ndarray:
    """`numbers` are of 64 bits."""
    return _mix_numbers(np.array(keys, np.int64), np.array(numbers).view(np.int64))


def mixed_with_texts(keys: np.ndarray, texts: pa.Array) -> np.ndarray:
    """A null counts as empty."""
    return _mix_texts(np.array(keys, np.int64), *_as_bytes(texts))


def wide_keys(*columns: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """Two keys for each row of some texts. With 128 bits, no two of a run's billions of ids are expected to agree."""
    keys, checks = np.zeros(len(columns[0]), np.int64), np.ones(len(columns[0]), np.int64)
    for texts in columns:
        content = _as_bytes(texts)
        keys, checks = _mix_texts(keys, *content), _mix_texts(checks, *content)
    return keys, checks


def short_keys(ids: pa.Array) -> np.ndarray:
    """Keys that a float64 holds exactly, so that a record can name an id. They leave SPARE_BITS of the 64."""
    return _mix_texts(np.zeros(len(ids), np.int64), *_as_bytes(ids)) >> SPARE_BITS


def counter_order(texts: pa.Array) -> np.ndarray:
    """Numbers from 0 up that sort ids such as e9, e10 and e11 as they were counted: by length, then by their ends."""
    return _lengths_and_ends(*_as_bytes(texts))


def _as_bytes(texts: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    return text_bytes(texts.fill_null("") if texts.null_count else texts)


@routine
def _mix_numbers(keys: Any, numbers: Any) -> Any:
    for row in range(len(keys)):
        keys[row] = mix(keys[row], numbers[row])
    return keys


@routine
def _mix_texts(keys: Any, bounds: Any, data: Any) -> Any:
    """Eight bytes go into each mix, which is several times quicker than `text_keys` on long ids."""
    for row in range(len(keys)):
        at, stop = bounds[row], bounds[row + 1]
        key = mix(keys[row], stop - at)
        while at + 8 <= stop:
            key = mix(key, word_at(data, at))
            at += 8
        keys[row] = mix(key, _as_number(data, at, stop))
    return keys


@routine
def _lengths_and_ends(bounds: Any, data: Any) -> Any:
    numbers = np.empty(len(bounds) - 1, np.int64)
    for row in range(len(numbers)):
        start, stop = bounds[row], bounds[row + 1]
        numbers[row] = min(stop - start, 127) << 56 | _as_number(data, max(start, stop - 7), stop)
    return numbers


@kernel
def _as_number(data: Any, start: int, stop: int) -> int:
    """Of at most seven bytes."""
    number = 0
    for at in range(start, stop):
        number = number << 8 | data[at]
    return number
