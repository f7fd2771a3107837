"""The tables of docs/reference that are made from the code. `make docs` runs this module to write them."""

import ast
import inspect
import itertools
import json
import re
from pathlib import Path

import pyarrow as pa

from banditlib.config import RESUMABLE_SETTINGS, Config
from banditlib.core import columns
from banditlib.core.live_settings import LiveSettings, SourceSettings
from banditlib.core.settings import Settings
from banditlib.evaluation import findings
from banditlib.formats.table.settings import TableSettings
from banditlib.policies.registry import find_policy
from banditlib.reporting import keys

PAGES = sorted((Path(__file__).parents[2] / "docs" / "reference").glob("*.md"))
# A comment that names a table, and the table.
PLACE = re.compile(r"^<!-- make docs: (?P<kind>\w+) ?(?P<name>.*) -->\n(?:\n(?:\|.*\n)+)?", re.MULTILINE)

SECTIONS = {"table": TableSettings, "live": LiveSettings, "source": SourceSettings}
SEVERITIES = ["severe", "warning", "info"]
TYPES = {"int32": "int", "int64": "long", "timestamp[us, tz=UTC]": "timestamp", "bool": "boolean"}


def docstrings(settings):
    """Python keeps no docstring of an attribute, so these are read from the source."""
    found = {}
    for base in reversed(settings.__mro__[: settings.__mro__.index(Settings)]):
        body = ast.parse(inspect.getsource(base)).body[0].body
        for field, after in itertools.pairwise(body):
            if isinstance(field, ast.AnnAssign) and isinstance(after, ast.Expr):
                found[field.target.id] = " ".join(after.value.value.split()).removesuffix(".")
    return found


def default_of(field):
    if field.is_required():
        return "Required"
    value = field.get_default(call_default_factory=True)
    if value in (None, (), {}) or isinstance(value, Settings):
        return ""
    return f"`{json.dumps(value[0] if isinstance(value, tuple) else value)}`"


def settings_rows(settings, names=None):
    meanings, fields = docstrings(settings), settings.model_fields
    yield "Setting", "Default", "Meaning"
    for name in names or fields:
        yield f"`{name}`", default_of(fields[name]), meanings[name]


def section_rows(name):
    if name in SECTIONS:
        return settings_rows(SECTIONS[name])
    is_resumable = {"results": False, "resumable": True}[name]
    return settings_rows(Config, [key for key in Config.model_fields if (key in RESUMABLE_SETTINGS) == is_resumable])


def type_of(kind):
    """As Spark SQL names it."""
    if pa.types.is_struct(kind):
        return "struct of " + ", ".join(f"`{field.name}`" for field in kind)
    if pa.types.is_list(kind):
        return f"array of {type_of(kind.value_type)}"
    return TYPES.get(str(kind), str(kind))


def column_rows(name):
    """`a less b` gives the columns of the table a that b does not have."""
    tables = columns.TABLES | {"marker": columns.MARKER}
    table, _, other = name.partition(" less ")
    yield "Column", "Type", "Meaning"
    for column, (kind, meaning) in tables[table].items():
        if column not in tables.get(other, ()):
            yield f"`{column}`", type_of(kind), meaning


def finding_rows(_name):
    """A notice's meaning opens its message, so those with no advice to add share a row."""
    kinds = [kind for kind in vars(findings).values() if isinstance(kind, findings.Kind)]
    kinds += [kind for kind in findings.NOTICES.values() if kind.advice]
    plain = [kind for kind in findings.NOTICES.values() if not kind.advice]
    yield "Code", "Severity", "When", "What helps"
    for severity in SEVERITIES:
        for kind in sorted(kind for kind in kinds if kind.severity == severity):
            yield f"`{kind.code}`", severity, kind.meaning, kind.advice
        if codes := sorted(f"`{kind.code}`" for kind in plain if kind.severity == severity):
            yield ", ".join(codes), severity, "As the message says", ""


def key_rows(name):
    yield "Key", "Meaning"
    for key, meaning in getattr(keys, name).items():
        yield f"`{key}`", meaning


ROWS = {
    "settings": section_rows,
    "policy": lambda name: settings_rows(find_policy(name)),
    "columns": column_rows,
    "findings": finding_rows,
    "keys": key_rows,
}


def filled(place):
    header, *rows = ROWS[place["kind"]](place["name"])
    lines = [f"| {' | '.join(row)} |".replace("|  |", "| |") for row in (header, ["---"] * len(header), *rows)]
    comment = place[0].splitlines()[0]
    return "\n".join([comment, "", *lines, ""])


def current(page):
    return PLACE.sub(filled, page.read_text(encoding="utf-8"))


if __name__ == "__main__":
    for page in PAGES:
        page.write_text(current(page), encoding="utf-8")
