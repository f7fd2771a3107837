"""The further items that a live batch needs: those that its users recall, though it does not offer them."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from banditlib.backends.learning import Share
from banditlib.compiled.hashes import short_keys
from banditlib.core.events import Items
from banditlib.engine.learner import Saved
from banditlib.engine.records import Records
from banditlib.jobs.learning.items import CommitItems
from banditlib.policies.recall import recalled_keys, recalls
from banditlib.store.schemas import COPIED
from banditlib.store.state_rows import records_in, saved_state, without_blank_records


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
