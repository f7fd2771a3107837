"""The columns of a live impression or reward, before and after it is parsed."""

import pyarrow as pa

from banditlib.core.served import AB_TEST, AB_UNIT, ARM, CATALOGUE_DIGEST, CATALOGUE_EXCLUDED

NO_ITEM = "-"  # The item of a reward that names none.

# What a source gives. A row is one message, or a whole file if `line` is null. A file comes as its bytes, or as a path.
PAYLOADS = pa.schema(
    {
        "is_reward": pa.bool_(),
        "file": pa.string(),
        "line": pa.int64(),
        "payload": pa.binary(),
        "local_path": pa.string(),
        "arrived": pa.int64(),
        "first_byte": pa.int64(),  # These two are null unless a local file is shared among tasks.
        "stop_byte": pa.int64(),
    }
)


def _by_name(kind: pa.DataType) -> pa.DataType:
    return pa.list_(pa.struct({"name": pa.string(), "value": kind}))


PARSED = pa.schema(
    {
        "time": pa.timestamp("us", "UTC"),
        "event_id": pa.string(),
        "is_reward": pa.bool_(),
        "file": pa.string(),
        "line": pa.int64(),
        "reward": pa.float64(),
        "user_id": pa.string(),
        "item_id": pa.string(),
        "propensity": pa.float64(),
        "candidates": pa.list_(pa.string()),
        "features": _by_name(pa.string()),
        "outcomes": _by_name(pa.float64()),
        "kept": _by_name(pa.string()),
        "position": pa.int32(),
        AB_TEST: pa.string(),
        ARM: pa.string(),
        AB_UNIT: pa.string(),
        CATALOGUE_DIGEST: pa.string(),
        CATALOGUE_EXCLUDED: pa.list_(pa.string()),
        "is_learnt": pa.bool_(),
    }
)

# What only an impression that falls due needs. A message that `is_learnt` is stored without it.
BULK = ("candidates", "features", "kept", "position", AB_TEST, ARM, AB_UNIT, CATALOGUE_DIGEST, CATALOGUE_EXCLUDED)

# A row is a message; or a reject, if it has a `reason`; or a note for the driver on one `lane` of a source.
PARSER_OUTPUT = pa.schema([*PARSED, *((name, pa.string()) for name in ("reason", "detail", "text", "lane"))])
