"""Which of a live run's items retire: those that are no longer offered, and the least known when there are too many."""

import math
from collections import Counter
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass

import pyarrow as pa

from banditlib.core.tasks import Output, TaskResult
from banditlib.core.times import HOUR
from banditlib.engines.base import Engine, StateScan
from banditlib.ingestion.log import LogWriter
from banditlib.store.log import TRIALS
from banditlib.store.schemas import SIGHTINGS
from banditlib.store.tables import Tables

_STEPS = 8
LEAST_ON_TRIAL = 1_000  # So many may always be, and as many as the catalogue has if that is more.
_FREED_SHARE = 0.1  # Of the items of a log that is full.


class Retirement:
    """Time passes in steps of an eighth of the period.

    An item gets a row of `sightings` in each step in which it is offered, so a job that starts again knows what the
    last one did.
    """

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
        self, segment: int, clock: tuple[int, int], offered: Iterable[str], known: Iterable[str], listed: Container[str]
    ) -> list[str]:
        """Take note of the `offered` items, and name those of the `known` ones that retire. The `listed` never do.

        `clock` is the time before the segment, and after it.
        """
        before, after = clock
        if not self.period:
            return []
        end_of_step = (after // self._step + 1) * self._step
        self._sight(segment, end_of_step, offered)
        if before // self._step == after // self._step:
            return []

        unlisted = [item_id for item_id in known if item_id not in listed]
        # Such an item came with `start_from` or a rollback, or before the setting did. Its period begins now.
        self._sight(segment, end_of_step, [item_id for item_id in unlisted if item_id not in self._seen])
        retiring = [item_id for item_id in unlisted if self._seen[item_id] <= self.outdated(after)]
        self._forget(after)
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


@dataclass(frozen=True)
class _Updates(TaskResult):
    by_item: Counter[str]


class Crowding:
    def __init__(self, engine: Engine, log: LogWriter) -> None:
        self._engine = engine
        self._log = log
        # A row that does not say whether its item is on trial may be of one that was merely offered.
        self._has_doubtful_items = log.tables.collect("items", TRIALS)["on_trial"].null_count > LEAST_ON_TRIAL

    def retiring(self, coming: int, needed: Container[str], listed: Container[str]) -> set[str]:
        """Those that make room, before so many further items. The `needed` and the `listed` ones stay."""
        log = self._log

        def free(item_ids: Iterable[str]) -> list[str]:
            return [item_id for item_id in item_ids if item_id not in needed and item_id not in listed]

        retiring: set[str] = set()
        on_trial = len(log.on_trial)
        if on_trial > max(LEAST_ON_TRIAL, len(log.items) - on_trial):
            retiring.update(free(log.on_trial)[: on_trial // 2])
        if self._has_doubtful_items:
            self._has_doubtful_items = False
            updates = self._updates()
            never_shown = [one for one in free(log.items) if not updates[one] and not log.items[one][1:].any()]
            retiring.update(never_shown if updates.total() and len(never_shown) > LEAST_ON_TRIAL else ())
        if coming > log.room + len(retiring):
            updates = self._updates()
            least_known = sorted(free(log.items), key=lambda item_id: (updates[item_id], item_id))
            retiring.update(least_known[: coming - log.room + math.ceil(_FREED_SHARE * len(log.items))])
        return retiring

    def _updates(self) -> Counter[str]:
        """By item, of all policies together."""
        run, total = self._log.tables, Counter[str]()
        if run.exists("item_state"):
            scan = StateScan(run, "item_state", self._log.count - 1, ["item_id", "updates"], _count_updates)
            with self._engine.scan_state(scan, run) as outcome:
                for part in outcome.results(_Updates):
                    total.update(part.by_item)
        return total


def _count_updates(batches: Iterable[pa.RecordBatch]) -> Iterator[Output]:
    by_item = Counter[str]()
    for batch in batches:
        for item_id, updates in zip(batch["item_id"].to_pylist(), batch["updates"].to_pylist(), strict=True):
            if updates:
                by_item[item_id] += updates
    yield _Updates(by_item)
