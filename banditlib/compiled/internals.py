"""Every use of a private part of Numba. tests/compiled/test_internals.py fails when one of them changes."""

import gc
import itertools
import os
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from llvmlite import binding, ir
from numba import types
from numba.core.bytecode import FunctionIdentity
from numba.core.caching import (
    CompileResultCacheImpl,
    FunctionCache,
    InTreeCacheLocator,
    NullCache,
    UserProvidedCacheLocator,
    UserWideCacheLocator,
    ZipCacheLocator,
)
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target
from numba.core.runtime import rtsys
from numba.core.typing.templates import builtin_registry
from numba.cpython import hashing  # noqa: F401  # Defines symbols that cached calls of `hash` link to.

from banditlib.compiled.cache_folder import private_folder


def _number_symbols_at_random() -> None:
    """Numba tells same-named symbols apart by a counter. From a fixed start, two processes could cache different code
    under one symbol, and a third would link the wrong one."""
    FunctionIdentity._unique_ids = itertools.count(int.from_bytes(os.urandom(7)))


_number_symbols_at_random()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_number_symbols_at_random)
    # A fork waits for any thread that is compiling. Otherwise the child would have a lock that nobody can release.
    os.register_at_fork(
        before=global_compiler_lock.acquire,
        after_in_parent=global_compiler_lock.release,
        after_in_child=global_compiler_lock.release,
    )


class _KernelLibrary(JITCodeLibrary):
    def _optimize_functions(self, module: Any) -> None:
        # Numba would build its passes anew for each function that is only declared, too.
        module.data_layout = self._codegen._data_layout
        for function in module.functions:
            if not function.is_declaration:
                passes, builder = self._codegen._function_pass_manager()
                passes.run(function, builder)

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        # Numba stores a function's constants in a global, which is all of a kernel that needs an address.
        names = [variable.name for variable in self._final_module.global_variables]
        definitions = [f'@"{name}" = common global ptr null' for name in names if name.startswith("_ZN08NumbaEnv")]
        self._codegen._add_module(binding.parse_assembly("\n".join(definitions)))
        self._finalized = True


class KernelCompiler(Compiler):
    """Leaves optimisation and machine code to the routine that a kernel ends up in.

    Numba would do both for each kernel, and again for every caller above it, though only the last result is run.
    """

    def __init__(self, typing_context: Any, target_context: Any, library: Any, *rest: Any) -> None:
        library = _KernelLibrary(target_context.codegen(), "kernel")
        super().__init__(typing_context, target_context, library, *rest)


class RoutineCompiler(Compiler):
    """Pauses the garbage collector, which would walk all of Numba's objects many times in one compilation."""

    def compile_extra(self, function: Callable[..., Any]) -> Any:
        collecting = gc.isenabled()
        gc.disable()
        try:
            return super().compile_extra(function)
        finally:
            if collecting:
                gc.enable()


class _InPrivateFolder:
    """Moves one of Numba's caches out of the home folder, which may be read-only, missing or shared."""

    def __init__(self, function: Callable[..., Any], source: str) -> None:
        super().__init__(function, source)  # type: ignore[call-arg]
        folder = private_folder()
        if folder is None:
            raise PermissionError("no folder is safe for compiled code")
        self._cache_path = str(folder / UserWideCacheLocator.get_suitable_cache_subpath(source))


class _PrivateLocator(_InPrivateFolder, UserWideCacheLocator):
    pass


class _PrivateZipLocator(_InPrivateFolder, ZipCacheLocator):
    pass


class _LeanEntries(CompileResultCacheImpl):
    _locator_classes = (UserProvidedCacheLocator, InTreeCacheLocator, _PrivateLocator, _PrivateZipLocator)

    def reduce(self, result: Any) -> Any:
        # Loading a callee's constants imports its module, which for `np.flatnonzero` imports SciPy. Few are used.
        *rest, environments = super().reduce(result)
        code = result.library.get_llvm_str()
        used = [environment for environment in environments if code.count(environment.env_name) > 1]
        return (*rest, tuple(used))


