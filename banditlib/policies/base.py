"""What a policy is: settings, a layout of state, and a few compiled functions over that state."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, Protocol, runtime_checkable

import numpy as np

from banditlib.compiled.jit import Record, kernel
from banditlib.core.carrying import Revision
from banditlib.core.settings import Settings
from banditlib.policies.recall import Known

Fields = Mapping[str, tuple[int, ...]]

# What a policy's `probe` says of the first candidate.
NOT_PROBED, BEATEN, UNBEATEN = range(3)


class Shape(NamedTuple):
    """What a policy may know of the run."""

    item_features: int
    user_features: int
    merged: bool = False  # Whether item and shared state are merged at the end of each window.
    candidate_features: int = 0


class Event(NamedTuple):
    """One visit, as the kernels see it."""

    context: Any  # The user's features, float32. Empty unless the policy sets `uses_context`.
    time: int  # Microseconds since 1970.
    key: int  # For `uniform(key, n)` and `normal(key, n)` with n ≥ 0.
    explore: bool  # False in the deployment bucket, where the policy should play its best guess.
    # The `candidate_features` of each candidate in turn, float32. In `update`, only the shown one's. As `context`.
    offers: Any


class VisitNotes(NamedTuple):
    """Policies for which these are equal share a row of numbers for each event. Its first is 0 until it is filled."""

    size: int
    depend_on: tuple[bytes, ...]  # Besides the context.


@dataclass(frozen=True)
class Layout:
    """The float64 fields of each record, by name and shape. `()` is a single number.

    Every record also has `updates`, which the engine counts, and `evidence`, the same count less what was forgotten.
    An item has its `features`. When shards are merged, their changes to the `sums` are added; other fields come from
    the last shard that changed the record, and then `refresh_item` and `refresh_shared` run. A user's `theta` and an
    item's `hidden` get columns in the tables.
    """

    user: Fields = field(default_factory=dict)
    item: Fields = field(default_factory=dict)
    item_sums: Fields = field(default_factory=dict)
    shared: Fields = field(default_factory=dict)
    shared_sums: Fields = field(default_factory=dict)


class Policy(Settings):
    """A way to choose among candidates and to learn from the reward. Its fields are its settings."""

    name: ClassVar[str]
    uses_context: ClassVar[bool] = False
    can_forget: ClassVar[bool] = False  # Whether the `forget` kernels cover all that it learns.
    spreads: ClassVar[bool] = False  # Whether a service draws its choice, and takes each bonus as that item's doubt.

    @classmethod
    def inherited(cls, stored: Mapping[str, Any]) -> dict[str, Any]:
        """The settings to take from a stored run that is resumed or started from, unless they are given."""
        return {}

    def sized(self, shape: Shape, item_count: int) -> dict[str, Any]:
        """The settings for a new run whose first segment has this many items, unless they are given."""
        return {}

    def layout(self, shape: Shape) -> Layout:
        return Layout()

    def merges_early(self) -> bool:
        """Whether a young model's shards also merge within windows, at growing intervals."""
        return False

    def reward_limit(self, deploys: bool) -> int | None:
        """How many rewards can change its choices with these settings, or None for any number.

        `deploys` says whether the run has a deployment bucket, where the policy plays its best guess.
        """
        return None

    def notices(self, shared: np.void) -> dict[str, int]:
        """What the report should say, with how often it has happened so far."""
        return {}

    def constants(self, shape: Shape) -> dict[str, float]:
        """The fields of the `settings` record that kernels receive: by default every number and flag."""
        return {name: float(value) for name, value in self if isinstance(value, int | float)}

    def start_users(self, users: np.ndarray, keys: np.ndarray) -> None:
        """Fill the zeroed records of new users. `keys` seed draws by (seed, policy, id)."""

    def start_items(self, items: np.ndarray, keys: np.ndarray) -> None:
        """Fill the records of new items, which hold only their features."""

    def start_shared(self, shared: np.ndarray, keys: np.ndarray) -> None:
        """Fill the one record that all users share."""

    def visit_notes(self, shared: np.void, item_type: np.dtype) -> VisitNotes | None:
        """What `probe` works out from the visit alone, so that the settings of a sweep can share it."""
        return None

    def clear_hidden(self, items: np.ndarray) -> None:
        """Take the hidden features out of copies of some items, so that an explanation can tell what they add."""
        if "hidden" in (items.dtype.names or ()):
            items["hidden"] = 0.0

    def taste_vectors(self, shared: np.void, items: np.ndarray) -> np.ndarray:
        """A row for each item. Those that point the same way appeal to the same users."""
        if "hidden" not in (items.dtype.names or ()) or items["hidden"].ndim != 2:
            return np.zeros((len(items), 0))
        return items["hidden"] * (items["updates"] > 0)[:, np.newaxis]  # Any other has only its start.

    @staticmethod
    @kernel
    def score(
        settings: Record, shared: Record, user: Record, items: Any, candidates: Any, event: Event, scores: Any
    ) -> float:
        """Set `scores[k]` for each `items[candidates[k]]`, and return the chance of choosing uniformly instead.

        The highest score is played and ties are drawn fairly. Scoring changes no state, and neither a score nor the
        returned chance may depend on which other candidates are present.
        """
        raise NotImplementedError("a policy must define score")

    @staticmethod
    @kernel
    def probe(
        settings: Record,
        shared: Record,
        user: Record,
        items: Any,
        candidates: Any,
        event: Event,
        scores: Any,
        notes: Any,
    ) -> int:
        """Say whether another candidate scores higher than the first, if that is quicker than `score`.

        It is only for policies that never choose uniformly. `scores` is scratch. `notes` is empty, or the
        event's row of `visit_notes`.
        """
        return NOT_PROBED

    @staticmethod
    @kernel
    def update(settings: Record, shared: Record, user: Record, item: Record, event: Event, reward: float) -> None:
        """Learn from one reward. The `updates` of all three records already count it."""

    @staticmethod
    @kernel
    def amend(
        settings: Record, shared: Record, user: Record, item: Record, event: Event, earlier: float, reward: float
    ) -> None:
        """An event that was learnt with the `earlier` reward has turned out to earn another.

        Without this kernel, the records move by the difference between what `update` makes of the two.
        """

    @staticmethod
    @kernel
    def recall_user(settings: Record, shared: Record, user: Record, known: Known) -> None:
        """Bring a visitor up to date with the items that they recall, before they are scored. Change only the user."""

    @staticmethod
    @kernel
    def revise(settings: Record, shared: Record, user: Record, known: Known, absence: int) -> int:
        """After `update`, change the sums of items that the user recalls. Return how many rows of `known.found` did.

        Nothing reads the user's record until they have come again, after at least `absence` updates of others.
        """
        return 0

    @staticmethod
    @kernel
    def refresh_item(settings: Record, item: Record) -> None:
        """Recompute whatever derives from the item's sums, after a merge."""

    @staticmethod
    @kernel
    def fold_item(settings: Record, shared: Record, item: Record) -> None:
        """Bring a refreshed item and the shared record into agreement, before `refresh_shared`."""

    @staticmethod
    @kernel
    def refresh_shared(settings: Record, shared: Record) -> None:
        """Recompute whatever derives from the shared sums, after a merge."""

    @staticmethod
    @kernel
    def forget_user(settings: Record, user: Record, keep: float) -> None:
        """Keep only this share of what the user's sums hold beyond the prior, and recompute what derives from them."""

    @staticmethod
    @kernel
    def forget_item(settings: Record, item: Record, start: Record, keep: float) -> None:
        """The same for an item, which began as `start`. Change only sums: a merge and its refreshes follow."""

    @staticmethod
    @kernel
    def forget_shared(settings: Record, shared: Record, keep: float) -> None:
        """The same for the shared sums."""


