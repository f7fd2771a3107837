"""Tables whose files Python reads and writes itself. Tasks write Parquet files, and the driver commits their list."""

import math
import zlib
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.dataset as ds
from deltalake import DeltaTable, Schema
from deltalake.exceptions import DeltaError
from deltalake.transaction import create_table_with_add_actions

from banditlib.core.errors import BanditError, PassingError, first_line, is_passing
from banditlib.store.lookup import StateFiles
from banditlib.store.open_log import DataFile, OpenLog, add_action
from banditlib.store.s3_access import storage_options
from banditlib.store.schemas import CHECKPOINT_INTERVAL, COPIED, MESSAGES, STATE_KEYS, TABLE_PROPERTIES, short_retention
from banditlib.store.snapshot import open_table, reading
from banditlib.store.staging import StagedFile, StagedFiles, Staging, write_files
from banditlib.store.storage import Storage
from banditlib.store.tables import NewRows, Tables

STAGING = "_staging"
SMALL_FILE_BYTES = 2**22  # Only these are merged, so that the cost does not grow with the table.
# Each lookup searches every file of state, and each refresh lists those of `progress`.
_LARGER_FILE_BYTES = {"user_state": 2**26, "item_state": 2**26, "progress": 2**25}
_BATCH_ROWS = 1024


class DeltaAccess(NamedTuple):
    """How `deltalake` finds a table."""

    uri: str
    options: dict[str, str]


