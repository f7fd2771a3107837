"""The NumPy record types of a policy's state: its own fields behind those that the engine keeps."""

import math
from dataclasses import dataclass

import numpy as np

from banditlib.core.errors import BanditError
from banditlib.core.markers import DEFAULT_POLICY
from banditlib.policies.base import Fields, Layout, Policy, Shape

MAX_RECORD_VALUES = 200_000
_OWNERS = {"user": "each user's", "item": "each item's", "shared": "the shared"}

# What the report shows per user, then the reward model behind doubly robust estimates.
USER_TALLIES = ("events", "logged_reward", "matched", "clicks", "match_weight", "match_weight_reward")
_COMMON = ("updates", "evidence", "model_count", "model_sum")
TALLY_PLACES = len(_COMMON) + 1 + np.arange(len(USER_TALLIES))  # Among the numbers of any user's record.
_CONTEXT_MODEL = ("model_gram", "model_moment")
ENGINE_FIELDS = {*_COMMON, "clock", *USER_TALLIES, *_CONTEXT_MODEL}


@dataclass(frozen=True)
class Records:
    user: np.dtype
    item: np.dtype
    shared: np.dtype
    item_sums: np.ndarray  # Which of an item's values add up across shards.
    shared_sums: np.ndarray

    @classmethod
    def of(cls, policy: Policy, shape: Shape, models_context: bool = False) -> "Records":
        layout = policy.layout(shape)
        common: Fields = dict.fromkeys(_COMMON, ())
        model: Fields = dict.fromkeys(_CONTEXT_MODEL if models_context else (), (shape.user_features,))
        types = []
        for record, further in (("user", {}), ("item", model), ("shared", model)):
            fields = _fields(layout, shape, record)
            if _values_in(fields) > MAX_RECORD_VALUES:
                raise _too_large(policy, shape, record)
            fields += further.items()
            types.append(np.dtype([(name, np.float64, sides) for name, sides in fields], align=True))
        user, item, shared = types
        item_sums = _mask(item, common, layout.item_sums, model)
        shared_sums = _mask(shared, common, layout.shared_sums, model)
        return cls(user, item, shared, item_sums, shared_sums)


def as_matrix(records: np.ndarray) -> np.ndarray:
    """A view of records as rows of float64."""
    return records.view(np.float64).reshape(len(records), records.dtype.itemsize // 8)


def _fields(layout: Layout, shape: Shape, record: str) -> list[tuple[str, tuple[int, ...]]]:
    """The names and shapes in the "user", "item" or "shared" record."""
    common: Fields = dict.fromkeys(_COMMON, ())
    clock: Fields = {"clock": ()}  # For forgetting. Items go by the shared record's.
    groups: dict[str, list[Fields]] = {
        "user": [common, clock, dict.fromkeys(USER_TALLIES, ()), layout.user],
        "item": [common, {"features": (shape.item_features,)}, layout.item, layout.item_sums],
        "shared": [common, clock, layout.shared, layout.shared_sums],
    }
    return [field for group in groups[record] for field in group.items()]


def _values_in(fields: list[tuple[str, tuple[int, ...]]]) -> int:
    return sum(math.prod(sides) for _, sides in fields)


def _size(policy: Policy, shape: Shape, record: str) -> int:
    return _values_in(_fields(policy.layout(shape), shape, record))


def _too_large(policy: Policy, shape: Shape, record: str) -> BanditError:
    size = _size(policy, shape, record)
    excess = f"would keep {size:,} numbers in one record, over the limit of {MAX_RECORD_VALUES:,}"
    widths = {"user": shape.user_features, "item": shape.item_features}
    squared = [side for side, width in widths.items() if _grows_with_square(policy, shape, record, side, width)]
    if not squared:
        return BanditError(f"{policy.name} {excess}; use fewer features or another policy")
    causes = " and of ".join(f"the {widths[side]:,} {side} features" for side in squared)
    alternative = "" if policy.name == DEFAULT_POLICY else f"{DEFAULT_POLICY}, which takes wide features, or "
    return BanditError(
        f"{policy.name} {excess}, because {_OWNERS[record]} state grows with the square of {causes}; "
        f"use {alternative}fewer features"
    )


def _grows_with_square(policy: Policy, shape: Shape, record: str, side: str, width: int) -> bool:
    """Found by trying other widths of the "user" or "item" features, so that it holds for custom policies too."""

    def size_at(other_width: int) -> int:
        if side == "user":
            return _size(policy, shape._replace(user_features=other_width), record)
        return _size(policy, shape._replace(item_features=other_width), record)

    matters = size_at(1) < 0.9 * size_at(width)
    first_doubling = size_at(2 * width) - size_at(width)
    second_doubling = size_at(4 * width) - size_at(2 * width)
    # The second adds twice as much as the first if growth is linear, and up to four times if it is square.
    return matters and second_doubling > 2.5 * first_doubling


def _mask(record_type: np.dtype, *groups: Fields) -> np.ndarray:
    marked = np.zeros(1, record_type)
    for group in groups:
        for name in group:
            marked[name] = 1.0
    return as_matrix(marked)[0] == 1.0
