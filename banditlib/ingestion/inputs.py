"""What the user named as input, and which format reads it."""

import os
from collections.abc import Iterable
from typing import Any

from banditlib.config import Config
from banditlib.core.errors import BanditError
from banditlib.core.settings import suggestion
from banditlib.engines.base import Engine
from banditlib.engines.reading import is_pandas_frame, is_spark_frame
from banditlib.formats.table.encoding import check_named_features
from banditlib.formats.table.files import is_table
from banditlib.formats.table.settings import OPEN_BANDIT_ITEMS
from banditlib.ingestion.base import Format, YahooFormat
from banditlib.ingestion.item_table import ItemTable
from banditlib.ingestion.log import LogWriter
from banditlib.ingestion.needs import refuse_without_table, with_kept_columns
from banditlib.ingestion.surveyor import RESENT_ROWS
from banditlib.ingestion.table import TableFormat
from banditlib.ingestion.table_sources import find_tables, folder_as_table
from banditlib.ingestion.vw import is_vw, vw_settings
from banditlib.store.history import LogHistory
from banditlib.store.listing import Files, Source
from banditlib.store.paths import normalise
from banditlib.store.tables import Tables

FORMATS = ("yahoo", "open-bandit", "table", "dsjson", "vw")


class Inputs:
    def __init__(self, given: Any, format: str | None, items: Any) -> None:
        """Checks what it can before any file is touched."""
        is_several = isinstance(given, Iterable) and not isinstance(given, str) and not _is_frame(given)
        listed = list(given) if is_several else [given]
        for one in listed if items is None else [*listed, items]:
            if not (isinstance(one, str | os.PathLike) or _is_frame(one)):
                raise BanditError(f"an input must be a path, or a Spark or pandas DataFrame, not {type(one).__name__}")
        self.paths = [normalise(path) for path in listed if not _is_frame(path)]
        self.frames = [frame for frame in listed if _is_frame(frame)]
        self.items = items if items is None or _is_frame(items) else normalise(items)
        self._format = "vw" if format == "dsjson" else format  # One reader tells them apart by their content.
        if format is not None and format not in FORMATS:
            raise BanditError(f"unknown format '{format}'; {suggestion(format, FORMATS)}")
        if not listed:
            raise BanditError("no input was given")
        if format == "yahoo" and (self.frames or items is not None):
            raise BanditError("the format yahoo takes neither a DataFrame nor --items")

    def require(self, files: Files, follow: bool = False) -> None:
        """Refuse a path that names nothing. A glob that is being followed may match later."""
        for path in self.paths:
            if not (follow and "*" in path):
                _require(files, path)
        _require(files, self.items)

    def item_table(self, config: Config) -> Any:
        """The normalised path or the DataFrame that was given for the items, if any."""
        return normalise(config.table.items) if self.items is None and config.table.items else self.items

    def open(self, engine: Engine, tables: Tables, config: Config) -> tuple[Format, LogWriter]:
        """The reader of the inputs, and the log that they are to be added to."""
        name = self._format or self.format_by_names(engine.files, config)
        identity: dict[str, Any] = {"format": name, "clusters": config.clusters}
        if name == "yahoo":
            refuse_without_table(config)
            return YahooFormat(engine, config), LogWriter(engine, tables, identity, config)

        settings = config.table.for_open_bandit() if name == "open-bandit" else config.table
        if name == "vw":
            settings = vw_settings(engine, settings, LogHistory(tables), find_tables(engine.files, self.paths))
        settings = with_kept_columns(settings, config)
        given_items = self.item_table(config)
        if given_items is None and name == "open-bandit":
            given_items = self._open_bandit_items(engine.files)
        _require(engine.files, given_items)
        items = ItemTable(engine, settings, given_items)

        # The items table may move and change, so only whether there is one is kept.
        identity["table"] = settings.as_compared() | {"items": given_items is not None}
        if settings.item_features and given_items is None:
            check_named_features(settings, None)
        identity[RESENT_ROWS] = True
        log = LogWriter(engine, tables, identity, config, inherits_items=given_items is not None)
        if log.segments and log.encoding:
            items.encoded(log.encoding)  # A faulty table is an error even if there is nothing new.
        return TableFormat(engine, config, log, settings, self.frames, items), log

    def sources(self, reader: Format) -> list[Source]:
        sources = reader.sources(self.paths)
        if not sources:
            raise BanditError(f"there are no files to read in {', '.join(self.paths)}")
        return sources

    def format_by_names(self, files: Files, config: Config) -> str:
        if self.frames:
            return "table"
        matches = files.all_matches(self.paths)
        folders = [match.path for match in matches if match.is_folder]
        found = [match for match in matches if not match.is_folder]
        found += [child for folder in folders for child in files.children(folder)]

        csv_folders = {file.parent for file in found if file.name.endswith(".csv")}
        if any(files.exists(f"{folder}/{OPEN_BANDIT_ITEMS}") for folder in csv_folders):
            return "open-bandit"
        if any(is_vw(file) for file in [file for file in sorted(found) if not file.is_folder][:3]):
            return "vw"
        # A folder of Yahoo files may hold a stray table, such as notes on how it was made.
        names = [file.name for file in found if not file.is_folder] or self.paths
        mostly_tables = 2 * sum(map(is_table, names)) > len(names)
        if mostly_tables or any(folder_as_table(files, folder) for folder in folders):
            return "table"
        return "table" if self.items is not None or config.table.model_fields_set else "yahoo"

    def _open_bandit_items(self, files: Files) -> str:
        folders = {match.path if match.is_folder else match.parent for match in files.all_matches(self.paths)}
        if len(folders) != 1:
            raise BanditError("an Open Bandit log is one campaign of one policy, such as random/men; or give --items")
        items = f"{folders.pop()}/{OPEN_BANDIT_ITEMS}"
        if not files.exists(items):
            raise BanditError(f"{items} is missing; name one campaign's folder, such as random/men, or give --items")
        return items


def _is_frame(given: Any) -> bool:
    return is_spark_frame(given) or is_pandas_frame(given)


def _require(files: Files, path: Any) -> None:
    if isinstance(path, str) and not files.matches(path):
        raise BanditError(f"no such file or folder: {path}")
