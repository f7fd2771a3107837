"""Tables whose files Python reads and writes itself. Tasks write Parquet files, and the driver commits their list.

One job changes their rows, but other programs may compact them at any time. So a commit that finds its version taken
is tried again, and one that would remove a file which has gone is planned again.
"""

import math
import time
import zlib
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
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
from banditlib.core.extras import conformed
from banditlib.store import table_rules
from banditlib.store.lookup import StateFiles
from banditlib.store.open_log import DataFile, OpenLog, OutdatedLogError, Selection, add_action
from banditlib.store.s3_access import storage_options
from banditlib.store.schemas import CHECKPOINT_INTERVAL, COPIED, STATE_KEYS, TABLE_PROPERTIES
from banditlib.store.snapshot import open_table, reading
from banditlib.store.staging import StagedFile, StagedFiles, Staging, is_our_file, write_files
from banditlib.store.storage import Storage
from banditlib.store.tables import NewRows, Tables

STAGING = "_staging"
SMALL_FILE_BYTES = 2**22  # Only these are merged, so that the cost does not grow with the table.
# Each lookup searches every file of state, and each refresh lists those of `progress`.
_LARGER_FILE_BYTES = {"user_state": 2**26, "item_state": 2**26, "progress": 2**25}
_BATCH_ROWS = 1024
_ATTEMPTS = 20
# What was read of a table is trusted for this long. Other programs keep its old commits and files for longer.
TRUSTED_SECONDS = table_rules.LEAST_LOG_SECONDS / 2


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
        self._log_checked_at: dict[str, float] = {}
        self._log_trusted_for = 0.0  # Seconds.
        self._checkpoint_rounds: dict[str, int] = {}
        self._opened: dict[str, ds.Dataset | None] | None = None  # Only a job keeps them, and for a while.
        self._opened_since = 0.0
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
        with self.lock_of(name):
            return list(self._log(name).files.values()) if self.exists(name) else []

    def files(self, name: str, first_segment: int = COPIED, last_segment: int | None = None) -> list[str]:
        """The paths of the files that may hold rows of these segments."""
        return [file.path for file in self.data_files(name) if Selection(first_segment, last_segment).may_be_in(file)]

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
            stored = [column for column in schema.names if column in table.schema.names]
            return conformed(table.to_table(stored, Selection(first_segment, last_segment).filter), schema)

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
            return int(table.count_rows(filter=Selection(first_segment, last_segment).filter))

    def append(self, name: str, rows: NewRows) -> None:
        with self._writing(name), self.lock_of(name):
            new = self._stored(name, rows)
            if self.exists(name):
                self._commit_files(name, new.files, [], schema=self._widened(name, new.schema))
            else:
                self._create(name, new)

    def overwrite(self, name: str, rows: NewRows, last_segment: int | None = None) -> None:
        with self._writing(name), self.lock_of(name):
            new = self._stored(name, rows)
            if self.exists(name):
                self._replace(name, Selection(None, last_segment), new.files)
            else:
                self._create(name, new)

    def rewrite(self, name: str, schema: pa.Schema, convert: Callable[[pa.Table], pa.Table]) -> None:
        def attempt() -> bool:
            old = self.files(name)
            parts = (convert(pa.table(batch)) for batch in _batches(self._open(name, old), None))
            new = self._written(name, schema, (batch for part in parts for batch in part.to_batches()))
            return self._commit_files(name, new, old, schema=schema)

        self._until_committed(name, attempt)

    def read_all(self, name: str) -> Iterator[pa.Table]:
        """Every row of a table, which may not exist, a part at a time."""
        for file in self.files(name):
            yield from map(pa.table, _batches(self._open(name, [file]), None))

    def edit(self, name: str, edited: Callable[[pa.Table], pa.Table | None]) -> None:
        """Write anew each file in which `edited` changes some rows. It gives None for those that stay as they are."""

        def edit_file(path: str) -> bool:
            file = self._open(name, [path])
            if all(edited(pa.table(batch)) is None for batch in _batches(file, None)):
                return True
            parts = ((rows, edited(rows)) for rows in map(pa.table, _batches(file, None)))
            batches = (batch for rows, new in parts for batch in (rows if new is None else new).to_batches())
            return self._commit_files(name, self._written(name, file.schema, batches), [path])

        self._until_committed(name, lambda: all(map(edit_file, self.files(name))))

    def purge(self, name: str) -> None:
        """Delete every file that is no longer part of a table, whoever wrote it and whatever its retention."""
        if self.exists(name):
            with self._writing(name):
                self._read_log(name)
                unused = self._unused_for(name, 0) - set(self.files(name))
                self._check_writer()
                self.storage.delete(sorted(unused))

    def discard(self, name: str, first_segment: int, last_segment: int | None) -> None:
        self._replace(name, Selection(first_segment, last_segment), [])

    def discard_until(self, name: str, time: int, before_segment: int) -> None:
        self._replace(name, Selection(None, before_segment - 1, time), [])

    def merge_small_files(self, name: str, last_segment: int | None = None) -> None:
        """If another program merges one of them meanwhile, its work stands."""
        limit = _LARGER_FILE_BYTES.get(name, SMALL_FILE_BYTES)
        last = math.inf if last_segment is None else last_segment
        small = [file.path for file in self.data_files(name) if file.size < limit and file.last_segment <= last]
        if len(small) > 1:
            with self._writing(name):
                self._commit_files(name, self._copied(name, small, None), small, data_change=False)

    def shorten_log(self, name: str, keep_seconds: float) -> None:
        def shorten(log: OpenLog) -> bool:
            if changes := table_rules.short_retention(log.properties, keep_seconds):
                log.set_properties(changes)
            return True

        with self._writing(name):
            self._commit(name, shorten)
            with self._delta(name) as table:
                if table_rules.may_trim_log(table.metadata().configuration):
                    self._check_writer()
                    table.cleanup_metadata()

    def vacuum(self, name: str, keep_seconds: float) -> None:
        with self._writing(name):
            with self.lock_of(name):
                log = self._read_log(name)  # Nothing is deleted on the word of a log that may be out of date.
            expired = self._expired(name, table_rules.file_retention(log.properties, keep_seconds))
            if not all(map(is_our_file, expired)):
                long_unused = self._unused_for(name, table_rules.OTHERS_FILE_HOURS)
                expired = {path for path in expired if is_our_file(path) or path in long_unused}
            # One of them may be on its way into the table. So this waits for any join, and `files` for any learning.
            with self.lock_of("messages"):
                pass
            expired -= set(self.files(name))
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

    def _stored(self, name: str, rows: NewRows) -> StagedFiles:
        """As files in the table's folder."""
        if isinstance(rows, pa.Table):
            return StagedFiles(rows.schema, self._written(name, rows.schema, rows.to_batches()))
        assert isinstance(rows, StagedFiles)
        return rows._replace(files=self._placed(name, rows.files))

    def _written(self, name: str, schema: pa.Schema, batches: Iterable[pa.RecordBatch]) -> list[StagedFile]:
        with self.staging() as staging:
            return self._placed(name, write_files(staging, name, schema, batches).files)

    def _copied(self, name: str, files: Sequence[str], keep: pc.Expression | None) -> list[StagedFile]:
        """New files, which have the rows of these that meet `keep`."""
        if not files:
            return []
        old = self._open(name, files)
        return self._written(name, old.schema, _batches(old, keep))

    def _widened(self, name: str, schema: pa.Schema) -> pa.Schema | None:
        """The table's schema with these columns too. None if it has them all."""
        stored = self._log(name).schema
        missing = [schema.field(name) for name in schema.names if stored.get_field_index(name) < 0]
        return pa.schema([*stored, *missing]) if missing else None

    def _replace(self, name: str, unwanted: Selection, added: Sequence[StagedFile]) -> None:
        self._until_committed(name, partial(self._try_to_replace, name, unwanted, added))

    def _until_committed(self, name: str, attempt: Callable[[], bool]) -> None:
        with self._writing(name):
            if attempt():
                return
            with self.lock_of(name):  # While our appends wait, another program runs out of files to merge.
                if not any(attempt() for _ in range(_ATTEMPTS)):
                    raise self._too_busy(name)

    def _try_to_replace(self, name: str, unwanted: Selection, added: Sequence[StagedFile]) -> bool:
        files = [file for file in self.data_files(name) if unwanted.may_be_in(file)]
        removed = [file.path for file in files if unwanted.covers(file)]
        mixed = self._with_some(name, [file.path for file in files if not unwanted.covers(file)], unwanted)
        if not (removed or mixed or added):
            return True
        kept = self._copied(name, mixed, ~unwanted.filter) if mixed else []
        if mixed and self._has_change_feed(name):
            # Its readers must be told only of the deleted rows. So these first get files of their own.
            doomed = self._copied(name, mixed, unwanted.filter)
            is_split = self._commit_files(name, kept + doomed, mixed, data_change=False)
            return is_split and self._commit_files(name, added, removed + [file.path for file in doomed])
        return self._commit_files(name, [*added, *kept], removed + mixed)

    def _with_some(self, name: str, files: Sequence[str], rows: Selection) -> list[str]:
        parts = self._open(name, files).get_fragments() if files else []
        return [path for path, part in zip(files, parts, strict=True) if part.count_rows(filter=rows.filter)]

    def _has_change_feed(self, name: str) -> bool:
        with self.lock_of(name):
            return table_rules.is_on(self._log(name).properties, "delta.enableChangeDataFeed")

    def _commit_files(
        self,
        name: str,
        added: Sequence[StagedFile],
        removed: Sequence[str],
        data_change: bool = True,
        schema: pa.Schema | None = None,
    ) -> bool:
        """False, with nothing committed, if another program has replaced one of the `removed` files."""

        def commit(log: OpenLog) -> bool:
            if not log.files.keys() >= set(removed):
                return False
            self._note_replaced(removed)
            log.commit(added, removed, data_change, schema)
            return True

        return self._commit(name, commit)

    def _commit(self, name: str, change: Callable[[OpenLog], bool]) -> bool:
        """Make a change to the newest version, and return what it returns."""
        with self.lock_of(name):
            self._forget_opened(name)
            for _ in range(_ATTEMPTS):
                self._check_writer()
                log = self._log(name)
                self._checkpoint_rounds.setdefault(name, _checkpoint_round(name, log.version))
                try:
                    result = change(log)
                    break
                except OutdatedLogError:
                    self._read_log(name)
                except BaseException:
                    del self._logs[name]  # The commit may have been stored all the same.
                    raise
            else:
                raise self._too_busy(name)
            if _checkpoint_round(name, log.version) > self._checkpoint_rounds[name]:
                self.checkpoints_due.add(name)
            self._checkpoint_rounds[name] = _checkpoint_round(name, log.version)
        if not self.defers_checkpoints:
            self.write_checkpoints()
        return result

    def write_checkpoints(self) -> None:
        for name in sorted(self.checkpoints_due):
            self.checkpoints_due.discard(name)
            with self._writing(name), self._delta(name) as table:
                table.create_checkpoint()

    def _too_busy(self, name: str) -> PassingError:
        return PassingError(f"cannot write to {self.root}/{name}: another program got ahead of {_ATTEMPTS} attempts")

    def _create(self, name: str, new: StagedFiles) -> None:
        self._check_writer()
        self._forget_opened(name)
        added = [add_action(file, data_change=True) for file in new.files]
        schema = Schema.from_arrow(new.schema)
        with self._delta_access(name) as (uri, options):
            create_table_with_add_actions(uri, schema, added, configuration=TABLE_PROPERTIES, storage_options=options)

    def _table(self, name: str) -> ds.Dataset | None:
        if self._opened is None:
            return open_table(self.root, name)
        with self.lock_of(name):
            options, now = storage_options(self.root), time.monotonic()  # Credentials expire.
            if options != self._opened_with or now > self._opened_since + TRUSTED_SECONDS:
                self._opened.clear()
                self._opened_with, self._opened_since = options, now
            table = self._opened[name] = self._opened.get(name) or open_table(self.root, name)
            return table

    def _forget_opened(self, name: str) -> None:
        if self._opened is not None:
            self._opened.pop(name, None)

    def _is_known(self, name: str) -> bool:
        """Whether the log in memory will do."""
        log, now = self._logs.get(name), time.monotonic()
        if log is None:
            return False
        if now < self._log_checked_at[name] + self._log_trusted_for:
            return True
        with self._reading(name):
            if not log.is_current:
                return False
        self._log_checked_at[name] = now
        return True

    def _log(self, name: str) -> OpenLog:
        return self._logs[name] if self._is_known(name) else self._read_log(name)

    def _read_log(self, name: str) -> OpenLog:
        self._forget_opened(name)
        now = time.monotonic()
        with self._reading(name), self._delta(name) as table:
            log = OpenLog(self.storage, f"{self.root}/{name}", table)
        if name in self._logs:
            self._note_replaced(list(self._logs[name].files.keys() - log.files.keys()))
        self._log_checked_at[name] = now
        self._logs[name] = log
        return log

    @contextmanager
    def _delta(self, name: str, with_files: bool = False) -> Iterator[DeltaTable]:
        with self._delta_access(name, with_files) as (uri, options):
            yield DeltaTable(uri, storage_options=options)

    def _open(self, name: str, files: Sequence[str]) -> ds.Dataset:
        with self.lock_of(name):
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


def _batches(files: ds.Dataset, keep: pc.Expression | None) -> Iterator[pa.RecordBatch]:
    yield from files.to_batches(filter=keep, batch_size=_BATCH_ROWS, batch_readahead=1, fragment_readahead=1)


def _checkpoint_round(name: str, version: int) -> int:
    """A table gets a checkpoint when this grows. The tables take turns, so that no micro-batch waits for them all."""
    return (version - zlib.crc32(name.encode())) // CHECKPOINT_INTERVAL
