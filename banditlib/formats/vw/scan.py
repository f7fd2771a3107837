"""A compiled pass over a block of DSJSON. It checks the syntax, and notes where the values of each nested key lie.

A *path* is a key within another path. The objects of a list all have that list's path.
"""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numba import uint64

from banditlib.compiled.bytes import WORD_BYTES, hash_bytes, same, word_at
from banditlib.compiled.jit import kernel, routine
from banditlib.compiled.lanes import borrow
from banditlib.formats.json_numbers import BAD, end_of_number

ROOT = 0

# What a path is.
OTHER, CONTEXT, CANDIDATES, IN_CANDIDATE = range(4)

_MAX_PATHS = 2**14
_SLOTS = 2 * _MAX_PATHS
_MAX_DEPTH = 32
_CONTEXT_KEY, _CANDIDATES_KEY, _TRUE, _FALSE, _NULL = (
    np.frombuffer(word, np.uint8) for word in (b'"c"', b'"_multi"', b"true", b"false", b"null")
)
_QUOTE, _BACKSLASH, _COMMA, _COLON, _SPACE, _TAB, _NEWLINE = b'"\\,: \t\n'
_OPEN_OBJECT, _CLOSE_OBJECT, _OPEN_LIST, _CLOSE_LIST = b"{}[]"
_NINE, _SMALL_F, _SMALL_N, _SMALL_U = b"9fnu"
_IS_ESCAPE = np.isin(np.arange(256), list(b'"\\/bfnrtu'))
_IS_HEX = np.isin(np.arange(256), list(b"0123456789abcdefABCDEF"))

# `next_key` is the path of the key that followed its own last time, and so is likely to again.
PATH = np.dtype([(name, np.int32) for name in ("parent", "start", "stop", "kind", "has_value", "next_key")])
# A value's row is its candidate, or else its decision.
VALUE = np.dtype([(name, np.int32) for name in ("start", "stop", "row", "path")])
DECISION = np.dtype([("line", np.int32), ("candidates", np.int32)])
OPEN = np.dtype([("path", np.int32), ("is_listed", np.bool_)], align=True)
COUNTS = np.dtype([(name, np.int32) for name in ("paths", "values", "decisions", "candidates")])


class Scan(NamedTuple):
    data: np.ndarray
    slots: np.ndarray  # A hash table of the paths.
    paths: np.ndarray
    values: np.ndarray
    decisions: np.ndarray
    counts: np.ndarray
    stack: np.ndarray  # The objects that are open.


