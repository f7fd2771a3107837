"""Findings on the input and the policies: what was noticed or rejected, ignored, or impossible to judge."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from banditlib.core.encoding import Feature
from banditlib.core.markers import DEFAULT_POLICY, DUPLICATE_MESSAGE, DUPLICATE_ROW, FIXED, FURTHER_REWARD, NEVER_SHOWN
from banditlib.core.notices import DOMINANT_SHARE, FEW_REWARDS, Code, Flaw, Flawed, Notice, added_up
from banditlib.evaluation import findings
from banditlib.evaluation.estimates import weights
from banditlib.evaluation.findings import Finding, listing
from banditlib.evaluation.totals import Sums
from banditlib.evaluation.verdict import MAX_WEIGHT_DRIFT
from banditlib.reporting import trust
from banditlib.reporting.tables import RunTables, notices_of, reject_reasons
from banditlib.store.snapshot import Snapshot

SOME_REJECTS_SHARE = 0.01  # What `max_reject_share` allows by default.
MANY_REJECTS_SHARE = 0.1
_SUBJECTS_SHOWN = 10
_TOLD_OTHERWISE = (Code.FLAWED_CHOICES, Code.AB_DECISIONS, Code.DOMINANT_REWARDS, *trust.CODES)
_DUPLICATE_REASONS = (DUPLICATE_ROW, DUPLICATE_MESSAGE, FURTHER_REWARD, NEVER_SHOWN)
_OF_DUPLICATES = (Code.DUPLICATES, Code.COMBINED_REWARDS, Code.NEVER_SHOWN)

_YARDSTICK = "random"  # It is run to check the log, and nobody expects it to read anything.

MANY_UNSUPPORTED = 0.1
_SURE_ERRORS = 3.0
_MOSTLY = 0.5
_OFTEN = 0.25  # A page of two equal items repeats on half of its rows.


def intake_findings(run: RunTables) -> list[Finding]:
    notices = [notice for _, notice in notices_of(run)]
    large = [notice for notice in notices if notice.code == Code.DOMINANT_REWARDS]
    limits = run.settings.get("table", {})
    least, most = limits.get("reward_min", -math.inf), limits.get("reward_max", math.inf)
    large = [notice for notice in large if least <= notice.facts["reward"] <= most]
    taken_up = {(Code.UNUSED_FEATURE, notice.subject) for notice in notices if notice.code == Code.NEW_FEATURE}
    shown = [notice for notice in notices if notice.code not in _TOLD_OTHERWISE and notice[:2] not in taken_up]
    shown += _dominant_in_whole(large, run.progress["logged_reward"].sum())
    duplicates = sum(notice.events for notice in notices if notice.code in _OF_DUPLICATES)
    return [*_findings(added_up(shown), int(run.progress["events"].sum())), *_rejects(run, duplicates)]


def _dominant_in_whole(in_segments: Sequence[Notice], total: float) -> list[Notice]:
    """The largest few, or none if they are a small part of the whole log's `total`."""
    largest = sorted(in_segments, key=lambda notice: -abs(notice.facts["reward"]))[:FEW_REWARDS]
    held = math.fsum(abs(notice.facts["reward"]) for notice in largest)
    return largest if held >= DOMINANT_SHARE * abs(total) else []


def _findings(notices: Sequence[Notice], all_events: int) -> Iterator[Finding]:
    by_opening = defaultdict(list)
    for notice in notices:
        by_opening[findings.opening(notice)].append(notice)
    for opening, alike in sorted(by_opening.items()):
        named = sorted(set(filter(None, map(findings.subject_of, alike))))
        events = sum(notice.events for notice in alike)
        details = f": {listing(named, _SUBJECTS_SHOWN)}" if named else ""
        count = f" (seen {events:,} time{'s' * (events > 1)})" if events else ""
        kind = findings.kind_of(alike[0])
        if kind.code == Code.CONFLICTING_DUPLICATES and _share(events, all_events) > MANY_REJECTS_SHARE:
            kind = findings.MANY_CONFLICTS
        yield kind.saying(f"{opening}{details}{count}.")


def _rejects(run: RunTables, duplicates: int) -> Iterator[Finding]:
    """Nothing is lost with a duplicate, so it counts neither as a row nor as a reject."""
    events = int(run.progress["events"].sum())
    rejected = int(run.progress["rejected"].sum())
    if _share(rejected - duplicates, events) <= SOME_REJECTS_SHARE:
        return

    reasons = reject_reasons(run)
    faults = Counter({reason: count for reason, count in reasons.items() if reason not in _DUPLICATE_REASONS})
    lost = faults.total() if reasons else rejected - duplicates  # The log may be gone.
    share = _share(lost, events)
    if share <= SOME_REJECTS_SHARE:
        return

    message = f"{share:.1%} of the input was rejected ({lost:,} of {lost + events:,} rows), and is not in the figures."
    if faults:
        reason, count = max(sorted(faults.items()), key=lambda entry: entry[1])
        message += f" The commonest reason is: {reason} ({count:,}). The run's rejects have the lines."
    kind = findings.MANY_REJECTS if share > MANY_REJECTS_SHARE else findings.SOME_REJECTS
    yield kind.saying(message)


