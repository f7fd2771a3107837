"""The compiled pass over a block of Yahoo lines.

It reads each line's head, and only numbers the texts of the shown article and the candidates, so that Python parses
each distinct text once. A pool that repeats the line before costs one comparison.
"""

from typing import Any, NamedTuple

import numpy as np

from banditlib.compiled.bytes import find, hash_bytes, same
from banditlib.compiled.jit import kernel, routine
from banditlib.compiled.lanes import borrow

_SPACE, _BAR, _COLON, _POINT, _ZERO = (ord(character) for character in " |:.0")
_USER = tuple(b" |user")
_POWERS = np.array([float(10**power) for power in range(10)])


class Scan(NamedTuple):
    seconds: Any
    click: Any
    context: Any
    shown: Any  # The number of the shown id's text, or -1 if the head is not in the usual spelling.
    pool: Any
    pool_offsets: Any
    pool_texts: Any
    text_bounds: Any  # Where each numbered text starts and stops.


@routine
def scan(block: Any, ends: Any, user_features: int, valued: bool) -> Scan:
    data = borrow(block)
    lines = len(ends)
    seconds = np.zeros(lines, np.int64)
    click = np.zeros(lines)
    context = np.zeros((lines, user_features), np.float32)
    shown = np.full(lines, -1, np.int32)
    pool = np.empty(lines, np.int32)
    pool_offsets = np.zeros(lines + 1, np.int64)
    # Room for the worst case; pages that are never written cost nothing.
    pool_texts = np.empty(len(data), np.int32)
    bounds = np.empty((len(data), 2), np.int32)
    slots = np.full(1024, -1, np.int32)  # A hash table of the numbered texts.
    texts = pools = entries = 0  # How many of each have been found.
    start = 0
    previous_start = 0  # Of the pool on the line before.
    previous_length = -1

    for line in range(lines):
        end = ends[line]
        user_start = find(data, _BAR, start, end)
        pool_start = find(data, _BAR, min(user_start + 1, end), end)
        length = end - pool_start
        repeated = length == previous_length and same(data, pool_start, previous_start, length)
        most_new_texts = 1 if repeated else 1 + length
        while 2 * (texts + most_new_texts) > len(slots):
            slots = _rehash(data, bounds, texts, 2 * len(slots))
        table = (borrow(slots), borrow(bounds))

        at, seconds[line] = _digits(data, start, 11)
        id_start = id_stop = at + 1
        if at > start and data[at] == _SPACE:
            while data[id_stop] > _SPACE and data[id_stop] != _BAR:
                id_stop += 1
            usual = id_start < id_stop and id_stop + 2 + len(_USER) < pool_start and data[id_stop] == _SPACE
            if usual and 0 <= data[id_stop + 1] - np.int64(_ZERO) <= 1:
                click[line] = data[id_stop + 1] - _ZERO
                if _read_user(data, id_stop + 2, pool_start, borrow(context)[line], valued):
                    shown[line], texts = _number_text(data, table, texts, id_start, id_stop)

        if not repeated:
            at = pool_start
            while at < end:
                stop = trimmed = find(data, _BAR, at + 1, end)
                while data[trimmed - 1] == _SPACE:
                    trimmed -= 1
                pool_texts[entries], texts = _number_text(data, table, texts, at + 1, trimmed)
                entries += 1
                at = stop
            pools += 1
            pool_offsets[pools] = entries
        pool[line] = pools - 1
        previous_start = pool_start
        previous_length = length
        start = end + 1
    used = (pool_offsets[: pools + 1], pool_texts[:entries].copy(), bounds[:texts].copy())
    return Scan(seconds, click, context, shown, pool, *used)


@kernel
def _digits(data: Any, at: int, most: int) -> tuple[int, Any]:
    """Read up to `most` digits. A newline ends every line, so this cannot run off the block."""
    stop = at + most
    value = np.int64(0)
    while at < stop:
        digit = np.int64(data[np.uint64(at)]) - _ZERO
        if not 0 <= digit <= 9:
            break
        value = 10 * value + digit
        at += 1
    return at, value


@kernel
def _read_user(data: Any, at: int, stop: int, features: Any, valued: bool) -> bool:
    """Fill `features` from the user's section, and say whether it was in the usual spelling."""
    for byte in _USER:
        if data[at] != byte:
            return False
        at += 1
    given = 0  # A bit for each index that has had a value.
    while at < stop - 1 and data[at] == _SPACE:
        at, index = _digits(data, at + 1, 3)
        if not 1 <= index <= len(features):
            return False
        value = 1.0
        if valued:
            if data[at] != _COLON or given >> index & 1:
                return False
            given |= 1 << index
            first = at + 1
            at, whole = _digits(data, first, 5)
            if at == first or data[at] != _POINT:
                return False
            first = at + 1
            at, fraction = _digits(data, first, 9)
            # Both operands are exact, so the quotient is rounded as float() would round the text.
            value = (whole * _POWERS[at - first] + fraction) / _POWERS[at - first]
        features[index - 1] = value
    return at == stop - 1 and data[at] == _SPACE


@kernel
def _number_text(data: Any, table: Any, texts: int, start: int, stop: int) -> tuple[int, int]:
    """The number of data[start:stop], and how many texts now have one."""
    slots, bounds = table
    slot = hash_bytes(data, start, stop) & (len(slots) - 1)
    while slots[slot] >= 0:
        known = slots[slot]
        known_start = bounds[known, 0]
        known_length = bounds[known, 1] - known_start
        if known_length == stop - start and same(data, known_start, start, stop - start):
            return known, texts
        slot = (slot + 1) & (len(slots) - 1)
    slots[slot] = texts
    bounds[texts, 0] = start
    bounds[texts, 1] = stop
    return texts, texts + 1


@kernel
def _rehash(data: Any, bounds: Any, texts: int, size: int) -> Any:
    slots = np.full(size, -1, np.int32)
    for text in range(texts):
        _number_text(data, (slots, bounds), text, bounds[text, 0], bounds[text, 1])
    return slots
