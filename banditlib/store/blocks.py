"""Events as they are stored: thousands to a row, because Spark's cost is by the row."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from banditlib.core.events import Events, renumber
from banditlib.core.extras import LINE
from banditlib.store.arrays import pack, unpack

_INDEXES = ("user", "pool", "shown", "pool_items")
_IDS_AT_ONCE = 1_000_000
EVERY_BUCKET = -1  # A small chunk is one block, which every task reads.
LATE_START = -(2**40)  # It is added to the `start` of late rewards, which so come before the segment's events.

ExtrasFilter = Callable[[str], bool]  # Says by its key whether one of the extras is to be read.


def every_extra(key: str) -> bool:
    return True


def no_extra(key: str) -> bool:
    return False


class Block(NamedTuple):
    """A row of `events`: the chunk of events that begins at position `start`, or one bucket's share of it."""

    segment: int
    start: int
    bucket: int
    data: pa.Buffer
    context: pa.Buffer | None  # None where the user features are not needed.

    def decode(self, wanted: ExtrasFilter = no_extra) -> Events:
        return decode_block(self.data, self.context, wanted)


def blocks_of(rows: pa.RecordBatch) -> Iterator[Block]:
    """From rows of `events`."""
    places = rows.select(["segment", "start", "bucket"]).to_pylist()
    for place, data, context in zip(places, rows["block"], rows["context"], strict=True):
        yield Block(**place, data=data.as_buffer(), context=context.as_buffer())


def user_ids_in(blocks: Iterable[bytes | pa.Buffer]) -> pa.Array:
    """The distinct users of some values of the column `block`."""
    return _distinct("user_ids", blocks)


def item_ids_in(blocks: Iterable[bytes | pa.Buffer]) -> pa.Array:
    return _distinct("item_ids", blocks)


def _distinct(name: str, blocks: Iterable[bytes | pa.Buffer]) -> pa.Array:
    distinct = pa.array([], pa.string())
    waiting: list[pa.Array] = []
    waiting_ids = 0
    for block in blocks:
        waiting.append(unpack(block, name.__eq__)[name])
        waiting_ids += len(waiting[-1])
        if waiting_ids > max(len(distinct), _IDS_AT_ONCE):
            distinct = pa.chunked_array([distinct, *waiting]).unique()
            waiting, waiting_ids = [], 0
    return pa.chunked_array([distinct, *waiting]).unique()


def encode_block(events: Events) -> tuple[bytes, bytes]:
    """The `block` and `context` columns. They are apart so that most policies need never read the second."""
    columns = {name: _narrow(getattr(events, name)) for name in _INDEXES}
    columns |= {
        "position_steps": _narrow(np.diff(events.position, prepend=0)),
        "time_steps": np.diff(events.time, prepend=0),
        "pool_sizes": _narrow(np.diff(events.pool_offsets)),
        "reward": events.reward,
        "user_ids": events.user_ids,
        "item_ids": events.item_ids,
    }
    if ((events.reward == 0) | (events.reward == 1)).all():
        columns["reward"] = events.reward.astype(np.uint8)
    if not np.array_equal(events.propensity, _uniform(events.pool_offsets, events.pool)):
        columns["propensity"] = events.propensity
    if events.payoffs is not None:
        columns["payoffs"] = events.payoffs
    for key, column in sorted(events.extras.items()):
        columns |= {f"{part}/{key}": values for part, values in _parts_of_extra(key, column).items()}
    offers = {} if events.offers is None else {"offers": events.offers.reshape(-1)}
    return pack(columns), pack({"context": events.context.reshape(-1)} | offers)


