"""Four candidates at a time in one vector register, and temporary arrays.

Each lane is rounded exactly as a scalar would be, so a candidate's score does not depend on its neighbours.
"""

import operator
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from banditlib.compiled import internals
from banditlib.compiled.jit import Record, kernel

LANES = 4
_PREFETCH_BYTES = 1_280
_CACHE_LINE_BYTES = 64
_VECTOR = ir.VectorType(ir.DoubleType(), LANES)


class _LanesType(types.Type):
    def __init__(self) -> None:
        super().__init__(name="Lanes")


LANES_TYPE = _LanesType()


@register_model(_LanesType)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, _VECTOR)


def _pack(builder: Any, values: Any) -> Any:
    vector = ir.Constant(_VECTOR, ir.Undefined)
    for lane, value in enumerate(values):
        vector = builder.insert_element(vector, value, ir.IntType(32)(lane))
    return vector


def _spread(builder: Any, value: Any) -> Any:
    first = _pack(builder, [value])
    return builder.shuffle_vector(first, first, ir.Constant(ir.VectorType(ir.IntType(32), LANES), None))


@intrinsic
def lanes(typing: Any, a: Any, b: Any, c: Any, d: Any) -> Any:
    """Put four floats side by side. The result supports `+`, `*` and `/`, with a float or with other lanes."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _pack(builder, args)

    return LANES_TYPE(*[types.float64] * LANES), generate


@intrinsic
def lane(typing: Any, vector: Any, index: Any) -> Any:
    """Take one float out again."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.extract_element(*args)

    return types.float64(LANES_TYPE, types.int32), generate


def _define_operator(python_operator: Any, instruction: str) -> None:
    def result_type(left, right):  # type: ignore[no-untyped-def]  # Numba reads this signature.
        are_usable = all(isinstance(side, _LanesType | types.Float | types.Integer) for side in (left, right))
        return LANES_TYPE if are_usable and LANES_TYPE in (left, right) else None

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vectors = [
            arg if kind == LANES_TYPE else _spread(builder, context.cast(builder, arg, kind, types.float64))
            for kind, arg in zip(signature.args, args, strict=True)
        ]
        return getattr(builder, instruction)(*vectors)

    type_callable(python_operator)(lambda context: result_type)
    for sides in ((_LanesType, _LanesType), (_LanesType, types.Number), (types.Number, _LanesType)):
        lower_builtin(python_operator, *sides)(generate)


_define_operator(operator.add, "fadd")
_define_operator(operator.iadd, "fadd")
_define_operator(operator.mul, "fmul")
_define_operator(operator.truediv, "fdiv")


@intrinsic
def count_up_to(typing: Any, vector: Any, value: Any) -> Any:
    """How many lanes are at most the value."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        holds = builder.fcmp_ordered("<=", args[0], _spread(builder, args[1]))
        return builder.ctpop(builder.zext(builder.bitcast(holds, ir.IntType(LANES)), ir.IntType(64)))

    return types.int64(LANES_TYPE, types.float64), generate


@intrinsic
def root(typing: Any, variance: Any) -> Any:
    """The square root of each lane, taking a variance that rounding made negative as 0."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        sqrt = builder.module.declare_intrinsic("llvm.sqrt.v4f64", fnty=ir.FunctionType(_VECTOR, [_VECTOR]))
        zero = ir.Constant(_VECTOR, [0.0] * LANES)
        positive = builder.fcmp_ordered(">", args[0], zero)
        return builder.call(sqrt, [builder.select(positive, args[0], zero)])

    return LANES_TYPE(LANES_TYPE), generate


def _on_stack(builder: Any, element: Any, count: int) -> Any:
    """Room that is left unfilled. Numba's `alloca_once` zeroes it in one store, which LLVM splits into a store for
    each element: minutes of compilation for a wide matrix."""
    with builder.goto_entry_block():
        room = builder.alloca(ir.ArrayType(element, max(count, 1)))
    return builder.bitcast(room, element.as_pointer())


