"""Where a service puts its records, for `learn` to read."""

import errno
import fcntl
import logging
import os
import tempfile
import threading
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from banditlib.core.messages import SERVICE_MARK
from banditlib.formats.lines import MAX_LINE_BYTES

DECISIONS, REWARDS = STREAMS = "decisions", "rewards"

_NEW, _OPEN = ".new", ".open"
_PROBE_BYTES = 4_096

logger = logging.getLogger(__name__)


class Sink(ABC):
    """Requests and one background thread use it at the same time."""

    max_record_bytes = MAX_LINE_BYTES - 1  # `learn` reads no longer one.

    @abstractmethod
    def write(self, stream: str, records: Sequence[bytes]) -> None:
        """Those of one request. An OSError says that they were not taken, and the request is then refused."""

    @abstractmethod
    def is_working(self) -> bool:
        """Whether it would take a record now."""

    @abstractmethod
    def hand_over(self) -> None:
        """Called every second."""

    @abstractmethod
    def close(self) -> None:
        """Hand over all that is left."""


class FolderSink(Sink):
    """Each record goes to a hidden file before its request is answered.

    Every second that file is given a visible name, so `learn` sees only whole files. A writer holds a lock on its
    hidden file, which tells it from one that a crash has left.
    """

    def __init__(self, folder: str) -> None:
        self._folders = {stream: Path(folder, stream) for stream in STREAMS}
        self._lock = threading.Lock()
        self._open: dict[str, _RecordFile] = {}
        for own in self._folders.values():
            mark_folder(own)
            for file in own.glob(f".*{_OPEN}"):
                _recover(file)

    def write(self, stream: str, records: Sequence[bytes]) -> None:
        with self._lock:
            if stream not in self._open:
                self._open[stream] = _RecordFile(self._folders[stream])
            self._open[stream].append(b"\n".join(records) + b"\n")

    def is_working(self) -> bool:
        try:
            for folder in self._folders.values():
                with tempfile.TemporaryFile(prefix=".", dir=folder) as file:
                    file.write(bytes(_PROBE_BYTES))
        except OSError:
            return False
        return True

    def hand_over(self) -> None:
        with self._lock:
            files, self._open = self._open, {}
        for file in files.values():
            try:
                file.finish()
            except OSError as error:
                logger.warning("%s stays hidden until a service next starts: %s", file.path, error.strerror)

    def close(self) -> None:
        self.hand_over()


def mark_folder(folder: Path) -> None:
    """Make it, and tell `learn` that the files in it may go once they are stored."""
    folder.mkdir(parents=True, exist_ok=True)
    mark, own_path = folder / SERVICE_MARK, os.fsencode(folder.resolve())
    if not mark.exists() or mark.read_bytes() != own_path:
        mark.write_bytes(own_path)


class _RecordFile:
    def __init__(self, folder: Path) -> None:
        unlocked = folder / f".{time.time_ns()}-{uuid.uuid4().hex[:12]}{_NEW}"
        self.path = unlocked.with_suffix(_OPEN)
        self._size = 0
        self._file = unlocked.open("xb", buffering=0)
        fcntl.flock(self._file, fcntl.LOCK_EX)
        unlocked.rename(self.path)  # Only now may a worker that is starting look at it.

    def append(self, lines: bytes) -> None:
        """A full disk may take only a part, which could hold whole records of a page."""
        if os.pwrite(self._file.fileno(), lines, self._size) < len(lines):
            os.ftruncate(self._file.fileno(), self._size)
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        self._size += len(lines)

    def finish(self) -> None:
        with self._file:
            _reveal(self._file.fileno(), self.path, self._size)


def _recover(path: Path) -> None:
    """Unless its writer is alive, or another worker is quicker."""
    with suppress(BlockingIOError, FileNotFoundError), path.open("r+b") as file:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        content = file.read()
        _reveal(file.fileno(), path, content.rfind(b"\n") + 1)
        logger.warning("Recovered %d record(s) that a service had left in %s", content.count(b"\n"), path.parent)


def _reveal(descriptor: int, path: Path, size: int) -> None:
    if not size:
        path.unlink()
        return
    os.ftruncate(descriptor, size)
    os.fsync(descriptor)
    path.rename(path.with_name(f"{path.stem.removeprefix('.')}.jsonl"))
