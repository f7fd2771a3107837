"""Blocks of events as one row for each event, for people to read."""

from collections.abc import Iterable, Iterator

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from banditlib.core.events import ANONYMOUS, Events
from banditlib.core.extras import EARLIER, KEY, conformed
from banditlib.store.arrays import to_lists
from banditlib.store.blocks import Block, blocks_of
from banditlib.store.log import log_is_gone
from banditlib.store.snapshot import Snapshot, open_table, reading
from banditlib.store.tables import restored_error

EVENT_ROWS = pa.schema(
    {
        "segment": pa.int64(),
        "position": pa.int64(),
        "timestamp": pa.timestamp("us", "UTC"),
        "user_id": pa.string(),
        "item_id": pa.string(),
        "reward": pa.float64(),
        "propensity": pa.float64(),
        "candidates": pa.list_(pa.string()),
        "context": pa.list_(pa.float32()),
    }
)
# A late reward is a row too, until it is put in the place of the reward that its event had.
STORED_ROWS = pa.schema([*EVENT_ROWS, ("key", pa.int64()), ("is_late", pa.bool_())])
_SINGLE_VALUES = pa.schema([field for field in STORED_ROWS if not pa.types.is_list(field.type)])
_CANDIDATES_PER_BATCH = 2**20
_BLOCKS_PER_BATCH = 128
_KEYS = (KEY, EARLIER)
_FACTS = pa.schema(dict.fromkeys(("segment", "checksum", "events", "erased"), pa.int64()))


def event_batches(stored: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """From rows of `events` to STORED_ROWS. Each row spells out its pool, so large pools make short batches."""
    for block in (block for rows in stored for block in blocks_of(rows)):
        events = block.decode(_KEYS.__contains__)
        singles = _single_values(block.segment, events)
        pools = _pools(events)
        step = max(1, _CANDIDATES_PER_BATCH // int(np.diff(events.pool_offsets).max()))
        for first in range(0, len(events), step):
            part = slice(first, first + step)
            lists = {"candidates": pools.take(events.pool[part]), "context": to_lists(events.context[part])}
            columns = dict(zip(singles.schema.names, singles[part].columns, strict=True)) | lists
            yield pa.record_batch([columns[name] for name in STORED_ROWS.names], schema=STORED_ROWS)


def read_event_frame(run: Snapshot) -> pd.DataFrame:
    """The events that a run has learnt, from its log."""
    log_segments = open_table(run.log_root, "segments")
    stored = open_table(run.log_root, "events")
    if log_segments is None or stored is None:
        raise log_is_gone(run.root, run.log_root)
    with reading(run.log_root):
        stored_facts = [name for name in _FACTS.names if name in log_segments.schema.names]
        logged = conformed(log_segments.to_table(stored_facts, run.committed), _FACTS)
        if not np.array_equal(_as_ingested(logged), _as_ingested(run.read("progress", _FACTS.names))):
            raise log_is_gone(run.root, run.log_root)
        batches = stored.to_batches(filter=run.committed, batch_size=_BLOCKS_PER_BATCH)
        frame = _event_frame(block for rows in batches for block in blocks_of(rows))
    if len(frame) != sum(logged["events"].to_pylist()):
        raise restored_error(run.log_root, "events", "segments")
    return frame


def _as_ingested(markers: pa.Table) -> np.ndarray:
    """Each segment's checksum, and its events with any that were erased."""
    _, checksum, events, erased = (column.fill_null(0).to_numpy() for column in markers.sort_by("segment").columns)
    return np.stack([checksum, events + erased])


def _event_frame(blocks: Iterable[Block]) -> pd.DataFrame:
    """In the order in which they were learnt. Rows with the same pool share one read-only array of its ids."""
    singles = []
    candidates: list[np.ndarray] = []
    contexts: list[np.ndarray] = []
    for block in blocks:
        events = block.decode(_KEYS.__contains__)
        singles.append(_single_values(block.segment, events))
        entries = events.item_ids.to_numpy(zero_copy_only=False)[events.pool_items]
        entries.flags.writeable = False
        pools = np.split(entries, events.pool_offsets[1:-1])
        candidates += [pools[pool] for pool in events.pool.tolist()]
        contexts += list(events.context)
    frame = pa.Table.from_batches(singles, _SINGLE_VALUES).to_pandas()
    frame["candidates"] = pd.Series(candidates, dtype=object)
    frame["context"] = pd.Series(contexts, dtype=object)
    frame = frame.sort_values(["segment", "position"])
    amended = frame[frame["is_late"]].drop_duplicates("key", keep="last").set_index("key")["reward"]
    frame["reward"] = frame["key"].map(amended).fillna(frame["reward"])
    return frame.loc[~frame["is_late"], EVENT_ROWS.names].reset_index(drop=True)


def _single_values(segment: int, events: Events) -> pa.RecordBatch:
    shown = events.shown_items
    user_ids = events.user_ids.take(events.user)
    columns = {
        "segment": np.full(len(events), segment),
        "position": events.position,
        "timestamp": events.time,
        "user_id": pc.if_else(pc.equal(user_ids, ANONYMOUS), None, user_ids),
        "item_id": events.item_ids.take(shown),
        "reward": events.reward,
        "propensity": events.propensity,
        "key": events.extras.get(KEY, np.zeros(len(events), np.int64)),
        "is_late": np.full(len(events), events.are_late_rewards),
    }
    return pa.record_batch(columns).cast(_SINGLE_VALUES)


def _pools(events: Events) -> pa.Array:
    return pa.ListArray.from_arrays(events.pool_offsets.astype(np.int32), events.item_ids.take(events.pool_items))
