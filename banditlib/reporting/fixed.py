"""How much of each fixed policy the log could judge."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from banditlib.core.fixed_faults import Flaw, Flawed
from banditlib.evaluation import findings
from banditlib.evaluation.estimates import weights
from banditlib.evaluation.findings import Finding
from banditlib.evaluation.totals import Sums
from banditlib.evaluation.verdict import MAX_WEIGHT_DRIFT

MANY_UNSUPPORTED = 0.1
_SURE_ERRORS = 3.0
_MOSTLY = 0.5
_OFTEN = 0.25  # A page of two equal items repeats on half of its rows.


class Choices(NamedTuple):
    """Shares of the events."""

    faulty: float
    outside_pool: float
    unsupported: float  # Those outside the pool, and as far as the weights show it, those that had no chance in it.


def judge_choices(sums: Sums, flawed: Sequence[Flawed], events: int) -> Choices:
    """`flawed` are one policy's. Its mean weight is the share of its choices that the log could have shown."""
    outside = sum(one.events for one in flawed if one.flaw == Flaw.OUTSIDE_POOL) / events
    faulty = sum(one.events for one in flawed if one.flaw.is_fault) / events
    found = weights(sums)
    unexplained = 1 - faulty - outside - found["mean"]
    is_clear = unexplained > max(_SURE_ERRORS * found["mean_error"], MAX_WEIGHT_DRIFT)
    return Choices(faulty, outside, outside + (unexplained if is_clear else 0.0))


def fixed_findings(choices: Mapping[str, Choices], flawed: Sequence[Flawed], events: int) -> Iterator[Finding]:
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
