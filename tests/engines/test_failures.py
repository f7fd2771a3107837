"""What both engines do when a task fails."""

import errno
from dataclasses import dataclass
from pathlib import Path

import pytest

import banditlib
from banditlib import BanditError
from banditlib.core.errors import PassingError
from banditlib.core.tasks import TaskResult
from banditlib.engines import outcome
from banditlib.engines.reading import ByteReading
from banditlib.store.listing import Source
from banditlib.training import commit
from banditlib.training.task import LearningTask
from tests.jobs.conftest import CONFIG, days, unbroken  # noqa: F401
from tests.logs import assert_same_tables


@pytest.fixture(autouse=True)
def no_pause(monkeypatch):
    monkeypatch.setattr(outcome, "PAUSE_SECONDS", 0)


def failing(counter, error, times):
    """Raises on its first calls. They are counted in a file, since they may be in other processes."""

    def call():
        with counter.open("a") as file:
            file.write(".")
        if len(counter.read_text()) <= times:
            raise error

    return call


def read(runner, tmp_path, before):
    def task(opener):
        before()
        yield TaskResult()

    with runner.read([ByteReading(Source(__file__, 1, 0), task)], runner.tables(str(tmp_path))) as found:
        return found.results(TaskResult)


def test_a_passing_io_error_is_tried_again(runner, tmp_path, caplog):
    assert len(read(runner, tmp_path, failing(tmp_path / "calls", OSError(errno.EIO, "a bad moment"), 2))) == 1
    assert [message.count("a bad moment") for message in caplog.messages] == [1, 1]


@pytest.mark.parametrize(
    ("error", "raised", "message", "calls"),
    [
        (TimeoutError("no answer"), PassingError, r"no answer.*\(tried 3 times\)", 3),
        (BanditError("bad input"), BanditError, "^bad input$", 1),
        (ZeroDivisionError("a bug"), BanditError, r"a task failed: ZeroDivisionError\('a bug'\)", 1),
    ],
    ids=["lasting I/O", "input", "bug"],
)
def test_any_other_failure_is_raised(runner, tmp_path, error, raised, message, calls):
    with pytest.raises(raised, match=message):
        read(runner, tmp_path, failing(tmp_path / "calls", error, 99))
    assert len((tmp_path / "calls").read_text()) == calls


def break_second_task(monkeypatch, fail):
    """It fails in its third window, where the other task is waiting for it."""

    @dataclass(frozen=True)
    class Breaking(LearningTask):
        def __call__(self, share):
            windows = []

            def exchange(own, events):
                windows.append(own)
                if share.number == 1 and len(windows) == 3:
                    fail()
                return share.exchange(own, events)

            return LearningTask.__call__(self, share._replace(exchange=exchange))

    monkeypatch.setattr(commit, "LearningTask", Breaking)


def test_learning_gets_over_a_passing_error_in_one_of_two_tasks(engine, unbroken, tmp_path, monkeypatch):  # noqa: F811
    calls = Path(tmp_path, "calls")
    break_second_task(monkeypatch, failing(calls, OSError(errno.ESTALE, "stale handle"), 1))
    banditlib.replay(unbroken, tmp_path / "run", config=CONFIG | {"tasks": 2}, engine=engine)
    assert calls.read_text() == ".."
    assert_same_tables(tmp_path / "run", unbroken)


def test_the_cause_is_reported_and_not_the_lost_peer(engine, unbroken, tmp_path, monkeypatch):  # noqa: F811
    break_second_task(monkeypatch, failing(tmp_path / "calls", BanditError("the real cause"), 99))
    with pytest.raises(BanditError, match=r"^the real cause$"):
        banditlib.replay(unbroken, tmp_path / "run", config=CONFIG | {"tasks": 2}, engine=engine)
