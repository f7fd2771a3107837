"""What a table's events may carry besides the columns that every log has. Each is an Arrow array under a key."""

from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa

Extras = Mapping[str, pa.Array]
CODED_LISTS = pa.list_(pa.dictionary(pa.int32(), pa.string()))  # Of candidates, or of one of their features.

KEPT = "kept:"  # Before a column's name. Its values are dictionary-encoded text, with "" for none.
OUTCOME = "outcome:"  # Before a column's name. float64.
POSITION = "position"  # The slot of a page, as the log numbers it.
UNPINNED = "unpinned_position"  # On a page with pins, its number among the slots that were chosen, from 1. Else 0.
WEIGHT = "weight"  # How many events a row of a sampled log stands for. float64.
KEY = "key"  # It names an event that may get a late reward. int64.
# Events that have this are late rewards. It is what each had earned before, and also stands before each outcome's key.
EARLIER = "earlier"
# These come with kept columns.
FILE, LINE = "file", "line"
LISTED = "listed"  # For each candidate as its row lists them, the place in the sorted pool.


def names_after(prefix: str, keys: Sequence[str] | Extras) -> list[str]:
    return [key.removeprefix(prefix) for key in keys if key.startswith(prefix)]


def no_values(count: int) -> pa.DictionaryArray:
    """A kept column that these events' file did not have."""
    return pa.DictionaryArray.from_arrays(pa.repeat(pa.scalar(0, pa.int32()), count), [""])


def concatenate(parts: Sequence[Extras], lengths: Sequence[int]) -> Extras:
    types = {key: column.type for part in parts for key, column in part.items()}
    joined = {}
    for key, kind in sorted(types.items()):
        columns = [part[key] if key in part else _absent(kind, n) for part, n in zip(parts, lengths, strict=True)]
        joined[key] = pa.concat_arrays(columns)
    return joined


def conformed(rows: pa.Table, schema: pa.Schema) -> pa.Table:
    """With these columns and types. A column that the rows lack is null."""
    given = set(rows.column_names)
    return pa.table(
        [rows[field.name] if field.name in given else pa.nulls(len(rows), field.type) for field in schema],
        schema=schema,
    )


def all_bytes(values: pa.Array) -> pa.Buffer:
    """Those of binary values, one after another. They are not copied."""
    if not len(values):
        return pa.py_buffer(b"")
    _, offsets, data = values.buffers()
    bounds = np.frombuffer(offsets, np.int32)[values.offset :]
    return data[int(bounds[0]) : int(bounds[len(values)])]


def _absent(kind: pa.DataType, count: int) -> pa.Array:
    return no_values(count) if pa.types.is_dictionary(kind) else pa.nulls(count, kind)
