"""What a reader yields besides events, items and notices."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa

from banditlib.core.events import Events, Items
from banditlib.core.markers import DUPLICATE_ROW
from banditlib.core.notices import Notice

# Larger values would lose λ to rounding once they are squared and summed.
MAX_FEATURE = 1e6
REJECT_TEXT_LENGTH = 2_000
INPUT_CHANGED = "the input changed while it was being read; run the command again"


class Reject(NamedTuple):
    """A line that is not an event. `reason` is the same for all faults of a kind; `detail` names the value."""

    file: str
    line: int
    reason: str
    detail: str
    text: str


class Duplicates(NamedTuple):
    """Rejects that repeat an event. They may be half of a log, so they come in columns."""

    file: str
    lines: np.ndarray
    event_ids: pa.Array
    texts: pa.Array
    reason: str = DUPLICATE_ROW


class LargeReward(NamedTuple):
    reward: float
    file: str
    line: int


class RewardSizes(NamedTuple):
    """Of the rewards other than 0 among some events."""

    rewarded: int
    total: float  # Without their signs.
    largest: list[LargeReward]


class Checked(NamedTuple):
    events: int  # Whose propensities were checked.


Parsed = Events | Items | Reject | Duplicates | Notice | RewardSizes | Checked
