"""Grouping anonymous users by k-means on their features, as the paper does for Yahoo's log."""

from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from banditlib.compiled.jit import routine
from banditlib.compiled.lanes import borrow
from banditlib.events import Events

FIT_EVENTS = 50_000
_AT_ONCE = 6  # Features in one pass over a block of events. Padding with zeros changes no distance.


def fit_centres(context: np.ndarray, clusters: int) -> np.ndarray:
    """Centres for the first users of a log, largest cluster first so that dealing them out balances the shards.

    The fit ignores the run's seed, so one ingested log serves every seed.
    """
    from sklearn.cluster import KMeans  # Takes a second to import, and most processes never fit.
    from threadpoolctl import threadpool_limits

    points, counts = np.unique(context[:FIT_EVENTS].astype(np.float64), axis=0, return_counts=True)
    if len(points) > clusters:
        with threadpool_limits(1):  # With more threads the rounding depends on the number of cores.
            kmeans = KMeans(clusters, n_init=1, max_iter=50, random_state=0).fit(points, sample_weight=counts)
        points, counts = kmeans.cluster_centers_, np.bincount(kmeans.labels_, counts, clusters)
    return points[np.argsort(-counts, kind="stable")]


def nearest_centres(context: np.ndarray, centres: np.ndarray) -> np.ndarray:
    padded = np.zeros((len(centres), -(-centres.shape[1] // _AT_ONCE) * _AT_ONCE))
    padded[:, : centres.shape[1]] = centres
    return _nearest(np.require(context, np.float32, ["C", "W"]), padded)


def assign_clusters(events: Events, centres: np.ndarray) -> Events:
    """The same events with each user replaced by the nearest cluster."""
    names = pa.array([str(number) for number in range(len(centres))])
    return replace(events, user=nearest_centres(events.context, centres), user_ids=names)


@routine
def _nearest(context: Any, centres: Any) -> Any:
    # Events run along the inner loops, which therefore need no reduction and become vector instructions.
    block = 256
    nearest = np.zeros(len(context), np.int32)
    features, distance = np.zeros((centres.shape[1], block)), np.empty(block)
    least, winner = np.empty(block), np.empty(block)
    for first in range(0, len(context), block):
        count = min(block, len(context) - first)
        for event in range(count):
            for feature in range(context.shape[1]):
                features[feature, event] = context[first + event, feature]
        least[:], winner[:] = np.inf, 0.0
        for centre in range(len(centres)):
            distance[:] = 0.0
            for at in range(0, centres.shape[1], _AT_ONCE):
                c = borrow(centres)[centre]
                c0, c1, c2, c3, c4, c5 = c[at], c[at + 1], c[at + 2], c[at + 3], c[at + 4], c[at + 5]
                x = borrow(features)[at : at + _AT_ONCE]
                for event in range(block):
                    total = (
                        distance[event] + (x[0, event] - c0) ** 2 + (x[1, event] - c1) ** 2 + (x[2, event] - c2) ** 2
                    )
                    distance[event] = (
                        total + (x[3, event] - c3) ** 2 + (x[4, event] - c4) ** 2 + (x[5, event] - c5) ** 2
                    )
            for event in range(block):
                closer = distance[event] < least[event]
                winner[event] = float(centre) if closer else winner[event]
                least[event] = distance[event] if closer else least[event]
        for event in range(count):
            nearest[first + event] = int(winner[event])
    return nearest
