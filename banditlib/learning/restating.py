"""One policy's records, from one encoding to the next."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from banditlib.config import Config, Variant
from banditlib.core.carrying import Revision
from banditlib.core.encoding import Side
from banditlib.core.errors import BanditError
from banditlib.core.events import Items
from banditlib.core.markers import DEFAULT_POLICY
from banditlib.learning.loop import refresh_merged
from banditlib.learning.origin import Origin
from banditlib.policies.base import Model, Restates, Shape, UserRestater
from banditlib.policies.registry import traits_of

SIDES: tuple[Side, ...] = ("user", "item", "candidate")


def fixed_sides(variant: Variant) -> set[Side]:
    """Those whose features it could not change and keep what it has learnt."""
    if isinstance(variant.policy, Restates):
        return set()
    traits = traits_of(variant.policy, Shape(1, 1), deploys=False)
    is_own = ":" in variant.type  # No other built-in policy reads a candidate's features.
    reads = traits.user_features, traits.item_features, is_own and variant.policy.uses_context
    return {side for side, does in zip(SIDES, reads, strict=True) if does}


def open_sides(config: Config) -> set[Side]:
    return set(SIDES).difference(*map(fixed_sides, config.variants()))


def refuse_fixed_side(variant: Variant, side: Side, names: list[str]) -> None:
    if names and side in fixed_sides(variant):
        raise BanditError(
            f"{variant.label} cannot gain or refit the {side} feature '{names[0]}', as {DEFAULT_POLICY} can; "
            "replay a log that has the feature, and name that run in start_from"
        )


class Restated(NamedTuple):
    shared: np.ndarray
    items: np.ndarray  # In the order given.
    users: "Users"


class Users(NamedTuple):
    """It holds no compiled code, so a task can be sent it."""

    old: np.dtype
    new: np.dtype
    restate: UserRestater | None

    def __call__(self, old: np.ndarray) -> np.ndarray:
        new = np.zeros(len(old), self.new)
        _copy_alike(new, old)
        if self.restate:
            self.restate(old, new)
        return new


def restate(
    variant: Variant,
    config: Config,
    revision: Revision,
    shared: bytes,
    items: Mapping[str, bytes],
    listed: Mapping[str, np.ndarray],
) -> Restated:
    """`items` are in order of id. Those that are not `listed` with their new features carry their old ones over."""
    for side in SIDES:
        refuse_fixed_side(variant, side, revision.changed_names(side))
    shapes = config.shape_of(revision.old), config.shape_of(revision.new)
    before, after = (Origin(variant, shape) for shape in shapes)
    old_shared = np.frombuffer(shared, before.records.shared)
    old_items = np.frombuffer(b"".join(items.values()), before.records.item)

    features = old_items["features"]
    if revision.changes("item"):
        features = carried_items(revision, features)
        for row, item_id in enumerate(items):
            features[row] = listed.get(item_id, features[row])
    new_shared, new_items = after.shared(), after.items(Items(pa.array(list(items), pa.string()), features))
    _copy_alike(new_shared, old_shared)
    _copy_alike(new_items, old_items)
    new_items["features"] = features

    of_users = None
    if isinstance(variant.policy, Restates):
        old, new = Model(shapes[0], old_shared[0], old_items), Model(shapes[1], new_shared[0], new_items)
        of_users = variant.policy.restate(revision, old, new)
        after.compile(refresh_merged)(after.settings, new_shared, new_items, np.arange(len(new_items)))
    return Restated(new_shared, new_items, Users(before.records.user, after.records.user, of_users))


def carried_items(revision: Revision, features: np.ndarray) -> np.ndarray:
    """An item that has no features stays without."""
    carried = revision.forward("item").applied(features)
    carried[~features[:, 1:].any(axis=1), 1:] = 0.0
    return carried


def _copy_alike(target: np.ndarray, source: np.ndarray) -> None:
    for name in target.dtype.names or ():
        if target.dtype[name] == source.dtype[name]:
            target[name] = source[name]
