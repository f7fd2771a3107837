"""The Delta tables under one folder, and the rule by which several of them commit together.

Delta commits one table at a time. So each row carries the `segment` that it belongs to, and counts only once the marker
table (`segments` for a log, `progress` for a run) has reached that segment. The marker is written last, and a job that
starts deletes the rows beyond it.

A marker table that was restored looks just as if a job had died before writing to it. So each commit is followed by a
small file, the *receipt*, which says how many segments the marker table has had.
"""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Protocol, Self, TypeAlias

import numpy as np
import pyarrow as pa

from banditlib.core.errors import BanditError
from banditlib.core.markers import Marker, ProgressMarker, SegmentMarker
from banditlib.store.migrate.markers import OldMarkers, is_old
from banditlib.store.schemas import COPIED, PROGRESS, SEGMENTS, check_version

_MARKER_SCHEMAS = {"segments": SEGMENTS, "progress": PROGRESS}
_TELLING_COLUMNS = 6


class Staged(Protocol):
    """Rows that tasks have made, and that are in no table yet. Each kind of `Tables` has its own."""

    def before(self, segment: int) -> Self:
        """Only the rows that belong to earlier segments."""


NewRows: TypeAlias = pa.Table | Staged


class Tables(ABC):
    """A kind of storage fills in the abstract methods."""

    is_direct = False  # Whether Python reads and writes the files itself. Only such tables take two threads' commits.

    def __init__(self, root: str) -> None:
        """`root` is a normalised path."""
        self.root = root
        self.uncompressed = {"events", "event_keys"}  # Their blocks are compressed already.
        # Held while a step needs the files that it has listed. Upkeep on another thread changes nothing meanwhile.
        self.in_use = threading.RLock()
        self._messages_in_use = threading.RLock()
        self.defers_checkpoints = False  # If so, its user must write those that are due.
        self.checkpoints_due: set[str] = set()
        self._current_markers: set[str] = set()  # The marker tables that are known to have the present format.

    def lock_of(self, name: str) -> AbstractContextManager[object]:
        """`in_use`, except that `messages` has its own. So a join can read that table while a segment is learnt.

        Only a job's main thread may hold both, so the order in which it takes them cannot lock two threads up.
        """
        return self._messages_in_use if name == "messages" else self.in_use

    @abstractmethod
    def exists(self, name: str) -> bool: ...

    @abstractmethod
    def columns(self, name: str) -> list[str]:
        """Of a table that exists."""

    @abstractmethod
    def collect(
        self, name: str, schema: pa.Schema, first_segment: int = COPIED, last_segment: int | None = None
    ) -> pa.Table:
        """Some columns of a small table, which may not exist. Those that it lacks are null."""

    @abstractmethod
    def finder(self, name: str, ids: pa.Array, record_bytes: Mapping[str, int]) -> Callable[[], pa.Table]:
        """What a task can call for the current segment, policy, id and state of some users or items."""

    @abstractmethod
    def item_finder(
        self, record_bytes: Mapping[str, int], foresee: Callable[[], np.ndarray]
    ) -> Callable[[np.ndarray], pa.Table]:
        """As `finder`, for at least the items whose `short_keys` the task gives.

        Where tasks cannot read the tables, `foresee` is asked for those keys beforehand.
        """

    @abstractmethod
    def any_block(self, segment: int) -> bytes:
        """One value of the column `block` of `events`, from a segment that has some."""

    @abstractmethod
    def first_blocks(self, segment: int) -> list[bytes]:
        """The values of the column `block` of `events` that hold a segment's first chunk."""

    @abstractmethod
    def count(self, name: str, first_segment: int = COPIED, last_segment: int | None = None) -> int:
        """How many rows these segments have in a table, which may not exist."""

    @abstractmethod
    def append(self, name: str, rows: NewRows) -> None:
        """The table gains any columns that it lacks."""

    @abstractmethod
    def rewrite(self, name: str, schema: pa.Schema, convert: Callable[[pa.Table], pa.Table]) -> None:
        """Give a table another schema, in one commit. Its rows are converted a part at a time."""

    @abstractmethod
    def overwrite(self, name: str, rows: NewRows, last_segment: int | None = None) -> None:
        """Rows that another thread has added for segments after `last_segment` stay."""

    @abstractmethod
    def discard(self, name: str, first_segment: int, last_segment: int | None) -> None:
        """Remove these segments' rows from a table, which may not exist."""

    @abstractmethod
    def discard_until(self, name: str, time: int, before_segment: int) -> None:
        """Remove the rows up to a time in microseconds, from the segments before this one."""

    @abstractmethod
    def merge_small_files(self, name: str, last_segment: int | None = None) -> None: ...

    @abstractmethod
    def scratch(self) -> AbstractContextManager["Tables"]:
        """An empty folder of tables that tasks can reach. It is deleted at the end."""

    @abstractmethod
    def vacuum(self, name: str, keep_seconds: float) -> None:
        """Delete the files that were replaced longer ago than this."""

    @abstractmethod
    def shorten_log(self, name: str, keep_seconds: float) -> None:
        """Have Delta forget commits and replaced files after this long, and not after its weeks."""

    @abstractmethod
    def read_file(self, name: str) -> bytes:
        """A small file beside the tables. It is empty if there is none."""

    @abstractmethod
    def write_file(self, name: str, content: bytes) -> None: ...

    def write_checkpoints(self) -> None:  # noqa: B027  # Spark's own writer leaves none due.
        """Those of Delta that are due."""

    def flush(self) -> None:  # noqa: B027  # Only a local disk holds commits back.
        """Make the latest commits outlast a loss of power."""

    def discard_from(self, name: str, segment: int) -> None:
        """Remove what an unfinished commit left: rows of this segment or a later one."""
        self.discard(name, segment, None)

    def check_not_restored(self, marker: str, segments: int, others: Iterable[str]) -> None:
        """Refuse a marker table that has lost segments which one of the `others` still has."""
        receipt = self.read_file(_receipt(marker))
        if receipt.isdigit() and int(receipt) > segments:
            for name in others:
                if self.count(name, segments):
                    raise restored_error(self.root, name, marker)
            self._write_receipt(marker, segments)  # All went back together, and from here a crash must resume.

    def append_all(self, rows: Mapping[str, NewRows]) -> None:
        for name, new_rows in rows.items():
            self.append(name, new_rows)

    def check_ours(self, name: str, schema: pa.Schema) -> None:
        """Refuse to touch someone else's table that has the name of one of ours."""
        if self.exists(name) and not _begins_alike(self.columns(name), schema.names):
            raise BanditError(f"{self.root}/{name} is a table that banditlib did not write; choose another --out")

    def compression(self, name: str) -> str:
        return "none" if name in self.uncompressed else "snappy"

    def commit_segments(self, rows: Mapping[str, NewRows], markers: Sequence[SegmentMarker]) -> None:
        self.append_all(rows)
        self._append_markers("segments", markers)

    def commit_progress(self, rows: Mapping[str, NewRows], markers: Callable[[], Sequence[ProgressMarker]]) -> None:
        """`markers` is called once the rows are written, since they say how long that took."""
        self.append_all(rows)
        self._append_markers("progress", markers())

    def convert_markers(self, name: str) -> None:
        """Give a marker table the present format."""
        if old := self._old_markers(name, _MARKER_SCHEMAS[name]):
            self.rewrite(name, _MARKER_SCHEMAS[name], old.converted)

    def _append_markers(self, name: str, markers: Sequence[Marker]) -> None:
        self.convert_markers(name)
        schema = _MARKER_SCHEMAS[name]
        self.append(name, pa.Table.from_pylist([marker.model_dump() for marker in markers], schema))
        self._write_receipt(name, markers[-1].segment + 1)

    def segments(self, first: int = 0) -> list[SegmentMarker]:
        """The log's markers from segment `first` on, in order."""
        return list(map(SegmentMarker.of_row, self.marker_rows("segments", SEGMENTS, first).to_pylist()))

    def _write_receipt(self, marker: str, segments: int) -> None:
        """A crash can leave it short or empty, which refuses nothing."""
        self.write_file(_receipt(marker), str(segments).encode())

    def marker_rows(self, name: str, schema: pa.Schema, first: int = 0) -> pa.Table:
        """Some columns of a marker table, checked and in order."""
        if first == 0:  # A newer format may have other columns, so its version is read alone.
            self.check_ours(name, _MARKER_SCHEMAS[name])
            check_version(self.collect(name, pa.schema([schema.field("format_version")])), self.root)
        rows = self.read_markers(name, schema, first)
        check_version(rows, self.root)  # A newer release may have added to a log that is being followed.
        check_unbroken(rows["segment"].to_numpy(), first, f"{self.root}/{name}")
        return rows.sort_by("segment")

    def read_markers(self, name: str, schema: pa.Schema, first: int, last: int | None = None) -> pa.Table:
        """As `collect`, for a marker table of any format version."""
        if old := self._old_markers(name, schema):
            return old.converted(self.collect(name, old.stored_schema, first, last))
        return self.collect(name, schema, first, last)

    def _old_markers(self, name: str, wanted: pa.Schema) -> OldMarkers | None:
        if name in self._current_markers or not self.exists(name):
            return None
        if not is_old(self.columns(name)):
            self._current_markers.add(name)
            return None
        encodings = self.collect(name, pa.schema([SEGMENTS.field("encoding")]), 0, 0)["encoding"]
        return OldMarkers(wanted, encodings[0].as_py())


def _receipt(marker: str) -> str:
    return f"_{marker}_receipt"


def _begins_alike(stored: Sequence[str], ours: Sequence[str]) -> bool:
    """Columns are only ever added, by a later release or by the user."""
    telling = min(len(ours), _TELLING_COLUMNS)
    return stored[:telling] == ours[:telling]


def check_unbroken(segments: np.ndarray, first: int, table: str) -> None:
    """A marker table has one row for each segment."""
    if not np.array_equal(np.sort(segments), np.arange(first, first + len(segments))):
        raise BanditError(f"{table} skips or repeats a segment: it was edited, or had two writers")


def restored_error(root: str, name: str, marker: str) -> BanditError:
    return BanditError(
        f"{root}/{name} does not agree with {marker}: a table was restored, edited or deleted. "
        "Restore all tables to one moment, or use another --out"
    )
