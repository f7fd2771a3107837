"""The report of a run as one JSON-safe object. `keys` describes it."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd

from banditlib.core.errors import BanditError
from banditlib.core.markers import FIXED
from banditlib.core.notices import flawed_in
from banditlib.core.profile import Carousel, position_name
from banditlib.engines.opening import open_stored_run
from banditlib.evaluation import findings, sweeps
from banditlib.evaluation.comparison import Comparison
from banditlib.evaluation.estimates import ESTIMATORS
from banditlib.evaluation.findings import Finding, listing
from banditlib.evaluation.slices import Breakdown, break_down
from banditlib.evaluation.totals import rewards_are_clicks, totals, with_kept_weights
from banditlib.evaluation.verdict import cautions, judge
from banditlib.reporting.ab_tests import began_with, beside_a_test, judge_tests, recorded_tests
from banditlib.reporting.answer import answer
from banditlib.reporting.figures import (
    best_policy,
    differences,
    part_figures,
    policy_figures,
    replayed,
    shortfalls,
    training,
    whole,
)
from banditlib.reporting.findings import ChoiceShares, fixed_findings, ignored_features, intake_findings, judge_choices
from banditlib.reporting.keys import arranged
from banditlib.reporting.reward_flow import reward_findings
from banditlib.reporting.tables import (
    RunTables,
    breakdown_rows,
    busiest_users,
    current_users,
    notices_of,
    pair_sums,
    snapshot_of,
)

_USERS_SHOWN = 10


def summarise(run: RunTables, choose_share: float = sweeps.DEFAULT_CHOOSE_SHARE) -> dict[str, Any]:
    summary = dict(json_safe(_with_ab_tests(run, _summarise(run, choose_share))))
    return arranged(summary | {"answer": answer(summary)})


def _summarise(run: RunTables, choose_share: float) -> dict[str, Any]:
    progress = run.progress
    summary: dict[str, Any] = {
        "events": progress["events"].sum(),
        "rejected": progress["rejected"].sum(),
        "evaluated": 0,
        "logged_ctr": None,
        "synthetic": run.synthetic,
        "rewards": "clicks",
        "minimise": run.settings["minimise"],
        "verdict": {"supported": False, "winner": None},
        "best": None,
        "policies": dict.fromkeys(run.settings["policies"], _UNEVALUATED),
        "differences": [],
        "seeds": {},
        "sweep": None,
        "slices": {},
        "losses": [],
        "positions": {},
        "outcomes": {},
        "training": None,
        "users": {},
        "ab_tests": [],
    }
    snapshot = snapshot_of(run)
    found = [*intake_findings(run), *reward_findings(snapshot.last.reward_flow), *ignored_features(snapshot)]
    if run.metrics.empty:
        cause = "all of them fall within pretrain_days" if summary["events"] else "none has arrived"
        found.append(findings.NOTHING_EVALUATED.saying(f"No event has been evaluated yet: {cause}."))
    else:
        figures, doubts = _evaluate(run, choose_share)
        summary |= figures
        found += doubts
    summary["warnings"] = [finding.message for finding in found]
    summary["findings"] = [finding._asdict() for finding in found]
    return summary


def _with_ab_tests(run: RunTables, summary: dict[str, Any]) -> dict[str, Any]:
    snapshot = snapshot_of(run)
    if snapshot.log_root != snapshot.root:  # A replay of a live run has settings of its own, such as `minimise`.
        return summary
    recorded = recorded_tests(run)
    if not recorded.standing:
        return summary
    tests, found = judge_tests(run, recorded, summary, _summary_of_start(run))
    found = [*(beside_a_test(Finding(**finding)) for finding in summary["findings"]), *found]
    return summary | {
        "ab_tests": tests,
        "warnings": [finding.message for finding in found],
        "findings": [finding._asdict() for finding in found],
    }


def _summary_of_start(run: RunTables) -> dict[str, Any] | None:
    """Of the run that `start_from` named, if that is still as it was, and was itself no mixture of arms."""
    path = next(iter(snapshot_of(run).last.recipes.values())).run.get("start_from")
    if path is None:
        return None
    with suppress(BanditError):
        start = RunTables(path, open_stored_run(path))
        if began_with(snapshot_of(run), snapshot_of(start)) and not recorded_tests(start).standing:
            return _summarise(start, sweeps.DEFAULT_CHOOSE_SHARE)
    return None


def _evaluate(run: RunTables, choose_share: float) -> tuple[dict[str, Any], list[Finding]]:
    """The keys of the report that need evaluated events, and the findings on them."""
    last = snapshot_of(run).last
    settings = last.settings
    minimise = settings["minimise"]
    propensities = run.progress["min_propensity"]
    kappa = np.maximum(propensities.to_numpy(), settings["rejection_floor"])
    metrics = with_kept_weights(run.metrics, kappa)
    pairs = pair_sums(run)
    sums = totals(metrics)
    by_rows = Comparison({label: sums[label] for label in settings["policies"]}, pairs, minimise=minimise)
    breakdown = _break_down(run, by_rows, kappa)
    comparison = breakdown.whole

    groups = {label: variant["group"] for label, variant in settings["policies"].items()}
    choices, of_choices = _fixed_choices(run, comparison)
    unjudged = {label: own.faulty + own.outside_pool for label, own in choices.items()}
    verdict = judge(comparison, groups, propensities.min(), unjudged)
    found = [*verdict.findings, *cautions(comparison, settings, last.traits, propensities.min())]

    points = sweeps.grid_points(settings["policies"])
    sweep = None
    if sweeps.is_sweep(points):
        sweep = sweeps.choose_and_judge(metrics, pairs, points, choose_share, minimise)
        if sweep is None:
            found.append(_UNSPLIT_SWEEP)
        elif not verdict.supported:
            for group in sweep["groups"].values():
                group["chosen"] = None

    is_winner = verdict.winner is not None
    best, losses = best_policy(verdict.leader, breakdown, points, sweep, is_winner) if verdict.leader else (None, [])
    if best:
        found += shortfalls(best["policy"], losses, breakdown)

    # Left to itself the engine computes DR only for skewed logs, and the sums are then the only sign of it.
    robust = settings["doubly_robust"] or metrics["robust2"].any()
    estimators = [name for name in ESTIMATORS if name != "replay" and (robust or name != "dr")]
    policies = _policies(metrics, comparison, estimators, split=settings["learning_share"] < 1)
    for label, own in choices.items():
        policies[label]["choices"] = own._asdict()
    found += of_choices
    positions = _positions(last.carousel)
    found += _unknown_attention(positions)
    if last.carousel:
        found += _stray_zeros(positions, breakdown.slices.get(last.carousel.column, {}))

    log = next(iter(sums.values()))
    without_robust = [name for name in estimators if name != "dr"]  # The reward model knows only the reward.
    figures = {
        "evaluated": int(log["events"]),
        "logged_ctr": comparison.log.value,
        "rewards": "clicks" if rewards_are_clicks(log) else "numbers",
        "verdict": {"supported": verdict.supported, "winner": verdict.winner},
        "best": best,
        "policies": policies,
        "differences": differences(comparison),
        "seeds": {name: sweeps.point_result(point, comparison) for name, point in points.items() if point.labels[1:]},
        "sweep": sweep,
        "slices": {
            column: {value: part_figures(part, estimators, is_slice=True) for value, part in by_value.items()}
            for column, by_value in breakdown.slices.items()
        },
        "losses": [loss._asdict() for loss in losses],
        "positions": positions,
        "outcomes": {name: part_figures(part, without_robust) for name, part in breakdown.outcomes.items()},
        "training": training(best["policy"] if best else None, last),
        "users": _users(run),
    }
    return figures, found


_UNSPLIT_SWEEP = findings.UNSPLIT_SWEEP.saying(
    "The log has one period, so a sweep's settings cannot be chosen on one part and judged on another, "
    "and the best of them looks better than it is. Lower metric_period."
)
_UNEVALUATED = {"matched": 0, "clicks": 0} | dict.fromkeys(("ctr", "ctr_ratio", "low", "high", "ctr_low", "ctr_high"))


def _break_down(run: RunTables, by_rows: Comparison, kappa: np.ndarray) -> Breakdown:
    rows = breakdown_rows(run)
    if rows is None:
        return Breakdown(by_rows, {}, {})
    last = snapshot_of(run).last
    position = last.carousel.column if last.carousel else None
    return break_down(with_kept_weights(rows, kappa), by_rows, last.settings["max_slice_values"], position)


def _policies(metrics: pd.DataFrame, comparison: Comparison, estimators: Sequence[str], split: bool) -> dict[str, Any]:
    buckets = {traffic: totals(rows) for traffic, rows in metrics.groupby("traffic")} if split else {}
    policies = {}
    for label, sums in comparison.sums.items():
        policies[label] = policy_figures(sums, estimators)
        policies[label]["buckets"] = {
            traffic: {"events": int(bucket[label]["events"])} | replayed(bucket[label])
            for traffic, bucket in sorted(buckets.items(), reverse=True)
        }
    return policies


def _fixed_choices(run: RunTables, comparison: Comparison) -> tuple[dict[str, ChoiceShares], list[Finding]]:
    """How much of each fixed policy the log could judge, and the findings on that."""
    fixed = [label for label, stored in run.settings["policies"].items() if stored["type"] == FIXED]
    if not fixed:
        return {}, []
    flawed = flawed_in(notice for _, notice in notices_of(run))
    events = int(run.progress["events"].sum())
    choices = {}
    for label in fixed:
        own = [one for one in flawed if one.policy == label]
        choices[label] = judge_choices(comparison.sums[label], own, events)
    return choices, list(fixed_findings(choices, flawed, events))


def _positions(carousel: Carousel | None) -> dict[str, Any]:
    stored = carousel.positions if carousel else ()
    return {position_name(one.position): {"seen": one.seen, "low": one.low, "high": one.high} for one in stored}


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


def _users(run: RunTables) -> dict[str, Any]:
    busiest = busiest_users(run, _USERS_SHOWN)
    users: dict[str, Any] = {user_id: {} for user_id in busiest}
    for row in current_users(run, busiest).itertuples():
        user = users[row.user_id]
        user.update(events=row.events, logged_ctr=row.logged_ctr)
        user.setdefault("policies", {})[row.policy] = {
            "matched": row.matched,
            "clicks": whole(row.clicks),
            "ctr": row.ctr,
        }
    return users


def json_safe(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: json_safe(entry) for key, entry in value.items()}
    if isinstance(value, list):
        return [json_safe(entry) for entry in value]
    plain = value.item() if isinstance(value, np.generic) else value
    return None if isinstance(plain, float) and not math.isfinite(plain) else plain
