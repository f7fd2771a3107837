"""A report for the terminal."""

from banditlib.reporting.sections import Section, Summary, headline, sections


def render(summary: Summary) -> str:
    blocks = [headline(summary), *map(_table, sections(summary, everything=False))]
    if summary["warnings"]:
        blocks.append("\n".join(f"Warning: {warning}" for warning in summary["warnings"]))
    # Ids come from the log, and a control character among them must not reach the terminal.
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in "\n\n".join(blocks))


def _table(section: Section) -> str:
    rows = [section.header, *section.rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    formats = [f"{'<' if place < section.names else '>'}{width}" for place, width in enumerate(widths)]
    return "\n".join([section.title, *("  " + "  ".join(map(format, row, formats)) for row in rows)])
