"""Expanding files, folders and globs."""

import glob
import os
import re
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from banditlib.core.errors import BanditError
from banditlib.store.paths import is_local

_DELTA_COMMIT = re.compile(r"(\d+)\.json")


class Source(NamedTuple):
    """A file, a folder or a DataFrame."""

    path: str
    size: int
    modified: int  # Milliseconds since 1970.
    is_folder: bool = False
    # A folder that is read as one table has its Parquet files here, and a Delta table its version too.
    files: tuple[str, ...] = ()
    delta_version: int | None = None

    @property
    def name(self) -> str:
        """What orders files and identifies them from run to run. Gunzipping a file does not change it."""
        return self.path.rpartition("/")[2].removesuffix(".gz")

    @property
    def parent(self) -> str:
        return self.path.rpartition("/")[0]


class Files:
    """The local file system. An engine that reaches others overrides the first seven methods."""

    def matches(self, pattern: str) -> list[Source]:
        """What a normalised path or glob names."""
        paths = [pattern] if self.exists(pattern) else glob.glob(pattern, recursive=True)  # noqa: PTH207
        return [_local(Path(path)) for path in paths]

    def children(self, folder: str) -> list[Source]:
        """A folder's entries, except the hidden ones."""
        try:
            return [_local(path) for path in Path(folder).iterdir() if not is_hidden(path.name)]
        except OSError as error:
            raise BanditError(f"cannot list {folder}: {error.strerror}") from None

    def exists(self, path: str) -> bool:
        require_local(path)
        try:
            return Path(path).exists()
        except OSError as error:
            raise BanditError(f"cannot read {path}: {error.strerror}") from None

    def status(self, path: str) -> Source | None:
        """None if there is no such file."""
        try:
            return _local(Path(path)) if self.exists(path) else None
        except BanditError:
            if self.exists(path):
                raise
            return None  # It was removed just now.

    def read(self, path: str) -> bytes:
        """A small file."""
        return Path(path).read_bytes()

    def delete(self, path: str) -> None:
        Path(path).unlink(missing_ok=True)

    def move(self, path: str, target: str) -> None:
        Path(target).parent.mkdir(parents=True, exist_ok=True)
        shutil.move(path, target)

    def all_matches(self, patterns: Sequence[str]) -> list[Source]:
        return [match for pattern in patterns for match in self.matches(pattern)]

    def files_in(self, matches: Sequence[Source]) -> list[Source]:
        """The files among `matches`, and those directly inside the folders among them, in order of name."""
        files: dict[str, Source] = {}
        for match in matches:
            for source in self.children(match.path) if match.is_folder else [match]:
                if source.is_folder:
                    continue
                first = files.setdefault(source.name, source)
                if first.path != source.path:
                    raise BanditError(
                        f"{first.path} and {source.path} have the same name, and files are ordered by "
                        "name; rename one or leave it out"
                    )
        return [files[name] for name in sorted(files)]

    def last_delta_commit(self, folder: str) -> Source | None:
        """The newest file of a Delta table's log, or None if the folder is no Delta table."""
        log = f"{folder}/_delta_log"
        entries = self.children(log) if self.exists(log) else []
        return max((entry for entry in entries if _DELTA_COMMIT.fullmatch(entry.name)), default=None)


def files_below(folder: str) -> list[str]:
    """Of a local folder, at any depth. It passes over the names that Spark's readers do."""
    paths = []
    for parent, folders, names in os.walk(Path(folder), onerror=_raise_unless_gone, followlinks=True):
        folders[:] = filter(_holds_data, folders)
        paths += [f"{parent}/{name}" for name in filter(_holds_data, names)]
    return paths


def _holds_data(name: str) -> bool:
    is_partition = name.startswith("_") and "=" in name
    return (is_partition or not is_hidden(name)) and not name.endswith("._COPYING_")


def _raise_unless_gone(error: OSError) -> None:
    if not isinstance(error, FileNotFoundError):
        raise BanditError(f"cannot list {error.filename}: {error.strerror}")


def require_local(path: str) -> None:
    if not is_local(path):
        raise BanditError(f"{path} is not on the local file system, so it needs --engine spark")


def is_hidden(name: str) -> bool:
    """Spark skips such files too."""
    return name.startswith((".", "_"))


def _local(path: Path) -> Source:
    try:
        status = path.stat()
    except OSError as error:
        raise BanditError(f"cannot read {path}: {error.strerror}") from None
    return Source(str(path), status.st_size, status.st_mtime_ns // 1_000_000, path.is_dir())