def scan(block: bytes) -> Scan | None:
    """None if a line is no JSON object, or has a list that is neither flat nor all objects.

    The block must end in a newline. No token holds one, so every loop stops there.
    """
    found = Scan(
        data=np.frombuffer(block, np.uint8),
        slots=np.zeros(_SLOTS, np.int32),
        paths=np.zeros(_MAX_PATHS, PATH),
        # These two are as long as the densest JSON needs. Only the pages that are written take memory.
        values=np.empty(len(block) // len('"":0,') + 1, VALUE),
        decisions=np.empty(len(block) // len("{}\n") + 1, DECISION),
        counts=np.array([(1, 0, 0, 0)], COUNTS),
        stack=np.empty(_MAX_DEPTH, OPEN),
    )
    if not _scan_lines(found, len(block)):
        return None
    counts = found.counts[0]
    return found._replace(**{name: getattr(found, name)[: counts[name]] for name in ("paths", "values", "decisions")})


@routine
def _scan_lines(owned: Any, size: int) -> bool:
    found = borrow(owned)
    counts = found.counts[0]
    at = line = 0
    while at < size:
        at = _skip_spaces(found.data, at)
        if found.data[at] == _OPEN_OBJECT:
            decision = found.decisions[counts.decisions]
            counts.decisions += 1
            candidates_before = counts.candidates
            at = _scan_object(found, at)
            decision.line = line
            decision.candidates = counts.candidates - candidates_before
        if at == BAD or found.data[at] != _NEWLINE:
            return False
        at += 1
        line += 1
    return True


@kernel
def _scan_object(found: Any, at: int) -> int:
    """From the first brace of a line to the spaces after its last."""
    data, stack = found.data, found.stack
    depth, path, is_listed, last_key = 0, ROOT, False, ROOT
    while True:
        # A value of `path` starts here.
        if data[at] == _OPEN_LIST and not is_listed and data[_skip_spaces(data, at + 1)] == _OPEN_OBJECT:
            at, is_listed = _skip_spaces(data, at + 1), True
        kind = found.paths[path].kind
        if data[at] == _OPEN_OBJECT:
            if depth == _MAX_DEPTH or (kind == CONTEXT and is_listed) or (kind == CANDIDATES and not is_listed):
                return BAD
            found.counts[0].candidates += kind == CANDIDATES
            stack[depth].path, stack[depth].is_listed = path, is_listed
            depth += 1
            at = _skip_spaces(data, at + 1)
            has_more = data[at] != _CLOSE_OBJECT
        else:
            stop = BAD if is_listed or kind == CANDIDATES else _end_of_value(data, at)
            if stop == BAD:
                return BAD
            _note_value(found, path, at, stop)
            at, has_more = _after_comma(data, stop)

        is_listed = False
        while not has_more:
            if data[at] != _CLOSE_OBJECT:
                return BAD
            depth -= 1
            if depth == 0:
                return _skip_spaces(data, at + 1)
            at, has_more = _after_comma(data, at + 1)
            if stack[depth].is_listed and has_more:
                path, is_listed = stack[depth].path, True
            elif stack[depth].is_listed:
                if data[at] != _CLOSE_LIST:
                    return BAD
                at, has_more = _after_comma(data, at + 1)

        if not is_listed:
            path, stop = _read_key(found, stack[depth - 1].path, found.paths[last_key], at)
            if path == BAD:
                return BAD
            last_key, at = path, _skip_spaces(data, stop)
            if data[at] != _COLON:
                return BAD
            at = _skip_spaces(data, at + 1)


@kernel
def _note_value(found: Any, path: int, start: int, stop: int) -> None:
    data, counts = found.data, found.counts[0]
    is_empty_list = data[start] == _OPEN_LIST and _skip_spaces(data, start + 1) == stop - 1
    if data[start] != _SMALL_N and not is_empty_list:
        value, own = found.values[counts.values], found.paths[path]
        value.start, value.stop, value.path = start, stop, path
        value.row = (counts.candidates if own.kind == IN_CANDIDATE else counts.decisions) - 1
        own.has_value = True
        counts.values += 1


@kernel
def _read_key(found: Any, parent: int, previous: Any, start: int) -> tuple[int, int]:
    """Its path, and where it ends."""
    data, likely = found.data, found.paths[previous.next_key]
    size = likely.stop - likely.start
    if size and likely.parent == parent and _is_repeat(data, likely.start, start, size):
        return previous.next_key, start + size
    stop = _end_of_string(data, start)
    path = BAD if stop == BAD else _path_of(found, parent, start, stop)
    previous.next_key = max(path, ROOT)
    return path, stop


@kernel
def _is_repeat(data: Any, earlier: int, start: int, size: int) -> bool:
    """Of `size` bytes. Keys are too short to be worth a call of `same`."""
    if start + size + WORD_BYTES > len(data) or earlier + size + WORD_BYTES > len(data):
        return start + size <= len(data) and same(data, earlier, start, size)
    at = 0
    while at + WORD_BYTES < size and word_at(data, earlier + at) == word_at(data, start + at):
        at += WORD_BYTES
    spare_bits = uint64(8 * max(at + WORD_BYTES - size, 0))
    return (word_at(data, earlier + at) ^ word_at(data, start + at)) << spare_bits == 0


@kernel
def _path_of(found: Any, parent: int, start: int, stop: int) -> int:
    """For the key that lies here with its quotes."""
    data, counts = found.data, found.counts[0]
    slot = (hash_bytes(data, start, stop) + 40_503 * parent) & (_SLOTS - 1)
    while found.slots[slot] != ROOT:
        known = found.paths[found.slots[slot]]
        is_alike = known.parent == parent and known.stop - known.start == stop - start
        if is_alike and same(data, known.start, start, stop - start):
            return found.slots[slot]
        slot = (slot + 1) & (_SLOTS - 1)
    if counts.paths == _MAX_PATHS:
        return BAD

    new, outer_kind = found.paths[counts.paths], found.paths[parent].kind
    new.parent, new.start, new.stop = parent, start, stop
    if outer_kind >= CANDIDATES:
        new.kind = IN_CANDIDATE
    elif outer_kind == CONTEXT and _end_of_word(data, start, _CANDIDATES_KEY) == stop:
        new.kind = CANDIDATES
    elif parent == ROOT and _end_of_word(data, start, _CONTEXT_KEY) == stop:
        new.kind = CONTEXT
    found.slots[slot] = counts.paths
    counts.paths += 1
    return found.slots[slot]


@kernel
def _skip_spaces(data: Any, at: int) -> int:
    while data[at] == _SPACE or data[at] == _TAB:
        at += 1
    return at


@kernel
def _after_comma(data: Any, at: int) -> tuple[int, bool]:
    """Where the next token is, and whether a comma came before it."""
    at = _skip_spaces(data, at)
    return (_skip_spaces(data, at + 1), True) if data[at] == _COMMA else (at, False)


@kernel
def _end_of_value(data: Any, at: int) -> int:
    """Of a plain one, or of a list of such."""
    if data[at] != _OPEN_LIST:
        return _end_of_plain(data, at)
    at = _skip_spaces(data, at + 1)
    has_more = data[at] != _CLOSE_LIST
    while has_more:
        at = _end_of_plain(data, at)
        if at == BAD:
            return BAD
        at, has_more = _after_comma(data, at)
    return at + 1 if data[at] == _CLOSE_LIST else BAD


@kernel
def _end_of_plain(data: Any, at: int) -> int:
    if data[at] == _QUOTE:
        return _end_of_string(data, at)
    if data[at] <= _NINE:
        return end_of_number(data, at)
    if data[at] == _SMALL_N:
        return _end_of_word(data, at, _NULL)
    return _end_of_word(data, at, _FALSE if data[at] == _SMALL_F else _TRUE)


@kernel
def _end_of_word(data: Any, at: int, word: Any) -> int:
    for letter in word:
        if data[at] != letter:
            return BAD
        at += 1
    return at


@kernel
def _end_of_string(data: Any, at: int) -> int:
    if data[at] != _QUOTE:
        return BAD
    at += 1
    while data[at] != _QUOTE:
        if data[at] < _SPACE:
            return BAD
        if data[at] == _BACKSLASH:
            at += 1
            if not _IS_ESCAPE[data[at]]:
                return BAD
            for digit in range(1, 5 if data[at] == _SMALL_U else 1):
                if not _IS_HEX[data[at + digit]]:
                    return BAD
        at += 1
    return at + 1


def keys_with_values(found: Scan) -> Iterator[tuple[int, tuple[str, ...]]]:
    """Each path that has a value with its keys, in the order of their first mention."""
    keys: list[tuple[str, ...]] = [()]
    for parent, start, stop, _, has_value, _ in found.paths[1:].tolist():
        keys.append((*keys[parent], json.loads(found.data[start:stop].tobytes())))
        if has_value:
            yield len(keys) - 1, keys[-1]
