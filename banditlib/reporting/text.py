"""A report for the terminal."""

from banditlib.reporting.answer import next_step
from banditlib.reporting.cells import Section, Summary
from banditlib.reporting.sections import headline, messages, printable, sections
from banditlib.reporting.tables import RunTables, snapshot_of
from banditlib.research import summary as experiments


def render(summary: Summary, run: RunTables | None = None) -> str:
    """What `report` returned, for a run or an experiment, as text. Without the `run`, a command calls it RUN."""
    if "studies" in summary:
        return experiments.render(summary)
    severe = [f"Severe: {message}" for message in messages(summary, "severe")]
    tables = map(_table, sections(summary, everything=False))
    warnings = [f"Warning: {message}" for message in messages(summary, "warning")]
    notes = [f"Note: {message}" for message in messages(summary, "info")]
    opening = [summary["answer"]] if "answer" in summary else []
    step = next_step(summary, *_folders(run))
    ending = [*step[:1], *(f"  {command}" for command in step[1:])]
    blocks = [opening, [headline(summary)], severe, *tables, warnings + notes, ending]
    return "\n\n".join("\n".join(map(printable, lines)) for lines in blocks if lines)


def _folders(run: RunTables | None) -> tuple[str, str]:
    """Of the log and of the run."""
    return ("RUN", "RUN") if run is None else (snapshot_of(run).log_root, run.path)


def _table(section: Section) -> list[str]:
    rows = [section.header, *section.rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    formats = [f"{'<' if place < section.names else '>'}{width}" for place, width in enumerate(widths)]
    return [section.title, *("  " + "  ".join(map(format, row, formats)) for row in rows)]
