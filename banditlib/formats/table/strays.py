"""Finding the few times that lie far from all others, as a wrong clock's do.

One such time would become the log's end, and no later file could follow it. Days count from 1970.
"""

from collections import Counter
from typing import NamedTuple

import numpy as np

from banditlib.core.times import DAY

FAR_FUTURE = "the timestamp is far in the future of the other rows"
FAR_PAST = "the timestamp is far in the past of the other rows"

_FEW = 0.01
_TELLING_ROWS = 20
_NEARLY_A_YEAR = 300
_SPANS = 10
_MONTH = 30
UNSET_CLOCK_DAYS = 7_300  # Twenty years.


class Period(NamedTuple):
    """Microseconds since 1970. The times of a source from `start` up to `stop` are believed."""

    start: int
    stop: int


class _Gaps(NamedTuple):
    """Each lies between a day and the next that has rows."""

    before: np.ndarray  # Those two days.
    after: np.ndarray
    rows_before: np.ndarray  # All rows on each side.
    rows_after: np.ndarray

    @property
    def days(self) -> np.ndarray:
        return self.after - self.before


def believable_period(rows_by_day: Counter[int], today: int, whole_log: Counter[int] | None = None) -> Period | None:
    """None if a source has no stray time. `whole_log` has its rows and those of all other sources."""
    if not rows_by_day:
        return None
    gaps = _gaps(rows_by_day)
    # An unset clock says 1970 or 1900. Any later time may be true, and keeps no file out.
    starts = gaps.after[(gaps.days > UNSET_CLOCK_DAYS) & (gaps.rows_before < gaps.rows_after)]
    ends = [*_before_stragglers(gaps, rows_by_day), *_before_the_future(gaps, today)]
    ends += _before_the_future(_gaps(whole_log or rows_by_day), today).tolist()

    first_day = int(starts.max(initial=min(rows_by_day)))
    last_day = int(min([*ends, max(rows_by_day)]))
    if (first_day, last_day) == (min(rows_by_day), max(rows_by_day)):
        return None
    return Period(first_day * DAY, (last_day + 1) * DAY)


def _gaps(rows_by_day: Counter[int]) -> _Gaps:
    days = np.array(sorted(rows_by_day))
    rows_before = np.cumsum([rows_by_day[day] for day in days])[:-1]
    return _Gaps(days[:-1], days[1:], rows_before, rows_by_day.total() - rows_before)


def _before_stragglers(gaps: _Gaps, rows_by_day: Counter[int]) -> np.ndarray:
    """The days after which only a few rows come, and far later than the bulk lasted."""
    total = rows_by_day.total()
    few = max(1, _FEW * total) if total >= _TELLING_ROWS else 0
    few_before, few_after = gaps.rows_before <= few, gaps.rows_after <= few
    span_of_bulk = gaps.days[~few_before & ~few_after].sum()
    return gaps.before[few_after & (gaps.days > max(_NEARLY_A_YEAR, _SPANS * span_of_bulk))]


def _before_the_future(gaps: _Gaps, today: int) -> np.ndarray:
    """A log that lies mostly in the future is a simulation."""
    leaves_the_present = (gaps.days > _MONTH) & (gaps.before <= today + 1) & (gaps.after > today + 1)
    return gaps.before[leaves_the_present & (gaps.rows_after < gaps.rows_before)]
