"""The task that turns the impressions that are due into events."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from banditlib.core.encoding import Encoding
from banditlib.core.events import Items
from banditlib.core.markers import DUPLICATE_MESSAGE, DUPLICATES, Notice
from banditlib.core.messages import PARSED
from banditlib.core.tasks import Output
from banditlib.jobs.ingestion.parts import to_outputs
from banditlib.readers.messages import extra_keys, to_checked_rows
from banditlib.readers.records import REJECT_TEXT_LENGTH, Parsed, Reject
from banditlib.readers.table.duplicates import CONFLICTING_DUPLICATES
from banditlib.readers.table.encoding import to_events
from banditlib.readers.table.limits import BEYOND_LIMITS, within_limits
from banditlib.readers.table.settings import TableSettings


@dataclass(frozen=True)
class EventMaker:
    segment: int
    encoding: Encoding
    listed: Items | None
    settings: TableSettings

    def __call__(self, batches: Iterable[pa.RecordBatch]) -> Iterator[Output]:
        """`batches` hold the rejects, and the due impressions in order."""
        return to_outputs(self.segment, self._records(batches))

    def _records(self, batches: Iterable[pa.RecordBatch]) -> Iterator[Parsed]:
        feature_names = [feature.name for feature in self.encoding.user_columns]
        position = 0
        for batch in batches:
            rejected = pc.is_valid(batch["reason"])
            for row in batch.filter(rejected).to_pylist():
                yield _reject(row)
            if duplicates := pc.equal(batch["reason"], DUPLICATE_MESSAGE).true_count:
                yield Notice(DUPLICATES, "", duplicates)
            if conflicts := batch["conflicts"].true_count:
                yield Notice(CONFLICTING_DUPLICATES, "", conflicts)
            messages = pa.table(batch.filter(pc.invert(rejected)))
            due, refused, notices = within_limits(messages, self.settings)
            yield from notices
            for row in messages.filter(refused).to_pylist() if refused.any() else ():
                yield _reject(row | {"reason": BEYOND_LIMITS})
            if len(due):
                checked = _with_candidates(to_checked_rows(due, feature_names, extra_keys(self.settings)))
                yield from to_events(checked, self.encoding, self.listed, None, position)
                position += len(due)


def _reject(row: dict[str, Any]) -> Reject:
    """One that the join made has no text of its own, so it gets the message as it was understood."""
    if row["text"] is None:
        shown = ("event_id", "time", "reward") if row["is_reward"] else PARSED.names
        message = {key: row[key] for key in shown if key not in ("is_reward", "file", "line") and row[key] is not None}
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
