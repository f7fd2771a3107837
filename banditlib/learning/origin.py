"""How one policy's records start, and how a stored user is brought up to date. Learning and serving share this."""

from collections.abc import Iterable
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa

from banditlib.compiled.draws import text_key, text_keys
from banditlib.compiled.hashes import short_keys
from banditlib.compiled.jit import specialise
from banditlib.config import Variant
from banditlib.core.events import Items
from banditlib.learning import reward_model
from banditlib.learning.records import Records
from banditlib.policies.base import Calibrated, Policy, Shape
from banditlib.policies.recall import index_items, profile_type, recalls

_KERNELS = (
    "score",
    "probe",
    "recall_user",
    "update",
    "amend",
    "revise",
    "refresh_item",
    "fold_item",
    "refresh_shared",
    "forget_user",
    "forget_item",
    "forget_shared",
)

recall_user = Policy.recall_user  # `specialise` binds this name to one policy's kernel.

Profiles = dict[float, bytes]  # By an item's key, the part of its record that a recalling user needs.


class Origin:
    def __init__(self, variant: Variant, shape: Shape) -> None:
        self.policy = variant.policy
        # The key leaves out the settings, so that the variants of a sweep differ by their settings alone.
        self.key = text_key(self.policy.name, variant.seed)
        self._user_salt = text_key("user", self.key)
        self._item_salt = text_key("item", self.key)
        self.records = Records.of(self.policy, shape, variant.models_context)
        self._kernels = {name: getattr(type(self.policy), name) for name in _KERNELS}
        if variant.models_context:
            self._kernels["predict_reward"] = reward_model.predict_from_context
            self._kernels["fit_reward"] = reward_model.fit_to_context
        constants = {"unused": 0.0} | self.policy.constants(shape)
        settings_type = np.dtype([(name, np.float64) for name in constants], align=True)
        self.settings = np.array([tuple(constants.values())], settings_type)
        self._layout = _spelt(self.settings.dtype, self.records.user, self.records.item, self.records.shared)

    def compile(self, template: Any) -> Any:
        """`template` for these records, calling this policy's kernels. Any thread may ask."""
        kernels = {name: own for name, own in self._kernels.items() if name in template.__code__.co_names}
        return specialise(template, self._layout, **kernels)

    def users(self, ids: pa.Array | str) -> np.ndarray:
        records = np.zeros(1 if isinstance(ids, str) else len(ids), self.records.user)
        self.start_users(records, ids)
        return records

    def start_users(self, zeros: np.ndarray, ids: pa.Array | str) -> None:
        self.policy.start_users(zeros, self._user_keys(ids))

    def _user_keys(self, ids: pa.Array | str) -> np.ndarray:
        if isinstance(ids, str):  # A service starts one user at a time, whose id is cheaper to hash without Arrow.
            return np.array([text_key(ids, self._user_salt)])
        return text_keys(ids, self._user_salt)

    def item_keys(self, ids: pa.Array) -> np.ndarray:
        return text_keys(ids, self._item_salt)

    def items(self, items: Items) -> np.ndarray:
        records = np.zeros(len(items.ids), self.records.item)
        records["features"] = items.features
        if recalls(self.records.user):
            records["key"] = short_keys(items.ids)
        self.policy.start_items(records, self.item_keys(items.ids))
        return records

    def describe(self, items: np.ndarray, shared: np.ndarray) -> None:
        """A calibrated policy's items are not whole until they are described in the terms of its shared record."""
        if isinstance(self.policy, Calibrated):
            self.policy.describe_items(shared[0], items)

    def shared(self) -> np.ndarray:
        records = np.zeros(1, self.records.shared)
        keys = np.array([text_key("shared", self.key)])
        self.policy.start_shared(records, keys)
        return records


@lru_cache
def _spelt(*record_types: np.dtype) -> str:
    return repr(record_types)


class Recall:
    def __init__(self, origin: Origin) -> None:
        self._settings = origin.settings
        self._item = origin.records.item
        self._profile, self._first_byte = profile_type(self._item)
        self._recall_users = origin.compile(recall_users)

    def profiles(self, stored_items: Iterable[bytes]) -> Profiles:
        span = slice(self._first_byte, self._first_byte + self._profile.itemsize)
        parts = [record[span] for record in stored_items]
        keys = np.frombuffer(b"".join(parts), self._profile)["key"]
        return dict(zip(keys.tolist(), parts, strict=True))

    def bring_up_to_date(self, users: np.ndarray, shared: np.ndarray, recalled: Iterable[bytes | None]) -> None:
        """`recalled` has the profile of each key that the users recall, or None where the item has retired."""
        profiles = np.frombuffer(b"".join(filter(None, recalled)), self._profile)
        self._recall_users(self._settings, shared, users, profiles)


def recall_users(settings_rows: Any, shared_rows: Any, users: Any, profiles: Any) -> None:
    known = index_items(profiles, len(users[0].recalled))
    for row in range(len(users)):
        recall_user(settings_rows[0], shared_rows[0], users[row], known)
