"""Forgetting by event time. docs/reference/forgetting.md gives the rules.

Time passes in steps of 1/32 of the half-life. A record's `clock` is the middle of the step that it has faded to, or 0
before its first, and its `evidence` is the faded count of its updates.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from banditlib.compiled.jit import Record, kernel
from banditlib.core.events import Items
from banditlib.core.times import HOUR
from banditlib.learning.origin import Origin
from banditlib.learning.plan import Segment
from banditlib.policies.base import Policy

# `specialise` binds these names to one policy's kernels.
forget_user = Policy.forget_user
forget_item = Policy.forget_item
forget_shared = Policy.forget_shared

STEPS_PER_HALF_LIFE = 32
_PIECES_PER_HALF_LIFE, _MOST_PIECES = 8, 4_096
_ENOUGH_EVENTS = 64  # In a piece, so that a few wrong clocks are not its median.
# Less than this is dropped. Otherwise a retired item would be rewritten for ever, and its sums would turn denormal.
_LEAST_EVIDENCE = 1e-9


def middle_time(times: Sequence[float] | np.ndarray) -> float:
    """The lower median, which a few wrong clocks cannot move. NaN if there are no times."""
    if len(times) == 0:
        return math.nan
    middle = (len(times) - 1) // 2
    return float(np.partition(times, middle)[middle])


def clock_at(time: float, half_life_hours: float) -> float:
    step = half_life_hours * HOUR / STEPS_PER_HALF_LIFE
    return (math.floor(time / step) + 0.5) * step


class Forgetting:
    def __init__(self, origin: Origin, half_life_hours: float, items: Items | None = None) -> None:
        """Only fading items needs `items`."""
        self._settings = origin.settings
        self._half_life_hours = half_life_hours
        self._half_life = half_life_hours * HOUR
        self._starts = None if items is None else origin.items(items)
        self._fade_users = origin.compile(fade_users)
        self._fade_items = origin.compile(fade_items)

    def replace_starts(self, rows: np.ndarray, starts: np.ndarray) -> None:
        assert self._starts is not None
        self._starts[rows] = starts

    def clock_at(self, time: float) -> float:
        return clock_at(time, self._half_life_hours)

    def steps_within(self, segment: Segment, window: int) -> list[int]:
        """Nothing fades between two merges. So these positions cut a segment into short times."""
        pieces = math.ceil((segment.last_time - segment.first_time) / self._half_life * _PIECES_PER_HALF_LIFE)
        least_events = min(max(segment.events // 32, 1), _ENOUGH_EVENTS)
        pieces = min(pieces, segment.events // least_events, _MOST_PIECES)
        if pieces * window <= segment.events:
            return []
        return [segment.events * piece // pieces for piece in range(1, pieces)]

    def kept_since(self, times: np.ndarray, clock: float) -> np.ndarray:
        """The share that is left of what was learnt at these times."""
        return np.asarray(2.0 ** (np.minimum(times - clock, 0.0) / self._half_life))

    def fade_users(self, users: np.ndarray, rows: np.ndarray, clock: float) -> None:
        self._fade_users(self._settings, users, rows, clock, self._half_life)

    def fade_items(self, shared: np.ndarray, items: np.ndarray, clock: float) -> np.ndarray:
        """Fade the sums of all items and of the shared record, and return the rows of the items that changed."""
        faded = np.zeros(len(items), np.bool_)
        self._fade_items(self._settings, shared, items, self._starts, clock, self._half_life, faded)
        return np.flatnonzero(faded)


def fade_users(settings_rows: Any, users: Any, rows: Any, clock: float, half_life: float) -> None:
    for row in rows:
        user = users[row]
        keep = _advance(user, clock, half_life)
        if keep < 1.0 and user.evidence > 0.0:
            user_keep = _fade_evidence(user, keep)
            forget_user(settings_rows[0], user, user_keep)


def fade_items(
    settings_rows: Any, shared_rows: Any, items: Any, starts: Any, clock: float, half_life: float, faded: Any
) -> None:
    settings, shared = settings_rows[0], shared_rows[0]
    keep = _advance(shared, clock, half_life)
    if keep < 1.0 and shared.evidence > 0.0:
        shared_keep = _fade_evidence(shared, keep)
        forget_shared(settings, shared, shared_keep)
        for row in range(len(items)):
            item = items[row]
            if item.evidence > 0.0:
                item_keep = _fade_evidence(item, keep)
                forget_item(settings, item, starts[row], item_keep)
                faded[row] = True


@kernel
def _advance(record: Record, clock: float, half_life: float) -> float:
    """Move the record's clock forward, never back, and return the share of its past to keep."""
    before = record.clock
    if before == 0.0 or clock > before:
        record.clock = clock
    if before != 0.0 and clock > before:
        return 2.0 ** ((before - clock) / half_life)
    return 1.0


@kernel
def _fade_evidence(record: Record, keep: float) -> float:
    keep = keep if record.evidence * keep >= _LEAST_EVIDENCE else 0.0
    record.evidence *= keep
    return keep
