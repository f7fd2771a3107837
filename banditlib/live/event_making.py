"""The second round of a join. Each task turns some stretches of time of the settled impressions into events.

The stretches and the order within them follow from the impressions alone, so the number of tasks changes no row.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from banditlib.core.encoding import Encoding
from banditlib.core.events import Events, Items
from banditlib.core.extras import EARLIER, KEY, OUTCOME, Extras
from banditlib.core.messages import AB_UNIT, CATALOGUE_DIGEST
from banditlib.core.tasks import Output, TaskResult
from banditlib.engines.live import JoinShare
from banditlib.formats.messages.columns import Carried
from banditlib.formats.records import Parsed
from banditlib.formats.table.encoding import to_events
from banditlib.formats.table.settings import TableSettings
from banditlib.formats.table.values import as_mask
from banditlib.ingestion.parts import to_outputs
from banditlib.live.message_rows import MessageRows, Part, candidates_in, chunks, times_of
from banditlib.live.served import arm_sums, with_catalogues
from banditlib.live.settling import CAUSE, ITEM_KEY, VALUES_KEY, Cause

_ORDER = ("time", "event_id", "file", "line", ITEM_KEY, VALUES_KEY)


@dataclass(frozen=True)
class Offered(TaskResult):
    """The items in the pools of some events. Only the driver knows their features."""

    ids: pa.Array
    times_shown: np.ndarray
    times_rewarded: np.ndarray


@dataclass(frozen=True)
class EventMaker:
    segment: int
    encoding: Encoding
    settings: TableSettings
    catalogues: Mapping[str, pa.Array]  # Their ids, by digest.

    def __call__(self, share: JoinShare) -> Iterator[Output]:
        for cause in Cause:
            batches = [batch for batch in share.rows if batch[CAUSE][0].as_py() == cause]
            if not batches:
                continue
            times = np.sort(np.concatenate(list(map(times_of, batches))))
            values = sum(map(candidates_in, batches)) / len(times) * max(self.encoding.candidate_features / 4, 1)
            for chunk in chunks(times, values)[share.number :: share.tasks]:
                messages = _in_order(batches, times, chunk)
                if cause == Cause.LOST_REWARD:
                    yield from arm_sums(messages, {"lost": messages["lost"].to_numpy()}, self.segment)
                else:
                    yield from self._arm_sums(messages, is_late=cause == Cause.AMENDED)
                    yield from self._events(messages, chunk.start, is_late=cause == Cause.AMENDED)

    def _arm_sums(self, messages: pa.Table, is_late: bool) -> Iterator[Output]:
        if messages[AB_UNIT].null_count == len(messages):
            return
        rewards = messages["reward"].to_numpy()
        sums = {"decisions": np.full(len(messages), int(not is_late)), "reward": rewards, "each": rewards}
        if is_late:
            earlier = messages[EARLIER].to_numpy()
            sums |= {"reward": rewards - earlier, "earlier": earlier}
        sums |= {
            name: messages[name].to_numpy() for name in ("rewards", "late", "delay") if name in messages.schema.names
        }
        yield from arm_sums(messages, sums, self.segment)

    def _events(self, messages: pa.Table, first_position: int, is_late: bool) -> Iterator[Output]:
        rows = Carried.of(self.encoding, self.settings).checked_rows(messages)
        names = messages.column_names
        for name in [name for name in names if name.startswith(OUTCOME)]:
            rows = rows.set_column(rows.column_names.index(name), name, messages[name])
        extras = [name for name in names if name == KEY or (is_late and name.startswith(EARLIER))]

        # Catalogues are spelt out a part at a time, since the chunk's size did not reckon with them.
        named = self.catalogues.keys() & set(messages[CATALOGUE_DIGEST].unique().to_pylist())
        largest = max((len(self.catalogues[digest]) for digest in named), default=0)
        for part in chunks(rows["time"].to_numpy(), largest) if largest else [slice(0, len(rows))]:
            listed, notices = with_catalogues(rows[part], messages[part], self.catalogues)
            start = first_position + part.start
            made = [*notices, *to_events(_with_candidates(listed), self.encoding, self.settings, None, None, start)]
            yield from self._packed(made, {name: messages[name][part].combine_chunks() for name in extras})

    def _packed(self, made: Sequence[Parsed], extras: Extras) -> Iterator[Output]:
        (events,) = [one for one in made if isinstance(one, Events)]
        events = replace(events, extras={**events.extras, **extras})
        times_shown = np.bincount(events.shown_items, minlength=len(events.item_ids))
        others = [one for one in made if not isinstance(one, Events | Items)]
        if events.are_late_rewards:  # What is odd about these events was said when they were learnt.
            times_shown[:], others = 0, []
        times_rewarded = np.bincount(events.shown_items[events.reward != 0], minlength=len(events.item_ids))
        yield Offered(events.item_ids, times_shown, times_rewarded)
        yield from to_outputs(self.segment, [*others, events])


def _in_order(batches: Sequence[pa.RecordBatch], times: np.ndarray, chunk: slice) -> pa.Table:
    """One chunk of the messages, whose sorted `times` these are. No retry can change their order."""
    first, last = times[chunk.start], times[chunk.stop - 1]
    parts = []
    for batch in batches:
        start, stop = np.searchsorted(times_of(batch), [first, last + 1])
        if stop > start:
            parts.append(Part.of(pa.table(batch[start:stop]), np.arange(stop - start)))
    rows = MessageRows(parts)
    own_times = times_of(rows.brief)
    order = np.argsort(own_times, kind="stable")
    if (np.diff(own_times[order]) == 0).any():
        keys = rows.brief.select(_ORDER).set_column(1, "event_id", rows.brief["event_id"].fill_null(""))
        order = pc.sort_indices(keys, [(name, "ascending") for name in _ORDER]).to_numpy().astype(np.int64)
    before = np.searchsorted(times, first)
    return rows.whole(order[chunk.start - before : chunk.stop - before])


def _with_candidates(rows: pa.Table) -> pa.Table:
    """An impression that lists no candidates is still learnt from. It just cannot tell policies apart."""
    given = rows["candidates"].combine_chunks()
    if not given.null_count:
        return rows
    places = np.arange(len(rows), dtype=np.int32)
    alone = pa.ListArray.from_arrays(np.append(places, len(rows)), rows["item_id"].combine_chunks()).cast(given.type)
    filled = pa.concat_arrays([given, alone]).take(places + len(rows) * as_mask(given.is_null()))
    return rows.set_column(rows.column_names.index("candidates"), "candidates", filled)
