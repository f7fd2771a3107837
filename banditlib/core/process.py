"""Settings of the interpreter, for a process that runs nothing but banditlib."""

import atexit
import gc
import sys


def tune_own_process() -> None:
    # Imports make millions of lasting objects. Searching those for garbage would take a fifth of a small replay.
    gc.set_threshold(500_000)
    atexit.register(gc.freeze)
    # A thread that returns from Arrow would otherwise wait up to 5 ms for one that runs Python.
    sys.setswitchinterval(0.0002)
