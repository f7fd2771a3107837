"""Adding segments to a log, whether they come from files or from messages."""

import copy
from collections.abc import Mapping, Sequence, Set
from typing import Any

import numpy as np
import pyarrow as pa

from banditlib.config import Config
from banditlib.core.carrying import Revision
from banditlib.core.encoding import Encoding
from banditlib.core.errors import BanditError
from banditlib.core.events import Items
from banditlib.core.markers import Position, SegmentMarker, StoredFile
from banditlib.core.notices import Code, Notice
from banditlib.core.settings import first_difference
from banditlib.engines.base import Engine
from banditlib.engines.outcome import Outcome
from banditlib.formats.table.settings import FEATURE_SETTINGS, LATER_SETTINGS
from banditlib.ingestion.event_keys import StoredKeys
from banditlib.ingestion.profiler import Profiler
from banditlib.ingestion.summary import Summary
from banditlib.learning.restating import SIDES, carried_items
from banditlib.store.arrays import pack
from banditlib.store.history import LogHistory
from banditlib.store.log import (
    LOG_TABLES,
    check_rejects,
    check_whole,
    read_items,
    read_on_trial,
    recent_segments,
    starting_run,
)
from banditlib.store.schemas import EVENT_KEYS, ITEMS, POSITION_SUMS
from banditlib.store.tables import NewRows, Tables

MAX_ITEMS = 1_000_000
REVISION = "new features"  # The name of such a segment.
_NAMED_ITEMS = 20


