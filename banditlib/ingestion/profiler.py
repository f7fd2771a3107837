"""Keeping a log's profile up to date: which values can be slices, and how much each position is seen."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import reduce

import pyarrow as pa

from banditlib.core.markers import SegmentMarker
from banditlib.core.profile import MAX_TRACKED_VALUES, Kind, Profile
from banditlib.evaluation.attention import SUMS_IN_CELL, Cells, estimate_attention
from banditlib.ingestion.parts import Tallied
from banditlib.store.arrays import pack, unpack
from banditlib.store.schemas import POSITION_SUMS
from banditlib.store.tables import Tables, restored_error


class Profiler:
    def __init__(self, tables: Tables, segments: Sequence[SegmentMarker]) -> None:
        self.kinds: dict[str, Kind] = {}  # For the reader to set, before the first segment.
        self._whole = Profile().then(marker.profile for marker in segments)
        with_positions = [marker.segment for marker in segments if marker.profile.positions]
        self._cells = _stored_cells(tables, with_positions[-1]) if with_positions else None
        self._unsaved: list[dict[str, object]] = []

    def add(self, segment: int, chunks: Sequence[Tallied], has_late_rewards: bool) -> Profile:
        """What this segment adds to the profile. Its `chunks` are in order."""
        cells = [chunk.cells for chunk in chunks if chunk.cells]
        if self._cells and (cells or has_late_rewards):
            cells.insert(0, self._cells)
        if cells:
            self._cells = reduce(Cells.plus, cells)
            block = pack({"item_ids": pa.array(self._cells.item_ids, pa.string()), "sums": self._cells.sums.ravel()})
            self._unsaved.append({"segment": segment, "block": block})
        added = Profile(
            values=self._new_values(chunks),
            kinds=self.kinds if segment == 0 else {},
            positions=estimate_attention(self._cells) if cells and self._cells else (),
        )
        self._whole = self._whole.then([added])
        return added

    @property
    def kept_names(self) -> set[str]:
        return set(self._whole.values)

    def take_unsaved(self) -> pa.Table:
        """The rows for `position_sums`."""
        rows, self._unsaved = self._unsaved, []
        return pa.Table.from_pylist(rows, POSITION_SUMS)

    def _new_values(self, chunks: Sequence[Tallied]) -> dict[str, tuple[str, ...]]:
        """The commonest, while there is room. Once a value is left out there is none, so no slice misses an event."""
        counts: dict[str, Counter[str]] = defaultdict(Counter)
        for chunk in chunks:
            for name, own in chunk.values.items():
                counts[name].update(own)
        added = {}
        for name, own in sorted(counts.items()):
            known = self._whole.values.get(name, ())
            ranked = sorted((-own[value], value) for value in own.keys() - set(known))
            new = tuple(value for _, value in ranked[: MAX_TRACKED_VALUES - len(known)])
            if new or name not in self._whole.values:
                added[name] = new
        return added


def _stored_cells(tables: Tables, segment: int) -> Cells:
    rows = tables.collect("position_sums", POSITION_SUMS, segment).sort_by("segment")
    if rows["segment"][:1].to_pylist() != [segment]:
        raise restored_error(tables.root, "position_sums", "segments")
    stored = unpack(rows["block"][0].as_py())
    item_ids = stored["item_ids"].to_pylist()
    return Cells(item_ids, stored["sums"].to_numpy().reshape(len(item_ids) + 1, -1, SUMS_IN_CELL))
