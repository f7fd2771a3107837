"""Plots of a run. Each returns a matplotlib figure, which a notebook shows and `savefig` writes."""

import io
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Rectangle
from matplotlib.ticker import EngFormatter
from matplotlib.transforms import Bbox

from banditlib.core.errors import BanditError
from banditlib.core.settings import suggestion
from banditlib.evaluation.comparison import Comparison
from banditlib.evaluation.estimates import curves
from banditlib.evaluation.totals import rewards_are_clicks, totals
from banditlib.reporting.cells import Summary, has_lifts, reward_name
from banditlib.reporting.sections import SINGLE_ITEM_NAME, printable, ranked, shortlist
from banditlib.reporting.tables import RunTables
from banditlib.reporting.trust import trust_in
from banditlib.reporting.users import Users

__all__ = ["ctr_over_time", "hidden_features", "ranking", "sweep", "traffic"]

_WIDTH = 6.0  # Inches. The text can then still be read on a phone.
_MAX_RANKED = 30
_MAX_ITEMS = 2_000
_ITEMS_NAMED, _NAMES_TRIED = 12, 200
_LABEL_SIDES = (((5, 0), "left", "center"), ((-5, 0), "right", "center"), ((0, 5), "center", "bottom"))
_LABEL_BOX = {"facecolor": "white", "edgecolor": "none", "alpha": 0.75, "pad": 0.5}
_MAX_NAME = 60
_LOG_LINE: dict[str, Any] = {"color": "0.35", "linestyle": "--", "linewidth": 1}


class _Quantity(NamedTuple):
    """What an axis shows."""

    keys: tuple[str, str, str]  # Of the value in a result, and of the two ends of its interval.
    name: str
    log_level: float  # The log's own value.


class _Figure(Figure):
    def __init__(self, title: str, synthetic: bool, height: float = 3.8) -> None:
        super().__init__(figsize=(_WIDTH, height), layout="constrained")
        if synthetic:
            title += " (synthetic log)"
        self.suptitle(title, wrap=True)

    def _repr_png_(self) -> bytes:
        """Lets a notebook show the figure without pyplot, which would keep it open and need a backend."""
        image = io.BytesIO()
        self.savefig(image, format="png")
        return image.getvalue()


def ctr_over_time(run: RunTables, policies: Sequence[str] | None = None, cumulative: bool = True) -> Figure:
    """The CTR ratio with its 95% band: of all events so far, or of each twentieth of the log on its own."""
    if run.metrics.empty:
        raise BanditError(f"{run.path} has evaluated no event yet")
    minimise = run.settings["minimise"]
    whole = Comparison(totals(run.metrics), {}, minimise=minimise)
    labels = _labels_to_plot(policies, whole)
    metrics = run.metrics[run.metrics["policy"].isin(labels)]
    frame = curves(metrics, 60 if cumulative else 20, cumulative, Users(run).timeline())
    has_dates = frame["time"].min().year > 1970  # A log without times counts its rows from then.
    frame["place"] = frame["time"].cummax() if has_dates else frame["events"]
    name = "CTR" if rewards_are_clicks(whole.sums[labels[0]]) else "Reward"
    quantity = _quantity("Cost" if minimise else name, whole.log.value, trust_in(run).gives_lifts)

    span = "so far" if cumulative else "of each stretch"
    figure = _Figure(f"{quantity.name} {span}, with 95% bands", run.synthetic)
    axes = _axes(figure)
    lines = [_draw_curve(axes, frame[frame["policy"] == label], quantity) for label in labels]
    lines.append(axes.axhline(quantity.log_level, **_LOG_LINE))
    if cumulative:  # The first bands of a running total are so wide that they would flatten the rest.
        frame = frame[frame["events"] >= 0.1 * frame["events"].max()]
    _fit_height(axes, frame[list(quantity.keys)].to_numpy(), quantity.log_level)
    axes.set_ylabel(quantity.name)
    if has_dates:
        _show_time(axes)
    else:
        axes.set(xlabel="events evaluated", xlim=(0, None))
        axes.xaxis.set_major_formatter(EngFormatter())
    figure.legend(lines, [*map(_literal, labels), "the log"], loc="outside lower center", ncols=2, frameon=False)
    return figure


