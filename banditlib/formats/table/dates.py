"""Times that are neither ISO 8601 nor counted from 1970. dateutil reads them, and they are respelt as ISO 8601."""

import re
from datetime import UTC, datetime
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from banditlib.core.times import MICROSECONDS
from banditlib.formats.table.values import (
    ISO_TYPES,
    NO_TIME,
    as_mask,
    as_numbers,
    as_text,
    as_times,
    cast_whole,
    contains_bytes,
    matching,
)

_USUAL = (
    r"^\s*([-+]?[\d]*\.?\d*([eE][-+]?\d+)?|\d{4}[-/]\d\d?[-/]\d\d?([ T][\d:]+(\.\d*)? ?(Z|UTC|GMT|[-+][\d:]+)?)?)\s*$"
)
_LONGEST = 100
# Rewritings after which dateutil can read what Apache, SAS, JavaScript, Go, Java and file names make of a time.
_TIDYINGS = (
    (r"([A-Za-z]{3}/?\d{4}):(\d\d:)", r"\1 \2"),
    (r"(\d|Z)(?: \([^)]*\)|\[[^\]]*\])$", r"\1"),
    (r"([-+]\d\d:?\d\d) [A-Z]{3,5}$", r"\1"),
    (r"^(\d{4}-\d\d-\d\d)[-_ T](\d\d)[-.](\d\d)[-.](\d\d)", r"\1 \2:\3:\4"),
    (r"^(\d{4}-\d\d-\d\d)[-_](\d\d)[-.](\d\d)$", r"\1 \2:\3"),
)
_CLOCK = r"^(?P<hour>[^:]*\d):(?P<minute>[0-5]\d)(?::(?P<second>[0-5]\d(?:[.,]\d+)?))?(?P<rest>.*)$"
_IN_FIGURES = re.compile(r"(?<![\d:/.-])(\d\d?)[-/. ]+(\d\d?)[-/. ]+(\d{4}|\d\d)(?![\d:])")
_YEAR_FIRST = re.compile(r"\D*\d{4}")
_HOPELESS = 200  # A column that starts with so many different texts that are no dates holds something else.

_COMPACT_DATE = r"^(?P<date>(?:19|20)\d\d(?:0[1-9]|1[0-2])(?:0[1-9]|[12]\d|3[01]))"
_COMPACT_CLOCK = r"(?:(?P<hour>[01]\d|2[0-3])(?:(?P<minute>[0-5]\d)(?:(?P<second>[0-5]\d)\.?(?P<part>\d{3,9})?)?)?)?"
_COMPACT = rf"{_COMPACT_DATE}[T_ -]?{_COMPACT_CLOCK}(?:Z|\.0)?$"
_MONTH_AND_DAY = r"(?:0[1-9]|1[0-2])(?:0[1-9]|[12]\d|3[01])"
_HOUR_AND_MINUTE = r"(?:[01]\d|2[0-3])[0-5]\d"
# With a year of two digits, or with the year last. Ten digits that start with 1 count seconds up to the present.
_SHORT_DATES = (
    rf"\d\d{_MONTH_AND_DAY}(?:[01]\d|2[0-3]|{_HOUR_AND_MINUTE}[0-5]\d)",
    rf"[2-9]\d{_MONTH_AND_DAY}{_HOUR_AND_MINUTE}",
    r"[0-3]\d[0-3]\d20[0-4]\d",
)
_SCIENTIFIC = r"^\d(?:[.,](?P<decimals>\d+))?[eE]\+?(?P<exponent>\d\d?)$"
_SPREADSHEET_DECIMALS = 6


class Dates(NamedTuple):
    """The time of each text, or NO_TIME, with the day before the month and with the month before the day."""

    day_first: np.ndarray
    month_first: np.ndarray

    @property
    def only_day_first(self) -> np.ndarray:
        return (self.day_first != NO_TIME) & (self.month_first == NO_TIME)

    @property
    def only_month_first(self) -> np.ndarray:
        return (self.day_first == NO_TIME) & (self.month_first != NO_TIME)

    @property
    def ambiguous(self) -> np.ndarray:
        return (self.day_first != NO_TIME) & (self.month_first != NO_TIME) & (self.day_first != self.month_first)


def read_dates(text: pa.Array) -> Dates | None:
    """None if all are written in the usual ways.

    Minutes and seconds are added afterwards, so dateutil reads each hour once and not each row.
    """
    if cast_whole(text, pa.float64(), *ISO_TYPES) is not None:
        return None
    unusual = np.flatnonzero(~matching(text, _USUAL) & as_mask(pc.less_equal(pc.binary_length(text), _LONGEST)))
    if not len(unusual):
        return None
    written = text.take(unusual)
    for pattern, replacement in _TIDYINGS:
        written = pc.replace_substring_regex(written, pattern, replacement)
    clock = pc.extract_regex(written, _CLOCK)
    hour, minute, second, rest = clock.flatten()
    on_the_hour = pc.coalesce(pc.binary_join_element_wise(hour, ":00", rest, ""), written).dictionary_encode()
    minutes = np.nan_to_num(as_numbers(minute))
    seconds = np.nan_to_num(as_numbers(pc.replace_substring(second, ",", ".")))
    past_the_hour = np.rint((60 * minutes + seconds) * MICROSECONDS).astype(np.int64)

    readings = np.full((2, len(text)), NO_TIME)
    hours = _read_each(on_the_hour.dictionary.to_pylist())[on_the_hour.indices.to_numpy()].T
    readings[:, unusual] = np.where(hours == NO_TIME, NO_TIME, hours + past_the_hour)
    return Dates(*readings)


