"""When a live run revises its encoding. All of it follows from the markers, so a restart changes nothing."""

from collections import Counter, deque
from collections.abc import Iterable, Sequence
from functools import cached_property

import numpy as np
import pyarrow as pa

from banditlib.config import Config
from banditlib.core.carrying import Revision
from banditlib.core.encoding import Encoding, Side
from banditlib.core.notices import Code, Notice
from banditlib.formats.messages.columns import Carried, by_key
from banditlib.formats.table.columns import FEATURE, OFFERED
from banditlib.formats.table.offers import entries_of
from banditlib.formats.table.revising import SAMPLE_ROWS, Sample, adaptable, is_refit_due, revise, rows_needed
from banditlib.formats.table.settings import TableSettings
from banditlib.formats.table.values import as_mask
from banditlib.ingestion.needs import named_encoding
from banditlib.learning.restating import open_sides
from banditlib.live import samples
from banditlib.live.discovery import Discovery
from banditlib.live.lanes import Lane
from banditlib.store.arrays import from_bytes, to_bytes
from banditlib.store.history import LogHistory

# Among about the last SAMPLE_ROWS events, so many values that are no category, or far off, call for a revision.
_LEAST_MISFITS: dict[str, int] = {Code.RARE_CATEGORY: 20, Code.FAR_FEATURE: SAMPLE_ROWS // 8}
_MOST_SAMPLED_VALUES = 2**22


class LiveFeatures:
    def __init__(self, config: Config, table: TableSettings, stored: Encoding, history: LogHistory) -> None:
        self._config = config
        discovers = config.live is not None and config.live.new_features and stored.dialect is None
        self.discovery = Discovery(history, self.sides if discovers else ())
        self._table = table
        self.begin_with(stored)
        if history and (self.encoding.user_columns or self.encoding.candidate_columns):
            first = int(history.encoded_in[-1]) + 1
            recent = max(first, len(history) - SAMPLE_ROWS)
            self._events = int(history.column("events")[first:recent].sum())
            rows = history.rows.select(["events", "notices"])[recent:].to_pylist()
            for row, sample in zip(rows, history.stored("sample", recent).to_pylist(), strict=True):
                self.follow(row["events"], [Notice(**notice) for notice in row["notices"]], sample)

    def begin_with(self, stored: Encoding) -> None:
        self.stored = stored
        self.encoding = self._named()
        self._events = 0
        self._sample = samples.NO_SAMPLE
        self._recent: deque[tuple[int, list[Notice]]] = deque()  # The events of each segment, and its misfits.
        self._recent_events = 0
        self._misfits: Counter[tuple[str, str]] = Counter()

    def _named(self) -> Encoding:
        """It gives the same vectors as the stored one."""
        return named_encoding(self.stored, self._config, self.discovery.added_to(self._table))

    def discover(self, lanes: Sequence[Lane]) -> bool:
        """Whether a micro-batch brings further features, and so must be parsed again."""
        has_more = self.discovery.take_from([notice for lane in lanes for notice in lane.notices], self.encoding)
        if has_more:
            self.encoding = self._named()
        return has_more

    @cached_property
    def sides(self) -> set[Side]:
        return open_sides(self._config)

    def follow(self, events: int, notices: Iterable[Notice], sample: bytes | None) -> None:
        """Take note of a segment."""
        self._events += events
        if sample:
            self._sample = self._latest(from_bytes(sample))
        if events:
            self._recent.append((events, [notice for notice in notices if notice.code in _LEAST_MISFITS]))
            self._count(*self._recent[-1], 1)
            while self._recent_events - self._recent[0][0] >= SAMPLE_ROWS:
                self._count(*self._recent.popleft(), -1)

    def _count(self, events: int, notices: Sequence[Notice], sign: int) -> None:
        self._recent_events += sign * events
        self._misfits.update({(notice.code, notice.subject): sign * notice.events for notice in notices})

    def sampled_rows(self) -> int:
        """Of the next micro-batch."""
        if not (self._is_changing() or self.encoding.unfitted_names()):
            return 0
        return min(
            SAMPLE_ROWS, _MOST_SAMPLED_VALUES // (self.encoding.user_features + self.encoding.candidate_features)
        )

    def sample_of(self, lanes: Sequence[Lane]) -> pa.Table:
        """Empty unless it may change something."""
        sample = samples.lowest(
            (samples.from_note(note) for lane in lanes for note in lane.samples), self.sampled_rows()
        )
        return sample if self._is_changing() or self._first_new_value(sample) is not None else samples.NO_SAMPLE

    def revision(self, new: pa.Table, impressions: int) -> Revision | None:
        """Before a micro-batch that has this sample, and so many `impressions`."""
        sample, events = self._latest(new), self._events + impressions
        sample = sample[self._first_new_value(sample) or 0 :]  # Earlier rows would make a new feature seem rare.
        has_cause = is_refit_due(self.encoding, events) or self._has_misfits() or self.encoding.unfitted_names()
        if not (has_cause and len(new) and len(sample) >= rows_needed(self.encoding)):
            return None
        revision = revise(self.encoding, self._columns(sample), self._table, events, self.sides)
        return revision and revision._replace(old=self.stored)

    def _latest(self, new: pa.Table) -> pa.Table:
        together = pa.concat_tables([self._sample, new])
        return together[max(len(together) - SAMPLE_ROWS, 0) :]

    def _first_new_value(self, sample: pa.Table) -> int | None:
        """The first row in which an unfitted feature has a value."""
        if not (len(sample) and (names := self.encoding.unfitted_names())):
            return None
        keys = {side + name for side in (FEATURE, OFFERED) for name in names}
        given = [as_mask(column.is_valid()) for key, column in self._by_key(sample).items() if key in keys]
        rows = np.flatnonzero(np.any(given, axis=0))
        return int(rows[0]) if len(rows) else None

    def _by_key(self, sample: pa.Table) -> dict[str, pa.Array]:
        return by_key(sample["features"], FEATURE, Carried.of(self.encoding, self._table).features)

    def _columns(self, sample: pa.Table) -> Sample:
        columns = self._by_key(sample)
        offers = {key: columns.pop(key) for key in list(columns) if key.startswith(OFFERED)}
        return Sample(len(sample), columns, entries_of(offers))

    def _is_changing(self) -> bool:
        return self.encoding.refit_after is not None or self._has_misfits()

    def _has_misfits(self) -> bool:
        often = {name for (code, name), count in self._misfits.items() if count >= _LEAST_MISFITS[code]}
        return bool(often and often & adaptable(self.encoding, self._table, self.sides - {"item"}))


def to_store(sample: pa.Table) -> bytes | None:
    return to_bytes(sample) if len(sample) else None
