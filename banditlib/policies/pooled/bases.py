"""Fitting the bases in which items and visits are described. That reads no reward."""

import math
from typing import NamedTuple

import numpy as np

from banditlib.policies.pooled.sizes import KNOTS, Sizes
from banditlib.policies.pooled.visit import MAX_LENGTH, closeness

_SPARE_AXES = 8
_POWER_STEPS = 6
_K_MEANS_STEPS = 10
_JITTER = 1e-3  # Keeps the whitening bounded where landmarks are close together.
_VARIANCE_FLOOR = 0.01  # Of the mean, so that an axis that has yet to vary is not magnified without bound.
_BATCH_VALUES = 2**22


class _Components(NamedTuple):
    mean: np.ndarray
    axes: np.ndarray  # Orthonormal rows.
    variances: np.ndarray


def fit_item_basis(shared: np.void, sizes: Sizes, features: np.ndarray) -> None:
    """The components are scaled together, so that an item's have a length of about 1."""
    if not sizes.item_components:
        return
    found = _principal_components(features, sizes.item_components)
    shared["item_mean"] = found.mean
    shared["item_axes"] = found.axes / _item_length(found.variances.sum(), len(features))
    shared["item_scale"] = 1.0 / _item_length(max(features.var(axis=0).sum(), found.variances.sum()), len(features))


def _item_length(variance: float, count: int) -> float:
    """As if one more item had a length of 1, so that a few items that are nearly alike do not magnify all others."""
    return math.sqrt((count * variance + 1.0) / (count + 1.0))


