"""DSJSON, which Vowpal Wabbit and Azure Personalizer write: one decision on each line.

A compiled scan reads a block of whole decisions. Any other is read line by line, with the same result.
"""

import json
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import reduce
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from banditlib.core.notices import Notice
from banditlib.formats.records import REJECT_TEXT_LENGTH, Duplicates, Reject
from banditlib.formats.table.coded import as_coded
from banditlib.formats.table.columns import Raw, Wanted
from banditlib.formats.table.text import BlockLines, split_lines
from banditlib.formats.table.values import EXACT_FLOATS, contains_bytes
from banditlib.formats.vw.decisions import FIELDS, INDEX, TAG, Decision, Decisions, Values, as_rows, column_of, id_names
from banditlib.formats.vw.scan import keys_with_values, scan
from banditlib.formats.vw.texts import NO_VALUE, Texts, texts_of

_CONTEXT, _CANDIDATES, _RANKING = "c", "_multi", "a"
_BLOCKS_AHEAD = 2
_READ_ANYWAY = (TAG, "_text")  # Other keys that start with an underscore are not features.


def is_dsjson(start: str) -> bool:
    return start.lstrip().startswith("{") and f'"{_CANDIDATES}"' in start[:65_536] and '"_label' in start[:65_536]


def read_dsjson(
    blocks: Iterable[tuple[int, str]], path: str, name: str, wanted: Wanted
) -> Iterator[Raw | Reject | Duplicates | Notice]:
    for (first_line, block), found in _read_ahead(blocks):
        if found is None:
            records = list(line_by_line(first_line, block, path))
            yield from (record for record in records if isinstance(record, Reject))
            found = Decisions.of([record for record in records if isinstance(record, Decision)])
        if len(found.lines):
            yield from as_rows(found, path, name, wanted, BlockLines(first_line, block))


def _read_ahead(blocks: Iterable[tuple[int, str]]) -> Iterator[tuple[tuple[int, str], Decisions | None]]:
    """Parsing is most of the work, so other threads parse the next blocks while one is in use."""
    with ThreadPoolExecutor(_BLOCKS_AHEAD) as pool:
        waiting: deque[tuple[tuple[int, str], Future[Decisions | None]]] = deque()
        for block in blocks:
            waiting.append((block, pool.submit(in_columns, *block)))
            if len(waiting) > _BLOCKS_AHEAD:
                earliest, parsing = waiting.popleft()
                yield earliest, parsing.result()
        yield from ((block, parsing.result()) for block, parsing in waiting)


def line_by_line(first_line: int, block: str, path: str) -> Iterator[Decision | Reject]:
    for number, line in enumerate(split_lines(block), first_line):
        if not line.strip():
            continue
        try:
            record = json.loads(line, object_pairs_hook=_with_repeats)
            context = record[_CONTEXT]
            candidates = [dict(_values(candidate, "")) for candidate in context[_CANDIDATES]]
            fields: Values = {key: record[key] for key in FIELDS if record.get(key) is not None}
            if INDEX not in fields and record.get(_RANKING):
                fields[INDEX] = record[_RANKING][0] - 1
            yield Decision(number, fields, dict(_values(context, "")), candidates)
        except (ValueError, RecursionError, LookupError, TypeError):
            yield Reject(path, number, "the line is not a decision in DSJSON", "", line[:REJECT_TEXT_LENGTH])


def _with_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """A namespace that an object names twice has the features of both."""
    values: dict[str, Any] = {}
    for key, value in pairs:
        is_repeat = isinstance(value, dict) and isinstance(values.get(key), dict)
        values[key] = _with_repeats([*values[key].items(), *value.items()]) if is_repeat else value
    return values


def _values(value: Any, name: str) -> Iterator[tuple[str, Any]]:
    """A list of objects is one namespace."""
    if isinstance(value, dict):
        for key, inner in value.items():
            if _is_read(key):
                yield from _values(inner, _within(name, key))
    elif isinstance(value, list) and all(isinstance(entry, dict) for entry in value):
        for entry in value:
            yield from _values(entry, name)
    elif value is not None:
        yield name, value


def _is_read(key: str) -> bool:
    return not key.startswith("_") or key in _READ_ANYWAY


def _within(name: str, key: str) -> str:
    return f"{name}.{key}" if name else key


def in_columns(first_line: int, block: str) -> Decisions | None:
    """None unless every line is a decision with ids and an index."""
    found = scan(block.encode())
    if found is None:
        return None
    fields: dict[str, pa.Array] = {}
    shared: dict[str, pa.Array] = {}
    candidates: dict[str, pa.Array] = {}
    wanted: dict[int, tuple[dict[str, pa.Array], str]] = {}  # By path, where its column goes.
    inner_keys: tuple[str, ...]
    for path, keys in keys_with_values(found):
        if len(keys) == 1 and keys[0] in FIELDS:
            columns, inner_keys = fields, keys
        elif keys[:2] == (_CONTEXT, _CANDIDATES) and all(map(_is_read, keys[2:])):
            columns, inner_keys = candidates, keys[2:]
        elif keys[0] == _CONTEXT and all(map(_is_read, keys[1:])):
            columns, inner_keys = shared, keys[1:]
        else:
            continue
        wanted[path] = columns, reduce(_within, inner_keys, "")
    for (columns, name), texts in zip(wanted.values(), texts_of(found, list(wanted)), strict=False):
        if name in columns:  # Such as "a.b" beside a "b" within "a".
            return None
        columns[name] = _column(texts, is_offered=columns is candidates)

    sizes = found.decisions["candidates"].astype(np.int64)
    names = id_names(list(candidates))
    if not names or not sizes.all() or INDEX not in fields or fields[INDEX].null_count:
        return None
    ids = as_coded(candidates.pop(names[0]))
    lines = first_line + found.decisions["line"].astype(np.int64)
    return None if ids.null_count else Decisions(lines, fields, shared, sizes, ids, candidates)


def _column(found: Texts, is_offered: bool) -> pa.Array:
    """As `column_of` the values. Those of candidates stay coded by a dictionary, if they are text."""
    is_given = found.codes != NO_VALUE
    codes = pa.array(found.codes, mask=None if is_given.all() else ~is_given)
    values = _distinct_values(found, as_spelt=is_offered and not codes.null_count)
    if is_offered and values.type == pa.string():
        return pa.DictionaryArray.from_arrays(codes, values, safe=False)
    return values.take(codes)


def _distinct_values(found: Texts, as_spelt: bool) -> pa.Array:
    """Python reads only those with an escape or of mixed kinds. Numbers `as_spelt` are text, as rows hold offers."""
    is_string = found.openers == ord('"')
    buffers = [None, pa.py_buffer(found.offsets), pa.py_buffer(found.characters)]
    text = pa.Array.from_buffers(pa.string(), len(is_string), buffers)
    if is_string.all() and not contains_bytes(text, b"\\"):
        return text
    if not is_string.any() and found.openers.max() <= ord("9"):
        if as_spelt:
            return text
        numbers = text.cast(pa.float64())
        if pc.max(pc.abs(numbers)).as_py() < EXACT_FLOATS:
            return numbers
    if (found.openers == ord("[")).all() and not contains_bytes(text, b'"'):
        return text  # Lists of numbers, which are seldom alike.
    as_json = pc.if_else(is_string, pc.binary_join_element_wise('"', text, '"', ""), text)
    return column_of(list(map(json.loads, as_json.to_pylist())))
