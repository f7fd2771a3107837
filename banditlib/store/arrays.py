"""Conversions between NumPy, Arrow and bytes."""

from collections.abc import Callable

import numpy as np
import pyarrow as pa


def to_lists(matrix: np.ndarray) -> pa.Array:
    offsets = np.arange(len(matrix) + 1, dtype=np.int32) * matrix.shape[1]
    return pa.ListArray.from_arrays(offsets, np.ascontiguousarray(matrix).reshape(-1))


def to_matrix(lists: pa.ChunkedArray) -> np.ndarray:
    """For one or more lists of equal length."""
    return lists.combine_chunks().flatten().to_numpy().reshape(len(lists), -1)


def to_binary(records: np.ndarray) -> pa.Array:
    """Each record's bytes. They are not copied, so the records must not change afterwards."""
    content = np.ascontiguousarray(records).view(np.uint8)
    offsets = pa.array(np.arange(len(records) + 1) * records.dtype.itemsize, pa.int32())
    return pa.Array.from_buffers(pa.binary(), len(records), [None, offsets.buffers()[1], pa.py_buffer(content)])


def mapped_numbers(path: str) -> np.ndarray:
    """A file of int64, of which only the parts that are used are read."""
    with pa.memory_map(path) as file:
        return np.frombuffer(file.read_buffer(), np.int64)


def to_bytes(rows: pa.Table | pa.RecordBatch, compression: str | None = "zstd") -> bytes:
    """Rows as an Arrow stream."""
    sink = pa.BufferOutputStream()
    options = pa.ipc.IpcWriteOptions(compression=compression, use_threads=False)
    with pa.ipc.new_stream(sink, rows.schema, options=options) as stream:
        stream.write(rows)
    return bytes(sink.getvalue())


def from_bytes(data: bytes | pa.Buffer) -> pa.Table:
    return _open(data).read_all()


def pack(columns: dict[str, np.ndarray | pa.Array], compressed: bool = True) -> bytes:
    """Arrays of any lengths, as one row of lists."""
    lists = [pa.ListArray.from_arrays([0, len(values)], values) for values in columns.values()]
    return to_bytes(pa.RecordBatch.from_arrays(lists, list(columns)), "zstd" if compressed else None)


def unpack(data: bytes | pa.Buffer, is_wanted: Callable[[str], bool] | None = None) -> dict[str, pa.Array]:
    """The arrays that are not wanted stay compressed."""
    reader = _open(data)
    if is_wanted is not None:
        wanted = [place for place, name in enumerate(reader.schema.names) if is_wanted(name)]
        reader = reader if len(wanted) == len(reader.schema) else _open(data, wanted)
    batch = reader.read_next_batch()
    return {name: column.values for name, column in zip(batch.schema.names, batch.columns, strict=True)}


def _open(data: bytes | pa.Buffer, fields: list[int] | None = None) -> pa.RecordBatchReader:
    return pa.ipc.open_stream(data, options=pa.ipc.IpcReadOptions(use_threads=False, included_fields=fields))
