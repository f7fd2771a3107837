"""From the shards' sums to the rows of the tables `metrics` and `breakdowns`."""

from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa

from banditlib.core.columns import PAIR_SUMS, schema_of
from banditlib.core.profile import Cut
from banditlib.learning.breakdowns import GroupSums
from banditlib.learning.segment_run import ShardSums
from banditlib.learning.sums import COUNTS, SUMS, TRAFFIC, add_shards

METRICS, BREAKDOWNS = schema_of("metrics"), schema_of("breakdowns")

_SUM_NAMES = [name for name in SUMS.names or () if name != "last_time"]
_GROUP_SUM_NAMES = [name for name in _SUM_NAMES if name != "regret"]


def segment_metrics(
    segment: int, labels: Sequence[str], shards: Mapping[int, ShardSums]
) -> tuple[pa.Table, np.ndarray]:
    """A segment's rows of `metrics`, and its sums over pairs of policies."""
    ordered = [shards[shard] for shard in sorted(shards)]
    sums = add_shards([shard.periods for shard in ordered])
    policy, period, traffic = np.nonzero(sums["last_time"] > -np.inf)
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


def breakdown_rows(segment: int, labels: Sequence[str], cuts: Sequence[Cut], total: GroupSums) -> pa.Table:
    """One for each policy in each group that has events."""
    names = [(cut.column, value, cut.outcome) for cut in cuts for value in cut.values or [None]]
    sums = total.sums.copy()
    for name in ("events", "event_weight", "logged_reward", "logged_reward2"):
        sums[name] = sums[name][:, :1]
    groups, policies = np.nonzero((sums["events"] != 0) | (sums["logged_reward"] != 0))  # A late reward is no event.
    places = list(zip(groups.tolist(), policies.tolist(), strict=True))
    columns = {
        "segment": np.full(len(places), segment),
        "policy": [labels[policy] for _, policy in places],
        "slice_column": [names[group][0] for group, _ in places],
        "slice_value": [names[group][1] for group, _ in places],
        "outcome": [names[group][2] for group, _ in places],
        **{
            name: sums[name][groups, policies].astype(np.int64 if name in COUNTS else float)
            for name in _GROUP_SUM_NAMES
        },
        "within_pages": [_within_pages(total, *place) for place in places],
        "pairs": [_pairs(total, labels, *place) for place in places],
    }
    return pa.table(columns, BREAKDOWNS)


def _within_pages(total: GroupSums, group: int, policy: int) -> np.ndarray | None:
    """Each pair of rows was added once, with the later row first."""
    if not total.pages.size:
        return None
    products = total.pages[group, policy]
    return np.ravel(products + products.T)


def _pairs(total: GroupSums, labels: Sequence[str], group: int, policy: int) -> list[dict[str, object]]:
    pairs = []
    for other in range(policy if total.pairs.size else 0):
        pair = {"other": labels[other]} | dict(zip(PAIR_SUMS, total.pairs[group, policy, other], strict=True))
        if total.page_pairs.size:
            products = total.page_pairs[group]
            pair["within_pages"] = np.ravel(products[policy, :, other] + products[other, :, policy].T).tolist()
        pairs.append(pair)
    return pairs
