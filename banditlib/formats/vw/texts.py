"""From the values that a scan of DSJSON has found to columns, in which each distinct text is spelt once."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numba import int64, uint64

from banditlib.compiled.bytes import WORD_BYTES, hash_bytes, same, word_at
from banditlib.compiled.draws import mix
from banditlib.compiled.jit import routine
from banditlib.core.events import renumber
from banditlib.formats.vw.scan import IN_CANDIDATE, Scan

NO_VALUE = -1
_UNWANTED = -1
_DISTINCT = np.dtype([("key", np.int64), *((name, np.int32) for name in ("start", "stop", "path"))], align=True)


class Texts(NamedTuple):
    """The distinct ones among a path's last values in each row, as JSON spells them but without a string's quotes."""

    offsets: np.ndarray
    characters: np.ndarray
    openers: np.ndarray  # The first byte of each in the JSON.
    codes: np.ndarray  # Which of them each row has, or NO_VALUE.


def texts_of(found: Scan, paths: Sequence[int]) -> Iterator[Texts]:
    """All are found in one pass, since the block is larger than the processor's cache."""
    is_of_candidates = found.paths["kind"][paths] == IN_CANDIDATE
    bounds = np.append(0, np.where(is_of_candidates, found.counts["candidates"], len(found.decisions)).cumsum())
    firsts = np.full(len(found.paths), _UNWANTED)
    firsts[paths] = bounds[:-1]
    numbers, distinct = np.zeros(bounds[-1], np.int32), np.empty(len(found.values) + 1, _DISTINCT)
    slots = np.zeros(2 << len(found.values).bit_length(), np.int32)
    count = _number_values(found.data, found.values, firsts, slots, distinct, numbers)
    for own in np.split(numbers, bounds[1:-1]):
        used, codes = renumber(own, count + 1)
        if used[0] == 0:
            used, codes = used[1:], codes - 1
        yield _spelt(found.data, distinct["start"][used], distinct["stop"][used], codes)


def _spelt(data: np.ndarray, starts: np.ndarray, stops: np.ndarray, codes: np.ndarray) -> Texts:
    openers = data[starts]
    is_string = openers == ord('"')
    offsets = np.append(0, np.cumsum(stops - starts - 2 * is_string)).astype(np.int32)
    characters = np.empty(offsets[-1], np.uint8)
    _copy_texts(data, starts + is_string, offsets, characters)
    return Texts(offsets, characters, openers, codes)


@routine
def _number_values(data: Any, values: Any, firsts: Any, slots: Any, distinct: Any, numbers: Any) -> int:
    """Number the `distinct` values from 1, and return how many there are. `slots` are their hash table.

    Each wanted path has a stretch of `numbers`, which begins at its place in `firsts`.
    """
    count, mask = 0, len(slots) - 1
    for place in range(len(values)):
        value = values[place]
        if firsts[value.path] == _UNWANTED:
            continue
        size = value.stop - value.start
        is_short = size <= WORD_BYTES <= value.stop  # Then its bytes are its key.
        if is_short:
            key = int64(word_at(data, value.stop - WORD_BYTES) >> uint64(8 * (WORD_BYTES - size)))
        else:
            key = hash_bytes(data, value.start, value.stop)
        slot = mix(key, value.path) & mask
        while slots[slot]:
            known = distinct[slots[slot]]
            is_alike = known.key == key and known.path == value.path and known.stop - known.start == size
            if is_alike and (is_short or same(data, known.start, value.start, size)):
                break
            slot = (slot + 1) & mask
        if not slots[slot]:
            count += 1
            slots[slot] = count
            new = distinct[count]
            new.key, new.start, new.stop, new.path = key, value.start, value.stop, value.path
        numbers[firsts[value.path] + value.row] = slots[slot]
    return count


@routine
def _copy_texts(data: Any, starts: Any, offsets: Any, characters: Any) -> None:
    for text in range(len(starts)):
        for place in range(offsets[text + 1] - offsets[text]):
            characters[offsets[text] + place] = data[starts[text] + place]
