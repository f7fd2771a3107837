"""A log that grows by one segment for each micro-batch of messages."""

import json
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import DataFrame
from pyspark.sql import functions as sql
from pyspark.sql.pandas.types import from_arrow_schema

from banditlib.config import Config
from banditlib.errors import BanditError
from banditlib.events import MICROSECONDS, Items
from banditlib.formats.clusters import FIT_EVENTS
from banditlib.formats.table.encoding import fit_encoding
from banditlib.formats.table.features import width
from banditlib.ingestion.base import Encoding
from banditlib.ingestion.log import Log
from banditlib.ingestion.parts import EVENT_PART, PARTS, PARTS_TYPE, REJECT_PART
from banditlib.ingestion.summary import Summary
from banditlib.ingestion.table import TableFormat
from banditlib.live.joining import Clock, decide
from banditlib.live.messages import PARSED, MessageParser, table_encoding, to_checked_rows
from banditlib.live.position import Position
from banditlib.live.settings import LiveSettings
from banditlib.live.sources import source_name
from banditlib.live.tasks import PARSER_OUTPUT, EventMaker, parse_payloads
from banditlib.storage.paths import normalise
from banditlib.storage.schemas import MESSAGES, SEGMENTS
from banditlib.storage.tables import Tables, computed_once, restored_error

_FUTURE_SECONDS = 300  # How far a producer's clock may run ahead of the driver's.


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
        if self.encoding is None and not config.table.user_features:
            self.encoding = self._fit(None)

    def _check_messages(self, tables: Tables) -> None:
        if self.position.messages:
            last = sql.col("segment") == self.position.messages_segment
            if not tables.exists("messages") or tables.read("messages").where(last).count() != self.position.messages:
                raise restored_error(tables.root, "messages", "segments")

    def begin(self) -> None:
        """Commit an empty first segment, so that a service can load a model before there is any traffic."""
        if self.encoding is not None and not self.segments:
            self._commit(self._tables.spark.createDataFrame(PARTS.empty_table(), PARTS_TYPE), [], self.position, {})

    def add(self, payloads: DataFrame, batch: int, query: str) -> None:
        if self.position.query not in (None, query):
            raise BanditError(
                f"the checkpoint of {self._tables.root} is another run's. {self.position.advice(self._tables)}"
            )
        if batch <= self.position.batch:
            return
        if self.encoding is None:
            self.encoding = self._fit(payloads)
        encoding, number = table_encoding(self.encoding), len(self.segments)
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
                maker = EventMaker(number, encoding, self._listed_items())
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
        assert self.encoding is not None
        name = f"batch {position.batch}" if position.batch >= 0 else "start"
        summary = Summary(name, notes)
        summary.raise_failure()
        if listed := self._listed_items():
            summary.items |= dict(zip(listed.ids.to_pylist(), listed.features, strict=True))
        row = self.describe(len(self.segments), summary, self.encoding)
        self.write(parts, [row | {"name": name, "files": [], "stream": position.to_json()}], others)
        self.position = position

    @contextmanager
    def _parsed(self, payloads: DataFrame, encoding: Encoding | None) -> Iterator[DataFrame]:
        latest = round((time.time() + _FUTURE_SECONDS) * MICROSECONDS)
        live = self._live
        parser = MessageParser(self._config.table, live.event_id, live.rewards is not None, encoding, latest)
        spread = payloads.coalesce(payloads.sparkSession.sparkContext.defaultParallelism)
        with computed_once(
            spread.mapInArrow(partial(parse_payloads, parser), from_arrow_schema(PARSER_OUTPUT))
        ) as parsed:
            yield parsed

    def _fit(self, payloads: DataFrame | None) -> Encoding:
        start: pa.Table | None = None
        if payloads is not None:
            with self._parsed(payloads, None) as parsed:
                impressions = _messages(parsed).where(~sql.col("is_reward"))
                first = impressions.orderBy("time", "event_id", "file", "line").limit(FIT_EVENTS).toArrow()
            if not len(first):
                raise BanditError(
                    "the first micro-batch has no good impression to fit table.user_features on; "
                    "use start_from, or start a new --out once traffic flows"
                )
            start = to_checked_rows(first, list(self._config.table.user_features))
        encoding = fit_encoding(start, self._catalogue.catalogue(), self._config.table, self._config.clusters)
        return encoding | {f"{kind}_features": width(encoding[f"{kind}_columns"]) for kind in ("user", "item")}

    def _listed_items(self) -> Items | None:
        """The items table, read again whenever its files change."""
        assert self.encoding is not None
        if (files := self._catalogue.item_files()) != self._item_files:
            catalogue = self._catalogue.catalogue()
            self._listed = catalogue.encode(table_encoding(self.encoding)["item_columns"]) if catalogue else None
            self._item_files = files
        return self._listed


def _messages(parsed: DataFrame) -> DataFrame:
    return parsed.where(sql.col("reason").isNull() & sql.col("lane").isNull()).select(*PARSED.names)


def _settled(decided: DataFrame, parsed: DataFrame) -> DataFrame:
    """The impressions that are due and all rejects, in one partition and in an order that no retry can change."""
    rejected = sql.col("reason").isNotNull()
    rows = decided.where(sql.col("due") | rejected).select(*PARSED.names, "reason", "content")
    rows = rows.unionByName(parsed.where(rejected), allowMissingColumns=True)
    return rows.repartition(1).sortWithinPartitions("time", "event_id", "file", "line", "content")
