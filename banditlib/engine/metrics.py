"""From the shards' sums to the rows of the `metrics` table."""

from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa

from banditlib.engine.segment_run import ShardSums
from banditlib.engine.sums import COUNTS, SUMS, TRAFFIC, add_shards

_SUM_NAMES = [name for name in SUMS.names or () if name != "last_time"]
METRICS = pa.schema(
    [
        ("policy", pa.string()),
        ("segment", pa.int64()),
        ("period", pa.int64()),
        ("traffic", pa.string()),
        ("time", pa.timestamp("us", "UTC")),
        ("ctr", pa.float64()),
        *[(name, pa.int64() if name in COUNTS else pa.float64()) for name in _SUM_NAMES],
    ]
)


def segment_metrics(
    segment: int, labels: Sequence[str], shards: Mapping[int, ShardSums]
) -> tuple[pa.Table, np.ndarray]:
    """A segment's rows of `metrics`, and its sums over pairs of policies."""
    ordered = [shards[shard] for shard in sorted(shards)]
    sums = add_shards([shard.periods for shard in ordered])
    policy, period, traffic = np.nonzero(sums["events"])
    rows = sums[policy, period, traffic]
    unmatched = rows["matched"] == 0
    columns = {
        "policy": pa.array(labels).take(policy),
        "segment": np.full(len(rows), segment),
        "period": period,
        "traffic": pa.array(TRAFFIC).take(traffic),
        "time": rows["last_time"].astype(np.int64),
        "ctr": pa.array(rows["match_weight_reward"] / np.where(unmatched, 1.0, rows["match_weight"]), mask=unmatched),
    }
    table = pa.table(columns | {name: rows[name] for name in _SUM_NAMES}).cast(METRICS)
    return table, sum((shard.pairs for shard in ordered[1:]), ordered[0].pairs)
