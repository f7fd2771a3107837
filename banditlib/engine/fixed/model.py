"""A fixed policy that is given as a model: a function of a frame, or a fitted estimator."""

import threading
from collections.abc import Iterator
from typing import Any

import numpy as np

from banditlib.core.errors import BanditError, first_line
from banditlib.core.events import Events, select_pools
from banditlib.core.fixed_faults import Flaw
from banditlib.engine.fixed.frames import FrameLayout, Frames
from banditlib.engine.fixed.given import Given, by_scores
from banditlib.engine.loop import NO_CHOICE
from banditlib.readers.table.values import offsets_of

_FRAME_VALUES = 2**22
_FRAME_ROWS = 2**17

_one_call_at_a_time = threading.Lock()  # The embedded engine has threads, for which a user's code may not be written.


def by_model(label: str, model: Any, layout: FrameLayout, events: Events, slots: np.ndarray) -> Given:
    """All candidates of an event are in one frame, one after another."""
    frames = Frames(layout, events)
    given = Given(np.zeros(len(events)), np.full(len(events), NO_CHOICE, np.int32), np.zeros(len(events), np.int8))
    given.flaw[frames.unreadable] = Flaw.UNREADABLE_INPUT
    readable = np.flatnonzero(~frames.unreadable)
    sizes = np.diff(events.pool_offsets)[events.pool[readable]]
    for batch in _batches(offsets_of(sizes), min(_FRAME_ROWS, _FRAME_VALUES // len(layout.columns))):
        rows = readable[batch]
        offsets, entries = select_pools(events.pool_offsets, events.pool[rows])
        scores = _scores(label, model, frames.of(np.repeat(rows, sizes[batch]), events.pool_items[entries]))
        for column, values in zip(given, by_scores(offsets, scores, events.shown[rows], slots[rows]), strict=True):
            column[rows] = values
    return given


def _batches(offsets: np.ndarray, most_entries: int) -> Iterator[np.ndarray]:
    first = 0
    while first < len(offsets) - 1:
        stop = max(int(np.searchsorted(offsets, offsets[first] + most_entries, "right")) - 1, first + 1)
        yield np.arange(first, stop)
        first = stop


def _scores(label: str, model: Any, frame: Any) -> np.ndarray:
    count, index, columns = len(frame), frame.index, list(frame.columns)  # The model may change the frame.
    try:
        with _one_call_at_a_time:
            returned = model(frame) if callable(model) else _predictions(model, frame)
    except Exception as error:
        raise BanditError(
            f"the model of {label} failed with {type(error).__name__}: {first_line(error)}. It is called with one "
            f"pandas frame, which has a row for each event and candidate, and the columns {', '.join(columns)}"
        ) from error
    if hasattr(returned, "sort_index") and returned.index.sort_values().equals(index):
        returned = returned.sort_index()  # As pandas itself would align it.
    try:
        scores = np.asarray(returned, np.float64)
    except (TypeError, ValueError) as error:
        raise BanditError(f"the model of {label} must return numbers: {first_line(error)}") from None
    if scores.shape not in ((count,), (count, 1)):
        raise BanditError(
            f"the model of {label} must return one score for each of the frame's {count:,} rows, "
            f"and returned the shape {scores.shape}"
        )
    return scores.reshape(count)


def _predictions(estimator: Any, frame: Any) -> Any:
    """A classifier's score is its probability of the higher of two classes."""
    if not hasattr(estimator, "predict_proba"):
        return estimator.predict(frame)
    probabilities = np.asarray(estimator.predict_proba(frame))
    return probabilities[:, 1] if probabilities.shape[1:] == (2,) else probabilities
