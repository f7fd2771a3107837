"""Tables on the local file system. Tasks write the Parquet files, and `deltalake` commits the list of them."""

import json
import shutil
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.dataset as ds
from deltalake import DeltaTable, Schema
from deltalake.exceptions import DeltaError
from deltalake.transaction import AddAction, RemoveAction, create_table_with_add_actions
from filelock import FileLock, Timeout

from banditlib.core.errors import BanditError, PassingError, first_line, is_passing
from banditlib.store.delta_access import require_runtime, table_uri
from banditlib.store.paths import require_text
from banditlib.store.schemas import COPIED, MESSAGES, TABLE_PROPERTIES
from banditlib.store.snapshot import open_table, reading
from banditlib.store.staging import StagedFile, StagedFiles, Staging, write_files
from banditlib.store.tables import NewRows, Tables

SMALL_FILE_BYTES = 2**22  # Only these are merged, so that the cost does not grow with the table.
_STAGING = "_staging"
_BATCH_ROWS = 1024
# Safe because the folder's lock admits one writer. Otherwise a commit needs hard links, which some mounts lack.
_STORAGE_OPTIONS = {"allow_unsafe_rename": "true"}


class LocalTables(Tables):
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
            try:
                yield
            finally:
                shutil.rmtree(Path(self.root, _STAGING), ignore_errors=True)  # Also what a killed job left.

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
        return any(Path(self.root, name, "_delta_log").glob("*.json"))

    def columns(self, name: str) -> list[str]:
        table = open_table(self.root, name)
        return [] if table is None else list(table.schema.names)

    def files(self, name: str, may_match: pc.Expression | None = None) -> list[str]:
        """A table's Parquet files, less those in which no row can meet `may_match`."""
        table = open_table(self.root, name)
        if table is None:
            return []
        return [f"{self.root}/{name}/{file.path}" for file in table.get_fragments(may_match)]

    def collect(self, name: str, schema: pa.Schema, first_segment: int = COPIED) -> pa.Table:
        table = open_table(self.root, name)
        if table is None:
            return schema.empty_table()
        with reading(self.root):
            return table.to_table(schema.names, pc.field("segment") >= first_segment).cast(schema)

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
        wanted = pc.field("segment") >= first_segment
        if last_segment is not None:
            wanted &= pc.field("segment") <= last_segment
        with reading(self.root):
            return int(table.count_rows(filter=wanted))

    def append(self, name: str, rows: NewRows) -> None:
        self._write(name, rows, "append")

    def overwrite(self, name: str, rows: NewRows) -> None:
        self._write(name, rows, "overwrite")

    def discard_from(self, name: str, segment: int) -> None:
        self._delete(name, pc.field("segment") >= segment)

    def discard_messages(self, until: int, before_segment: int) -> None:
        old = pc.field("time") <= pa.scalar(until, MESSAGES.field("time").type)
        self._delete("messages", old & (pc.field("segment") < before_segment))

    def merge_small_files(self, name: str) -> None:
        with self._writing(name):
            small = [file for file in self.files(name) if Path(file).stat().st_size < SMALL_FILE_BYTES]
            if len(small) > 1:
                self._rewrite(name, small, keep=None)

    def vacuum(self, name: str, keep_seconds: float) -> None:
        with self._writing(name):
            # `deltalake` counts in whole hours. The rest is told from the time that a commit leaves on a file.
            hours = int(keep_seconds // 3600)
            with self._delta(name, with_files=True) as table:
                unused = table.vacuum(hours, dry_run=True, enforce_retention_duration=False, full=True)
            for relative_path in unused:
                file = Path(self.root, name, relative_path)
                if file.exists() and time.time() - file.stat().st_mtime >= keep_seconds:
                    file.unlink()

    def read_file(self, name: str) -> bytes:
        file = Path(self.root, name)
        return file.read_bytes() if file.exists() else b""

    def write_file(self, name: str, content: bytes) -> None:
        with self._writing(name):
            Path(self.root, name).write_bytes(content)

    def _write(self, name: str, rows: NewRows, mode: str) -> None:
        with self._writing(name), self.staging() as staging:
            if isinstance(rows, pa.Table):
                rows = write_files(staging, name, rows.schema, rows.to_batches())
            assert isinstance(rows, StagedFiles)
            self._commit_files(name, rows, self.files(name) if mode == "overwrite" else [], mode)

    def _delete(self, name: str, unwanted: pc.Expression) -> None:
        if not self.exists(name):
            return
        with self._writing(name):
            candidates = self.files(name, unwanted)
            touched = [file for file in candidates if self._open(name, [file]).count_rows(filter=unwanted)]
            if touched:
                self._rewrite(name, touched, keep=~unwanted)

    def _rewrite(self, name: str, files: Sequence[str], keep: pc.Expression | None) -> None:
        """Replace these files by one, which has their rows that meet `keep`."""
        old = self._open(name, files)
        batches = old.to_batches(filter=keep, batch_size=_BATCH_ROWS, batch_readahead=1, fragment_readahead=1)
        with self.staging() as staging:
            new = write_files(staging, name, old.schema, batches)
            self._commit_files(name, new, files, "append", data_change=keep is not None)

    def _commit_files(
        self, name: str, new: StagedFiles, replaced: Sequence[str], mode: str, data_change: bool = True
    ) -> None:
        folder = Path(self.root, name)
        (folder / "_delta_log").mkdir(parents=True, exist_ok=True)
        added = [_move_into(folder, file, data_change) for file in new.files]
        schema = Schema.from_arrow(new.schema)
        if not self.exists(name):
            with table_uri(str(folder)) as uri:
                create_table_with_add_actions(
                    uri, schema, added, configuration=TABLE_PROPERTIES, storage_options=_STORAGE_OPTIONS
                )
            return
        removed = []
        for file in map(Path, replaced):
            file.touch()  # From now `vacuum` counts how long it has been unused.
            if mode == "append":  # An overwrite lists the files that it removes by itself.
                removed.append(RemoveAction(file.name, data_change, _now_in_milliseconds(), file.stat().st_size, {}))
        with self._delta(name) as table:
            table.create_write_transaction([*added, *removed], mode, schema)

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


def _move_into(folder: Path, file: StagedFile, data_change: bool) -> AddAction:
    staged = Path(file.path)
    moved = staged.rename(folder / staged.name)
    statistics = {
        "numRecords": file.rows,
        "minValues": {column: _statistic(value, round_up=False) for column, value in file.lowest.items()},
        "maxValues": {column: _statistic(value, round_up=True) for column, value in file.highest.items()},
        "nullCount": dict.fromkeys(file.lowest, 0),
    }
    return AddAction(moved.name, moved.stat().st_size, {}, _now_in_milliseconds(), data_change, json.dumps(statistics))


def _statistic(value: Any, round_up: bool) -> Any:
    """Delta keeps the times in its statistics to the millisecond."""
    if not isinstance(value, datetime):
        return value
    moment = value + timedelta(microseconds=999) if round_up else value
    return moment.isoformat(timespec="milliseconds").replace("+00:00", "Z")


def _now_in_milliseconds() -> int:
    return time.time_ns() // 1_000_000
