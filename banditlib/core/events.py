"""Events in columns: what every reader produces and the engine consumes."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from banditlib.compiled.bytes import joined_spans
from banditlib.compiled.draws import text_keys
from banditlib.compiled.jit import routine
from banditlib.core import extras as extra
from banditlib.core.extras import Extras

# Users fall into fixed buckets, and a shard is a set of buckets. So a stored log suits any number of shards.
BUCKETS = 64
MAX_POOL_SIZE = 100_000
ANONYMOUS = ""  # In place of a user id. Each such visit is a new user's, of whom nothing is kept.

NEW_ITEM = ""  # In place of an item id. Its record stands for every candidate that a live log has not stored.

_SMALL_NUMBER_DIGITS = 4
_DENSE = 8
_PER_EVENT = ("position", "time", "user", "pool", "shown", "reward", "propensity", "context")


class Items(NamedTuple):
    """Items and their observed features. An item without features has the single feature 1."""

    ids: pa.Array
    features: np.ndarray  # float64, one row per id

    @classmethod
    def of(cls, by_id: Mapping[str, np.ndarray], width: int) -> "Items":
        return cls(pa.array(list(by_id), pa.string()), np.array(list(by_id.values()), np.float64).reshape(-1, width))

    def by_id(self) -> dict[str, np.ndarray]:
        """Of several rows with one id, the last counts."""
        return dict(zip(self.ids.to_pylist(), self.features, strict=True))


@dataclass(frozen=True)
class Events:
    """Some events of one segment, in order, with the ids and pools that they refer to.

    A simulation also has `payoffs`, the expected reward of each entry of `pool_items`. Its `reward` is then the noise
    to add to the chosen payoff, and `shown` and `propensity` are not read.
    """

    position: np.ndarray  # int64: the place among the segment's accepted events
    time: np.ndarray  # int64: microseconds since 1970
    user: np.ndarray  # int32: index into user_ids
    pool: np.ndarray  # int32: index into pool_offsets
    shown: np.ndarray  # int32: the logged item's place in its pool
    reward: np.ndarray  # float64
    propensity: np.ndarray  # float64
    context: np.ndarray  # float32, one row of user features per event
    user_ids: pa.Array
    item_ids: pa.Array
    pool_offsets: np.ndarray  # int64: pool p is pool_items[pool_offsets[p] : pool_offsets[p + 1]]
    pool_items: np.ndarray  # int32: index into item_ids
    payoffs: np.ndarray | None = None  # float64
    extras: Extras = field(default_factory=dict)
    offers: np.ndarray | None = None  # float32, a row of candidate features for each entry of pool_items

    def __len__(self) -> int:
        return len(self.position)

    @property
    def shown_items(self) -> np.ndarray:
        """Each event's logged item, as an index into item_ids."""
        return np.asarray(self.pool_items[self.pool_offsets[self.pool] + self.shown])

    @property
    def weights(self) -> np.ndarray | None:
        """How many events each stands for, in a sampled log."""
        return self.extras[extra.WEIGHT].to_numpy() if extra.WEIGHT in self.extras else None

    @property
    def logged_chances(self) -> np.ndarray:
        """That the item was shown, and that the row was then kept."""
        return self.propensity if self.weights is None else self.propensity / self.weights

    @property
    def size(self) -> int:
        """How many values its features and pools hold."""
        return self.context.size + len(self.pool_items) + (0 if self.offers is None else self.offers.size)

    @property
    def are_late_rewards(self) -> bool:
        return extra.EARLIER in self.extras

    def as_earlier(self) -> "Events":
        """Late rewards' events as they were before."""
        outcomes = [key for key in self.extras if key.startswith(extra.OUTCOME)]
        extras = {**self.extras, **{key: self.extras[extra.EARLIER + key] for key in outcomes}}
        return replace(self, reward=self.extras[extra.EARLIER].to_numpy(), extras=extras)

    def take(self, rows: np.ndarray) -> "Events":
        """The events at these indexes, with only the ids and pools that they use."""
        return self._with_only(self._columns_at(rows), self._extras_at(rows))

    def compacted(self) -> "Events":
        """The same events, with only the ids and pools that they use."""
        return self.take(np.arange(len(self)))

    def _columns_at(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        return {name: getattr(self, name).take(rows, axis=0) for name in _PER_EVENT}

    def _extras_at(self, rows: np.ndarray) -> Extras:
        return {key: pc.take(column, rows, boundscheck=False) for key, column in self.extras.items()}

    def _with_only(self, columns: dict[str, np.ndarray], extras: Extras) -> "Events":
        """Events of these columns, without the ids and pools that none of them uses."""
        users, columns["user"] = renumber(columns["user"], len(self.user_ids))
        pools, columns["pool"] = renumber(columns["pool"], len(self.pool_offsets) - 1)
        offsets, pool_items = select_pools(self.pool_offsets, pools, self.pool_items)
        items, pool_items = renumber(pool_items, len(self.item_ids))
        return Events(
            **columns,
            user_ids=self.user_ids.take(users),
            item_ids=self.item_ids.take(items),
            pool_offsets=offsets,
            pool_items=pool_items,
            payoffs=None if self.payoffs is None else select_pools(self.pool_offsets, pools, self.payoffs)[1],
            extras=extras,
            offers=None if self.offers is None else select_pools(self.pool_offsets, pools, self.offers)[1],
        )

    def split(self, groups: int) -> Iterator[tuple[int, "Events"]]:
        """The events of each shard, or of each bucket, that has any."""
        group_of_user = (user_buckets(self.user_ids) % groups).astype(np.uint8)
        group = group_of_user[self.user]
        order = np.argsort(group, kind="stable")
        sizes = np.bincount(group, minlength=groups)
        bounds = np.append(0, sizes.cumsum()).tolist()
        # A whole column at a time, so that it is fetched from memory once and not for each group.
        ordered = self._columns_at(order)
        ordered_extras = self._extras_at(order)
        for number, (first, stop) in enumerate(itertools.pairwise(bounds)):
            if stop > first:
                columns = {name: column[first:stop] for name, column in ordered.items()}
                extras = {key: column[first:stop] for key, column in ordered_extras.items()}
                yield number, self._with_only(columns, extras)

    def in_order(self) -> "Events":
        """The same events sorted by position."""
        order = _order_of(self.position)
        return replace(self, extras=self._extras_at(order), **self._columns_at(order))

    @staticmethod
    def concatenate(parts: Sequence["Events"]) -> "Events":
        if len(parts) == 1:
            return parts[0]
        columns = {name: [getattr(part, name) for part in parts] for name in _PER_EVENT}
        user_ids, columns["user"] = _unite([part.user_ids for part in parts], columns["user"])
        item_ids, pool_items = _unite([part.item_ids for part in parts], [part.pool_items for part in parts])
        sizes = [np.diff(part.pool_offsets) for part in parts]
        first_pools = np.cumsum([0] + [len(size) for size in sizes[:-1]], dtype=np.int32)
        columns["pool"] = [pool + first for pool, first in zip(columns["pool"], first_pools, strict=True)]
        payoffs = [part.payoffs for part in parts if part.payoffs is not None]
        offers = [part.offers for part in parts if part.offers is not None]
        return Events(
            **{name: np.concatenate(values) for name, values in columns.items()},
            user_ids=user_ids,
            item_ids=item_ids,
            pool_offsets=np.concatenate([[0], *sizes]).cumsum(),
            pool_items=np.concatenate(pool_items),
            payoffs=np.concatenate(payoffs) if payoffs else None,
            extras=extra.concatenate([part.extras for part in parts], list(map(len, parts))),
            offers=np.concatenate(offers) if offers else None,
        )


def user_buckets(user_ids: pa.Array) -> np.ndarray:
    """Small numbers, which is what clusters are called, are dealt out in turn. Other ids go by their hash."""
    keys = text_keys(user_ids)
    is_short = pc.binary_length(user_ids).to_numpy() <= _SMALL_NUMBER_DIGITS
    if is_short.any():
        is_small = is_short & pc.ascii_is_decimal(user_ids).to_numpy(zero_copy_only=False)
        keys[is_small] = user_ids.filter(is_small).cast(pa.int64()).to_numpy()
    return keys % BUCKETS


def select_pools(offsets: np.ndarray, pools: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The offsets of these pools on their own, and their part of the `values`, which has a row for each entry."""
    return joined_spans(values, offsets.take(pools), offsets.take(pools + 1))


def renumber(indexes: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The distinct values among `indexes`, all below `count`, in rising order; and each index's place among them."""
    used, places = np.zeros(count, np.int64), np.empty(len(indexes), np.int32)
    indexes = indexes.view()
    indexes.flags.writeable = False  # So that the routine is compiled once.
    found = _renumber(indexes, used, np.zeros(count, np.int32), places)
    return used[:found], places


@routine
def _renumber(indexes: Any, used: Any, place_of_value: Any, places: Any) -> int:
    for row in range(len(indexes)):
        place_of_value[indexes[row]] = 1
    found = 0
    for value in range(len(used)):
        if place_of_value[value]:
            used[found], place_of_value[value] = value, found
            found += 1
    for row in range(len(indexes)):
        places[row] = place_of_value[indexes[row]]
    return found


def _unite(ids: list[pa.Array], indexes: list[np.ndarray]) -> tuple[pa.Array, list[np.ndarray]]:
    """One list of the distinct ids of all parts, and each part's indexes into that list."""
    encoded = pa.concat_arrays(ids).dictionary_encode()
    part_ends = np.cumsum([len(part) for part in ids[:-1]])
    places = np.split(encoded.indices.to_numpy(), part_ends)
    return encoded.dictionary, [place.take(index) for place, index in zip(places, indexes, strict=True)]


def _order_of(positions: np.ndarray) -> np.ndarray:
    """A stable argsort. Positions that are close together and all differ are put straight in their places."""
    if len(positions) and (span := int(np.ptp(positions)) + 1) <= _DENSE * len(positions):
        places = np.full(span, -1, np.int32)
        places[positions - positions.min()] = np.arange(len(positions), dtype=np.int32)
        order = places[np.flatnonzero(places >= 0)]
        if len(order) == len(positions):
            return order.astype(np.intp)
    return np.argsort(positions, kind="stable")
