"""The first round of a join. Each task keeps, rejects or hands on the messages of its own event ids."""

import itertools
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from banditlib.core.extras import EARLIER, KEY, OUTCOME, conformed
from banditlib.core.markers import DUPLICATE_MESSAGE, NEVER_SHOWN
from banditlib.core.messages import HELD, NO_ITEM
from banditlib.core.notices import Code, Notice
from banditlib.core.tasks import Output, Rows, TaskResult
from banditlib.engines.live import JoinShare
from banditlib.formats.records import REJECT_TEXT_LENGTH, Parsed, Reject
from banditlib.formats.table.rewards import BEYOND_LIMITS, beyond_limits, clipped
from banditlib.ingestion.parts import to_outputs
from banditlib.live.arrivals import Arrivals, tally_rewards
from banditlib.live.joiner import Joined, Joiner
from banditlib.live.message_rows import chunks

# Columns that an impression gains as it is handed on. The last two order those that differ in nothing else.
CAUSE, ITEM_KEY, VALUES_KEY = "cause", "item_key", "values_key"
_OF_AN_IMPRESSION = ("time", "event_id", "reward", "user_id", "item_id", "propensity", "candidates", "features")


class Cause(IntEnum):
    """Why an impression is handed on."""

    AMENDED = 0
    DUE = 1
    LOST_REWARD = 2


@dataclass(frozen=True)
class KeptMessages(TaskResult):
    """How many rows a task made for `messages`."""

    count: int


def settle(joiner: Joiner, share: JoinShare) -> Iterator[Output | pa.RecordBatch]:
    """Each batch that it hands on has one cause, and is in order of time."""
    joined = joiner.join(share)
    decided, rewards = joined.decided, joined.decided.rewards
    refused = decided.due & beyond_limits(decided.earned[0], joiner.table)
    chosen = {Cause.DUE: decided.due & ~refused}
    is_learnt = chosen[Cause.DUE]
    if rewards:
        chosen[Cause.AMENDED] = rewards.amended
        is_learnt = is_learnt | rewards.amended
        yield tally_rewards(joined, joiner.clock.before, joiner.segment)

    columns = _further_columns(joiner, joined)
    if rewards:
        chosen[Cause.LOST_REWARD] = columns["lost"][: len(joined.rows.brief)] > 0
    for cause, is_chosen in chosen.items():
        for rows in _in_chunks(joined, is_chosen):
            messages = joined.rows.whole(rows).drop_columns("reward").combine_chunks()
            further = {name: values[rows] for name, values in columns.items()} | {CAUSE: np.full(len(rows), cause)}
            yield from pa.table(dict(zip(messages.column_names, messages.columns, strict=True)) | further).to_batches()

    yield from _kept(joiner, joined)
    limited = int((is_learnt & (columns["reward"] != decided.earned[0])).sum())
    notices = [Notice(Code.LIMITED_REWARD, "", limited)] if limited else []
    yield from to_outputs(joiner.segment, itertools.chain(notices, _rejects(joined, np.flatnonzero(refused))))


def _further_columns(joiner: Joiner, joined: Joined) -> dict[str, np.ndarray]:
    """A value for each message. With one stream, an impression brings its own outcomes."""
    entries, decided = joined.entries, joined.decided
    outcomes = [OUTCOME + name for name in joiner.outcomes]
    columns = dict(zip(["reward", *outcomes], decided.earned, strict=True))
    columns |= {"reward": clipped(columns["reward"], joiner.table), ITEM_KEY: entries.item, VALUES_KEY: entries.values}
    if decided.rewards:
        columns |= zip([EARLIER + key for key in ["", *outcomes]], decided.rewards.earlier, strict=True)
        columns |= {EARLIER: clipped(columns[EARLIER], joiner.table), KEY: entries.event_keys}
        columns |= Arrivals.of(joined)._asdict()
    return columns


def _in_chunks(joined: Joined, chosen: np.ndarray) -> Iterator[np.ndarray]:
    """The chosen rows, in order of time."""
    rows = np.flatnonzero(chosen)
    rows = rows[np.argsort(joined.entries.time[rows], kind="stable")]
    return (rows[chunk] for chunk in chunks(joined.entries.time[rows], joined.rows.mean_candidates))


def _kept(joiner: Joiner, joined: Joined) -> Iterator[Output]:
    """In order of time, so that those which fall due together lie together."""
    decided = joined.decided
    for rows in _in_chunks(joined, decided.keep):
        is_final = decided.due[rows] & (not joiner.two_streams)
        for own, read in ((is_final, joined.rows.as_learnt), (~is_final, joined.rows.whole)):
            for batch in conformed(read(rows[own]), HELD).combine_chunks().to_batches() if own.any() else ():
                yield Rows("messages", joiner.segment, batch)
    yield KeptMessages(int(decided.keep.sum()))
    if joiner.stored:
        yield from joiner.stored.ids.write([joined.entries], joiner.clock.was.forgotten, decided.keep)


def _rejects(joined: Joined, beyond_limits: np.ndarray) -> Iterator[Parsed]:
    duplicates = int(joined.decided.rejected[DUPLICATE_MESSAGE].sum())
    for batch in joined.unparsed:
        duplicates += pc.equal(batch["reason"], DUPLICATE_MESSAGE).true_count
        yield from map(_reject, batch.to_pylist())
    by_reason = {reason: np.flatnonzero(rejected) for reason, rejected in joined.decided.rejected.items()}
    for reason, rows in [*by_reason.items(), (BEYOND_LIMITS, beyond_limits)]:
        for chunk in chunks(np.arange(len(rows)), joined.rows.mean_candidates):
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
