import signal
import threading
import time

import pytest

from banditlib.training import upkeep as chores


def test_the_chore_in_hand_outlasts_ctrl_c(monkeypatch):
    done, started, wait = [], threading.Event(), chores.wait

    def interrupted_once(*arguments, **options):
        monkeypatch.setattr(chores, "wait", wait)
        signal.default_int_handler(signal.SIGINT, None)

    def slow():
        started.set()
        time.sleep(0.3)
        done.append("slow")

    def run_both():
        with chores.Chores(in_background=True) as own:
            own.add("slow", slow)
            own.add("later", lambda: done.append("later"))
            started.wait()

    monkeypatch.setattr(chores, "wait", interrupted_once)
    with pytest.raises(KeyboardInterrupt):
        run_both()
    assert done == ["slow"]
