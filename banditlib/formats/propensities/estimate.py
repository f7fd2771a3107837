"""Estimating propensities from what similar visits were shown. Each event is left out of its own estimate."""

import warnings
from typing import Any

import numpy as np

from banditlib.compiled.jit import routine
from banditlib.compiled.lanes import stretch
from banditlib.core.encoding import Encoding
from banditlib.core.errors import BanditError
from banditlib.core.events import Events
from banditlib.formats.propensities.divisions import divisions, sampled_rows

MAX_CANDIDATES = 1_000
_PRIORS = (0.3, 3.0, 30.0)  # Events that were shown uniformly, to be added to each group.
_LEAST_GAIN = 5.0  # In the log-likelihood, for a further division.
_MOST_DIVISIONS = 5
_FOLDS, _FITTED_EVENTS, _FITTED_FEATURES, _PREDICTED_AT_ONCE = 3, 20_000, 256, 8_192
_CONFIDENCES = (0.3, 0.5, 0.7, 0.9)


def estimate_propensities(events: Events, encoding: Encoding) -> np.ndarray:
    """The events are divided again and again, for as long as that foretells the shown items better."""
    if np.diff(events.pool_offsets).max() > MAX_CANDIDATES:
        raise BanditError(f"table.estimate_propensities takes pools of at most {MAX_CANDIDATES:,} candidates")
    every_row, rows = np.arange(len(events)), sampled_rows(events, encoding)
    whole, *ways = (one.keys for one in divisions(events, encoding, every_row))
    ways += _favourites(events)

    def fit(keys: np.ndarray) -> tuple[float, float]:
        return max((np.log(_chances(events, keys, rows, prior)).sum(), prior) for prior in _PRIORS)

    keys, (likelihood, prior) = whole, fit(whole)
    for _ in range(_MOST_DIVISIONS):
        finer = [np.unique(keys, return_inverse=True)[1] * 2**32 + way % (2**32 - 5) for way in ways]
        fits = list(map(fit, finer))
        best = fits.index(max(fits))
        if fits[best][0] < likelihood + _LEAST_GAIN:
            break
        keys, (likelihood, prior) = finer[best], fits[best]
    return _chances(events, keys, every_row, prior)


def _favourites(events: Events) -> list[np.ndarray]:
    """Two more ways to divide: the item that a logistic regression on the other folds expects, and how surely."""
    from sklearn.exceptions import ConvergenceWarning  # It takes a second to import, and most logs do without it.
    from sklearn.linear_model import LogisticRegression
    from threadpoolctl import threadpool_limits

    context, shown = events.context[:, 1 : 1 + _FITTED_FEATURES], events.shown_items
    favourites, confidences = np.zeros((2, len(events)), np.int64)
    folds = np.arange(len(events)) % _FOLDS
    for fold in range(_FOLDS):
        others, own = np.flatnonzero(folds != fold), np.flatnonzero(folds == fold)
        others = others[:: len(others) // _FITTED_EVENTS + 1]
        if not context.size or not 2 <= len(np.unique(shown[others])) <= min(MAX_CANDIDATES, len(others) / 2):
            return []
        with threadpool_limits(1), warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            model = LogisticRegression(max_iter=50).fit(context[others], shown[others])
            for part in np.array_split(own, len(own) // _PREDICTED_AT_ONCE + 1):
                chances = model.predict_proba(context[part])
                favourites[part] = chances.argmax(axis=1)
                confidences[part] = np.searchsorted(_CONFIDENCES, chances.max(axis=1))
    return [favourites, confidences]


def _chances(events: Events, keys: np.ndarray, rows: np.ndarray, prior: float) -> np.ndarray:
    """Of the items that these rows show, going by these rows alone."""
    order = np.argsort(keys[rows], kind="stable")
    ordered = rows[order]
    bounds = np.append(np.flatnonzero(np.diff(keys[ordered], prepend=keys[ordered[0]] - 1)), len(rows))
    arguments = events.pool_offsets, events.pool_items, events.pool[ordered], events.shown[ordered]
    chances = np.empty(len(rows))
    chances[order] = _left_out(bounds, *arguments, len(events.item_ids), prior)
    return chances


@routine
def _left_out(bounds: Any, offsets: Any, items: Any, pools: Any, shown: Any, item_count: int, prior: float) -> Any:
    """A candidate's appeal is how often its group was shown it, over how often uniform choice would have."""
    chances = np.empty(len(pools))
    times_shown, expected = np.zeros(item_count), np.zeros(item_count)
    for group in range(len(bounds) - 1):
        members = range(bounds[group], bounds[group + 1])
        for event in members:
            pool = stretch(items, offsets[pools[event]], offsets[pools[event] + 1] - offsets[pools[event]])
            times_shown[pool[shown[event]]] += 1.0
            for item in pool:
                expected[item] += 1.0 / len(pool)
        for event in members:
            pool = stretch(items, offsets[pools[event]], offsets[pools[event] + 1] - offsets[pools[event]])
            total = 0.0
            for place in range(len(pool)):
                is_own = place == shown[event]
                others_shown = times_shown[pool[place]] - is_own + prior / len(pool)
                appeal = others_shown / (expected[pool[place]] + (prior - 1.0) / len(pool))
                total += appeal
                if is_own:
                    chances[event] = appeal
            chances[event] /= total
        for event in members:
            for item in stretch(items, offsets[pools[event]], offsets[pools[event] + 1] - offsets[pools[event]]):
                times_shown[item] = expected[item] = 0.0
    return chances
