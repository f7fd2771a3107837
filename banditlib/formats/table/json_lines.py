"""JSON Lines: one object on each line."""

import json
from collections.abc import Generator, Iterable, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json as arrow_json

from banditlib.core.errors import BanditError
from banditlib.core.extras import KEPT, OUTCOME, POSITION, WEIGHT
from banditlib.core.messages import CANDIDATE_IDS, CATALOGUE_EXCLUDED
from banditlib.formats.records import REJECT_TEXT_LENGTH, Reject
from banditlib.formats.table.columns import (
    FEATURE,
    HINT,
    OFFERED,
    Raw,
    Wanted,
    fold,
    holds_numbers,
    inner_values,
    is_categorical,
    with_inner_columns,
)
from banditlib.formats.table.lists import holds_lists
from banditlib.formats.table.settings import TableSettings
from banditlib.formats.table.text import MAX_LINE_CHARACTERS, BlockLines, split_lines
from banditlib.formats.table.values import EXACT_FLOATS, ID_LISTS, python_text


def read_json_lines(
    blocks: Iterable[tuple[int, str]], path: str, name: str, wanted: Wanted, settings: TableSettings
) -> Iterator[Raw | Reject]:
    """A key that an earlier block had is a column of the later ones too. Exports leave out keys that are null."""
    keys: list[str] = []
    for first_line, block in blocks:
        lines = {number: line for number, line in enumerate(split_lines(block), first_line) if line.strip()}
        table = _regular_lines(list(lines.values()))
        if table is not None and wanted.is_nested:
            table = with_inner_columns(table)
        present = wanted if table is None else wanted.without(wanted.omitted_features(_all_keys(keys, table), path))
        if table is None or _may_be_altered(table, keys, present, path, settings):
            table = yield from _line_by_line(lines, path, wanted, settings)
        if lines:
            keys = _all_keys(keys, table)
            omitted = wanted.omitted_features(keys, path)
            columns = {}
            for key, place in wanted.without(omitted).locate(keys, path).items():
                in_block = keys[place] in table.column_names
                columns[key] = table[keys[place]].combine_chunks() if in_block else pa.nulls(len(lines))
            columns |= dict.fromkeys(omitted, pa.nulls(len(lines)))
            in_order = {key: columns[key] for key in [*wanted.required, *columns]}
            yield Raw(path, name, np.array(list(lines)), in_order, BlockLines(first_line, block), omitted=omitted)


def unaltered_columns(table: pa.Table, wanted: Wanted, settings: TableSettings) -> dict[str, pa.Array] | None:
    """The wanted columns of what Arrow has read, by key. None if its choice of a type may have changed a value."""
    if _may_be_altered(table, [], wanted, "", settings):
        return None
    return {key: table.column(place).combine_chunks() for key, place in wanted.locate(table.column_names, "").items()}


def array_as_lines(blocks: Iterable[tuple[int, str]], path: str) -> str:
    """A file that is one JSON array, with a line for each entry. It is held whole, so it may not be large."""
    advice = "save it as JSON Lines, with one object on each line"
    text = ""
    for _, block in blocks:
        text += block
        if len(text) > MAX_LINE_CHARACTERS:
            raise BanditError(f"{path} is one JSON array of over {MAX_LINE_CHARACTERS:,} characters; {advice}")
    try:
        return "".join(f"{json.dumps(entry)}\n" for entry in json.loads(text))
    except (ValueError, RecursionError) as error:
        raise BanditError(f"{path} starts as one JSON array, but is not one: {error}") from None


def _all_keys(earlier: list[str], table: pa.Table) -> list[str]:
    return list(dict.fromkeys(earlier + table.column_names))


def _regular_lines(lines: list[str]) -> pa.Table | None:
    """None unless each line is an object, and each key has values of one type."""
    all_objects = all(line[0] == "{" and line.rstrip()[-1] == "}" for line in lines)
    if not lines or not all_objects:
        return None
    return read_objects(pa.py_buffer("\n".join(lines).encode()), lines[0], len(lines))


