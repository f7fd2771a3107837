"""The grammar of one line of Yahoo's R6A and R6B logs, in plain Python.

This decides what a line means. The compiled scanner handles the usual spelling and leaves all else to this module.
"""

import re
from typing import NamedTuple

from banditlib.core.events import MAX_POOL_SIZE
from banditlib.formats.records import MAX_FEATURE

_NUMBER = re.compile(rb"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
_INDEX = re.compile(rb"\d{1,9}")
_TIME = re.compile(rb"\d{1,11}")


class Dialect(NamedTuple):
    name: str
    user_features: int
    item_features: int
    valued: bool  # Features are `index:value`, rather than the indexes of the ones.


R6A = Dialect("R6A", 6, 6, True)
R6B = Dialect("R6B", 136, 0, False)
DIALECTS = {dialect.name: dialect for dialect in (R6A, R6B)}


class BadLineError(Exception):
    def __init__(self, reason: str, detail: bytes | str = "") -> None:
        self.reason = reason
        self.detail = (detail.decode(errors="replace") if isinstance(detail, bytes) else detail)[:100]


class Article(NamedTuple):
    id: str
    features: tuple[float, ...]
    ignored_index: bool


class Line(NamedTuple):
    seconds: int
    shown: str
    click: int
    context: tuple[float, ...]
    ignored_index: bool
    pool: list[Article]


def parse_line(line: bytes, dialect: Dialect) -> Line:
    head, *sections = line.split(b"|")
    fields = head.split()
    user = sections[0].split() if sections else []
    if len(fields) != 3 or user[:1] != [b"user"]:
        raise BadLineError("the line does not start with 'time article click |user'")
    time, article, click = fields
    if not _TIME.fullmatch(time):
        raise BadLineError("the time is not in whole seconds since 1970", time)
    if click not in (b"0", b"1"):
        raise BadLineError("the click is not 0 or 1", click)
    context, ignored = _parse_features(user[1:], dialect.user_features, dialect)

    candidates = sections[1:]
    if len(candidates) > MAX_POOL_SIZE:
        raise BadLineError(f"the pool has more than {MAX_POOL_SIZE:,} articles")
    pool = [parse_article(candidate, dialect) for candidate in candidates]
    shown = _decode(article)
    ids = {candidate.id for candidate in pool}
    if len(ids) < len(pool):
        raise BadLineError("the pool lists an article twice")
    if shown not in ids:
        raise BadLineError("the shown article is not in its pool", shown)
    return Line(int(time), shown, int(click), context, ignored, pool)


def parse_article(section: bytes, dialect: Dialect) -> Article:
    fields = section.split()
    if not fields:
        raise BadLineError("a candidate has no id")
    features, ignored = _parse_features(fields[1:], dialect.item_features, dialect)
    return Article(_decode(fields[0]), features or (1.0,), ignored)


def _parse_features(fields: list[bytes], count: int, dialect: Dialect) -> tuple[tuple[float, ...], bool]:
    """The values at indexes 1 to `count`, and whether any other index was given."""
    found: dict[int, float] = {}
    for field in fields:
        index, colon, value = field.partition(b":")
        if not _INDEX.fullmatch(index) or bool(colon) != dialect.valued:
            raise BadLineError(f"a feature is not written as in {dialect.name}", field)
        if colon and not _NUMBER.fullmatch(value):
            raise BadLineError("a feature is not a finite number", field)
        if colon and abs(float(value)) > MAX_FEATURE:
            raise BadLineError(f"a feature is beyond ±{MAX_FEATURE:,.0f}", field)
        if colon and int(index) in found:
            raise BadLineError("a feature is given twice", field)
        found[int(index)] = float(value) if colon else 1.0
    features = tuple(found.get(index, 0.0) for index in range(1, count + 1))
    ignored_index = any(not 1 <= index <= count for index in found)
    return features, ignored_index


def _decode(text: bytes) -> str:
    try:
        return text.decode()
    except UnicodeDecodeError:
        raise BadLineError("an id is not UTF-8 text", text) from None
