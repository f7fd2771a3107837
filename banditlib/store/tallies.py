"""Tallies in the markers of `progress`. Each has its segment's, and every 256th also the total so far.

So a reader's work does not grow with the age of a live run, and a micro-batch stores little more than its own.
"""

import json
from collections.abc import Callable, Iterator

import numpy as np
import pyarrow as pa

from banditlib.core.tally import WHOLE, Effects, Keyed, Part, Tally
from banditlib.store.arrays import pack, unpack

TOTAL_EVERY = 256
_POINTS = 120  # Of a timeline, at most.
_LEAST_TOTALS = 10  # A timeline with fewer is made from each segment's tally.

# It gives one column of the markers from a first segment up to and with a last, in order.
Reader = Callable[[str, int, int], pa.ChunkedArray]


def packed(tally: Tally, compressed: bool = True) -> bytes:
    numbers = {
        "users": np.array(list(tally.users.values())),
        "items": tally.items.sums,
        "hours": tally.hours.sums,
        "largest": tally.largest,
        "effects": tally.effects.squares,
    }
    shapes = {name: array.shape for name, array in numbers.items()}
    about = {"shapes": shapes, "parts": list(tally.users), "effect_events": tally.effects.events}
    keys = {"about": pa.array([json.dumps(about)]), "item_ids": tally.items.keys, "hour_numbers": tally.hours.keys}
    return pack(keys | {name: array.reshape(-1) for name, array in numbers.items()}, compressed)


def unpacked(data: bytes | pa.Buffer) -> Tally:
    columns = unpack(data)
    about = json.loads(columns["about"][0].as_py())
    numbers = {name: columns[name].to_numpy().reshape(shape) for name, shape in about["shapes"].items()}
    return Tally(
        users={Part(*part): sums for part, sums in zip(about["parts"], numbers["users"], strict=True)},
        items=Keyed(columns["item_ids"], numbers["items"]),
        hours=Keyed(columns["hour_numbers"], numbers["hours"]),
        largest=numbers["largest"],
        effects=Effects(about["effect_events"], numbers["effects"]),
    )


def tally_columns(segment: int, own: Tally, total: Tally) -> dict[str, bytes | None]:
    return {"tally": packed(own), "total": packed(total) if (segment + 1) % TOTAL_EVERY == 0 else None}


def total_of(read: Reader, segments: int) -> Tally:
    """Of a run's first `segments`. It leaves out those that a release without tallies has learnt."""
    first = segments - segments % TOTAL_EVERY
    total = _stored_total(read, first)
    for own in _each(read, first, segments):
        total = total.then(own)
    return total


def timeline(read: Reader, segments: int, events: int) -> list[np.ndarray]:
    """The groups' sums so far, at some moments of a run that has evaluated so many `events`. The last is its end."""
    totals = segments // TOTAL_EVERY
    stops = np.unique(np.linspace(1, totals, _POINTS).astype(int)) * TOTAL_EVERY if totals >= _LEAST_TOTALS else [0]
    points = [total.users[WHOLE] for stop in stops if WHOLE in (total := _stored_total(read, int(stop))).users]
    for own in _each(read, int(stops[-1]), segments):
        for sums in own.stretches():
            latest = points[-1] + sums if points else sums
            counts = [0.0, *(point[:, 0].sum() for point in points[-2:])]
            if points and (counts[-1] - counts[-2] < events / _POINTS or not sums[:, 0].any()):
                points.pop()
            points.append(latest)
    return points


def _stored_total(read: Reader, segments: int) -> Tally:
    stored = read("total", segments - 1, segments - 1).drop_null() if segments else []
    return unpacked(stored[0].as_buffer()) if len(stored) else Tally()


def _each(read: Reader, first: int, stop: int) -> Iterator[Tally]:
    for start in range(first, stop, TOTAL_EVERY):
        for stored in read("tally", start, min(start + TOTAL_EVERY, stop) - 1).drop_null():
            yield unpacked(stored.as_buffer())