class LogWriter:
    def __init__(
        self,
        engine: Engine,
        tables: Tables,
        settings: dict[str, Any],
        config: Config,
        inherits_items: bool = False,
        history: LogHistory | None = None,
    ) -> None:
        """Check the log and clear away any unfinished commit.

        `settings` are all that decide how input becomes events. A log keeps them for life. With `inherits_items`, the
        first segment stores the items of `start_from`, so that an items table can be compared with them ever after.
        `history` is the log's, if the caller has read it already.
        """
        self.tables = tables
        self.history = history or LogHistory(tables)  # As the job found it.
        self.count = len(self.history)  # Of segments.
        self.encoding: Encoding | None = None
        self.items: dict[str, np.ndarray] = {}  # Each one's latest features.
        self.on_trial: dict[str, None] = {}  # Some of those, oldest first. Only a live log has any.
        self._settings = settings
        self._new_items: list[dict[str, Any]] = []
        self._segments: list[SegmentMarker] | None = None
        if self.count:
            self._resume()
        else:
            for name, schema in LOG_TABLES.items():
                tables.check_ours(name, schema)
            if config.start_from is not None:  # Its model makes sense with no other encoding.
                source = starting_run(engine.tables, config.start_from)
                self.encoding = source.markers.encoding
                inherited = source.items() if inherits_items else None
                self.items = inherited.by_id() if inherited else {}
                if "live" in settings:
                    self.on_trial = read_on_trial(source.tables, len(source.markers) - 1)
        tables.check_ours("event_keys", EVENT_KEYS)
        tables.check_not_restored("segments", self.count, LOG_TABLES)
        for name in [*LOG_TABLES, "event_keys"]:
            tables.discard_from(name, self.count)

        if settings.get("table", {}).get("position"):
            tables.check_ours("position_sums", POSITION_SUMS)
            tables.discard_from("position_sums", self.count)
        self.profiler = Profiler(tables, self.history.landmarks(self.count))

    @property
    def first_settings(self) -> dict[str, Any]:
        """Those that the log was begun with."""
        return (self.history.first.settings or {}) if self.history else self._settings

    @property
    def room(self) -> int:
        """For further items."""
        return MAX_ITEMS - len(self.items)

    @property
    def catalogue(self) -> Set[str]:
        return self.items.keys() - self.on_trial.keys() if self.on_trial else self.items.keys()

    @property
    def segments(self) -> list[SegmentMarker]:
        """All markers. A live log has too many to ask for them."""
        if self._segments is None:
            self._segments = self.tables.segments() if self.count else []
        return self._segments

    def mark(
        self,
        summary: Summary,
        name: str,
        encoding: Encoding,
        files: Sequence[StoredFile],
        listed: Items | None = None,
        stream: Position | None = None,
        resets: Mapping[str, np.ndarray | None] | None = None,
    ) -> SegmentMarker:
        """A segment's marker. Its new items, and those that the `listed` table changes, are held for `commit`.

        So are the `resets`: items that go back to earlier features, or with None, that the log is to have no longer.
        """
        resets = resets or {}
        self._reset_items(summary.segment, resets)
        changed = self.changed_by(listed) if listed else {}
        _notice_changes(summary, sorted(changed))
        new_items = len(resets) + self._add_items(summary, changed)
        is_first = summary.segment == 0
        profile = self.profiler.add(summary.segment, summary.tallied, summary.late_rewards > 0)
        return SegmentMarker(
            **dict(summary.facts()),
            segment=summary.segment,
            name=name,
            files=list(files),
            items=new_items,
            encoding=encoding if is_first or encoding != (self.encoding or encoding) else None,
            settings=self._settings if is_first else None,
            profile=profile,
            stream=stream,
        )

    def commit(
        self, outcome: Outcome, markers: Sequence[SegmentMarker], others: Mapping[str, NewRows] | None = None
    ) -> None:
        """Store the outcome's rows of these segments, and those for any `others` tables."""
        stop = markers[-1].segment + 1
        rows = dict(others or {})
        if not self.count:  # Every table exists from the first commit on.
            rows |= {name: schema.empty_table() for name, schema in LOG_TABLES.items()}
        if any(marker.has_lessons for marker in markers):
            rows["events"] = outcome.rows("events").before(stop)
        if any(stored.segment < stop for stored in outcome.results(StoredKeys)):
            rows["event_keys"] = outcome.rows("event_keys").before(stop)
        if self._new_items:
            rows["items"] = pa.Table.from_pylist(self._new_items, ITEMS)
        if len(position_sums := self.profiler.take_unsaved()):
            rows["position_sums"] = position_sums
        if any(marker.rejected for marker in markers):
            rows["rejects"] = outcome.rows("rejects").before(stop)
        self.tables.commit_segments(rows, markers)
        self.encoding = markers[0].encoding or self.encoding
        self.count += len(markers)
        if self._segments is not None:
            self._segments += markers
        self._new_items = []

    def revise(self, revision: Revision, listed: Items | None, files: Sequence[StoredFile] = (), **fields: Any) -> None:
        """Commit a segment that brings the new encoding. `listed` is the items table in it.

        `fields` are further ones for the marker.
        """
        resets = {}
        if revision.changes("item") and self.items:
            carried = carried_items(revision, np.array(list(self.items.values())))
            given = listed.by_id() if listed else {}
            resets = {item_id: given.get(item_id, row) for item_id, row in zip(self.items, carried, strict=True)}
        summary = Summary(self.count, REVISION, Outcome([]))
        for name in [name for side in SIDES for name in revision.changed_names(side)]:
            summary.notice(Notice(Code.REVISED_FEATURES, name))
        marker = self.mark(summary, REVISION, revision.new, files, resets=resets)
        fields |= {"encoding": revision.new, "sample": pack({"contexts": revision.contexts.reshape(-1)})}
        self.commit(Outcome([]), [marker.model_copy(update=fields)])

    def changed_by(self, listed: Items) -> dict[str, np.ndarray]:
        """The log's items to which this table gives other features, with those features."""
        ids = listed.ids.to_pylist()
        known = np.flatnonzero([item_id in self.items for item_id in ids])
        if not len(known):
            return {}
        stored = np.array([self.items[ids[row]] for row in known])
        differs = (listed.features[known] != stored).any(axis=1)
        # Copies, or each change would keep the whole table of its day in memory.
        return {ids[row]: listed.features[row].copy() for row in known[differs]}

    def with_dropped(self, listed: Items) -> Items:
        """This table and the items that it no longer lists, which keep their last features."""
        absent = self.items.keys() - set(listed.ids.to_pylist())
        dropped = [item_id for item_id in sorted(absent) if self.items[item_id][1:].any()]
        if not dropped:
            return listed
        ids = pa.concat_arrays([listed.ids, pa.array(dropped, listed.ids.type)])
        kept = np.array([self.items[item_id] for item_id in dropped])
        return Items(ids, np.concatenate([listed.features, kept]))

    def _resume(self) -> None:
        first = self.history.first
        stored = copy.deepcopy(first.settings or {})
        if stored.get("table", {}).get("decimal", "") is None:  # A later file may be the first that needs it.
            del stored["table"]["decimal"]
        if first.stream:  # No message is read twice, so these can change from here on.
            for key in (*LATER_SETTINGS, *FEATURE_SETTINGS, "beyond_limits"):
                stored["table"].pop(key, None)
        difference = first_difference(stored, self._settings)
        if difference:
            is_of_features = difference.startswith(tuple(f"table.{key} " for key in FEATURE_SETTINGS))
            advice = ", which keeps the model if start_from names this run" * is_of_features
            raise BanditError(
                f"{self.tables.root} was ingested with {difference}; use the same or another --out{advice}"
            )
        check_whole(self.tables, self.history, recent_segments(self.history) if first.stream else None)
        check_rejects(self.tables, self.history)
        items, _ = read_items(self.tables, self.count - 1)
        self.items = items.by_id()
        self.on_trial = read_on_trial(self.tables, self.count - 1) if first.stream else {}
        self.encoding = self.history.encoding

    def _reset_items(self, segment: int, resets: Mapping[str, np.ndarray | None]) -> None:
        for item_id, features in sorted(resets.items()):
            if features is None:
                del self.items[item_id]
                self.on_trial.pop(item_id, None)
            else:
                self.items[item_id] = features
            self._hold_item(segment, item_id)

    def _hold_item(self, segment: int, item_id: str) -> None:
        row = {"item_id": item_id, "features": self.items.get(item_id), "on_trial": item_id in self.on_trial}
        self._new_items.append({"segment": segment} | row)

    def _add_items(self, summary: Summary, changed: dict[str, np.ndarray]) -> int:
        """Hold the segment's rows of `items`, and return how many there are."""
        unseen = {item_id for item_id in summary.items if item_id not in self.items}
        if len(unseen) > self.room and "live" not in self._settings:  # A live job makes room, and never stops.
            raise BanditError(f"{summary.label} takes the log past the limit of {MAX_ITEMS:,} items")
        if any(f"{item_id}.0" in self.items for item_id in unseen):
            summary.notice(Notice(Code.FLOAT_IDS, "item ids"))
        self.items |= changed
        for item_id, features in summary.items.items():
            kept = self.items.setdefault(item_id, features)
            if kept is not features and not np.array_equal(kept, features):
                summary.notice(Notice(Code.FIRST_FEATURES_KEPT, item_id))

        # The first segment also stores the items that were inherited.
        to_store = sorted(self.items if summary.segment == 0 else unseen | changed.keys())
        for item_id in to_store:
            summary.items.setdefault(item_id, self.items[item_id])  # The checksum covers every row that is stored.
            self._hold_item(summary.segment, item_id)
        return len(to_store)


def _notice_changes(summary: Summary, item_ids: Sequence[str]) -> None:
    for item_id in item_ids[:_NAMED_ITEMS]:
        summary.notice(Notice(Code.CHANGED_FEATURES, item_id, 1))
    if len(item_ids) > _NAMED_ITEMS:
        summary.notice(Notice(Code.CHANGED_FEATURES, "others", len(item_ids) - _NAMED_ITEMS))
