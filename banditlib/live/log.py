"""A log that grows by one segment for each micro-batch of messages."""

import json
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import DataFrame
from pyspark.sql import functions as sql
from pyspark.sql.pandas.types import from_arrow_schema

from banditlib.config import Config
from banditlib.errors import BanditError
from banditlib.events import MICROSECONDS, Items
from banditlib.formats.table.encoding import fit_encoding
from banditlib.formats.table.features import width
from banditlib.ingestion.base import Encoding
from banditlib.ingestion.log import Log
from banditlib.ingestion.parts import EVENT_PART, PARTS_TYPE, REJECT_PART
from banditlib.ingestion.summary import Summary
from banditlib.ingestion.table import TableFormat
from banditlib.live.joining import Clock, decide
from banditlib.live.messages import PARSED, MessageParser, table_encoding
from banditlib.live.position import Position
from banditlib.live.settings import LiveSettings
from banditlib.live.sources import source_name
from banditlib.live.tasks import PARSER_OUTPUT, EventMaker, parse_payloads
from banditlib.storage.paths import normalise
from banditlib.storage.schemas import ITEMS, MESSAGES, SEGMENTS
from banditlib.storage.tables import Tables, computed_once, restored_error

UNREADABLE_ITEMS = "the items table was changed and could not be read, so the one before it was used"
_FUTURE_SECONDS = 300  # How far a producer's clock may run ahead of the driver's, at most.