def with_times(text: pa.Array, times: np.ndarray) -> pa.Array:
    """ISO 8601 wherever there is a time."""
    spelt = pa.array(times, pa.timestamp("us"), mask=times == NO_TIME).cast(pa.string())
    return pc.coalesce(spelt, text)


def is_compact(text: pa.Array) -> np.ndarray:
    """Such as 20240301 and 2024030112, which may also count from 1970."""
    return matching(text, _COMPACT)


def may_be_compact(column: pa.Array) -> bool:
    """False for numbers of which none begins as a year does. That is far quicker to tell than `is_compact`."""
    if column.type not in (pa.float64(), pa.int64()):
        return True
    numbers = as_numbers(column)
    numbers = numbers[np.isfinite(numbers) & (numbers > 0)]
    if not len(numbers):
        return False
    lowest, highest = np.floor(np.log10([numbers.min(), numbers.max()]))
    units = 10.0 ** np.arange(lowest, highest + 1)
    return any(((numbers > 1.89 * unit) & (numbers < 2.11 * unit)).any() for unit in units.tolist())


def is_short_date(text: pa.Array) -> np.ndarray:
    """Such as 2403011230 and 01032024, which do not show their order."""
    return matching(text, f"^(?:{'|'.join(_SHORT_DATES)})$")


def compact_times(text: pa.Array) -> np.ndarray:
    """NO_TIME for a text that is not compact."""
    date, hour, minute, second, part = pc.extract_regex(text, _COMPACT).flatten()
    dashed = pc.replace_substring_regex(date, r"(\d{4})(\d\d)(\d\d)", r"\1-\2-\3")
    clock = pc.binary_join_element_wise(*(pc.utf8_rpad(field, 2, "0") for field in (hour, minute, second)), ":")
    return as_times(pc.binary_join_element_wise(dashed, "T", clock, ".", pc.utf8_rpad(part, 6, "0"), ""), None)


def scientific(text: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """Which times of our era have an exponent and as few digits as a spreadsheet keeps, and which have more."""
    if not contains_bytes(text, b"e", b"E"):
        return np.zeros(len(text), bool), np.zeros(len(text), bool)
    decimals, exponent = pc.extract_regex(text, _SCIENTIFIC).flatten()
    is_large = as_numbers(as_text(exponent)) >= 9
    is_short = as_mask(pc.less_equal(pc.binary_length(decimals), _SPREADSHEET_DECIMALS))
    return is_large & is_short, is_large & ~is_short


def _read_each(texts: list[str]) -> np.ndarray:
    times = np.full((len(texts), 2), NO_TIME)
    for place, text in enumerate(texts):
        if place == _HOPELESS and (times == NO_TIME).all():
            break
        times[place] = _both_readings(text)
    return times


@lru_cache(2**16)
def _both_readings(text: str) -> tuple[int, int]:
    figures = _IN_FIGURES.search(text)
    if figures is None or _YEAR_FIRST.match(text):
        time = _read(text, day_first=False)
        return time, time
    first, second, year = figures.groups()
    # Given a month above 12, dateutil would try the other order.
    day_first = _read(text, day_first=True) if int(second) <= 12 else NO_TIME
    month_first = _read(text, day_first=False) if int(first) <= 12 else NO_TIME
    if len(year) == 2 and month_first == NO_TIME:  # 13/03/24 may be of the year 2013.
        return NO_TIME, NO_TIME
    return day_first, month_first


def _read(text: str, day_first: bool) -> int:
    from dateutil.parser import parse  # Usual times do without its import.

    text = re.sub(r"(GMT|UTC)(?=[-+]\d)", "", text)  # dateutil would turn the offset's sign around, as POSIX does.
    try:
        # What a text leaves out is taken from the default, so two defaults agree only on a whole date.
        times = {
            parse(text, default=default, dayfirst=day_first, tzinfos=_known_offset)
            for default in (datetime(2000, 1, 1), datetime(2004, 3, 3))
        }
        (time,) = times
        return round(time.replace(tzinfo=time.tzinfo or UTC).timestamp()) * MICROSECONDS
    except (ValueError, OverflowError):
        return NO_TIME


def _known_offset(zone: str | None, offset: int | None) -> int | None:
    if zone and offset is None:
        raise ValueError(f"{zone} is the name of more than one time zone")
    return offset