@intrinsic
def lanes_like(typing: Any, field: Any) -> Any:
    """Uninitialised room on the stack for one set of lanes per element of a record's vector."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _on_stack(builder, _VECTOR, field.nitems)

    return types.CPointer(LANES_TYPE)(field), generate


@intrinsic
def scratch_like(typing: Any, field: Any) -> Any:
    """An uninitialised array with the shape of a record's field. It may be on the stack, so must not be returned."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        size = 8 * field.nitems
        if size > internals.MAX_STACK_BYTES:
            address, owner = internals.allocate(context, builder, size)
        else:
            address, owner = _on_stack(builder, ir.DoubleType(), field.nitems), None
        return internals.array_at(context, builder, field, address, list(field.shape), owner)

    return field(field), generate


def _borrowed(context: Any, builder: Any, numba_type: Any, value: Any) -> Any:
    if isinstance(numba_type, types.Array):
        return internals.without_owner(context, builder, numba_type, value)
    if isinstance(numba_type, types.BaseTuple):
        for index, member_type in enumerate(numba_type):
            member = _borrowed(context, builder, member_type, builder.extract_value(value, index))
            value = builder.insert_value(value, member, index)
    return value


@intrinsic
def borrow(typing: Any, arrays: Any) -> Any:
    """The same array, or tuple of arrays, without reference counts, whose atomic updates cost more than a score.

    Something else must keep the memory alive, as the caller does for an argument.
    """

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _borrowed(context, builder, arrays, args[0])

    return arrays(arrays), generate


@intrinsic
def stretch(typing: Any, vector: Any, start: Any, size: Any) -> Any:
    """vector[start : start + size], borrowed, and without a slice's tests of its bounds."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        first = builder.gep(internals.array_data(context, builder, vector, args[0]), [args[1]])
        return internals.array_at(context, builder, vector, first, shape=[args[2]])

    if vector.ndim != 1 or vector.layout != "C":
        return None
    return vector(vector, types.intp, types.intp), generate


@intrinsic
def prefetch(typing: Any, records: Any, row: Any) -> Any:
    """Start loading a record into the cache: as much of it as a score is likely to read."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        bytes_, number = ir.IntType(8).as_pointer(), ir.IntType(32)
        hint_type = ir.FunctionType(ir.VoidType(), [bytes_, number, number, number])
        hint = builder.module.declare_intrinsic("llvm.prefetch.p0", fnty=hint_type)
        for_reading, keep_close, as_data = number(0), number(3), number(1)
        first_record = internals.array_data(context, builder, records, args[0])
        record = builder.bitcast(builder.gep(first_record, [args[1]]), bytes_)
        for offset in range(0, min(records.dtype.size, _PREFETCH_BYTES), _CACHE_LINE_BYTES):
            line = builder.gep(record, [number(offset)])
            builder.call(hint, [line, for_reading, keep_close, as_data])
        return context.get_dummy_value()

    return types.none(records, types.int64), generate


@kernel
def four(items: Any, candidates: Any, first: int) -> tuple[Record, Record, Record, Record]:
    """The records of four candidates from `first` on. The last candidate fills any spare lanes."""
    last = len(candidates) - 1
    return (
        items[candidates[first]],
        items[candidates[min(first + 1, last)]],
        items[candidates[min(first + 2, last)]],
        items[candidates[min(first + 3, last)]],
    )


@kernel
def store(scores: Any, first: int, vector: Any) -> None:
    """Write four scores from `first` on. The engine pads `scores` for this."""
    for offset in range(LANES):
        scores[first + offset] = lane(vector, offset)


@kernel
def dot_lanes(weights: Any, vectors: Any) -> Any:
    """wᵀz for the z in each lane."""
    total = lanes(0.0, 0.0, 0.0, 0.0)
    for i in range(len(weights)):
        total += weights[i] * vectors[i]
    return total


@kernel
def quadratic_lanes(matrix: Any, vectors: Any) -> Any:
    """zᵀMz for the z in each lane, from half of the symmetric M."""
    half = lanes(0.0, 0.0, 0.0, 0.0)
    size = len(matrix)
    for i in range(size):
        row = (0.5 * matrix[i, i]) * vectors[i]
        for j in range(i + 1, size):
            row += matrix[i, j] * vectors[j]
        half += row * vectors[i]
    return 2.0 * half
