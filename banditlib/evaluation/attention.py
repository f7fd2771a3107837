"""How much each position of a page is seen. docs/reference/carousels.md gives the method.

The model is E|r| = seen(position) × appeal(item, visit). Each item is compared only with itself in other positions, so
it does not matter which items the logging policy put where.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from banditlib.core.events import Events
from banditlib.core.extras import POSITION
from banditlib.core.profile import LAST_POSITION, Attention
from banditlib.evaluation.estimates import Z, quietly

MAX_ITEMS = 512  # The others count as one item.
LEAST_ATTENTION = 0.02  # So that no reward weighs more than 50.

_LEAST_FIRST_SHARE = 0.5  # Of the rows of position 1. With fewer, a 0 stands for something else than the first slot.
_PRIOR_REWARDS = 3.0  # What learners assume is shrunk as if each position had earned this many more.
# Rows, and with w = 1/(ρK) for K candidates: Σw, Σw|r|, Σw², Σw²|r| and Σw²r².
_COUNT, _W, _WR, _WW, _WWR, _WWRR = range(6)
SUMS_IN_CELL = 6


class Cells(NamedTuple):
    """Sums by item and position."""

    item_ids: list[str]
    sums: np.ndarray  # By item, position and kind of sum. It has one more item, for all that are not listed.

    @classmethod
    def of(cls, events: Events) -> "Cells":
        weight = 1.0 / (events.propensity * np.diff(events.pool_offsets)[events.pool])
        return cls.of_rows(
            events.item_ids, events.shown_items, events.extras[POSITION].to_numpy(), weight, events.reward
        )

    @classmethod
    def of_rows(
        cls, item_ids: pa.Array, shown: np.ndarray, position: np.ndarray, weight: np.ndarray, reward: np.ndarray
    ) -> "Cells":
        """`shown` are places in `item_ids`."""
        counts = np.bincount(shown, minlength=len(item_ids))
        tally = pa.table({"id": item_ids, "count": counts, "item": np.arange(len(counts))}).filter(counts > 0)
        commonest = tally.sort_by([("count", "descending"), ("id", "ascending")])[:MAX_ITEMS]
        row_of_item = np.full(len(counts), len(commonest))
        row_of_item[commonest["item"].to_numpy()] = np.arange(len(commonest))

        position = np.minimum(position, LAST_POSITION)
        shape = len(commonest) + 1, int(position.max()) + 1
        cell = row_of_item[shown] * shape[1] + position
        earned = weight * np.abs(reward)
        terms = [np.ones(len(cell)), weight, earned, weight**2, weight * earned, earned**2]
        sums = [np.bincount(cell, term, shape[0] * shape[1]).reshape(shape) for term in terms]
        return cls(commonest["id"].to_pylist(), np.stack(sums, axis=-1))

    def plus(self, later: "Cells") -> "Cells":
        item_ids = list(dict.fromkeys([*self.item_ids, *later.item_ids]))[:MAX_ITEMS]
        rows = {item_id: row for row, item_id in enumerate(item_ids)}
        sums = np.zeros((len(item_ids) + 1, max(self.sums.shape[1], later.sums.shape[1]), SUMS_IN_CELL))
        for part in (self, later):
            targets = [*(rows.get(item_id, len(rows)) for item_id in part.item_ids), len(rows)]
            np.add.at(sums[:, : part.sums.shape[1]], targets, part.sums)
        return Cells(item_ids, sums)


@quietly
def estimate_attention(cells: Cells) -> tuple[Attention, ...]:
    """Of every position that has rows, as a share of the first one's."""
    rows = cells.sums[:, :, _COUNT].sum(axis=0)
    if len(rows) > 1 and rows[0] < _LEAST_FIRST_SHARE * rows[1]:
        rows[0] = 0
    positions = np.flatnonzero(rows)
    sums = cells.sums[:, positions]
    sums = sums[sums[:, :, _COUNT].any(axis=1)]
    flows = _flows(sums)

    typical_reward = sums[:, :, _WWRR].sum() / sums[:, :, _WWR].sum() if flows.any() else 1.0
    assumed = _balance(flows + _PRIOR_REWARDS * typical_reward / len(positions))

    seen, errors = np.full((2, len(positions)), np.nan)
    known = _comparable_with_first(flows)
    seen[known] = _balance(flows[np.ix_(known, known)])
    errors[known] = _errors(sums, flows, known, seen[known])
    spread = np.exp(Z * errors / seen)
    figures = zip(positions.tolist(), seen, seen / spread, seen * spread, assumed, strict=True)
    return tuple(
        Attention(position=position, **_known(value, low, high), assumed=max(float(used), LEAST_ATTENTION))
        for position, value, low, high, used in figures
    )


