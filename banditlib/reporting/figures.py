"""A comparison of policies as the report's keys. The whole log, each slice and each outcome have the same."""

import itertools
from collections.abc import Sequence
from typing import Any

from banditlib.evaluation.comparison import Comparison
from banditlib.evaluation.estimates import describe, weights
from banditlib.evaluation.totals import Sums

_ALL_PAIRS_UP_TO = 20


def part_figures(comparison: Comparison, estimators: Sequence[str], is_slice: bool = False) -> dict[str, Any]:
    """Of a slice or an outcome."""
    return {
        "events": int(next(iter(comparison.sums.values()))["events"]),
        "logged_ctr": comparison.log.value,
        "policies": {label: policy_figures(sums, estimators, is_slice) for label, sums in comparison.sums.items()},
        "differences": differences(comparison),
    }


def policy_figures(sums: Sums, estimators: Sequence[str], is_slice: bool = False) -> dict[str, Any]:
    estimates = {name: describe(sums, name, is_slice) for name in estimators}
    return replayed(sums, is_slice) | {"kept": int(sums["kept"]), "estimates": estimates, "weights": weights(sums)}


def replayed(sums: Sums, is_slice: bool = False) -> dict[str, Any]:
    return {"matched": int(sums["matched"]), "clicks": whole(sums["clicks"])} | describe(sums, "replay", is_slice)


def differences(comparison: Comparison) -> list[dict[str, Any]]:
    """Every pair, better policy first. Among many policies, only the best against each other."""
    ranked = comparison.ranked()
    limit = None if len(ranked) <= _ALL_PAIRS_UP_TO else len(ranked) - 1
    return [
        {"policy": one, "other": other} | comparison.difference(one, other)
        for one, other in itertools.islice(itertools.combinations(ranked, 2), limit)
    ]


def whole(number: float) -> int | float:
    return int(number) if float(number).is_integer() else number
