"""A log: the tables `events`, `items` and `rejects`, made whole by a row in `segments`."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql import functions as sql
from pyspark.sql.pandas.types import from_arrow_schema

from banditlib.errors import BanditError
from banditlib.events import Items
from banditlib.formats.records import CHANGED_FEATURES
from banditlib.ingestion.base import Encoding, Format
from banditlib.ingestion.parts import EVENT_PART, REJECT_PART
from banditlib.ingestion.summary import Summary, summarise
from banditlib.progress import Progress
from banditlib.settings import first_difference
from banditlib.storage.arrays import to_matrix
from banditlib.storage.listing import Source
from banditlib.storage.schemas import EVENTS, FORMAT_VERSION, ITEMS, REJECTS, SEGMENTS
from banditlib.storage.tables import Tables, computed_once
from banditlib.storage.watch import finished_tasks

MAX_ITEMS = 1_000_000
_SEGMENTS_PER_CORE = 8  # In one commit.


def read_items(tables: Tables, last_segment: int) -> tuple[Items, np.ndarray]:
    """A log's items up to a segment, and the segment that first had each."""
    rows = tables.collect("items", ITEMS).sort_by([("segment", "ascending"), ("item_id", "ascending")])
    rows = rows.filter(rows["segment"].to_numpy() <= last_segment)
    return Items(rows["item_id"].combine_chunks(), to_matrix(rows["features"])), rows["segment"].to_numpy()


