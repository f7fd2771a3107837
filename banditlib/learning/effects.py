"""How much each feature matters to a policy: how far it moves candidates' scores against each other when shuffled."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from banditlib.core.encoding import Span
from banditlib.core.tally import Effects
from banditlib.learning.learner import Learner
from banditlib.learning.loop import NO_ROW, Columns, Rules
from banditlib.policies.fixed import FixedPolicy

_CANDIDATES = 16  # Of each pool.


def measure_effects(
    learners: Sequence[Learner], rules: Rules, events: Columns, count: int, features: Sequence[Span]
) -> Effects:
    """On up to `count` of these events. The policies are in order of label, and none is changed."""
    rows = np.unique(np.linspace(0, len(events.time) - 1, count).astype(np.int64))
    sample, user_rows, item_rows = _sample(events, rows)
    rules = rules._replace(learning_share=0.0, teach_until=-(2**63), doubly_robust=False, score_all=True, learns=False)
    offered = np.arange(sample.largest_pool) < np.diff(sample.pool_offsets)[:, np.newaxis]
    squares = np.zeros((len(learners), len(features)))
    for own, learner in zip(squares, sorted(learners, key=lambda learner: learner.label), strict=True):
        if isinstance(learner.policy, FixedPolicy):
            continue
        described = learner.items.records["features"][item_rows]
        usual = learner.trial_scores(rules, sample, user_rows, item_rows, described)
        for number, feature in enumerate(features):
            if feature.side == "item":
                scores = learner.trial_scores(rules, sample, user_rows, item_rows, _shuffled(described, feature))
            elif learner.policy.uses_context:
                shuffled = sample._replace(context=_shuffled(sample.context, feature))
                scores = learner.trial_scores(rules, shuffled, user_rows, item_rows, described)
            else:
                continue
            own[number] = _moves(usual, scores, offered)
    return Effects(len(rows), squares)


def _sample(events: Columns, rows: np.ndarray) -> tuple[Columns, np.ndarray, np.ndarray]:
    """Those events with their users and items numbered anew, and the rows of the state that the numbers stand for."""
    starts = events.pool_offsets[events.pool[rows]]
    whole_sizes = events.pool_offsets[events.pool[rows] + 1] - starts
    sizes = np.minimum(whole_sizes, _CANDIDATES)
    entries = [
        start + np.arange(size) * whole // size for start, whole, size in zip(starts, whole_sizes, sizes, strict=True)
    ]
    items = pa.array(events.pool_items[np.concatenate(entries)]).dictionary_encode()  # In an order of the log's own.
    item_rows, pool_items = items.dictionary.to_numpy(), items.indices.to_numpy()
    user_rows, users = np.unique(events.user[rows], return_inverse=True)
    numbers = np.arange(len(rows), dtype=np.int32)
    sample = events._replace(
        **{name: getattr(events, name)[rows] for name in ("time", "reward", "propensity", "context")},
        position=np.zeros(len(rows), np.int64),
        user=users.astype(np.uint32),
        pool=numbers,
        shown=0 * numbers,
        pool_offsets=np.append(0, sizes.cumsum()),
        pool_items=pool_items.astype(np.uint32),
        scale=np.empty(0),
        slot=0 * numbers[: len(events.slot)],
        page=numbers[: len(events.page)],
        largest_pool=int(sizes.max()),
        anonymous_row=NO_ROW,
    )
    return sample, user_rows, item_rows


def _shuffled(vectors: np.ndarray, feature: Span) -> np.ndarray:
    shuffled = vectors.copy()
    shuffled[:, feature.start : feature.stop] = np.roll(vectors[:, feature.start : feature.stop], len(vectors) // 2, 0)
    return shuffled


def _moves(usual: np.ndarray, scores: np.ndarray, offered: np.ndarray) -> float:
    """The sum over events of the variance of the moves. It is halved, since each is a gap between two draws."""
    counted = offered & np.isfinite(usual) & np.isfinite(scores)
    moves = np.subtract(scores, usual, out=np.zeros(usual.shape), where=counted)
    counts = np.maximum(counted.sum(axis=1, keepdims=True), 1)
    centred = counted * (moves - moves.sum(axis=1, keepdims=True) / counts)
    return float((centred**2 / counts).sum() / 2)
