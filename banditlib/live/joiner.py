"""Gathering what the join of one micro-batch needs: its new messages, and the stored ones that bear on them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from banditlib.core.markers import DUPLICATE_MESSAGE
from banditlib.engines.live import Clock
from banditlib.formats.table.values import as_mask
from banditlib.live.id_index import IndexView
from banditlib.live.join import Decided, Entries, Messages, decide_one_stream, decide_two_streams
from banditlib.live.message_rows import MessageRows, Part, stored_parts
from banditlib.store.schemas import MESSAGES

UNDONE = "the impression was still waiting when its segment was rolled back"


class StoredMessages(NamedTuple):
    """Where tasks find those of a run that they can reach."""

    ids: IndexView
    files: Sequence[str]  # Those of `messages` in which some may stir.

    def local_files(self) -> list[str]:
        return self.ids.storage.local_files(self.files, "messages")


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
    rule: str | None  # That of `table.combine_rewards`.
    outcomes: Sequence[str]  # Those that rewards bring.
    copies: Sequence[str]  # The files whose messages without an id are duplicates.
    stored: StoredMessages | None = None  # Without it, the engine gives the stored messages with the new ones.
    undone: Sequence[range] = ()  # The segments that rollbacks have undone.

    def stirring_times(self) -> list[range]:
        """The times of the stored messages that may fall due, or become orphans."""
        waits = (1, 2) if self.two_streams else (0,) if self.in_order else ()
        return [self.clock.passing(count) for count in waits if self.clock.after > self.clock.before]

    def join(self, parsed: Sequence[pa.RecordBatch]) -> Joined:
        parts, unparsed = [], []
        for batch in map(self._with_copies_rejected, parsed):
            if batch["reason"].null_count < len(batch):
                unparsed.append(batch.filter(batch["reason"].is_valid()))
                batch = batch.filter(batch["reason"].is_null())
            parts.append(Part.of(self._as_stored(batch)))
        for path in self.stored.local_files() if self.stored else ():
            parts += stored_parts(path, self.stirring_times(), self._stirs)

        rows = MessageRows(parts)
        at_hand = Entries.of(rows.brief, self.outcomes)
        entries = Entries(np.hstack([at_hand.numbers, *(found.numbers for found in self._with_same_ids(at_hand))]))
        padding = (0, entries.numbers.shape[1] - len(rows.brief))
        files = rows.brief["file"].combine_chunks().fill_null("").dictionary_encode()
        file_ranks = pc.rank(files.dictionary).to_numpy()[files.indices.to_numpy()]
        messages = Messages(entries, entries.segment == self.segment, np.pad(file_ranks, padding))
        if self.two_streams:
            decided = decide_two_streams(messages, self.clock, self.rule)
        else:
            released = ~messages.is_new & self.clock.passes(entries.time, 0) & self.in_order
            released &= np.pad(~rows.brief["is_learnt"].to_numpy(), padding)
            decided = decide_one_stream(messages, self.clock, self.in_order, released)
        return Joined(rows, entries, self._without_undone(decided, entries), unparsed)

    def _without_undone(self, decided: Decided, entries: Entries) -> Decided:
        """They are the end of the bad stretch, and would teach the restored model the same again."""
        undone = np.zeros(len(decided.due), bool)
        for segments in self.undone:
            undone |= decided.due & (entries.segment >= segments.start) & (entries.segment < segments.stop)
        return decided._replace(due=decided.due & ~undone, rejected=decided.rejected | {UNDONE: undone})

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
        return pa.table([segments.fill_null(self.segment), *batch.select(MESSAGES.names[1:])], schema=MESSAGES)

    def _stirs(self, stored: pa.Table) -> np.ndarray:
        return self._stirring(stored["time"].cast(pa.int64()).to_numpy(), stored["is_reward"].to_numpy())

    def _stirring(self, times: np.ndarray, is_reward: np.ndarray) -> np.ndarray:
        if self.two_streams:
            return np.where(is_reward, self.clock.passes(times, 2), self.clock.passes(times, 1))
        return self.clock.passes(times, 0) & self.in_order

    def _with_same_ids(self, at_hand: Entries) -> Iterator[Entries]:
        """Those that stir are at hand already."""
        for found in self.stored.ids.find(at_hand.key[at_hand.has_id]) if self.stored else ():
            matters = (found.time > self.clock.forgotten) & ~self._stirring(found.time, found.is_reward)
            yield found.take(np.flatnonzero(matters))