def _share(lost: int, events: int) -> float:
    return lost / (lost + events) if lost > 0 else 0.0


def ignored_features(run: Snapshot) -> Iterator[Finding]:
    encoding = run.encoding
    policies = run.settings["policies"]
    clustered = encoding.centres is not None  # The features then pick the user, and so reach whatever is kept by user.
    ignoring_users = []
    ignoring_items = []
    for label, own in run.last.traits.items():
        stored = policies[label]
        if stored["type"] in (_YARDSTICK, FIXED):
            continue
        if not own.user_features and not (clustered and own.users):
            ignoring_users.append(stored["group"])
        if not own.item_features:
            ignoring_items.append(stored["group"])

    # A vector of length 1 is the constant alone.
    if ignoring_users and encoding.user_features > 1:
        yield _ignored("user", encoding.user_columns, ignoring_users)
    if ignoring_items and encoding.item_features > 1:
        yield _ignored("item", encoding.item_columns, ignoring_items)
    learners = [own for own in policies.values() if own["type"] not in (_YARDSTICK, FIXED, DEFAULT_POLICY)]
    built_in = [own["group"] for own in learners if ":" not in own["type"]]
    if built_in and encoding.candidate_features:
        yield _ignored("candidate", encoding.candidate_columns, built_in)


def _ignored(kind: str, columns: Sequence[Feature], groups: Sequence[str]) -> Finding:
    names = f" ({listing([column.name for column in columns])})" if columns else ""
    policies = list(dict.fromkeys(groups))
    return findings.IGNORED_FEATURES.saying(
        f"The log's {kind} features{names} are ignored by {listing(policies, len(policies))}. "
        "The default policy reads all features."
    )


class ChoiceShares(NamedTuple):
    """Shares of the events."""

    faulty: float
    outside_pool: float
    unsupported: float  # Those outside the pool, and as far as the weights show it, those that had no chance in it.


def judge_choices(sums: Sums, flawed: Sequence[Flawed], events: int) -> ChoiceShares:
    """`flawed` are one policy's. Its mean weight is the share of its choices that the log could have shown."""
    outside = sum(one.events for one in flawed if one.flaw == Flaw.OUTSIDE_POOL) / events
    faulty = sum(one.events for one in flawed if one.flaw.is_fault) / events
    found = weights(sums)
    unexplained = 1 - faulty - outside - found["mean"]
    is_clear = unexplained > max(_SURE_ERRORS * found["mean_error"], MAX_WEIGHT_DRIFT)
    return ChoiceShares(faulty, outside, outside + (unexplained if is_clear else 0.0))


def fixed_findings(choices: Mapping[str, ChoiceShares], flawed: Sequence[Flawed], events: int) -> Iterator[Finding]:
    for one in flawed:
        if one.flaw == Flaw.ALL_EQUAL and one.events > _MOSTLY * events:
            yield findings.EQUAL_SCORES.saying(
                f"{one.policy} chooses at random on {_percent(one.events / events)} of the events: {one}. "
                "Check that its model knows the items, under the ids and types that the log has."
            )
        if one.flaw == Flaw.REPEATED and one.events > _OFTEN * events:
            yield findings.REPEATED_CHOICES.saying(
                f"{one.policy} makes pages that cannot be shown: {one}. Give each row the choice for its own slot."
            )
    for label, own in choices.items():
        faults = [str(one) for one in flawed if one.policy == label and one.flaw.is_fault]
        outside = [str(one) for one in flawed if one.policy == label and one.flaw == Flaw.OUTSIDE_POOL]
        if faults:
            yield findings.FAULTY_CHOICES.saying(
                f"{label} has no usable choice on {_percent(own.faulty)} of the events: {'; '.join(faults)}. "
                "Its replay estimate leaves those out, and IPS counts them as 0."
            )
        if own.unsupported:
            causes = list(outside)
            if own.unsupported > own.outside_pool:
                causes.append(
                    f"judging by its weights, about {own.unsupported - own.outside_pool:.0%} are candidates that the "
                    "logging policy never or hardly ever shows"
                )
            kind = findings.MANY_UNSUPPORTED if own.unsupported > MANY_UNSUPPORTED else findings.UNSUPPORTED_CHOICES
            yield kind.saying(
                f"The log could never have shown {_percent(own.unsupported)} of the choices of {label}: "
                f"{'; '.join(causes)}. Its estimates say nothing of those."
            )


def _percent(share: float) -> str:
    return f"{share:.1%}" if share >= 0.001 else "under 0.1%"
