"""Whether a log can judge a run's policies, and which of them wins if it can.

docs/reference/estimates.md gives the rules, and the thresholds' reasons.
"""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from banditlib.core.markers import Traits
from banditlib.evaluation import findings
from banditlib.evaluation.comparison import Comparison
from banditlib.evaluation.estimates import quietly, weights
from banditlib.evaluation.findings import Finding, listing
from banditlib.evaluation.totals import Sums, rewards_are_clicks

MIN_CLICKS = 30
SURE_ERRORS = 4.0  # Standard errors; high, because a sweep makes each test hundreds of times.
MAX_WEIGHT_DRIFT = 0.02
MAX_LEAST_PROPENSITY = 0.5  # Only the logging policy's favourite can be more likely than this.
MIN_EVEN_SHARE = 0.1  # Matches that are worth less than this share of their number rest on a few heavy weights.
MIN_UNEVEN_MATCHES = 100

MIN_EFFECTIVE_SAMPLE = 1_000
MIN_MATCHES = 30
MIN_KEPT = 10_000
MIN_KEPT_SHARE = 0.25  # Nearly uniform logs, which are learnt from without rejection, keep half or more.


class Verdict(NamedTuple):
    supported: bool  # Whether the log can judge the policies at all.
    winner: str | None  # A policy's name in the configuration, which the variants of a sweep share.
    findings: list[Finding]
    leader: str | None = None  # The label of the best policy if the log can judge them, however narrow its lead.


def judge(
    comparison: Comparison,
    groups: Mapping[str, str],
    min_propensity: float,
    unjudged: Mapping[str, float],
    has_propensities: bool = True,
) -> Verdict:
    """`groups` has the name of the policy behind each label.

    `unjudged` has the share of the events that each fixed policy's estimate leaves out.
    """
    refusal = findings.NO_VERDICT.saying("This log cannot judge other policies, so the report names no winner.")
    if not has_propensities:
        return Verdict(False, None, [refusal])
    if min_propensity > MAX_LEAST_PROPENSITY:
        return Verdict(False, None, [_no_exploration(min_propensity)])

    outclassed, far_ahead = _far_from_the_measured(comparison)
    contenders = {label: own for label, own in comparison.sums.items() if label not in outclassed | far_ahead}
    obstacles = [*_few_rewards(contenders), *_little_exploration(contenders)]
    obstacles += _biased_weights(comparison.sums, unjudged)

    ranked = [label for label in comparison.ranked() if label not in outclassed]
    rivals = [label for label in ranked if label in far_ahead] if ranked and ranked[0] in far_ahead else ranked
    too_close = [*_too_close(comparison, rivals, groups)] or [*_led_by_omission(comparison, ranked, groups, unjudged)]
    if obstacles:
        return Verdict(False, None, [refusal, *obstacles, *too_close])
    has_rivals = len(set(groups.values())) > 1
    winner = groups[ranked[0]] if has_rivals and not too_close else None
    return Verdict(True, winner, too_close, ranked[0])


def _no_exploration(min_propensity: float) -> Finding:
    propensities = "is 1" if min_propensity >= 1 else f"is at least {min_propensity:.4g}"
    return findings.NO_EXPLORATION.saying(
        f"This log cannot judge other policies, because it has no exploration: every propensity {propensities}, so "
        "each event shows the logging policy's favourite or its only candidate. The figures describe only the events "
        "on which a policy agrees with the log. Show a random candidate on a share of the traffic, and log its "
        "probability."
    )


@quietly
def _effective_clicks(sums: Sums) -> float:
    """(Σwr)²/Σ(wr)², which is the number of clicks when the weights are equal."""
    squares = sums["match_weight2_reward2"]
    return round(sums["match_weight_reward"] ** 2 / squares, 6) if squares else 0.0


def effective_matches(sums: Sums) -> float:
    """(Σw)²/Σw², which is the number of matches when the weights are equal."""
    squares = sums["match_weight2"]
    return sums["match_weight"] ** 2 / squares if squares else 0.0


