"""One machine's copies of files that are stored elsewhere and never change."""

import functools
import os
import shutil
import tempfile
import threading
import time
import uuid
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path, PurePosixPath

from filelock import FileLock

INDEX_SUFFIX = ".index"  # A file that is called like a copy, with this at the end, lasts as long as the copy.
_UNUSED_SECONDS = 60.0
_FETCHED_AT_ONCE = 8

_choosing = threading.Lock()


class Copies:
    """Each machine that it is sent to keeps its own."""

    def __init__(self) -> None:
        self._name = f"banditlib-copies-{uuid.uuid4().hex}"

    def of(self, paths: Sequence[str], kind: str, fetch: Callable[[str, Path], None]) -> list[str]:
        """Fetch those that are missing. The other copies of this kind go once they have been unused for a while."""
        folder = self.folder(kind)
        copies = {path: folder / PurePosixPath(path).name for path in paths}  # Such names are unique.
        missing = [path for path, copy in copies.items() if not _mark_as_used(copy)]
        _drop_unused(folder)

        def fetch_whole(path: str) -> None:
            unfinished = folder / uuid.uuid4().hex
            fetch(path, unfinished)
            unfinished.replace(copies[path])

        if missing:  # An executor's tasks start together, and all miss the same files.
            with FileLock(f"{folder}.lock"), ThreadPoolExecutor(_FETCHED_AT_ONCE) as pool:
                list(pool.map(fetch_whole, [path for path in missing if not copies[path].exists()]))
        return [str(copies[path]) for path in paths]

    def folder(self, kind: str) -> Path:
        folder = Path(_scratch_folder(), self._name, kind)
        folder.mkdir(parents=True, exist_ok=True)
        return folder

    def drop_all(self) -> None:
        shutil.rmtree(Path(_scratch_folder(), self._name), ignore_errors=True)


def _mark_as_used(copy: Path) -> bool:
    """False if it is missing."""
    try:
        os.utime(copy)
    except FileNotFoundError:
        return False
    return True


def _drop_unused(folder: Path) -> None:
    for copy in folder.iterdir():
        with suppress(FileNotFoundError):  # Another task is doing the same.
            if copy.suffix != INDEX_SUFFIX and time.time() - copy.stat().st_mtime > _UNUSED_SECONDS:
                Path(f"{copy}{INDEX_SUFFIX}").unlink(missing_ok=True)
                copy.unlink()


def _scratch_folder() -> str:
    """Spark names its executor's folders to each task, and deletes them when the application ends."""
    with _choosing:
        return os.environ.get("SPARK_LOCAL_DIRS", "").partition(",")[0] or _until_exit().name


@functools.cache
def _until_exit() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="banditlib-")
