"""Ways to divide events by what was known before the item was chosen. A logging policy may have gone by any of them."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow.compute as pc

from banditlib.compiled.draws import text_keys, uniforms
from banditlib.core.encoding import Encoding, Span
from banditlib.core.events import ANONYMOUS, Events
from banditlib.core.extras import POSITION

_SAMPLED_CANDIDATES = 2**20
_LEAST_SAMPLE = 256  # Events.
_BINS = 8
_EVENTS_OF_A_MOMENT = 256
_MOST_FEATURES = 64
_OF_A_LIST = 4  # The numbers whose signs stand for it.


class Division(NamedTuple):
    by: str  # "item" for no division at all, "time", "user", "feature" or "features".
    name: str  # Of the feature.
    keys: np.ndarray  # One for each event. Equal keys make a group.


def sampled_rows(events: Events, encoding: Encoding) -> np.ndarray:
    """Whole users, in order of time. Rows of one time are shuffled, since an export may have sorted them by item."""
    draws = uniforms(events.position, 1)[:, 0]
    wanted = max(_SAMPLED_CANDIDATES / np.diff(events.pool_offsets)[events.pool].mean(), _LEAST_SAMPLE)
    rows = np.arange(len(events))
    if wanted < len(events):
        turns = draws
        if encoding.centres is None:
            turns = np.where(_is_anonymous(events), draws, uniforms(text_keys(events.user_ids), 1)[events.user, 0])
        rows = np.sort(np.argpartition(turns, int(wanted))[: int(wanted)])
    if events.weights is not None:  # Which rows were kept may have depended on their items.
        weights = events.weights[rows]
        rows = rows[uniforms(events.position[rows], 2)[:, 1] * weights.max() <= weights]
    has_ties = (np.diff(events.time[rows]) <= 0).any()
    return rows[np.lexsort((draws[rows], events.time[rows]))] if has_ties else rows


def divisions(events: Events, encoding: Encoding, rows: np.ndarray) -> list[Division]:
    """Of these rows, which are in order of time. In a carousel each is also divided by position."""
    slots = events.extras[POSITION].to_numpy()[rows] % 64 if POSITION in events.extras else 0
    return [one._replace(keys=one.keys.astype(np.int64) * 64 + slots) for one in _divisions(events, encoding, rows)]


def _divisions(events: Events, encoding: Encoding, rows: np.ndarray) -> Iterator[Division]:
    times = events.time[rows]
    yield Division("item", "", np.zeros(len(rows)))
    moments = np.arange(len(rows)) // _EVENTS_OF_A_MOMENT
    yield Division("time", "", moments[np.searchsorted(times, times)])
    if encoding.centres is None:
        yield Division("user", "", events.user[rows])

    context = events.context[rows]
    spans = [span for span in encoding.spans() if span.side == "user" and span.stop > span.start]
    features = [Division("feature", span.name, _feature_keys(context, span)) for span in spans[:_MOST_FEATURES]]
    yield from features
    if features and encoding.centres is not None:
        yield Division("features", "", events.user[rows])
    elif len(features) > 1:
        together = np.zeros(len(rows), np.int64)
        for one in features:
            together = together * 1_000_003 + one.keys
        yield Division("features", "", together)


def _is_anonymous(events: Events) -> np.ndarray:
    return np.asarray(events.user == pc.index(events.user_ids, ANONYMOUS).as_py())


def _feature_keys(context: np.ndarray, span: Span) -> np.ndarray:
    values = context[:, span.start : span.stop]
    if span.categories:
        return np.where(values.any(axis=1), 1 + values.argmax(axis=1), 0)
    if values.shape[1] > 1:
        return np.packbits(values[:, :_OF_A_LIST] > 0, axis=1)[:, 0]
    some = np.sort(values[:: len(values) // 1_024 + 1, 0])
    edges = np.unique(some[np.arange(1, _BINS) * len(some) // _BINS])
    return np.searchsorted(edges, values[:, 0]) + np.searchsorted(edges, values[:, 0], "right") * (
        len(edges) < _BINS - 1
    )
