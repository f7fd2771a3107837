"""The report's tables of slices, positions, further outcomes and fixed policies."""

from collections.abc import Iterator, Sequence

from banditlib.reporting import cells
from banditlib.reporting.cells import Section, Summary


def part_sections(summary: Summary, labels: Sequence[str]) -> Iterator[Section]:
    """`labels` are the policies to show, best first."""
    yield _fixed_policies(summary)
    yield _outcomes(summary, labels)
    has_one_slot = len(summary["positions"]) == 1  # As for a service that has filled no page yet.
    if not has_one_slot:
        yield _positions(summary)
    for column, slices in summary["slices"].items():
        if not (has_one_slot and slices.keys() == summary["positions"].keys()):
            yield _slices(summary, column, labels)


def _fixed_policies(summary: Summary) -> Section:
    shares = ("faulty", "outside_pool", "unsupported")
    rows = [
        [label, *(f"{result['choices'][share]:.1%}" for share in shares)]
        for label, result in summary["policies"].items()
        if "choices" in result
    ]
    return Section("Choices of fixed policies", ["policy", "faulty", "outside the pool", "could never be shown"], rows)


def _outcomes(summary: Summary, labels: Sequence[str]) -> Section:
    rows = [
        [name, label, cells.number(outcome["logged_ctr"]), *cells.result(outcome["policies"][label])]
        for name, outcome in summary["outcomes"].items()
        for label in labels
    ]
    return Section("Other outcomes", ["outcome", "policy", "logged", "mean", "ratio", "95% interval"], rows, names=2)


def _positions(summary: Summary) -> Section:
    rows = [
        [position, cells.ratio(own["seen"]), cells.interval(cells.ratio(own["low"]), cells.ratio(own["high"]))]
        for position, own in summary["positions"].items()
    ]
    for first in rows[:1]:
        first[-1] = cells.MISSING  # It is 1 by definition.
    return Section("How much each position is seen", ["position", "share of the first", "95% interval"], rows)


def _slices(summary: Summary, column: str, labels: Sequence[str]) -> Section:
    rows = []
    for value, part in summary["slices"][column].items():
        about = [cells.count(part["events"]), cells.number(part["logged_ctr"])]
        for label in labels:
            own = part["policies"][label]
            rows.append([value, label, *about, cells.count(own["matched"]), *cells.result(own)])
    header = [column, "policy", "events", "logged", "matched", *cells.result_header(summary)]
    return Section(f"By {column}", header, rows, names=2)
