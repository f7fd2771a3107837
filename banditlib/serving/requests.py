"""Checking what a caller asks of a model, and giving it an id, a time and a key for its draws."""

import copy
import logging
import os
import random
import time
from collections.abc import Iterable
from numbers import Real
from typing import Any

import numpy as np

from banditlib.core.errors import BanditError
from banditlib.core.events import ANONYMOUS
from banditlib.core.messages import CANDIDATE_FEATURES, KEYS_OF_POOL_AND_TEST, RECORD_KEYS
from banditlib.formats.table.columns import fold
from banditlib.serving.candidates import Pool, id_text, is_whole
from banditlib.serving.decisions import Request
from banditlib.serving.features import NO_OFFERS, Features

_KEY_BITS = 63
_MOST_WARNINGS = 20
_FOLDED_KEYS = frozenset(map(fold, (*RECORD_KEYS, "policy", "position")))

logger = logging.getLogger(__name__)


class Requests:
    def __init__(self, features: Features, whole_ids: bool, seed: int | None) -> None:
        self.features = features
        self._whole_ids = whole_ids
        self._seeded = None if seed is None else random.Random(int(seed))
        self._unused: set[str] = set()  # The names that have been warned of.

    def with_features(self, features: Features) -> "Requests":
        """Its draws go on."""
        other = copy.copy(self)
        other.features = features
        return other

    def new(self, user: Any, pool: Pool, k: Any, features: Any, key: int | None = None) -> Request:
        """A `key` fixes its draws."""
        if (type(k) is not int and not is_whole(k)) or not 1 <= k <= len(pool.ids):
            raise BanditError(f"k must be a whole number from 1 to the {len(pool.ids)} distinct candidates, not {k!r}")
        user_id, context, logged_features = self.visitor(user, features)
        if logged_features and (taken := (logged_features.keys() & KEYS_OF_POOL_AND_TEST) - pool.recorded.keys()):
            raise BanditError(f"a feature cannot be named {min(taken)} here, since the record needs that key")
        offers = NO_OFFERS
        if pool.features or self.features.candidate_names:
            offers, lists = self.features.encode_candidates(pool.features, len(pool.ids))
            if taken := logged_features.keys() & self.features.candidate_names:
                raise BanditError(f"{min(taken)} is a feature of this run's candidates, and cannot be the visitor's")
            if taken := {name for name in lists if name in logged_features or fold(name) in _FOLDED_KEYS}:
                raise BanditError(f"a candidate's feature cannot be named {min(taken)}, since the record has that key")
            logged_features |= lists
        if len(logged_features) > len(self.features.names):
            self._warn_of_unused(logged_features)
        if pool.features:
            logged_features[CANDIDATE_FEATURES] = list(lists)

        # The id is not seeded: two services with one seed must not log events that count as each other's duplicates.
        noise = os.urandom(16)
        if key is None:
            key = self._seeded.getrandbits(_KEY_BITS) if self._seeded else int.from_bytes(noise) % 2**_KEY_BITS
        return Request(noise.hex(), time.time(), key, user_id, context, logged_features, pool, offers)

    def _warn_of_unused(self, given: Iterable[str]) -> None:
        for name in {*given}.difference(self.features.names, self.features.candidate_names, self._unused):
            if len(self._unused) < _MOST_WARNINGS:
                self._unused.add(name)
                logger.warning(
                    "The model has no feature %r. It is recorded, and has no effect unless the run takes it up",
                    name[:100],
                )

    def visitor(self, user: Any, features: Any) -> tuple[str, np.ndarray, dict[str, Any]]:
        """Their id, their context, and the fields that a record has for it."""
        is_clustered = self.features.centres is not None
        if is_clustered and user is None and features is None and self.features.names:
            raise BanditError("give a user, or the features of one")
        user_id = None if user is None else id_text(user, "user", self._whole_ids)
        context, logged_features = self.features.encode(features, user_id)
        return user_id or (self.features.cluster(context) if is_clustered else ANONYMOUS), context, logged_features


def check_draws(exploration: Any, seed: Any) -> None:
    if isinstance(exploration, bool) or not isinstance(exploration, Real) or not 0 <= float(exploration) <= 1:
        raise BanditError(f"exploration must be a number from 0 to 1, not {exploration!r}")
    if seed is not None and not is_whole(seed):
        raise BanditError(f"seed must be a whole number, not {seed!r}")
