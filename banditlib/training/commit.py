"""Describing the tasks that learn some segments, from the state that some tables hold."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from banditlib.core.events import Items
from banditlib.core.markers import Marker, SegmentMarker
from banditlib.core.tally import NO_ITEMS, Keyed
from banditlib.core.times import EPOCH, as_microseconds
from banditlib.engines.learning import Division, Learning
from banditlib.learning.forgetting import clock_at
from banditlib.learning.learner import Saved
from banditlib.learning.plan import Plan, Segment
from banditlib.learning.records import Records
from banditlib.policies.base import Calibrated
from banditlib.policies.recall import recalls
from banditlib.store.blocks import user_ids_in
from banditlib.store.direct import DirectTables
from banditlib.store.latest import latest_rows, without_retired
from banditlib.store.layouts import check_size
from banditlib.store.log import SegmentItems, read_items, read_retired
from banditlib.store.schemas import EVENTS, ITEM_STATE
from banditlib.store.state_rows import saved_state, without_blank_records
from banditlib.store.tables import Tables
from banditlib.training.items import CommitItems, Narrowing, Recalled, commit_items, keys_recalled_by
from banditlib.training.task import LearningTask

_FEW_ITEM_BYTES = 2**24  # So many records cost less than a pass over the events to find those in use.
_EVENTS_PER_TASK = 250_000  # Below this, starting a second task costs more than it saves.
_UPDATES_PER_TASK = 10_000  # The same if every event is learnt from.


class Commit(NamedTuple):
    plan: Plan
    log: Tables
    state: Tables
    segments: Sequence[SegmentMarker]
    shared: Mapping[str, bytes]  # By policy. Empty if the run starts from nothing.
    records: Mapping[str, Records]
    touched: SegmentItems | None = None  # Those of the only segment, if its writer is at hand.
    events_before: int = 0  # These two are of the run so far, and only its tallies depend on them.
    item_sums: Keyed = NO_ITEMS

    def retired(self) -> pa.Array:
        """The items that retire as the commit begins."""
        if not self.segments[0].retires_items:
            return pa.array([], pa.string())
        return self.touched.retired if self.touched else read_retired(self.log, self.segments[0].segment)

    def updates_of(self, item_ids: pa.Array) -> int:
        """Of all policies together."""
        if not len(item_ids):
            return 0
        states = self.state.finder("item_state", item_ids, self._record_bytes("item"))()["state"]
        return int(sum(np.frombuffer(state.as_buffer(), count=1)[0] for state in states))  # It is the first field.

    def learning(self, slots: int, few_users: bool) -> Learning:
        config = self.plan.config
        variants = config.variants()
        events = sum(marker.events for marker in self.segments)
        enough = _UPDATES_PER_TASK if config.learn_from == "all" else _EVENTS_PER_TASK
        wanted = config.tasks or events * len(variants) // enough
        return Learning(
            task=self._task(),
            # The tasks wait for each other, so there are never more than can run at once.
            division=Division(config.shards, max(1, min(wanted, config.shards, slots))),
            log=self.log,
            run=self.state,
            segments=range(self.segments[0].segment, self.segments[-1].segment + 1),
            events=events,
            uses_context=any(variant.policy.uses_context or variant.models_context for variant in variants),
            user_bytes=self._record_bytes("user"),
            few_users=few_users,
        )

    def _record_bytes(self, kind: str) -> dict[str, int]:
        return {label: getattr(self.records[label], kind).itemsize for label in self.shared}

    def _task(self) -> LearningTask:
        retired = self.retired()
        takes_all = self._changes_every_item()
        if self.touched and not takes_all:
            items, saved = self._touched_items(self.touched)
            narrowing, recalled = None, self._recalled(retired)
        else:
            items, stored, narrowing = self._logged_items(retired, takes_all)
            saved, recalled = partial(dict, stored), self._recalled(retired) if narrowing else None
        before = itertools.accumulate((marker.events for marker in self.segments), initial=self.events_before)
        segments = [
            for_engine(one)._replace(events_before=count) for one, count in zip(self.segments, before, strict=False)
        ]
        return LearningTask(self.plan, segments, items, saved, retired, self.item_sums, recalled, narrowing)

    def _recalled(self, retired: pa.Array) -> Recalled | None:
        if not any(recalls(own.user) for own in self.records.values()):
            return None
        return Recalled(self.state.item_finder(self._record_bytes("item"), self._recalled_keys), self.records, retired)

    def _recalled_keys(self) -> np.ndarray:
        segment = self.segments[0].segment
        blocks = self.log.collect("events", pa.schema([EVENTS.field("block")]), segment, segment)["block"]
        user_ids = user_ids_in(block.as_buffer() for block in blocks)
        return keys_recalled_by([self.state.finder("user_state", user_ids, self._record_bytes("user"))()], self.records)

    def _changes_every_item(self) -> bool:
        """A policy does as it is calibrated, and whenever its forgetting takes a step."""
        last_time = max(filter(None, (marker.last_time for marker in self.segments)), default=None)
        if not self.shared or not any(marker.has_lessons for marker in self.segments):
            return not self.shared
        for variant in self.plan.config.variants():
            stored, record_type = self.shared[variant.label], self.records[variant.label].shared
            check_size(variant.label, record_type, stored)
            shared = np.frombuffer(stored, record_type)[0]
            if isinstance(variant.policy, Calibrated) and variant.policy.wants_sample(shared):
                return True
            half_life = variant.half_life_hours
            if half_life and last_time and clock_at(as_microseconds(last_time), half_life) > shared["clock"]:
                return True
        return False

    def _touched_items(self, touched: SegmentItems) -> tuple[CommitItems, Callable[[], dict[str, Saved]]]:
        segment = self.segments[0]
        known, added = touched.known, touched.added
        logged = Items(pa.concat_arrays([known.ids, added.ids]), np.concatenate([known.features, added.features]))
        row_segments = np.repeat([segment.segment - 1, segment.segment], [len(known.ids), len(added.ids)])
        items = commit_items(logged, row_segments, segment, ITEM_STATE.empty_table())
        find = self.state.finder("item_state", items.items.ids, self._record_bytes("item"))
        return items, partial(_looked_up, find, items.items, self.shared, self.records)

    def _logged_items(
        self, retired: pa.Array, takes_all: bool
    ) -> tuple[CommitItems, dict[str, Saved], Narrowing | None]:
        """The driver reads the records of all, unless they are many and tasks can look up those in use."""
        first = self.segments[0]
        logged, row_segments = read_items(self.log, self.segments[-1].segment, self.plan.item_features)
        are_many = len(logged.ids) * sum(self._record_bytes("item").values()) > _FEW_ITEM_BYTES
        looks_up = are_many and not takes_all and self.log.is_direct and self.state.is_direct
        columns = ITEM_STATE.remove(ITEM_STATE.get_field_index("state")) if looks_up else ITEM_STATE
        stored = without_retired(latest_rows(self.state.collect("item_state", columns), "item_id"))
        if len(retired):
            stored = stored.filter(pc.invert(pc.is_in(stored["item_id"], retired)))
        items = commit_items(logged, row_segments, first, stored)
        records = ITEM_STATE.empty_table() if looks_up else stored
        saved = saved_state(items.items, records, self.shared, self.records)
        if not looks_up:
            return items, saved, None
        assert isinstance(self.state, DirectTables)
        is_stored = pc.is_in(items.items.ids, stored["item_id"].combine_chunks()).to_numpy(zero_copy_only=False)
        files = self.state.state_files("item_state", self._record_bytes("item"))
        return items, saved, Narrowing(files, self.records, is_stored, first.segment)


def _looked_up(
    find: Callable[[], pa.Table], items: Items, shared: Mapping[str, bytes], records: Mapping[str, Records]
) -> dict[str, Saved]:
    return saved_state(items, without_blank_records(find()), shared, records)


def records_of(plan: Plan) -> dict[str, Records]:
    return {one.label: Records.of(one.policy, plan.shape, one.models_context) for one in plan.config.variants()}


def in_commits(markers: Sequence[SegmentMarker], most_events: int) -> Iterator[list[SegmentMarker]]:
    """Whole segments, up to `most_events` in each commit unless one segment has more.

    Items retire only as a commit begins, and a rollback or a new encoding is a commit of its own.
    """
    segments: list[SegmentMarker] = []
    events = 0
    for marker in markers:
        if segments:
            is_apart = marker.rewrites_state or segments[-1].rewrites_state
            if is_apart or marker.retires_items or events + marker.events > most_events:
                yield segments
                segments, events = [], 0
        segments.append(marker)
        events += marker.events
    if segments:
        yield segments


def for_engine(marker: Marker) -> Segment:
    return Segment(
        number=marker.segment,
        events=marker.events and marker.events + marker.erased,
        first_time=as_microseconds(marker.first_time or EPOCH),
        last_time=as_microseconds(marker.last_time or EPOCH),
        min_propensity=marker.min_propensity or 1.0,
        max_propensity=marker.max_propensity or 1.0,
        late_rewards=marker.late_rewards,
        positions=marker.profile.positions if isinstance(marker, SegmentMarker) else (),
    )
