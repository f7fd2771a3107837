"""A report as one HTML file that needs no network."""

import html
import io
import itertools
import warnings
from base64 import b64encode
from collections.abc import Iterable, Iterator
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from banditlib.core.errors import BanditError
from banditlib.reporting import plots
from banditlib.reporting.answer import next_step
from banditlib.reporting.cells import Section, Summary
from banditlib.reporting.sections import headline, messages, printable, ranked, sections, shortlist, shows_replay
from banditlib.reporting.tables import RunTables, snapshot_of
from banditlib.store.paths import PathLike, normalise

# Every rule is confined to the report, since a notebook shows it inside a page of its own.
_STYLE = """<style>
.banditlib { font: 15px/1.45 system-ui, sans-serif; color: #1c1c1c; background: #fff; max-width: 56rem; margin: 0 auto;
             padding: .5rem 1rem }
.banditlib h2 { font-size: 1.1rem; margin: 2rem 0 .4rem }
.banditlib section, .banditlib pre { overflow-x: auto }
.banditlib table { border-collapse: collapse; font-variant-numeric: tabular-nums; color: inherit }
.banditlib th, .banditlib td { padding: .2rem .7rem; border-bottom: 1px solid #ddd; text-align: right;
                               white-space: nowrap; background: #fff; color: inherit }
.banditlib .answer { font-size: 1.1rem; font-weight: 600; overflow-wrap: anywhere }
.banditlib .next-step { margin-top: 2rem; overflow-wrap: anywhere }
.banditlib .name { text-align: left }
.banditlib .warning { background: #fff6e0; border-left: 4px solid #e0a100; padding: .5rem .8rem;
                      overflow-wrap: anywhere }
.banditlib .severe { background: #fdecea; border-color: #c62828 }
.banditlib .info { background: #f3f5f7; border-color: #90a0ad }
.banditlib figure { margin: 2rem 0; max-width: 42rem }
.banditlib svg, .banditlib img { width: 100%; height: auto }
</style>"""

# On a phone, each row of a wide table is a card.
_PHONE_STYLE = """<style>@media (max-width: 40rem) {
body { margin: 0 }
.banditlib { font-size: 14px; padding: .5rem .7rem }
.banditlib .answer { font-size: 1rem }
.banditlib th, .banditlib td { padding: .2rem .4rem }
.banditlib th, .banditlib .name { white-space: normal; overflow-wrap: break-word }
.banditlib .wide, .banditlib .wide tbody { display: block }
.banditlib .wide tr { display: flex; flex-wrap: wrap; padding: .3rem 0; border-bottom: 1px solid #ddd }
.banditlib .wide tr:first-child { display: none }
.banditlib .wide td { border: 0; text-align: left; padding: 0 .8rem 0 0 }
.banditlib .wide .name { font-weight: 600 }
.banditlib .wide tr::before { content: ""; flex-basis: 100%; order: 1 }
.banditlib .wide .number { order: 2 }
.banditlib .wide .number::before { content: attr(data-of); display: block; font-size: 11px; color: #666 }
}</style>"""
_NARROW_COLUMNS, _NARROW_CHARACTERS = 4, 25

_HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'; img-src data:">
"""

# Text stays text, which the browser can search and has the fonts for. The salt makes the file reproducible.
_SVG_SETTINGS = {"svg.fonttype": "none", "svg.hashsalt": "banditlib"}


def write_run_page(path: PathLike, run: RunTables, summary: Summary) -> None:
    _write(path, _name(run.path), _run_parts(run, summary, _figures(run, summary), everything=True))


def notebook_report(run: RunTables, summary: Summary) -> str:
    """The tables that the terminal shows, and the first plot."""
    figures = itertools.islice(_figures(run, summary), 1)
    return _styled([f"<h2>{_text(_name(run.path))}</h2>", *_run_parts(run, summary, figures, everything=False)])


def _name(folder: PathLike) -> str:
    return normalise(folder).rstrip("/").rpartition("/")[2]


def _run_parts(run: RunTables, summary: Summary, figures: Iterable[Figure], everything: bool) -> list[str]:
    first_table, *other_tables = map(_table, sections(summary, everything))
    ending = next_step(summary, snapshot_of(run).log_root, run.path)
    return [
        *_paragraphs([summary["answer"]], "answer"),
        *_paragraphs([headline(summary)], "headline"),
        *_paragraphs(messages(summary, "severe"), "warning severe"),
        first_table,
        *_paragraphs(messages(summary, "warning"), "warning"),
        *_paragraphs(messages(summary, "info"), "warning info"),
        *map(_svg, figures),
        *other_tables,
        *_paragraphs(ending[:1], "next-step"),
        *(f"<pre>{_text(command)}</pre>" for command in ending[1:]),
    ]


def _paragraphs(texts: Iterable[str], classes: str) -> list[str]:
    return [f'<p class="{classes}">{_text(text)}</p>' for text in texts]


def _styled(parts: Iterable[str]) -> str:
    return "\n".join([_STYLE, '<div class="banditlib">', *parts, "</div>"])


def write_experiment_page(path: PathLike, experiment: PathLike, tables: str) -> None:
    """With the figures that the experiment drew."""
    figures = [
        f'<figure><img alt="{_text(file.stem)}" src="data:image/png;base64,{b64encode(file.read_bytes()).decode()}">'
        "</figure>"
        for file in sorted(Path(normalise(experiment), "figures").glob("*.png"))
    ]
    _write(path, _name(experiment), [f"<pre>{html.escape(tables)}</pre>", *figures])


def _figures(run: RunTables, summary: Summary) -> Iterator[Figure]:
    if summary["live"] and summary["live"]["by_hour"]:
        yield plots.traffic(summary)
    if summary["evaluated"] and shows_replay(summary):
        yield plots.ranking(summary)
        yield plots.ctr_over_time(run, shortlist(ranked(summary)))
    for policy in plots.swept_policies(summary) if shows_replay(summary) else ():
        yield plots.sweep(summary, policy)
    if with_hidden := plots.policies_with_hidden_features(run):
        yield plots.hidden_features(run, min(with_hidden, key=ranked(summary).index))


def _svg(figure: Figure) -> str:
    drawing = io.StringIO()
    with matplotlib.rc_context(_SVG_SETTINGS), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        figure.savefig(drawing, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    text = drawing.getvalue()
    return f"<figure>{text[text.index('<svg') :]}</figure>"


def _table(section: Section) -> str:
    kinds = ["name" if place < section.names else "number" for place in range(len(section.header))]
    marks = [f'class="{kind}" data-of="{_text(title)}"' for kind, title in zip(kinds, section.header, strict=True)]

    def line(tag: str, cells: list[str]) -> str:
        return "<tr>" + "".join(f"<{tag} {mark}>{_text(cell)}</{tag}>" for mark, cell in zip(marks, cells, strict=True))

    lines = "\n".join([line("th", section.header), *(line("td", row) for row in section.rows)])
    characters = max(len("".join(row[section.names :])) for row in section.rows)
    is_wide = len(section.header) > _NARROW_COLUMNS or characters > _NARROW_CHARACTERS
    opening = '<table class="wide">' if is_wide else "<table>"
    return f"<section><h2>{_text(section.title)}</h2>\n{opening}\n{lines}\n</table></section>"


def _text(text: str) -> str:
    return html.escape(printable(text))


def _write(path: PathLike, name: str, parts: Iterable[str]) -> None:
    target = Path(path).expanduser()
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        body = _styled([f"<h1>{_text(name)}</h1>", *parts])
        target.write_text(
            f"{_HEAD}<title>{_text(name)}: banditlib report</title>\n{body}\n{_PHONE_STYLE}\n</html>\n",
            encoding="utf-8",
        )
    except OSError as error:
        raise BanditError(f"cannot write the report {path}: {error.strerror}") from None
