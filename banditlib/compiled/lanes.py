"""Four candidates at a time in one vector register, and temporary arrays on the stack.

Each lane is rounded exactly as a scalar would be, so a candidate's score does not depend on its neighbours.
"""

import operator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model
from numba.np.arrayobj import populate_array

from banditlib.compiled.jit import Record, kernel

LANES = 4
_PREFETCH_BYTES = 1_280
_VECTOR = ir.VectorType(ir.DoubleType(), LANES)


class _LanesType(types.Type):
    def __init__(self) -> None:
        super().__init__(name="Lanes")


_lanes = _LanesType()


@register_model(_LanesType)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, _VECTOR)


def _pack(builder: Any, values: Any) -> Any:
    vector = ir.Constant(_VECTOR, ir.Undefined)
    for lane, value in enumerate(values):
        vector = builder.insert_element(vector, value, ir.IntType(32)(lane))
    return vector


@intrinsic
def lanes(typing: Any, a: Any, b: Any, c: Any, d: Any) -> Any:
    """Put four floats side by side. The result supports `+`, and `*` with a float or with other lanes."""
    return _lanes(*[types.float64] * LANES), lambda context, builder, signature, args: _pack(builder, args)


@intrinsic
def lane(typing: Any, vector: Any, index: Any) -> Any:
    """Take one float out again."""
    return types.float64(_lanes, types.int32), lambda context, builder, signature, args: builder.extract_element(*args)


def _define_operator(python_operator: Any, instruction: str) -> None:
    @intrinsic
    def apply(typing: Any, left: Any, right: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            vectors = [arg if arg.type == _VECTOR else _pack(builder, [arg] * LANES) for arg in args]
            return getattr(builder, instruction)(*vectors)

        return _lanes(*[side if side == _lanes else types.float64 for side in (left, right)]), generate

    @overload(python_operator, jit_options={"forceinline": True})
    def _(left, right):  # type: ignore[no-untyped-def]  # Numba wants the same signature as the lambda's.
        return (lambda left, right: apply(left, right)) if _lanes in (left, right) else None


_define_operator(operator.add, "fadd")
_define_operator(operator.iadd, "fadd")
_define_operator(operator.mul, "fmul")


@intrinsic
def root(typing: Any, variance: Any) -> Any:
    """The square root of each lane, taking a variance that rounding made negative as 0."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        zero = ir.Constant(_VECTOR, [0.0] * LANES)
        sqrt = cgutils.get_or_insert_function(builder.module, ir.FunctionType(_VECTOR, [_VECTOR]), "llvm.sqrt.v4f64")
        return builder.call(sqrt, [builder.select(builder.fcmp_ordered(">", args[0], zero), args[0], zero)])

    return _lanes(_lanes), generate


@intrinsic
def lanes_like(typing: Any, field: Any) -> Any:
    """Uninitialised room on the stack for one set of lanes per element of a record's field."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        room = cgutils.alloca_once(builder, ir.ArrayType(_VECTOR, max(field.nitems, 1)))
        return builder.bitcast(room, _VECTOR.as_pointer())

    return types.CPointer(_lanes)(field), generate


@intrinsic
def scratch_like(typing: Any, field: Any) -> Any:
    """An uninitialised array on the stack with the shape of a record's field. It must not be returned."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        room = cgutils.alloca_once(builder, ir.ArrayType(ir.DoubleType(), max(field.nitems, 1)))
        array = context.make_array(field)(context, builder)
        populate_array(
            array,
            data=builder.bitcast(room, ir.DoubleType().as_pointer()),
            shape=[context.get_constant(types.intp, size) for size in field.shape],
            strides=[context.get_constant(types.intp, stride) for stride in field.strides],
            itemsize=8,
            meminfo=None,
        )
        return array._getvalue()

    return field(field), generate


@intrinsic
def borrow(typing: Any, array: Any) -> Any:
    """The same array without a reference count, whose atomic updates would cost more than a score."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        view = context.make_array(array)(context, builder, value=args[0])
        view.meminfo = cgutils.get_null_value(view.meminfo.type)
        return view._getvalue()

    return array(array), generate


@intrinsic
def prefetch(typing: Any, records: Any, row: Any) -> Any:
    """Start loading a record into the cache: as much of it as a score is likely to read."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        byte, number = ir.IntType(8).as_pointer(), ir.IntType(32)
        hint = ir.FunctionType(ir.VoidType(), [byte, number, number, number])
        hint = cgutils.get_or_insert_function(builder.module, hint, "llvm.prefetch.p0")
        start = builder.bitcast(
            builder.gep(context.make_array(records)(context, builder, args[0]).data, [args[1]]), byte
        )
        for offset in range(0, min(records.dtype.size, _PREFETCH_BYTES), 64):
            builder.call(hint, [builder.gep(start, [number(offset)]), number(0), number(3), number(1)])  # Read data.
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
