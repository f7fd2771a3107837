"""One policy's state, and the compiled loop over it."""

from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from banditlib.compiled.draws import text_key, text_keys
from banditlib.compiled.jit import specialise
from banditlib.config import Variant
from banditlib.engine import loop
from banditlib.engine.mergeable import Changes, Mergeable
from banditlib.engine.records import Records
from banditlib.errors import BanditError
from banditlib.events import Items
from banditlib.policies.base import Policy, Shape

_KERNELS = ("score", "update", "refresh_item", "fold_item", "refresh_shared")


class Saved(NamedTuple):
    """A policy's item and shared state from an earlier commit."""

    item_rows: np.ndarray  # Indexes into the run's items.
    items: bytes
    shared: bytes


@cache
def _compile(template: Any, policy_type: type[Policy], layout: str) -> Any:
    return specialise(template, layout, **{name: getattr(policy_type, name) for name in _KERNELS})


class Learner:
    def __init__(self, variant: Variant, shape: Shape, items: Items, frozen: bool, saved: Saved | None = None) -> None:
        self.label, self.policy = variant.label, variant.policy
        # The key leaves out the settings, so that the variants of a sweep differ by their settings alone.
        self.key = text_key(self.policy.name, variant.seed)
        self.records = Records.of(self.policy, shape)
        constants = {"unused": 0.0} | self.policy.constants(shape)
        self._settings = np.array(
            [tuple(constants.values())], np.dtype([(name, np.float64) for name in constants], align=True)
        )

        item_records, shared = np.zeros(len(items.ids), self.records.item), np.zeros(1, self.records.shared)
        item_records["features"] = items.features
        self._item_keys = text_keys(items.ids, text_key("item", self.key))
        self.policy.start_items(item_records, self._item_keys)
        self.policy.start_shared(shared, np.array([text_key("shared", self.key)]))
        if saved is not None:
            item_records[saved.item_rows] = np.frombuffer(saved.items, self.records.item)
            shared[:] = np.frombuffer(saved.shared, self.records.shared)
        self.items = Mergeable(item_records, self.records.item_sums, frozen)
        self.shared = Mergeable(shared, self.records.shared_sums, frozen)
        self.item_changed_in = np.full(len(items.ids), -1)
        self.users = np.zeros(0, self.records.user)
        self._favourites = np.zeros((0, 2), np.int32)

        layout = repr((self._settings.dtype, self.records.user, self.records.item, self.records.shared))
        self._run_events = _compile(loop.run_events, type(self.policy), layout)
        self._refresh_merged = _compile(loop.refresh_merged, type(self.policy), layout)

    def add_users(self, first_row: int, ids: pa.Array) -> None:
        """Start new users in the rows from `first_row` on."""
        stop = first_row + len(ids)
        if stop > len(self.users):
            grown = np.zeros(max(stop, 2 * len(self.users)), self.records.user)
            grown[:first_row] = self.users[:first_row]
            self.users, self._favourites = grown, np.zeros((len(grown), 2), np.int32)
        self.policy.start_users(self.users[first_row:stop], text_keys(ids, text_key("user", self.key)))

    def run(
        self, rules: loop.Rules, events: loop.Columns, first: int, stop: int, sums: np.ndarray, outcomes: loop.Outcomes
    ) -> None:
        state = (self._settings, self.shared.records, self.users, self.items.records)
        journals = (self.shared.journal, self.items.journal)
        try:
            self._run_events(*state, *journals, rules, events, first, stop, self._favourites, sums, outcomes)
        except FloatingPointError:
            raise self.overflow_error() from None

    def overflow_error(self) -> BanditError:
        return BanditError(f"the state of {self.label} is no longer finite; scale its settings, features or rewards")

    def take_changes(self) -> tuple[Changes, Changes]:
        return self.items.take_changes(), self.shared.take_changes()

    def merge(self, shards: Sequence[tuple[Changes, Changes]], segment: int) -> None:
        items = self.items.merge([changes[0] for changes in shards])
        shared = self.shared.merge([changes[1] for changes in shards])
        if len(shared):
            # `fold_item` may add floats, whose order must not depend on how the items happen to be listed.
            items = items[np.argsort(self._item_keys[items])]
            self._refresh_merged(self._settings, self.shared.records, self.items.records, items)
        self.items.settle(items)
        self.shared.settle(shared)
        self.item_changed_in[items] = segment
