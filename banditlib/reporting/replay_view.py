"""The keys of a report that come from replaying its policies, and the findings on them."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from banditlib.core.markers import FIXED
from banditlib.core.notices import flawed_in
from banditlib.core.tally import WHOLE, Part
from banditlib.evaluation import findings, sweeps
from banditlib.evaluation.comparison import Comparison
from banditlib.evaluation.estimates import ESTIMATORS
from banditlib.evaluation.findings import Finding
from banditlib.evaluation.slices import Breakdown, break_down
from banditlib.evaluation.totals import Sums, rewards_are_clicks, totals, with_kept_weights
from banditlib.evaluation.users import UserSums, with_users
from banditlib.evaluation.verdict import cautions, judge
from banditlib.reporting.arm_sums import Limits
from banditlib.reporting.figures import (
    best_policy,
    differences,
    part_figures,
    policy_figures,
    replayed,
    shortfalls,
    training,
)
from banditlib.reporting.findings import ChoiceShares, fixed_findings, judge_choices
from banditlib.reporting.live import lift_over_uniform
from banditlib.reporting.positions import judge_positions
from banditlib.reporting.tables import (
    RunTables,
    breakdown_rows,
    notices_of,
    pair_sums,
    snapshot_of,
    tally_of,
)
from banditlib.reporting.trust import trust_in, without_lifts
from banditlib.reporting.users import Users, decisive_finding
from banditlib.reporting.yardsticks import single_item, wild_finding, wild_rewards, without_wild

_THIN_TRAFFIC = {
    kind.code
    for kind in (findings.NO_EXPLORATION, findings.LITTLE_EXPLORATION, findings.FEW_CLICKS, findings.BIASED_WEIGHTS)
}


_UNSPLIT_SWEEP = findings.UNSPLIT_SWEEP.saying(
    "The log has one period, so a sweep's settings cannot be chosen on one part and judged on another, "
    "and the best of them looks better than it is. Lower metric_period."
)


class Options(NamedTuple):
    choose_share: float = sweeps.DEFAULT_CHOOSE_SHARE
    trust_estimates: bool = False
    limits: Limits = Limits()  # For A/B tests.


def evaluate(run: RunTables, options: Options, live: dict[str, Any] | None) -> tuple[dict[str, Any], list[Finding]]:
    """Of a run that has evaluated some events. `live` is that key, to which this adds the lift."""
    last = snapshot_of(run).last
    settings = last.settings
    minimise = settings["minimise"]
    propensities = run.progress["min_propensity"]
    kappa = np.maximum(propensities.to_numpy(), settings["rejection_floor"])
    metrics = _completed(run, run.metrics, kappa)
    pairs, users = pair_sums(run), Users(run)
    sums = with_users(totals(metrics), users.of(WHOLE))
    by_rows = Comparison({label: sums[label] for label in settings["policies"]}, pairs, minimise=minimise)
    breakdown = _break_down(run, by_rows, kappa, users)
    comparison = breakdown.whole

    groups = {label: variant["group"] for label, variant in settings["policies"].items()}
    choices, of_choices = _fixed_choices(run, comparison)
    unjudged = {label: own.faulty + own.outside_pool for label, own in choices.items()}
    trust = trust_in(run, breakdown, options.trust_estimates)
    verdict = judge(comparison, groups, propensities.min(), unjudged, trust.gives_verdict(options.trust_estimates))
    if users.should_be_the_unit:
        verdict = verdict._replace(winner=None)
    found = [*verdict.findings, *cautions(comparison, settings, last.traits, propensities.min()), *users.findings()]
    if live and not verdict.supported:
        found = [_no_replay_view(found)]
    found = [*trust.findings, *found]

    points = sweeps.grid_points(settings["policies"])
    sweep = None
    if sweeps.is_sweep(points):
        sweep = sweeps.choose_and_judge(metrics, pairs, points, options.choose_share, minimise, users.timeline())
        if sweep is None:
            found.append(_UNSPLIT_SWEEP)
        elif not verdict.supported:
            for group in sweep["groups"].values():
                group["chosen"] = None

    is_winner = verdict.winner is not None
    best, losses = best_policy(verdict.leader, breakdown, points, sweep, is_winner) if verdict.leader else (None, [])
    if best:
        found += shortfalls(best["policy"], losses, breakdown)
        rival = None if is_winner else best["runner_up"]
        best["decisive_user"] = rival and users.decisive(comparison, best["policy"], rival["other"])
        if best["decisive_user"]:
            found.append(decisive_finding(best, minimise))

    # Left to itself the engine computes DR only for skewed logs, and the sums are then the only sign of it.
    robust = settings["doubly_robust"] or metrics["robust2"].any()
    estimators = [name for name in ESTIMATORS if name != "replay" and (robust or name != "dr")]
    policies = _policies(comparison, estimators, _buckets(metrics, users) if settings["learning_share"] < 1 else {})
    for label, own in choices.items():
        policies[label]["choices"] = own._asdict()
    found += of_choices
    positions, of_positions = judge_positions(last.carousel, breakdown)
    found += of_positions

    log = next(iter(sums.values()))
    without_robust = [name for name in estimators if name != "dr"]  # The reward model knows only the reward.
    figures: dict[str, Any] = {
        "evaluated": round(log["events"]),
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
        "users": users.figures(),
        "propensities": trust.figures(),
    }
    if users.sums:
        figures |= _from_groups(run, users.sums, log, groups, live, trust.gives_verdict(False))
        if figures["without_wild"]:
            remedy = "replay its log to a new --out with table.reward_max or table.reward_min"
            found.append(wild_finding(figures["without_wild"]["rewards"], "the log", remedy))
    return figures if trust.gives_lifts else without_lifts(figures), found


def _from_groups(
    run: RunTables, users: UserSums, log: Sums, groups: dict[str, str], live: dict[str, Any] | None, has_lift: bool
) -> dict[str, Any]:
    tally, are_clicks = tally_of(run), rewards_are_clicks(log)
    wild = wild_rewards(tally, log["logged_reward2"])
    if live and has_lift:
        least = run.progress["min_propensity"].min()
        live = live | {"lift": lift_over_uniform(users, are_clicks, least)}
        live["lift_without_wild"] = lift_over_uniform(users.without(wild), False, least) if len(wild) else None
    return {
        "live": live,
        "single_item": single_item(tally, users, are_clicks, snapshot_of(run).last),
        "without_wild": without_wild(users, wild, groups, run.settings["minimise"]) if len(wild) else None,
    }


def _no_replay_view(found: Sequence[Finding]) -> Finding:
    """A service that mostly shows its favourites is healthy, though a replay of it can tell little."""
    is_thin = any(finding.code in _THIN_TRAFFIC for finding in found)
    cause = "is too short or explores too little to" if is_thin else "cannot"
    message = f"The traffic {cause} judge other policies, so the report shows no replay of it."
    return findings.NO_VERDICT.saying(message)._replace(severity="info")


def _completed(run: RunTables, rows: pd.DataFrame, kappa: np.ndarray) -> pd.DataFrame:
    """Rows of sums, with what the markers know of their segments."""
    lowest = run.progress["min_reward"][run.progress["events"] > 0]
    return with_kept_weights(rows, kappa).assign(negative_rewards=float(not (lowest >= 0).all()))


def _break_down(run: RunTables, by_rows: Comparison, kappa: np.ndarray, users: Users) -> Breakdown:
    rows = breakdown_rows(run)
    if rows is None:
        return Breakdown(by_rows, {}, {})
    last = snapshot_of(run).last
    position = last.carousel.column if last.carousel else None
    return break_down(_completed(run, rows, kappa), by_rows, last.settings["max_slice_values"], position, users.by_part)


def _buckets(metrics: pd.DataFrame, users: Users) -> dict[str, dict[str, Sums]]:
    return {
        traffic: with_users(totals(rows), users.of(Part(traffic=traffic)))
        for traffic, rows in metrics.groupby("traffic")
    }


def _policies(
    comparison: Comparison, estimators: Sequence[str], buckets: Mapping[str, Mapping[str, Sums]]
) -> dict[str, Any]:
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
