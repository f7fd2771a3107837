"""A synthetic news site: articles that come and go, and visitors whose clicks follow known probabilities."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from banditlib.core.events import Events, Items
from banditlib.core.times import MICROSECONDS
from banditlib.formats.pools import distinct_pools

START = 1_241_136_000  # 1 May 2009, the first day of R6A.
DAY_SECONDS = 86_400
EVENTS_PER_DAY = 4_581_188  # R6A's average.
FIRST_ARTICLE_ID = 100_000

_TICK = 300  # R6A's times are heavily tied.
_LIFE = 18 * 3600
_GROUPS = 5  # Users and articles are described by their membership of five groups, and a constant.
_TASTES = 3
_PERSONAS = 24
_CTR = 0.036
_BATCH_ENTRIES = 2**19


class Visits(NamedTuple):
    """Consecutive visits with one pool."""

    seconds: np.ndarray
    context: np.ndarray
    pool: np.ndarray  # Article numbers, rising.
    shown: np.ndarray  # Place in the pool.
    click: np.ndarray
    probabilities: np.ndarray  # The true chance of a click on each candidate.

    @property
    def shown_probability(self) -> np.ndarray:
        return self.probabilities[np.arange(len(self.shown)), self.shown]


@dataclass(frozen=True)
class Structure:
    """The standard deviation of each effect on the logarithm of the click probability."""

    observed: float = 0.3  # Of user features with article features.
    quality: float = 0.35  # Of the article, hidden.
    taste: float = 0.3  # Of the user with the article, hidden.


class World:
    def __init__(
        self, events: int, days: int, seed: int, structure: Structure | None = None, pool_size: int = 20
    ) -> None:
        self.events = events
        self.days = days
        self._seed = seed
        structure = structure or Structure()
        rng = np.random.default_rng([seed, 0])
        # Articles are born and die at jittered, even intervals, which keeps pools near `pool_size`.
        gap = _LIFE / pool_size
        count = int(days * DAY_SECONDS / gap) + pool_size + 2
        slots = (np.arange(count) - pool_size) * gap
        self._born = slots + rng.uniform(-gap, gap, count)
        self._dies = slots + _LIFE + rng.uniform(0, 2 * gap, count) + gap

        vectors = _memberships(rng, max(2, round(0.6 * count)), 0.4)
        takes_commonest = rng.random(count) < 0.15  # Articles share vectors, so features cannot tell all apart.
        picks = np.where(takes_commonest, 0, rng.integers(len(vectors), size=count))
        ids = pa.array([str(FIRST_ARTICLE_ID + number) for number in range(count)])
        self.items = Items(ids, vectors[picks])

        self._personas = _memberships(rng, _PERSONAS, 0.5)[:, 1:]
        observed = rng.normal(size=(_GROUPS, _GROUPS)) @ self.items.features[:, 1:].T
        observed -= observed.mean(axis=1, keepdims=True)
        self._observed = observed * (structure.observed / (self._personas @ observed).std())
        taste = rng.normal(size=(_PERSONAS, _TASTES)) @ rng.normal(size=(_TASTES, count)) / np.sqrt(_TASTES)
        self._hidden = structure.quality * rng.normal(size=count) + structure.taste * taste
        unscaled_ctr = np.exp(self._personas @ self._observed + self._hidden).mean()
        self._hidden += np.log(_CTR / unscaled_ctr)

    def visits(self, day: int) -> Iterator[Visits]:
        """A day's visits, which depend on no other day's."""
        rng = np.random.default_rng([self._seed, 1, day])
        count = self.events // self.days + (day < self.events % self.days)
        ticks = DAY_SECONDS // _TICK
        for tick in range(ticks):
            now = day * DAY_SECONDS + tick * _TICK
            pool = np.flatnonzero((self._born <= now) & (now < self._dies))
            waiting = count * (tick + 1) // ticks - count * tick // ticks
            while waiting:
                size = min(waiting, max(1, _BATCH_ENTRIES // len(pool)))
                yield self._draw(rng, size, START + now, pool)
                waiting -= size

    def day(self, day: int) -> tuple[Events, np.ndarray]:
        """A day as the reader would give it, users still anonymous; and the true probability of each logged click."""
        parts = []
        truths = []
        for visits in self.visits(day):
            truths.append(visits.shown_probability)
            parts.append(visits._replace(probabilities=np.empty(0)))  # A whole day's would fill the memory.
        counts = [len(part.shown) for part in parts]
        pool_sizes = np.array([len(part.pool) for part in parts])
        entries = np.concatenate([part.pool for part in parts]).astype(np.int32)
        offsets, items, pool_of_part, _ = distinct_pools(np.append(0, pool_sizes.cumsum()), entries)
        events = Events(
            position=np.arange(sum(counts)),
            time=np.concatenate([part.seconds for part in parts]) * MICROSECONDS,
            user=np.zeros(sum(counts), np.int32),
            pool=np.repeat(pool_of_part, counts),
            shown=np.concatenate([part.shown for part in parts], dtype=np.int32),
            reward=np.concatenate([part.click for part in parts], dtype=np.float64),
            propensity=np.repeat(1.0 / pool_sizes, counts),
            context=np.concatenate([part.context for part in parts], dtype=np.float32),
            user_ids=pa.array([""]),
            item_ids=self.items.ids,
            pool_offsets=offsets,
            pool_items=items,
        )
        return events, np.concatenate(truths)

    def _draw(self, rng: np.random.Generator, size: int, seconds: int, pool: np.ndarray) -> Visits:
        # A visitor's features are a blurred picture of a persona, whose taste they show only in part.
        persona = rng.integers(_PERSONAS, size=size)
        blurred = self._personas[persona] + 0.08 * rng.standard_exponential((size, _GROUPS))
        context = _with_constant(blurred / blurred.sum(axis=1, keepdims=True))
        observed = np.einsum("eg,ga->ea", context[:, 1:], self._observed[:, pool])
        hidden = self._hidden[:, pool][persona]
        probabilities = np.minimum(np.exp(observed + hidden), 1.0)
        shown = rng.integers(len(pool), size=size)
        click = rng.random(size) < probabilities[np.arange(size), shown]
        return Visits(np.full(size, seconds), context, pool, shown, click, probabilities)


def _memberships(rng: np.random.Generator, count: int, concentration: float) -> np.ndarray:
    return _with_constant(rng.dirichlet(np.full(_GROUPS, concentration), count))


def _with_constant(shares: np.ndarray) -> np.ndarray:
    rounded = np.rint(shares * 1e6) / 1e6  # To the six decimals that a file holds.
    return np.column_stack([np.ones(len(shares)), rounded])
