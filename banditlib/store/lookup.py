"""Fetching some users' or items' records from the files of a state table, without reading the others'.

Parquet readers take a column whole, and a million records are gigabytes. So each file gets an index, which says where
each id's record is. Files never change, so an index is only a cache: whoever misses one makes it.
"""

import os
import uuid
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numba import uint64

from banditlib.compiled.bytes import word_at
from banditlib.compiled.hashes import SPARE_BITS, short_keys, wide_keys
from banditlib.compiled.jit import routine
from banditlib.compiled.keys import first_not_below
from banditlib.compiled.lanes import stretch
from banditlib.store.arrays import mapped_numbers
from banditlib.store.copies import INDEX_SUFFIX
from banditlib.store.schemas import found_schema
from banditlib.store.storage import Storage

_PREFIX = 4  # Parquet puts each value's length before it.
_NOT_IN_PLACE = -1
_BATCH_BYTES = 2**24
_DENSE_SPAN = 4  # Records within so many times their own size are read in one go,
_SHORT_SPAN_BYTES = 2**23  # and so are any within this distance.
_OPEN_INDEXES = 256
# The rows of an index, whose columns are in order of key.
_KEY, _CHECK, _SEGMENT, _GROUP, _ROW, _OFFSET = _FIELDS = range(6)


