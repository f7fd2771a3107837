"""All markers of a log or a run, as columns. A live run has one for each micro-batch, too many to open one by one."""

from collections.abc import Collection, Mapping
from functools import cached_property
from typing import Generic, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from banditlib.core.encoding import Encoding
from banditlib.core.markers import Marker, ProgressMarker, SegmentMarker, Totals
from banditlib.core.notices import Code
from banditlib.store.schemas import PROGRESS, SEGMENTS
from banditlib.store.tables import Tables

_AnyMarker = TypeVar("_AnyMarker", bound=Marker)
_COLUMNS = ("segment", "format_version", *Totals._fields, "checksum", "notices", "rollback_to")


class History(Generic[_AnyMarker]):
    """As of the moment at which it was made."""

    def __init__(self, tables: Tables, name: str, schema: pa.Schema, kind: type[_AnyMarker], further: str) -> None:
        self.rows = tables.marker_rows(name, pa.schema(map(schema.field, (*_COLUMNS, further))))
        self._tables = tables
        self._name = name
        self._schema = schema
        self._kind = kind

    def __len__(self) -> int:
        return len(self.rows)

    def column(self, name: str) -> np.ndarray:
        """By segment."""
        return np.asarray(self.rows[name].to_numpy())

    @property
    def totals(self) -> Totals:
        return Totals(*(np.nansum(self.column(name)).item() for name in Totals._fields))

    @property
    def has_late_rewards(self) -> bool:
        return bool(pc.sum(self.stored("late_rewards")).as_py())

    @cached_property
    def first(self) -> _AnyMarker:
        return self.marker(0)

    @cached_property
    def last(self) -> _AnyMarker:
        return self.marker(len(self) - 1)

    @cached_property
    def first_with_events(self) -> _AnyMarker | None:
        found = np.flatnonzero(self.column("events"))
        return self.marker(int(found[0])) if len(found) else None

    @cached_property
    def encoded_in(self) -> np.ndarray:
        """The segments that bring an encoding."""
        return np.flatnonzero(self.stored("encoding").is_valid().to_numpy())

    def encoding_at(self, segment: int) -> Encoding:
        brought_in = int(self.encoded_in[self.encoded_in <= segment][-1])
        encoding = (self.marker(brought_in) if brought_in else self.first).encoding
        assert encoding is not None
        return encoding

    @cached_property
    def encoding(self) -> Encoding:
        """The latest."""
        return self.encoding_at(len(self) - 1)

    def marker(self, segment: int) -> _AnyMarker:
        (marker,) = self.markers([segment])
        return marker

    def markers(self, segments: Collection[int]) -> list[_AnyMarker]:
        """In order."""
        if not segments:
            return []
        rows = self._tables.read_markers(self._name, self._schema, min(segments), max(segments))
        rows = rows.filter(pc.is_in(rows["segment"], pa.array(segments))).sort_by("segment")
        return [self._kind.of_row(row) for row in rows.to_pylist()]

    def stored(self, column: str, first: int = 0, last: int | None = None) -> pa.ChunkedArray:
        """A further column, by segment."""
        schema = pa.schema(map(self._schema.field, ("segment", column)))
        last = len(self) - 1 if last is None else last
        return self._tables.read_markers(self._name, schema, first, last).sort_by("segment")[column]

    def noticed(self, code: Code) -> pa.Table:
        """The `segment`, `subject` and `events` of each notice with this code."""
        notices = self.rows["notices"].combine_chunks()
        found = pa.Table.from_struct_array(notices.flatten()).append_column("segment", pc.list_parent_indices(notices))
        return found.filter(pc.equal(found["code"], str(code)))

    def rollbacks(self) -> dict[int, int]:
        """By the segment of each, the one that it went back to."""
        rows = self.rows.select(["segment", "rollback_to"]).drop_null().to_pylist()
        return {row["segment"]: row["rollback_to"] for row in rows}

    def undone(self) -> list[range]:
        """The segments that the latest model does not come from."""
        return undone_segments(self.rollbacks(), len(self) - 1)


def undone_segments(rollbacks: Mapping[int, int], latest: int) -> list[range]:
    """`rollbacks` has the target of each rollback, by its own segment."""
    found = []
    for segment, target in sorted(rollbacks.items(), reverse=True):
        if segment <= latest:
            found.append(range(target + 1, segment))
            latest = target
    return found


class LogHistory(History[SegmentMarker]):
    def __init__(self, log: Tables) -> None:
        super().__init__(log, "segments", SEGMENTS, SegmentMarker, "items")

    def landmarks(self, stop: int) -> list[SegmentMarker]:
        """Those before `stop` from which the log's profile follows, and the first that has events."""
        if not stop:
            return []
        profiles = self.stored("profile")[:stop].fill_null("")
        adds_values = pc.match_substring(profiles, '"values": {"').to_numpy()
        has_positions = pc.match_substring(profiles, '"positions": [{').to_numpy()
        with_events = np.flatnonzero(self.column("events")[:stop])
        chosen = np.concatenate([[0], with_events[:1], np.flatnonzero(adds_values), np.flatnonzero(has_positions)[-1:]])
        return self.markers(np.unique(chosen).tolist())


class RunHistory(History[ProgressMarker]):
    def __init__(self, run: Tables) -> None:
        super().__init__(run, "progress", PROGRESS, ProgressMarker, "committed_at")

    @property
    def commits(self) -> int:
        return len(self) - int(self.rows["committed_at"].null_count)
