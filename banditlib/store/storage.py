"""The files under a folder of tables, as the driver and its tasks reach them from Python."""

import errno
import os
import uuid
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path

_NO_HARD_LINKS = (errno.EPERM, errno.ENOTSUP, errno.ENOSYS)


class Storage(ABC):
    """It is sent with tasks. Data files never change, so a task may work on local copies of them."""

    @abstractmethod
    def local_files(self, paths: Sequence[str], kind: str) -> list[str]:
        """Where this machine has these files. It may drop its copies of other files of this `kind`."""

    @abstractmethod
    def draft(self, path: str) -> str:
        """Where on this machine to write a new file."""

    @abstractmethod
    def publish(self, path: str) -> None:
        """Make a finished draft the file at this path."""

    @abstractmethod
    def exists(self, path: str) -> bool: ...

    @abstractmethod
    def read(self, path: str) -> bytes: ...

    @abstractmethod
    def write(self, path: str, content: bytes) -> None: ...

    @abstractmethod
    def create(self, path: str, content: bytes) -> None:
        """Write a new file, which appears whole or not at all. It raises FileExistsError if there is one."""

    @abstractmethod
    def delete(self, paths: Sequence[str]) -> None:
        """Some may be gone already."""


class Disk(Storage):
    """The local file system, or one that every machine has mounted."""

    def local_files(self, paths: Sequence[str], kind: str) -> list[str]:
        return list(paths)

    def draft(self, path: str) -> str:
        return path

    def publish(self, path: str) -> None:
        """It was written in its place."""

    def exists(self, path: str) -> bool:
        return os.access(path, os.F_OK)

    def read(self, path: str) -> bytes:
        return Path(path).read_bytes()

    def write(self, path: str, content: bytes) -> None:
        # Emptying the file first would make ext4 write it to the disk at once.
        with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
            file.write(content)
            file.truncate()

    def create(self, path: str, content: bytes) -> None:
        unfinished = Path(path).with_name(f".{uuid.uuid4().hex}.tmp")
        try:
            unfinished.write_bytes(content)
            _rename_unless_taken(unfinished, Path(path))
        finally:
            unfinished.unlink(missing_ok=True)

    def delete(self, paths: Sequence[str]) -> None:
        for path in paths:
            Path(path).unlink(missing_ok=True)


def _rename_unless_taken(source: Path, target: Path) -> None:
    """A rename would replace the target, and a link does not. Where a mount has no links, a look must do."""
    try:
        target.hardlink_to(source)
    except OSError as error:
        if error.errno not in _NO_HARD_LINKS:
            raise
        if target.exists():
            raise FileExistsError(errno.EEXIST, "File exists", str(target)) from None
        source.replace(target)
