"""What the parsing tasks tell the driver of each file or partition, such as whether messages without ids repeat."""

import json
import statistics
from collections.abc import Iterable, Iterator
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from banditlib.compiled.hashes import mixed_with_numbers, mixed_with_texts
from banditlib.core.markers import Tail
from banditlib.core.notices import Code, Notice
from banditlib.formats.table.duplicates import are_suspicious
from banditlib.formats.table.values import lengths_of, offsets_of


class Lane(NamedTuple):
    """What a task read from one file, or from a stretch of one Kafka partition."""

    is_reward: bool
    file: str
    payloads: int
    accepted: int
    # The times of the accepted messages. They are None if there is none.
    oldest: int | None
    middle: int | None
    newest: int | None
    checksum: int | None  # Of a whole file's messages without an event id, if it has any.
    spans: list[tuple[int, int]]  # The start and stop of the offsets read, on each side of their widest gap.
    notices: list[Notice]
    tail: Tail = ()  # Of the accepted impressions.
    samples: tuple[str, ...] = ()  # Of their features, as `live.samples` writes them.

    @classmethod
    def from_json(cls, text: str) -> Self:
        *values, spans, notices, tail, samples = json.loads(text)
        values.append([tuple(span) for span in spans])
        values.append([Notice(*notice) for notice in notices])
        values.append(tuple(map(tuple, tail)))
        return cls(*values)._replace(samples=tuple(samples))

    def to_json(self) -> str:
        return json.dumps(self)


def read_lanes(notes: Iterable[str]) -> list[Lane]:
    """A file that tasks have shared gets one lane again."""
    lanes = []
    files: dict[tuple[bool, str], Lane] = {}
    for lane in map(Lane.from_json, notes):
        place = lane.is_reward, lane.file
        if lane.spans:
            lanes.append(lane)
        else:
            files[place] = _united(files[place], lane) if place in files else lane
    return [*lanes, *files.values()]


def _united(one: Lane, other: Lane) -> Lane:
    times = [time for lane in (one, other) for time in (lane.oldest, lane.middle, lane.newest) if time is not None]
    checksums = [lane.checksum for lane in (one, other) if lane.checksum is not None]
    return one._replace(
        accepted=one.accepted + other.accepted,
        oldest=min(times, default=None),
        middle=statistics.median_low(times) if times else None,
        newest=max(times, default=None),
        checksum=int(np.sum(checksums)) if checksums else None,  # It wraps round, as within one task.
        notices=one.notices + other.notices,
        tail=one.tail + other.tail,
        samples=one.samples + other.samples,
    )


def tail_of(times: np.ndarray, counts: np.ndarray) -> Tail:
    """For messages with these times, in any order. Its steps grow by a quarter, so a count is at most a fifth short."""
    order = np.argsort(-times, kind="stable")
    so_far = counts[order].cumsum()
    ends = np.flatnonzero(np.diff(np.floor(np.log(so_far) / np.log(1.25)), append=np.inf))
    return tuple(zip(times[order][ends].tolist(), np.diff(so_far[ends], prepend=0).tolist(), strict=True))


def newest_of(lanes: Iterable[Lane], is_reward: bool, earlier: int) -> int:
    """The newest time of one stream, whose newest was `earlier` before these lanes."""
    return max([earlier, *(lane.newest for lane in lanes if lane.is_reward == is_reward and lane.newest is not None)])


def typical_time(lanes: Iterable[Lane]) -> int | None:
    """A time that the lanes have surely reached. Unlike the newest, it is not moved by a few stray timestamps."""
    middles = [lane.middle for lane in lanes if lane.middle is not None]
    return statistics.median_low(middles) if middles else None


def value_keys(messages: pa.Table) -> np.ndarray:
    """One for each message. Its lowest bit says whether the message has a reward."""
    rewards = messages["reward"].to_numpy()
    keys = mixed_with_numbers(messages["time"].cast(pa.int64()).to_numpy(), rewards)
    keys = mixed_with_numbers(keys, messages["propensity"].fill_null(0).to_numpy())
    features = _joined(messages["features"])
    for texts in (messages["user_id"], messages["item_id"], features):
        keys = mixed_with_texts(keys, texts.combine_chunks())
    for further in (messages["position"].cast(pa.string()), _joined(messages["outcomes"]), _joined(messages["kept"])):
        texts = further.combine_chunks().fill_null("")
        keys = np.where(pc.binary_length(texts).to_numpy() > 0, mixed_with_texts(keys, texts), keys)
    return keys & ~1 | (rewards != 0)


def _joined(lists: pa.ChunkedArray) -> pa.ChunkedArray:
    """The values of each list of names and values, as one text."""
    values = lists.cast(pa.list_(pa.struct({"value": pa.string()}))).combine_chunks()
    texts = values.flatten().field("value").fill_null("")
    return pa.chunked_array([pc.binary_join(pa.ListArray.from_arrays(offsets_of(lengths_of(values)), texts), "\n")])


def identical_messages(keys: np.ndarray) -> Iterator[Notice]:
    distinct = np.unique(keys)
    identical = len(keys) - len(distinct)
    rewarded = int((keys & 1).sum())
    if are_suspicious(identical, len(keys), rewarded - int((distinct & 1).sum()), rewarded):
        yield Notice(Code.IDENTICAL_ROWS, "", identical)
