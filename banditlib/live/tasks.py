"""The tasks that join a micro-batch's messages, and turn the impressions that are due into events.

Each task decides about all messages, which is quick. Then it does its share of what is slow: the events, and the rows
that are stored.
"""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from banditlib.core.encoding import Encoding
from banditlib.core.events import Events, Items
from banditlib.core.extras import EARLIER, KEY, OUTCOME, Extras
from banditlib.core.markers import DUPLICATE_MESSAGE, NEVER_SHOWN
from banditlib.core.messages import AB_UNIT, CATALOGUE_DIGEST, NO_ITEM
from banditlib.core.notices import Code, Notice
from banditlib.core.tasks import Output, Rows, TaskResult
from banditlib.engines.live import JoinShare
from banditlib.formats.messages.columns import Carried
from banditlib.formats.records import REJECT_TEXT_LENGTH, Parsed, Reject
from banditlib.formats.table.encoding import to_events
from banditlib.formats.table.rewards import BEYOND_LIMITS, clipped, within_limits
from banditlib.formats.table.settings import TableSettings
from banditlib.ingestion.parts import to_outputs
from banditlib.live.arrivals import Arrivals, tally_rewards
from banditlib.live.joiner import Joined, Joiner
from banditlib.live.served import arm_sums, with_catalogues

CHUNK_MESSAGES = 2**16
_CHUNK_CANDIDATES = 2**22
_LONGEST_PAGE = 1_000  # Rows of one time stay in one chunk, up to so many.
_OF_AN_IMPRESSION = ("time", "event_id", "reward", "user_id", "item_id", "propensity", "candidates", "features")


@dataclass(frozen=True)
class KeptMessages(TaskResult):
    """How many rows a task made for `messages`."""

    count: int


@dataclass(frozen=True)
class Offered(TaskResult):
    """The items in the pools of some events. Only the driver knows their features."""

    ids: pa.Array
    times_shown: np.ndarray
    times_rewarded: np.ndarray


class _Due(NamedTuple):
    rows: np.ndarray  # In the order in which they are learnt.
    earned: np.ndarray  # The reward and any outcomes, with a column for each row.
    earlier: np.ndarray | None = None  # The same before their late rewards, if they are learnt already.