def traffic(summary: Summary) -> Figure:
    """The decisions of a live run's `report` and their mean reward: by date, or by hour for up to two dates."""
    live = summary["live"]
    if not live or not live["by_hour"]:
        raise BanditError("the run has no live traffic")
    step, width = ("date", pd.Timedelta(days=1)) if len(live["by_date"]) > 2 else ("hour", pd.Timedelta(hours=1))
    rows = pd.DataFrame.from_dict(live[f"by_{step}"], orient="index")
    starts = pd.to_datetime(rows.index)
    figure = _Figure(f"Traffic by {step}", summary["synthetic"])
    above, below = figure.subplots(2, sharex=True)
    above.plot(starts + width / 2, rows["ctr"], marker="o", markersize=3)
    above.set_ylabel(reward_name(summary))
    if live["lift"]:
        above.axhline(live["lift"]["uniform_ctr"], **_LOG_LINE, label="uniform choice, over the whole run")
        above.legend(frameon=False)
    below.bar(starts, rows["decisions"], width=0.95 * width, align="edge", color="0.6")
    below.set_ylabel("decisions")
    below.yaxis.set_major_formatter(EngFormatter())
    for axes in (above, below):
        _plain(axes)
    _show_time(below)
    return figure


def _show_time(axes: Axes) -> None:
    locator = AutoDateLocator(minticks=2, maxticks=7)
    axes.xaxis.set(major_locator=locator, major_formatter=ConciseDateFormatter(locator))
    axes.set_xlabel("time (UTC)")


def _labels_to_plot(policies: Sequence[str] | None, whole: Comparison) -> Sequence[str]:
    known = list(whole.sums)
    if isinstance(policies, str):
        policies = [policies]
    if not policies:
        return shortlist(whole.ranked() or known)  # None is ranked if none has a match.
    return [_require("policy", label, known) for label in policies]


def _draw_curve(axes: Axes, points: pd.DataFrame, quantity: _Quantity) -> Line2D:
    value_key, low_key, high_key = quantity.keys
    places = points["place"]
    (line,) = axes.plot(places, points[value_key], marker="o" if len(points) <= 20 else "", markersize=3)
    if len(points) > 1:
        axes.fill_between(places, points[low_key], points[high_key], color=line.get_color(), alpha=0.15, linewidth=0)
    else:
        axes.vlines(places, points[low_key], points[high_key], color=line.get_color(), alpha=0.4)
    return line


def _fit_height(axes: Axes, values: np.ndarray, log_level: float) -> None:
    bottom = np.nanmin(values, initial=log_level)
    top = np.nanmax(values, initial=log_level)
    if 0 < top - bottom < np.inf:
        margin = 0.1 * (top - bottom)
        axes.set_ylim(bottom - margin, top + margin)


def ranking(summary: Summary) -> Figure:
    """The policies of a `report` with their 95% intervals, best first if the log can judge them."""
    if not summary["evaluated"]:
        raise BanditError("the run has evaluated no event yet")
    results = dict(summary["policies"])
    labels = shortlist(ranked(summary), _MAX_RANKED, each=_MAX_RANKED)
    if summary["single_item"]:
        results[SINGLE_ITEM_NAME] = summary["single_item"]
        labels.append(SINGLE_ITEM_NAME)
    quantity = _quantity(reward_name(summary), summary["logged_ctr"], has_lifts(summary))
    rows = [[results[label][key] for key in quantity.keys] for label in labels]
    value, low, high = np.array(rows, float).T

    title = "Ranking with 95% intervals"
    if not summary["verdict"]["supported"]:
        title = "Not ranked: this log cannot judge other policies"
    if len(labels) < len(results):
        title += f", {_MAX_RANKED} of {len(summary['policies'])} policies"
    figure = _Figure(title, summary["synthetic"], 1.4 + 0.3 * len(labels))
    axes = _axes(figure)
    places = np.arange(len(labels))
    axes.hlines(places, low, high, linewidth=2)
    axes.plot(value, places, "o")
    axes.axvline(quantity.log_level, **_LOG_LINE)
    axes.set_yticks(places, [_literal(label) for label in labels])
    axes.set(xlabel=f"{quantity.name} (dashed: the log)", ylim=(len(labels) - 0.5, -0.5))
    return figure


