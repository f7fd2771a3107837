"""Bringing stored users up to date with the items that they recall, as the loop does before it scores them."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from banditlib.engine.origin import Origin
from banditlib.policies.base import Policy
from banditlib.policies.recall import index_items, profile_type

recall_user = Policy.recall_user  # `specialise` binds this name to one policy's kernel.

Profiles = dict[float, bytes]  # By an item's key, the part of its record that a recalling user needs.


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