class Sample(NamedTuple):
    """Events from the start of a segment, whatever their shard. It does not say which item earned which reward."""

    contexts: np.ndarray
    rewards: np.ndarray
    item_features: np.ndarray  # Of the items in their pools.


@runtime_checkable
class Calibrated(Protocol):
    def wants_sample(self, shared: np.void) -> bool:
        """Asked before each segment that has events."""

    def calibrate(self, shared: np.void, shape: Shape, sample: Sample) -> None:
        """Fill fields of the shared record. `describe_items` and `refresh_shared` follow."""

    def describe_items(self, shared: np.void, items: np.ndarray) -> None:
        """Fill the fields that depend on the items' features and on what was fitted."""

    def user_weights(self, shared: np.void, users: np.ndarray) -> np.ndarray:
        """The column `theta` of these users."""


class Model(NamedTuple):
    """One policy's records but its users'."""

    shape: Shape
    shared: np.void
    items: np.ndarray


UserRestater = Callable[[np.ndarray, np.ndarray], None]  # It fills in new records of users from their old ones.


@runtime_checkable
class Restates(Protocol):
    def restate(self, revision: Revision, old: Model, new: Model) -> UserRestater:
        """Express what was learnt in another encoding. `fold_item` and `refresh_shared` follow.

        The new records already have the items' features, and each field whose shape is the same as before.
        """


@runtime_checkable
class FoldsFeatures(Protocol):
    def refold_item(self, shared: np.void, item: np.void, features: np.ndarray) -> None:
        """Restate the item's part of the shared sums for the `features` that it is about to get.

        `refresh_shared` follows.
        """
