"""What a live run's own traffic earned, and how its intake fares: the report's key `live`."""

from typing import Any

import numpy as np
import pandas as pd

from banditlib.core.markers import DELAY_EDGES, RewardFlow
from banditlib.core.tally import EVENTS, REWARD, UNIFORM
from banditlib.core.times import MICROSECONDS
from banditlib.evaluation.estimates import describe, quietly
from banditlib.evaluation.users import UserSums, as_sums, errors_of
from banditlib.evaluation.verdict import MAX_LEAST_PROPENSITY, MAX_WEIGHT_DRIFT, SURE_ERRORS
from banditlib.reporting.tables import RunTables, reject_reasons, snapshot_of, tally_of

_HOURS, _ITEMS = 48, 100
_LEAST_UNIFORM_EVENTS, _LEAST_UNIFORM_CLICKS = 100, 10  # After weighting.


def live_figures(run: RunTables) -> dict[str, Any]:
    """Without the lift."""
    progress, items = run.progress, tally_of(run).items
    decisions = int(progress["events"].sum())
    hours = _hours(run)
    commonest = items.take(np.argsort(-items.sums[:, EVENTS], kind="stable")[:_ITEMS])
    by_item = pd.DataFrame(commonest.sums[:, [EVENTS, REWARD]], commonest.keys.to_pylist(), hours.columns)
    last_commit = progress.dropna(subset="committed_at").iloc[-1]
    return {
        "decisions": decisions,
        "ctr": progress["logged_reward"].sum() / decisions if decisions else None,
        "lift": None,
        "lift_without_wild": None,
        "by_date": _rows(hours.groupby(hours.index.strftime("%Y-%m-%d")).sum()),
        "by_hour": _rows(hours.set_axis(hours.index.strftime("%Y-%m-%d %H:00")).tail(_HOURS)),
        "by_item": _rows(by_item),
        "delay": _delay(snapshot_of(run).last.reward_flow),
        "intake": {
            "batches": len(progress) - 1,  # The first segment is the start.
            "rejects": dict(sorted(reject_reasons(run).items(), key=lambda entry: (-entry[1], entry[0]))),
            "committed_at": last_commit["committed_at"].isoformat(timespec="seconds"),
            "lag_seconds": progress["lag_seconds"].ffill().iloc[-1],
        },
    }


@quietly
def lift_over_uniform(users: UserSums, are_clicks: bool, min_propensity: float) -> dict[str, float] | None:
    """None unless the traffic has explored enough to show what uniform choice earns."""
    by_user = users.of_yardstick(UNIFORM)
    sums = as_sums(by_user, are_clicks)
    uniform = describe(sums)
    mean_weight = sums["match_weight"] / sums["events"]
    error = np.linalg.norm(errors_of(by_user, "match_weight", "events"))
    worth = 1 / (error**2 + 1 / sums["events"])  # The effective sample size.
    reaches_all = abs(mean_weight - 1) <= max(SURE_ERRORS * error, MAX_WEIGHT_DRIFT)
    is_enough = worth >= _LEAST_UNIFORM_EVENTS and (not are_clicks or worth * uniform["ctr"] >= _LEAST_UNIFORM_CLICKS)
    if not (min_propensity <= MAX_LEAST_PROPENSITY and reaches_all and is_enough and uniform["low"] > 0):
        return None
    return {
        "decisions": users.events,
        "uniform_ctr": uniform["ctr"],
        "ratio": 1 / uniform["ctr_ratio"],
        "low": 1 / uniform["high"],
        "high": 1 / uniform["low"],
    }


def _hours(run: RunTables) -> pd.DataFrame:
    """Segments from before runs kept tallies count by the end of each period."""
    hours, events = tally_of(run).hours, run.progress["events"]
    untallied = run.progress["segment"][events.cumsum() <= events.sum() - hours.sums[:, EVENTS].sum()]
    one_policy = run.metrics["policy"] == next(iter(run.settings["policies"]))
    earlier = run.metrics[one_policy & run.metrics["segment"].isin(untallied)]
    starts = np.append(earlier["time"].to_numpy("datetime64[h]"), hours.keys.to_numpy().astype("datetime64[h]"))
    sums = np.vstack([earlier[["events", "logged_reward"]].to_numpy(float), hours.sums])
    return pd.DataFrame(sums, starts.astype("datetime64[s]"), ["decisions", "reward"]).groupby(level=0).sum()


def _rows(sums: pd.DataFrame) -> dict[str, Any]:
    rows = sums[sums["decisions"] > 0].itertuples()
    return {row.Index: {"decisions": round(row.decisions), "ctr": row.reward / row.decisions} for row in rows}


def _delay(flow: RewardFlow | None) -> dict[str, Any] | None:
    if flow is None or not flow.delays or not flow.rewards:
        return None
    shares = np.cumsum(flow.delays) / sum(flow.delays)
    median, most = DELAY_EDGES[np.searchsorted(shares, [0.5, 0.95])] / MICROSECONDS
    counts = {"rewards": flow.rewards, "late": flow.late, "lost": flow.lost, "unmatched": flow.unmatched}
    return counts | {"median_seconds": median, "most_seconds": most}