class _KeyedCache(FunctionCache):
    _impl_class = _LeanEntries

    def __init__(self, function: Callable[..., Any], key: Callable[[], str], on_miss: Callable[[], None]) -> None:
        super().__init__(function)
        self._key = key
        self._on_miss = on_miss

    def _index_key(self, signature: Any, codegen: Any) -> Any:
        return signature, codegen.magic_tuple(), self._key()

    def load_overload(self, signature: Any, target_context: Any) -> Any:
        # Numba would first import all of its compiler, and SciPy. Cached code needs only the memory manager.
        rtsys.initialize(target_context)
        with suppress(OSError):
            if loaded := self._load_overload(signature, target_context):
                return loaded
        self._on_miss()
        return None

    def save_overload(self, signature: Any, result: Any) -> None:
        with suppress(OSError):  # The code is compiled, so a full or read-only disk costs only the next start.
            self._save_overload(signature, result)


class _NoCache(NullCache):
    def __init__(self, key: Callable[[], str], on_miss: Callable[[], None]) -> None:
        self._key = key
        self._on_miss = on_miss

    def load_overload(self, signature: Any, target_context: Any) -> None:
        self._key()  # It also notices globals that have changed.
        self._on_miss()


def cache_on_disk(dispatcher: Any, key: Callable[[], str], on_miss: Callable[[], None]) -> None:
    """Cache compiled code under `key()`, and call `on_miss` before compiling. Numba's lock is held for both."""
    try:
        dispatcher._cache = _KeyedCache(dispatcher.py_func, key, on_miss)
    except (OSError, RuntimeError):  # There is nowhere to write, so each process compiles for itself.
        dispatcher._cache = _NoCache(key, on_miss)


def load_extensions() -> None:
    """Start other packages' extensions of Numba, before cached code that may link to them is loaded."""
    cpu_target.target_context.refresh()


class Overload(NamedTuple):
    """What `overload` or `register_jitable` has registered for a function."""

    chooser: Callable[..., Any]  # Takes argument types and returns the implementation.
    options: dict[str, Any]
    compiled: dict[Any, Any]  # Clearing this makes Numba compile the implementation again.


def overloads_of(function: Any) -> list[Overload]:
    registered = [numba_type for value, numba_type in builtin_registry.globals if value is function]
    templates = [template for numba_type in registered for template in getattr(numba_type, "templates", ())]
    return [
        Overload(template._overload_func, template._jit_options, template._impl_cache)
        for template in templates
        if hasattr(template, "_overload_func")
    ]


def array_data(context: Any, builder: Any, array_type: Any, array: Any) -> Any:
    """The address of an array's first element."""
    return context.make_array(array_type)(context, builder, array).data


def without_owner(context: Any, builder: Any, array_type: Any, array: Any) -> Any:
    """The same array, whose references are not counted."""
    view = context.make_array(array_type)(context, builder, array)
    view.meminfo = ir.Constant(view.meminfo.type, None)
    return view._getvalue()


def share_owner(context: Any, builder: Any, array_type: Any, array: Any) -> Any:
    """One more reference to whatever keeps an array's memory alive."""
    context.nrt.incref(builder, array_type, array)
    return context.make_array(array_type)(context, builder, array).meminfo


def allocate(context: Any, builder: Any, size: int) -> tuple[Any, Any]:
    """The address of `size` bytes on the heap, and the owner that frees them with its last reference."""
    owner = context.nrt.meminfo_alloc(builder, context.get_constant(types.intp, size))
    return context.nrt.meminfo_data(builder, owner), owner


def array_at(context: Any, builder: Any, array_type: Any, address: Any, shape: list[Any], owner: Any = None) -> Any:
    """A C-ordered array of numbers over memory that is borrowed, or that has an `owner` from above."""
    from numba.np.arrayobj import populate_array  # Slow to import, and needed only to compile.

    item_size = context.get_constant(types.intp, array_type.dtype.bitwidth // 8)
    strides = [item_size]
    for length in reversed(shape[1:]):
        strides.insert(0, builder.mul(strides[0], length))
    array = context.make_array(array_type)(context, builder)
    data = builder.bitcast(address, array.data.type)
    populate_array(array, data=data, shape=shape, strides=strides, itemsize=item_size, meminfo=owner)
    return array._getvalue()