@quietly
def _far_from_the_measured(comparison: Comparison) -> tuple[set[str], set[str]]:
    """The policies whose rewards are not few because the log is short: the bad ones, and those with hardly any cost."""
    sums = comparison.sums
    ranked = comparison.ranked()
    measured = [label for label in ranked if _effective_clicks(sums[label]) >= MIN_CLICKS]
    if not measured:
        return set(), set()
    leader = comparison.estimates[measured[0]]
    outclassed, far_ahead = set(), set()
    for label in set(ranked) - set(measured):
        own = comparison.estimates[label]
        # A few clicks understate their own spread, so take the one that the leader would have on as many matches.
        if_equal = leader.variance * effective_matches(sums[measured[0]]) / effective_matches(sums[label])
        error = np.sqrt(leader.variance + np.fmax(if_equal, own.variance))
        if comparison.merit(leader.value - own.value) > SURE_ERRORS * error:
            outclassed.add(label)
        elif comparison.minimise and leader.value - own.value > SURE_ERRORS * error and own.value >= 0:
            far_ahead.add(label)
    return outclassed, far_ahead


def _few_rewards(sums: Mapping[str, Sums]) -> Iterator[Finding]:
    few = {label: own for label, own in sums.items() if _effective_clicks(own) < MIN_CLICKS}
    if not few:
        return
    any_policy = next(iter(few.values()))
    if rewards_are_clicks(any_policy):
        names = [f"{label} ({_clicks_and_worth(own)})" for label, own in few.items()]
        yield findings.FEW_CLICKS.saying(
            f"This log cannot rank policies that have so few matched clicks: {listing(names)}. "
            f"Each needs at least {MIN_CLICKS}, so use a longer log."
        )
    else:
        names = [f"{label} ({own['matched']:,.0f} matches)" for label, own in few.items()]
        yield findings.FEW_CLICKS.saying(
            f"This log cannot rank policies whose matched rewards are so few or so noisy: {listing(names)}."
        )


def _clicks_and_worth(sums: Sums) -> str:
    clicks = f"{sums['clicks']:,.0f}"
    if sums["clicks"] < MIN_CLICKS:
        return clicks
    return f"{clicks}, worth {_effective_clicks(sums):.0f} after weighting"


def _little_exploration(sums: Mapping[str, Sums]) -> Iterator[Finding]:
    """If none of the few explored events was clicked, the clicks have equal weights and look like enough."""
    names = []
    for label, own in sums.items():
        worth = effective_matches(own)
        if worth >= MIN_EVEN_SHARE * own["matched"]:
            continue
        expected_clicks = worth * own["match_weight_reward"] / own["match_weight"]
        if worth < MIN_UNEVEN_MATCHES or (rewards_are_clicks(own) and expected_clicks < MIN_CLICKS):
            names.append(f"{label} ({own['matched']:,.0f} matches, worth {worth:,.0f} after weighting)")
    if names:
        yield findings.LITTLE_EXPLORATION.saying(
            f"The log has too little exploration for {listing(names)}. A few events with tiny propensities decide "
            "these estimates. Use a longer log, or explore more when logging."
        )


def _biased_weights(sums: Mapping[str, Sums], unjudged: Mapping[str, float]) -> Iterator[Finding]:
    names = []
    for label, own in sums.items():
        found = weights(own)
        allowed_drift = max(SURE_ERRORS * found["mean_error"], MAX_WEIGHT_DRIFT)
        if found["max"] and abs(found["mean"] - 1) > allowed_drift:
            known = f", with {unjudged[label]:.1%} of its choices faulty or no candidate" if unjudged.get(label) else ""
            names.append(f"{label} ({found['mean']:.2f}{known})")
    if names:
        yield findings.BIASED_WEIGHTS.saying(
            f"The importance weights do not average 1 for {listing(names)}. Either the propensities or candidates "
            "are wrong, or the logging policy hardly ever showed what these choose. Their estimates are biased and "
            "cannot rank policies."
        )


