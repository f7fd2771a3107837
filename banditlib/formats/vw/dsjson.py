"""DSJSON, which Vowpal Wabbit and Azure Personalizer write: one decision on each line.

Arrow reads a block whose lines are alike. Any other is read line by line, with the same result.
"""

import json
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from banditlib.core.notices import Notice
from banditlib.formats.records import REJECT_TEXT_LENGTH, Duplicates, Reject
from banditlib.formats.table.columns import Raw, Wanted
from banditlib.formats.table.json_lines import read_objects
from banditlib.formats.table.text import BlockLines, split_lines
from banditlib.formats.table.values import as_text, lengths_of
from banditlib.formats.vw.decisions import FIELDS, INDEX, TAG, Decision, Decisions, Values, as_rows, id_names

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
            record = json.loads(line)
            context = record[_CONTEXT]
            candidates = [dict(_values(candidate, "")) for candidate in context[_CANDIDATES]]
            fields: Values = {key: record[key] for key in FIELDS if record.get(key) is not None}
            if INDEX not in fields and record.get(_RANKING):
                fields[INDEX] = record[_RANKING][0] - 1
            yield Decision(number, fields, dict(_values(context, "")), candidates)
        except (ValueError, RecursionError, LookupError, TypeError):
            yield Reject(path, number, "the line is not a decision in DSJSON", "", line[:REJECT_TEXT_LENGTH])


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
    """None unless every line is a decision with ids and an index, and Arrow's types change no value."""
    data = block.encode()
    count = data.count(b"\n")
    table = read_objects(pa.py_buffer(data), block[: block.index("\n")], count)
    if table is None:
        return None
    try:
        context = table[_CONTEXT].combine_chunks()
        lists = pc.struct_field(context, _CANDIDATES)
        fields = {key: table[key].combine_chunks() for key in FIELDS if key in table.column_names}
        shared, candidates = dict(_columns(context, "")), dict(_columns(lists.flatten(), ""))
        ids = candidates.pop(id_names(list(candidates))[0])
    except (TypeError, LookupError, pa.ArrowException):
        return None
    kinds = " ".join(str(column.type) for own in (fields, shared, candidates) for column in own.values())
    is_altered = "timestamp" in kinds or not (ids.type == pa.string() or pa.types.is_integer(ids.type))
    if is_altered or lists.null_count or as_text(ids).null_count or INDEX not in fields or fields[INDEX].null_count:
        return None
    return Decisions(first_line + np.arange(count), fields, shared, lengths_of(lists), as_text(ids), candidates)


def _columns(column: pa.Array, name: str) -> Iterator[tuple[str, pa.Array]]:
    """As `_values`, for a value in each row."""
    if pa.types.is_struct(column.type):
        for field, inner in zip(column.type, column.flatten(), strict=True):
            if _is_read(field.name):
                yield from _columns(inner, _within(name, field.name))
    elif pa.types.is_list(column.type) and pa.types.is_struct(column.type.value_type):
        owners = pc.list_parent_indices(column).to_numpy()
        for inner_name, entries in _columns(column.flatten(), name):
            given = np.flatnonzero(entries.is_valid().to_numpy(zero_copy_only=False))
            last = np.full(len(column), -1)
            np.maximum.at(last, owners[given], given)
            yield inner_name, entries.take(pa.array(last, mask=last < 0))
    elif column.null_count < len(column) and column.type != pa.list_(pa.null()):
        yield name, column
