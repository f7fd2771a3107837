"""The table of item features, wherever it is."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from banditlib.core.encoding import Encoding
from banditlib.core.errors import BanditError
from banditlib.core.events import Items
from banditlib.core.notices import Notice
from banditlib.core.tasks import Output
from banditlib.engines.base import Engine
from banditlib.engines.reading import RowReading
from banditlib.formats.table.catalogue import ItemRows, ListedItems, item_rows
from banditlib.formats.table.columns import item_columns
from banditlib.formats.table.files import Read
from banditlib.formats.table.settings import TableSettings
from banditlib.ingestion.log import LogWriter
from banditlib.ingestion.table_sources import find_tables, is_brief
from banditlib.ingestion.table_tasks import SomeRows
from banditlib.store.arrays import to_bytes
from banditlib.store.listing import Source

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class _SomeItems(SomeRows):
    categories: set[str]


def _fetch_items(settings: TableSettings, read: Read) -> Iterator[Output]:
    for rows, categories in item_rows(read, settings):
        yield _SomeItems(to_bytes(rows), categories)


class ItemTable:
    def __init__(self, engine: Engine, settings: TableSettings, given: Any) -> None:
        """`given` is a normalised path, a DataFrame, or None for a log without item features."""
        self._engine = engine
        self._settings = settings
        self._wanted = item_columns(settings)
        self._path = given if isinstance(given, str) else None
        self._frames = [] if given is None or self._path else [engine.hold(given, self._wanted)]
        self._last_read: tuple[list[Source], ListedItems] | None = None
        self._last_compared: list[Source] | None = None
        self._last_fault: str | None = None
        self._notices: list[Notice] = []

    def sources(self) -> list[Source]:
        return find_tables(self._engine.files, [self._path]) if self._path else self._frames

    def catalogue(self, whole_ids: bool = True) -> ListedItems | None:
        """It is read again only if its files have changed."""
        if not (self._path or self._frames):
            return None
        sources = self.sources()
        if self._last_read is None or self._last_read[0] != sources:
            task = partial(_fetch_items, self._settings)
            readings = [RowReading(source, self._wanted, self._settings, task) for source in sources]
            parts = self._engine.peek(readings, is_brief(sources)).results(_SomeItems)
            rows = [ItemRows(part.rows, part.categories) for part in parts]
            self._last_read = sources, ListedItems(self._path or "the items DataFrame", rows, whole_ids)
        return self._last_read[1]

    @property
    def last_catalogue(self) -> ListedItems | None:
        return self._last_read[1] if self._last_read else None

    def encoded(self, encoding: Encoding) -> Items | None:
        catalogue = self.catalogue(bool(encoding.whole_ids))
        return catalogue.encode(encoding.item_columns) if catalogue else None

    def review(self, encoding: Encoding) -> None:
        """Find what is odd about its features, for the next segment to say."""
        catalogue = self.last_catalogue
        self._notices = list(catalogue.notices(encoding.item_columns)) if catalogue else []

    def take_notices(self) -> list[Notice]:
        notices, self._notices = self._notices, []
        return notices

    def warn_of_waiting_changes(self, log: LogWriter, encoding: Encoding) -> None:
        """Once for each edit of the table, however often a job that follows its input asks."""
        try:
            sources = self.sources()
            if sources == self._last_compared:
                return
            self._last_compared = sources
            listed = self.encoded(encoding)
        except (BanditError, OSError) as error:  # It may be half written, and no segment needs it yet.
            if str(error) != self._last_fault:
                logger.warning("The items table cannot be read now: %s", error)
            self._last_fault = str(error)
            return
        self._last_fault = None
        changed = log.changed_by(listed) if listed else {}
        if changed:
            logger.warning(
                "The items table changes the features of %d of the log's items, such as '%s'. "
                "The change waits for the next segment",
                len(changed),
                min(changed),
            )
