"""One figure for each study: means over seeds, with 95% t intervals."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from banditlib.core.settings import label
from banditlib.research.summary import mean_interval
from banditlib.research.trials import Trial

_METRICS = {
    "regret": "Cumulative regret",
    "reward_ratio": "Cumulative reward over random",
    "warm_start_gain": "Warm minus cold start, in reward over random",
    "ctr_ratio": "CTR over random",
    "true_ctr_ratio": "True CTR over random",
}
_COLOURS = [colormaps["tab20"](shade) for shade in (*range(0, 20, 2), *range(1, 20, 2))]
_MAX_PANELS = 4
_WIDE_RANGE = 50  # An axis whose values differ by this factor is logarithmic.


def draw_figures(trials: Sequence[Trial], results: pa.Table, curves: pa.Table, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    curves_of = dict(list(curves.to_pandas().groupby("study")))
    for name, rows in results.to_pandas().groupby("study", sort=False):
        own = [trial for trial in trials if trial.name == name]
        study = own[0].study
        first = rows.iloc[0]
        finals = rows[rows["metric"] == first["metric"]]
        quantity = _METRICS[first["metric"]]
        figure = Figure(figsize=(8.5, 4.4), layout="constrained")
        if study.figure == "curves":
            _draw_curves(figure, curves_of[name], own, quantity)
        elif study.x:
            _draw_sweep(figure.subplots(), finals, study.x, quantity)
        else:
            _draw_ranking(figure.subplots(), finals, quantity)
        for axes in figure.axes:
            axes.grid(alpha=0.25)
            axes.spines[["top", "right"]].set_visible(False)
        named_lines, _ = figure.axes[-1].get_legend_handles_labels()
        if named_lines:
            figure.axes[-1].legend(loc="center left", bbox_to_anchor=(1, 0.5), frameon=False, fontsize="small")
        seeds = rows["seed"].nunique()
        spread = f"Mean of {seeds} seeds, with 95% intervals." if seeds > 1 else "One seed."
        figure.suptitle(f"{study.title or name}\nData: {first['source']}. {spread}", fontsize="medium")
        figure.savefig(folder / f"{name}.png", dpi=90)


def _draw_curves(figure: Figure, curves: pd.DataFrame, trials: Sequence[Trial], quantity: str) -> None:
    """A panel for each value of the swept settings, or all in one if there are too many."""
    swept = list(trials[0].condition)
    if len({json.dumps(trial.condition) for trial in trials}) > _MAX_PANELS:
        swept = []
    titles = [", ".join(f"{key} = {json.loads(text)[key]}" for key in swept) for text in curves["settings"]]
    curves = curves.assign(series=_series(curves, swept), panel=titles)
    panels = curves.groupby("panel", sort=False)
    row_of_axes = figure.subplots(1, len(panels), sharey=True, squeeze=False)[0]
    for axes, (title, rows) in zip(row_of_axes, panels, strict=True):
        for number, (series, own) in enumerate(rows.groupby("series", sort=False)):
            # Seeds may differ in their number of events, so their curves are matched point by point.
            point_number = own.groupby("seed").cumcount()
            mean_x = own["x"].groupby(point_number).transform("mean")
            means = _means(own.assign(x=mean_x), "x")
            axes.plot(means.index, means["mean"], color=_colour(number), label=series)
            axes.fill_between(means.index, means["low"], means["high"], color=_colour(number), alpha=0.13, lw=0)
        axes.set(title=title, xlabel=trials[0].dataset.x_label)
    figure.axes[0].set_ylabel(quantity)


def _draw_sweep(axes: Axes, finals: pd.DataFrame, key: str, quantity: str) -> None:
    """Final values against one setting. A policy without that setting is a level line."""
    x = [json.loads(text).get(key) for text in finals["settings"]]
    finals = finals.assign(series=_series(finals, [key]), x=x)
    for number, (series, own) in enumerate(finals.groupby("series", sort=False)):
        style: dict[str, Any] = {"color": _colour(number), "label": series}
        if own["x"].isna().all():
            axes.axhline(own["value"].mean(), linestyle="--", **style)
        else:
            means = _means(own, "x")
            axes.errorbar(means.index, means["mean"], means["high"] - means["mean"], marker="o", capsize=3, **style)
    axes.set(xlabel=key, ylabel=quantity)
    if pd.api.types.is_numeric_dtype(finals["x"]) and 0 < _WIDE_RANGE * finals["x"].min() <= finals["x"].max():
        axes.set_xscale("log")


def _draw_ranking(axes: Axes, finals: pd.DataFrame, quantity: str) -> None:
    finals = finals.assign(series=_series(finals, []))
    means = _means(finals, "series").sort_values("mean")
    axes.errorbar(means["mean"], means.index, xerr=means["high"] - means["mean"], fmt="o", capsize=3)
    axes.set_xlabel(quantity)


def _series(rows: pd.DataFrame, without: Sequence[str]) -> list[str]:
    """Each row's label, which leaves out the settings that the figure shows in another way."""
    labels = []
    for policy, text in zip(rows["policy"], rows["settings"], strict=True):
        settings = {key: value for key, value in json.loads(text).items() if key not in without}
        labels.append(label(policy, settings))
    return labels


def _means(rows: pd.DataFrame, by: str) -> pd.DataFrame:
    intervals = {key: mean_interval(own.tolist()) for key, own in rows.groupby(by, sort=False)["value"]}
    return pd.DataFrame.from_dict(intervals, orient="index").astype(np.float64)


def _colour(number: int) -> Any:
    return _COLOURS[number % len(_COLOURS)]
