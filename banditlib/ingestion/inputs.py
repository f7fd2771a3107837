"""From what the user named as input to a writer of the log."""

import os
from collections.abc import Sequence
from typing import Any

from banditlib.config import Config, ConfigSource, load_config
from banditlib.errors import BanditError
from banditlib.ingestion.base import Format
from banditlib.ingestion.log import LogWriter
from banditlib.ingestion.yahoo import YahooFormat
from banditlib.settings import suggestion
from banditlib.storage.listing import Source, matches
from banditlib.storage.paths import PathLike, normalise
from banditlib.storage.session import spark_session, start_spark
from banditlib.storage.tables import Tables, sole_writer

FORMATS: dict[str, type[Format]] = {"yahoo": YahooFormat}


class Inputs:
    def __init__(self, given: Any, format: str | None, items: PathLike | None, master: str | None) -> None:
        """Checks what it can before Spark starts."""
        self.paths = [normalise(path) for path in ([given] if isinstance(given, str | os.PathLike) else given)]
        self._format, self._items = format, items
        if format is not None and format not in FORMATS:
            raise BanditError(f"unknown format '{format}'; {suggestion(format, FORMATS)}")
        if not self.paths:
            raise BanditError("no input was given")
        self._master = master

    def require(self, follow: bool = False) -> None:
        """Refuse a path that names nothing. A glob that is being followed may match later."""
        for path in self.paths:
            if not (follow and "*" in path) and not matches(lambda: start_spark(self._master), path):
                raise BanditError(f"no such file or folder: {path}")

    def open(self, tables: Tables, config: Config, show_progress: bool) -> LogWriter:
        name = self._format or "yahoo"
        self._reader = FORMATS[name](tables.spark, config)
        return LogWriter(tables, self._reader, {"format": name, "clusters": config.clusters}, show_progress)

    def sources(self, may_be_empty: bool = False) -> list[Source]:
        sources = self._reader.sources(self.paths)
        if not sources and not may_be_empty:
            raise BanditError(f"there are no files to read in {', '.join(self.paths)}")
        return sources


def ingest(
    inputs: PathLike | Sequence[PathLike],
    out: PathLike,
    *,
    config: ConfigSource = None,
    overrides: dict[str, Any] | None = None,
    format: str | None = None,
    items: PathLike | None = None,
    master: str | None = None,
    progress: bool = False,
) -> dict[str, int]:
    """Parse `inputs` into a log at `out` that can be replayed many times, and return the log's totals.

    Running it again adds the files that are new.
    """
    settings, root = load_config(config, overrides), normalise(out)
    given = Inputs(inputs, format, items, master)
    given.require()
    with sole_writer(root), spark_session(master) as spark:
        log = given.open(Tables(spark, root), settings, progress)
        log.add(given.sources())
    totals = {key: sum(row[key] for row in log.segments) for key in ("events", "rejected")}
    return totals | {"segments": len(log.segments)}
