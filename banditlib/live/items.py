"""A live run's items: the table of their features, which may be edited, and which of them retire."""

import math
from collections import Counter
from collections.abc import Container, Iterable, Mapping, Sequence

import numpy as np
import pyarrow as pa

from banditlib.config import Config
from banditlib.core.encoding import Encoding
from banditlib.core.errors import BanditError, PassingError
from banditlib.core.events import Items
from banditlib.core.notices import Notice
from banditlib.core.times import HOUR
from banditlib.engines.base import Engine
from banditlib.formats.messages.parser import table_encoding
from banditlib.formats.table.encoding import described_items, fit_encoding
from banditlib.formats.table.revising import with_items
from banditlib.ingestion.item_table import ItemTable
from banditlib.ingestion.log import LogWriter
from banditlib.ingestion.needs import named_encoding
from banditlib.ingestion.summary import Summary
from banditlib.live.tasks import Offered
from banditlib.store.listing import Source
from banditlib.store.paths import normalise
from banditlib.store.schemas import SIGHTINGS
from banditlib.store.tables import Tables

_STEPS = 8


class LiveItems:
    def __init__(self, engine: Engine, config: Config, log: LogWriter) -> None:
        self.listed: dict[str, np.ndarray] | None = None
        self.unsaved: Items | None = None  # The table, if it was read since the last commit.
        self.fault: str | None = None  # For the next commit to report.
        self._config = config
        self._log = log
        self._table = ItemTable(engine, config.table, normalise(config.table.items) if config.table.items else None)
        self._files: list[Source] | None = None

    def fit_encoding(self) -> Encoding:
        """For a run that starts from nothing."""
        encoding = fit_encoding(None, self._table.catalogue(), self._config.table, self._config.clusters)
        return named_encoding(encoding, self._config, self._config.table)

    def read(self, encoding: Encoding) -> None:
        """Again whenever its files change. After a faulty edit the last good table stays in use."""
        try:
            files = self._table.sources()
            if files == self._files:
                return
            self._files = files
            listed = self._table.encoded(table_encoding(encoding))
        except BanditError as error:
            if self.listed is None or isinstance(error, PassingError):
                raise
            self.fault = str(error)
            return
        if listed is not None:
            self.listed = listed.by_id()
            self.unsaved = listed
            self._table.review(table_encoding(encoding))

    def revised(self, encoding: Encoding) -> Encoding:
        """With what the table has gained, if it was read since the last commit."""
        catalogue = None if self.unsaved is None or encoding.dialect else self._table.last_catalogue
        return with_items(encoding, catalogue, self._config.table) if catalogue else encoding

    def encode_again(self, encoding: Encoding) -> Items | None:
        assert self._table.last_catalogue is not None
        self.unsaved = self._table.last_catalogue.encode(encoding.item_columns)
        self.listed = self.unsaved.by_id()
        self._table.review(encoding)
        return self.unsaved

    def take_notices(self) -> list[Notice]:
        return self._table.take_notices()

    def describe(self, offered: Sequence[Offered], encoding: Encoding, summary: Summary) -> None:
        """Give the summary the items that were offered, and the notices of those that the table lacks."""
        times_shown: Counter[str] = Counter()
        for part in offered:
            times_shown.update(dict(zip(part.ids, part.times_shown.tolist(), strict=True)))
        ids = sorted(times_shown)
        counts = np.array([times_shown[item_id] for item_id in ids], np.int64)
        width = encoding.item_features
        listed = None if self.listed is None else Items.of(self._with_features(ids, self.listed), width)
        for found in described_items(pa.array(ids, pa.string()), counts, listed, width):
            if isinstance(found, Notice):
                summary.notice(found)
            else:
                summary.items = dict(zip(ids, found.features, strict=True))

    def _with_features(self, ids: Sequence[str], listed: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """An item that the table has dropped keeps its last."""
        found = {}
        for item_id in ids:
            if item_id in listed:
                found[item_id] = listed[item_id]
            elif item_id in self._log.items and self._log.items[item_id][1:].any():
                found[item_id] = self._log.items[item_id]
        return found

    def warn_of_waiting_changes(self, encoding: Encoding) -> None:
        self._table.warn_of_waiting_changes(self._log, table_encoding(encoding))

    def saved(self) -> None:
        self.unsaved = None
        self.fault = None


class Retirement:
    """Time passes in steps of an eighth of the period.

    An item gets a row of `sightings` in each step in which it is offered, so a job that starts again knows what the
    last one did.
    """

    def __init__(self, run: Tables, hours: float, clock: int) -> None:
        self._step = math.ceil(round(hours * HOUR) / _STEPS)
        self.period = _STEPS * self._step
        self._unsaved: list[dict[str, object]] = []
        if not self.period:
            run.discard_from("sightings", 0)  # They would be stale if the setting came back.
        rows = run.collect("sightings", SIGHTINGS).sort_by("time")
        # By item, the end of the last step in which it was offered.
        self._seen = dict(zip(rows["item_id"].to_pylist(), rows["time"].cast(pa.int64()).to_pylist(), strict=True))
        self._forget(clock)  # Upkeep may not have deleted these yet.

    def retiring(
        self, segment: int, clock: tuple[int, int], offered: Iterable[str], known: Iterable[str], listed: Container[str]
    ) -> list[str]:
        """Take note of the `offered` items, and name those of the `known` ones that retire. The `listed` never do.

        `clock` is the time before the segment, and after it.
        """
        before, after = clock
        if not self.period:
            return []
        end_of_step = (after // self._step + 1) * self._step
        self._sight(segment, end_of_step, offered)
        if before // self._step == after // self._step:
            return []

        unlisted = [item_id for item_id in known if item_id not in listed]
        # Such an item came with `start_from` or a rollback, or before the setting did. Its period begins now.
        self._sight(segment, end_of_step, [item_id for item_id in unlisted if item_id not in self._seen])
        retiring = [item_id for item_id in unlisted if self._seen[item_id] <= self.outdated(after)]
        self._forget(after)
        return retiring

    def take_unsaved(self) -> pa.Table:
        """The rows for `sightings`."""
        rows, self._unsaved = self._unsaved, []
        return pa.Table.from_pylist(rows, SIGHTINGS)

    def outdated(self, clock: int) -> int:
        """The time up to which a sighting has been acted on."""
        return clock - self.period

    def _forget(self, clock: int) -> None:
        self._seen = {item_id: time for item_id, time in self._seen.items() if time > self.outdated(clock)}

    def _sight(self, segment: int, end_of_step: int, item_ids: Iterable[str]) -> None:
        for item_id in item_ids:
            if self._seen.get(item_id) != end_of_step:
                self._seen[item_id] = end_of_step
                self._unsaved.append({"segment": segment, "time": end_of_step, "item_id": item_id})
