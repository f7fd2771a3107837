"""The sample to which a policy is calibrated. It is drawn by position, so shards and chunks do not change it."""

from collections.abc import Iterable, Sequence

import numpy as np

from banditlib.learning.loop import Columns
from banditlib.policies.base import Sample

# Sampled events are held until all have been read.
_MAX_EVENTS = 2**19
_MAX_HELD_VALUES = 2**26
_MAX_REWARDS = 2**16
_MAX_ROWS = 4_096  # Of contexts, and of items.
_MAX_SENT_VALUES = 2**22


class Sampling:
    def __init__(self, segment_events: int, context_width: int) -> None:
        width = max(context_width, 1)
        self.stop = min(segment_events, _MAX_EVENTS, _MAX_HELD_VALUES // width)  # No later position is drawn.
        drawn = np.random.default_rng(0).permutation(self.stop)
        self._context_width = context_width
        self._gives_reward = _marked(drawn[:_MAX_REWARDS], self.stop)
        self._gives_context = _marked(drawn[: _row_limit(width)], self.stop)

    def part(self, held: Iterable[Columns]) -> list[np.ndarray]:
        """One shard's rewards, contexts behind their positions, and rows of items."""
        rewards, item_rows = [np.zeros(0)], [np.zeros(0)]
        contexts = [np.zeros((0, 1 + self._context_width))]
        for events in held:
            positions = events.position[: np.searchsorted(events.position, self.stop)]
            rewards.append(_rewards(events, np.flatnonzero(self._gives_reward[positions])))
            rows = np.flatnonzero(self._gives_context[positions])
            contexts.append(np.column_stack([positions[rows], events.context[rows]]))
            item_rows.append(_offered(events, rows))
        return [np.concatenate(rewards)[np.newaxis], np.concatenate(contexts), np.concatenate(item_rows)[np.newaxis]]


def join_parts(parts: Sequence[list[np.ndarray]], item_keys: np.ndarray, item_features: np.ndarray) -> Sample:
    """The order depends neither on the shards nor on how the items happen to be listed."""
    rewards, contexts, item_rows = zip(*parts, strict=True)
    numbered = np.concatenate(contexts)
    offered = np.unique(np.hstack(item_rows)).astype(np.int64)
    by_key = offered[np.argsort(item_keys[offered])]
    return Sample(
        contexts=numbered[np.argsort(numbered[:, 0]), 1:],
        rewards=np.sort(np.hstack(rewards)[0]),
        item_features=item_features[by_key[: _row_limit(item_features.shape[1])]],
    )


def _row_limit(width: int) -> int:
    return min(_MAX_ROWS, _MAX_SENT_VALUES // max(width, 1))


def _marked(positions: np.ndarray, count: int) -> np.ndarray:
    marks = np.zeros(count, bool)
    marks[positions] = True
    return marks


def _rewards(events: Columns, rows: np.ndarray) -> np.ndarray:
    """A simulation has shown nothing yet, so it gives the reward of each pool's first item."""
    rewards = events.reward[rows]
    if len(events.payoffs):
        rewards = rewards + events.payoffs[events.pool_offsets[events.pool[rows]]]
    return np.asarray(rewards * events.scale[rows] + 0.0 if len(events.scale) else rewards)  # The sum drops a -0.


def _offered(events: Columns, rows: np.ndarray) -> np.ndarray:
    """The distinct items in the pools of these events."""
    is_sampled = _marked(events.pool[rows], len(events.pool_offsets) - 1)
    return np.unique(events.pool_items[np.repeat(is_sampled, np.diff(events.pool_offsets))])
