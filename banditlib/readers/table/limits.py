"""`table.reward_min` and `table.reward_max`. They apply to an event's whole reward, once several are combined."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa

from banditlib.core.notices import Code, Notice
from banditlib.readers.table.settings import TableSettings

BEYOND_LIMITS = "the reward is beyond table.reward_min or table.reward_max"


class Limited(NamedTuple):
    rows: pa.Table
    refused: np.ndarray  # For each of the given rows, whether it is left out.
    notices: list[Notice]


def within_limits(rows: pa.Table, settings: TableSettings) -> Limited:
    nothing = np.zeros(len(rows), bool)
    if settings.reward_min is None and settings.reward_max is None:
        return Limited(rows, nothing, [])
    rewards = rows["reward"].to_numpy()
    clipped = rewards.clip(settings.reward_min, settings.reward_max)
    beyond = clipped != rewards
    if not beyond.any():
        return Limited(rows, nothing, [])
    if settings.beyond_limits == "reject":
        return Limited(rows.filter(~beyond), beyond, [])
    rows = rows.set_column(rows.column_names.index("reward"), "reward", pa.array(clipped))
    return Limited(rows, nothing, [Notice(Code.LIMITED_REWARD, "", int(beyond.sum()))])