class DirectTables(Tables):
    is_direct = True

    def __init__(self, root: str, storage: Storage) -> None:
        super().__init__(root)
        self.storage = storage
        self.indexes = f"{root}/{STAGING}/indexes"  # What is kept there lasts as long as the job.
        self._state_indexes: str | None = None  # By default each machine has its own, beside its copies.
        self._logs: dict[str, OpenLog] = {}
        self._trusts_own_logs = False
        self._opened: dict[str, ds.Dataset | None] | None = None  # The only writer keeps each until it changes it.
        self._opened_with: dict[str, str] = {}
        self._check_writer: Callable[[], None] = lambda: None  # It raises once another job may have taken over.

    @abstractmethod
    def temporary_folder(self) -> AbstractContextManager[str]:
        """One that tasks can reach. It is deleted at the end."""

    @abstractmethod
    def staging(self) -> AbstractContextManager[Staging]:
        """A place for the files that one step means to commit."""

    @abstractmethod
    def _has_commits(self, name: str) -> bool: ...

    @abstractmethod
    def _delta_access(self, name: str, with_files: bool = False) -> AbstractContextManager[DeltaAccess]: ...

    @abstractmethod
    def _placed(self, name: str, files: Sequence[StagedFile]) -> list[StagedFile]:
        """The same files, once they are in the table's folder."""

    @abstractmethod
    def _note_replaced(self, paths: Sequence[str]) -> None:
        """`deltalake` counts in whole hours, so each kind of storage keeps the exact time in its own way."""

    @abstractmethod
    def _expired(self, name: str, keep_seconds: float) -> set[str]:
        """The files in a table's folder that have not been part of it for this long."""

    def exists(self, name: str) -> bool:
        return self._is_known(name) or self._has_commits(name)

    def columns(self, name: str) -> list[str]:
        table = self._table(name)
        return [] if table is None else list(table.schema.names)

    def data_files(self, name: str) -> list[DataFile]:
        """Of a table, which may not exist."""
        with self.in_use:
            return list(self._log(name).files.values()) if self.exists(name) else []

    def files(self, name: str, first_segment: int = COPIED, last_segment: int | None = None) -> list[str]:
        """The paths of the files that may hold rows of these segments."""
        last = math.inf if last_segment is None else last_segment
        files = self.data_files(name)
        return [file.path for file in files if file.last_segment >= first_segment and file.first_segment <= last]

    def state_files(self, name: str, record_bytes: Mapping[str, int]) -> StateFiles:
        return StateFiles(self.storage, self.files(name), STATE_KEYS[name], record_bytes, self._state_indexes)

    def finder(self, name: str, ids: pa.Array, record_bytes: Mapping[str, int]) -> Callable[[], pa.Table]:
        return partial(self.state_files(name, record_bytes).found, ids)

    def item_finder(
        self, record_bytes: Mapping[str, int], foresee: Callable[[], np.ndarray]
    ) -> Callable[[np.ndarray], pa.Table]:
        return self.state_files("item_state", record_bytes).found_by_keys

    def collect(
        self, name: str, schema: pa.Schema, first_segment: int = COPIED, last_segment: int | None = None
    ) -> pa.Table:
        table = self._table(name)
        if table is None:
            return schema.empty_table()
        with reading(self.root):
            return table.to_table(schema.names, _of_segments(first_segment, last_segment)).cast(schema)

    def any_block(self, segment: int) -> bytes:
        table = self._table("events")
        assert table is not None
        with reading(self.root):
            rows = table.head(1, columns=["block"], filter=pc.field("segment") == segment)
        return bytes(rows["block"][0].as_py())

    def first_blocks(self, segment: int) -> list[bytes]:
        table = self._table("events")
        assert table is not None
        with reading(self.root):
            rows = table.to_table(["block"], (pc.field("segment") == segment) & (pc.field("start") == 0))
        return list(rows["block"].to_pylist())

    def count(self, name: str, first_segment: int = COPIED, last_segment: int | None = None) -> int:
        table = self._table(name)
        if table is None:
            return 0
        with reading(self.root):
            return int(table.count_rows(filter=_of_segments(first_segment, last_segment)))

    def append(self, name: str, rows: NewRows) -> None:
        self._write(name, rows, [])

    def overwrite(self, name: str, rows: NewRows, last_segment: int | None = None) -> None:
        self._write(name, rows, self.files(name, last_segment=last_segment))

    def discard(self, name: str, first_segment: int, last_segment: int | None) -> None:
        self._delete(name, self.files(name, first_segment, last_segment), _of_segments(first_segment, last_segment))

    def discard_until(self, name: str, time: int, before_segment: int) -> None:
        files = [file.path for file in self.data_files(name) if file.first_time <= time]
        old = pc.field("time") <= pa.scalar(time, MESSAGES.field("time").type)
        self._delete(name, files, old & (pc.field("segment") < before_segment))

    def merge_small_files(self, name: str, last_segment: int | None = None) -> None:
        limit = _LARGER_FILE_BYTES.get(name, SMALL_FILE_BYTES)
        last = math.inf if last_segment is None else last_segment
        small = [file for file in self.data_files(name) if file.size < limit and file.last_segment <= last]
        if len(small) > 1:
            with self._writing(name):
                self._rewrite(name, [file.path for file in small], keep=None)

    def shorten_log(self, name: str, keep_seconds: float) -> None:
        wanted = short_retention(keep_seconds)
        with self._writing(name), self._delta(name) as table:
            if not wanted.items() <= table.metadata().configuration.items():
                with self.in_use, self._delta(name) as current:
                    self._check_writer()
                    self._logs.pop(name, None)
                    current.alter.set_table_properties(wanted)
            self._check_writer()
            table.cleanup_metadata()

    def vacuum(self, name: str, keep_seconds: float) -> None:
        with self._writing(name):
            expired = self._expired(name, keep_seconds)
            with self.in_use:
                self._logs.pop(name, None)  # Nothing is deleted on the word of a log that may be out of date.
                self._forget_opened(name)
                expired -= set(self.files(name))  # One of them may have been on its way into the table.
            self._check_writer()
            self.storage.delete(sorted(expired))

    def read_file(self, name: str) -> bytes:
        path = f"{self.root}/{name}"
        with self._reading(name):
            return self.storage.read(path) if self.storage.exists(path) else b""

    def write_file(self, name: str, content: bytes) -> None:
        with self._writing(name):
            self._check_writer()
            self.storage.write(f"{self.root}/{name}", content)

    def _unused_for(self, name: str, hours: int, never_committed_too: bool = True) -> set[str]:
        with self._delta(name, with_files=True) as table:
            listed = table.vacuum(hours, dry_run=True, enforce_retention_duration=False, full=never_committed_too)
        return {f"{self.root}/{name}/{path}" for path in listed}

    def _write(self, name: str, rows: NewRows, replaced: Sequence[str]) -> None:
        with self._writing(name), self.staging() as staging:
            if isinstance(rows, pa.Table):
                rows = write_files(staging, name, rows.schema, rows.to_batches())
            assert isinstance(rows, StagedFiles)
            self._commit_files(name, rows, replaced)

    def _delete(self, name: str, candidates: Sequence[str], unwanted: pc.Expression) -> None:
        with self._writing(name):
            files = self._open(name, candidates).get_fragments() if candidates else []
            touched = [path for path, file in zip(candidates, files, strict=True) if file.count_rows(filter=unwanted)]
            if touched:
                self._rewrite(name, touched, keep=~unwanted)

    def _rewrite(self, name: str, files: Sequence[str], keep: pc.Expression | None) -> None:
        """Replace these files by one, which has their rows that meet `keep`."""
        old = self._open(name, files)
        batches = old.to_batches(filter=keep, batch_size=_BATCH_ROWS, batch_readahead=1, fragment_readahead=1)
        with self.staging() as staging:
            new = write_files(staging, name, old.schema, batches)
            self._commit_files(name, new, files, data_change=keep is not None)

    def _commit_files(self, name: str, new: StagedFiles, replaced: Sequence[str], data_change: bool = True) -> None:
        with self.in_use:
            self._check_writer()
            self._forget_opened(name)
            added = self._placed(name, new.files)
            if not self.exists(name):
                self._create(name, new._replace(files=added))
                return
            log = self._log(name)
            if not log.is_plain:
                raise BanditError(
                    f"cannot write to {self.root}/{name}: another program has turned on later features of Delta"
                )
            self._note_replaced(replaced)
            try:
                log.commit(added, replaced, data_change)
            except BaseException:
                del self._logs[name]  # The commit may have been stored all the same, or another program's.
                raise
            version = log.version
        # The tables take turns, so that no micro-batch waits for them all.
        if version % CHECKPOINT_INTERVAL == zlib.crc32(name.encode()) % CHECKPOINT_INTERVAL:
            with self._delta(name) as table:
                table.create_checkpoint()

    def _create(self, name: str, new: StagedFiles) -> None:
        added = [add_action(file, data_change=True) for file in new.files]
        schema = Schema.from_arrow(new.schema)
        with self._delta_access(name) as (uri, options):
            create_table_with_add_actions(uri, schema, added, configuration=TABLE_PROPERTIES, storage_options=options)

    def _table(self, name: str) -> ds.Dataset | None:
        if self._opened is None:
            return open_table(self.root, name)
        with self.in_use:
            if (options := storage_options(self.root)) != self._opened_with:  # Credentials expire.
                self._opened.clear()
                self._opened_with = options
            if name not in self._opened:
                self._opened[name] = open_table(self.root, name)
            return self._opened[name]

    def _forget_opened(self, name: str) -> None:
        if self._opened is not None:
            self._opened.pop(name, None)

    def _is_known(self, name: str) -> bool:
        log = self._logs.get(name)
        with self._reading(name):
            return log is not None and (self._trusts_own_logs or log.is_current)

    def _log(self, name: str) -> OpenLog:
        if not self._is_known(name):
            with self._reading(name), self._delta(name) as table:
                self._logs[name] = OpenLog(self.storage, f"{self.root}/{name}", table)
        return self._logs[name]

    @contextmanager
    def _delta(self, name: str, with_files: bool = False) -> Iterator[DeltaTable]:
        with self._delta_access(name, with_files) as (uri, options):
            yield DeltaTable(uri, storage_options=options)

    def _open(self, name: str, files: Sequence[str]) -> ds.Dataset:
        with self.in_use:
            schema = self._log(name).schema
        return ds.dataset(self.storage.local_files(files, "rewritten"), schema, format="parquet")

    def _reading(self, name: str) -> AbstractContextManager[None]:
        return _failing_as(f"cannot read the table {self.root}/{name}")

    def _writing(self, name: str) -> AbstractContextManager[None]:
        return _failing_as(f"cannot write to {self.root}/{name}")


@contextmanager
def _failing_as(what: str) -> Iterator[None]:
    try:
        yield
    except (OSError, DeltaError, pa.ArrowInvalid) as error:
        kind = PassingError if is_passing(error) else BanditError
        raise kind(f"{what}: {first_line(error)}") from error


def _of_segments(first: int, last: int | None) -> pc.Expression:
    from_first = pc.field("segment") >= first
    return from_first if last is None else from_first & (pc.field("segment") <= last)
