"""Getting past the two limits of `deltalake`: odd characters in a path, and forked processes, which read without it."""

import json
import os
import re
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.dataset as ds
import pyarrow.parquet as pq
from deltalake import Schema
from pyarrow import fs

from banditlib.core.errors import BanditError

# `deltalake` decodes a path twice, takes a backslash for a slash, and refuses control characters.
_MISREAD = re.compile(r"%[0-9a-fA-F]{2}|[\\\x00-\x1f\x7f]")

_runtime_process: int | None = None  # The process in which `deltalake` started its threads.

_COMMIT = re.compile(r"(\d{20})\.json")
_CHECKPOINT = re.compile(r"(?P<version>\d{20})\.checkpoint(\.\d{10}\.(?P<parts>\d{10}))?\.parquet")

Action = dict[str, Any]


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


def read_table(path: str) -> ds.Dataset | None:
    """The table as it is now, or None if nothing was ever committed to it.

    A table is the files that its log has added and not removed. Ours use no other part of Delta's protocol, and a table
    that does is refused.
    """
    files: dict[str, Action] = {}
    latest: dict[str, Action] = {}
    for kind, action in _actions(Path(path, "_delta_log")):
        if kind == "add":
            files[unquote(action["path"])] = action
        elif kind == "remove":
            files.pop(unquote(action["path"]), None)
        else:
            latest[kind] = action
    if "metaData" not in latest:
        return None
    if latest["protocol"]["minReaderVersion"] > 1 or latest["metaData"]["partitionColumns"]:
        raise ForkedError(path)

    schema = pa.schema(Schema.from_json(latest["metaData"]["schemaString"]).to_arrow())
    folder = fs.SubTreeFileSystem(path, fs.LocalFileSystem())
    parquet = ds.ParquetFileFormat()
    fragments = [parquet.make_fragment(name, folder, _segments_in(file)) for name, file in files.items()]
    return ds.FileSystemDataset(fragments, schema, parquet, folder)


def _actions(log: Path) -> Iterator[tuple[str, Action]]:
    """Those of the newest whole checkpoint, and then those of each later commit."""
    names = [entry.name for entry in log.iterdir()]
    start, parts = _newest_checkpoint(names)
    for part in parts:
        with (log / part).open("rb") as file:
            rows = pq.ParquetFile(file).read(["protocol", "metaData", "add"])
        for kind in rows.column_names:
            yield from ((kind, action) for action in rows[kind].drop_null().to_pylist())

    last = max((int(match[1]) for match in map(_COMMIT.fullmatch, names) if match), default=-1)
    for version in range(start + 1, last + 1):  # By number, so that a missing commit is an error.
        commit = log / f"{version:020}.json"
        try:
            entries = [json.loads(line) for line in commit.read_bytes().splitlines() if line]
        except ValueError:
            raise BanditError(f"cannot read {commit}: it is not JSON") from None
        for entry in entries:
            yield from entry.items()


def _newest_checkpoint(names: list[str]) -> tuple[int, list[str]]:
    """Its version and its files. Without one the version is -1."""
    found = defaultdict(list)
    for match in filter(None, map(_CHECKPOINT.fullmatch, names)):
        found[int(match["version"]), int(match["parts"] or 1)].append(match[0])
    whole = [(version, files) for (version, parts), files in found.items() if len(files) == parts]
    return max(whole, default=(-1, []))


def _segments_in(file: Action) -> pc.Expression:
    """What the log promises of the file's rows. With it, a refresh opens only the new files."""
    statistics = json.loads(file.get("stats") or "{}")
    lowest = statistics.get("minValues", {}).get("segment")
    highest = statistics.get("maxValues", {}).get("segment")
    if lowest is None or highest is None:
        return pc.scalar(True)
    return (pc.field("segment") >= lowest) & (pc.field("segment") <= highest)