class LiveLog(Log):
    def __init__(self, tables: Tables, config: Config, live: LiveSettings) -> None:
        markers = tables.markers("segments", SEGMENTS)
        if markers and markers[-1]["stream"] is None:
            raise BanditError(f"{tables.root} holds a replay; give `learn` a new --out, with start_from to begin there")
        self.position = Position.of(markers)
        self.position.check_checkpoint(tables)
        self._check_messages(tables)
        sources = {"impressions": source_name(live.impressions), "rewards": source_name(live.rewards)}
        settings = {"format": "live", "clusters": config.clusters}
        settings |= {"live": sources | {"wait_seconds": live.wait_seconds, "event_id": live.event_id}}
        super().__init__(tables, settings | {"table": config.table.model_dump(mode="json", exclude={"items"})}, config)
        tables.discard_from("messages", len(self.segments))

        self._config, self._live = config, live
        items = normalise(config.table.items) if config.table.items else None
        self._catalogue = TableFormat(tables, config, config.table, [], items)
        self._item_files: list[Any] | None = None
        self._listed: Items | None = None
        self._unsaved: dict[str, np.ndarray] = {}  # Listed items that the next commit adds.
        self._notice: str | None = None
        self._encoding = self.encoding or self._plain_encoding()

    def _check_messages(self, tables: Tables) -> None:
        if self.position.messages:
            last = sql.col("segment") == self.position.messages_segment
            if not tables.exists("messages") or tables.read("messages").where(last).count() != self.position.messages:
                raise restored_error(tables.root, "messages", "segments")

    def begin(self) -> None:
        """Commit an empty first segment, so that a service can load a model before there is any traffic."""
        if self.segments:
            return
        if self._config.start_from:
            copied = Tables(self._tables.spark, normalise(self._config.start_from)).collect("item_state", ITEMS)
            self._unsaved = dict(zip(copied["item_id"].to_pylist(), copied["features"].to_numpy(), strict=True))
        self._read_items_table()
        self._commit(self._tables.spark.createDataFrame([], PARTS_TYPE), [], self.position, {})

    def add(self, payloads: DataFrame, batch: int, query: str) -> None:
        if self.position.query not in (None, query):
            raise BanditError(
                f"the checkpoint of {self._tables.root} is another run's. {self.position.advice(self._tables)}"
            )
        if batch <= self.position.batch:
            return
        self._read_items_table()
        encoding, number = table_encoding(self._encoding), len(self.segments)
        with self._parsed(payloads, encoding) as parsed:
            lanes = [json.loads(row.lane) for row in parsed.where(sql.col("lane").isNotNull()).select("lane").collect()]
            position = replace(self.position, query=query, batch=batch, **self.position.after(lanes, self._live))
            clock = Clock(self.position.clock, position.clock, round(self._live.wait_seconds * MICROSECONDS))
            # Delta's statistics round times down to the millisecond.
            remembered = pc.field("time") >= pa.scalar(clock.forgotten - 1_000, MESSAGES.field("time").type)
            stored = self._tables.read("messages", remembered) if self.position.messages else None
            with computed_once(decide(_messages(parsed), stored, clock, self._live.rewards is not None)) as decided:
                others = {}
                if count := decided.where("keep").count():
                    position = replace(position, messages_segment=number, messages=count)
                    others["messages"] = self._to_store(decided.where("keep"), number)
                maker = EventMaker(number, encoding, self._listed)
                with computed_once(_settled(decided, parsed).mapInArrow(maker, PARTS_TYPE)) as parts:
                    notes = parts.where(~sql.col("kind").isin(EVENT_PART, REJECT_PART)).toArrow().to_pylist()
                    self._commit(parts, notes, position, others)
        if self.position.messages and len(self.segments) % self._config.upkeep_commits == 0:
            old = sql.col("time") <= sql.timestamp_micros(sql.lit(clock.forgotten))
            self._tables.delta("messages").delete((old & (sql.col("segment") < position.messages_segment))._jc)

    def _to_store(self, messages: DataFrame, number: int) -> DataFrame:
        if self._live.rewards is None:  # They are learnt at once, and remembered only to spot duplicates.
            messages = messages.withColumns(
                {name: sql.lit(None).cast("array<string>") for name in ("candidates", "features")}
            )
        return messages.withColumn("segment", sql.lit(number).cast("long")).select(*MESSAGES.names)

    def _commit(self, parts: DataFrame, notes: list[Any], position: Position, others: dict[str, DataFrame]) -> None:
        name = f"batch {position.batch}" if position.batch >= 0 else "start"
        summary = Summary(name, notes)
        summary.raise_failure()
        # An item keeps its first features, so only the new ones matter.
        summary.items = {id_: row for id_, row in (summary.items | self._unsaved).items() if id_ not in self._items}
        if self._notice:
            summary.notices[UNREADABLE_ITEMS, self._notice] += 0
        row = self.describe(len(self.segments), summary, self._encoding)
        self.write(parts, [row | {"name": name, "files": [], "stream": position.to_json()}], others)
        self.position, self._unsaved, self._notice = position, {}, None

    @contextmanager
    def _parsed(self, payloads: DataFrame, encoding: Encoding) -> Iterator[DataFrame]:
        live = self._live
        latest = round((time.time() + min(_FUTURE_SECONDS, live.wait_seconds / 2)) * MICROSECONDS)
        parser = MessageParser(self._config.table, live.event_id, live.rewards is not None, encoding, latest)
        spread = payloads.coalesce(payloads.sparkSession.sparkContext.defaultParallelism)
        with computed_once(
            spread.mapInArrow(partial(parse_payloads, parser), from_arrow_schema(PARSER_OUTPUT))
        ) as parsed:
            yield parsed

    def _plain_encoding(self) -> Encoding:
        if self._config.table.user_features:
            raise BanditError(
                "table.user_features need start_from: replay a sample of traffic first, which fits their scales "
                "and categories"
            )
        encoding = fit_encoding(None, self._catalogue.catalogue(), self._config.table, self._config.clusters)
        return encoding | {f"{kind}_features": width(encoding[f"{kind}_columns"]) for kind in ("user", "item")}

    def _read_items_table(self) -> None:
        """Again whenever its files change. A faulty edit is a warning, and the last good table stays in use."""
        try:
            if (files := self._catalogue.item_files()) == self._item_files:
                return
            self._item_files, catalogue = files, self._catalogue.catalogue()
            listed = catalogue.encode(table_encoding(self._encoding)["item_columns"]) if catalogue else None
        except BanditError as error:
            if self._listed is None:
                raise
            self._notice = str(error)
            return
        if listed:
            self._listed = listed
            self._unsaved = dict(zip(listed.ids.to_pylist(), listed.features, strict=True)) | self._unsaved


def _messages(parsed: DataFrame) -> DataFrame:
    return parsed.where(sql.col("reason").isNull() & sql.col("lane").isNull()).select(*PARSED.names)


def _settled(decided: DataFrame, parsed: DataFrame) -> DataFrame:
    """The impressions that are due and all rejects, in one partition and in an order that no retry can change."""
    rejected = sql.col("reason").isNotNull()
    rows = decided.where(sql.col("due") | rejected).select(*PARSED.names, "reason", "content")
    rows = rows.unionByName(parsed.where(rejected), allowMissingColumns=True)
    return rows.repartition(1).sortWithinPartitions("time", "event_id", "file", "line", "content")