@dataclass(frozen=True)
class SegmentMaker:
    joiner: Joiner
    encoding: Encoding
    settings: TableSettings
    catalogues: Mapping[str, pa.Array]  # Their ids, by digest.

    def __call__(self, share: JoinShare) -> Iterator[Output]:
        segment = self.joiner.segment
        joined = self.joiner.join(share.parsed)
        due = _in_order(joined, joined.decided.due)
        limited = within_limits(pa.table({"reward": due.earned[0]}), self.settings)
        refused = due.rows[limited.refused]
        due = _Due(due.rows[~limited.refused], due.earned[:, ~limited.refused])
        due.earned[0] = limited.rows["reward"].to_numpy()
        late, late_notices = self._late(joined)

        arrivals = Arrivals.of(joined)
        for own in (late, due):
            times = joined.entries.time[own.rows]
            values = joined.rows.mean_candidates * max(self.encoding.candidate_features / 4, 1)
            for chunk in _chunks(times, values)[share.number :: share.tasks]:
                yield from self._events(joined, own, chunk, arrivals)
        yield from self._kept(joined, share)
        if share.number == 0 and self.joiner.stored:
            kept = joined.entries.take(np.flatnonzero(joined.decided.keep))
            yield from self.joiner.stored.ids.write(kept, self.joiner.clock.was.forgotten)
        if share.number == share.tasks - 1:
            yield from to_outputs(segment, [*limited.notices, *late_notices])
            yield from to_outputs(segment, _rejects(joined, refused))
            if arrivals:
                yield tally_rewards(joined, self.joiner.clock.before, segment)
                yield from self._lost_by_arm(joined, arrivals)

    def _late(self, joined: Joined) -> tuple[_Due, list[Notice]]:
        rewards = joined.decided.rewards
        if rewards is None or not rewards.amended.any():
            return _Due(np.zeros(0, np.int64), np.zeros((1, 0))), []
        late = _in_order(joined, rewards.amended)
        limited = within_limits(pa.table({"reward": late.earned[0]}), self.settings)
        late.earned[0] = limited.rows["reward"].to_numpy()
        earlier = rewards.earlier[:, late.rows]
        earlier[0] = clipped(earlier[0], self.settings)
        return late._replace(earlier=earlier), limited.notices

    def _events(self, joined: Joined, due: _Due, chunk: slice, arrivals: Arrivals | None) -> Iterator[Output]:
        segment, places = self.joiner.segment, due.rows[chunk]
        messages = joined.rows.whole(places)
        rows = Carried.of(self.encoding, self.settings).checked_rows(messages)
        outcomes = [OUTCOME + name for name in self.joiner.outcomes]  # One stream brings its own.
        for name, values in zip(["reward", *outcomes], due.earned[:, chunk], strict=True):
            rows = rows.set_column(rows.column_names.index(name), name, pa.array(values))
        extras = {KEY: joined.entries.take(places).event_keys} if arrivals else {}
        if due.earlier is not None:
            extras |= zip([EARLIER + key for key in ["", *outcomes]], due.earlier[:, chunk], strict=True)

        if messages[AB_UNIT].null_count < len(messages):
            sums = {"decisions": np.full(len(places), int(due.earlier is None))}
            sums["reward"] = due.earned[0, chunk] - extras.get(EARLIER, 0.0)
            sums["each"] = due.earned[0, chunk]
            sums |= {"earlier": extras[EARLIER]} if EARLIER in extras else {}
            yield from arm_sums(messages, sums | (arrivals.of_learnt(places) if arrivals else {}), segment)
        # Catalogues are spelt out a part at a time, since the chunk's size did not reckon with them.
        named = self.catalogues.keys() & set(messages[CATALOGUE_DIGEST].unique().to_pylist())
        largest = max((len(self.catalogues[digest]) for digest in named), default=0)
        for part in _chunks(rows["time"].to_numpy(), largest) if largest else [slice(0, len(rows))]:
            listed, notices = with_catalogues(rows[part], messages[part], self.catalogues)
            made = [
                *notices,
                *to_events(
                    _with_candidates(listed), self.encoding, self.settings, None, None, chunk.start + part.start
                ),
            ]
            yield from self._packed(made, {key: pa.array(values[part]) for key, values in extras.items()})

    def _packed(self, made: Sequence[Parsed], extras: Extras) -> Iterator[Output]:
        (events,) = [one for one in made if isinstance(one, Events)]
        events = replace(events, extras={**events.extras, **extras})
        times_shown = np.bincount(events.shown_items, minlength=len(events.item_ids))
        others = [one for one in made if not isinstance(one, Events | Items)]
        if events.are_late_rewards:  # What is odd about these events was said when they were learnt.
            times_shown[:], others = 0, []
        times_rewarded = np.bincount(events.shown_items[events.reward != 0], minlength=len(events.item_ids))
        yield Offered(events.item_ids, times_shown, times_rewarded)
        yield from to_outputs(self.joiner.segment, [*others, events])

    def _lost_by_arm(self, joined: Joined, arrivals: Arrivals) -> Iterator[Output]:
        places = np.flatnonzero(arrivals.lost[: len(joined.rows.brief)])
        if len(places):
            yield from arm_sums(joined.rows.whole(places), {"lost": arrivals.lost[places]}, self.joiner.segment)

    def _kept(self, joined: Joined, share: JoinShare) -> Iterator[Output]:
        """In order of time, so that those which fall due together lie together."""
        decided = joined.decided
        rows = np.flatnonzero(decided.keep)
        rows = np.array_split(rows[np.argsort(joined.entries.time[rows], kind="stable")], share.tasks)[share.number]
        for chunk in _chunks(joined.entries.time[rows], joined.rows.mean_candidates):
            is_final = decided.due[rows[chunk]] & (not self.joiner.two_streams)
            for own, read in ((is_final, joined.rows.as_learnt), (~is_final, joined.rows.whole)):
                for batch in read(rows[chunk][own]).combine_chunks().to_batches() if own.any() else ():
                    yield Rows("messages", self.joiner.segment, batch)
        yield KeptMessages(len(rows))


