"""Searching, comparing, copying and hashing stretches of a byte array."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import int64, types, uint64
from numba.extending import intrinsic

from banditlib.compiled.internals import array_data
from banditlib.compiled.jit import kernel, routine

WORD_BYTES = 8  # As many as `word_at` gives.

_BYTES = ir.IntType(8).as_pointer()
_WORD = ir.IntType(64)
_INT = ir.IntType(32)
_NEWLINE = 10


def _address(context: Any, builder: Any, array_type: Any, array: Any, offset: Any) -> Any:
    return builder.gep(array_data(context, builder, array_type, array), [offset])


@intrinsic
def find(typing: Any, data: Any, byte: Any, start: Any, stop: Any) -> Any:
    """The first place of `byte` in data[start:stop], or `stop`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        array, wanted, begin, end = args
        memchr = builder.module.declare_intrinsic("memchr", fnty=ir.FunctionType(_BYTES, [_BYTES, _INT, _WORD]))
        first = _address(context, builder, data, array, begin)
        found = builder.call(memchr, [first, wanted, builder.sub(end, begin)])
        missing = builder.icmp_unsigned("==", found, _BYTES(None))
        distance = builder.sub(builder.ptrtoint(found, _WORD), builder.ptrtoint(first, _WORD))
        return builder.select(missing, end, builder.add(begin, distance))

    return types.int64(data, types.int32, types.int64, types.int64), generate


@intrinsic
def same(typing: Any, data: Any, one: Any, other: Any, length: Any) -> Any:
    """Whether the `length` bytes at two places are equal."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        array, *offsets, size = args
        memcmp = builder.module.declare_intrinsic("memcmp", fnty=ir.FunctionType(_INT, [_BYTES, _BYTES, _WORD]))
        places = [_address(context, builder, data, array, offset) for offset in offsets]
        order = builder.call(memcmp, [*places, size])
        return builder.icmp_signed("==", order, _INT(0))

    return types.boolean(data, types.int64, types.int64, types.int64), generate


@intrinsic
def _copy(typing: Any, target: Any, place: Any, source: Any, start: Any, length: Any) -> Any:
    """target[place : place + length] = source[start : start + length]"""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        memcpy = builder.module.declare_intrinsic("memcpy", fnty=ir.FunctionType(_BYTES, [_BYTES, _BYTES, _WORD]))
        ends = _address(context, builder, target, *args[:2]), _address(context, builder, source, *args[2:4])
        builder.call(memcpy, [*ends, args[4]])
        return context.get_dummy_value()

    return types.none(target, types.int64, source, types.int64, types.int64), generate


@intrinsic
def word_at(typing: Any, data: Any, start: Any) -> Any:
    """The eight bytes from `start` on."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address = _address(context, builder, data, *args)
        return builder.load(builder.bitcast(address, _WORD.as_pointer()), align=1)

    return types.uint64(data, types.int64), generate


@kernel
def hash_bytes(data: Any, start: int, stop: int) -> int:
    """A quick non-negative hash of data[start:stop]."""
    odd = uint64(0x9E3779B97F4A7C15)
    key = uint64(stop - start)
    if stop - start >= 8:
        for at in range(start, stop - 8, 8):
            key = (key ^ (key >> uint64(29)) ^ word_at(data, at)) * odd
        key = (key ^ (key >> uint64(29)) ^ word_at(data, stop - 8)) * odd
    else:
        for at in range(start, stop):
            key = key << uint64(8) | uint64(data[at])
    key = (key ^ (key >> uint64(32))) * odd
    return int64(key >> uint64(32))


@routine
def line_ends(data: Any) -> Any:
    ends = np.empty(len(data), np.int32)
    count = 0
    at = find(data, _NEWLINE, 0, len(data))
    while at < len(data):
        ends[count] = at
        count += 1
        at = find(data, _NEWLINE, at + 1, len(data))
    return ends[:count].astype(np.int64)


def joined_spans(values: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """values[start:stop] for each pair, one after another. They come behind the offset of each, and of their end."""
    sizes = stops - starts
    if min(starts.min(initial=0), sizes.min(initial=0)) < 0 or stops.max(initial=0) > len(values):
        raise IndexError("a span lies outside its values")  # The routine would read other memory.
    offsets = np.zeros(len(starts) + 1, np.int64)
    np.cumsum(sizes, out=offsets[1:])
    joined = np.empty((offsets[-1], *values.shape[1:]), values.dtype)
    source, target = (np.ascontiguousarray(array).reshape(-1).view(np.uint8) for array in (values, joined))
    source.flags.writeable = False  # So that the routine is compiled once.
    _copy_spans(source, starts.astype(np.int64), offsets, joined[:1].nbytes, target)
    return offsets, joined


@routine
def _copy_spans(source: Any, starts: Any, offsets: Any, row_bytes: int, target: Any) -> None:
    for span in range(len(starts)):
        rows = offsets[span + 1] - offsets[span]
        _copy(target, row_bytes * offsets[span], source, row_bytes * starts[span], row_bytes * rows)
