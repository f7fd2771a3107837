"""Searching every stored file for an id, through each layer of encoding."""

import io
import json
from contextlib import suppress
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq


def files_with(folder, user_id):
    files = [file for file in Path(folder).rglob("*") if file.is_file()]
    return sorted(str(file.relative_to(folder)) for file in files if holds(file.read_bytes(), user_id))


def holds(value, user_id):
    if isinstance(value, dict):
        return holds(list(value.values()), user_id)
    if isinstance(value, list | tuple):
        return any(holds(inner, user_id) for inner in value)
    if not isinstance(value, bytes):
        return isinstance(value, str) and holds(value.encode(), user_id)
    if user_id.encode() in value or json.dumps(user_id)[1:-1].encode() in value:
        return True
    if value.startswith(b"PAR1"):
        return holds_in_table(pq.read_table(io.BytesIO(value)), user_id)
    if value.startswith(b"\xff\xff\xff\xff"):
        with suppress(pa.ArrowException, OSError):
            return holds_in_table(pa.ipc.open_stream(value).read_all(), user_id)
    return False


def holds_in_table(table, user_id):
    texts = [column for column in table.columns if "string" in str(column.type) or "binary" in str(column.type)]
    dictionaries = [
        chunk.values.dictionary for column in texts for chunk in column.chunks if "list<item: dict" in str(chunk.type)
    ]
    return any(holds(column.to_pylist(), user_id) for column in [*texts, *dictionaries])
