"""How much each feature matters to a policy: how far it moves candidates' scores against each other when shuffled."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from banditlib.core.encoding import Centres, Encoding, Span
from banditlib.core.tally import EFFECT_EVENTS, Effects
from banditlib.learning.learner import Learner
from banditlib.learning.loop import NO_ROW, Columns, Rules
from banditlib.policies.fixed import FixedPolicy

_CANDIDATES = 16  # Of each pool.
_LEAST_OF_A_SHARD = 8  # A shard shuffles only its own events.
_CENTRES = 32
_OF_EACH_EVENT = ("time", "reward", "propensity", "context", "user")


def sampled_positions(events: int, shards: int) -> np.ndarray:
    """Spread over a segment of so many events, so the sample does not depend on how its files were cut."""
    count = max(EFFECT_EVENTS, _LEAST_OF_A_SHARD * shards)
    return np.unique(np.linspace(0, events - 1, count).astype(np.int64))


def some_centres(encoding: Encoding) -> Centres:
    """A shard's own clusters are alike, so a user feature takes its other values from these."""
    centres = encoding.centres or ()
    return centres[:: len(centres) // _CENTRES + 1]


def events_at(events: Columns, positions: np.ndarray) -> Columns:
    """Those of these events that have one of the positions, each with a pool of its own."""
    rows = np.searchsorted(events.position, positions).clip(max=len(events.position) - 1)
    rows = rows[events.position[rows] == positions]
    starts = events.pool_offsets[events.pool[rows]]
    whole_sizes = events.pool_offsets[events.pool[rows] + 1] - starts
    sizes = np.minimum(whole_sizes, _CANDIDATES)
    places = np.arange(_CANDIDATES)
    entries = starts[:, np.newaxis] + places * whole_sizes[:, np.newaxis] // sizes[:, np.newaxis]
    entries = entries[places < sizes[:, np.newaxis]]
    return events._replace(
        **{name: getattr(events, name)[rows] for name in _OF_EACH_EVENT},
        pool_offsets=np.append(0, sizes.cumsum()),
        pool_items=events.pool_items[entries],
        offers=_offer_rows(events)[entries].reshape(-1),
        **{name: getattr(events, name)[:0].copy() for name in ("position", "pool", "shown", "scale", "weight")},
        **{name: getattr(events, name)[:1].copy() for name in ("slot", "page")},
    )


def measure_effects(
    learners: Sequence[Learner], rules: Rules, parts: Sequence[Columns], features: Sequence[Span], centres: Centres
) -> Effects:
    """On what `events_at` took from one shard. The policies are in order of label, and none is changed."""
    count = sum(len(part.time) for part in parts)
    if count < 2:
        return Effects()
    sample, user_rows, item_rows = _joined(parts)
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
                scores = learner.trial_scores(
                    rules, _with_shuffled(sample, feature, centres), user_rows, item_rows, described
                )
            else:
                continue
            own[number] = _moves(usual, scores, offered)
    return Effects(count, squares)


def _joined(parts: Sequence[Columns]) -> tuple[Columns, np.ndarray, np.ndarray]:
    """The events with their users and items numbered anew, and the rows of the state that the numbers stand for."""
    whole: dict[str, Any] = {name: np.concatenate([getattr(part, name) for part in parts]) for name in _OF_EACH_EVENT}
    sizes = np.concatenate([np.diff(part.pool_offsets) for part in parts])
    entries = np.concatenate([part.pool_items for part in parts])
    items = pa.array(entries).dictionary_encode()  # In an order of the log's own.
    user_rows, users = np.unique(whole.pop("user"), return_inverse=True)
    numbers = np.arange(len(sizes), dtype=np.int32)
    sample = parts[0]._replace(
        **whole,
        offers=np.concatenate([part.offers for part in parts]),
        position=np.zeros(len(sizes), np.int64),
        user=users.astype(np.uint32),
        pool=numbers,
        shown=0 * numbers,
        pool_offsets=np.append(0, sizes.cumsum()),
        pool_items=items.indices.to_numpy().astype(np.uint32),
        slot=0 * numbers if len(parts[0].slot) else numbers[:0],
        page=numbers if len(parts[0].page) else numbers[:0],
        largest_pool=int(sizes.max()),
        anonymous_row=NO_ROW,
    )
    return sample, user_rows, items.dictionary.to_numpy()


def _offer_rows(events: Columns) -> np.ndarray:
    return np.asarray(events.offers.reshape(len(events.pool_items), events.offer_width))


def _with_shuffled(events: Columns, feature: Span, centres: Centres) -> Columns:
    if feature.side == "user":
        others = np.resize(centres, events.context.shape) if centres else None
        return events._replace(context=_shuffled(events.context, feature, others))
    offers = _offer_rows(events).copy()
    places = slice(feature.start, feature.stop)
    offers[:, places] = np.random.default_rng(0).permutation(offers[:, places])  # A roll would keep each pool whole.
    return events._replace(offers=offers.reshape(-1))


def _shuffled(vectors: np.ndarray, feature: Span, others: np.ndarray | None = None) -> np.ndarray:
    if others is None:
        others = np.roll(vectors, len(vectors) // 2, 0)
    shuffled = vectors.copy()
    shuffled[:, feature.start : feature.stop] = others[:, feature.start : feature.stop]
    return shuffled


def _moves(usual: np.ndarray, scores: np.ndarray, offered: np.ndarray) -> float:
    """The sum over events of the variance of the moves. It is halved, since each is a gap between two draws."""
    counted = offered & np.isfinite(usual) & np.isfinite(scores)
    moves = np.subtract(scores, usual, out=np.zeros(usual.shape), where=counted)
    counts = np.maximum(counted.sum(axis=1, keepdims=True), 1)
    centred = counted * (moves - moves.sum(axis=1, keepdims=True) / counts)
    return float((centred**2 / counts).sum() / 2)
