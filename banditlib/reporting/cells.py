"""How the report writes its numbers."""

from collections.abc import Mapping
from typing import Any, NamedTuple

Summary = Mapping[str, Any]

MISSING = "-"


class Section(NamedTuple):
    title: str
    header: list[str]
    rows: list[list[str]]
    names: int = 1  # How many of the first columns hold names rather than numbers.


def reward_name(summary: Summary) -> str:
    if summary.get("minimise"):
        return "cost"
    return "CTR" if summary["rewards"] == "clicks" else "reward"


def has_lifts(summary: Summary) -> bool:
    """Whether its propensities allow a ratio to the log."""
    return bool(summary["propensities"]["source"] != "assumed" and not summary["propensities"]["are_wrong"])


def a_mean(summary: Summary) -> str:
    name = reward_name(summary)
    return "a CTR" if name == "CTR" else f"a mean {name}"


def moment(time: str) -> str:
    """To the minute."""
    return time[:16].replace("T", " ")


def number(value: float | None) -> str:
    return MISSING if value is None else f"{value:{format_for(value)}}"


def format_for(scale: float) -> str:
    return ".4f" if scale == 0 or 0.001 <= abs(scale) < 1e5 else ".2e"


def ratio(value: float | None) -> str:
    if value is None:
        return MISSING
    return f"{value:.2f}" if abs(value) < 1e4 else f"{value:.2g}"


def signed(value: float | None, style: str) -> str:
    return MISSING if value is None else f"{value:+{style}}"


def count(value: float) -> str:
    return f"{value:,}" if isinstance(value, int) else f"{value:,.2f}"


def interval(low: str, high: str) -> str:
    return MISSING if MISSING in (low, high) else f"{low} to {high}"


def result_header(summary: Summary) -> list[str]:
    return [reward_name(summary), f"{reward_name(summary)} ratio", "95% interval"]


def result(figures: Summary) -> list[str]:
    """Where there is no ratio, the interval is that of the mean reward."""
    ends = interval(ratio(figures["low"]), ratio(figures["high"]))
    if figures["ctr_ratio"] is None:
        ends = interval(number(figures.get("ctr_low")), number(figures.get("ctr_high")))
    return [number(figures["ctr"]), ratio(figures["ctr_ratio"]), ends]
