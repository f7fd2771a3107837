"""A comparison of policies as the report's keys, and the policy that the report puts forward."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from banditlib.core.markers import ProgressMarker
from banditlib.core.training import learns_from_everything, training_options
from banditlib.evaluation import findings
from banditlib.evaluation.comparison import Comparison
from banditlib.evaluation.estimates import describe, weights
from banditlib.evaluation.findings import Finding, listing
from banditlib.evaluation.slices import Breakdown, Loss, differs_from_log, find_losses
from banditlib.evaluation.sweeps import Point, point_result
from banditlib.evaluation.totals import Sums
from banditlib.reporting.cells import number

_ALL_PAIRS_UP_TO = 20


def part_figures(comparison: Comparison, estimators: Sequence[str], is_slice: bool = False) -> dict[str, Any]:
    """Of a slice or an outcome."""
    return {
        "events": round(next(iter(comparison.sums.values()))["events"]),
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


def best_policy(
    leader: str, breakdown: Breakdown, points: Mapping[str, Point], sweep: Mapping[str, Any] | None, is_winner: bool
) -> tuple[dict[str, Any], list[Loss]]:
    """The report's `best` and its losses. Of a sweep it has the chosen settings, since the `leader` was also lucky."""
    comparison = breakdown.whole
    (name,) = [name for name, point in points.items() if leader in point.labels]
    if not is_winner:
        name = _ahead_over_seeds(comparison, points, name)
        leader = next(one for one in comparison.ranked() if one in points[name].labels)
    group = points[name].group
    swept = sweep["groups"][group] if sweep else None
    held_out = swept is not None and len(swept["points"]) > 1
    if swept and held_out:
        name = swept["chosen"]
    label = points[name].labels[0]

    result = swept["points"][name]["rest"] if swept and held_out else point_result(points[name], comparison)
    own = describe(comparison.sums[label]) if name == label and not held_out else {}
    own_labels = {one for point in points.values() if point.group == group for one in point.labels}
    rivals = [one for one in comparison.ranked() if one not in own_labels]
    losses = find_losses(breakdown.slices, label, rivals, comparison.minimise)
    best = {
        "name": name,
        "policy": label,
        "held_out": held_out,
        **{key: result[key] for key in ("ctr", "ctr_ratio", "low", "high")},
        **{key: own.get(key) for key in ("ctr_low", "ctr_high")},
        "runner_up": {"other": rivals[0]} | comparison.difference(leader, rivals[0]) if rivals else None,
        "slices_checked": losses.slices,
        "changed_outcomes": [name for name, part in breakdown.outcomes.items() if _changes(part, label)],
    }
    return best, losses.found


def _ahead_over_seeds(comparison: Comparison, points: Mapping[str, Point], leading: str) -> str:
    """The point with the best mean. One lucky seed may lead the table without putting its policy ahead."""
    if len(points[leading].labels) == 1:
        return leading
    ranked = set(comparison.ranked())
    judged = [name for name, point in points.items() if ranked.issuperset(point.labels)] or [leading]
    return max(judged, key=lambda name: comparison.merit(point_result(points[name], comparison)["ctr"]))


def _changes(outcome: Comparison, label: str) -> bool:
    result = describe(outcome.sums[label])
    return differs_from_log(outcome, label) if math.isnan(result["low"]) else not result["low"] <= 1 <= result["high"]


def shortfalls(label: str, losses: list[Loss], breakdown: Breakdown) -> Iterator[Finding]:
    if losses:
        named = [
            f"to {loss.other or 'the log'} where {loss.column} is {loss.value} "
            f"({number(loss.ctr)} against {number(loss.other_ctr)})"
            for loss in losses
        ]
        yield findings.LOSES_IN_SLICES.saying(
            f"{label} loses {listing(named)}. That allows for the number of slices that were looked at."
        )
    for name, comparison in breakdown.outcomes.items():
        result = describe(comparison.sums[label])
        if result["ctr"] < comparison.log.value and _changes(comparison, label):
            share = "" if math.isnan(result["low"]) else f" {1 - result['ctr_ratio']:.1%}"
            yield findings.LOWER_OUTCOME.saying(
                f"With {label}, the mean {name} is{share} below the log's "
                f"({number(result['ctr'])} against {number(comparison.log.value)})."
            )


def training(label: str | None, run: ProgressMarker) -> dict[str, Any] | None:
    """None if there is nothing to train. `label` is the best policy's, if the log can name one."""
    settings, traits = run.settings, run.traits
    learners = [one for one in settings["policies"] if one not in traits or traits[one].reward_limit != 0]
    if label is None and len(learners) == 1:
        label = learners[0]
    if label is None or label not in learners:
        return None
    options = training_options(settings["policies"][label], run.recipes[label])
    return {"policy": label, "options": None if learns_from_everything(settings) else options}
