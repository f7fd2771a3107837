"""A digest of all that goes into a function's compiled code.

Numba copies the globals that a function reads, and the functions that it calls, into its machine code. Its own cache
notices a change to neither unless the function's file changes too.
"""

import dis
import enum
import hashlib
import importlib.util
import inspect
import sys
from collections.abc import Iterable
from functools import cache
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np
from numba import types
from numba.extending import is_jitted

from banditlib.compiled.internals import overloads_of

# Their functions are known by name: Numba brings its own versions, and its cache checks which release it is.
_LIBRARIES = sys.stdlib_module_names | {"llvmlite", "numba", "numpy", "scipy"}
# These say how code is generated, also where no kernel names them, as for the operators on lanes.
_GENERATORS = ("bytes", "instructions", "internals", "jit", "lanes", "lowering", "pipeline")
_PLAIN = (type(None), int, float, complex, str, bytes, slice, range, np.dtype, types.Type)

# banditlib's code and constants do not change while a process runs, so each of its functions is read once.
_own_digests: dict[Any, str] = {}


class Fingerprint(NamedTuple):
    digest: str
    helpers: dict[Any, str]  # The digest of each function from outside banditlib that was reached, callees first.


def fingerprint(*values: Any) -> Fingerprint:
    """Of functions or constants, as they are now."""
    walk = _Walk()
    description = walk.describe(values, attributes=())
    return Fingerprint(_hash(_generators_digest(), description), walk.helpers)


class _Code(NamedTuple):
    """A function's code, with that of the functions defined inside it."""

    digest: str
    globals: tuple[str, ...]
    attributes: tuple[str, ...]


class _Walk:
    """Turns values into nested lists whose `repr` is the same in every process."""

    def __init__(self) -> None:
        self.helpers: dict[Any, str] = {}
        self._helper_uses = 0
        self._open: set[tuple[int, tuple[str, ...]]] = set()

    def describe(self, value: Any, attributes: tuple[str, ...]) -> Any:
        """Of a module or a class, only `attributes` count."""
        visit = (id(value), attributes)
        if visit in self._open:
            return "cycle"
        self._open.add(visit)
        description = self._by_kind(value, attributes)
        self._open.remove(visit)
        return description

    def _by_kind(self, value: Any, attributes: tuple[str, ...]) -> Any:
        if isinstance(value, enum.Enum):
            return [self.describe(type(value), ()), value.name]
        if isinstance(value, np.ndarray | np.generic):
            contents = hashlib.sha256(value.tobytes()).hexdigest()
            return [_name(type(value)), repr(value.dtype), value.shape, value.strides, contents]
        if isinstance(value, _PLAIN):
            return repr(value)
        if isinstance(value, tuple | list):
            return [_name(type(value)), getattr(value, "_fields", ()), self._each(value, attributes)]
        if isinstance(value, set | frozenset):
            return sorted(self._each(value, attributes), key=repr)
        if isinstance(value, dict):
            return self._each(value.items(), attributes)
        if isinstance(value, ModuleType):
            return [value.__name__, self._attributes(value, attributes)]
        if isinstance(value, type):
            return self._class(value, attributes)
        if callable(value):
            return self._callable(value)
        return _name(type(value))

    def _each(self, values: Iterable[Any], attributes: tuple[str, ...] = ()) -> list[Any]:
        return [self.describe(value, attributes) for value in values]

    def _attributes(self, holder: Any, attributes: tuple[str, ...]) -> list[Any]:
        present = [name for name in attributes if hasattr(holder, name)]
        return [[name, self.describe(getattr(holder, name), attributes)] for name in present]

    def _class(self, kind: type, attributes: tuple[str, ...]) -> Any:
        if _package(kind) in _LIBRARIES:
            return _name(kind)
        if issubclass(kind, enum.Enum):
            members = {name: member.value for name, member in kind.__members__.items()}
            return [_name(kind), issubclass(kind, int), self.describe(members, ())]
        fields = [getattr(kind, "_fields", ()), getattr(kind, "_field_defaults", {})]
        return [_name(kind), self._each(fields), self._attributes(kind, attributes)]

    def _callable(self, function: Any) -> Any:
        package = _package(function)
        if package == "banditlib":
            return self._own(function)
        if function in self.helpers:
            self._helper_uses += 1
            return self.helpers[function]
        overloads = overloads_of(function)
        added = [overload.chooser for overload in overloads if _package(overload.chooser) not in _LIBRARIES]
        if package in _LIBRARIES and not added:
            return _name(function)
        options = [overload.options for overload in overloads if package not in _LIBRARIES]
        if is_jitted(function):
            options.append(function.targetoptions)
        # The source of a decorated function shows what no attribute does, such as a declared signature.
        source = _source(function) if hasattr(function, "__wrapped__") else ""
        digest = _hash(self._body(function), self._each(added), self._each(options), source)
        self.helpers[function] = digest
        self._helper_uses += 1
        return digest

    def _own(self, function: Any) -> str:
        if function in _own_digests:
            return _own_digests[function]
        if not isinstance(function, FunctionType) and not is_jitted(function):  # An intrinsic.
            return _hash(_name(function), _module_source(function.__module__))
        uses_before = self._helper_uses
        digest = _hash(self._body(function))
        if self._helper_uses == uses_before:
            _own_digests[function] = digest
        return digest

    def _body(self, function: Any) -> Any:
        if not isinstance(function, FunctionType) or _package(function) in _LIBRARIES:
            return [_name(function), self.describe(getattr(function, "__wrapped__", None), ())]
        code = _read_code(function.__code__)
        values = [function.__globals__.get(name) for name in code.globals]
        values += [cell.cell_contents for cell in function.__closure__ or ()]
        values += [function.__defaults__, function.__kwdefaults__]
        return [_name(function), code.digest, self._each(values, code.attributes)]


@cache
def _read_code(code: CodeType) -> _Code:
    instructions = list(dis.get_instructions(code))
    globals_ = {step.argval for step in instructions if step.opname == "LOAD_GLOBAL"}
    attributes = {step.argval for step in instructions if step.opname in ("LOAD_ATTR", "LOAD_METHOD")}
    constants = []
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            inner = _read_code(constant)
            globals_.update(inner.globals)
            attributes.update(inner.attributes)
            constants.append(inner.digest)
        else:
            constants.append(_Walk().describe(constant, ()))
    arguments = (code.co_varnames, code.co_argcount, code.co_kwonlyargcount)
    digest = _hash(code.co_code, code.co_exceptiontable, code.co_names, arguments, constants)
    return _Code(digest, tuple(sorted(globals_)), tuple(sorted(attributes)))


@cache
def _generators_digest() -> str:
    return _hash([_module_source(f"banditlib.compiled.{name}") for name in _GENERATORS])


@cache
def _module_source(name: str) -> str:
    """Read through the loader, which also serves a zip file and needs no import."""
    spec: Any = importlib.util.find_spec(name)
    return _hash(spec.loader.get_data(spec.origin))


def _source(function: Any) -> str:
    try:
        return inspect.getsource(function)
    except (OSError, TypeError):
        return ""


def is_from_library(value: Any) -> bool:
    return _package(value) in _LIBRARIES


def _package(value: Any) -> str:
    module = getattr(value, "__module__", None) or type(value).__module__
    return module.partition(".")[0]


def _name(value: Any) -> str:
    name = getattr(value, "__qualname__", None) or getattr(value, "__name__", type(value).__name__)
    return f"{getattr(value, '__module__', '')}.{name}"


def _hash(*parts: Any) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()
