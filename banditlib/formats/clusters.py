"""Grouping anonymous users by k-means on their features, as the paper does for Yahoo's log."""

from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from banditlib.compiled.jit import routine
from banditlib.compiled.lanes import borrow
from banditlib.core.events import Events

FIT_EVENTS = 50_000
_AT_ONCE = 6  # Features in one pass over a block of events. Padding with zeros changes no distance.


def fit_centres(context: np.ndarray, clusters: int) -> np.ndarray:
    """Centres for the first users of a log, largest cluster first so that dealing them out balances the shards.

    The fit ignores the run's seed, so one ingested log serves every seed.
    """
    points, counts = np.unique(context[:FIT_EVENTS].astype(np.float64), axis=0, return_counts=True)
    if len(points) > clusters:
        points, counts = _k_means(points, counts, clusters)
    largest_first = np.argsort(-counts, kind="stable")
    return points[largest_first]


def _k_means(points: np.ndarray, counts: np.ndarray, clusters: int) -> tuple[np.ndarray, np.ndarray]:
    """The centres, and how many users each has."""
    from sklearn.cluster import KMeans  # Takes a second to import, and most logs do without it.
    from threadpoolctl import threadpool_limits

    with threadpool_limits(1):  # With more threads the rounding depends on the number of cores.
        kmeans = KMeans(clusters, n_init=1, max_iter=50, random_state=0).fit(points, sample_weight=counts)
    return kmeans.cluster_centers_, np.bincount(kmeans.labels_, counts, clusters)


def nearest_centres(context: np.ndarray, centres: np.ndarray) -> np.ndarray:
    """A search in float32 settles most users. Those for whom its rounding could matter are searched again exactly."""
    context = np.require(context, np.float32, ["C", "W"])
    padding = -centres.shape[1] % _AT_ONCE
    padded = np.zeros((len(centres), centres.shape[1] + padding))
    padded[:, : centres.shape[1]] = centres
    nearest = _screen(context, padded)
    doubtful = np.flatnonzero(nearest < 0)
    nearest[doubtful] = _nearest_to_each(context.take(doubtful, axis=0), by_feature(centres))
    return nearest


def by_feature(centres: np.ndarray) -> np.ndarray:
    """The centres as `nearest_centre` takes them: a row for each feature, and a column for each centre."""
    return np.array(centres.T, np.float64, order="C")


@routine
def nearest_centre(context: Any, coordinates: Any) -> int:
    """The number of the centre nearest to one user; the first, if several are. `by_feature` gives `coordinates`."""
    # Centres run along the inner loop, which therefore needs no reduction and becomes vector instructions.
    distances = np.zeros(coordinates.shape[1])
    for feature in range(len(context)):
        value = np.float64(context[feature])
        for centre in range(len(distances)):
            distances[centre] += (value - coordinates[feature, centre]) ** 2
    nearest = 0
    least = np.inf
    for centre in range(len(distances)):
        if distances[centre] < least:
            nearest = centre
            least = distances[centre]
    return nearest


@routine
def _nearest_to_each(contexts: Any, coordinates: Any) -> Any:
    nearest = np.empty(len(contexts), np.int32)
    for user in range(len(contexts)):
        nearest[user] = nearest_centre(contexts[user], coordinates)
    return nearest


def assign_clusters(events: Events, centres: np.ndarray) -> Events:
    """The same events with each user replaced by the nearest cluster."""
    names = pa.array([str(number) for number in range(len(centres))])
    return replace(events, user=nearest_centres(events.context, centres), user_ids=names)


@routine
def _screen(context: Any, centres: Any) -> Any:
    """The centre with the least ‖c‖² − 2xᵀc, or -1 if the runner-up is within what rounding could explain."""
    # Events run along the inner loops, which therefore need no reduction and become vector instructions.
    block = 256
    width = centres.shape[1]
    squares = (centres**2).sum(axis=1)
    largest = squares.max()
    offsets = squares.astype(np.float32)
    slopes = (-2.0 * centres).astype(np.float32)
    nearest = np.empty(len(context), np.int32)

    # For each event of a block:
    features = np.zeros((width, block), np.float32)
    value = np.empty(block, np.float32)  # Of the centre in hand.
    least = np.empty(block, np.float32)
    second = np.empty(block, np.float32)  # The runner-up's value.
    winner = np.zeros(block, np.int32)
    sizes = np.empty(block)  # ‖x‖² plus the largest ‖c‖², which bounds the rounding.
    for first in range(0, len(context), block):
        count = min(block, len(context) - first)
        for event in range(count):
            size = largest
            for feature in range(context.shape[1]):
                features[feature, event] = context[first + event, feature]
                size += np.float64(context[first + event, feature]) ** 2
            sizes[event] = size
        least[:] = np.inf
        second[:] = np.inf
        for centre in range(len(centres)):
            value[:] = offsets[centre]
            for at in range(0, width, _AT_ONCE):
                c = borrow(slopes)[centre]
                x = borrow(features)[at : at + _AT_ONCE]
                c0, c1, c2, c3, c4, c5 = c[at], c[at + 1], c[at + 2], c[at + 3], c[at + 4], c[at + 5]
                for event in range(block):
                    total = value[event] + x[0, event] * c0 + x[1, event] * c1 + x[2, event] * c2
                    value[event] = total + (x[3, event] * c3 + x[4, event] * c4 + x[5, event] * c5)
            for event in range(block):
                new = value[event]
                old = least[event]
                next_old = second[event]
                held = winner[event]
                loser = old if new < old else new
                second[event] = loser if loser < next_old else next_old
                winner[event] = np.int32(centre) if new < old else held
                least[event] = new if new < old else old
        for event in range(count):
            # Each value is off by at most (width + 2)·2⁻²⁴·2(‖x‖² + ‖c‖²), unless float32 under- or overflows.
            error = (width + 3) * 2.0**-23 * sizes[event]
            sure = 1e-20 < sizes[event] < 1e30 and np.float64(second[event]) - least[event] > 2 * error
            nearest[first + event] = winner[event] if sure else -1
    return nearest
