"""Records that every shard changes on its own, and what workers tell each other to merge them."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from banditlib.learning.loop import Journal
from banditlib.learning.records import as_matrix

Post = dict[int, list[np.ndarray]]  # By shard: float64 matrices.
# Takes one worker's post, waits for the other workers, and returns everyone's. The number, which all give alike, says
# how many events they have finished since they last met.
Exchange = Callable[[Post, int], Post]


class Changes(NamedTuple):
    """One shard's version of the records that it touched. The columns that are sums hold only its additions."""

    rows: np.ndarray
    values: np.ndarray


class Paused(NamedTuple):
    """Exactly what a shard had made of the records that it touched, when its turn was interrupted."""

    rows: np.ndarray
    current: np.ndarray
    added: np.ndarray


class Mergeable:
    """Shards take turns on one array: each one's changes are lifted out before the next begins."""

    def __init__(self, records: np.ndarray, sums: np.ndarray, frozen: bool) -> None:
        self.records = records
        self._sums = sums
        self._frozen = frozen
        values = as_matrix(records)
        self.journal = Journal(
            current=values,
            base=values.copy(),
            added=np.zeros(values.shape),
            touched=np.zeros(len(values), np.bool_),
        )

    def take_touched(self) -> np.ndarray:
        rows = np.flatnonzero(self.journal.touched)
        self.journal.touched[rows] = False
        return rows

    def take_changes(self) -> Changes:
        current, base, added, _ = self.journal
        rows = self.take_touched()
        additions = added[rows] if self._frozen else current[rows] - base[rows]
        changes = Changes(rows, np.where(self._sums, additions, current[rows]))
        current[rows] = base[rows]
        if self._frozen:
            added[rows] = 0.0
        return changes

    def pause(self) -> Paused:
        current, base, added, _ = self.journal
        rows = self.take_touched()
        paused = Paused(rows, current[rows], added[rows])
        current[rows] = base[rows]
        if self._frozen:
            added[rows] = 0.0
        return paused

    def resume(self, paused: Paused) -> None:
        self.journal.touched[paused.rows] = True
        self.journal.current[paused.rows] = paused.current
        if self._frozen:
            self.journal.added[paused.rows] = paused.added

    def merge(self, shards: Sequence[Changes]) -> np.ndarray:
        """Apply the shards' changes in order, and return the rows that changed. The prior is counted once."""
        current = self.journal.current
        for rows, values in shards:
            current[rows] = np.where(self._sums, current[rows] + values, values)
        changed = np.concatenate([changes.rows for changes in shards])
        return np.unique(changed)

    def differing_rows(self) -> np.ndarray:
        """Those that were changed outside the loop, and are yet to be settled."""
        return np.flatnonzero((self.journal.current != self.journal.base).any(axis=1))

    def settle(self, rows: np.ndarray) -> None:
        """Make these rows, as they now are, the start of the next window."""
        self.journal.base[rows] = self.journal.current[rows]


def alone(own: Post, events: int) -> Post:
    """The exchange of a worker that has every shard."""
    return own


class ShardChanges(NamedTuple):
    """What one shard has done to one policy since their last merge."""

    time: float  # The middle of its events' times. NaN if it had none, or if the policy forgets nothing.
    items: Changes
    shared: Changes

    def as_matrices(self) -> list[np.ndarray]:
        matrices = [np.array([[self.time]])]
        for rows, values in (self.items, self.shared):
            matrices += [rows[np.newaxis].astype(np.float64), values]
        return matrices

    @classmethod
    def from_matrices(cls, matrices: list[np.ndarray], policy: int) -> "ShardChanges":
        """`matrices` are those of several policies in turn."""
        time, item_rows, items, shared_rows, shared = matrices[5 * policy : 5 * (policy + 1)]
        of_items = Changes(item_rows[0].astype(np.int64), items)
        return cls(time.item(), of_items, Changes(shared_rows[0].astype(np.int64), shared))