def _too_close(comparison: Comparison, ranked: list[str], groups: Mapping[str, str]) -> Iterator[Finding]:
    """The best must lead every other policy. One far down the table may have the widest interval."""
    for rival in ranked[1:]:
        best = ranked[0]
        if groups[rival] != groups[best] and not comparison.leads(best, rival):
            yield findings.TOO_CLOSE.saying(
                f"This log cannot tell {best} from {rival}: the 95% interval of their difference includes zero."
            )
            return


def _led_by_omission(
    comparison: Comparison, ranked: list[str], groups: Mapping[str, str], unjudged: Mapping[str, float]
) -> Iterator[Finding]:
    """The events that an estimate leaves out may be worth nothing, or twice its mean. A lead must outlast either."""
    for rival in ranked[1:]:
        best = ranked[0]
        doubt = sum(unjudged.get(label, 0.0) * abs(comparison.estimates[label].value) for label in (best, rival))
        lead = comparison.difference(best, rival)
        if doubt and groups[rival] != groups[best] and min(abs(lead["low"]), abs(lead["high"])) <= doubt:
            yield findings.TOO_CLOSE.saying(
                f"This log cannot tell {best} from {rival}: the lead may come from the events on which a choice is "
                "faulty or no candidate, since that policy's estimate leaves them out."
            )
            return


def cautions(
    comparison: Comparison, settings: Mapping[str, Any], traits: Mapping[str, Traits], min_propensity: float
) -> list[Finding]:
    """`traits` may lack a policy of which nothing is known."""
    return [
        *_small_sample(comparison.sums),
        *_barely_trained(comparison.sums, settings, traits, min_propensity),
        *_high_floor(settings["rejection_floor"], min_propensity),
        *_no_ratio(comparison),
    ]


def _small_sample(sums: Mapping[str, Sums]) -> Iterator[Finding]:
    sizes = {label: weights(own)["effective_sample_size"] for label, own in sums.items()}
    small = [f"{label} ({size:,.0f})" for label, size in sizes.items() if size < MIN_EFFECTIVE_SAMPLE]
    if small:
        yield findings.SMALL_SAMPLE.saying(
            f"The effective sample size is under {MIN_EFFECTIVE_SAMPLE:,} events for {listing(small)}. "
            "A few events decide such estimates, and their intervals may be too narrow."
        )


def _barely_trained(
    sums: Mapping[str, Sums], settings: Mapping[str, Any], traits: Mapping[str, Traits], min_propensity: float
) -> Iterator[Finding]:
    if settings["learn_from"] not in ("auto", "rejection"):
        return
    starved = [
        f"{label} ({own['kept']:,.0f} of {own['matched']:,.0f} matches)"
        for label, own in sums.items()
        if label in traits and _is_starved(own, traits[label].reward_limit)
    ]
    if starved:
        yield findings.BARELY_TRAINED.saying(
            f"Rejection sampling kept too few events to learn from for {listing(starved)}, because the log's smallest "
            f"propensity is {min_propensity:.2g}. These figures are of barely trained policies. Raise rejection_floor, "
            'or set learn_from to "matches" or "all"; each teaches more of what the logging policy favoured.'
        )


def _is_starved(sums: Sums, reward_limit: int | None) -> bool:
    enough_kept = min(MIN_KEPT, MIN_KEPT_SHARE * float(sums["matched"]))
    if reward_limit is not None:
        enough_kept = min(enough_kept, reward_limit)
    return bool(sums["matched"] >= MIN_MATCHES and sums["kept"] < enough_kept)


def _high_floor(floor: float, min_propensity: float) -> Iterator[Finding]:
    if floor > min_propensity:
        yield findings.HIGH_REJECTION_FLOOR.saying(
            f"rejection_floor = {floor:g} is above the log's smallest propensity "
            f"({min_propensity:.2g}), so the rejection-sampled estimate leans towards what was logged often."
        )


def _no_ratio(comparison: Comparison) -> Iterator[Finding]:
    if not comparison.log.value > 0:
        yield findings.NO_RATIOS.saying(
            "The log's mean reward is not positive, so there are no ratios. Compare the policies' means instead."
        )