def _in_order(joined: Joined, chosen: np.ndarray) -> _Due:
    """An order that no retry can change."""
    rows = np.flatnonzero(chosen)
    entries = joined.entries
    order = np.argsort(entries.time[rows], kind="stable")
    if (np.diff(entries.time[rows][order]) == 0).any():
        keys = joined.rows.brief.select(["time", "event_id", "file", "line"]).take(rows)
        keys = keys.set_column(1, "event_id", keys["event_id"].fill_null(""))
        keys = keys.append_column("item", [entries.item[rows]]).append_column("values", [entries.values[rows]])
        order = pc.sort_indices(keys, [(name, "ascending") for name in keys.column_names]).to_numpy()
    return _Due(rows[order], joined.decided.earned[:, rows[order]])


def _chunks(times: np.ndarray, mean_candidates: float) -> list[slice]:
    """Of about equal size. They do not depend on the number of tasks."""
    count = math.ceil(len(times) * max(1 / CHUNK_MESSAGES, mean_candidates / _CHUNK_CANDIDATES))
    cuts = np.linspace(0, len(times), min(count, len(times)) + 1).astype(np.int64)
    ends_of_pages = np.searchsorted(times, times[cuts[1:] - 1], "right")
    cuts[1:] = np.where(ends_of_pages - cuts[1:] <= _LONGEST_PAGE, ends_of_pages, cuts[1:])
    bounds = np.unique(cuts).tolist()
    return list(map(slice, bounds, bounds[1:]))


def _rejects(joined: Joined, beyond_limits: np.ndarray) -> Iterator[Parsed]:
    duplicates = int(joined.decided.rejected[DUPLICATE_MESSAGE].sum())
    for batch in joined.unparsed:
        duplicates += pc.equal(batch["reason"], DUPLICATE_MESSAGE).true_count
        yield from map(_reject, batch.to_pylist())
    by_reason = {reason: np.flatnonzero(rejected) for reason, rejected in joined.decided.rejected.items()}
    for reason, rows in [*by_reason.items(), (BEYOND_LIMITS, beyond_limits)]:
        for chunk in _chunks(np.arange(len(rows)), joined.rows.mean_candidates):
            yield from _rejected(joined, rows[chunk], reason)
    if duplicates:
        yield Notice(Code.DUPLICATES, "", duplicates)
    if never_shown := len(by_reason.get(NEVER_SHOWN, ())):
        yield Notice(Code.NEVER_SHOWN, "", never_shown)
    if joined.decided.conflicts:
        yield Notice(Code.CONFLICTING_DUPLICATES, "", joined.decided.conflicts)


def _rejected(joined: Joined, rows: np.ndarray, reason: str) -> Iterator[Reject]:
    rewards: Sequence[float] = joined.decided.earned[0, rows].tolist()
    for message, reward in zip(joined.rows.whole(rows).to_pylist(), rewards, strict=True):
        yield _reject(message | {"reward": reward, "reason": reason, "text": None})


def _reject(row: dict[str, Any]) -> Reject:
    """One that the join made has no text of its own, so it gets the message as it was understood."""
    if row["text"] is None:
        shown = ("event_id", "time", "reward", "item_id") if row["is_reward"] else _OF_AN_IMPRESSION
        message = {key: row[key] for key in shown if row[key] not in (None, NO_ITEM)}
        row = row | {
            "detail": (row["event_id"] or "")[:100],
            "text": json.dumps(message, default=str)[:REJECT_TEXT_LENGTH],
        }
    return Reject(*(row[field] for field in Reject._fields))


def _with_candidates(rows: pa.Table) -> pa.Table:
    """An impression that lists no candidates is still learnt from. It just cannot tell policies apart."""
    given = rows["candidates"].combine_chunks()
    alone = pa.ListArray.from_arrays(np.arange(len(rows) + 1, dtype=np.int32), rows["item_id"].combine_chunks())
    filled = pc.if_else(given.is_null(), alone.cast(given.type), given) if given.null_count else given
    return rows.set_column(rows.column_names.index("candidates"), "candidates", filled)
