"""Choosing a file's reader, and the readers of tables that have types of their own."""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.dataset as ds

from banditlib.core.errors import BanditError, first_line, is_passing
from banditlib.core.notices import Notice
from banditlib.formats.lines import open_bytes
from banditlib.formats.records import Duplicates, Reject
from banditlib.formats.table.columns import FEATURE, Raw, Wanted, column_at, fold, inner_values, locate_paths
from banditlib.formats.table.delimited import DelimitedReader
from banditlib.formats.table.json_lines import array_as_lines, read_json_lines
from banditlib.formats.table.lists import count_lengths, from_arrays, plain_numbers
from banditlib.formats.table.settings import TableSettings
from banditlib.formats.table.text import BLOCK_CHARACTERS, text_blocks
from banditlib.formats.table.values import python_text
from banditlib.formats.vw.dsjson import is_dsjson, read_dsjson
from banditlib.formats.vw.text import is_cb_adf, read_cb_adf

Read = Iterator[Raw | Reject | Duplicates | Notice]

_TEXT_SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson", ".json")
_BATCH_ROWS = 2**16
_BATCH_VALUES = 2**22
_SAMPLED_VALUES = 16
_PLAIN_CATEGORIES = ("string", "integer", "floating", "boolean", "datetime64", "date")
BUFFER_BYTES = 2**20  # Without a buffer, Arrow reads a row group's column whole, and one of lists may take gigabytes.


def is_parquet(name: str) -> bool:
    return name.lower().endswith((".parquet", ".pq"))


def is_table(name: str) -> bool:
    return is_parquet(name) or name.lower().removesuffix(".gz").endswith(_TEXT_SUFFIXES)


def read_file(path: str, name: str, wanted: Wanted, settings: TableSettings) -> Read:
    """A local file. Folders called `key=value` in its `name` are columns, as Spark and Hive write them."""
    if is_parquet(path):
        yield from _read_parquet(path, name, wanted)
    else:
        with open_bytes(path) as stream:
            yield from read_text(stream, path, name, wanted, settings)


def read_text(
    stream: Any, path: str, name: str, wanted: Wanted, settings: TableSettings, block_size: int = BLOCK_CHARACTERS
) -> Read:
    blocks = text_blocks(stream, path, settings.encoding, block_size)
    _, start = next(blocks, (1, ""))
    if not start.strip():
        return
    blocks = itertools.chain([(1, start)], blocks)
    if is_dsjson(start):
        yield from read_dsjson(blocks, path, name, wanted)
    elif is_cb_adf(start):
        yield from read_cb_adf(blocks, path, name, wanted)
    elif re.match(r"\s*\[\s*[{\]]", start):
        yield from read_json_lines([(1, array_as_lines(blocks, path))], path, name, wanted, settings)
    elif re.match(r"\s*\{", start) or name.lower().endswith((".jsonl", ".ndjson")):
        yield from read_json_lines(blocks, path, name, wanted, settings)
    else:
        yield from DelimitedReader(path, name, wanted, settings).read(blocks)


