"""Whether a run's propensities can bear an estimate."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from banditlib.core.notices import Code, Notice
from banditlib.evaluation import findings
from banditlib.evaluation.estimates import weights
from banditlib.evaluation.findings import Finding, listing
from banditlib.evaluation.slices import Breakdown
from banditlib.reporting.tables import RunTables, is_live, notices_of, snapshot_of

CODES = (Code.UNIFORM_ASSUMED, Code.ESTIMATED_PROPENSITIES, Code.WRONG_PROPENSITIES)  # The notices that this tells of.

_FEW = 0.01  # Of the events. So one bad hour does not silence a live run for good.
_TOLERATED_WEIGHT, _SURE_ERRORS = 1.05, 5.0
_WAYS = {
    "item": "to all visitors",
    "time": "at some times",
    "user": "to the same users",
    "features": "to visitors with the same features",
}
_OF_A_COLUMN = "A user feature or a slice must not depend on the shown item or its reward."
_OTHER_CAUSES = {
    _WAYS["item"]: "",
    _WAYS["time"]: "A log without times must not be sorted by item.",
    _WAYS["user"]: "A decision that is shown again, as on a reload, must have one row.",
}


class Trust(NamedTuple):
    source: str  # "known", "assumed" or "estimated".
    checked: int
    wrong: list[str]  # The ways in which the check failed.
    findings: list[Finding]

    @property
    def gives_lifts(self) -> bool:
        return self.source != "assumed" and not self.wrong

    def gives_verdict(self, trust_estimates: bool) -> bool:
        return self.gives_lifts and (self.source == "known" or trust_estimates)

    def figures(self) -> dict[str, Any]:
        return {"source": self.source, "checked": self.checked, "are_wrong": bool(self.wrong)}


def trust_in(run: RunTables, breakdown: Breakdown | None = None, trust_estimates: bool = False) -> Trust:
    notices = [notice for _, notice in notices_of(run)]
    events, checked = (int(run.progress[name].sum()) for name in ("events", "checked"))
    assumed = sum(notice.events for notice in notices if notice.code == Code.UNIFORM_ASSUMED)
    if run.settings.get("table", {}).get("uniform"):
        assumed = 0
    failed = [notice for notice in notices if notice.code == Code.WRONG_PROPENSITIES]
    doubtful = sum(notice.events for notice in failed)
    ways = list(map(_way, failed)) if doubtful > _FEW * events else []
    wrong = list(dict.fromkeys([*ways, *(_overweight_slices(breakdown) if breakdown else ())]))
    where = f"{doubtful:,} of the {events:,} events, in segment {_failed_segments(run)}" if failed else ""

    if any(notice.code == Code.ESTIMATED_PROPENSITIES for notice in notices):
        return Trust("estimated", checked, [], [_estimated(trust_estimates)])
    if assumed > _FEW * events:
        return Trust("assumed", checked, wrong, [_lacking(assumed, events, wrong, is_live(run))])
    found = [_wrong(wrong, where if doubtful < events else "")] if wrong else []
    if failed and not wrong:
        found.append(findings.SOME_WRONG_PROPENSITIES.saying(f"The propensities failed their check on {where}."))
    if assumed:
        message = f"{assumed:,} of the {events:,} events have no propensity, and were taken to be logged uniformly."
        found.append(findings.NOTICES[Code.UNIFORM_ASSUMED].saying(message))
    if events and not checked and snapshot_of(run).encoding.dialect is None:
        message = (
            "The log was stored before propensities were checked against what was shown; ingest it again for that."
        )
        found.append(findings.UNCHECKED_PROPENSITIES.saying(message))
    return Trust("known", checked, wrong, found)


def _failed_segments(run: RunTables) -> str:
    segments = {segment for segment, notice in notices_of(run) if notice.code == Code.WRONG_PROPENSITIES}
    return listing(list(map(str, sorted(segments))))


def _way(notice: Notice) -> str:
    return _WAYS.get(notice.facts["by"]) or f"to visitors with the same {notice.subject}"


def _overweight_slices(breakdown: Breakdown) -> Iterator[str]:
    """Ingestion does not know which columns are slices. A mean weight above 1 in one shows the same fault."""
    for column, by_value in breakdown.slices.items():
        for value, part in by_value.items():
            if any(
                _is_overweight(own) and not _is_overweight(breakdown.whole.sums[label])
                for label, own in part.sums.items()
            ):
                yield f"where {column} is {value}"


def _is_overweight(sums: Mapping[str, Any]) -> bool:
    found = weights(sums)
    return bool(sums["matched"] >= 30 and found["mean"] - _SURE_ERRORS * found["mean_error"] > _TOLERATED_WEIGHT)


def _wrong(ways: Sequence[str], where: str) -> Finding:
    other_causes = {_OTHER_CAUSES.get(way, _OF_A_COLUMN) for way in ways} - {""}
    sentences = [
        f"The propensities are wrong: some items were shown {listing(ways)} far more often than they allow.",
        f"That concerns {where}." if where else "",
        "Log the chance that the shown item had on that very visit.",
        *sorted(other_causes),
        "A model can still be trained on this log.",
    ]
    return findings.NOTICES[Code.WRONG_PROPENSITIES].saying(" ".join(filter(None, sentences)))


def _lacking(assumed: int, events: int, ways: Sequence[str], is_live_run: bool) -> Finding:
    which = (
        "The log has no propensities"
        if assumed == events
        else f"{assumed / events:.0%} of the events have no propensity"
    )
    if ways:
        advice = f"It was not logged uniformly, since some items were shown {listing(ways)} far too often. Log them"
    else:
        advice = "If each candidate had the same chance of being shown, set table.uniform = true. Otherwise log them"
    if not is_live_run:
        advice += ", or set table.estimate_propensities = true for figures that rest on an assumption"
    return findings.NO_PROPENSITIES.saying(
        f"{which}, so a policy may look good only because the old system agreed with it on easy visits. {advice}. "
        "A model can still be trained on this log."
    )


def _estimated(is_trusted: bool) -> Finding:
    kind = findings.NOTICES[Code.ESTIMATED_PROPENSITIES]
    if is_trusted:
        return kind.saying(f"{kind.meaning}.")._replace(severity="warning")
    return kind.saying(f"{kind.meaning}. If it did, report with --trust-estimates to have a winner named.")


def without_lifts(figures: Any) -> Any:
    """Any part of a report, with no ratio to the log."""
    if not isinstance(figures, dict):
        return figures
    blanks = dict.fromkeys(("ctr_ratio", "low", "high")) if "ctr_ratio" in figures and "ctr" in figures else {}
    return {key: without_lifts(value) for key, value in figures.items()} | blanks
