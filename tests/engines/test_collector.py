"""Freezing changes a whole process, so this runs in one of its own."""

import subprocess
import sys

WORKER = """
import gc, weakref
from banditlib.engines.spark.outputs import spare_lasting_objects

class Cycle:
    def __init__(self):
        self.itself = self

def task():
    cycle = Cycle()
    spare_lasting_objects()
    return weakref.ref(cycle)

searched_at_first = len(gc.get_objects())
cycles = [task() for _ in range(10)]
gc.collect()
print(len(gc.get_objects()) / searched_at_first, sum(cycle() is not None for cycle in cycles))
"""


def test_imported_objects_are_spared_and_the_garbage_of_later_tasks_is_still_freed():
    output = subprocess.run([sys.executable, "-c", WORKER], capture_output=True, text=True, check=True).stdout
    share_still_searched, cycles_left = map(float, output.split())
    assert share_still_searched < 0.01
    assert cycles_left == 1