class LogWriter:
    def __init__(self, tables: Tables, reader: Format, settings: dict[str, Any], show_progress: bool = False) -> None:
        """`settings` are all that decide how input becomes events; a log keeps them for life."""
        self._tables, self._reader, self._settings, self._show_progress = tables, reader, settings, show_progress
        self.segments = tables.markers("segments", SEGMENTS)
        self._verified: set[Source] = set()
        self._items: dict[str, np.ndarray] = {}
        if self.segments:
            if difference := first_difference(json.loads(self.segments[0]["settings"]), settings):
                raise BanditError(f"{tables.root} was ingested with {difference}; use the same or another --out")
            items, _ = read_items(tables, len(self.segments) - 1)
            self._items = dict(zip(items.ids.to_pylist(), items.features, strict=True))
        for name in ("events", "items", "rejects"):
            tables.discard_from(name, len(self.segments))

    def add(self, sources: Sequence[Source]) -> None:
        """Ingest the sources that are new. A faulty segment is an error, after those before it are stored."""
        groups = self._reader.segments(new) if (new := self._new_sources(sources)) else []
        if not groups:
            return
        step = _SEGMENTS_PER_CORE * self._tables.spark.sparkContext.defaultParallelism
        megabytes = [sum(source.size for source in group) / 1e6 for group in groups]
        with Progress("Reading", sum(megabytes), "MB", self._show_progress) as bar:
            for first in range(0, len(groups), step):
                before, size = sum(megabytes[:first]), sum(megabytes[first : first + step])
                self._commit(groups[first : first + step], lambda share, a=before, b=size: bar.reach(a + share * b))  # type: ignore[misc]
                bar.reach(before + size)

    def _new_sources(self, sources: Sequence[Source]) -> list[Source]:
        stored = {file["name"]: (row, file) for row in self.segments for file in row["files"]}
        by_name = {source.name: source for source in sources}
        touched = {}
        for source in sources:
            row, file = stored.get(source.name, (None, None))
            if row and file and (file["size"], file["modified"]) != (source.size, source.modified):  # noqa: SIM102
                if source not in self._verified:
                    touched[row["segment"]] = [by_name[f["name"]] for f in row["files"] if f["name"] in by_name]
        if touched:
            # A copied or gunzipped file is still the same input, which only its events can show.
            with self._parsed(touched, self._stored_encoding(), lambda share: None) as (_, summaries):
                for number, summary in summaries.items():
                    summary.raise_failure()
                    if summary.checksum != self.segments[number]["checksum"]:
                        raise BanditError(
                            f"{summary.label} differs from the {self.segments[number]['name']} that "
                            f"{self._tables.root} already holds; restore it, or use another --out"
                        )
                    self._verified.update(touched[number])
        return [source for source in sources if source.name not in stored]

    def _stored_encoding(self) -> Encoding:
        return dict(json.loads(self.segments[0]["encoding"]))

    @contextmanager
    def _parsed(
        self, segments: dict[int, list[Source]], encoding: Encoding, on_share: Callable[[float], None]
    ) -> Iterator[tuple[DataFrame, dict[int, Summary]]]:
        labels = {number: _label([source.path for source in group]) for number, group in segments.items()}
        with computed_once(self._reader.parse(segments, encoding)) as parts:
            notes = parts.where(~sql.col("kind").isin(EVENT_PART, REJECT_PART)).drop("context")
            with finished_tasks(self._tables.spark, on_share):
                collected = notes.toArrow()
            yield parts, summarise(labels, collected)

    def _commit(self, groups: list[list[Source]], on_share: Callable[[float], None]) -> None:
        first = len(self.segments)
        encoding = self._stored_encoding() if first else self._reader.fit(groups[0])
        rows: list[dict[str, Any]] = []
        new_items: list[dict[str, Any]] = []
        with self._parsed(dict(enumerate(groups, first)), encoding, on_share) as (parts, summaries):
            try:
                for number, summary in summaries.items():
                    summary.check(self._reader.config.max_reject_share)
                    row = self._describe(number, groups[number - first], summary, encoding)
                    self._check_order(row, summary.label, self.segments + rows)
                    new_items += self._add_items(number, summary)
                    rows.append(row | summary.facts())
            finally:
                if rows:
                    self._write(parts.where(sql.col("segment") < first + len(rows)), new_items, rows)

    def _describe(self, number: int, group: list[Source], summary: Summary, encoding: Encoding) -> dict[str, Any]:
        return summary.facts() | {
            "segment": number,
            "format_version": FORMAT_VERSION,
            "name": _label([source.name for source in group]),
            "files": [{"name": source.name, "size": source.size, "modified": source.modified} for source in group],
            "encoding": None if number else json.dumps(encoding | {"user_features": summary.user_features}),
            "settings": None if number else json.dumps(self._settings),
        }

    def _check_order(self, row: dict[str, Any], label: str, earlier: list[dict[str, Any]]) -> None:
        for other in earlier:
            if other["checksum"] == row["checksum"]:
                raise BanditError(f"{label} holds the same events as {other['name']}, which is already in the log")
        if earlier and (cause := self._reader.older(row, earlier[-1])):
            raise BanditError(
                f"{label} is older than {earlier[-1]['name']}, which is already in the log ({cause}); "
                "give all files to a new --out, or leave this one out"
            )

    def _add_items(self, number: int, summary: Summary) -> list[dict[str, Any]]:
        if len(self._items.keys() | summary.items.keys()) > MAX_ITEMS:
            raise BanditError(f"{summary.label} takes the log past the limit of {MAX_ITEMS:,} items")
        new = []
        for item_id, features in sorted(summary.items.items()):
            if item_id not in self._items:
                self._items[item_id] = features
                new.append({"segment": number, "item_id": item_id, "features": features})
            elif not np.array_equal(features, self._items[item_id]):
                summary.notices[CHANGED_FEATURES, item_id] += 0
        return new

    def _write(self, parts: DataFrame, items: list[dict[str, Any]], rows: list[dict[str, Any]]) -> None:
        tables = self._tables
        tables.append("events", parts.where(sql.col("kind") == EVENT_PART).select(*EVENTS.names))
        if items:
            tables.append("items", pa.Table.from_pylist(items, ITEMS))
        if any(row["rejected"] for row in rows):
            note = sql.from_json("note", from_arrow_schema(REJECTS.remove(0))).alias("note")
            rejects = parts.where(sql.col("kind") == REJECT_PART).select("segment", note).select("segment", "note.*")
            tables.append("rejects", rejects)
        elif not tables.exists("rejects"):
            tables.append("rejects", REJECTS.empty_table())
        tables.append("segments", pa.Table.from_pylist(rows, SEGMENTS))
        self.segments += rows


def _label(names: list[str]) -> str:
    return names[0] if len(names) == 1 else f"{names[0]} and {len(names) - 1} more"
