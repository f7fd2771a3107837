"""Removing people from a log or a run."""

from banditlib.store.direct import DirectTables
from banditlib.store.schemas import JOURNAL
from banditlib.store.tables import Tables


def finish_erasure(tables: Tables) -> None:
    """Every job does this first, in case one was interrupted."""
    if isinstance(tables, DirectTables) and (journal := tables.read_file(JOURNAL)):
        from banditlib.store.erasing.job import finish  # Few jobs need wait for its imports.

        finish(tables, journal)
