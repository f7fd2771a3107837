"""Findings on what became of the input: what the readers noticed, and what they rejected."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from banditlib.core.markers import DUPLICATE_MESSAGE, DUPLICATE_ROW, FURTHER_REWARD
from banditlib.core.notices import DOMINANT_SHARE, FEW_REWARDS, Code, Notice, added_up
from banditlib.evaluation import findings
from banditlib.evaluation.findings import Finding
from banditlib.evaluation.wording import listing
from banditlib.reporting.tables import RunTables, notices_of, reject_reasons

SOME_REJECTS_SHARE = 0.01  # What `max_reject_share` allows by default.
MANY_REJECTS_SHARE = 0.1
_SUBJECTS_SHOWN = 10
_TOLD_OTHERWISE = (Code.FLAWED_CHOICES, Code.AB_DECISIONS, Code.DOMINANT_REWARDS)
_DUPLICATE_REASONS = (DUPLICATE_ROW, DUPLICATE_MESSAGE, FURTHER_REWARD)


def intake_findings(run: RunTables) -> list[Finding]:
    notices = [notice for _, notice in notices_of(run)]
    large = [notice for notice in notices if notice.code == Code.DOMINANT_REWARDS]
    shown = [notice for notice in notices if notice.code not in _TOLD_OTHERWISE]
    shown += _dominant_in_whole(large, run.progress["logged_reward"].sum())
    duplicates = sum(notice.events for notice in notices if notice.code in (Code.DUPLICATES, Code.COMBINED_REWARDS))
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
