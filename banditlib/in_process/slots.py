"""How much each slot of a Bandit's pages is seen, by the estimator that a run of pages uses."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from banditlib.core.errors import BanditError
from banditlib.core.extras import POSITION
from banditlib.core.profile import LAST_POSITION
from banditlib.evaluation.attention import Cells, estimate_attention
from banditlib.serving.candidates import is_whole

_LESSONS_AT_ONCE = 256


class Slots:
    def __init__(self) -> None:
        self._waiting: list[tuple[str, int, float, float]] = []
        self._cells: Cells | None = None
        self._assumed: dict[int, float] = {}

    def attention(self, record: Mapping[str, Any], item_id: str, reward: float) -> float:
        """What the slot's reward is divided by. The reward also counts towards later answers."""
        position = record[POSITION]
        if not is_whole(position) or position < 0:
            raise BanditError(f"position must be a whole number from 0 up, not {position!r:.60}")
        position = min(position, LAST_POSITION)
        beside_uniform = (record.get("propensity") or 1.0) * len(record.get("candidates") or [item_id])
        self._waiting.append((item_id, position, 1.0 / beside_uniform, reward))
        if len(self._waiting) == _LESSONS_AT_ONCE:
            self._estimate()
        return self._assumed.get(position, 1.0)

    def _estimate(self) -> None:
        item_ids, *numbers = zip(*self._waiting, strict=True)
        self._waiting = []
        items = pa.array(item_ids).dictionary_encode()
        cells = Cells.of_rows(items.dictionary, items.indices.to_numpy(), *map(np.array, numbers))
        self._cells = self._cells.plus(cells) if self._cells else cells
        self._assumed = {one.position: one.assumed for one in estimate_attention(self._cells)}
