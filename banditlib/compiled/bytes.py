"""Searching, comparing and hashing stretches of a byte array."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import int64, types, uint64
from numba.core import cgutils
from numba.extending import intrinsic

from banditlib.compiled.jit import kernel, routine

_BYTES, _WORD, _INT = ir.IntType(8).as_pointer(), ir.IntType(64), ir.IntType(32)


def _address(context: Any, builder: Any, array_type: Any, array: Any, offset: Any) -> Any:
    return builder.gep(context.make_array(array_type)(context, builder, array).data, [offset])


@intrinsic
def find(typing: Any, data: Any, byte: Any, start: Any, stop: Any) -> Any:
    """The first place of `byte` in data[start:stop], or `stop`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        memchr = cgutils.get_or_insert_function(
            builder.module, ir.FunctionType(_BYTES, [_BYTES, _INT, _WORD]), "memchr"
        )
        first = _address(context, builder, data, args[0], args[2])
        found = builder.call(memchr, [first, args[1], builder.sub(args[3], args[2])])
        distance = builder.sub(builder.ptrtoint(found, _WORD), builder.ptrtoint(first, _WORD))
        return builder.select(cgutils.is_null(builder, found), args[3], builder.add(args[2], distance))

    return types.int64(data, types.int32, types.int64, types.int64), generate


@intrinsic
def same(typing: Any, data: Any, one: Any, other: Any, length: Any) -> Any:
    """Whether the `length` bytes at two places are equal."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        memcmp = cgutils.get_or_insert_function(
            builder.module, ir.FunctionType(_INT, [_BYTES, _BYTES, _WORD]), "memcmp"
        )
        places = [_address(context, builder, data, args[0], offset) for offset in args[1:3]]
        return builder.icmp_signed("==", builder.call(memcmp, [*places, args[3]]), _INT(0))

    return types.boolean(data, types.int64, types.int64, types.int64), generate


@intrinsic
def _word(typing: Any, data: Any, start: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(builder.bitcast(_address(context, builder, data, *args), _WORD.as_pointer()), align=1)

    return types.uint64(data, types.int64), generate


@kernel
def hash_bytes(data: Any, start: int, stop: int) -> int:
    """A quick non-negative hash of data[start:stop]."""
    odd = uint64(0x9E3779B97F4A7C15)
    key = uint64(stop - start)
    if stop - start >= 8:
        for at in range(start, stop - 8, 8):
            key = (key ^ (key >> uint64(29)) ^ _word(data, at)) * odd
        key = (key ^ (key >> uint64(29)) ^ _word(data, stop - 8)) * odd
    else:
        for at in range(start, stop):
            key = key << uint64(8) | uint64(data[at])
    return int64((key ^ (key >> uint64(32))) * odd >> uint64(32))


@routine
def line_ends(data: Any) -> Any:
    ends = np.empty(len(data), np.int32)
    count = 0
    at = find(data, 10, 0, len(data))
    while at < len(data):
        ends[count] = at
        count += 1
        at = find(data, 10, at + 1, len(data))
    return ends[:count].astype(np.int64)
