"""The stored tables. docs/reference/tables.md describes every column."""

import pyarrow as pa
import pyarrow.compute as pc

from banditlib.core.errors import BanditError
from banditlib.core.markers import FORMAT_VERSION, StateBase
from banditlib.core.messages import PARSED

_TEXT, _COUNT, _NUMBER, _BYTES = pa.string(), pa.int64(), pa.float64(), pa.binary()
_TIME, _VECTOR = pa.timestamp("us", "UTC"), pa.list_(pa.float64())

EVENTS = pa.schema(
    {"segment": _COUNT, "start": _COUNT, "bucket": _COUNT, "events": _COUNT, "block": _BYTES, "context": _BYTES}
)
EVENT_KEYS = pa.schema({"segment": _COUNT, "block": _BYTES})
POSITION_SUMS = pa.schema({"segment": _COUNT, "block": _BYTES})
ITEMS = pa.schema({"segment": _COUNT, "item_id": _TEXT, "features": _VECTOR})
REJECTS = pa.schema({"segment": _COUNT, "file": _TEXT, "line": _COUNT, "reason": _TEXT, "detail": _TEXT, "text": _TEXT})

# What `progress` copies from `segments`, so that a run can be reported without its log.
SEGMENT_FACTS = {
    "segment": _COUNT,
    "format_version": _COUNT,
    "name": _TEXT,
    "events": _COUNT,
    "rejected": _COUNT,
    "logged_reward": _NUMBER,
    "first_time": _TIME,
    "last_time": _TIME,
    "min_propensity": _NUMBER,
    "max_propensity": _NUMBER,
    "checksum": _COUNT,
    "notices": pa.list_(pa.struct({"code": _TEXT, "subject": _TEXT, "events": _COUNT, "data": _TEXT})),
    "encoding": _TEXT,
    "rollback_to": _COUNT,
}
SEGMENTS = pa.schema(
    SEGMENT_FACTS
    | {"files": pa.list_(pa.struct({"name": _TEXT, "size": _COUNT, "modified": _COUNT, "checksum": _COUNT}))}
    | {"settings": _TEXT, "profile": _TEXT, "items": _COUNT, "stream": _TEXT}
)
MESSAGES = PARSED.insert(0, pa.field("segment", _COUNT))

OF_POLICIES = ("layouts", "traits", "recipes", "models", "starts")
_PAIR = {"policy": _TEXT, "other": _TEXT, "weight2": _NUMBER, "weight2_reward": _NUMBER, "weight2_reward2": _NUMBER}
PROGRESS = pa.schema(
    SEGMENT_FACTS
    | {
        "log": _TEXT,
        "settings": _TEXT,
        **dict.fromkeys(OF_POLICIES, _TEXT),
        "carousel": _TEXT,
        "state_base": pa.struct(dict.fromkeys(StateBase._fields, _COUNT)),
        "pairs": pa.list_(pa.struct(_PAIR)),
        "shared_state": pa.list_(pa.struct({"policy": _TEXT, "state": _BYTES})),
        "committed_at": _TIME,
        "seconds": _NUMBER,
        "events_per_second": _NUMBER,
        "lag_seconds": _NUMBER,
    }
)
USER_STATE = pa.schema(
    {"segment": _COUNT, "policy": _TEXT, "user_id": _TEXT, "bucket": _COUNT, "updates": _COUNT}
    | {"events": _COUNT, "logged_reward": _NUMBER, "matched": _COUNT, "clicks": _NUMBER}
    | {"match_weight": _NUMBER, "match_weight_reward": _NUMBER, "theta": _VECTOR, "state": _BYTES}
)
ITEM_STATE = pa.schema(
    {"segment": _COUNT, "policy": _TEXT, "item_id": _TEXT, "updates": _COUNT}
    | {"features": _VECTOR, "hidden": _VECTOR, "state": _BYTES}
)

SIGHTINGS = pa.schema({"segment": _COUNT, "time": _TIME, "item_id": _TEXT})
ARM_SUMS = pa.schema(
    {"segment": _COUNT, "ab_test": _TEXT, "arm": _TEXT, "unit": _TEXT, "decisions": _COUNT, "reward": pa.float64()}
)
SNAPSHOTS = pa.schema({"segment": _COUNT, "number": _COUNT, "time": _TIME, "rows": _COUNT})

RUN_TABLES = ("user_state", "item_state", "metrics")
# The tables that tasks write to.
TASK_SCHEMAS = {
    "events": EVENTS,
    "event_keys": EVENT_KEYS,
    "rejects": REJECTS,
    "messages": MESSAGES,
    "arm_sums": ARM_SUMS,
    "user_state": USER_STATE,
    "item_state": ITEM_STATE,
    "user_snapshots": USER_STATE,
    "item_snapshots": ITEM_STATE,
}
# Columns of packed bytes or whole lines, which gain nothing from Parquet's dictionaries and statistics.
BULKY_COLUMNS = ("state", "block", "context", "text")
# What names a row of a state table, with its policy.
STATE_KEYS = {"user_state": "user_id", "item_state": "item_id"}
# The tables that hold earlier copies of the state tables.
SNAPSHOTS_OF = {"user_state": "user_snapshots", "item_state": "item_snapshots"}
ID_COLUMNS = STATE_KEYS | {SNAPSHOTS_OF[name]: key for name, key in STATE_KEYS.items()}
# The segment of state that `start_from` copied from another run.
COPIED = -1

CHECKPOINT_INTERVAL = 50  # Commits.
TABLE_PROPERTIES = {
    "delta.dataSkippingNumIndexedCols": "2",  # Files are skipped by no other columns.
    "delta.checkpointInterval": str(CHECKPOINT_INTERVAL),
    # A platform may turn these on by default, and then only Spark could read the table.
    "delta.enableDeletionVectors": "false",
    "delta.columnMapping.mode": "none",
}
# Old commits are deleted only once there is a checkpoint. So a table has one of these, and its log need not be listed.
PROOFS_OF_A_TABLE = ("_delta_log/_last_checkpoint", f"_delta_log/{0:020}.json")


def found_schema(key: str) -> pa.Schema:
    """What a lookup gives of a state table's rows. `key` is its column of ids."""
    return pa.schema({"segment": _COUNT, "policy": _TEXT, key: _TEXT, "state": _BYTES})


def check_version(markers: pa.Table, path: str) -> None:
    newest = pc.max(markers["format_version"]).as_py() or 0
    if newest > FORMAT_VERSION:
        raise BanditError(
            f"{path} has format version {newest}, and this banditlib reads up to {FORMAT_VERSION}; upgrade"
        )
