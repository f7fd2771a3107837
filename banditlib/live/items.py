"""A live run's items: the table of their features, which may be edited, and which of the others are stored.

Any client can send any id. So an item that is merely offered is not stored, and one that was shown once is *on trial*:
it has a record, but is not in the catalogue.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from banditlib.config import Config
from banditlib.core.encoding import Encoding
from banditlib.core.errors import BanditError, PassingError
from banditlib.core.events import Items
from banditlib.core.notices import Notice
from banditlib.engines.base import Engine
from banditlib.formats.messages.parser import table_encoding
from banditlib.formats.table.encoding import described_items, fit_encoding
from banditlib.formats.table.revising import with_items
from banditlib.ingestion.item_table import ItemTable
from banditlib.ingestion.log import LogWriter
from banditlib.ingestion.needs import named_encoding
from banditlib.ingestion.summary import Summary
from banditlib.live.event_making import Offered
from banditlib.store.listing import Source
from banditlib.store.paths import normalise


class Met(NamedTuple):
    """The items of a micro-batch that the log has, or is to have."""

    features: dict[str, np.ndarray]
    on_trial: list[str]  # From now on.
    passed: set[str]  # They leave their trial: by a reward, by a second showing, or by a row in the table.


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

    def meet(self, offered: Sequence[Offered], encoding: Encoding, summary: Summary) -> Met:
        """Give the summary the notices of the items that the table lacks."""
        known, listed = self._log.items, self.listed or {}
        times_shown: Counter[str] = Counter()
        rewarded: set[str] = set()
        for part in offered:
            counts = zip(part.ids.to_pylist(), part.times_shown.tolist(), part.times_rewarded.tolist(), strict=True)
            for item_id, shown, rewards in counts:
                if shown or rewards or item_id in known or item_id in listed:
                    times_shown[item_id] += shown
                if rewards:
                    rewarded.add(item_id)

        ids, width = sorted(times_shown), encoding.item_features
        showings = np.array([times_shown[item_id] for item_id in ids], np.int64)
        described = None if self.listed is None else Items.of(self._with_features(ids, listed), width)
        *notices, items = described_items(pa.array(ids, pa.string()), showings, described, width)
        for notice in notices:
            assert isinstance(notice, Notice)
            summary.notice(notice)
        assert isinstance(items, Items)

        proven = rewarded | {item_id for item_id, count in times_shown.items() if count + (item_id in known) > 1}
        on_trial = [item_id for item_id in ids if not (item_id in known or item_id in listed or item_id in proven)]
        passed = {item_id for item_id in ids if item_id in proven and item_id in self._log.on_trial}
        passed |= self._log.on_trial.keys() & listed.keys() if self.unsaved else set()
        return Met(items.by_id(), on_trial, passed)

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