def read_objects(data: pa.Buffer, first: str | bytes, count: int) -> pa.Table | None:
    """So many JSON objects, in one call of Arrow. None if it cannot read them, or finds another number."""
    try:
        # Arrow would turn text that looks like a date into a time.
        texts = [(key, pa.string()) for key, value in json.loads(first).items() if isinstance(value, str)]
        table = arrow_json.read_json(
            pa.BufferReader(data),
            arrow_json.ReadOptions(use_threads=False, block_size=len(data) + 1),
            arrow_json.ParseOptions(explicit_schema=pa.schema(texts)),
        )
        table.validate(full=True)
    except (ValueError, RecursionError, pa.ArrowException):
        return None
    return table if len(table) == count else None


def _may_be_altered(table: pa.Table, earlier: list[str], wanted: Wanted, path: str, settings: TableSettings) -> bool:
    """Whether Arrow's choice of a type may have changed a value: text to a time, or a long id to a float."""
    keys = _all_keys(earlier, table)
    for key, place in wanted.locate(keys, path).items():
        if keys[place] in table.column_names and not _type_is_safe(key, table[keys[place]], settings):
            return True
    return False


def _type_is_safe(key: str, column: pa.ChunkedArray, settings: TableSettings) -> bool:
    if key.startswith(HINT):
        return True
    if key.startswith((FEATURE, KEPT)) and holds_lists(column):
        return not is_categorical(key, settings)  # A category is its spelling.
    kind = column.type
    if key.startswith(OFFERED) and pa.types.is_list(kind):
        return "timestamp" not in str(kind) and "struct" not in str(kind)
    if key.startswith(FEATURE) and kind == ID_LISTS:
        return not is_categorical(key, settings)
    if key in ("candidates", CATALOGUE_EXCLUDED) and pa.types.is_list(kind):
        kind = kind.value_type
        if pa.types.is_struct(kind):
            ids = [field.type for field in kind if field.name in CANDIDATE_IDS]
            return (
                "timestamp" not in str(kind)
                and str(kind).count("struct") == 1
                and pa.float64() not in ids
                and len(ids) == 1
            )
    if kind != pa.float64():
        return not (pa.types.is_temporal(kind) or pa.types.is_nested(kind))
    if key == "timestamp":
        is_exact = pc.less(pc.abs(column), EXACT_FLOATS)
        return bool(pc.all(is_exact).as_py())
    return key in ("reward", "propensity", POSITION, WEIGHT) or key.startswith((FEATURE, KEPT, OUTCOME))


def _line_by_line(
    lines: dict[int, str], path: str, wanted: Wanted, settings: TableSettings
) -> Generator[Reject, None, pa.Table]:
    """Every value as text. Bad lines are removed from `lines`."""
    records = []
    for number, line in list(lines.items()):
        try:
            record = json.loads(line)
        except (ValueError, RecursionError):
            record = None
        if isinstance(record, dict):
            values = dict(inner_values(record)) | record if wanted.is_nested else record
            records.append({python_text(key): value for key, value in values.items()})
        else:
            del lines[number]
            yield Reject(path, number, "the line is not one JSON object", "", line[:REJECT_TEXT_LENGTH])
    keys = dict.fromkeys(key for record in records for key in record)
    roles = (wanted.required | wanted.optional).items()
    numeric = {fold(name) for role, name in roles if role != "timestamp" and holds_numbers(role, settings)}
    columns = {}
    for key in keys:
        spell = _number_text if fold(key or "") in numeric else python_text
        columns[key] = pa.array([spell(record.get(key)) for record in records], pa.string())
    return pa.table(columns)


def _number_text(value: object) -> str | None:
    """The number 1.125 gets another zero, or its point could be taken for a thousands mark."""
    text = python_text(value)
    has_three_decimals = type(value) is float and text is not None and text[-4:-3] == "." and text[-3:].isdigit()
    return f"{text}0" if has_three_decimals else text
