"""Each private part of Numba that banditlib/compiled/internals.py leans on still does its job."""

import gc
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from numba import TypingError, njit
from numba.core.bytecode import FunctionIdentity
from numba.extending import overload, register_jitable

import banditlib
from banditlib.compiled import internals
from banditlib.compiled.jit import KERNEL_OPTIONS, kernel, rare_kernel
from banditlib.compiled.pipeline import RoutineCompiler

# Allocates, and calls NumPy functions and `hash`, whose modules Numba imports only with its compiler.
PROGRAM = """
import sys
import numpy as np
from banditlib.compiled.jit import routine

def count(values, text):
    return len(np.flatnonzero(values)) + (hash(text + "!") == hash("a!"))

count.__module__ = "banditlib"
print(routine(count)(np.arange(3), "a"), "numba.np.arraymath" in sys.modules)
"""


def test_no_other_module_uses_a_private_part():
    private = re.compile(r"numba\.(core|np|cpython)\b|\._getvalue|make_array")
    sources = Path(banditlib.__file__).parent.rglob("*.py")

    users = {path.name for path in sources if private.search(path.read_text(encoding="utf-8"))}
    assert users == {"instructions.py", "internals.py", "lowering.py", "pipeline.py"}


def test_symbols_are_numbered_from_our_own_start(monkeypatch):
    monkeypatch.setattr(os, "urandom", lambda size: (2**50).to_bytes(size))
    monkeypatch.setattr(FunctionIdentity, "_unique_ids", None)  # To put the real counter back afterwards.
    internals._number_symbols_at_random()

    compiled = njit("int64()")(lambda: 1)

    assert f"v{2**50}" in compiled.inspect_llvm(())


def test_a_kernel_gets_no_machine_code_of_its_own():
    compiled = njit("int64(int64)", no_cpython_wrapper=True, **KERNEL_OPTIONS)(lambda x: x + 1)

    [result] = compiled.overloads.values()
    assert result.library.get_pointer_to_function(result.fndesc.llvm_func_name) == 0


def test_a_kernel_can_print_and_raise(capsys):
    @kernel
    def complain(value):
        print("value", value)
        raise ValueError("refused")

    with pytest.raises(ValueError, match="refused"):
        njit(lambda value: complain(value))(3)
    assert capsys.readouterr().out == "value 3\n"


def test_a_rare_kernel_is_not_forced_into_the_kernels_that_call_it():
    @rare_kernel
    def rare(values):
        for i in range(len(values)):
            print(values[i], values[i] + 1, values[i] + 2)

    @kernel
    def common(values):
        rare(values)
        rare(values[1:])

    compiled = njit("void(float64[::1])")(lambda values: common(values))

    assert re.search(r"call .*4rare", compiled.inspect_llvm(compiled.signatures[0]))


def test_the_collector_rests_only_while_a_routine_compiles():
    collecting = []

    def probe():
        pass

    overload(probe)(lambda: collecting.append(gc.isenabled()))
    with pytest.raises(TypingError):
        njit(pipeline_class=RoutineCompiler)(lambda: probe())()

    assert set(collecting) == {False}
    assert gc.isenabled()


def test_clearing_an_overload_compiles_it_again():
    table = np.ones(1)
    helper = register_jitable(fastmath=True)(lambda: table[0])
    assert njit(lambda: helper())() == 1

    table[0] = 2
    [registered] = internals.overloads_of(helper)
    registered.compiled.clear()

    assert njit(lambda: helper())() == 2
    assert registered.chooser() is helper
    assert registered.options["fastmath"]


@pytest.mark.long
def test_cached_code_runs_without_numbas_compiler(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path), "PYTHONPATH": str(Path(__file__).parents[2])}
    command = [sys.executable, tmp_path / "program.py"]

    cold, warm = (subprocess.check_output(command, env=environment, text=True, timeout=120) for _ in range(2))

    assert cold.split() == ["3", "True"]
    assert warm.split() == ["3", "False"]


def test_a_forked_process_numbers_its_symbols_apart():
    program = """
import os
from banditlib.compiled.internals import FunctionIdentity
child = os.fork()
os.write(1, b"%d " % FunctionIdentity.from_function(lambda: 0).unique_id)
if child:
    os.waitpid(child, 0)
"""
    numbers = subprocess.check_output([sys.executable, "-c", program], timeout=120).split()

    assert len(set(numbers)) == 2
