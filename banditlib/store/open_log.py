"""A table's Delta log, as a writer keeps it in memory.

`deltalake` reads the log again for each commit, which takes 10 to 30 ms and grows with the log. A micro-batch makes up
to ten commits. Each is a few lines of JSON, so they are written here, by the rules of Delta's PROTOCOL.md.
"""

import errno
import json
import math
import time
import uuid
from collections.abc import Mapping, Sequence
from datetime import datetime, timedelta
from pathlib import PurePosixPath
from typing import Any, NamedTuple
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.compute as pc
from deltalake import DeltaTable, Schema
from deltalake.transaction import AddAction

from banditlib.core.errors import BanditError
from banditlib.core.messages import ID_BUCKET, ID_BUCKETS
from banditlib.core.times import as_microseconds
from banditlib.store.staging import StagedFile
from banditlib.store.storage import Storage
from banditlib.store.table_rules import is_on, unsupported_features

Action = dict[str, Any]
_ENGINE = "banditlib"


class OutdatedLogError(Exception):
    """Another program has committed first. Read the log again."""


class DataFile(NamedTuple):
    """A file of a table. A bound that the log does not give is infinite."""

    path: str
    size: int
    first_segment: float
    last_segment: float
    first_time: float  # In microseconds.
    last_time: float
    id_buckets: range

    @classmethod
    def of(cls, path: str, size: int, lowest: dict[str, Any], highest: dict[str, Any]) -> "DataFile":
        first_time, last_time = lowest.get("time"), highest.get("time")
        last_bucket = highest.get(ID_BUCKET)
        return cls(
            path,
            size,
            -math.inf if lowest.get("segment") is None else lowest["segment"],
            math.inf if highest.get("segment") is None else highest["segment"],
            -math.inf if first_time is None else as_microseconds(first_time),
            math.inf if last_time is None else as_microseconds(last_time),
            range(lowest.get(ID_BUCKET) or 0, ID_BUCKETS if last_bucket is None else last_bucket + 1),
        )


class OpenLog:
    def __init__(self, storage: Storage, folder: str, table: DeltaTable) -> None:
        self.version = table.version()
        self.unsupported = unsupported_features(table)
        self._metadata = _metadata_of(table)
        self.schema = pa.schema(table.schema().to_arrow())
        self.files: dict[str, DataFile] = {}  # By path.
        self._spellings: dict[str, str] = {}  # Other writers use folders and escapes, which a removal must repeat.
        self._storage = storage
        self._folder = folder
        for action in pa.table(table.get_add_actions(flatten=False)).to_pylist():
            lowest, highest = action.get("min") or {}, action.get("max") or {}
            if highest.get("time"):  # Spark cuts it off at the millisecond.
                highest["time"] += timedelta(microseconds=999)
            file = DataFile.of(f"{folder}/{unquote(action['path'])}", action["size_bytes"], lowest, highest)
            self.files[file.path] = file
            self._spellings[file.path] = action["path"]

    @property
    def is_current(self) -> bool:
        """False once anything else has committed to the table."""
        exists = self._storage.exists
        return exists(self._commit_file(self.version)) and not exists(self._commit_file(self.version + 1))

    @property
    def properties(self) -> Mapping[str, str]:
        return dict(self._metadata["configuration"])

    def commit(
        self, added: Sequence[StagedFile], removed: Sequence[str], data_change: bool, schema: pa.Schema | None = None
    ) -> None:
        """The `added` files are in the table's folder already, and the `removed` ones are in the table.

        A `schema` replaces the table's.
        """
        if removed and data_change and is_on(self.properties, "delta.appendOnly"):
            raise BanditError(
                f"cannot delete rows of {self._folder}, because its property delta.appendOnly is set; "
                "unset it, and run the job again"
            )
        now = _now_in_milliseconds()
        actions = []
        for add in (add_action(file, data_change) for file in added):
            facts = {"path": add.path, "size": add.size, "modificationTime": now, "stats": add.stats}
            actions.append({"add": facts | {"partitionValues": {}, "dataChange": data_change}})
        for path in removed:
            facts = {"path": self._spellings.get(path, _name(path)), "deletionTimestamp": now}
            facts |= {"extendedFileMetadata": True, "size": self.files[path].size}  # A change data feed needs these.
            actions.append({"remove": facts | {"partitionValues": {}, "dataChange": data_change}})
        metadata = self._metadata
        if schema is not None:
            metadata = metadata | {"schemaString": Schema.from_arrow(schema).to_json()}
            actions.append({"metaData": metadata})
        self._write(actions, "WRITE" if data_change else "OPTIMIZE")

        self._metadata, self.schema = metadata, schema or self.schema
        for path in removed:
            del self.files[path]
            self._spellings.pop(path, None)
        for file in added:
            self.files[file.path] = DataFile.of(file.path, file.size, file.lowest, file.highest)

    def set_properties(self, changes: Mapping[str, str]) -> None:
        metadata = self._metadata | {"configuration": {**self.properties, **changes}}
        self._write([{"metaData": metadata}], "SET TBLPROPERTIES")
        self._metadata = metadata

    def _write(self, actions: Sequence[Action], operation: str) -> None:
        """As the next version, which only one writer can create."""
        if self.unsupported:
            raise BanditError(
                f"cannot write to {self._folder}: another program has turned on features of Delta that banditlib's "
                f"writer lacks ({', '.join(self.unsupported)}); drop them from the table, and run the job again"
            )
        info = {"timestamp": _now_in_milliseconds(), "operation": operation, "engineInfo": _ENGINE}
        info["txnId"] = str(uuid.uuid4())
        lines = "".join(f"{json.dumps(action)}\n" for action in [{"commitInfo": info}, *actions]).encode()
        file = self._commit_file(self.version + 1)
        try:
            self._storage.create(file, lines)
        except FileExistsError:
            self._require_own(file, lines)
        self.version += 1

    def _require_own(self, file: str, lines: bytes) -> None:
        """If S3 stores a commit and its reply is lost, the client's second request is refused."""
        try:
            stored = self._storage.read(file)
        except FileNotFoundError:  # S3 also refuses a request that overlaps with another.
            raise OutdatedLogError from None
        if stored == lines:
            return
        if f'"engineInfo": "{_ENGINE}"'.encode() in stored:
            raise OSError(errno.EEXIST, "another job of banditlib has written to it")
        raise OutdatedLogError

    def _commit_file(self, version: int) -> str:
        return f"{self._folder}/_delta_log/{version:020}.json"


