"""The engine in this process, without Spark or tables. Its results equal a Spark run's to the bit."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa

from banditlib.config import Config
from banditlib.core.events import Events, Items
from banditlib.core.tally import Tally
from banditlib.learning.learner import Learner
from banditlib.learning.metrics import segment_metrics
from banditlib.learning.plan import Plan, Segment
from banditlib.learning.worker import Piece, Worker


class Choices(NamedTuple):
    """By policy label, one value for each event of a segment."""

    choice: dict[str, np.ndarray]  # The place in the pool. Without `score_all`, a replay may give NO_CHOICE.
    weight: dict[str, np.ndarray]  # 1/propensity on a match, else 0.


def describe(number: int, events: Events) -> Segment:
    return Segment(
        number=number,
        events=len(events),
        first_time=int(events.time.min()),
        min_propensity=float(events.propensity.min()),
        max_propensity=float(events.propensity.max()),
        last_time=int(events.time.max()),
    )


class LocalRun:
    """Feed it segments in order. `items` must hold every item that they mention."""

    worker: Worker

    def __init__(self, config: Config, items: Items, score_all: bool = False, has_user_ids: bool = False) -> None:
        config.refuse_removed_settings()
        self._config = config
        self._items = items
        self._score_all = score_all
        self._has_user_ids = has_user_ids
        self.tallies: list[Tally] = []  # Of each segment.
        self.labels = [variant.label for variant in config.variants()]
        self.pairs = np.zeros((len(self.labels), len(self.labels), 3))
        self._metrics: list[pa.Table] = []

    def feed(self, events: Events) -> Choices:
        """Learn one segment, whose positions count from 0."""
        segment = describe(len(self._metrics), events)
        if segment.number == 0:
            item_features = self._items.features.shape[1]
            user_features = events.context.shape[1]
            item_count = len(np.unique(events.pool_items))
            offered = 0 if events.offers is None else events.offers.shape[1]
            config = self._config.sized(self._config.shape(item_features, user_features, offered), item_count)
            plan = Plan(
                config,
                item_features,
                user_features,
                segment,
                self._score_all,
                has_user_ids=self._has_user_ids,
                candidate_features=offered,
            )
            self.worker = Worker(plan, self._items, range(self._config.shards))
        choices = np.empty((len(self.labels), len(events)), np.int32)
        weights = np.empty(choices.shape)

        def observe(positions: np.ndarray, choice: np.ndarray, weight: np.ndarray) -> None:
            choices[:, positions] = choice
            weights[:, positions] = weight

        pieces = (Piece(0, shard, part) for shard, part in events.split(self._config.shards))
        run = self.worker.run_segment(segment, pieces, observe)
        self.tallies.append(Tally.of_shards([own.finished(self._items.ids) for own in run.talliers.values()]))
        rows, pairs = segment_metrics(segment.number, self.labels, run.sums)
        self._metrics.append(rows)
        self.pairs += pairs
        return Choices(
            choice=dict(zip(self.labels, choices, strict=True)),
            weight=dict(zip(self.labels, weights, strict=True)),
        )

    @property
    def metrics(self) -> pa.Table:
        return pa.concat_tables(self._metrics)

    def learner(self, label: str) -> Learner:
        return self.worker.learners[self.labels.index(label)]

    def users(self, label: str) -> dict[str, np.void]:
        """Each user's record."""
        records = self.learner(label).users
        return {user_id: records[row] for user_id, row in self.worker.user_rows.items()}

    def items(self, label: str) -> dict[str, np.void]:
        """Each item's record."""
        records = self.learner(label).items.records
        return dict(zip(self._items.ids.to_pylist(), records, strict=True))