class StateFiles(NamedTuple):
    storage: Storage
    paths: Sequence[str]
    key: str  # The column of ids.
    record_bytes: Mapping[str, int]  # By policy.
    indexes: str | None  # A folder. Without one, each is kept beside this machine's copy of its file.

    def found(self, ids: pa.Array) -> pa.Table:
        return pa.Table.from_batches(self.find(ids), found_schema(self.key))

    def find(self, ids: pa.Array) -> Iterator[pa.RecordBatch]:
        """The current segment, policy, id and state of those `ids` that are stored."""
        if not len(ids):
            return
        local = self._replace(paths=self.storage.local_files(self.paths, self.key))
        indexes = [self._index(path) for path in local.paths]
        for label, size in self.record_bytes.items():
            wanted, files, entries = _newest_entries(indexes, *_index_keys(pa.repeat(label, len(ids)), ids))
            in_order = np.lexsort((entries[_ROW], entries[_GROUP], files))
            step = max(_BATCH_BYTES // size, 1)
            for first in range(0, len(in_order), step):
                part = in_order[first : first + step]
                columns = {"segment": entries[_SEGMENT, part], "policy": pa.repeat(label, len(part))}
                states = local._states(files[part], entries[:, part], size)
                yield pa.record_batch(columns | {self.key: ids.take(wanted[part]), "state": states})

    def found_by_keys(self, keys: np.ndarray) -> pa.Table:
        """As `found`, for the ids that have these `short_keys`."""
        left = np.unique(keys)
        ids = [pa.array([], pa.string())]
        for path in self.storage.local_files(self.paths, self.key) if len(left) else ():
            index = self._index(path)
            if index.shape[1] and len(left):
                places = np.searchsorted(index[_KEY], left << SPARE_BITS).clip(max=index.shape[1] - 1)
                is_here = index[_KEY, places] >> SPARE_BITS == left
                ids += [chunk.cast(pa.string()) for chunk in _values_at(path, self.key, index[:, places[is_here]])]
                left = left[~is_here]
        return self.found(pa.concat_arrays(ids))

    def _index(self, path: str) -> np.ndarray:
        return _opened_index(path, self.indexes, self.key, tuple(self.record_bytes.items()))

    def _states(self, files: np.ndarray, entries: np.ndarray, size: int) -> pa.Array:
        """The entries of one file are side by side."""
        records = np.empty((len(files), size), np.uint8)
        numbers, firsts, counts = np.unique(files, return_index=True, return_counts=True)
        for number, first, count in zip(numbers, firsts, counts, strict=True):
            own = slice(first, first + count)
            if not _read_in_place(self.paths[number], entries[_OFFSET, own], records[own]):
                return self._states_by_row_group(files, entries)
        offsets = np.arange(len(files) + 1, dtype=np.int32) * size
        return pa.Array.from_buffers(pa.binary(), len(files), [None, pa.py_buffer(offsets), pa.py_buffer(records)])

    def _states_by_row_group(self, files: np.ndarray, entries: np.ndarray) -> pa.Array:
        parts = [_values_at(self.paths[number], "state", entries[:, files == number]) for number in np.unique(files)]
        return pa.concat_arrays([chunk.cast(pa.binary()) for chunks in parts for chunk in chunks])


@lru_cache(_OPEN_INDEXES)
def _opened_index(path: str, folder: str | None, key: str, record_bytes: tuple[tuple[str, int], ...]) -> np.ndarray:
    stored = index_path(folder or str(Path(path).parent), path)
    if not stored.exists():
        stored.parent.mkdir(parents=True, exist_ok=True)
        unfinished = stored.with_name(uuid.uuid4().hex)
        _make_index(path, key, dict(record_bytes)).tofile(unfinished)
        unfinished.replace(stored)
    return mapped_numbers(str(stored)).reshape(len(_FIELDS), -1)


def _values_at(path: str, column: str, entries: np.ndarray) -> list[pa.Array]:
    """One column's values in these rows of a file, by row group."""
    if not entries.size:
        return []
    chunks = []
    with pq.ParquetFile(path) as file:
        for group in np.unique(entries[_GROUP]).tolist():
            values = file.read_row_group(group, [column], use_threads=False)[column]
            plain = values.cast(pa.large_binary())  # Another program may have written it as Arrow's views.
            chunks += plain.take(entries[_ROW, entries[_GROUP] == group]).chunks
    return chunks


def index_path(indexes: str, file: str) -> Path:
    return Path(indexes, f"{Path(file).name}{INDEX_SUFFIX}")


def _index_keys(policies: pa.Array, ids: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """A key starts with the id's short key, so that it can be found by that too."""
    _, checks = wide_keys(policies, ids)
    return (short_keys(ids) << SPARE_BITS) + short_keys(policies) % 2**SPARE_BITS, checks


def _newest_entries(
    indexes: Sequence[np.ndarray], keys: np.ndarray, checks: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The places of the keys that are stored, and for each the number of a file and its entry in that file's index."""
    order = np.argsort(keys)  # A search is quicker for keys that come in order.
    keys, checks = keys[order], checks[order]
    files = np.full(len(keys), -1)
    entries = np.full((len(_FIELDS), len(keys)), np.iinfo(np.int64).min)
    for number, index in enumerate(indexes):
        _take_newer(index, number, keys, checks, files, entries)
    stored = files >= 0
    return order[stored], files[stored], entries[:, stored]


@routine
def _take_newer(index: Any, number: int, keys: Any, checks: Any, files: Any, entries: Any) -> None:
    """Where the file with this `number` has a later row of a key, that replaces its place in `files` and `entries`."""
    count, place = index.shape[1], 0
    for row in range(len(keys)):
        place = first_not_below(index[_KEY], keys[row], place)  # Both are in order of key.
        own = place
        while own < count and index[_KEY, own] == keys[row] and index[_CHECK, own] != checks[row]:  # Another id's.
            own += 1
        if own < count and index[_KEY, own] == keys[row] and index[_SEGMENT, own] > entries[_SEGMENT, row]:
            files[row] = number
            for field in range(len(index)):
                entries[field, row] = index[field, own]


def _make_index(path: str, key: str, record_bytes: Mapping[str, int]) -> np.ndarray:
    """Of the rows with one key, the newest comes first."""
    with pq.ParquetFile(path, read_dictionary=["policy"]) as file:
        rows = file.read(["segment", "policy", key], use_threads=False).combine_chunks()
        policies = rows["policy"].combine_chunks()
        sizes = np.array([record_bytes[label] for label in policies.dictionary.to_pylist()], np.int64)
        places = _places(file, sizes[policies.indices.to_numpy()])
    keys, checks = _index_keys(policies.cast(pa.string()), rows[key].cast(pa.string()).combine_chunks())
    segments = rows["segment"].to_numpy()
    return np.vstack([keys, checks, segments, places]).take(np.lexsort((-segments, keys)), axis=1)


def _places(file: pq.ParquetFile, sizes: np.ndarray) -> np.ndarray:
    """Each row's group, its row in that, and its record's offset in the file."""
    parts = [np.zeros((3, 0), np.int64)]
    state = [column.path for column in file.schema].index("state")
    first_row = 0
    for group in range(file.num_row_groups):
        count = file.metadata.row_group(group).num_rows
        starts = np.append(0, np.cumsum(sizes[first_row : first_row + count] + _PREFIX))
        first_row += count
        column = file.metadata.row_group(group).column(state)
        # A second page would add a header of at least 17 bytes, and its own levels, to the 30 or so of the first.
        is_one_page = 0 < column.total_compressed_size - starts[-1] < 46
        offsets = np.full(count, _NOT_IN_PLACE)
        if is_one_page and column.compression == "UNCOMPRESSED" and not column.has_dictionary_page:
            offsets = column.data_page_offset + column.total_compressed_size - starts[-1] + starts[:-1]
        parts.append(np.stack([np.full(count, group), np.arange(count), offsets]))
    return np.hstack(parts)


def _read_in_place(path: str, offsets: np.ndarray, records: np.ndarray) -> bool:
    """Fill `records`, and say whether each had its length before it."""
    if (offsets == _NOT_IN_PLACE).any():
        return False
    if np.ptp(offsets) < max(_DENSE_SPAN * records.nbytes, _SHORT_SPAN_BYTES):
        return _read_together(path, offsets, records)
    lengths = np.zeros((len(offsets), 1), "<u4")
    with Path(path).open("rb", buffering=0) as file:
        if hasattr(os, "posix_fadvise"):  # The disk then fetches them side by side, in a third of the time.
            for offset in offsets.tolist():
                os.posix_fadvise(file.fileno(), offset, _PREFIX + records.shape[1], os.POSIX_FADV_WILLNEED)
        for offset, length, record in zip(offsets.tolist(), lengths, records, strict=True):
            if os.preadv(file.fileno(), [length.data, record.data], offset) < _PREFIX + len(record):
                return False
    return bool((lengths == records.shape[1]).all())


def _read_together(path: str, offsets: np.ndarray, records: np.ndarray) -> bool:
    size = records.shape[1]
    with pa.memory_map(path) as file:
        content = np.frombuffer(file.read_buffer(), np.uint8)
    if offsets.max() + _PREFIX + size > len(content):
        return False
    return bool(_copy_records(content, np.ascontiguousarray(offsets), records))


@routine
def _copy_records(content: Any, offsets: Any, records: Any) -> bool:
    size = records.shape[1]
    for row in range(len(offsets)):
        if word_at(content, offsets[row]) & uint64(2**32 - 1) != size:
            return False
        record, stored = records[row], stretch(content, offsets[row] + _PREFIX, size)
        for at in range(size):
            record[at] = stored[at]
    return True
