"""Sweeps: settings are chosen on the early part of a log and judged on the rest."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from banditlib.core.settings import label
from banditlib.evaluation.comparison import Comparison, Pairs
from banditlib.evaluation.estimates import cut_points, describe
from banditlib.evaluation.totals import totals
from banditlib.evaluation.users import Timeline, with_users

DEFAULT_CHOOSE_SHARE = 0.3


class Point(NamedTuple):
    """One value for each of a policy's settings, run with one seed or several."""

    group: str
    settings: dict[str, Any]  # Those that were swept.
    labels: list[str]


def grid_points(policies: Mapping[str, Mapping[str, Any]]) -> dict[str, Point]:
    """By the label without its seed. `policies` is that section of a run's stored settings."""
    points: dict[str, Point] = {}
    for name, variant in policies.items():
        group = variant["group"]
        settings = {key: value for key, value in variant["swept"].items() if key != "seed"}
        point = points.setdefault(label(group, settings), Point(group, settings, []))
        point.labels.append(name)
    return points


def is_sweep(points: Mapping[str, Point]) -> bool:
    return len(points) > len({point.group for point in points.values()})


def point_result(point: Point, comparison: Comparison) -> dict[str, Any]:
    labels = point.labels
    result = comparison.over_seeds(labels) if len(labels) > 1 else describe(comparison.sums[labels[0]])
    return {"seeds": len(labels)} | {key: result[key] for key in ("ctr", "ctr_ratio", "low", "high")}


def choose_and_judge(
    metrics: pd.DataFrame,
    pairs: Pairs,
    points: Mapping[str, Point],
    share: float,
    minimise: bool = False,
    timeline: Timeline | None = None,
) -> dict[str, Any] | None:
    """None if the log has a single period, and so cannot be split."""
    through = cut_points(metrics, timeline)
    ends = np.unique(through)
    if len(ends) < 2:
        return None
    distances = np.abs(ends[:-1] - share * ends[-1])  # The last end would leave nothing to judge on.
    cut = ends[distances.argmin()]
    whole = Comparison(totals(metrics), pairs)
    early, rest = (
        Comparison(with_users(totals(metrics[rows]), timeline and timeline.between(*span)), pairs, whole)
        for rows, span in ((through <= cut, (0, cut)), (through > cut, (cut, ends[-1])))
    )
    groups: dict[str, dict[str, Any]] = {}
    for name, point in points.items():
        results = {"settings": point.settings, "early": point_result(point, early), "rest": point_result(point, rest)}
        groups.setdefault(point.group, {})[name] = results
    return {
        "early_events": cut,
        "rest_events": ends[-1] - cut,
        "groups": {group: {"chosen": _best_early(grid, minimise), "points": grid} for group, grid in groups.items()},
    }


def _best_early(grid: Mapping[str, Any], minimise: bool) -> str:
    sign = -1 if minimise else 1
    return max(grid, key=lambda name: np.nan_to_num(sign * grid[name]["early"]["ctr"], nan=-np.inf))