def sweep(summary: Summary, policy: str | None = None) -> Figure:
    """A heat map of one swept policy's settings, on the part of the log that chose them and on the rest."""
    names = swept_policies(summary)
    if not names:
        raise BanditError("the run has no sweep over settings, or too few periods to split its log")
    policy = _require("swept policy", policy or names[0], names)
    group = summary["sweep"]["groups"][policy]
    points = group["points"]

    # The first swept setting runs across, and each combination of the others has a row.
    settings = pd.DataFrame([point["settings"] for point in points.values()], index=list(points), dtype=str)
    across, *down = settings.columns
    combinations = settings[down].agg(", ".join, axis=1) if down else pd.Series("", settings.index)
    column, column_names = pd.factorize(settings[across])
    row, row_names = pd.factorize(combinations)

    quantity = _quantity(reward_name(summary), summary["logged_ctr"], has_lifts(summary))
    value_key = quantity.keys[0]
    choice = "the chosen settings are framed" if group["chosen"] else "this log cannot choose settings"
    title = f"{quantity.name} of {_literal(policy)}; {choice}"
    figure = _Figure(title, summary["synthetic"], min(1.9 + 0.45 * len(row_names), 16))
    part_titles = {
        "early": f"choosing: first {summary['sweep']['early_events']:,} events",
        "rest": f"judging: other {summary['sweep']['rest_events']:,}",
    }
    panels = figure.subplots(1, 2, sharey=True)
    for axes, part in zip(panels, part_titles, strict=True):
        grid = np.full((len(row_names), len(column_names)), np.nan)
        grid[row, column] = np.array([point[part][value_key] for point in points.values()], float)
        _heat_map(axes, grid)
        if group["chosen"]:
            chosen = list(points).index(group["chosen"])
            corner = (column[chosen] - 0.5, row[chosen] - 0.5)
            axes.add_patch(Rectangle(corner, 1, 1, fill=False, color="red", linewidth=2))
        axes.set_xticks(range(len(column_names)), [_literal(name) for name in column_names])
        axes.tick_params("x", labelrotation=90 if len(column_names) > 8 else 0)
        axes.set_title(part_titles[part], fontsize="medium")
        axes.set_xlabel(_literal(across))
    panels[0].set_yticks(range(len(row_names)), [_literal(name) for name in row_names])
    panels[0].set_ylabel(_literal(", ".join(down)))
    return figure


