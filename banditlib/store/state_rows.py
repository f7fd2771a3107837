"""A worker's records as rows of `user_state` and `item_state`, and back."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from banditlib.core.events import NEW_ITEM, Items, user_buckets
from banditlib.core.extras import all_bytes
from banditlib.learning.learner import Learner, Saved
from banditlib.learning.records import TALLY_PLACES, USER_TALLIES, Records, as_matrix
from banditlib.learning.worker import Worker
from banditlib.policies.base import Calibrated
from banditlib.store.arrays import to_binary, to_lists
from banditlib.store.latest import latest_rows
from banditlib.store.layouts import check_size
from banditlib.store.schemas import COPIED, ITEM_STATE, USER_STATE

_BATCH_BYTES = 2**24


def user_rows(worker: Worker) -> Iterator[pa.RecordBatch]:
    """The users that had an event, each stamped with the segment of its last."""
    seen = np.flatnonzero(worker.user_seen_in >= 0)
    ids = pa.array(list(worker.user_rows), pa.string())
    for learner in worker.learners:
        for rows in _in_batches(seen, learner.users):
            is_stretch = rows[-1] - rows[0] < len(rows)  # They mostly are, and then need no copy.
            records = learner.users[rows[0] : rows[-1] + 1] if is_stretch else learner.users.take(rows)
            columns = _columns(learner, records, "theta")
            if isinstance(learner.policy, Calibrated):
                columns["theta"] = to_lists(learner.policy.user_weights(learner.shared.records[0], records))
            columns |= {name: records[name] for name in USER_TALLIES}
            columns["segment"] = worker.user_seen_in[rows]
            columns["user_id"] = ids.take(rows)
            columns["bucket"] = user_buckets(columns["user_id"])
            yield _batch(columns, USER_STATE)


def item_rows(worker: Worker, feature_segments: np.ndarray, since: int) -> Iterator[pa.RecordBatch]:
    """The items that got features or learnt from segment `since` on, each stamped with the last such segment."""
    is_real = pc.not_equal(worker.items.ids, NEW_ITEM).to_numpy(zero_copy_only=False)
    for learner in worker.learners:
        stamps = np.maximum(feature_segments, learner.item_changed_in)
        for rows in _in_batches(np.flatnonzero((stamps >= since) & is_real), learner.items.records):
            records = learner.items.records[rows]
            columns = _columns(learner, records, "hidden")
            columns["features"] = to_lists(records["features"])
            columns["segment"] = stamps[rows]
            columns["item_id"] = worker.items.ids.take(rows)
            yield _batch(columns, ITEM_STATE)


def restore_users(worker: Worker, stored: pa.RecordBatch) -> None:
    """Load stored users. Those of a later call replace those of an earlier one."""
    current = latest_rows(pa.table(stored), "user_id")
    for learner in worker.learners:
        own = _of_policy(current, learner.label)
        states = _joined_states(own, learner.label, learner.records.user)
        rows = worker.rows_of(own["user_id"].combine_chunks())
        as_matrix(learner.users)[rows] = as_matrix(np.frombuffer(states, learner.records.user))
        copied = rows[own["segment"].to_numpy() == COPIED]
        for tally in USER_TALLIES:  # A model copied from another run does not bring that run's counts.
            learner.users[tally][copied] = 0.0


def retired_rows(ids: pa.Array, segment: int, records: Mapping[str, Records]) -> Iterator[pa.RecordBatch]:
    """Rows without features. Their records are zeros of the usual size, which keeps every record in its place."""
    for label, own in records.items():
        zeros = np.zeros(len(ids), own.item)
        for rows in _in_batches(np.arange(len(ids)), zeros):
            nothing = pa.nulls(len(rows), pa.list_(pa.float64()))
            names = {"segment": np.full(len(rows), segment), "policy": pa.repeat(label, len(rows))}
            columns = {"item_id": ids.take(rows), "updates": zeros["updates"][rows], "state": to_binary(zeros[rows])}
            yield _batch(names | columns | {"features": nothing, "hidden": nothing}, ITEM_STATE)


def without_blank_records(rows: pa.Table) -> pa.Table:
    """A lookup reads no features, so it knows a retired item by its zeros."""
    return rows.filter(pc.match_substring_regex(rows["state"], r"[^\x00]"))


def of_policies(rows: pa.RecordBatch, labels: Sequence[str]) -> pa.RecordBatch:
    return rows.filter(pc.is_in(rows["policy"], pa.array(labels, pa.string())))


def restamped(rows: pa.RecordBatch, segment: int) -> pa.RecordBatch:
    """Rows of a state table, as those of another segment."""
    if "user_id" in rows.schema.names:  # Only its segment says that a copied record's counts are another run's.
        states = rows["state"]
        numbers = np.frombuffer(all_bytes(states)).copy()
        bounds = np.append(0, pc.binary_length(states).to_numpy().cumsum()).astype(np.int32)
        starts = bounds[:-1][rows["segment"].to_numpy() == COPIED] // numbers.itemsize
        numbers[np.add.outer(starts, TALLY_PLACES)] = 0.0
        states = pa.Array.from_buffers(pa.binary(), len(rows), [None, pa.py_buffer(bounds), pa.py_buffer(numbers)])
        rows = rows.set_column(rows.schema.get_field_index("state"), "state", states)
    return rows.set_column(rows.schema.get_field_index("segment"), "segment", pa.array(np.full(len(rows), segment)))


def saved_state(
    items: Items, current: pa.Table, shared: Mapping[str, bytes], records: Mapping[str, Records]
) -> dict[str, Saved]:
    """By policy, its `current` rows of `item_state`, and its shared record."""
    saved = {}
    for label, shared_state in shared.items():
        check_size(label, records[label].shared, shared_state)
        own = _of_policy(current, label)
        rows = pc.index_in(own["item_id"], value_set=items.ids).to_numpy()
        saved[label] = Saved(rows, bytes(_joined_states(own, label, records[label].item)), shared_state)
    return saved


def records_in(rows: pa.Table, label: str, record_type: np.dtype) -> np.ndarray:
    """One policy's records, from rows of a state table."""
    return np.frombuffer(_joined_states(_of_policy(rows, label), label, record_type), record_type)


