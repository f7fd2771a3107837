"""Reading a run as of one commit, without a JVM, and safely while its job is writing."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.dataset as ds
from deltalake import DeltaTable
from deltalake.exceptions import DeltaError, TableNotFoundError
from pyarrow import fs

from banditlib.core.encoding import Encoding
from banditlib.core.errors import BanditError, PassingError, first_line, is_passing
from banditlib.core.extras import conformed
from banditlib.core.markers import ProgressMarker, StateBase
from banditlib.store.delta_access import delta_runtime, table_uri
from banditlib.store.latest import scan_latest
from banditlib.store.log_reader import UnusualTableError, read_table
from banditlib.store.migrate.markers import OldMarkers, is_old
from banditlib.store.paths import PathLike, is_local, normalise, require_text
from banditlib.store.s3_access import storage_options
from banditlib.store.schemas import PROGRESS, RUN_TABLES, STATE_KEYS, check_version
from banditlib.store.tables import check_unbroken

_ATTEMPTS = 20


def open_table(root: str, name: str) -> ds.Dataset | None:
    """The table as it is now, or None if nothing was ever committed to it. `root` is a normalised path."""
    path = f"{root}/{name}"
    try:
        if not is_local(path):
            return _open_remote_table(path)
        if not Path(path, "_delta_log").is_dir():
            return None
        require_text(path)
        try:
            return read_table(path)
        except (UnusualTableError, FileNotFoundError, pa.ArrowInvalid):  # Another program has been at its log.
            return open_local_table(path)
    except TableNotFoundError:
        return None
    except (DeltaError, OSError, pa.ArrowInvalid) as error:
        kind = PassingError if is_passing(error) else BanditError
        raise kind(f"cannot read the table {path}: {first_line(error)}") from None


def open_local_table(path: str, version: int | None = None) -> ds.Dataset:
    require_text(path)
    files = fs.SubTreeFileSystem(path, fs.LocalFileSystem())
    with table_uri(path) as uri:
        return DeltaTable(uri, version).to_pyarrow_dataset(filesystem=files)


def _open_remote_table(path: str) -> ds.Dataset:
    if path.startswith("dbfs:"):
        raise BanditError(f"only Spark can read {path}; name it by its mount, /dbfs or /Volumes")
    if misread := re.search(r"%[0-9a-fA-F]{2}|[#?]", path):  # Spark takes these as they stand, and `deltalake` not.
        raise BanditError(f"only Spark can read {path}, because of its '{misread[0]}'; copy it to a local folder")
    with delta_runtime(path):
        return DeltaTable(path, storage_options=storage_options(path)).to_pyarrow_dataset()


@contextmanager
def reading(root: str) -> Iterator[None]:
    """Turn a failure to read a table's files into a one-line error."""
    try:
        yield
    except (OSError, pa.ArrowInvalid) as error:
        cause = first_line(error)
        if isinstance(error, FileNotFoundError):
            cause += "; if its job has cleaned up since the run was opened, open it again"
        kind = PassingError if is_passing(error) else BanditError
        raise kind(f"cannot read the tables of {root}: {cause}") from None