def hidden_features(run: RunTables, policy: str | None = None, names: Mapping[Any, str] | None = None) -> Figure:
    """The items' learnt hidden features, projected on their two main directions.

    With `names`, by item id, it labels as many of those items as fit, in that order.
    """
    policies = policies_with_hidden_features(run)
    if not policies:
        raise BanditError(f"no policy of {run.path} has learnt hidden features")
    policy = _require("policy with hidden features", policy or policies[0], policies)
    items = run.item_state.query("policy == @policy and updates > 0").nlargest(_MAX_ITEMS, "updates")
    hidden = np.pad(np.stack(items["hidden"]), ((0, 0), (0, 1)))  # One hidden feature still needs two axes.
    centred = hidden - hidden.mean(axis=0)
    spread, directions = np.linalg.eigh(centred.T @ centred)
    main_two = [-1, -2]  # eigh sorts from the smallest up.
    across, down = (centred @ directions[:, main_two]).T
    shares = np.maximum(spread[main_two], 0) / (spread.sum() or 1.0)

    figure = _Figure(f"Hidden item features of {_literal(policy)}", run.synthetic, 6.5 if names else 4.2)
    axes = _axes(figure)
    dots = axes.scatter(across, down, c=items["updates"], norm="log", s=28, alpha=0.6)
    if items["updates"].nunique() > 1:
        figure.colorbar(dots, label="rewards learnt from")
    axes.set_xlabel(f"first principal component ({shares[0]:.0%} of the variance)")
    axes.set_ylabel(f"second ({shares[1]:.0%})")
    axes.margins(0.12)
    points = dict(zip(items["item_id"], zip(across, down, strict=True), strict=True))
    names = names or {id_: id_ for id_ in items["item_id"].head(_ITEMS_NAMED)}
    figure.draw_without_rendering()  # It fixes the layout, and so where each text will be.
    _label(axes, [(str(name), points[str(id_)]) for id_, name in names.items() if str(id_) in points][:_NAMES_TRIED])
    return figure


def _label(axes: Axes, labels: Sequence[tuple[str, tuple[float, float]]]) -> None:
    """Each text goes beside its point, on the first side where it is inside the axes and covers no other."""
    frame = axes.get_window_extent()
    taken: list[Bbox] = []
    for text, point in labels:
        for offset, across, down in _LABEL_SIDES:
            place: dict[str, Any] = {"xytext": offset, "textcoords": "offset points", "ha": across, "va": down}
            label = axes.annotate(_literal(text), point, fontsize="small", bbox=_LABEL_BOX, **place)
            box = label.get_window_extent().padded(1)
            if frame.contains(*box.min) and frame.contains(*box.max) and not box.count_overlaps(taken):
                taken.append(box)
                axes.plot(*point, ".", color="black", scalex=False, scaley=False)
                break
            label.remove()


def swept_policies(summary: Summary) -> list[str]:
    groups = summary["sweep"]["groups"] if summary["sweep"] else {}
    return [name for name, group in groups.items() if len(group["points"]) > 1]


def policies_with_hidden_features(run: RunTables) -> list[str]:
    learnt = run.item_state[run.item_state["updates"] > 0]
    one_item_each = learnt.drop_duplicates("policy").dropna(subset="hidden")
    return [row.policy for row in one_item_each.itertuples() if len(row.hidden)]


def _quantity(name: str, logged: float, has_ratios: bool) -> _Quantity:
    """Ratios, unless the log allows none."""
    if logged > 0 and has_ratios:
        return _Quantity(("ctr_ratio", "low", "high"), f"{name[0].upper()}{name[1:]} ratio", 1.0)
    return _Quantity(("ctr", "ctr_low", "ctr_high"), "CTR" if name == "CTR" else f"Mean {name.lower()}", logged)


def _axes(figure: Figure) -> Axes:
    return _plain(figure.subplots())


def _plain(axes: Axes) -> Axes:
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    return axes


def _heat_map(axes: Axes, grid: np.ndarray) -> None:
    cells = axes.imshow(grid, aspect="auto", cmap="viridis", interpolation="none")
    for (row, column), value in np.ndenumerate(grid):
        if np.isfinite(value) and grid.shape[1] <= 8:
            colour = "black" if np.asarray(cells.norm(value)) > 0.6 else "white"
            axes.text(column, row, f"{value:#.3g}", ha="center", va="center", color=colour)
    if grid.shape[1] > 8:
        axes.figure.colorbar(cells)


def _literal(name: str) -> str:
    """Matplotlib would typeset what stands between two dollar signs."""
    text = printable(name)
    if len(text) > _MAX_NAME:
        text = f"{text[:25]}…{text[26 - _MAX_NAME :]}"
    return text.replace("$", r"\$")


def _require(kind: str, name: str, known: list[str]) -> str:
    if name not in known:
        raise BanditError(f"the run has no {kind} '{name}'; {suggestion(name, known)}")
    return name
