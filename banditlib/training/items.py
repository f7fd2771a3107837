"""The items of one commit: their features, the changes that its segments make, and those that its users recall."""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from banditlib.compiled.hashes import short_keys
from banditlib.core.events import NEW_ITEM, Items
from banditlib.core.markers import SegmentMarker
from banditlib.engines.learning import Share
from banditlib.learning.learner import Saved
from banditlib.learning.records import Records
from banditlib.policies.recall import recalled_keys, recalls
from banditlib.store.arrays import to_matrix
from banditlib.store.lookup import StateFiles
from banditlib.store.schemas import COPIED
from banditlib.store.state_rows import records_in, saved_state, without_blank_records

logger = logging.getLogger(__name__)


class FeatureChanges(NamedTuple):
    rows: np.ndarray  # Indexes into the commit's items.
    features: np.ndarray


class CommitItems(NamedTuple):
    items: Items  # Each one once, with the features that it has before the commit, or else with its first.
    segments: np.ndarray  # The last segment that gave each item features.
    changes: dict[int, FeatureChanges]  # By the segment that they precede.
    stored_from: np.ndarray | None = None  # In a live log, the first segment that has each item.

    def with_unlogged(self, ids: pa.Array, features: np.ndarray) -> "CommitItems":
        """These further items are there from the start, and get a row of state only if they change."""
        united = Items(pa.concat_arrays([self.items.ids, ids]), np.concatenate([self.items.features, features]))
        from_the_start = np.full(len(ids), COPIED)
        stored_from = None if self.stored_from is None else np.append(self.stored_from, from_the_start)
        return self._replace(items=united, segments=np.append(self.segments, from_the_start), stored_from=stored_from)

    def only(self, rows: np.ndarray) -> "CommitItems":
        """These are in order, and include every item that changes."""
        changes = {key: one._replace(rows=np.searchsorted(rows, one.rows)) for key, one in self.changes.items()}
        stored_from = None if self.stored_from is None else self.stored_from[rows]
        items = Items(self.items.ids.take(rows), self.items.features[rows])
        return CommitItems(items, self.segments[rows], changes, stored_from)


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
    found = CommitItems(at_start, row_segments[last_rows], changes)
    if first.stream is not None:
        has_state = pc.is_in(at_start.ids, stored["item_id"].combine_chunks()).to_numpy(zero_copy_only=False)
        found = found._replace(stored_from=np.where(has_state, COPIED, row_segments[first_rows]))
        found = found.with_unlogged(pa.array([NEW_ITEM]), np.eye(1, logged.features.shape[1]))
    return _with_copied(found, stored)


def _with_copied(items: CommitItems, stored: pa.Table) -> CommitItems:
    """Add the items that came with `start_from` and that the log has yet to mention. They too fade as time passes."""
    others = stored.filter(pc.invert(pc.is_in(stored["item_id"], items.items.ids)))
    if not len(others):
        return items
    ids = others["item_id"].unique()
    return items.with_unlogged(ids, to_matrix(others["features"].take(pc.index_in(ids, others["item_id"]))))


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


def _with_other_tasks(own: np.ndarray, share: Share) -> np.ndarray:
    """Some whole numbers of every task. All must get the same items in the same order, since they merge by row."""
    posts = share.exchange({share.shards[0]: [own[np.newaxis].astype(np.float64)]}, 0)
    return np.unique(np.concatenate([matrix[0] for (matrix,) in posts.values()])).astype(np.int64)


class Narrowing(NamedTuple):
    """Narrows a commit's items to those that it offers or changes, and looks up their records."""

    files: StateFiles
    records: Mapping[str, Records]
    is_stored: np.ndarray  # For each of the commit's items.
    first_segment: int

    def applied_to(
        self, items: CommitItems, saved: dict[str, Saved], share: Share
    ) -> tuple[CommitItems, dict[str, Saved]]:
        assert share.offered is not None
        offered = pa.concat_arrays([share.offered(), pa.array([NEW_ITEM])])
        is_offered = pc.is_in(items.items.ids, offered).to_numpy(zero_copy_only=False)
        rows = _with_other_tasks(np.flatnonzero(is_offered | (items.segments >= self.first_segment)), share)
        items = items.only(rows)
        found = self.files.found(items.items.ids.filter(self.is_stored[rows]))
        stored = saved_state(items.items, found, {label: own.shared for label, own in saved.items()}, self.records)
        return items, {label: _joined(own, stored[label]) for label, own in saved.items()}


class Recalled(NamedTuple):
    find: Callable[[np.ndarray], pa.Table]
    records: Mapping[str, Records]
    retired: pa.Array

    def added_to(
        self, items: CommitItems, saved: dict[str, Saved], users: Sequence[pa.RecordBatch], share: Share
    ) -> tuple[CommitItems, dict[str, Saved]]:
        keys = _with_other_tasks(keys_recalled_by(map(pa.table, users), self.records), share)
        unwanted = pa.concat_arrays([items.items.ids, self.retired])
        rows = without_blank_records(self.find(np.setdiff1d(keys, short_keys(unwanted))))
        rows = rows.filter(pc.invert(pc.is_in(rows["item_id"], unwanted)))
        if not len(rows):
            return items, saved

        ids = rows["item_id"].unique().sort()
        unknown = np.zeros((len(ids), items.items.features.shape[1]))  # Their records bring the true features.
        united = items.with_unlogged(ids, unknown)
        further = saved_state(united.items, rows, {label: own.shared for label, own in saved.items()}, self.records)
        return united, {label: _joined(own, further[label]) for label, own in saved.items()}


def _joined(first: Saved, second: Saved) -> Saved:
    return first._replace(item_rows=np.append(first.item_rows, second.item_rows), items=first.items + second.items)
