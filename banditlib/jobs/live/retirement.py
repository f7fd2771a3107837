"""Which items have not been candidates for so long that they retire.

Time passes in steps of an eighth of that period. An item gets a row of `sightings` in each step in which it is offered,
so a job that starts again knows what the last one did.
"""

import math
from collections.abc import Container, Iterable

import pyarrow as pa

from banditlib.backends.live import Clock
from banditlib.core.events import HOUR
from banditlib.store.schemas import SIGHTINGS
from banditlib.store.tables import Tables

_STEPS = 8


class Retirement:
    def __init__(self, run: Tables, hours: float, clock: int) -> None:
        self._step = math.ceil(round(hours * HOUR) / _STEPS)
        self.period = _STEPS * self._step
        self._unsaved: list[dict[str, object]] = []
        if not self.period:
            run.discard_from("sightings", 0)  # They would be stale if the setting came back.
        rows = run.collect("sightings", SIGHTINGS).sort_by("time")
        # By item, the end of the last step in which it was offered.
        self._seen = dict(zip(rows["item_id"].to_pylist(), rows["time"].cast(pa.int64()).to_pylist(), strict=True))
        self._forget(clock)  # Upkeep may not have deleted these yet.

    def retiring(
        self, segment: int, clock: Clock, offered: Iterable[str], known: Iterable[str], listed: Container[str]
    ) -> list[str]:
        """Take note of the `offered` items, and name those of the `known` ones that retire. The `listed` never do."""
        if not self.period:
            return []
        end_of_step = (clock.after // self._step + 1) * self._step
        self._sight(segment, end_of_step, offered)
        if clock.before // self._step == clock.after // self._step:
            return []

        unlisted = [item_id for item_id in known if item_id not in listed]
        # Such an item came with `start_from` or a rollback, or before the setting did. Its period begins now.
        self._sight(segment, end_of_step, [item_id for item_id in unlisted if item_id not in self._seen])
        retiring = [item_id for item_id in unlisted if self._seen[item_id] <= self.outdated(clock.after)]
        self._forget(clock.after)
        return retiring

    def take_unsaved(self) -> pa.Table:
        """The rows for `sightings`."""
        rows, self._unsaved = self._unsaved, []
        return pa.Table.from_pylist(rows, SIGHTINGS)

    def outdated(self, clock: int) -> int:
        """The time up to which a sighting has been acted on."""
        return clock - self.period

    def _forget(self, clock: int) -> None:
        self._seen = {item_id: time for item_id, time in self._seen.items() if time > self.outdated(clock)}

    def _sight(self, segment: int, end_of_step: int, item_ids: Iterable[str]) -> None:
        for item_id in item_ids:
            if self._seen.get(item_id) != end_of_step:
                self._seen[item_id] = end_of_step
                self._unsaved.append({"segment": segment, "time": end_of_step, "item_id": item_id})
