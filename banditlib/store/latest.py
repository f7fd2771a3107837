"""The latest row of each key.

The state tables are only appended to. Of the rows with one policy and one user or item, the one with the highest
segment is current.
"""

import math
from collections.abc import Iterator, Sequence
from typing import TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.dataset as ds

_Rows = TypeVar("_Rows", pa.Table, pa.RecordBatch)
_KEYS_AT_ONCE = 2_000_000
_BATCH_ROWS = 1024  # A record may be over a megabyte, and an Arrow column of bytes holds at most 2 GB.


def is_latest(rows: pa.Table, key: str) -> np.ndarray:
    """For each row, whether it is current. `key` is the column of ids."""
    newest_first = np.argsort(-rows["segment"].to_numpy(), kind="stable")
    ages = rows.select(["policy", key]).take(newest_first).append_column("age", pa.array(np.arange(len(rows))))
    youngest = ages.group_by(["policy", key], use_threads=False).aggregate([("age", "min")])
    latest = np.zeros(len(rows), bool)
    latest[newest_first[youngest["age_min"].to_numpy()]] = True
    return latest


def latest_rows(rows: pa.Table, key: str) -> pa.Table:
    """The current rows, in the order in which they were given."""
    if len(rows[key].unique()) == len(rows):
        return rows
    latest = is_latest(rows, key)
    return rows if latest.all() else rows.filter(latest)


def without_retired(rows: _Rows) -> _Rows:
    """Of current rows. One of `item_state` without features says that its item has retired."""
    if "features" not in rows.schema.names or not rows["features"].null_count:
        return rows
    kept: _Rows = rows.filter(rows["features"].is_valid())
    return kept


def scan_latest(table: ds.Dataset, key: str, columns: Sequence[str], among: pc.Expression) -> Iterator[pa.RecordBatch]:
    """Some columns of the current rows of a table that may not fit in memory.

    Only the rows that meet `among` count. It may test the segment, the policy and the id.
    """
    files = list(table.get_fragments(among))
    for file, latest in zip(files, _find_latest(files, table.schema, key, among), strict=True):
        if not latest.any():
            continue
        first = 0
        batches = file.to_batches(table.schema, list(columns), batch_size=_BATCH_ROWS, batch_readahead=1)
        for batch in batches:
            current = batch.filter(latest[first : first + len(batch)])
            first += len(batch)
            if len(current):
                yield current


def _find_latest(files: Sequence[ds.Fragment], schema: pa.Schema, key: str, among: pc.Expression) -> list[np.ndarray]:
    """`is_latest` for each file. Many users are taken a few buckets at a time, so that all ids are never held."""
    if not files:
        return []
    first_rows = np.cumsum([0] + [file.count_rows() for file in files])
    bucketed = "bucket" in schema.names
    passes = math.ceil(first_rows[-1] / _KEYS_AT_ONCE) if bucketed else 1
    columns = ["segment", "policy", key] + (["bucket"] if bucketed else [])
    latest = np.zeros(first_rows[-1], bool)
    for turn in range(passes):
        parts = []
        for file, first_row in zip(files, first_rows, strict=False):
            keys = file.to_table(schema, columns)
            keys = keys.append_column("row", pa.array(first_row + np.arange(len(keys))))
            if passes > 1:
                keys = keys.filter(keys["bucket"].to_numpy() % passes == turn)
            parts.append(keys.filter(among))
        current = latest_rows(pa.concat_tables(parts), key)
        latest[current["row"].to_numpy()] = True
    return np.split(latest, first_rows[1:-1])
