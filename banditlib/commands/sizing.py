"""Guessing how many events local input holds, from its metadata and the starts of its files."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from banditlib.jobs.ingestion.table_sources import find_tables
from banditlib.jobs.inputs import Inputs
from banditlib.readers.lines import READING_ERRORS, inflated
from banditlib.readers.table.files import is_parquet
from banditlib.store.history import LogHistory
from banditlib.store.listing import Files
from banditlib.store.local import LocalTables

_SAMPLE_BYTES = 2**25  # Of text. The inflater reads half a megabyte ahead, which must not matter.


def holds_more_than(given: Inputs, limit: int) -> bool:
    """It stops looking once the limit is passed."""
    total = 0
    for events in _event_counts(given):
        total += events
        if total > limit:
            return True
    return False


def _event_counts(given: Inputs) -> Iterator[int]:
    yield from map(len, given.frames)
    logs = [path for path in given.paths if LocalTables(path).exists("segments")]
    for log in logs:
        yield LogHistory(LocalTables(log)).totals.events
    for source in find_tables(Files(), [path for path in given.paths if path not in logs]):
        for path in source.files if source.is_folder else [source.path]:
            # The job will say what is wrong with a file that cannot be read.
            with suppress(pa.ArrowException, *READING_ERRORS):
                yield pq.read_metadata(path).num_rows if is_parquet(path) else _lines(Path(path))


def _lines(path: Path) -> int:
    with path.open("rb") as file:
        text = inflated(file).read(_SAMPLE_BYTES)
        used = file.tell()
    lines = max(text.count(b"\n"), text.count(b"\r"))
    return lines * path.stat().st_size // max(used, 1)
