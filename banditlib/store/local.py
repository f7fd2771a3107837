"""Tables on the local file system. Tasks write the Parquet files, and the driver commits the list of them."""

import math
import shutil
import time
import uuid
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.dataset as ds
from deltalake import DeltaTable, Schema
from deltalake.exceptions import DeltaError
from deltalake.transaction import create_table_with_add_actions
from filelock import FileLock, Timeout

from banditlib.core.errors import BanditError, PassingError, first_line, is_passing
from banditlib.store.delta_access import require_runtime, table_uri
from banditlib.store.lookup import StateFiles, index_path
from banditlib.store.open_log import DataFile, OpenLog, add_action, moved_into
from banditlib.store.paths import require_text
from banditlib.store.schemas import CHECKPOINT_INTERVAL, COPIED, MESSAGES, STATE_KEYS, TABLE_PROPERTIES, found_schema
from banditlib.store.snapshot import open_table, reading
from banditlib.store.staging import StagedFiles, Staging, write_files
from banditlib.store.tables import NewRows, Tables

SMALL_FILE_BYTES = 2**22  # Only these are merged, so that the cost does not grow with the table.
# Each lookup searches every file of state, and each refresh lists those of `progress`.
_LARGER_FILE_BYTES = {"user_state": 2**26, "item_state": 2**26, "progress": 2**25}
_LEAST_LOG_SECONDS = 60  # So that no reader loses the log while it opens a table.
_STAGING = "_staging"
_INDEXES = "indexes"
_BATCH_ROWS = 1024
# Safe because the folder's lock admits one writer. Otherwise a commit needs hard links, which some mounts lack.
_STORAGE_OPTIONS = {"allow_unsafe_rename": "true"}


