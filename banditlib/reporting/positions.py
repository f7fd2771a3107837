"""How much each position of a carousel is seen, as the report has it."""

from collections.abc import Iterator, Mapping
from typing import Any

from banditlib.core.profile import Carousel, position_name
from banditlib.evaluation import findings
from banditlib.evaluation.comparison import Comparison
from banditlib.evaluation.findings import Finding, listing
from banditlib.evaluation.slices import Breakdown, widening_by_users


def judge_positions(carousel: Carousel | None, breakdown: Breakdown) -> tuple[dict[str, Any], list[Finding]]:
    if carousel is None:
        return {}, []
    slices = breakdown.slices.get(carousel.column, {})
    positions = _positions(carousel, slices)
    return positions, [*_unknown_attention(positions), *_stray_zeros(positions, slices)]


def _positions(carousel: Carousel, slices: Mapping[str, Comparison]) -> dict[str, Any]:
    positions = {}
    for one in carousel.positions:
        name, first = position_name(one.position), position_name(carousel.positions[0].position)
        positions[name] = {"seen": one.seen, "low": one.low, "high": one.high}
        if one.seen and one.high and {name, first} <= slices.keys():
            spread = (one.high / one.seen) ** widening_by_users(slices[name], slices[first])
            positions[name] |= {"low": one.seen / spread, "high": one.seen * spread}
    return positions


def _unknown_attention(positions: Mapping[str, Any]) -> Iterator[Finding]:
    unknown = [name for name, own in positions.items() if own["seen"] is None]
    if unknown:
        yield findings.UNKNOWN_ATTENTION.saying(
            f"The log cannot tell how much position {listing(unknown)} is seen: that takes items that earned rewards "
            "both there and elsewhere. Learners may mistake its effect for its items' appeal."
        )


def _stray_zeros(positions: Mapping[str, Any], by_position: Mapping[str, Comparison]) -> Iterator[Finding]:
    if "0" in by_position and "0" not in positions:
        rows = next(iter(by_position["0"].sums.values()))["events"]
        yield findings.STRAY_POSITION.saying(
            f"Position 0 has too few rows ({rows:,.0f}) to be the first of a page, so positions were counted from 1, "
            "and those rows were taken as the first slot's. If 0 stands for an unknown position, leave them out."
        )
