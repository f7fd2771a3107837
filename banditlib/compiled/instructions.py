"""Shorter LLVM code for tuples, arrays and ranges, which Numba packs and unpacks at every use."""

from collections import Counter
from typing import Any

from llvmlite import ir
from numba.core import cgutils

_ONLY_VALUES = (ir.InsertValue, ir.ExtractValue, ir.LoadInstr)  # They have no effect but their result.
_STEP_OF_A_RANGE = 2


class FoldingBuilder(ir.IRBuilder):
    def extract_value(self, whole: Any, places: Any, name: str = "") -> Any:
        """A part that was just put in takes no instruction."""
        first, *rest = places if isinstance(places, list | tuple) else [places]
        while isinstance(whole, ir.InsertValue) and whole.indices[0] != first:
            whole = whole.aggregate
        if isinstance(whole, ir.InsertValue) and len(whole.indices) == 1:
            part = whole.value
        elif isinstance(whole, ir.Constant) and isinstance(whole.constant, list | tuple):
            part = whole.constant[first]
        else:
            return super().extract_value(whole, [first, *rest])
        return self.extract_value(part, rest) if rest else part


def drop_unused(function: Any) -> None:
    """What was packed only to be unpacked again need not be written out and parsed."""
    instructions = [one for block in function.blocks for one in block.instructions]
    uses = Counter(id(operand) for one in instructions for operand in _operands(one))
    dropped = set()
    for one in reversed(instructions):
        if type(one) in _ONLY_VALUES and not uses[id(one)]:
            dropped.add(id(one))
            uses.subtract(map(id, one.operands))
    for block in function.blocks:
        block.instructions = [one for one in block.instructions if id(one) not in dropped]


def _operands(instruction: Any) -> Any:
    is_phi = isinstance(instruction, ir.PhiInstr)
    return [value for value, _ in instruction.incomings] if is_phi else instruction.operands


def new_range(builder: Any, bounds: list[Any]) -> Any:
    """From the arguments of `range`."""
    number = bounds[0].type
    start_and_stop = bounds[:2] if len(bounds) > 1 else [number(0), bounds[0]]
    return cgutils.make_anonymous_struct(builder, [*start_and_stop, *(bounds[2:] or [number(1)])])


def has_fixed_step(builder: Any, numbers: Any) -> bool:
    step = builder.extract_value(numbers, _STEP_OF_A_RANGE)
    return isinstance(step, ir.Constant) and isinstance(step.constant, int) and step.constant > 0


def range_iterator(builder: Any, numbers: Any) -> Any:
    """As Numba lays it out, for a range that `has_fixed_step`."""
    start, stop, step = (builder.extract_value(numbers, place) for place in range(3))
    span = builder.sub(stop, start)
    count = span if step.constant == 1 else builder.sdiv(builder.add(span, step.type(step.constant - 1)), step)
    count = builder.select(builder.icmp_signed(">", span, span.type(0)), count, span.type(0))
    coming, left = (cgutils.alloca_once_value(builder, value) for value in (start, count))
    return cgutils.make_anonymous_struct(builder, [coming, stop, step, left])


def next_in_range(builder: Any, iterator: Any) -> Any:
    """The next number, and whether there was one."""
    coming, step, left = (builder.extract_value(iterator, place) for place in (0, 2, 3))
    number, count = builder.load(coming), builder.load(left)
    builder.store(builder.add(number, step), coming)
    builder.store(builder.sub(count, count.type(1), flags=["nsw"]), left)
    return cgutils.make_anonymous_struct(builder, [number, builder.icmp_signed(">", count, count.type(0))])
