"""Reading Yahoo files and stored tables in tests, without Spark."""

import io
from functools import partial

import numpy as np
import pyarrow as pa

from banditlib.core.events import Events, Items
from banditlib.formats.lines import BLOCK_BYTES, open_bytes
from banditlib.formats.yahoo.reader import YahooReader, fit_encoding, read_clustered
from banditlib.learning.local import LocalRun
from banditlib.store.snapshot import open_table

ORDER = {
    "metrics": ("policy", "segment", "period", "traffic"),
    "user_state": ("policy", "user_id", "segment"),
    "item_state": ("policy", "item_id", "segment"),
}
LOG_ORDER = {
    "events": ("segment", "start", "bucket"),
    "items": ("segment", "item_id"),
    "rejects": ("segment", "file", "line"),
}
TIMINGS = ["committed_at", "seconds", "events_per_second", "lag_seconds"]


def parse(text, dialect=None, block_bytes=BLOCK_BYTES):
    return list(YahooReader("log", dialect).read(io.BytesIO(text), block_bytes))


def only(kind, parsed):
    return [record for record in parsed if isinstance(record, kind)]


def plain(events):
    """Each event as Python values, whatever the numbering of ids and pools."""
    users, items = events.user_ids.to_pylist(), events.item_ids.to_pylist()
    rows = []
    for i in range(len(events)):
        pool = [items[item] for item in events.pool_items[slice(*events.pool_offsets[events.pool[i] :][:2])]]
        numbers = events.position[i], events.time[i], events.reward[i], events.propensity[i]
        rows.append((*numbers, users[events.user[i]], pool[events.shown[i]], pool, events.context[i].tolist()))
    return rows


def replay_in_process(files, config):
    """The finished run, and each file's choices."""
    encoding = fit_encoding("log", partial(open_bytes, files[0]), config.clusters)
    parsed = [list(read_clustered("log", partial(open_bytes, file), encoding)) for file in files]
    found = [items for records in parsed for items in only(Items, records)]
    features = {
        id_: row for items in found[::-1] for id_, row in zip(items.ids.to_pylist(), items.features, strict=True)
    }
    run = LocalRun(config, Items(pa.array(list(features)), np.array(list(features.values()))))
    return run, [run.feed(Events.concatenate(only(Events, records))) for records in parsed]


def stored(run, name):
    table = open_table(str(run), name).to_table()
    return table.sort_by([(column, "ascending") for column in (ORDER | LOG_ORDER).get(name, ["segment"])])


def assert_same_tables(run, expected):
    """Every row and column of state and metrics, to the bit."""
    for name in ORDER:
        assert stored(run, name).equals(stored(expected, name)), name
    for column in ("pairs", "tally"):
        assert stored(run, "progress")[column].equals(stored(expected, "progress")[column]), column
    shared = [stored(folder, "progress")["shared_state"][-1] for folder in (run, expected)]
    assert shared[0] == shared[1]


def assert_same_rows(folder, expected):
    """Every row of every table of a replay, to the bit. Only how long it took may differ."""
    for name in (*ORDER, *LOG_ORDER, "segments"):
        assert stored(folder, name).equals(stored(expected, name)), name
    progress = [stored(one, "progress").drop_columns(TIMINGS) for one in (folder, expected)]
    assert progress[0].equals(progress[1])