def summarise_items(shared: np.void, items: np.ndarray) -> None:
    """Set each item's x. BLAS is avoided, since its rounding would depend on which items are taken together."""
    axes = shared["item_axes"]
    step = max(1, _BATCH_VALUES // max(axes.size, 1))
    for first in range(0, len(items), step):
        batch = items[first : first + step]
        centred = batch["features"] - shared["item_mean"]
        batch["summary"][:, 1:] = components = (centred[:, np.newaxis, :] * axes).sum(axis=2)
        batch["summary"][:, 1:] /= _excess_length(components)[:, np.newaxis]
        batch["feature_scale"] = shared["item_scale"] / _excess_length(shared["item_scale"] * centred)


def _excess_length(rows: np.ndarray) -> np.ndarray:
    """What to divide each row by, so that one wild feature does not swamp the sums."""
    return np.asarray(np.maximum(np.sqrt((rows**2).sum(axis=1)) / MAX_LENGTH, 1.0))


def fit_context_basis(shared: np.void, sizes: Sizes, contexts: np.ndarray) -> None:
    found = _principal_components(contexts, sizes.context_components)
    shared["context_mean"] = found.mean
    shared["context_axes"] = found.axes

    # Halfway to whitening: a direction of low variance is often noise, but may be the one that matters.
    scales = (found.variances + _VARIANCE_FLOOR * found.variances.mean()) ** -0.25
    scales /= math.sqrt((found.variances * scales**2).sum())
    shared["context_scales"] = scales

    left_out = contexts.var(axis=0).sum() - found.variances.sum()
    shared["rest_scale"] = 1.0 / math.sqrt(max(left_out, _VARIANCE_FLOOR * found.variances.sum()))
    if sizes.landmarks:
        _fit_landmarks(shared, sizes.landmarks, (contexts - found.mean) @ found.axes.T * scales)
    _fit_curves(shared, sizes.curves, contexts)


def describe_visits(shared: np.void, sizes: Sizes, contexts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """`describe_visit` for use outside the loop: a row of u and a row of details for each context."""
    u, details = np.zeros((len(contexts), sizes.item_side)), np.zeros((len(contexts), sizes.details))
    u[:, 0] = 1.0
    if not sizes.context:
        return u, details
    centred = contexts - shared["context_mean"]
    projected = centred @ shared["context_axes"].T
    if sizes.context_rest:
        rest = (centred - projected @ shared["context_axes"]) * shared["rest_scale"]
        details[:, : sizes.context] = rest / _excess_length(rest)[:, np.newaxis]
    points = projected * shared["context_scales"]
    points /= _excess_length(points)[:, np.newaxis]
    near = closeness(_squared_distances(points, shared["landmarks"].T / -2.0))
    u[:, 1 : 1 + sizes.context_components + sizes.landmarks] = np.hstack([points, near @ shared["whitening"]])

    count, first = int(shared["curve_count"]), sizes.details - sizes.curves * KNOTS
    for curve in range(count):
        shares = _knot_shares(shared["knots"][curve], contexts[:, int(shared["curve_columns"][curve])])
        details[:, first + curve * KNOTS :][:, :KNOTS] = (shares - shared["knot_means"][curve]) / math.sqrt(count)
    return u, details


def _knot_shares(knots: np.ndarray, values: np.ndarray) -> np.ndarray:
    """A row for each value, which it shares between the two knots around it."""
    lower = (np.searchsorted(knots, values, side="right") - 1).clip(min=0)
    upper = np.minimum(lower + 1, KNOTS - 1)
    gaps = knots[upper] - knots[lower]
    upper_share = ((values - knots[lower]) / np.where(gaps > 0, gaps, np.inf)).clip(min=0.0)[:, np.newaxis]
    return np.asarray(np.eye(KNOTS)[lower] * (1.0 - upper_share) + np.eye(KNOTS)[upper] * upper_share)


def _principal_components(rows: np.ndarray, count: int) -> _Components:
    """By subspace iteration, which needs no square matrix as wide as an embedding."""
    mean = rows.mean(axis=0)
    centred = rows - mean
    width = rows.shape[1]
    if (rows == rows[0]).all():  # Take the features as standardised, which a table's are.
        return _Components(mean, np.eye(width)[width - count :], np.ones(count))
    space = np.random.default_rng(0).normal(size=(width, min(width, count + _SPARE_AXES)))
    for _ in range(_POWER_STEPS):
        space, _ = np.linalg.qr(centred.T @ (centred @ space))
    projected = centred @ space
    variances, rotation = np.linalg.eigh(projected.T @ projected / len(rows))
    largest = np.argsort(-variances)[:count]
    return _Components(mean, (space @ rotation[:, largest]).T, np.maximum(variances[largest], 0.0))


def _fit_landmarks(shared: np.void, count: int, points: np.ndarray) -> None:
    """Nyström's method: closeness to k-means centres, whitened so that all weights can share one penalty."""
    rng = np.random.default_rng(0)
    distinct = rng.permutation(np.unique(points, axis=0))
    made_up = rng.normal(size=(count, points.shape[1])) / math.sqrt(points.shape[1])  # For a sample with few points.
    centres = np.concatenate([distinct, made_up])[:count]
    for _ in range(_K_MEANS_STEPS):  # scikit-learn would take longer to import than a small log takes to learn.
        nearest = _squared_distances(points, centres).argmin(axis=1)
        members = np.eye(count)[nearest]
        sizes = members.sum(axis=0)
        taken = sizes > 0
        centres[taken] = (members.T @ points)[taken] / sizes[taken, np.newaxis]

    between = closeness(_squared_distances(centres, centres)) + _JITTER * np.eye(count)
    shared["landmarks"] = -2.0 * centres.T
    shared["landmark_squares"] = (centres**2).sum(axis=1)
    shared["whitening"] = np.linalg.inv(np.linalg.cholesky(between)).T


def _squared_distances(points: np.ndarray, centres: np.ndarray) -> np.ndarray:
    return np.asarray((points**2).sum(axis=1, keepdims=True) - 2.0 * points @ centres.T + (centres**2).sum(axis=1))


def _fit_curves(shared: np.void, limit: int, contexts: np.ndarray) -> None:
    """Knots at the quantiles of the first features that take more than two values."""
    is_between = (contexts > contexts.min(axis=0)) & (contexts < contexts.max(axis=0))
    columns = np.flatnonzero(is_between.any(axis=0))[:limit]
    shared["curve_count"] = len(columns)
    for curve, column in enumerate(columns):
        values = contexts[:, column]
        knots = np.quantile(values, np.linspace(0, 1, KNOTS))
        shared["curve_columns"][curve] = column
        shared["knots"][curve] = knots
        shared["knot_means"][curve] = _knot_shares(knots, values).mean(axis=0)