def _known(*figures: float) -> dict[str, float | None]:
    values = [float(figure) if np.isfinite(figure) else None for figure in figures]
    return dict(zip(("seen", "low", "high"), values, strict=True))


def _earned(sums: np.ndarray) -> np.ndarray:
    """By item and position, the total reward if all visits had been equally likely to see the item there."""
    return np.asarray(np.nan_to_num(sums[:, :, _COUNT] * sums[:, :, _WR] / sums[:, :, _W]))


def _shares(sums: np.ndarray) -> np.ndarray:
    """Of each item's rows, by position."""
    counts = sums[:, :, _COUNT]
    return np.asarray(counts / counts.sum(axis=1, keepdims=True))


def _flows(sums: np.ndarray) -> np.ndarray:
    """Mantel and Haenszel's sums: flows[p, q] / flows[q, p] estimates seen(p) / seen(q)."""
    return np.asarray(np.einsum("ap,aq->pq", _earned(sums), _shares(sums)))


def _equations(flows: np.ndarray) -> np.ndarray:
    """Row p, times the true attention, is 0 in expectation."""
    return np.asarray(flows - np.diag(flows.sum(axis=0)))


def _balance(flows: np.ndarray) -> np.ndarray:
    equations = _equations(flows)
    return np.append(1.0, np.linalg.solve(equations[1:, 1:], -equations[1:, 0]))


def _comparable_with_first(flows: np.ndarray) -> list[int]:
    """The positions that rewarded items link to the first, in both directions."""
    linked = (flows > 0) | np.eye(len(flows), dtype=bool)
    for _ in range(len(flows).bit_length()):
        linked = linked @ linked
    return list(np.flatnonzero(linked[0] & linked[:, 0]))


def _errors(all_sums: np.ndarray, flows: np.ndarray, known: Sequence[int], seen: np.ndarray) -> np.ndarray:
    """Standard errors, by the delta method."""
    shares = _shares(all_sums)[:, known]
    sums = all_sums[:, known]
    counts = sums[:, :, _COUNT]
    appeal = np.nan_to_num(_earned(sums).sum(axis=1) / (counts * seen).sum(axis=1))
    expected = np.outer(appeal, seen)
    squared_errors = sums[:, :, _WWRR] - 2 * expected * sums[:, :, _WWR] + expected**2 * sums[:, :, _WW]
    variances = np.nan_to_num(squared_errors * (counts / sums[:, :, _W]) ** 2)

    # pulls[a, s, p] is what a reward of item a in position s adds to equation p.
    exposure = shares * seen
    pulls = exposure.sum(axis=1)[:, np.newaxis, np.newaxis] * np.eye(len(seen)) - exposure[:, np.newaxis, :]
    covariance = np.einsum("asp,asq->pq", variances[:, :, np.newaxis] * pulls, pulls)
    inverse = np.linalg.inv(_equations(flows[np.ix_(known, known)])[1:, 1:])
    seen_variances = np.einsum("ip,pq,iq->i", inverse, covariance[1:, 1:], inverse)
    return np.append(0.0, np.sqrt(np.maximum(seen_variances, 0.0)))
