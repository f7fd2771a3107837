"""What a live run needs before it resumes: named columns for its messages, and its whole position in its markers."""

import json
from collections.abc import Sequence
from functools import partial
from typing import Any
from urllib.parse import unquote

import pyarrow as pa

from banditlib.core.errors import BanditError
from banditlib.core.extras import POSITION, conformed
from banditlib.core.live_settings import SourceSettings
from banditlib.core.markers import Horizons, Position, SourcePosition, StoredFile
from banditlib.core.messages import ID_BUCKET, PARSED, SERVED_KEYS
from banditlib.core.times import MICROSECONDS
from banditlib.formats.messages.columns import Carried, id_buckets
from banditlib.store.history import LogHistory
from banditlib.store.listing import Files
from banditlib.store.paths import from_hadoop, normalise
from banditlib.store.schemas import MESSAGES
from banditlib.store.tables import Tables


def upgrade_messages(run: Tables, carried: Carried) -> None:
    if run.exists("messages") and ID_BUCKET not in run.columns("messages"):
        run.rewrite("messages", MESSAGES, partial(_upgraded, carried))


def _upgraded(carried: Carried, old: pa.Table) -> pa.Table:
    named = old if "is_learnt" in old.column_names else _with_named_columns(carried, old)
    return conformed(named.append_column(ID_BUCKET, id_buckets(old)), MESSAGES)


def _with_named_columns(carried: Carried, old: pa.Table) -> pa.Table:
    rows = [_unpacked(carried, values) for values in old["features"].to_pylist()]
    names = PARSED.names[PARSED.get_field_index("features") : PARSED.get_field_index(ID_BUCKET)]
    new = pa.Table.from_pylist(rows, pa.schema(map(PARSED.field, names)))
    return pa.table({name: table[name] for table in (old, new) for name in table.column_names})


def _unpacked(carried: Carried, packed: list[str | None] | None) -> dict[str, Any]:
    """The list `features` held all of these as text, in this order. It was null once the message was learnt."""
    if packed is None:
        return {"is_learnt": True}
    values = iter(packed)
    row: dict[str, Any] = {"is_learnt": False}
    row["features"] = [(name, next(values)) for name in carried.features]
    row["outcomes"] = [(name, _number(next(values), float)) for name in carried.outcomes]
    row["kept"] = [(name, next(values)) for name in carried.kept]
    if carried.has_position:
        row[POSITION] = _number(next(values), int)
    row |= {key: next(values, None) for key in SERVED_KEYS[:-1]}
    return row | {SERVED_KEYS[-1]: list(values)}


def _number(text: str | None, kind: type) -> Any:
    return None if text is None else kind(text)


def whole_position(
    files: Files, run: Tables, history: LogHistory, sources: Sequence[SourceSettings]
) -> tuple[Position, list[StoredFile]]:
    """The log's position, and the files that were read and that its markers may not list."""
    position = history.last.stream if history else None
    if position is None or position.checkpoint is None:
        return position or Position(), []
    # One wait ruled all. What was learnt under it is stored only in part, and so can take no late reward.
    wait = round((history.first.settings or {})["live"]["wait_seconds"] * MICROSECONDS)
    closed = position.clock - wait
    learnt = closed if len(sources) > 1 else position.clock
    horizons = Horizons(learnt, closed, closed - wait, closed - 2 * wait)
    checkpoint = _Checkpoint(files, f"{run.root}/_checkpoint", position.batch)
    places, taken = list(position.sources), []
    if checkpoint.is_of(position.checkpoint):
        for number, source in enumerate(sources):
            offset = checkpoint.offset(number)
            if offset and source.folder:
                taken += checkpoint.files_taken(number, offset["logOffset"])
            elif offset and source.delta:
                places[number] = _delta_position(files, run, source.delta, offset)
            elif offset:
                offsets = {f"{topic}/{part}": at for topic, parts in offset.items() for part, at in parts.items()}
                places[number] = places[number].model_copy(update={"offsets": offsets})
    elif any(source.delta or (source.folder and _lists_no_files(history)) for source in sources):
        raise BanditError(
            f"only the checkpoint of {run.root} says what an earlier release has read, and it is missing or stale. "
            f"Put back the matching _checkpoint, or begin a new --out with start_from = '{run.root}' "
            "and sources that hold only unread messages"
        )
    return position.model_copy(update={"sources": tuple(places), "horizons": horizons, "checkpoint": None}), taken


def _lists_no_files(history: LogHistory) -> bool:
    """As the markers of version 1 did not."""
    names, files = history.stored("name").to_pylist(), history.stored("files").to_pylist()
    return any(name == "batch 0" and not listed for name, listed in zip(names, files, strict=True))


def _delta_position(files: Files, run: Tables, table: str, offset: dict[str, Any]) -> SourcePosition:
    """A micro-batch could end within a version, or within the table's initial contents."""
    version, read_count = offset["reservoirVersion"], offset["index"] + 1
    if offset["isStartingVersion"]:  # Nothing of them is learnt yet, so each row that was read is still stored.
        stored = [run.collect(name, pa.schema({"file": pa.string()}))["file"] for name in ("messages", "rejects")]
        version, read = None, [path for paths in stored for path in paths.unique().to_pylist()]
    elif read_count > 0:
        commit = files.read(f"{normalise(table)}/_delta_log/{version:020}.json")
        added = [action["add"] for action in map(json.loads, commit.splitlines()) if "add" in action]
        read = [file["path"] for file in added if file["dataChange"]][:read_count]
    else:
        read = []
    names = tuple(sorted({path.rpartition("/")[2] for path in read}))
    return SourcePosition(table=offset["reservoirId"], version=version, read_files=names)


class _Checkpoint:
    """Spark's record of what each source gave, up to one micro-batch."""

    def __init__(self, files: Files, root: str, batch: int) -> None:
        self._files = files
        self._root = root
        self._offsets = f"offsets/{batch}"

    def is_of(self, query: str) -> bool:
        has_batch = all(self._files.exists(f"{self._root}/{name}") for name in ("metadata", self._offsets))
        return has_batch and json.loads(self._files.read(f"{self._root}/metadata"))["id"] == query

    def offset(self, source: int) -> Any:
        """None before the source has given anything."""
        _settings, *offsets = self._lines(self._offsets)
        return None if offsets[source] == "-" else json.loads(offsets[source])

    def files_taken(self, source: int, last_number: int) -> list[StoredFile]:
        entries: list[dict[str, Any]] = []
        for number in range(last_number, -1, -1):
            name = f"sources/{source}/{number}"
            # Now and then Spark gathers all entries so far in one file, and later deletes the earlier files.
            is_compact = self._files.exists(f"{self._root}/{name}.compact")
            entries += map(json.loads, self._lines(f"{name}.compact" if is_compact else name))
            if is_compact:
                break
        return [StoredFile(from_hadoop(unquote(entry["path"])), None, entry["timestamp"]) for entry in entries]

    def _lines(self, name: str) -> list[str]:
        """Without the first, which is the version of the format."""
        return self._files.read(f"{self._root}/{name}").decode().rstrip("\n").split("\n")[1:]
