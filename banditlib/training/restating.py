"""Writing all of a run's state anew, for a segment that brings another encoding."""

from collections.abc import Iterable, Iterator, Mapping
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from banditlib.config import Config
from banditlib.core.carrying import Revision
from banditlib.core.encoding import Encoding
from banditlib.core.markers import SegmentMarker
from banditlib.core.tasks import Output, Rows
from banditlib.engines.base import Engine, StateScan
from banditlib.learning.restating import Users, restate
from banditlib.policies.base import Calibrated, Policy
from banditlib.store.arrays import to_binary, to_lists, unpack
from banditlib.store.latest import latest_rows
from banditlib.store.log import read_items
from banditlib.store.migrate.state import Upgrade
from banditlib.store.schemas import ITEM_STATE, USER_STATE
from banditlib.store.state_rows import of_policies, records_in, restamped
from banditlib.store.tables import Tables

_ROWS_AT_ONCE = 1_024


def restate_state(
    engine: Engine,
    state: Tables,
    first_segment: int,
    upgrade: Upgrade,
    config: Config,
    old: Encoding,
    log: Tables,
    marker: SegmentMarker,
) -> dict[str, bytes]:
    """Append each current row from `first_segment` on once more, as the marker's. Return the shared records."""
    assert marker.encoding and marker.sample
    contexts = unpack(marker.sample)["contexts"].to_numpy().reshape(-1, marker.encoding.user_features)
    revision = Revision(old, marker.encoding, contexts)
    listed = read_items(log, marker.segment)[0].by_id() if revision.changes("item") else {}
    stored = latest_rows(state.collect("item_state", ITEM_STATE, first_segment, marker.segment - 1), "item_id")
    items = pa.Table.from_batches(map(upgrade.rows, stored.to_batches()), ITEM_STATE).sort_by("item_id")

    shared, users, item_batches = {}, {}, []
    for variant in config.variants():
        own = items.filter(pc.field("policy") == variant.label)
        records = dict(zip(own["item_id"].to_pylist(), own["state"].to_pylist(), strict=True))
        restated = restate(variant, config, revision, upgrade.shared[variant.label], records, listed)
        shared[variant.label] = restated.shared.tobytes()
        users[variant.label] = restated.users, variant.policy, restated.shared
        done = 0
        for batch in own.to_batches(_ROWS_AT_ONCE):
            part = restated.items[done : done + len(batch)]
            item_batches.append(
                _with(batch, marker.segment, state=to_binary(part), features=to_lists(part["features"]))
            )
            done += len(batch)

    task = partial(_user_rows, upgrade, users, marker.segment)
    scan = StateScan(state, "user_state", marker.segment - 1, USER_STATE.names, task, first_segment)
    with engine.scan_state(scan, state) as outcome:
        state.append("user_state", outcome.rows("user_state"))
    state.append("item_state", pa.Table.from_batches(item_batches, ITEM_STATE))
    return shared


def _user_rows(
    upgrade: Upgrade,
    by_label: Mapping[str, tuple[Users, Policy, np.ndarray]],
    segment: int,
    batches: Iterable[pa.RecordBatch],
) -> Iterator[Output]:
    for batch in batches:
        rows = restamped(upgrade.rows(batch.cast(USER_STATE)), segment)
        for label, (users, policy, shared) in by_label.items():
            own = of_policies(rows, [label])
            for part in (own[first : first + _ROWS_AT_ONCE] for first in range(0, len(own), _ROWS_AT_ONCE)):
                records = users(records_in(pa.table(part), label, users.old))
                columns = {"state": to_binary(records)}
                if isinstance(policy, Calibrated):
                    columns["theta"] = to_lists(policy.user_weights(shared[0], records))
                yield Rows("user_state", segment, _with(part, segment, **columns))


def _with(rows: pa.RecordBatch, segment: int, **columns: pa.Array) -> pa.RecordBatch:
    given = dict(zip(rows.schema.names, rows.columns, strict=True)) | {"segment": pa.repeat(segment, len(rows))}
    return pa.record_batch(given | columns).cast(rows.schema)
