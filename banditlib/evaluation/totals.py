"""From rows of `metrics` or `breakdowns` to each policy's sums over a part of the log."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

# NumPy numbers, so that dividing by an empty sum gives NaN, which stands for "no estimate" throughout.
Sums = Mapping[str, Any]
BY_USER = "by_user"  # Sums that have this key, as in `evaluation.users`, take the user as the unit.

MOMENTS = ("", "_reward", "_reward2", "2", "2_reward", "2_reward2")
_NOT_SUMS = [
    "segment",
    "period",
    "traffic",
    "time",
    "ctr",
    "slice_column",
    "slice_value",
    "outcome",
    "within_pages",
    "pairs",
]


def with_kept_weights(metrics: pd.DataFrame, kappa: np.ndarray) -> pd.DataFrame:
    """Weight each kept event by 1/κ of its segment, or a segment that keeps more would count for more."""
    weight = 1.0 / kappa[metrics["segment"].to_numpy()]
    columns = {}
    for prefix, factor in (("kept_weight", weight), ("kept_weight2", weight**2)):
        for suffix in ("", "_reward", "_reward2"):
            columns[prefix + suffix] = metrics[f"kept{suffix}"] * factor
    return metrics.assign(**columns)


def totals(metrics: pd.DataFrame) -> dict[str, Sums]:
    """By policy, for those that have a row."""
    groups = metrics.drop(columns=_NOT_SUMS, errors="ignore").groupby("policy", sort=False)
    sums = groups.sum().assign(max_weight=groups["max_weight"].max())
    rows = zip(sums.index, sums.to_numpy(np.float64), strict=True)
    return {label: dict(zip(sums.columns, row, strict=True)) for label, row in rows}


def events_through(metrics: pd.DataFrame) -> pd.Series:
    """For each row, the number of events evaluated up to the end of its period."""
    place = ["segment", "period"]
    one_policy = metrics[metrics["policy"] == metrics["policy"].iloc[0]]  # Every policy sees every event.
    counts = one_policy.groupby(place)["events"].sum()
    return metrics[place].join(counts.cumsum().round(), on=place)["events"]


def rewards_are_clicks(sums: Sums) -> bool:
    """Σr² = Σr when every reward is 0 or 1."""
    return bool(sums["logged_reward"] == sums["logged_reward2"])
