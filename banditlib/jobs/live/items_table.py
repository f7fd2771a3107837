"""The table of item features, which may be edited while the job runs."""

from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa

from banditlib.backends.base import Backend
from banditlib.config import Config
from banditlib.core.encoding import Encoding
from banditlib.core.errors import BanditError, PassingError
from banditlib.core.events import Items
from banditlib.core.notices import Notice
from banditlib.jobs.ingestion.item_table import ItemTable
from banditlib.jobs.ingestion.log import LogWriter
from banditlib.jobs.ingestion.summary import Summary
from banditlib.jobs.live.tasks import Offered
from banditlib.readers.messages import table_encoding
from banditlib.readers.table.encoding import described_items, fit_encoding
from banditlib.store.listing import Source
from banditlib.store.paths import normalise


class LiveItems:
    def __init__(self, backend: Backend, config: Config, log: LogWriter) -> None:
        self.listed: dict[str, np.ndarray] | None = None
        self.unsaved: Items | None = None  # The table, if it was read since the last commit.
        self.fault: str | None = None  # For the next commit to report.
        self._config = config
        self._log = log
        self._table = ItemTable(backend, config.table, normalise(config.table.items) if config.table.items else None)
        self._files: list[Source] | None = None

    def fit_encoding(self) -> Encoding:
        """For a run that starts from nothing."""
        if self._config.table.user_features:
            raise BanditError(
                "table.user_features need start_from: replay a sample of traffic first, which fits their scales "
                "and categories"
            )
        return fit_encoding(None, self._table.catalogue(), self._config.table, self._config.clusters)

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