class LocalTables(Tables):
    def __init__(self, root: str) -> None:
        super().__init__(root)
        self.indexes = str(Path(root, _STAGING, _INDEXES))  # What is kept there lasts as long as the job.
        self._logs: dict[str, OpenLog] = {}

    @contextmanager
    def sole_writer(self) -> Iterator[None]:
        """Refuse a second writer. The system frees the lock however the process ends."""
        require_text(self.root)
        require_runtime(self.root)
        try:
            Path(self.root).mkdir(parents=True, exist_ok=True)
            lock = FileLock(Path(self.root, ".lock")).acquire(timeout=0)
        except Timeout:
            raise BanditError(f"another job is writing to {self.root}; stop it or choose another folder") from None
        except OSError as error:
            raise BanditError(f"cannot write to {self.root}: {error.strerror}") from None
        with lock:
            shutil.rmtree(Path(self.root, _STAGING), ignore_errors=True)  # What a killed job left.
            try:
                yield
            finally:
                shutil.rmtree(Path(self.root, _STAGING), ignore_errors=True)

    @contextmanager
    def scratch(self) -> Iterator[Tables]:
        with self.staging() as staging:
            yield LocalTables(staging.folder)

    @contextmanager
    def staging(self) -> Iterator[Staging]:
        """A place for one step's files. Those that were not committed are deleted at its end."""
        folder = Path(self.root, _STAGING, uuid.uuid4().hex)
        try:
            with self._writing(_STAGING):
                folder.mkdir(parents=True)
            yield Staging(str(folder), frozenset(self.uncompressed))
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    def exists(self, name: str) -> bool:
        is_known = name in self._logs and self._logs[name].is_current
        return is_known or any(Path(self.root, name, "_delta_log").glob("*.json"))

    def columns(self, name: str) -> list[str]:
        table = open_table(self.root, name)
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
        return StateFiles(self.files(name), STATE_KEYS[name], record_bytes, self.indexes)

    def finder(self, name: str, ids: pa.Array, record_bytes: Mapping[str, int]) -> Callable[[], pa.Table]:
        return partial(_found, self.state_files(name, record_bytes), ids)

    def collect(
        self, name: str, schema: pa.Schema, first_segment: int = COPIED, last_segment: int | None = None
    ) -> pa.Table:
        table = open_table(self.root, name)
        if table is None:
            return schema.empty_table()
        with reading(self.root):
            return table.to_table(schema.names, _of_segments(first_segment, last_segment)).cast(schema)

    def any_block(self, segment: int) -> bytes:
        table = open_table(self.root, "events")
        assert table is not None
        with reading(self.root):
            rows = table.head(1, columns=["block"], filter=pc.field("segment") == segment)
        return bytes(rows["block"][0].as_py())

    def first_blocks(self, segment: int) -> list[bytes]:
        table = open_table(self.root, "events")
        assert table is not None
        with reading(self.root):
            rows = table.to_table(["block"], (pc.field("segment") == segment) & (pc.field("start") == 0))
        return list(rows["block"].to_pylist())

    def count(self, name: str, first_segment: int = COPIED, last_segment: int | None = None) -> int:
        table = open_table(self.root, name)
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
        """Have Delta forget commits and replaced files after this long, and not after its weeks."""
        interval = f"interval {max(math.ceil(keep_seconds), _LEAST_LOG_SECONDS)} seconds"
        wanted = {"delta.logRetentionDuration": interval, "delta.deletedFileRetentionDuration": interval}
        with self._writing(name), self._delta(name) as table:
            if not wanted.items() <= table.metadata().configuration.items():
                with self.in_use, self._delta(name) as current:
                    current.alter.set_table_properties(wanted)
            table.cleanup_metadata()

    def vacuum(self, name: str, keep_seconds: float) -> None:
        with self._writing(name):
            # `deltalake` counts in whole hours. The rest is told from the time that a commit leaves on a file.
            hours = int(keep_seconds // 3600)
            with self._delta(name, with_files=True) as table:
                listed = table.vacuum(hours, dry_run=True, enforce_retention_duration=False, full=True)
            # One of them may have been on its way into the table.
            for file in {Path(self.root, name, path) for path in listed} - set(map(Path, self.files(name))):
                if file.exists() and time.time() - file.stat().st_mtime >= keep_seconds:
                    file.unlink()

    def read_file(self, name: str) -> bytes:
        file = Path(self.root, name)
        return file.read_bytes() if file.exists() else b""

    def write_file(self, name: str, content: bytes) -> None:
        with self._writing(name):
            Path(self.root, name).write_bytes(content)

    def _write(self, name: str, rows: NewRows, replaced: Sequence[str]) -> None:
        with self._writing(name), self.staging() as staging:
            if isinstance(rows, pa.Table):
                rows = write_files(staging, name, rows.schema, rows.to_batches())
            assert isinstance(rows, StagedFiles)
            self._commit_files(name, rows, replaced)

    def _delete(self, name: str, candidates: Sequence[str], unwanted: pc.Expression) -> None:
        with self._writing(name):
            files = self._open(name, candidates).get_fragments() if candidates else []
            touched = [file.path for file in files if file.count_rows(filter=unwanted)]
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
        folder = Path(self.root, name)
        (folder / "_delta_log").mkdir(parents=True, exist_ok=True)
        with self.in_use:
            added = [moved_into(folder, file) for file in new.files]
            if not self.exists(name):
                self._create(folder, new._replace(files=added))
                return
            log = self._log(name)
            if not log.is_plain:
                raise BanditError(f"cannot write to {folder}: another program has turned on later features of Delta")
            for file in replaced:
                Path(file).touch()  # From now `vacuum` counts how long it has been unused.
                index_path(self.indexes, file).unlink(missing_ok=True)
            log.commit(added, replaced, data_change)
            version = log.version
        # The tables take turns, so that no micro-batch waits for them all.
        if version % CHECKPOINT_INTERVAL == zlib.crc32(name.encode()) % CHECKPOINT_INTERVAL:
            with self._delta(name) as table:
                table.create_checkpoint()

    def _create(self, folder: Path, new: StagedFiles) -> None:
        added = [add_action(file, data_change=True) for file in new.files]
        schema = Schema.from_arrow(new.schema)
        with table_uri(str(folder)) as uri:
            create_table_with_add_actions(
                uri, schema, added, configuration=TABLE_PROPERTIES, storage_options=_STORAGE_OPTIONS
            )

    def _log(self, name: str) -> OpenLog:
        if name not in self._logs or not self._logs[name].is_current:
            try:
                with self._delta(name) as table:
                    self._logs[name] = OpenLog(Path(self.root, name), table)
            except (DeltaError, OSError) as error:
                raise BanditError(f"cannot read the table {self.root}/{name}: {first_line(error)}") from None
        return self._logs[name]

    @contextmanager
    def _delta(self, name: str, with_files: bool = False) -> Iterator[DeltaTable]:
        with table_uri(f"{self.root}/{name}", with_files) as uri:
            yield DeltaTable(uri, storage_options=_STORAGE_OPTIONS)

    def _open(self, name: str, files: Sequence[str]) -> ds.Dataset:
        with self._delta(name) as table:
            schema = pa.schema(table.schema().to_arrow())
        return ds.dataset(list(files), schema, format="parquet")

    @contextmanager
    def _writing(self, name: str) -> Iterator[None]:
        try:
            yield
        except (OSError, DeltaError, pa.ArrowInvalid) as error:
            kind = PassingError if is_passing(error) else BanditError
            raise kind(f"cannot write to {self.root}/{name}: {first_line(error)}") from error


def _of_segments(first: int, last: int | None) -> pc.Expression:
    from_first = pc.field("segment") >= first
    return from_first if last is None else from_first & (pc.field("segment") <= last)


def _found(files: StateFiles, ids: pa.Array) -> pa.Table:
    return pa.Table.from_batches(files.find(ids), found_schema(files.key))