def _of_policy(rows: pa.Table, label: str) -> pa.Table:
    is_own = pc.equal(rows["policy"], label)
    return rows if pc.all(is_own).as_py() else rows.filter(is_own)


def _joined_states(rows: pa.Table, label: str, record_type: np.dtype) -> Any:
    """Their bytes. Those of one chunk are not copied."""
    parts = list(map(all_bytes, rows["state"].chunks))
    states = parts[0] if len(parts) == 1 else b"".join(parts)
    check_size(label, record_type, states, len(rows))
    return states


def _in_batches(rows: np.ndarray, records: np.ndarray) -> Iterator[np.ndarray]:
    step = max(1, _BATCH_BYTES // records.dtype.itemsize)
    for first in range(0, len(rows), step):
        yield rows[first : first + step]


def _columns(learner: Learner, records: np.ndarray, vector: str) -> dict[str, Any]:
    """The columns that both state tables have. `vector` names the field that gets a column of its own."""
    if not np.isfinite(as_matrix(records)).all():
        raise learner.overflow_error()
    has_vector = vector in (records.dtype.names or ()) and records[vector].ndim == 2
    return {
        "policy": pa.repeat(learner.label, len(records)),
        "updates": records["updates"],
        vector: to_lists(records[vector]) if has_vector else pa.nulls(len(records), pa.list_(pa.float64())),
        "state": to_binary(records),
    }


def _batch(columns: dict[str, Any], schema: pa.Schema) -> pa.RecordBatch:
    return pa.record_batch({name: columns[name] for name in schema.names}).cast(schema)
