"""The table `event_keys`, by which a later command knows the events that a log already holds."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

from banditlib.core.tasks import Output, Rows
from banditlib.engines.reading import RowReading
from banditlib.formats.table.columns import Raw, Wanted
from banditlib.formats.table.duplicates import keys_to_store, restored_keys
from banditlib.formats.table.files import Read
from banditlib.formats.table.settings import TableSettings
from banditlib.ingestion.parts import SegmentResult
from banditlib.ingestion.table_sources import folder_as_table
from banditlib.store.arrays import from_bytes, to_bytes
from banditlib.store.listing import Files
from banditlib.store.schemas import EVENT_KEYS

_WANTED = Wanted({name: name for name in EVENT_KEYS.names}, {}, "")


@dataclass(frozen=True)
class StoredKeys(SegmentResult):
    """Only a log with event ids gets the table."""


def key_rows(segment: int, rows: pa.Table, finds_resent: bool) -> Iterator[Output]:
    """Of checked rows that have become events."""
    if rows["event_key"].null_count < len(rows):
        row = {"segment": segment, "block": to_bytes(keys_to_store(rows, finds_resent))}
        yield Rows("event_keys", segment, pa.RecordBatch.from_pylist([row], EVENT_KEYS))
        yield StoredKeys(segment)


def keys_reading(files: Files, log: str, segments: range, task: Callable[[Read], Iterator[Output]]) -> RowReading:
    """Of a log that has the table."""
    source = folder_as_table(files, f"{log}/event_keys")
    assert source is not None
    needed = (pc.field("segment") >= segments.start) & (pc.field("segment") < segments.stop)
    return RowReading(source, _WANTED, TableSettings(), task, needed)


def stored_keys(read: Read, segments: range, first_time: int, last_time: int) -> Iterator[pa.Table]:
    for record in read:
        assert isinstance(record, Raw)
        for segment, block in zip(record.columns["segment"].to_pylist(), record.columns["block"], strict=True):
            if segment in segments:
                keys = from_bytes(block.as_buffer())
                time = keys["time"].to_numpy()
                yield restored_keys(keys.filter((time >= first_time) & (time <= last_time)))
