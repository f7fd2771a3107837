"""A server that preloads its application forks its workers after the model is loaded."""

import multiprocessing
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor

import pytest

import banditlib
from banditlib.serving import model as model_module
from tests.serving.runs import StoredRun, served

FORK = multiprocessing.get_context("fork")
CONFIG = {"policies": {"hlinucb": {}}, "clusters": 4, "engine": "embedded"}
pytestmark = pytest.mark.filterwarnings("ignore:.*multi-threaded, use of fork:DeprecationWarning")


class Worker:
    """A forked process, which calls a function each time that it is asked."""

    def __init__(self, function):
        self._pipe, theirs = FORK.Pipe()
        self._process = FORK.Process(target=self._serve, args=(theirs, function))

    def __enter__(self):
        self._process.start()
        return self

    def __exit__(self, *error):
        self._process.kill()
        self._process.join()

    def ask(self):
        self._pipe.send(None)
        assert self._pipe.poll(120), "the forked process hangs"
        return self._pipe.recv()

    @staticmethod
    def _serve(pipe, function):
        while True:
            pipe.recv()
            try:
                pipe.send(function())
            except BaseException as error:
                pipe.send(repr(error))


def test_a_forked_worker_follows_the_run(tmp_path, capfd):
    run = StoredRun(tmp_path).commit()
    model = banditlib.load_model(tmp_path)

    def scores():
        return model.refresh(), served(model, "1"), served(banditlib.load_model(tmp_path), "1")

    with Worker(scores) as worker:
        assert worker.ask() == (False, run.scores("1"), run.scores("1"))
        run.commit().commit().compact_and_vacuum()
        assert worker.ask() == (True, run.scores("1"), run.scores("1"))
    assert "panic" not in capfd.readouterr().err


def test_a_fork_in_the_middle_of_a_refresh_leaves_no_lock_held(tmp_path, monkeypatch):
    run = StoredRun(tmp_path).commit()
    model = banditlib.load_model(tmp_path)
    run.commit()
    answers = []

    def fork_first(path, known_segment):
        monkeypatch.undo()
        with Worker(model.refresh) as worker:
            answers.append(worker.ask())
        return model_module.open_snapshot(path, known_segment)

    monkeypatch.setattr(model_module, "open_snapshot", fork_first)
    assert (model.refresh(), answers) == (True, [True])


def test_a_pool_can_report_and_is_told_why_it_cannot_replay(tmp_path):
    (day,) = banditlib.generate(tmp_path / "log", 500, days=1)
    run = banditlib.replay(day, tmp_path / "run", config=CONFIG)
    with Worker(lambda: len(banditlib.open_run(run.path).events)) as worker:
        assert worker.ask() == 500
    with ProcessPoolExecutor(1, FORK) as pool:
        assert pool.submit(banditlib.report, run.path).result(120) == banditlib.report(run)
        with pytest.raises(banditlib.BanditError, match=r"forked.*spawn"):
            pool.submit(banditlib.replay, day, tmp_path / "other", config=CONFIG).result(120)
    assert not (tmp_path / "other").exists()


def test_the_parent_may_have_used_deltalake_itself(stored):
    program = """
import os, sys, deltalake
deltalake.DeltaTable(sys.argv[1] + "/progress")
if os.fork():
    os.wait()
else:
    import banditlib
    print(len(banditlib.open_run(sys.argv[1]).progress))
"""
    assert subprocess.check_output([sys.executable, "-c", program, stored.path], timeout=120).split() == [b"2"]
