"""What was decided for each event id that a client chose. A service's workers share it, so a retry can come to any."""

import errno
import hashlib
import sqlite3
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock

KEPT_SECONDS = 3_600
_FILE = ".decided.sqlite"
_SCHEMA = """
    PRAGMA journal_mode = WAL;
    PRAGMA synchronous = NORMAL;
    CREATE TABLE IF NOT EXISTS decided (id BLOB PRIMARY KEY, request BLOB, decision BLOB, time REAL);
    CREATE INDEX IF NOT EXISTS by_time ON decided (time);
"""


class Retries:
    """It holds only hashes of the id and the request, and so nothing of the visitor."""

    def __init__(self, folder: str) -> None:
        self._path = Path(folder, _FILE)
        self._lock = threading.Lock()
        self._connection: sqlite3.Connection | None = None

    def first_decision(self, event_id: str, request: bytes, decision: bytes) -> bytes | None:
        """This one, unless the id has one already. None if that was for another request."""
        key, digest = _hash(event_id.encode()), _hash(request)
        with self._connected() as connection:
            row = key, digest, decision, time.time()
            if connection.execute("INSERT OR IGNORE INTO decided VALUES (?, ?, ?, ?)", row).rowcount:
                return decision
            found = connection.execute("SELECT request, decision FROM decided WHERE id = ?", (key,)).fetchone()
        return bytes(found[1]) if found[0] == digest else None

    def forget_old(self) -> None:
        if self._connection:
            with self._connected() as connection:
                connection.execute("DELETE FROM decided WHERE time < ?", (time.time() - KEPT_SECONDS,))

    @contextmanager
    def _connected(self) -> Iterator[sqlite3.Connection]:
        """One transaction. Its faults are OSErrors, as those of a sink are."""
        try:
            with self._lock:
                if self._connection is None:
                    with FileLock(f"{self._path}.lock"):  # SQLite does not wait for another's change of mode.
                        connection = sqlite3.connect(self._path, check_same_thread=False)
                        connection.executescript(_SCHEMA)
                    self._connection = connection
                with self._connection:
                    yield self._connection
        except sqlite3.Error as error:
            raise OSError(errno.EIO, str(error)) from None


def _hash(content: bytes) -> bytes:
    return hashlib.blake2b(content, digest_size=16).digest()
