"""Getting past the two limits of `deltalake`: odd characters in a path, and forked processes."""

import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from banditlib.core.errors import BanditError

# `deltalake` decodes a path twice, takes a backslash for a slash, and refuses control characters.
_MISREAD = re.compile(r"%[0-9a-fA-F]{2}|[\\\x00-\x1f\x7f]")

_runtime_process: int | None = None  # The process in which `deltalake` started its threads.


class ForkedError(BanditError):
    def __init__(self, path: str) -> None:
        super().__init__(
            f"cannot use {path} in a process that was forked after its parent used a Delta table; such a process can "
            'only read local runs. Start it with multiprocessing\'s "spawn" method, or fork before the first use'
        )

    def __reduce__(self) -> tuple[type[BanditError], tuple[str]]:
        """A pool of processes hands its errors to the parent, which must be able to rebuild them."""
        return BanditError, (str(self),)


def require_runtime(path: str) -> None:
    if _runtime_process not in (None, os.getpid()):
        raise ForkedError(path)


@contextmanager
def delta_runtime(path: str) -> Iterator[None]:
    """Every use of `deltalake` goes inside this. Its threads do not survive a fork, and it panics without them."""
    global _runtime_process
    require_runtime(path)
    _runtime_process = os.getpid()
    try:
        yield
    except BaseException as error:
        # The parent may have used `deltalake` without us. A panic is no Exception, and its class cannot be imported.
        if type(error).__name__ != "PanicException" or "fork" not in str(error).lower():
            raise
        _runtime_process = os.getppid()
        raise ForkedError(path) from None


@contextmanager
def table_uri(path: str, with_files: bool = False) -> Iterator[str]:
    """A URI at which `deltalake` finds the log of a local table, and `with_files` also its Parquet files.

    A path that it would misread is stood in for by a temporary folder of links. One link to the table would not do,
    since `deltalake` resolves that.
    """
    folder = Path(path)
    with delta_runtime(path):
        if not _MISREAD.search(str(folder.resolve())):
            yield folder.as_uri()
            return
        with tempfile.TemporaryDirectory(prefix="banditlib-") as stand_in:
            if _MISREAD.search(stand_in):
                raise BanditError(f"cannot open {path}: set TMPDIR to a folder with a plainer name")
            files = folder.glob("*.parquet") if with_files else []
            for entry in (folder / "_delta_log", *files):
                Path(stand_in, entry.name).symlink_to(entry)
            yield Path(stand_in).as_uri()
