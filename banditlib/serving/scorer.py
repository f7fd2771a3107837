"""One policy's compiled scoring over stored records, which starts the users and items that have none."""

from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any

import numpy as np
import pyarrow as pa

from banditlib.compiled.jit import specialise
from banditlib.engine.origin import Origin
from banditlib.errors import BanditError
from banditlib.events import Items
from banditlib.policies.base import Policy
from banditlib.serving import kernels
from banditlib.serving.commits import Description
from banditlib.serving.features import Features

_UNSEEN_ITEMS_KEPT = 4096


@cache
def _compile(template: Any, policy_type: type[Policy], layout: str) -> Any:
    return specialise(template, layout, score=policy_type.score)


class Scorer:
    """Records are kept as immutable bytes, so a thread that holds some can never see them change."""

    def __init__(self, description: Description) -> None:
        self.label, self.features = description.variant.label, Features.of(description.encoding)
        self._origin = origin = Origin(description.variant, description.shape)
        self._rank = _compile(kernels.rank_candidates, type(origin.policy), origin.layout)
        self._score = _compile(kernels.score_pools, type(origin.policy), origin.layout)
        self._average_item = np.eye(1, description.shape.item_features)  # The constant alone, as when a log is read.
        self._unseen_item = lru_cache(_UNSEEN_ITEMS_KEPT)(self._start_item)

    def check(self, kind: str, record: bytes | None) -> None:
        """Refuse a stored "user", "item" or "shared" record that the kernels would misread."""
        if record is not None and len(record) != getattr(self._origin.records, kind).itemsize:
            raise BanditError(f"the stored state of {self.label} does not fit this version of the policy; learn again")

    def shared(self, stored: bytes | None) -> np.ndarray:
        self.check("shared", stored)
        return np.frombuffer(stored or self._origin.shared().tobytes(), self._origin.records.shared)

    def users(self, ids: Sequence[str], stored: list[bytes | None]) -> np.ndarray:
        if None in stored:
            unseen = pa.array([id_ for id_, record in zip(ids, stored, strict=True) if record is None], pa.string())
            started = self._origin.users(unseen)
            if len(started) == len(ids):
                return started
            fresh = (record.tobytes() for record in started)
            stored = [record or next(fresh) for record in stored]
        return np.frombuffer(bytearray().join(stored), self._origin.records.user)  # type: ignore[arg-type]

    def items(self, ids: Sequence[str], stored: list[bytes | None]) -> np.ndarray:
        try:
            joined = b"".join(stored)  # type: ignore[arg-type]
        except TypeError:
            joined = b"".join([record or self._unseen_item(id_) for id_, record in zip(ids, stored, strict=True)])
        return np.frombuffer(joined, self._origin.records.item)

    def rank(
        self,
        shared: np.ndarray,
        user: np.ndarray,
        items: np.ndarray,
        context: np.ndarray,
        time: int,
        key: int,
        exploration: float,
        k: int,
    ) -> tuple[list[int], list[float], float]:
        """The top k places among `items`, their scores, and the chance of the first."""
        places, scores = np.empty(k, np.int64), np.empty(k)
        try:
            chance = self._rank(
                self._origin.settings, shared, user, items, context, time, key, exploration, places, scores
            )
        except FloatingPointError:
            raise BanditError(f"a score of {self.label} is not a number; scale the features") from None
        return places.tolist(), scores.tolist(), chance

    def score(
        self,
        shared: np.ndarray,
        users: np.ndarray,
        items: np.ndarray,
        contexts: np.ndarray,
        time: int,
        keys: np.ndarray,
        offsets: np.ndarray,
        pool_items: np.ndarray,
    ) -> np.ndarray:
        """One score for each entry of `pool_items`, which `offsets` divides among the users."""
        return self._score(self._origin.settings, shared, users, items, contexts, time, keys, offsets, pool_items)

    def _start_item(self, item_id: str) -> bytes:
        return self._origin.items(Items(pa.array([item_id]), self._average_item)).tobytes()
