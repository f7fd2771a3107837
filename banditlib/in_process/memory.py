"""A policy's records in arrays that grow as users and items come."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import pyarrow as pa

from banditlib.config import Config, Variant
from banditlib.core.carrying import Revision
from banditlib.core.errors import BanditError
from banditlib.core.events import ANONYMOUS, Items
from banditlib.ingestion.log import MAX_ITEMS
from banditlib.learning.forgetting import Forgetting
from banditlib.learning.loop import refresh_merged
from banditlib.learning.origin import Origin
from banditlib.learning.records import as_matrix
from banditlib.learning.restating import restate
from banditlib.policies.base import Calibrated, Sample, Shape
from banditlib.policies.recall import add_known, known_items, recalls

VISITOR_ROW = 0  # It serves whoever has no record: an anonymous visitor, or a new user who is only ranked for.


class Memory:
    def __init__(self, variant: Variant, shape: Shape) -> None:
        self.origin = origin = Origin(variant, shape)
        self.shape = shape
        self.shared = origin.shared()
        self.users = origin.users(ANONYMOUS)
        self.items = np.zeros(1, origin.records.item)
        self.user_rows: dict[str, int] = {}
        self.item_rows: dict[str, int] = {}
        self._anonymous = as_matrix(self.users)[VISITOR_ROW].copy()
        self._refresh_merged = origin.compile(refresh_merged)
        self._half_life_hours = variant.half_life_hours
        self._forgetting = Forgetting(origin, variant.half_life_hours) if variant.half_life_hours else None
        self._may_want_sample = isinstance(variant.policy, Calibrated)
        self._known = known_items(self.items, origin.records.user)
        self._gather()

    def restore(self, shared: bytes, users: Mapping[str, bytes], items: Mapping[str, bytes]) -> None:
        records = self.origin.records
        self.shared = np.frombuffer(shared, records.shared).copy()
        self.users = np.frombuffer(bytearray().join([self.users.tobytes(), *users.values()]), records.user)
        self.user_rows = {user_id: row for row, user_id in enumerate(users, VISITOR_ROW + 1)}
        if items:
            self.items = np.frombuffer(bytearray().join(items.values()), records.item)
        self.item_rows = {item_id: row for row, item_id in enumerate(items)}
        self._known = known_items(self.items, records.user)
        self._gather()

    def restated(self, config: Config, revision: Revision) -> "Memory":
        (variant,) = config.variants()
        items = {item_id: self.items[row].tobytes() for item_id, row in sorted(self.item_rows.items())}
        new = restate(variant, config, revision, self.shared.tobytes(), items, {})
        users = new.users(self.users[VISITOR_ROW + 1 :][: len(self.user_rows)])
        memory = Memory(variant, config.shape_of(revision.new))
        memory.restore(new.shared.tobytes(), _by_id(self.user_rows, users), _by_id(items, new.items))
        return memory

    def user_row(self, user_id: str, keeps: bool) -> int:
        """A new user gets a row of their own only if the caller `keeps` them."""
        row = self.user_rows.get(user_id)
        if row is None:
            row = VISITOR_ROW
            if keeps and user_id != ANONYMOUS:
                row = self.user_rows[user_id] = len(self.user_rows) + 1
                if row == len(self.users):
                    self.users = _grown(self.users, row + 1)
                    self._gather()
            self._user_numbers[row] = self._anonymous if user_id == ANONYMOUS else as_matrix(self.origin.users(user_id))
        if self._forgetting:
            self._forgetting.fade_users(self.users, np.array([row], np.uint32), self.shared["clock"][0])
        return row

    def rows_of(self, item_ids: Sequence[str]) -> np.ndarray:
        try:
            return np.fromiter(map(self.item_rows.__getitem__, item_ids), np.uint32, len(item_ids))
        except KeyError:
            new = [item_id for item_id in item_ids if item_id not in self.item_rows]
            # They get average features, as an item does that the items table lacks.
            self._add_items(new, np.eye(1, self.shape.item_features).repeat(len(new), axis=0))
            return self.rows_of(item_ids)

    def add_listed(self, listed: Items) -> None:
        by_id = listed.by_id()
        for item_id in by_id.keys() & self.item_rows.keys():
            if not np.array_equal(by_id.pop(item_id), self.items["features"][self.item_rows[item_id]]):
                raise BanditError(f"start_from has other features for '{item_id}', and only a job can change those")
        if by_id:
            self._add_items(list(by_id), np.array(list(by_id.values())))

    def known_items(self) -> Items:
        return Items(pa.array(self.item_rows, pa.string()), self.items["features"][: len(self.item_rows)])

    def prepare(self, context: np.ndarray, reward: float, time: int) -> None:
        """What a job does before it learns a window: calibrate, and forget."""
        policy = self.origin.policy
        if self._may_want_sample and isinstance(policy, Calibrated):
            self._may_want_sample = policy.wants_sample(self.shared[0])
            if self._may_want_sample:
                items = self.items[: len(self.item_rows)]
                sample = Sample(context[np.newaxis], np.array([reward]), items["features"])
                policy.calibrate(self.shared[0], self.shape, sample)
                self.origin.describe(items, self.shared)
                self._refresh(np.zeros(0, np.int64))
        if self._forgetting and (clock := self._forgetting.clock_at(time)) > self.shared["clock"][0]:
            forgetting = Forgetting(self.origin, self._half_life_hours, self.known_items())
            self._refresh(forgetting.fade_items(self.shared, self.items[: len(self.item_rows)], clock))

    def _refresh(self, rows: np.ndarray) -> None:
        self._refresh_merged(self.origin.settings, self.shared, self.items, rows)

    def _add_items(self, item_ids: Sequence[str], features: np.ndarray) -> None:
        rows = range(len(self.item_rows), len(self.item_rows) + len(item_ids))
        if rows.stop > MAX_ITEMS:
            raise BanditError(f"a Bandit holds at most {MAX_ITEMS:,} items")
        new = self.origin.items(Items(pa.array(item_ids, pa.string()), features))
        self.origin.describe(new, self.shared)
        if recalls(self.users.dtype):
            new["generation"] = self.shared["generation"]
        if rows.stop > len(self.items):
            self.items = _grown(self.items, rows.stop)
            self._known = known_items(self.items, self.users.dtype)
            self._gather()
        as_matrix(self.items)[rows.start : rows.stop] = as_matrix(new)
        add_known(self._known, rows)
        self.item_rows.update(zip(item_ids, rows, strict=True))

    def _gather(self) -> None:
        """Numba takes a plain tuple sooner than a named one."""
        self.arrays = (self.origin.settings, self.shared, self.users, *self._known)
        self._user_numbers = as_matrix(self.users)


def _by_id(ids: Iterable[str], records: np.ndarray) -> dict[str, bytes]:
    return {id_: record.tobytes() for id_, record in zip(ids, records, strict=True)}


def _grown(records: np.ndarray, least: int) -> np.ndarray:
    grown = np.zeros(max(least, 2 * len(records)), records.dtype)
    as_matrix(grown)[: len(records)] = as_matrix(records)
    return grown
