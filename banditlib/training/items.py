"""The items of one commit: their features, the changes that its segments make, and those that its users recall."""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from banditlib.compiled.hashes import short_keys
from banditlib.core.events import Items
from banditlib.core.markers import SegmentMarker
from banditlib.engines.learning import Share
from banditlib.learning.learner import Saved
from banditlib.learning.records import Records
from banditlib.policies.recall import recalled_keys, recalls
from banditlib.store.arrays import to_matrix
from banditlib.store.schemas import COPIED
from banditlib.store.state_rows import records_in, saved_state, with_stored_items, without_blank_records

logger = logging.getLogger(__name__)


class FeatureChanges(NamedTuple):
    rows: np.ndarray  # Indexes into the commit's items.
    features: np.ndarray


class CommitItems(NamedTuple):
    items: Items  # Each one once, with the features that it has before the commit, or else with its first.
    segments: np.ndarray  # The last segment that gave each item features.
    changes: dict[int, FeatureChanges]  # By the segment that they precede.


def commit_items(logged: Items, row_segments: np.ndarray, first: SegmentMarker, stored: pa.Table) -> CommitItems:
    """From the log's rows of `items`, the commit's first segment, and the run's current rows of `item_state`."""
    numbered = logged.ids.dictionary_encode()
    item_of_row = numbered.indices.to_numpy()
    _, first_rows = np.unique(item_of_row, return_index=True)

    is_pending = row_segments >= first.segment
    is_change = np.ones(len(item_of_row), bool)
    is_change[first_rows] = False
    if first.segment == 0 and first.changes_items:  # These rows replace the features that `start_from` brings.
        is_change |= row_segments == 0
    _warn_of_kept_features(logged, is_pending & ~is_change, stored)

    changes = {}
    for segment in np.unique(row_segments[is_pending & is_change]).tolist():
        rows = np.flatnonzero(is_change & (row_segments == segment))
        changes[segment] = FeatureChanges(item_of_row[rows], logged.features[rows])

    start_rows = _latest_rows(first_rows, item_of_row, np.flatnonzero(~is_pending))
    last_rows = _latest_rows(first_rows, item_of_row, np.arange(len(item_of_row)))
    at_start = Items(numbered.dictionary, logged.features[start_rows])
    items, item_segments = with_stored_items(at_start, row_segments[last_rows], stored)
    return CommitItems(items, item_segments, changes)


def _latest_rows(first_rows: np.ndarray, item_of_row: np.ndarray, among: np.ndarray) -> np.ndarray:
    """Each item's last row among these, or else its first row of all."""
    latest = first_rows.copy()
    np.maximum.at(latest, item_of_row[among], among)
    return latest


def _warn_of_kept_features(logged: Items, is_new: np.ndarray, stored: pa.Table) -> None:
    """An item that is new to the log has state only if `start_from` brought it, and it keeps that run's features."""
    rows = np.flatnonzero(is_new & logged.features[:, 1:].any(axis=1))
    if not len(rows) or not len(stored):
        return
    places = pc.index_in(logged.ids.take(rows), stored["item_id"].combine_chunks()).fill_null(-1).to_numpy()
    copied = places >= 0
    if not copied.any():
        return
    kept = to_matrix(stored["features"].take(places[copied]))
    differing = rows[copied][(kept != logged.features[rows[copied]]).any(axis=1)]
    if len(differing):
        logger.warning(
            "start_from has other features than the log for %d of its items, such as '%s', and they are kept. "
            "An items table replaces them only if the log was ingested with this start_from",
            len(differing),
            logged.ids[differing[0]],
        )


def keys_recalled_by(users: Iterable[pa.Table], records: Mapping[str, Records]) -> np.ndarray:
    """`users` are rows of `user_state`."""
    keys = [np.zeros(0)]
    for rows in users:
        for label, own in records.items():
            if recalls(own.user):
                keys.append(np.unique(recalled_keys(records_in(rows, label, own.user))))
    return np.unique(np.concatenate(keys)).astype(np.int64)


class Recalled(NamedTuple):
    find: Callable[[np.ndarray], pa.Table]
    records: Mapping[str, Records]
    retired: pa.Array

    def added_to(
        self, items: CommitItems, saved: dict[str, Saved], users: Sequence[pa.RecordBatch], share: Share
    ) -> tuple[CommitItems, dict[str, Saved]]:
        """All tasks get the same items in the same order, since their changes are merged by row."""
        own_keys = keys_recalled_by(map(pa.table, users), self.records)
        posts = share.exchange({share.shards[0]: [own_keys[np.newaxis].astype(np.float64)]}, 0)
        keys = np.concatenate([matrix[0] for (matrix,) in posts.values()]).astype(np.int64)

        unwanted = pa.concat_arrays([items.items.ids, self.retired])
        rows = without_blank_records(self.find(np.setdiff1d(keys, short_keys(unwanted))))
        rows = rows.filter(pc.invert(pc.is_in(rows["item_id"], unwanted)))
        if not len(rows):
            return items, saved

        ids = rows["item_id"].unique().sort()
        features = np.pad(items.items.features, ((0, len(ids)), (0, 0)))  # Their records bring the true ones.
        united = Items(pa.concat_arrays([items.items.ids, ids]), features)
        further = saved_state(united, rows, {label: own.shared for label, own in saved.items()}, self.records)
        segments = np.append(items.segments, np.full(len(ids), COPIED))
        joined = {label: _joined(own, further[label]) for label, own in saved.items()}
        return items._replace(items=united, segments=segments), joined


def _joined(first: Saved, second: Saved) -> Saved:
    return first._replace(item_rows=np.append(first.item_rows, second.item_rows), items=first.items + second.items)
