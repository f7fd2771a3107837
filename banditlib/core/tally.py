"""What a run adds up besides its metrics: by group of users, by item and by hour, for one segment or for all so far."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa

# The columns of a group's sums. Those of each policy follow, in order of label.
LOG_TERMS = ("events", "logged_reward")
YARDSTICKS = SINGLE_ITEM, UNIFORM = ("single_item", "uniform")
YARDSTICK_TERMS = ("match_weight", "match_weight_reward")
POLICY_TERMS = (
    *("match_weight", "match_weight_reward", "weight", "weight_reward"),
    *("kept_weight", "kept_weight_reward", "robust"),
)
FIRST_POLICY_COLUMN = len(LOG_TERMS) + len(YARDSTICKS) * len(YARDSTICK_TERMS)

# The columns of an item's sums, with w = 1/ρ. A lesson is the reward as policies learn it. An hour has the first two.
# CHOSEN is Σw over the events on which it was also the best single item.
EVENTS, REWARD, WEIGHT, WEIGHTED_LESSON, CHOSEN = ITEM_COLUMNS = range(5)
ITEM_PRIOR = 50.0  # An item's mean is shrunk as if so many more events had earned the mean of all.
MAX_ITEMS = 10_000

# A large reward's row has it, its user's group, the weight of each yardstick, and each policy's match weight.
LARGEST_REWARDS = 11
EFFECT_EVENTS = 128  # On so many events of the latest segments, the effects of features are measured.


def user_groups(policies: int) -> int:
    """With 256 an interval's width is known to 4%. A large sweep has fewer, since each slice has them all."""
    return 256 if policies <= 20 else 64


class Part(NamedTuple):
    """A slice, a further outcome, a kind of traffic, or a stretch of one segment. With none it is the whole log."""

    column: str | None = None
    value: str | None = None
    outcome: str | None = None
    traffic: str | None = None
    stretch: int | None = None


WHOLE = Part()


class Keyed(NamedTuple):
    keys: pa.Array
    sums: np.ndarray  # A row for each key.

    def plus(self, other: "Keyed") -> "Keyed":
        """These keys come first."""
        if not len(self.keys) or not len(other.keys):
            return self if len(self.keys) else other
        both = pa.concat_arrays([self.keys, other.keys]).dictionary_encode()
        sums = np.zeros((len(both.dictionary), self.sums.shape[1]))
        sums[: len(self.keys)] = self.sums
        sums[both.indices.to_numpy()[len(self.keys) :]] += other.sums
        return Keyed(both.dictionary, sums)

    def take(self, rows: np.ndarray) -> "Keyed":
        return Keyed(self.keys.take(rows), self.sums[rows])

    def then(self, later: "Keyed") -> "Keyed":
        """Of items. Those that were shown longest ago make room."""
        keys, sums = later.plus(self)
        return Keyed(keys[:MAX_ITEMS], sums[:MAX_ITEMS])


NO_ITEMS = Keyed(pa.array([], pa.string()), np.zeros((0, len(ITEM_COLUMNS))))
NO_HOURS = Keyed(pa.array([], pa.int64()), np.zeros((0, 2)))


def items_of_shards(shards: Sequence[Keyed]) -> Keyed:
    """The commonest."""
    total = NO_ITEMS
    for shard in shards:
        total = total.plus(shard)
    return total.take(np.argsort(-total.sums[:, EVENTS], kind="stable")[:MAX_ITEMS])


def item_scores(sums: np.ndarray) -> np.ndarray:
    """Each item's mean lesson, if all visitors had been equally likely to see it."""
    events, weight, weighted_lesson = sums.sum(axis=0)[[EVENTS, WEIGHT, WEIGHTED_LESSON]]
    if not events:
        return np.full(len(sums), -np.inf)
    prior = ITEM_PRIOR / events
    return np.asarray((sums[:, WEIGHTED_LESSON] + prior * weighted_lesson) / (sums[:, WEIGHT] + prior * weight))


class Effects(NamedTuple):
    events: float = 0.0
    squares: np.ndarray = np.zeros((0, 0))  # By policy and feature: a sum over those events.

    def plus(self, other: "Effects", share: float = 1.0) -> "Effects":
        if not self.events or self.squares.shape != other.squares.shape:  # The features may have changed.
            return self if self.events else other
        return Effects(self.events + share * other.events, self.squares + share * other.squares)

    def then(self, later: "Effects") -> "Effects":
        """Earlier events count only as far as the later ones are too few."""
        return later.plus(self, min(max(EFFECT_EVENTS - later.events, 0.0) / max(self.events, 1.0), 1.0))


def largest_of(*parts: np.ndarray) -> np.ndarray:
    rows = np.concatenate([part for part in parts if len(part)] or [np.zeros((0, 1))])
    return rows[np.argsort(-np.abs(rows[:, 0]), kind="stable")[:LARGEST_REWARDS]]


@dataclass(frozen=True)
class Tally:
    users: Mapping[Part, np.ndarray] = field(default_factory=dict)  # By group and column.
    items: Keyed = NO_ITEMS
    hours: Keyed = NO_HOURS  # Since 1970.
    largest: np.ndarray = field(default_factory=largest_of)  # Of the rewards other than 0 and 1.
    effects: Effects = field(default_factory=Effects)

    @classmethod
    def of_shards(cls, shards: Sequence[Self]) -> Self:
        """Added in the order given, which fixes the rounding."""
        users: dict[Part, np.ndarray] = {}
        hours, effects = NO_HOURS, Effects()
        for shard in shards:
            users |= {part: users.get(part, 0.0) + sums for part, sums in shard.users.items()}
            hours, effects = hours.plus(shard.hours), effects.plus(shard.effects)
        items = items_of_shards([shard.items for shard in shards])
        return cls(users, items, hours, largest_of(*(shard.largest for shard in shards)), effects)

    def stretches(self) -> list[np.ndarray]:
        """Of one segment, in order."""
        numbers = sorted(part.stretch for part in self.users if part.stretch is not None)
        return [self.users[Part(stretch=number)] for number in numbers]

    def then(self, segment: Self) -> Self:
        """The log's, once it has one more segment."""
        users = dict(self.users)
        users |= {part: users.get(part, 0.0) + sums for part, sums in segment.users.items() if part.stretch is None}
        for sums in segment.stretches():
            users[WHOLE] = users.get(WHOLE, 0.0) + sums
        items, hours = self.items.then(segment.items), self.hours.plus(segment.hours)
        largest = largest_of(self.largest, segment.largest)
        return type(self)(users, items, hours, largest, self.effects.then(segment.effects))