def _metadata_of(table: DeltaTable) -> Action:
    """A new `metaData` action replaces the old one, so it repeats all of this."""
    old = table.metadata()
    facts = {"id": old.id, "name": old.name, "description": old.description, "createdTime": old.created_time}
    facts |= {"format": {"provider": "parquet", "options": {}}, "schemaString": table.schema().to_json()}
    facts |= {"partitionColumns": old.partition_columns, "configuration": old.configuration}
    return {name: value for name, value in facts.items() if value is not None}


def _name(path: str) -> str:
    return PurePosixPath(path).name


def add_action(file: StagedFile, data_change: bool) -> AddAction:
    statistics = {
        "numRecords": file.rows,
        "minValues": {column: _statistic(value, round_up=False) for column, value in file.lowest.items()},
        "maxValues": {column: _statistic(value, round_up=True) for column, value in file.highest.items()},
        "nullCount": dict.fromkeys(file.lowest, 0),
    }
    return AddAction(_name(file.path), file.size, {}, _now_in_milliseconds(), data_change, json.dumps(statistics))


def _statistic(value: Any, round_up: bool) -> Any:
    """Delta keeps the times in its statistics to the millisecond."""
    if not isinstance(value, datetime):
        return value
    moment = value + timedelta(microseconds=999) if round_up else value
    return moment.isoformat(timespec="milliseconds").replace("+00:00", "Z")


def _now_in_milliseconds() -> int:
    return time.time_ns() // 1_000_000


class Selection(NamedTuple):
    """Each bound is included, and None is no bound."""

    first_segment: int | None
    last_segment: int | None
    last_time: int | None = None  # In microseconds.

    @property
    def filter(self) -> pc.Expression:
        chosen = pc.scalar(True)
        if self.first_segment is not None:
            chosen &= pc.field("segment") >= self.first_segment
        if self.last_segment is not None:
            chosen &= pc.field("segment") <= self.last_segment
        if self.last_time is not None:
            chosen &= pc.field("time") <= pa.scalar(self.last_time, pa.timestamp("us", "UTC"))
        return chosen

    def may_be_in(self, file: DataFile) -> bool:
        first, last, latest = self._bounds()
        return file.last_segment >= first and file.first_segment <= last and file.first_time <= latest

    def covers(self, file: DataFile) -> bool:
        """Whether the log shows that every row of the file is chosen."""
        first, last, latest = self._bounds()
        return file.first_segment >= first and file.last_segment <= last and file.last_time <= latest

    def _bounds(self) -> tuple[float, float, float]:
        return (
            -math.inf if self.first_segment is None else self.first_segment,
            math.inf if self.last_segment is None else self.last_segment,
            math.inf if self.last_time is None else self.last_time,
        )