class Snapshot:
    """The rows of a run's tables up to `last_segment`."""

    def __init__(
        self, root: str, tables: dict[str, ds.Dataset], last_segment: int, base: StateBase | None = None
    ) -> None:
        """Without a `base`, it is that of the last marker."""
        self._base = base
        self.root = root
        self.last_segment = last_segment
        self._tables = tables
        # In Python 3.11 `cached_property` has a lock that a fork may copy.
        self._markers: dict[int, ProgressMarker] = {}
        self._encoded_in: int | None = None

    @property
    def first(self) -> ProgressMarker:
        return self._marker(0)

    @property
    def last(self) -> ProgressMarker:
        return self._marker(self.last_segment)

    @property
    def settings(self) -> dict[str, Any]:
        return self.last.settings

    @property
    def encoding(self) -> Encoding:
        if self._encoded_in is None:
            self._encoded_in = 0
            if self.last.state_base.first_segment > 0:  # A later encoding has all state written anew.
                segments = self.read("progress", ["segment"], pc.field("encoding").is_valid())["segment"]
                self._encoded_in = pc.max(segments).as_py()
        encoding = self._marker(self._encoded_in).encoding
        assert encoding is not None
        return encoding

    @property
    def log_root(self) -> str:
        """The folder of the log that the run has learnt from."""
        return self.last.log or self.root

    @property
    def committed(self) -> pc.Expression:
        return pc.field("segment") <= self.last_segment

    @property
    def base(self) -> StateBase:
        return self._base or self.last.state_base

    def as_of(self, segment: int, state: dict[str, ds.Dataset]) -> "Snapshot":
        """An earlier version, whose state tables were made again elsewhere."""
        return Snapshot(self.root, self._tables | state, segment, StateBase())

    def only(self, name: str) -> "Snapshot":
        """One state table, which is little enough to send to a task."""
        return Snapshot(self.root, {name: self._tables[name]}, self.last_segment, self.base)

    def has(self, name: str) -> bool:
        return name in self._tables

    def schema(self, name: str) -> pa.Schema:
        return PROGRESS if name == "progress" else self._tables[name].schema

    def scan(self, name: str, columns: Sequence[str], where: pc.Expression | None = None) -> ds.Scanner:
        """The committed rows of a table. A state table may hold several of one user or item."""
        return self._tables[name].scanner(list(columns), self._among(name, where))

    def read(self, name: str, columns: Sequence[str], where: pc.Expression | None = None) -> pa.Table:
        with reading(self.root):
            if name != "progress":
                return self.scan(name, columns, where).to_table()
            wanted, stored = pa.schema(map(PROGRESS.field, columns)), self._tables[name].schema.names
            if is_old(stored):
                encodings = self.scan(name, ["encoding"], pc.field("segment") == 0).to_table()["encoding"]
                old = OldMarkers(wanted, encodings[0].as_py())
                return old.converted(self.scan(name, old.stored_schema.names, where).to_table())
            return conformed(self.scan(name, [one for one in columns if one in stored], where).to_table(), wanted)

    def marker_column(self, name: str, first: int, last: int) -> pa.ChunkedArray:
        rows = self.read("progress", ["segment", name], (pc.field("segment") >= first) & (pc.field("segment") <= last))
        return rows.sort_by("segment")[name]

    def current(
        self, name: str, columns: Sequence[str], where: pc.Expression | None = None
    ) -> Iterator[pa.RecordBatch]:
        """The current row of each user or item, among the rows that meet `where`."""
        return scan_latest(self._tables[name], STATE_KEYS[name], columns, self._among(name, where))

    def files(self, name: str) -> list[str]:
        """The Parquet files behind `scan`, which may also hold rows of later segments."""
        return [f"{self.root}/{name}/{file}" for file in self._tables[name].files]

    def _among(self, name: str, where: pc.Expression | None) -> pc.Expression:
        counted = self.committed
        if name in STATE_KEYS:
            counted &= pc.field("segment") >= self.base.first_segment
        return counted if where is None else counted & where

    def _marker(self, segment: int) -> ProgressMarker:
        """Without its bulk."""
        if segment not in self._markers:
            columns = [name for name in PROGRESS.names if name not in ("shared_state", "pairs", "tally", "total")]
            (row,) = self.read("progress", columns, pc.field("segment") == segment).to_pylist()
            self._markers[segment] = ProgressMarker.of_row(row)
        return self._markers[segment]


def open_snapshot(path: PathLike, known_segment: int = 0) -> Snapshot:
    """The run in this folder, as of its latest commit. The markers before a `known_segment` are not checked again."""
    root = normalise(path)
    if is_local(root) and not Path(root).exists():
        raise BanditError(f"{root} does not exist")
    progress, last_segment = _read_progress(root, known_segment)
    for _ in range(_ATTEMPTS):
        tables = {name: open_table(root, name) for name in RUN_TABLES}
        if (breakdowns := open_table(root, "breakdowns")) is not None:
            tables["breakdowns"] = breakdowns
        # A compaction follows a commit and drops rows that the commit replaced. If no commit came, none was dropped.
        before = last_segment
        progress, last_segment = _read_progress(root, before)
        if last_segment == before:
            missing = [name for name, table in tables.items() if table is None]
            if missing:
                raise BanditError(f"{root} has lost its table {missing[0]}")
            return Snapshot(root, tables | {"progress": progress}, last_segment)
    raise BanditError(f"{root} changed during each of {_ATTEMPTS} attempts to read it; try again")


def open_markers(root: str, known_segment: int) -> Snapshot:
    """Only the table `progress`, which is enough to tell whether the run has changed."""
    progress, last_segment = _read_progress(root, known_segment)
    return Snapshot(root, {"progress": progress}, last_segment)


def _read_progress(root: str, first: int) -> tuple[ds.Dataset, int]:
    progress = open_table(root, "progress")
    if progress is None and open_table(root, "segments") is not None:
        raise BanditError(f"{root} holds a log but no run yet; replay it, or wait for the job's first commit")
    not_a_run = BanditError(f"{root} is not a run, or its job has not committed anything yet")
    if progress is None or "format_version" not in progress.schema.names:
        raise not_a_run
    with reading(root):
        wanted = pc.field("segment") >= first if first else None  # A newer format may have other columns.
        check_version(progress.to_table(["format_version"], wanted), root)
        segments = progress.to_table(["segment"], wanted)["segment"].to_numpy()
    if not len(segments):
        if first:  # The run was restored or replaced.
            return _read_progress(root, 0)
        raise not_a_run
    check_unbroken(segments, first, f"{root}/progress")
    return progress, first + len(segments) - 1
