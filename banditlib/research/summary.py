"""An experiment's results as means over seeds, read without a JVM."""

import json
import math
import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from banditlib.core.errors import BanditError
from banditlib.core.settings import label
from banditlib.engines.opening import borrow_credentials
from banditlib.store.paths import PathLike, normalise
from banditlib.store.snapshot import open_table

MAIN_STUDY = "main"
# The metric that a policy's `low` and `high` belong to is the first of these that it has.
_HEADLINES = ("regret", "reward_ratio", "ctr_ratio", "warm_start_gain")


def is_experiment(path: PathLike) -> bool:
    root = normalise(path)
    borrow_credentials(root)
    return open_table(root, "results") is not None


def summarise(path: PathLike) -> dict[str, Any]:
    """The main study at the top level, and the others in the same form under `studies`."""
    table = open_table(normalise(path), "results")
    if table is None:
        raise BanditError(f"{path} holds no results of an experiment")
    return summarise_rows(table.to_table().sort_by("row").to_pylist())


def summarise_rows(rows: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    by_study = defaultdict(list)
    for row in rows:
        by_study[row["study"]].append(row)
    studies = {name: _summarise_study(own) for name, own in by_study.items()}
    return studies.pop(MAIN_STUDY) | {"studies": studies}


def mean_interval(values: Sequence[float | None]) -> dict[str, float | None]:
    """The mean of the known values, with its 95% t interval if there are several."""
    from scipy.special import stdtrit  # Slow to import, and a replay's report does not get here.

    known = [value for value in values if value is not None and not math.isnan(value)]
    if len(known) < 2:
        return {"mean": known[0] if known else None, "low": None, "high": None}
    mean = statistics.fmean(known)
    margin = float(stdtrit(len(known) - 1, 0.975)) * statistics.stdev(known) / math.sqrt(len(known))
    return {"mean": mean, "low": mean - margin, "high": mean + margin}


def _summarise_study(rows: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    values: dict[str, dict[str, list[float | None]]] = defaultdict(lambda: defaultdict(list))
    for row in rows:
        values[label(row["policy"], json.loads(row["settings"]))][row["metric"]].append(row["value"])
    policies = {}
    for name, by_metric in values.items():
        metrics = {metric: mean_interval(own) for metric, own in by_metric.items()}
        headline = next(metrics[metric] for metric in _HEADLINES if metric in metrics)
        means = {metric: interval["mean"] for metric, interval in metrics.items()}
        policies[name] = means | {"low": headline["low"], "high": headline["high"], "metrics": metrics}
    about = {key: rows[0][key] for key in ("title", "source", "events")}
    return about | {"seeds": sorted({row["seed"] for row in rows}), "policies": policies}


def render(summary: Mapping[str, Any]) -> str:
    studies = {MAIN_STUDY: summary, **summary["studies"]}
    tables = [_render_study(name, study) for name, study in studies.items()]
    return "\n\n".join([*tables, "Means over seeds, with 95% t intervals where there are several."])


def _render_study(name: str, study: Mapping[str, Any]) -> str:
    metrics = list(dict.fromkeys(metric for policy in study["policies"].values() for metric in policy["metrics"]))
    rows = [["policy", *metrics]]
    for policy, found in study["policies"].items():
        rows.append([policy, *(_cell(found["metrics"].get(metric)) for metric in metrics)])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip() for row in rows]
    about = f"{study['source']}; {study['events']:,} events a trial; {len(study['seeds'])} seed(s)"
    return "\n".join([study["title"] or name, about, *lines])


def _cell(interval: Mapping[str, float | None] | None) -> str:
    if not interval or interval["mean"] is None:
        return "-"
    form = ",.0f" if abs(interval["mean"]) >= 100 else ".3f"
    bounds = "" if interval["low"] is None else f" [{interval['low']:{form}}, {interval['high']:{form}}]"
    return f"{interval['mean']:{form}}{bounds}"
