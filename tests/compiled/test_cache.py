"""Compiled code is reused until something that it froze changes, and no longer."""

import json
import os
import re
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import ModuleType

import numba
import numpy as np
import pytest

from banditlib.compiled.fingerprint import fingerprint
from banditlib.compiled.jit import kernel, specialise

IMPORTS = """
import collections, enum, types
import numpy as np
from numba import njit
from numba.extending import overload, register_jitable
from banditlib.policies import kernel
"""
# Ways in which a number N reaches a kernel: what the module defines, and the expression that reads it.
ROUTES = {
    "number": ("NUMBER = N", "NUMBER"),
    "array": ("ARRAY = np.zeros(2000); ARRAY[1000] = N", "ARRAY[1000]"),
    "numpy scalar": ("SCALAR = np.float32(N)", "SCALAR"),
    "array in a tuple": ("PAIR = (1, (np.zeros(2000),)); PAIR[1][0][1000] = N", "PAIR[1][0][1000]"),
    "named tuple": ("Named = collections.namedtuple('Named', 'a'); NAMED = Named(np.full(1, N))", "NAMED.a[0]"),
    "module attribute": (
        "outer = types.ModuleType('outer'); outer.inner = types.ModuleType('inner'); outer.inner.TABLE = np.full(1, N)",
        "outer.inner.TABLE[0]",
    ),
    "enum": ("class Level(enum.Enum): HIGH = N", "Level.HIGH.value"),
    "enum member": ("class Mode(enum.Enum): ON = N\nMODE = Mode.ON", "MODE.value"),
    "closure": ("def make(table): return kernel(lambda: table[0])\nclosed = make(np.full(1, N))", "closed()"),
    "default": ("@kernel\ndef defaulted(x=N): return x", "defaulted()"),
    "nested code": ("@kernel\ndef nesting():\n def nested(): return N\n return nested()", "nesting()"),
    "global of nested code": ("DEEP = N\n@kernel\ndef deep():\n def nested(): return DEEP\n return nested()", "deep()"),
    "njit": ("JITTED = np.full(1, N)\n@njit\ndef jitted(): return JITTED[0]", "jitted()"),
    "register_jitable": ("JITABLE = N\n@register_jitable\ndef jitable(): return JITABLE", "jitable()"),
    "class attribute in an overload": (
        "class Holder: VALUE = N\ndef stub(): pass\n@overload(stub)\ndef _():\n v = Holder.VALUE\n return lambda: v",
        "stub()",
    ),
}
# A routine with a global kernel of another module, and a template that is given one.
PROGRAM = """
import json
from banditlib.compiled.jit import routine, specialise
import frozen

read = None

def template():
    return read()

@routine
def across_modules():
    return frozen.read()

compiled = [specialise(template, "", read=frozen.read), across_modules]
values = [[int(value) for value in function()] for function in compiled]
hits = [sum(function.stats.cache_hits.values()) for function in compiled]
print(json.dumps({"values": values, "hits": hits}))
"""

read = None  # `specialise` binds this name.


def source(routes, number):
    definitions = "\n".join(definition for definition, _ in routes)
    expressions = "".join(f"{expression}, " for _, expression in routes)
    text = f"{IMPORTS}\n{definitions}\n@kernel\ndef read(): return ({expressions})\n"
    return re.sub(r"\bN\b", str(number), text)


def module_with(routes, number):
    module = sys.modules["frozen"] = ModuleType("frozen")  # Numba looks a function's module up by name.
    exec(source(routes, number), vars(module))
    return module


@pytest.fixture
def cache_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path / "cache"))


@pytest.mark.parametrize("route", ROUTES)
def test_the_digest_follows_a_value_by_every_route(route):
    first, same, other = (module_with([ROUTES[route]], number) for number in (1, 1, 2))

    assert fingerprint(first.read).digest == fingerprint(same.read).digest
    assert fingerprint(first.read).digest != fingerprint(other.read).digest


def test_the_digest_ignores_a_global_that_is_named_like_a_field():
    first, second = (module_with([("weights = N\nrecord = None", "record.weights")], number) for number in (1, 2))

    assert fingerprint(first.read).digest == fingerprint(second.read).digest


def test_the_digest_follows_a_helpers_options():
    routes = [("@njit(fastmath=bool(N))\ndef helper(): return 1", "helper()")]

    assert fingerprint(module_with(routes, 0).read).digest != fingerprint(module_with(routes, 1).read).digest


@pytest.mark.long
def test_a_later_process_loads_the_code_unless_a_value_changed(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    paths = os.pathsep.join([str(Path(__file__).parents[2]), str(tmp_path)])
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "cache"), "PYTHONPATH": paths}

    def run(number):
        (tmp_path / "frozen.py").write_text(source(ROUTES.values(), number))
        command = [sys.executable, "-B", tmp_path / "program.py"]
        return json.loads(subprocess.check_output(command, env=environment, timeout=120))

    ones, twos = ([[number] * len(ROUTES)] * 2 for number in (1, 2))
    assert run(1) == {"values": ones, "hits": [0, 0]}
    assert run(1) == {"values": ones, "hits": [1, 1]}
    assert run(2) == {"values": twos, "hits": [0, 0]}


@kernel
def _call(function):
    return function()


def _template():
    return _call(read)


@pytest.mark.usefixtures("cache_folder")
def test_a_value_that_changes_within_a_process_is_compiled_anew():
    module = module_with([ROUTES[name] for name in ("array", "njit", "register_jitable")], 1)
    assert specialise(_template, "", read=module.read)() == (1, 1, 1)

    module.ARRAY[1000] = 2
    module.JITTED = np.full(1, 3)
    module.JITABLE = 4

    assert specialise(_template, "", read=module.read)() == (2, 3, 4)


@pytest.mark.usefixtures("cache_folder")
def test_a_value_that_changes_before_the_first_call_is_not_kept_as_the_old_one():
    module = module_with([ROUTES["number"]], 5)
    uncalled = specialise(_template, "", read=module.read)

    module.NUMBER = 6
    assert uncalled() == (6,)

    module.NUMBER = 5
    assert specialise(_template, "", read=module.read)() == (5,)


@pytest.mark.usefixtures("cache_folder")
def test_threads_share_one_compilation():
    module = module_with([ROUTES["number"]], 7)
    together = threading.Barrier(4)

    def compile_and_call(_):
        together.wait(60)
        compiled = specialise(_template, "", read=module.read)
        assert compiled() == (7,)
        return compiled

    with ThreadPoolExecutor(together.parties) as threads:
        [shared] = set(threads.map(compile_and_call, range(together.parties)))

    assert sum(shared.stats.cache_misses.values()) == 1
    assert not shared.stats.cache_hits
