"""Tables on the local file system. Tasks write their files to a folder of their own, and a commit moves them."""

import os
import shutil
import time
import uuid
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import pyarrow as pa
from filelock import FileLock, Timeout

from banditlib.core.errors import BanditError
from banditlib.store.delta_access import require_runtime, table_uri
from banditlib.store.direct import STAGING, DeltaAccess, DirectTables
from banditlib.store.lookup import index_path
from banditlib.store.paths import require_text
from banditlib.store.staging import StagedFile, Staging, write_files
from banditlib.store.storage import Disk
from banditlib.store.tables import NewRows, Tables

# Some mounts lack hard links. This is safe, since `deltalake` commits only the first version of a table.
_STORAGE_OPTIONS = {"allow_unsafe_rename": "true"}
LOCK = ".lock"
_HOLD_MESSAGES = ("segments", "messages", "events", "rejects", "items", "arm_sums")  # The others can be learnt again.
_UNFLUSHED_FILES = 256  # The system has long since written any older one.


class LocalTables(DirectTables):
    def __init__(self, root: str) -> None:
        super().__init__(root, Disk())
        self._state_indexes = self.indexes
        self._unflushed: deque[Path] = deque(maxlen=_UNFLUSHED_FILES)
        self._empty_folders: list[Path] = []

    @contextmanager
    def sole_writer(self) -> Iterator[None]:
        """Refuse a second writer. The system frees the lock however the process ends."""
        require_text(self.root)
        require_runtime(self.root)
        try:
            Path(self.root).mkdir(parents=True, exist_ok=True)
            lock = FileLock(Path(self.root, LOCK)).acquire(timeout=0)
        except Timeout:
            raise BanditError(f"another job is writing to {self.root}; stop it or choose another folder") from None
        except OSError as error:
            raise BanditError(f"cannot write to {self.root}: {error.strerror}") from None
        with lock:
            self._opened = {}
            shutil.rmtree(Path(self.root, STAGING), ignore_errors=True)  # What a killed job left.
            try:
                yield
            finally:
                shutil.rmtree(Path(self.root, STAGING), ignore_errors=True)

    @contextmanager
    def scratch(self) -> Iterator[Tables]:
        with self.temporary_folder() as folder:
            yield LocalTables(folder)

    @contextmanager
    def temporary_folder(self) -> Iterator[str]:
        """Making and removing a folder takes as long as writing a marker, so one that was left empty is used again."""
        try:
            folder = self._empty_folders.pop()
        except IndexError:
            folder = Path(self.root, STAGING, uuid.uuid4().hex)
        try:
            with self._writing(STAGING):
                folder.mkdir(parents=True, exist_ok=True)
            yield str(folder)
        except BaseException:
            shutil.rmtree(folder, ignore_errors=True)
            raise
        if folder.exists() and not any(folder.iterdir()):
            self._empty_folders.append(folder)
        else:
            shutil.rmtree(folder, ignore_errors=True)

    @contextmanager
    def staging(self) -> Iterator[Staging]:
        """The files that were not committed are deleted at the end."""
        with self.temporary_folder() as folder:
            yield Staging(self.storage, folder, frozenset(self.uncompressed))

    def flush(self) -> None:
        paths = [self._unflushed.popleft() for _ in range(len(self._unflushed))]
        for path in [*paths, *{path.parent for path in paths}]:
            with suppress(FileNotFoundError):  # Upkeep has replaced it.
                descriptor = os.open(path, os.O_RDONLY)
                try:
                    os.fsync(descriptor)
                finally:
                    os.close(descriptor)

    def append(self, name: str, rows: NewRows) -> None:
        with self.lock_of(name):
            super().append(name, rows)
            if name in _HOLD_MESSAGES and name in self._logs:
                self._unflushed.append(Path(self.root, name, "_delta_log", f"{self._logs[name].version:020}.json"))

    def _has_commits(self, name: str) -> bool:
        return any(Path(self.root, name, "_delta_log").glob("*.json"))

    @contextmanager
    def _delta_access(self, name: str, with_files: bool = False) -> Iterator[DeltaAccess]:
        with table_uri(f"{self.root}/{name}", with_files) as uri:
            yield DeltaAccess(uri, _STORAGE_OPTIONS)

    def _written(self, name: str, schema: pa.Schema, batches: Iterable[pa.RecordBatch]) -> list[StagedFile]:
        """Straight into the table, since the driver's own rows are committed at once."""
        staging = Staging(self.storage, str(self._folder(name)), frozenset(self.uncompressed))
        return self._noted(name, write_files(staging, name, schema, batches).files)

    def _placed(self, name: str, files: Sequence[StagedFile]) -> list[StagedFile]:
        folder = self._folder(name)
        paths = [Path(file.path).rename(folder / Path(file.path).name) for file in files]
        return self._noted(name, [replace(file, path=str(path)) for file, path in zip(files, paths, strict=True)])

    def _folder(self, name: str) -> Path:
        folder = Path(self.root, name)
        if name not in self._logs:
            (folder / "_delta_log").mkdir(parents=True, exist_ok=True)
        return folder

    def _noted(self, name: str, files: list[StagedFile]) -> list[StagedFile]:
        """For `flush`."""
        if name in _HOLD_MESSAGES:
            self._unflushed += [Path(file.path) for file in files]
        return files

    def _note_replaced(self, paths: Sequence[str]) -> None:
        for path in paths:
            with suppress(FileNotFoundError):  # Another program may have deleted it.
                os.utime(path)  # From now `vacuum` counts how long it has been unused.
            index_path(self.indexes, path).unlink(missing_ok=True)

    def _expired(self, name: str, keep_seconds: float) -> set[str]:
        files = map(Path, self._unused_for(name, int(keep_seconds // 3600)))
        return {str(file) for file in files if file.exists() and time.time() - file.stat().st_mtime >= keep_seconds}
