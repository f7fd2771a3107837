"""From Numba's typed code to LLVM's, in fewer instructions. The time to compile follows their number.

Numba spells an index into an array in about thirty, and counts a reference to every view. LLVM would only remove them.
This uses private parts of Numba. The tests in tests/compiled/ fail when one of them changes.
"""

import operator
from collections import Counter
from functools import cached_property
from typing import Any

from numba import types
from numba.core import cgutils, ir
from numba.core.extending import _Intrinsic
from numba.core.lowering import Lower

from banditlib.compiled import instructions, internals

# Whether each kernel that was compiled so far only borrows memory, and so returns nothing but views of its arguments.
_only_borrows: dict[Any, bool] = {}
_OPERATORS = ("add", "sub", "mul", "truediv", "floordiv", "mod", "lt", "le", "gt", "ge", "eq", "ne")
_PLAIN_OPERATIONS = {min, max, *(getattr(operator, name) for name in _OPERATORS)}
_STEPS_OF_A_LOOP = ("getiter", "iternext", "pair_first", "pair_second")
_NEXT_NUMBER = types.Pair(types.int64, types.boolean)
_COUNTED_HERE = ("build_tuple", "cast", "exhaust_iter", "null", "undef")  # For the others, their implementation counts.


class LeanLowering(Lower):
    def setup_function(self, description: Any) -> None:
        super().setup_function(description)
        self.builder = instructions.FoldingBuilder(self.entry_block)

    def lower_normal_function(self, description: Any) -> None:
        if self._borrows:  # Nothing is freed, so the statements that end each variable's life can go.
            for block in self.blocks.values():
                block.body = [one for one in block.body if not isinstance(one, ir.Del)]
        super().lower_normal_function(description)
        instructions.drop_unused(self.function)

    def lower_expr(self, result_type: Any, expression: Any) -> Any:
        if expression.op == "getattr" and (field := self._field(expression)) is not None:
            self.incref(result_type, field)
            return field
        if expression.op in _STEPS_OF_A_LOOP and (step := self._loop_step(expression)) is not None:
            return step
        value = super().lower_expr(result_type, expression)
        if self._borrows and expression.op not in _COUNTED_HERE:
            self.context.nrt.decref(self.builder, result_type, value)
        return value

    def lower_binop(self, result_type: Any, expression: Any, operation: Any) -> Any:
        """Numba would type the operation up to four times more, in search of a version for constants."""
        signature, operands = self.fndesc.calltypes[expression], [expression.lhs, expression.rhs]
        is_square = operation is operator.pow and self.typeof(expression.rhs.name) == types.literal(2)
        if is_square and signature.args[0] == types.float64:
            signature, operands, operation = types.float64(*[types.float64] * 2), [expression.lhs] * 2, operator.mul
        if not is_on_numbers(operation, signature.args):
            return super().lower_binop(result_type, expression, operation)
        result = self._apply(operation, signature, list(map(self._as, operands, signature.args)))
        return self.context.cast(self.builder, result, signature.return_type, result_type)

    def lower_call(self, result_type: Any, call: Any) -> Any:
        function, signature = self.typeof(call.func.name), self.fndesc.calltypes[call]
        key = getattr(function, "typing_key", None)
        if key is len and call.args and _is_plain(self.typeof(call.args[0].name)):
            return self.context.cast(self.builder, self._side(call.args[0], 0), types.intp, result_type)
        if key is range and signature.return_type == types.range_state64_type and not call.vararg:
            return instructions.new_range(self.builder, list(map(self._as, call.args, signature.args)))
        if key is int and len(call.args) == 1 and self.typeof(call.args[0].name) == types.float64:
            return self._as(call.args[0], result_type)
        if key not in (min, max) or not is_on_numbers(function, signature.args):
            return super().lower_call(result_type, call)
        kind, beats = signature.return_type, operator.lt if key is min else operator.gt
        best, *others = self.fold_call_args(function, signature, call.args, call.vararg, call.kws)
        for other in others:  # As in Python, a NaN stays only if it comes first.
            best = self.builder.select(self._apply(beats, types.boolean(kind, kind), [other, best]), other, best)
        return self.context.cast(self.builder, best, kind, result_type)

    def _apply(self, operation: Any, signature: Any, operands: list[Any]) -> Any:
        return self.context.get_function(operation, signature)(self.builder, operands)

    def lower_getitem(self, result_type: Any, expression: Any, array: Any, index: Any, signature: Any) -> Any:
        address = self._address(array, index)
        if address is None:
            return super().lower_getitem(result_type, expression, array, index, signature)
        kind = self.typeof(array.name).dtype
        element = self.context.unpack_value(self.builder, kind, address)
        return self.context.cast(self.builder, element, kind, result_type)

    def lower_setitem(self, array: Any, index: Any, value: Any, signature: Any) -> Any:
        is_number = isinstance(self.typeof(value.name), types.Number | types.Boolean)
        address = self._address(array, index) if is_number else None
        if address is None:
            return super().lower_setitem(array, index, value, signature)
        kind = self.typeof(array.name).dtype
        number = self.context.cast(self.builder, self._as(value, signature.args[2]), signature.args[2], kind)
        return self.context.pack_value(self.builder, kind, number, address)

    def lower_inst(self, statement: Any) -> None:
        if isinstance(statement, ir.Return) and self._borrows:  # The caller expects a reference of its own.
            self.context.nrt.incref(self.builder, self.typeof(statement.value.name), self.loadvar(statement.value.name))
        super().lower_inst(statement)

    def incref(self, kind: Any, value: Any) -> None:
        if not self._borrows:
            super().incref(kind, value)

    def decref(self, kind: Any, value: Any) -> None:
        if not self._borrows:
            super().decref(kind, value)

    def storevar(self, value: Any, name: str, argidx: int | None = None) -> None:
        if name in self._fixed:
            self._fixed[name] = value
        else:
            super().storevar(value, name, argidx)

    def loadvar(self, name: str) -> Any:
        return super().loadvar(name) if self._fixed.get(name) is None else self._fixed[name]

    @cached_property
    def _fixed(self) -> dict[str, Any]:
        """The variables that are set in the first block and never again. They need no place in memory."""
        if not self._borrows:
            return {}
        counts = Counter(one.target.name for block in self.blocks.values() for one in block.find_insts(ir.Assign))
        first = [one.target.name for one in self.blocks[self.firstblk].find_insts(ir.Assign)]
        return {name: None for name in first if counts[name] == 1}

    @cached_property
    def _borrows(self) -> bool:
        """Whether all arrays are views of the arguments, which the caller keeps alive. Then none need be counted."""
        assignments = [one for block in self.blocks.values() for one in block.find_insts(ir.Assign)]
        borrows = not self.generator_info and not any(map(self._may_own_memory, assignments))
        function = self.func_ir.func_id.func
        _only_borrows[function] = borrows and _only_borrows.get(function, True)
        return borrows

    def _may_own_memory(self, assignment: Any) -> bool:
        value, kind = assignment.value, self.typeof(assignment.target.name)
        if not (self._is_counted(kind) and isinstance(value, ir.Expr)) or value.op in _COUNTED_HERE:
            return False
        if value.op == "call":
            return not _gives_a_view(self.typeof(value.func.name), kind)
        if value.op not in ("getattr", "getitem", "static_getitem", "getiter"):
            return True
        whole = self.typeof(value.value.name)
        if isinstance(whole, types.Array):
            is_row = value.op == "getitem" and isinstance(self.typeof(value.index.name), types.Integer)
            return not (is_row or value.op == "getiter")
        return not isinstance(whole, types.BaseTuple | types.Record)

    def _is_counted(self, kind: Any) -> bool:
        return bool(self.context.data_model_manager[kind].contains_nrt_meminfo())

    def _field(self, expression: Any) -> Any:
        """Of a named tuple, or an array within a record. None for any other attribute."""
        whole, name = self.typeof(expression.value.name), expression.attr
        if isinstance(whole, types.BaseNamedTuple) and name in whole.fields:
            place = whole.fields.index(name)
            if self._is_counted(whole[place]):
                return self.builder.extract_value(self.loadvar(expression.value.name), place)
        if isinstance(whole, types.Record) and name in whole.fields and _is_plain(kind := whole.typeof(name)):
            element = self.context.get_data_type(kind.dtype)
            first = cgutils.get_record_member(
                self.builder, self.loadvar(expression.value.name), whole.offset(name), element
            )
            return internals.array_at(self.context, self.builder, kind, first, list(kind.shape))
        return None

    def _loop_step(self, expression: Any) -> Any:
        """None unless the loop is over a range."""
        kind, builder = self.typeof(expression.value.name), self.builder
        if kind not in (types.range_state64_type, types.range_iter64_type, _NEXT_NUMBER):
            return None
        value = self.loadvar(expression.value.name)
        if expression.op == "getiter":
            is_plain = kind == types.range_state64_type and instructions.has_fixed_step(builder, value)
            return instructions.range_iterator(builder, value) if is_plain else None
        if expression.op == "iternext":
            return instructions.next_in_range(builder, value)
        return builder.extract_value(value, int(expression.op == "pair_second"))

    def _side(self, array: Any, axis: int) -> Any:
        kind = self.typeof(array.name)
        if isinstance(kind, types.NestedArray):
            return self.context.get_constant(types.intp, kind.shape[axis])
        return internals.array_side(self.context, self.builder, kind, self.loadvar(array.name), axis)

    def _address(self, array: Any, index: Any) -> Any:
        """None unless the index is a whole number for each axis of a plain array."""
        kind, index_type, builder = self.typeof(array.name), self.typeof(index.name), self.builder
        is_tuple = isinstance(index_type, types.BaseTuple)
        index_types = list(index_type) if is_tuple else [index_type]
        are_numbers = all(isinstance(one, types.Integer) for one in index_types)
        if not (_is_plain(kind) and are_numbers and len(index_types) == kind.ndim) or self.context.enable_boundscheck:
            return None
        given = self.loadvar(index.name)
        indexes = cgutils.unpack_tuple(builder, given) if is_tuple else [given]
        offset = None
        for axis, own_type in enumerate(index_types):
            place, side = self.context.cast(builder, indexes[axis], own_type, types.intp), self._side(array, axis)
            if own_type.signed:  # A negative index counts from the end.
                place = builder.select(builder.icmp_signed("<", place, place.type(0)), builder.add(place, side), place)
            offset = place if offset is None else builder.add(builder.mul(offset, side), place)
        return builder.gep(internals.array_data(self.context, builder, kind, self.loadvar(array.name)), [offset])

    def _as(self, variable: Any, kind: Any) -> Any:
        return self.context.cast(self.builder, self.loadvar(variable.name), self.typeof(variable.name), kind)


def is_on_numbers(function: Any, arguments: Any) -> bool:
    """Whether it is plain arithmetic, or `min` or `max`, on two or more whole numbers or floats."""
    are_numbers = len(arguments) > 1 and all(isinstance(kind, types.Integer | types.Float) for kind in arguments)
    return are_numbers and getattr(function, "typing_key", function) in _PLAIN_OPERATIONS


def _is_plain(kind: Any) -> bool:
    is_array = type(kind) in (types.Array, types.NestedArray) and kind.layout == "C" and kind.aligned and kind.ndim > 0
    return is_array and isinstance(kind.dtype, types.Integer | types.Float | types.Record)


def _gives_a_view(function: Any, result: Any) -> bool:
    if isinstance(function, types.NamedTupleClass):
        return True
    key = getattr(function, "typing_key", None)
    if isinstance(key, _Intrinsic) and key.__module__.startswith("banditlib.compiled."):  # Only large scratch is owned.
        return not (isinstance(result, types.NestedArray) and result.size > internals.MAX_STACK_BYTES)
    return _only_borrows.get(key, False)
