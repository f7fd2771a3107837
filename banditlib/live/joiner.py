"""Gathering what one task of a join needs: the new messages of its event ids, and the stored ones that bear on them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from banditlib.core.markers import DUPLICATE_MESSAGE
from banditlib.core.messages import HELD, ID_BUCKET, ID_BUCKETS
from banditlib.engines.live import Clock, JoinShare, overlap, within
from banditlib.formats.table.rewards import BEYOND_LIMITS, beyond_limits
from banditlib.formats.table.settings import TableSettings
from banditlib.formats.table.values import as_mask
from banditlib.live.id_index import IndexView
from banditlib.live.join import Decided, Entries, Messages, decide_one_stream, decide_two_streams
from banditlib.live.message_rows import MessageRows, Part, Times, stored_parts, times_of
from banditlib.store.open_log import DataFile

UNDONE = "the impression was still waiting when its segment was rolled back"
UNDONE_REWARD = "the reward's impression was rolled back"


class StoredMessages(NamedTuple):
    """Where tasks find those of a run that they can reach."""

    ids: IndexView
    files: Sequence[DataFile]  # Of `messages`.

    def local_files(self, times: Times, buckets: range) -> list[str]:
        own = [file for file in self.files if overlap(file.id_buckets, buckets)]
        paths = [file.path for file in own if times.reach_into(file.first_time, file.last_time)]
        return self.ids.storage.local_files(paths, "messages")


class Undone(NamedTuple):
    """A stretch that a rollback has undone."""

    segments: range
    times: range  # Of the impressions whose wait ended in it.


class Joined(NamedTuple):
    rows: MessageRows
    entries: Entries  # Those of the rows, and then of the messages that were found by their ids.
    decided: Decided
    unparsed: list[pa.RecordBatch]  # What was rejected before the join.


@dataclass(frozen=True)
class Joiner:
    segment: int
    clock: Clock
    two_streams: bool
    in_order: bool  # Whether the events of a single stream wait for the clock.
    table: TableSettings
    copies: Sequence[str]  # The files whose messages without an id are duplicates.
    stored: StoredMessages | None = None  # Without it, the engine gives the stored messages with the new ones.
    undone: Sequence[Undone] = ()

    @property
    def outcomes(self) -> Sequence[str]:
        """Those that rewards bring."""
        return self.table.outcomes if self.two_streams else ()

    def join(self, share: JoinShare) -> Joined:
        buckets = range(ID_BUCKETS * share.number // share.tasks, ID_BUCKETS * (share.number + 1) // share.tasks)
        parts, unparsed = [], []
        for batch in map(self._with_copies_rejected, share.rows):
            is_own = within(_buckets(batch), buckets)
            if batch["reason"].null_count < len(batch):
                is_rejected = as_mask(batch["reason"].is_valid())
                unparsed.append(batch.filter(is_own & is_rejected))
                is_own &= ~is_rejected
            parts.append(Part.of(self._as_stored(batch), np.flatnonzero(is_own)))
        rows = MessageRows(parts)
        new = Entries.of(rows.brief, self.outcomes)
        found = self._with_same_ids(new, buckets)
        wanted = self._wanted_times(found)
        stirring: list[Part] = []
        for path in self.stored.local_files(wanted, buckets) if self.stored else ():
            stirring += stored_parts(path, wanted, partial(self._is_wanted, wanted, buckets))

        at_hand = [new]
        if stirring:
            rows = MessageRows(parts + stirring)
            at_hand.append(Entries.of(rows.brief.slice(len(new.time)), self.outcomes))
            found = Entries.joined([found, self._with_same_ids(at_hand[-1], buckets, but_not=new)])
            found = found.take(np.flatnonzero(~self._stirring(wanted, found.time, found.is_reward)))
        entries = Entries.joined([*at_hand, found])
        padding = (0, entries.numbers.shape[1] - len(rows.brief))
        files = rows.brief["file"].combine_chunks().fill_null("").dictionary_encode()
        file_ranks = pc.rank(files.dictionary).to_numpy()[files.indices.to_numpy()]
        messages = Messages(entries, entries.segment == self.segment, np.pad(file_ranks, padding))
        if self.two_streams:
            decided = decide_two_streams(messages, self.clock, self.table.combine_rewards)
        else:
            released = ~messages.is_new & within(entries.time, self.clock.falling_due) & self.in_order
            released &= np.pad(~rows.brief["is_learnt"].to_numpy(), padding)
            decided = decide_one_stream(messages, self.clock, self.in_order, released)
        decided = self._without_undone(decided, entries)
        if decided.rewards and decided.rewards.amended.any():
            refused = [beyond_limits(earned[0], self.table) for earned in (decided.earned, decided.rewards.earlier)]
            decided = _without_rewards_of(np.logical_or(*refused), BEYOND_LIMITS, decided)
        return Joined(rows, entries, decided, unparsed)

    def _without_undone(self, decided: Decided, entries: Entries) -> Decided:
        """They are the end of the bad stretch, and would teach the restored model the same again."""
        stored_then, learnt_then = np.zeros((2, len(decided.due)), bool)
        for segments, times in self.undone:
            stored_then |= within(entries.segment, segments)
            learnt_then |= within(entries.time, times) & (entries.segment < segments.stop)
        undone = decided.due & stored_then
        decided = decided._replace(due=decided.due & ~undone, rejected=decided.rejected | {UNDONE: undone})
        return _without_rewards_of(stored_then | learnt_then, UNDONE_REWARD, decided) if self.undone else decided

    def _with_copies_rejected(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        if not self.copies:
            return batch
        is_copied = as_mask(pc.is_in(batch["file"], pa.array(self.copies))) & as_mask(batch["event_id"].is_null())
        if "segment" in batch.schema.names:
            is_copied &= as_mask(batch["segment"].is_null())
        reasons = pc.coalesce(batch["reason"], pc.if_else(is_copied, DUPLICATE_MESSAGE, None))
        return batch.set_column(batch.schema.get_field_index("reason"), "reason", reasons)

    def _as_stored(self, batch: pa.RecordBatch) -> pa.Table:
        segments = batch["segment"] if "segment" in batch.schema.names else pa.nulls(len(batch), pa.int64())
        return pa.table([segments.fill_null(self.segment), *batch.select(HELD.names[1:])], schema=HELD)

    def _wanted_times(self, found: Entries) -> Times:
        """Of the stored messages that stir: they fall due, may become orphans, or may be amended.

        `found` are those that share an id with a new one.
        """
        if not self.two_streams:
            return Times([self.clock.falling_due] if self.in_order else [])
        was_learnt = ~found.is_reward & (found.time <= self.clock.was.learnt)
        return Times([self.clock.falling_due, self.clock.being_orphaned], np.unique(found.time[was_learnt]))

    def _is_wanted(self, wanted: Times, buckets: range, stored: pa.Table) -> np.ndarray:
        stirs = self._stirring(wanted, times_of(stored), stored["is_reward"].to_numpy())
        return stirs & within(stored[ID_BUCKET].to_numpy(), buckets)

    def _stirring(self, wanted: Times, times: np.ndarray, is_reward: np.ndarray) -> np.ndarray:
        impression_stirs = within(times, self.clock.falling_due) | np.isin(times, wanted.moments)
        return np.where(is_reward, within(times, self.clock.being_orphaned), impression_stirs)

    def _with_same_ids(self, at_hand: Entries, buckets: range, but_not: Entries | None = None) -> Entries:
        keys = at_hand.key[at_hand.has_id]
        if but_not is not None:
            keys = keys[~pc.is_in(pa.array(keys), pa.array(but_not.key)).to_numpy(zero_copy_only=False)]
        none = at_hand.take(np.zeros(0, np.int64))
        found = Entries.joined([none, *(self.stored.ids.find(keys, buckets) if self.stored else ())])
        return found.take(np.flatnonzero(found.time > self.clock.was.forgotten))


def _buckets(parsed: pa.RecordBatch) -> np.ndarray:
    """A line that could not be parsed goes by its number."""
    buckets = parsed[ID_BUCKET]
    if buckets.null_count:
        buckets = pc.coalesce(buckets, pa.array(parsed["line"].fill_null(0).to_numpy() % ID_BUCKETS))
    return np.asarray(buckets.to_numpy())


def _without_rewards_of(impressions: np.ndarray, reason: str, decided: Decided) -> Decided:
    """Reject the rewards that would amend these impressions."""
    rewards = decided.rewards
    if rewards is None:
        return decided
    impressions = impressions & rewards.amended
    refused = rewards.is_fresh & impressions[rewards.impression.clip(min=0)]
    rewards = rewards._replace(is_fresh=rewards.is_fresh & ~refused, amended=rewards.amended & ~impressions)
    return decided._replace(
        keep=decided.keep & ~refused, rejected=decided.rejected | {reason: refused}, rewards=rewards
    )
