"""How one policy's records start. Learning and serving share this, so that they agree on whatever is new."""

import numpy as np
import pyarrow as pa

from banditlib.compiled.draws import text_key, text_keys
from banditlib.config import Variant
from banditlib.engine.records import Records
from banditlib.events import Items
from banditlib.policies.base import Shape


class Origin:
    def __init__(self, variant: Variant, shape: Shape) -> None:
        self.policy = variant.policy
        # The key leaves out the settings, so that the variants of a sweep differ by their settings alone.
        self.key = text_key(self.policy.name, variant.seed)
        self.user_salt, self.item_salt = text_key("user", self.key), text_key("item", self.key)
        self.records = Records.of(self.policy, shape)
        constants = {"unused": 0.0} | self.policy.constants(shape)
        self.settings = np.array(
            [tuple(constants.values())], np.dtype([(name, np.float64) for name in constants], align=True)
        )
        self.layout = repr((self.settings.dtype, self.records.user, self.records.item, self.records.shared))

    def users(self, ids: pa.Array) -> np.ndarray:
        records = np.zeros(len(ids), self.records.user)
        self.policy.start_users(records, text_keys(ids, self.user_salt))
        return records

    def items(self, items: Items) -> np.ndarray:
        records = np.zeros(len(items.ids), self.records.item)
        records["features"] = items.features
        self.policy.start_items(records, text_keys(items.ids, self.item_salt))
        return records

    def shared(self) -> np.ndarray:
        records = np.zeros(1, self.records.shared)
        self.policy.start_shared(records, np.array([text_key("shared", self.key)]))
        return records
