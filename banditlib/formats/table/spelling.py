"""How a source spells its values, judged from each whole column. `mending` then reads it accordingly."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from banditlib.core.encoding import Encoding
from banditlib.core.errors import BanditError
from banditlib.core.extras import KEPT, OUTCOME
from banditlib.core.notices import Code, Notice
from banditlib.core.profile import Kind
from banditlib.formats.table import dates
from banditlib.formats.table.columns import FEATURE, HINT, Raw, holds_numbers
from banditlib.formats.table.ids import NO_USER, R_NULL
from banditlib.formats.table.kept import position_evidence, typed_kind
from banditlib.formats.table.number_marks import Marks, marks_of
from banditlib.formats.table.settings import TableSettings
from banditlib.formats.table.strays import Period
from banditlib.formats.table.values import as_mask, as_text, contains_bytes, is_text, lacks_number, matching

_TIME = "timestamp"
_NEARLY_ALL = 0.9
_STRAY_SHARE = 0.1  # A decimal mark with under this share of the other's votes is a slip.
_TELLING_DATES = 20
_UNREADABLE = (Marks.COMMA_OR_THOUSANDS, Marks.GROUPED, Marks.GROUPED_POINT, Marks.COMMA)  # To Arrow.


class Spelling(NamedTuple):
    """The default reads each value that has one meaning, and rejects the rest."""

    whole_ids: bool = True  # False in a log that already holds ids such as 101.0.
    day_first: bool | None = None
    compact_times: bool = False
    short_dates: bool = False
    rounded_times: bool = False
    event_ids: bool = True  # False if the column of that name does not identify events.
    r_nulls: bool = False  # A user id of NA is none.
    # By key, the decimal mark of each column that has marks to be read. None if nothing shows which it is.
    decimals: tuple[tuple[str, str | None], ...] = ()
    period: Period | None = None
    message_clock: int | None = None  # The present time, for live messages, each of which is judged alone.


class Habits(NamedTuple):
    """What the rest of a log shows. It serves for a source that shows nothing itself."""

    whole_ids: bool = True
    day_first: bool | None = None
    decimal_comma: bool = False
    counts_seconds: bool = False  # The log has taken times such as 2024030112 as counting from 1970.

    @classmethod
    def of(cls, encoding: Encoding) -> "Habits":
        return cls(bool(encoding.whole_ids), encoding.day_first, bool(encoding.decimal_comma))

    def as_noticed(self, notices: Sequence[Notice]) -> "Habits":
        """Those with which a stored segment was read, as far as they mattered."""
        orders = [notice.facts["first"] == "day" for notice in notices if notice.code == Code.DATE_ORDER]
        with_comma = any(notice.facts["mark"] == "," for notice in notices if notice.code == Code.NUMBER_MARKS)
        return self._replace(day_first=orders[0] if orders else self.day_first, decimal_comma=with_comma)


class Example(NamedTuple):
    path: str
    line: int
    text: str


@dataclass
class Evidence:
    """How many values of each kind each column has, and the first of them. A kind is one of `Marks`, or a word."""

    counts: Counter[tuple[str, Marks | str]] = field(default_factory=Counter)
    examples: dict[tuple[str, Marks | str], Example] = field(default_factory=dict)
    delimiter: str | None = None
    categories: set[str] = field(default_factory=set)  # The keys of the features whose type says that they are.
    kept: set[str] = field(default_factory=set)  # The names of the kept columns.
    kinds: set[tuple[str, Kind]] = field(default_factory=set)  # By key, of the ids and kept columns that have a type.
    given: set[str] = field(default_factory=set)  # The keys of the columns that some rows have.
    omitted: dict[str, str] = field(default_factory=dict)  # As in `Raw`.

    def add(self, other: "Evidence") -> None:
        self.counts.update(other.counts)
        for kind, example in other.examples.items():
            self.examples[kind] = min(example, self.examples.get(kind, example))
        self.delimiter = self.delimiter or other.delimiter
        self.categories |= other.categories
        self.kept |= other.kept
        self.kinds |= other.kinds
        self.given |= other.given
        self.omitted = other.omitted | self.omitted

    def refuse_absent_features(self) -> None:
        """A name that no row has is a slip, and not a value that is null."""
        for key, error in self.omitted.items():
            if key not in self.given:
                raise BanditError(error)

    def observe(self, raw: Raw, settings: TableSettings) -> None:
        self.delimiter = raw.delimiter
        self.given |= raw.columns.keys() - raw.omitted.keys()
        self.omitted = {**raw.omitted, **self.omitted}
        for key, column in raw.columns.items():
            if key.startswith(FEATURE) and pa.types.is_dictionary(column.type):
                self.categories.add(key)
            elif key.startswith(HINT):
                self.counts.update({(key, kind): count for kind, count in position_evidence(column).items()})
            elif holds_numbers(key, settings) and is_text(column):
                text = as_text(column)
                self._observe_numbers(raw, key, text if raw.delimiter else pc.utf8_trim_whitespace(text))
            if key.startswith(KEPT):
                self.kept.add(key.removeprefix(KEPT))
            if raw.text is None and key.startswith((KEPT, "item_id", "user_id")) and (kind := typed_kind(key, column)):
                self.kinds.add((key, kind))
        if _TIME in raw.columns and not has_time_type(raw) and not settings.has_time_pattern:
            self._observe_times(raw, settings)
        if "user_id" in raw.columns and is_text(raw.columns["user_id"]):
            self._observe_users(raw)

    def _observe_numbers(self, raw: Raw, key: str, text: pa.Array) -> None:
        coded = text.dictionary_encode(null_encoding="encode")  # Most columns have few distinct values.
        marks, codes = marks_of(coded.dictionary), coded.indices.to_numpy()
        for kind in map(Marks, np.flatnonzero(np.bincount(marks)).tolist()):
            is_such = marks == kind
            if kind == Marks.TEXT:
                is_such &= ~lacks_number(coded.dictionary)
            self._count(raw, key, kind, is_such[codes])

    def _observe_times(self, raw: Raw, settings: TableSettings) -> None:
        text = as_text(raw.columns[_TIME])
        if is_text(raw.columns[_TIME]):
            short, long = dates.scientific(text)
            self._count(raw, _TIME, "rounded", short)
            self._count(raw, _TIME, "precise", long)
            if short.any() and not contains_bytes(text, b"E"):  # R gives an exponent only to times that are round.
                self._count(raw, _TIME, "precise", matching(text, r"^\d+$"))
        if settings.time_format:
            return
        if self.counts[_TIME, "short date"] == self.counts[_TIME, "given"]:  # One other time settles it.
            self._count(raw, _TIME, "short date", dates.is_short_date(text))
        self._count(raw, _TIME, "given", as_mask(text.is_valid()))
        self._count(raw, _TIME, "compact", dates.is_compact(text))
        if found := dates.read_dates(text):
            self._count(raw, _TIME, "day first", found.only_day_first)
            self._count(raw, _TIME, "month first", found.only_month_first)
            self._count(raw, _TIME, "ambiguous", found.ambiguous)

    def _observe_users(self, raw: Raw) -> None:
        ids = as_text(raw.columns["user_id"])
        is_null = as_mask(pc.is_in(ids, pa.array([R_NULL, *NO_USER])))
        self._count(raw, "user_id", R_NULL, as_mask(pc.equal(ids, R_NULL)))
        if not self.counts["user_id", "word"]:  # One is enough.
            self._count(raw, "user_id", "word", matching(ids, r"^\D+$") & ~is_null)

    def _count(self, raw: Raw, key: str, kind: Marks | str, rows: np.ndarray) -> None:
        if rows.any():
            first = int(rows.argmax())
            self.counts[key, kind] += int(rows.sum())
            example = Example(raw.path, int(raw.lines[first]), str(raw.columns[key][first])[:100])
            self.examples.setdefault((key, kind), example)

    @property
    def day_first(self) -> bool | None:
        """None if the dates show neither order, or both."""
        shown = [order for order in ("day first", "month first") if self.counts[_TIME, order]]
        return shown == ["day first"] if len(shown) == 1 else None

    @property
    def has_decimal_commas(self) -> bool:
        return self._marks_shown(self._number_columns()) == {","}

    def spelling(self, settings: TableSettings, habits: Habits) -> Spelling:
        counts = self.counts
        shows_an_order = counts[_TIME, "day first"] or counts[_TIME, "month first"]
        day_first = self.day_first if shows_an_order else habits.day_first
        times = counts[_TIME, "given"]
        is_compact = counts[_TIME, "compact"] > _NEARLY_ALL * times
        marks = {key: self._decimal_mark(key, settings, habits) for key in sorted({key for key, _ in counts})}
        return Spelling(
            whole_ids=habits.whole_ids,
            day_first=day_first if counts[_TIME, "ambiguous"] else None,
            compact_times=is_compact and not habits.counts_seconds,
            short_dates=habits.whole_ids and not is_compact and counts[_TIME, "short date"] == times >= _TELLING_DATES,
            rounded_times=bool(counts[_TIME, "rounded"]) and not counts[_TIME, "precise"],
            r_nulls=bool(counts["user_id", R_NULL]) and not counts["user_id", "word"],
            decimals=tuple((key, mark) for key, mark in marks.items() if self._needs_mending(key, mark)),
        )

    def refuse_doubtful_numbers(self, spelling: Spelling, settings: TableSettings) -> None:
        """Rejecting them would leave out just the large numbers."""
        for key, mark in spelling.decimals:
            kinds = [Marks.POINT_OR_THOUSANDS, Marks.COMMA_OR_THOUSANDS] if mark is None else []
            fix = 'which may mark decimals or thousands; set table.decimal to "." or ","'
            if settings.decimal == "," and self.delimiter:
                kinds, fix = [Marks.POINT, Marks.GROUPED_POINT], 'but table.decimal is ","'
            doubtful = [self.examples[key, kind] for kind in kinds if self.counts[key, kind]]
            if doubtful:
                path, line, text = min(doubtful)
                raise BanditError(f"{path}: line {line} has the number {text} in '{_name(key, settings)}', {fix}")

    def notices(self, spelling: Spelling, settings: TableSettings) -> Iterator[Notice]:
        """What was read by more than its own column."""
        if spelling.compact_times:
            yield Notice(Code.COMPACT_TIMES, "", self.counts[_TIME, "compact"])
        if spelling.day_first is not None and self.day_first is None:
            first = "day" if spelling.day_first else "month"
            yield Notice.of(Code.DATE_ORDER, "", self.counts[_TIME, "ambiguous"], first=first)
        for key, mark in spelling.decimals:
            doubtful = self.counts[key, Marks.POINT_OR_THOUSANDS] + self.counts[key, Marks.COMMA_OR_THOUSANDS]
            if mark and doubtful and not settings.decimal and self._marks_shown([key]) != {mark}:
                yield Notice.of(Code.NUMBER_MARKS, _name(key, settings), doubtful, mark=mark)
        for key, kind in list(self.counts):
            if kind == "later slot" and self.counts[key, kind] and self._looks_like_a_position(key):
                yield Notice(Code.UNUSED_POSITION, key.removeprefix(HINT))

    def _looks_like_a_position(self, key: str) -> bool:
        return (
            bool(self.counts[key, "first slot"]) and self.counts[key, "slot"] > _NEARLY_ALL * self.counts[key, "given"]
        )

    def _needs_mending(self, key: str, mark: str | None) -> bool:
        """Whether this is a column of numbers, some of which cannot be read as they stand."""
        if key.startswith(FEATURE) and not self._is_mostly_numbers(key):
            return False
        kinds = _UNREADABLE if mark == "." else (*_UNREADABLE, Marks.POINT_OR_THOUSANDS, Marks.POINT)
        return any(self.counts[key, kind] for kind in kinds)

    def _decimal_mark(self, key: str, settings: TableSettings, habits: Habits) -> str | None:
        """By the setting, the column, the file's other columns, the log's other files, or custom: the first to tell."""
        own = self._marks_shown([key])
        is_csv = self.delimiter is not None
        if settings.decimal and (is_csv or own != {"."}):  # In JSON, numbers have a point whatever the setting.
            return settings.decimal
        in_others = self._marks_shown([other for other in self._number_columns() if other != key])
        if own == {","} and in_others != {","} and self._has_stray_commas(key):
            return "."
        if own:
            return own.pop() if len(own) == 1 else None
        if len(in_others) == 1:
            return in_others.pop()
        if habits.decimal_comma and not in_others:
            return ","
        return None if self.delimiter == ";" or self.counts[key, Marks.COMMA_OR_THOUSANDS] else "."

    def _has_stray_commas(self, key: str) -> bool:
        """Among numbers that all have three decimals, in a kind of file where decimal commas are rare."""
        is_rare = self.counts[key, Marks.COMMA] < _STRAY_SHARE * self.counts[key, Marks.POINT_OR_THOUSANDS]
        return is_rare and self.delimiter in (None, ",") and not self.counts[key, Marks.WHOLE]

    def _number_columns(self) -> list[str]:
        return [key for key in {key for key, _ in self.counts} if self._is_mostly_numbers(key)]

    def _is_mostly_numbers(self, key: str) -> bool:
        return 2 * self.counts[key, Marks.TEXT] < sum(self.counts[key, kind] for kind in Marks)

    def _marks_shown(self, keys: list[str]) -> set[str]:
        """The decimal marks that these columns have, apart from a stray one."""
        telling = {".": [Marks.POINT, Marks.GROUPED_POINT], ",": [Marks.COMMA]}
        votes = {mark: sum(self.counts[key, kind] for key in keys for kind in telling[mark]) for mark in telling}
        return {mark for mark, count in votes.items() if count > _STRAY_SHARE * max(votes.values())}


def has_time_type(raw: Raw) -> bool:
    kind = raw.columns[_TIME].type
    return pa.types.is_temporal(kind) or pa.types.is_nested(kind)


def _name(key: str, settings: TableSettings) -> str:
    if key.startswith((FEATURE, OUTCOME)):
        return key.partition(":")[2]
    return getattr(settings, key) or key
