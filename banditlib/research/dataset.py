"""What an experiment needs of a source of data, and what the sources share."""

from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np
import pyarrow as pa

from banditlib.config import Config
from banditlib.core.events import Events
from banditlib.core.settings import Settings
from banditlib.core.times import DAY

CURVE_POINTS = 50
# Simulated events have no clock of their own. They are spread over this many days, for policies that update daily.
SIMULATED_DAYS = 10


class PolicyResult(NamedTuple):
    """One policy's results in one trial."""

    values: dict[str, float]  # By metric. The first is the one that the curve follows.
    x: np.ndarray
    curve: np.ndarray


class TrialResult(NamedTuple):
    events: int
    source: str  # Where the data came from, as figures and reports must say.
    policies: dict[str, PolicyResult]


class Dataset(Settings):
    """A source of events and the protocol for measuring policies on it. Its fields are the `data` section."""

    x_label: ClassVar[str] = "Events"

    def load(self, folder: Path | None) -> Any:
        """Read and check what all trials share. It must not depend on the fields, which differ between trials."""

    def measure(self, loaded: Any, config: Config) -> TrialResult:
        """Run the policies of `config` on the events that its one seed gives."""
        raise NotImplementedError


def numbered_ids(count: int) -> pa.Array:
    return pa.array(np.arange(count)).cast(pa.string())


def simulated_events(users: np.ndarray, pools: np.ndarray, payoffs: np.ndarray, noise: np.ndarray) -> Events:
    """A simulation, from one row of item numbers and one of expected rewards for each event."""
    count, size = pools.shape
    return Events(
        position=np.arange(count),
        time=np.arange(count) * (SIMULATED_DAYS * DAY // count),
        user=users.astype(np.int32),
        pool=np.arange(count, dtype=np.int32),
        shown=np.zeros(count, np.int32),
        reward=noise,
        propensity=np.full(count, 1 / size),
        context=np.empty((count, 0), np.float32),
        user_ids=numbered_ids(users.max() + 1),
        item_ids=numbered_ids(pools.max() + 1),
        pool_offsets=np.arange(count + 1) * size,
        pool_items=pools.astype(np.int32).ravel(),
        payoffs=payoffs.astype(np.float64).ravel(),
    )


def chosen_payoffs(events: Events, choice: np.ndarray) -> np.ndarray:
    assert events.payoffs is not None
    return events.payoffs[events.pool_offsets[events.pool] + choice]


def running_total(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Evenly spaced counts of events, the last of which is all of them, and the sum of `values` up to each."""
    evenly_spaced = np.linspace(0, len(values), CURVE_POINTS + 1)[1:]
    counts = np.unique(np.ceil(evenly_spaced).astype(int))
    return counts, values.cumsum()[counts - 1]
