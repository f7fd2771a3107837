"""Respelling the values of an export, so that the checks of `rows` meet only plain ones."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from banditlib.core.errors import BanditError
from banditlib.core.notices import Code, Notice
from banditlib.core.times import DAY, MICROSECONDS
from banditlib.formats.table import dates, objects
from banditlib.formats.table.coded import as_coded, as_coded_lists
from banditlib.formats.table.columns import FEATURE, HINT, OFFERED, Raw
from banditlib.formats.table.files import Read
from banditlib.formats.table.ids import (
    NO_USER,
    NULLS,
    R_NULL,
    event_id_text,
    lost_digits,
    may_be_floats,
    whole_id,
    whole_ids,
    without,
)
from banditlib.formats.table.number_marks import Marks, marks_of, respelt
from banditlib.formats.table.rows import convert
from banditlib.formats.table.settings import TableSettings
from banditlib.formats.table.spelling import Spelling, has_time_type
from banditlib.formats.table.strays import FAR_FUTURE, FAR_PAST
from banditlib.formats.table.values import (
    NO_TIME,
    Fault,
    as_numbers,
    as_text,
    as_times,
    is_text,
    matching,
    with_entries,
)

_PROPENSITY_SLACK = 1e-3
_EXACT_FLOAT32 = 2**24
_RECENT = 20 * 365 * DAY
_LOST_TIME = "the timestamp was rounded as a number, and digits were lost; export it again, as text"


def mended(read: Read, settings: TableSettings, spelling: Spelling) -> Read:
    for record in read:
        yield from mend(record, settings, spelling) if isinstance(record, Raw) else [record]


def mend(raw: Raw, settings: TableSettings, spelling: Spelling) -> Iterator[Raw | Notice]:
    """Notices, and last the rows. Those that are beyond mending get a fault."""
    asked = _as_asked(raw, settings)
    if "candidates" in asked.columns:
        yield from _take_objects_apart(asked, settings, is_message=spelling.message_clock is not None)
    mender = _Mender(asked, settings, spelling)
    mender.mend_all()
    yield from (notice for notice in mender.notices if notice.events)
    yield raw._replace(columns=mender.columns, faults=(*raw.faults, *mender.faults))


def _as_asked(raw: Raw, settings: TableSettings) -> Raw:
    """Without the columns that were only looked at, and with row numbers for times if the log has none."""
    columns = {key: column for key, column in raw.columns.items() if not key.startswith(HINT)}
    if not settings.timestamp:
        columns["timestamp"] = pa.array(raw.lines * MICROSECONDS, pa.timestamp("us"))
    return raw._replace(columns=columns)


def _take_objects_apart(raw: Raw, settings: TableSettings, is_message: bool) -> list[Notice]:
    """A feature that has a column of its own keeps that."""
    lacking = [name for name in settings.candidate_features if OFFERED + name not in raw.columns]
    lists = objects.lists_by_key(raw.columns["candidates"])
    if lists is not None:
        columns, notices = objects.as_columns(lists, lacking, len(raw.lines))
        own = {OFFERED + name: raw.columns.pop(OFFERED + name, None) for name in settings.candidate_features}
        raw.columns.update(own | columns)  # In the order of the settings.
        return notices
    if lacking and not is_message:
        raise BanditError(
            f"{raw.path} has no column '{lacking[0]}' (table.candidate_features sets the name), "
            "and its candidates are not objects that could hold it"
        )
    return []


class _Mender:
    def __init__(self, raw: Raw, settings: TableSettings, spelling: Spelling) -> None:
        self.columns = dict(raw.columns)
        self.faults: list[Fault] = []
        self.notices: list[Notice] = []
        self._raw = raw
        self._settings = settings
        self._spelling = spelling

    def mend_all(self) -> None:
        for key, mark in self._spelling.decimals:
            if key in self.columns and is_text(self.columns[key]):
                self._mend_numbers(key, mark)
        steps = {
            "timestamp": self._mend_times,
            "event_id": self._mend_event_ids,
            "user_id": self._mend_users,
            "item_id": self._mend_items,
            "candidates": self._mend_candidates,
            "propensity": self._mend_propensities,
        }
        for key, column in self._raw.columns.items():
            if key in steps:
                steps[key]()
            elif key.startswith(FEATURE) and is_text(column):
                self.columns[key] = without(as_text(self.columns[key]), NULLS)

    def _reject(self, rows: np.ndarray, reason: str, key: str) -> None:
        if rows.any():
            self.faults.append(Fault(rows, reason, self._raw.columns[key]))

    def _mend_numbers(self, key: str, mark: str | None) -> None:
        text = pc.utf8_trim_whitespace(as_text(self.columns[key]))
        marks = marks_of(text)
        doubtful = marks == Marks.COMMA_OR_THOUSANDS
        if mark is not None:  # Otherwise 1.200 stands as it is. A table in which that is in doubt has been refused.
            doubtful |= marks == Marks.POINT_OR_THOUSANDS
        with_point = (marks == Marks.GROUPED) | (marks == Marks.GROUPED_POINT)
        with_comma = (marks == Marks.COMMA) & (self._settings.decimal != ".")
        text = respelt(text, with_point | (doubtful & (mark == ".")), ".")
        self.columns[key] = respelt(text, with_comma | (doubtful & (mark == ",")), ",")
        self._reject(doubtful & (mark is None), "a number may mark decimals or thousands; set table.decimal", key)

    def _mend_times(self) -> None:
        if self.columns["timestamp"].type == pa.float32():
            self._reject(np.abs(as_numbers(self.columns["timestamp"])) > _EXACT_FLOAT32, _LOST_TIME, "timestamp")
        if not has_time_type(self._raw):
            if self._spelling.rounded_times and is_text(self._raw.columns["timestamp"]):
                rounded, _ = dates.scientific(as_text(self._raw.columns["timestamp"]))
                self._reject(rounded, _LOST_TIME, "timestamp")
            if not self._settings.time_format:
                self._mend_lone_compact_times()
                self._mend_dates()
        period = self._spelling.period
        if period is not None:
            times = as_times(self.columns["timestamp"], self._settings.time_format)
            self._reject(times >= period.stop, FAR_FUTURE, "timestamp")
            too_early = (times < period.start) & (times != NO_TIME)
            self._reject(too_early, FAR_PAST, "timestamp")

    def _mend_lone_compact_times(self) -> None:
        """A message's 2024030112 is a date, unless counting from 1970 makes it a recent time."""
        now = self._spelling.message_clock
        if now is None or not dates.may_be_compact(self.columns["timestamp"]):
            return
        text = as_text(self.columns["timestamp"])
        is_compact = dates.is_compact(text)
        if is_compact.any():
            counted = as_times(text, None)
            is_date = is_compact & ((counted > now) | (counted < now - _RECENT))
            self.notices.append(Notice(Code.COMPACT_TIMES, "", int(is_date.sum())))
            self.columns["timestamp"] = dates.with_times(text, np.where(is_date, dates.compact_times(text), NO_TIME))

    def _mend_dates(self) -> None:
        column = self.columns["timestamp"]
        if self._spelling.short_dates:
            doubt = "the timestamp looks like a date in an unknown order; set table.time_format"
            self._reject(dates.is_short_date(as_text(column)), doubt, "timestamp")
        elif self._spelling.compact_times:
            text = as_text(column)
            times = dates.compact_times(text)
            misfits = (times == NO_TIME) & matching(text, r"^\d+$")
            self._reject(misfits, "the timestamp is no date, though the others are written as 20240301", "timestamp")
            self.columns["timestamp"] = dates.with_times(text, times)
        elif is_text(column) and (found := dates.read_dates(as_text(column))):
            day_first = self._spelling.day_first
            takes_day_first = found.only_day_first | (found.ambiguous & bool(day_first))
            times = np.where(takes_day_first, found.day_first, found.month_first)
            doubt = "the timestamp may have the day or the month first; set table.time_format"
            self._reject(found.ambiguous & (day_first is None), doubt, "timestamp")
            self.columns["timestamp"] = dates.with_times(as_text(column), times)

    def _ids(self, key: str, nulls: tuple[str, ...]) -> pa.Array:
        if self.columns[key].type == pa.float32():
            rounded = np.abs(as_numbers(self.columns[key])) > _EXACT_FLOAT32
            self._reject(rounded, f"the {key} was rounded as a number; save it as text", key)
        ids = convert(self._raw, key, as_text)
        if self._spelling.whole_ids:
            ids = whole_ids(ids)
            self._reject(lost_digits(ids), f"the {key} was rounded as a number; save it as text", key)
        return without(ids, nulls)

    def _mend_event_ids(self) -> None:
        if not self._spelling.event_ids:
            del self.columns["event_id"]
            return
        ids = without(whole_ids(event_id_text(self.columns["event_id"])), (*NO_USER, R_NULL))
        rounded = lost_digits(ids)
        self.notices.append(Notice(Code.ROUNDED_EVENT_ID, "", int(rounded.sum())))
        self.columns["event_id"] = pc.if_else(rounded, None, ids) if rounded.any() else ids

    def _mend_users(self) -> None:
        listed = self._settings.anonymous
        nulls = (*NO_USER, *listed, *map(whole_id, listed))
        self.columns["user_id"] = self._ids("user_id", (*nulls, R_NULL) if self._spelling.r_nulls else nulls)

    def _mend_items(self) -> None:
        self.columns["item_id"] = self._ids("item_id", NULLS if self._spelling.whole_ids else ())

    def _mend_candidates(self) -> None:
        column = self.columns["candidates"]
        is_plain_text = column.type == pa.string() and not may_be_floats(column)
        if self._spelling.whole_ids and not is_plain_text:
            lists = convert(self._raw, "candidates", as_coded_lists, self._settings.list_separator)
            self.columns["candidates"] = with_entries(lists, as_coded(lists.flatten(), whole_ids))

    def _mend_propensities(self) -> None:
        column = self.columns["propensity"]
        numbers = convert(self._raw._replace(columns=self.columns), "propensity", as_numbers)
        just_above = (numbers > 1) & (numbers <= 1 + _PROPENSITY_SLACK)
        self.notices.append(Notice(Code.ROUNDED_PROPENSITY, "", int(just_above.sum())))
        if np.isfinite(numbers).all():  # Otherwise a reject needs the text.
            self.columns["propensity"] = pa.array(np.where(just_above, 1.0, numbers))
        elif just_above.any():
            self.columns["propensity"] = pc.if_else(just_above, "1", as_text(column))
