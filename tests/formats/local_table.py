"""A small table as one segment, in this process: the steps that the engines spread over tasks, with no search for
duplicates or stray times.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from banditlib.config import Config
from banditlib.core.encoding import Encoding
from banditlib.core.events import Events, Items
from banditlib.core.notices import Notice
from banditlib.formats.records import Parsed, Reject
from banditlib.formats.table.catalogue import ListedItems, item_rows
from banditlib.formats.table.columns import Raw, Wanted, item_columns, log_columns
from banditlib.formats.table.encoding import every_item, fit_encoding, to_events
from banditlib.formats.table.files import Read, read_file, read_pandas
from banditlib.formats.table.mending import mended
from banditlib.formats.table.order import Survey, first_rows, in_order, start_of_log, surveyed_rows
from banditlib.formats.table.rows import check_rows
from banditlib.formats.table.spelling import Evidence, Habits


class LocalLog(NamedTuple):
    """`events` and `items` are None if no row is an event."""

    events: Events | None
    items: Items | None
    rejects: list[Reject]
    notices: list[Notice]
    encoding: Encoding


def read_log(inputs: Sequence[Any], config: Config, items: Any = None) -> LocalLog:
    """Each input, and `items`, is the path of a local file or a pandas DataFrame."""
    settings = config.table

    def read(given: Any, wanted: Wanted) -> Read:
        if isinstance(given, str | Path):
            return read_file(str(given), Path(given).name.removesuffix(".gz"), wanted, settings)
        return read_pandas(given, "DataFrame", wanted)

    items = settings.items if items is None else items
    name = str(items) if isinstance(items, str | Path) else "the items DataFrame"
    catalogue = None if items is None else ListedItems(name, item_rows(read(items, item_columns(settings)), settings))
    records = []
    categories = set()
    for given in inputs:
        as_written = list(read(given, log_columns(settings)))
        evidence = Evidence()
        for raw in as_written:
            if isinstance(raw, Raw):
                evidence.observe(raw, settings)
        spelling = evidence.spelling(settings, Habits())
        evidence.refuse_doubtful_numbers(spelling, settings)
        records += mended(iter(as_written), settings, spelling)
        categories |= evidence.categories
    found = Survey()
    list(surveyed_rows(iter(records), settings, found))
    start = start_of_log(list(first_rows(iter(records), settings, found.end_of_start())), found.rows_to_fit)
    encoding = fit_encoding(start, catalogue, settings, config.clusters, found.list_lengths, categories)
    listed = catalogue.encode(encoding.item_columns) if catalogue else None

    checked = [check_rows(raw, settings, encoding if found.rows else None) for raw in records if isinstance(raw, Raw)]
    parsed: list[Parsed] = [record for record in records if not isinstance(record, Raw)]
    parsed += [reject for _, rejects in checked for reject in rejects]
    if parts := [rows for rows, _ in checked if len(rows)]:
        parsed += to_events(
            in_order(parts), encoding, settings, listed, every_item(found.shown, listed) if found.shown else None
        )
    return LocalLog(
        next((record for record in parsed if isinstance(record, Events)), None),
        next((record for record in parsed if isinstance(record, Items)), None),
        sorted(record for record in parsed if isinstance(record, Reject)),
        [record for record in parsed if isinstance(record, Notice)],
        encoding,
    )