def read_pandas(frame: Any, name: str, wanted: Wanted) -> Iterator[Raw]:
    """A named index counts as a column."""
    levels = [level for level in frame.index.names if level is not None and level not in frame.columns]
    if levels:
        frame = frame.reset_index(levels)
    if wanted.is_nested:
        frame = _with_inner_columns(frame, wanted)
    places = wanted.locate([str(column) for column in frame.columns], name)
    lengths = {key: _list_length(frame.iloc[:, place]) for key, place in places.items() if key.startswith(FEATURE)}
    values_in_row = max(1, sum(lengths.values()))
    step = int(np.clip(_BATCH_VALUES // values_in_row, 1, _BATCH_ROWS))
    for first in range(0, len(frame), step):
        part = frame.iloc[first : first + step]
        columns = {}
        for key, place in places.items():
            convert = _lists_from_pandas if lengths.get(key) else _from_pandas
            columns[key] = convert(part.iloc[:, place])
        yield Raw(name, name, np.arange(len(part)) + first + 1, columns)


def _with_inner_columns(frame: Any, wanted: Wanted) -> Any:
    """Adds the wanted columns that lie within columns of dictionaries."""
    names = {fold(name) for name in (wanted.required | wanted.optional).values()}
    names -= {fold(str(column)) for column in frame.columns}
    inner: dict[str, list[Any]] = defaultdict(lambda: [None] * len(frame))
    for column, series in frame.items():
        is_outer = any(name.startswith(f"{fold(str(column))}.") for name in names)
        for row, value in enumerate(series if is_outer else ()):
            for name, inner_value in inner_values(value, f"{column}.") if isinstance(value, dict) else ():
                if fold(name) in names:
                    inner[name][row] = inner_value
    # Of objects, or one gap would turn long ids into floats.
    return frame.assign(**{name: np.fromiter(values, object) for name, values in inner.items()})


def _list_length(series: Any) -> int:
    """Of the longest list among a column's first values, or 0 if it seems to hold no lists."""
    if series.dtype.kind not in "OU":
        return 0
    sample = series.dropna().head(_SAMPLED_VALUES)
    texts = pa.array(map(python_text, sample), pa.string())
    return max(count_lengths(texts), default=0)


def _lists_from_pandas(series: Any) -> pa.Array:
    """Left to itself, Arrow would make a NaN in a list null, and refuse arrays of several types."""
    if series.dtype != object:
        return _from_pandas(series)
    missing = series.isna().to_numpy()
    arrays = [plain_numbers(value) for value in series]
    all_plain = all(array is not None or is_missing for array, is_missing in zip(arrays, missing, strict=True))
    if not all_plain or missing.all():
        return _from_pandas(series)
    return from_arrays(arrays)


def _from_pandas(series: Any) -> pa.Array:
    if series.dtype.name.startswith("interval"):
        series = series.astype("category")
    if series.dtype.name == "category" and series.cat.categories.inferred_type not in _PLAIN_CATEGORIES:
        codes = series.cat.codes.to_numpy()  # Such as the intervals of `pd.cut`, which Arrow cannot spell.
        labels = pa.array(map(python_text, series.cat.categories), pa.string())
        return pa.DictionaryArray.from_arrays(codes, labels, mask=codes < 0)
    try:
        column = pa.array(series, from_pandas=True)
    except (pa.ArrowException, OverflowError, TypeError, UnicodeError):  # Values of several types.
        return pa.array(map(python_text, series), pa.string(), mask=series.isna().to_numpy(), size=len(series))
    return column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column


def _read_parquet(path: str, name: str, wanted: Wanted) -> Iterator[Raw]:
    import pyarrow.parquet as pq

    constants = _partition_values(name)
    try:
        with pa.OSFile(path) as handle, pq.ParquetFile(handle, buffer_size=BUFFER_BYTES, pre_buffer=False) as file:
            schema = file.schema_arrow
            stored = set(schema.names)
            for column in constants:
                schema = schema if column in stored else schema.append(pa.field(column, pa.string()))
            paths = locate_paths(schema, wanted, path)
            to_read = list(stored & {names[0] for names in paths.values()})
            first = 1
            for batch in file.iter_batches(batch_rows(file.metadata), columns=to_read, use_threads=False):
                columns = {
                    key: column_at(batch, names) if names[0] in stored else pa.repeat(constants[names[0]], len(batch))
                    for key, names in paths.items()
                }
                yield Raw(path, name, np.arange(len(batch)) + first, columns)
                first += len(batch)
    except (pa.ArrowException, OSError) as error:
        if is_passing(error):
            raise
        raise BanditError(f"cannot read {path} as Parquet: {first_line(error)}") from None


def _partition_values(name: str) -> dict[str, str]:
    values = {}
    for folder in name.split("/")[:-1]:
        if "=" in folder:
            key, value = folder.split("=", 1)
            values[unquote(key)] = unquote(value).replace("__HIVE_DEFAULT_PARTITION__", "")
    return values


def batch_rows(metadata: Any) -> int:
    """Fewer for a file of wide rows or long lists, which bounds the memory that a batch takes."""
    values = 0
    for number in range(metadata.num_row_groups):
        group = metadata.row_group(number)
        values += sum(group.column(column).num_values for column in range(group.num_columns))
    rows = _BATCH_VALUES * metadata.num_rows // max(values, 1)
    return int(np.clip(rows, 1, _BATCH_ROWS))


def read_delta_file(file: ds.Fragment, schema: pa.Schema, path: str, name: str, wanted: Wanted) -> Iterator[Raw]:
    """`schema` is the table's. It has the partition columns too, and any that were added after the file was written."""
    columns = {key: pc.field(*names) for key, names in locate_paths(schema, wanted, path).items()}
    first_line_number = 1
    buffered = ds.ParquetFragmentScanOptions(use_buffered_stream=True, buffer_size=BUFFER_BYTES, pre_buffer=False)
    try:
        size = batch_rows(file.metadata)
        batches = file.to_batches(schema, columns, batch_size=size, batch_readahead=1, fragment_scan_options=buffered)
        for batch in batches:
            lines = np.arange(len(batch)) + first_line_number
            first_line_number += len(batch)
            yield Raw(path, name, lines, {key: batch[key] for key in columns})
    except (pa.ArrowException, OSError) as error:
        if is_passing(error):
            raise
        raise BanditError(f"cannot read {path} as Parquet: {first_line(error)}") from None