def decode_block(
    block: bytes | pa.Buffer, context: bytes | pa.Buffer | None, wanted: ExtrasFilter = no_extra
) -> Events:
    columns = unpack(block, lambda name: "/" not in name or wanted(name.partition("/")[2]))
    extras: dict[str, dict[str, pa.Array]] = {}
    for name in [name for name in columns if "/" in name]:
        part, _, key = name.partition("/")
        extras.setdefault(key, {})[part] = columns.pop(name)
    ids = {name: columns.pop(name) for name in ("user_ids", "item_ids")}
    values = {name: column.to_numpy() for name, column in columns.items()}
    count = len(values["user"])
    offsets = np.concatenate([[0], values["pool_sizes"].cumsum(dtype=np.int64)])
    vectors = {} if context is None else {name: own.to_numpy() for name, own in unpack(context).items()}
    features = vectors.get("context", np.empty(0, np.float32))
    return Events(
        position=values["position_steps"].cumsum(dtype=np.int64),
        time=values["time_steps"].cumsum(),
        reward=values["reward"].astype(np.float64),
        propensity=values["propensity"] if "propensity" in values else _uniform(offsets, values["pool"]),
        context=features.reshape(count, len(features) // count),
        pool_offsets=offsets,
        payoffs=values.get("payoffs"),
        offers=vectors["offers"].reshape(offsets[-1], -1) if "offers" in vectors else None,
        extras={key: _extra_of_parts(parts) for key, parts in extras.items()},
        **{name: values[name].astype(np.int32) for name in _INDEXES},
        **ids,
    )


def _parts_of_extra(key: str, column: pa.Array) -> dict[str, np.ndarray | pa.Array]:
    if pa.types.is_dictionary(column.type):
        used, codes = renumber(column.indices.to_numpy(), len(column.dictionary))
        return {"codes": _narrow(codes), "texts": column.dictionary.take(used)}
    if pa.types.is_list(column.type):
        lengths = column.value_lengths().fill_null(0).to_numpy()
        return {"lengths": _narrow(lengths), "entries": _narrow(column.flatten().to_numpy())}
    if key == LINE:
        return {"steps": np.diff(column.to_numpy(), prepend=0)}
    return {"numbers": column}


def _extra_of_parts(parts: Mapping[str, pa.Array]) -> pa.Array:
    if "codes" in parts:
        return pa.DictionaryArray.from_arrays(parts["codes"].to_numpy().astype(np.int32), parts["texts"], safe=False)
    if "lengths" in parts:
        offsets = np.append(0, parts["lengths"].to_numpy().cumsum(dtype=np.int64)).astype(np.int32)
        return pa.ListArray.from_arrays(offsets, parts["entries"].to_numpy().astype(np.int32))
    if "steps" in parts:
        return pa.array(parts["steps"].to_numpy().cumsum())
    return parts["numbers"]


def _narrow(counts: np.ndarray) -> np.ndarray:
    return counts.astype(np.min_scalar_type(counts.max(initial=0)))


def _uniform(offsets: np.ndarray, pool: np.ndarray) -> np.ndarray:
    return (1.0 / np.diff(offsets)).take(pool)


class _Place(NamedTuple):
    """The first three fields give the order of blocks, and the others where one is."""

    segment: int
    start: int
    bucket: int
    file: str
    group: int
    row: int

    def is_among(self, segments: range, buckets: Collection[int]) -> bool:
        return self.segment in segments and (self.bucket in buckets or self.bucket == EVERY_BUCKET)


def read_blocks(files: Sequence[str], segments: range, buckets: Collection[int], with_context: bool) -> Iterator[Block]:
    """A row group is held from its first wanted block to its last, and a file is open for as long."""
    places = sorted(place for file in files for place in _places_in(file) if place.is_among(segments, buckets))
    blocks_left = Counter((place.file, place.group) for place in places)
    groups_left = Counter(file for file, _ in blocks_left)
    columns = ["block", "context"] if with_context else ["block"]
    opened: dict[str, pq.ParquetFile] = {}
    held: dict[tuple[str, int], pa.Table] = {}
    with ExitStack() as stack:
        for place in places:
            group = place.file, place.group
            if group not in held:
                if place.file not in opened:
                    opened[place.file] = stack.enter_context(pq.ParquetFile(place.file))
                held[group] = opened[place.file].read_row_group(place.group, columns, use_threads=False)
                groups_left[place.file] -= 1
                if not groups_left[place.file]:
                    opened.pop(place.file).close()
            rows = held[group]
            blocks_left[group] -= 1
            if not blocks_left[group]:
                del held[group]
            context = rows["context"][place.row].as_buffer() if with_context else None
            yield Block(place.segment, place.start, place.bucket, rows["block"][place.row].as_buffer(), context)


@lru_cache(2)  # A task passes over its files twice: for the users, and for the events.
def _places_in(path: str) -> list[_Place]:
    with pq.ParquetFile(path) as file:
        keys = file.read(["segment", "start", "bucket"], use_threads=False)
        group_rows = [file.metadata.row_group(group).num_rows for group in range(file.num_row_groups)]
    groups = np.repeat(np.arange(len(group_rows)), group_rows).tolist()
    first_rows = np.cumsum([0, *group_rows]).tolist()
    return [
        _Place(**key, file=path, group=group, row=row - first_rows[group])
        for row, (key, group) in enumerate(zip(keys.to_pylist(), groups, strict=True))
    ]
