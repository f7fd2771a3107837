"""How kernels are compiled and cached."""

import hashlib
import inspect
import itertools
import sys
import types
from collections.abc import Callable
from functools import cache
from typing import Any

from numba import njit
from numba.core.bytecode import FunctionIdentity
from numba.extending import register_jitable

# A NumPy record, or an array inside one. Its sizes are part of its type, so loops over it have fixed bounds.
Record = Any

_KERNELS: set[Callable[..., Any]] = set()


def kernel(function: Callable[..., Any]) -> Any:
    """Compile a function into its callers. There is no fastmath: results must not depend on the optimiser."""
    _KERNELS.add(function)
    return register_jitable(forceinline=True, error_model="numpy", no_cfunc_wrapper=True)(function)


def rare_kernel(function: Callable[..., Any]) -> Any:
    """A kernel that is large and seldom run, so that a copy in each caller would only slow compilation."""
    _KERNELS.add(function)
    return register_jitable(error_model="numpy", no_cfunc_wrapper=True)(function)


def routine(function: Callable[..., Any]) -> Any:
    """Compile a function that Python calls, and cache it on disk."""
    return njit(function, cache=True, nogil=True, error_model="numpy", no_cfunc_wrapper=True)


def specialise(template: Any, layout: str, **kernels: Any) -> Any:
    """Compile `template` with some of its global names bound to `kernels`, for records of one `layout`.

    Numba's own cache cannot hold a function that takes functions, and does not notice an edit to a callee. So the
    copy is named by a digest of all the code that it reaches, and is cached under that name.
    """
    function = types.FunctionType(template.__code__, template.__globals__ | kernels, template.__name__)
    digest = hashlib.sha256(layout.encode())
    _describe(function, digest, set())
    function.__qualname__ = function.__name__ = f"{template.__name__}_{digest.hexdigest()[:20]}"
    # Numba tells same-named symbols apart by a counter. Unless its range is our own, code cached by two processes
    # for different layouts can share a symbol, and a third process would link the wrong one.
    FunctionIdentity._unique_ids = itertools.count(int(digest.hexdigest()[:12], 16))
    return routine(function)


def _describe(function: Any, digest: Any, seen: set[Any]) -> None:
    code = function.__code__
    constants = [value for value in code.co_consts if isinstance(value, int | float | str | tuple)]
    digest.update(repr((function.__qualname__, code.co_code, code.co_names, constants)).encode())
    digest.update(_module_source(function.__module__))
    reached = [function.__globals__.get(name) for name in code.co_names]
    modules = [value for value in reached if inspect.ismodule(value)]
    reached += [vars(module).get(name) for module in modules for name in code.co_names]
    reached += [cell.cell_contents for cell in function.__closure__ or ()]
    for value in reached:
        if inspect.isfunction(value) and value in _KERNELS and value not in seen:
            seen.add(value)
            _describe(value, digest, seen)
        elif isinstance(value, int | float | str | tuple):
            digest.update(repr(value).encode())
        elif hasattr(value, "__wrapped__"):
            digest.update(_module_source(value.__module__))


@cache
def _module_source(name: str) -> bytes:
    if not name.startswith("banditlib."):
        return b""
    return inspect.getsource(sys.modules[name]).encode()
