"""Opening a local table from its Delta log. `deltalake` takes ten times as long, and cannot run after a fork."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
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

_COMMIT = re.compile(r"(\d{20})\.json")
_CHECKPOINT = re.compile(r"(?P<version>\d{20})\.checkpoint(\.\d{10}\.(?P<parts>\d{10}))?\.parquet")

Action = dict[str, Any]


class UnusualTableError(Exception):
    """Another program has turned on a part of Delta's protocol that our tables do not use."""


def read_table(path: str) -> ds.Dataset | None:
    """The table as it is now, or None if nothing was ever committed to it.

    A table is the files that its log has added and not removed. Ours use no other part of Delta's protocol.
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
        raise UnusualTableError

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
