"""What comes of a set of tasks, and what happens when one fails. Both engines follow these rules."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import dataclass
from enum import IntEnum
from typing import TypeVar

from banditlib.core.errors import BanditError, PassingError
from banditlib.core.tasks import Output, Rows, Task, TaskResult
from banditlib.store.schemas import TASK_SCHEMAS
from banditlib.store.staging import RowWriter, StagedFile, StagedFiles, Staging
from banditlib.store.tables import Staged

ATTEMPTS = 3
PAUSE_SECONDS = 1.0  # Before the second attempt. It doubles with each.
_MESSAGE_LENGTH = 2_000

_Result = TypeVar("_Result", bound=TaskResult)
logger = logging.getLogger(__name__)


class PeerLostError(PassingError):
    """Another task of the same commit, or the driver, went away."""


class Severity(IntEnum):
    """One task's failure makes the others lose a peer, so the most severe failure is the cause."""

    LOST_PEER = 0
    PASSING = 1
    LASTING = 2


@dataclass(frozen=True)
class Failure(TaskResult):
    message: str
    severity: Severity

    @classmethod
    def of(cls, error: Exception) -> "Failure":
        message = str(error) if isinstance(error, BanditError) else f"a task failed: {error!r}"
        if isinstance(error, PeerLostError):
            severity = Severity.LOST_PEER
        elif isinstance(error, PassingError | OSError):  # The readers turn lasting ones into BanditErrors.
            severity = Severity.PASSING
        else:
            severity = Severity.LASTING
        return cls(" ".join(message.splitlines())[:_MESSAGE_LENGTH], severity)


class Outcome:
    """This one has its rows in staged files."""

    def __init__(self, results: Sequence[TaskResult]) -> None:
        self.all_results = results

    def results(self, kind: type[_Result]) -> list[_Result]:
        return [result for result in self.all_results if isinstance(result, kind)]

    def rows(self, table: str) -> Staged:
        files = [file for file in self.results(StagedFile) if file.table == table]
        return StagedFiles(TASK_SCHEMAS[table], files)


def run_task(task: Task, staging: Staging | None) -> Iterator[Output]:
    """A task's outputs, with its rows turned into files if there is a place for them.

    An exception becomes a result. Raised on Spark, it would be retried even if it must recur, and reach the driver
    buried in a stack trace.
    """
    try:
        if staging is None:
            yield from task()
            return
        with closing(RowWriter(staging)) as writer:
            for output in task():
                if isinstance(output, Rows):
                    writer.add(output)
                else:
                    yield output
            yield from writer.finish()
    except Exception as error:
        logger.debug("A task failed", exc_info=True)
        yield Failure.of(error)


@contextmanager
def with_retries(attempt: Callable[[], AbstractContextManager[Outcome]]) -> Iterator[Outcome]:
    """The outcome of the first attempt in which no task fails. Tasks commit nothing, so all of them can run again."""
    for number in range(1, ATTEMPTS + 1):
        with attempt() as outcome:
            failures = outcome.results(Failure)
            if not failures:
                yield outcome
                return
        cause = max(failures, key=lambda failure: failure.severity)
        if cause.severity == Severity.LASTING:
            raise BanditError(cause.message)
        if number < ATTEMPTS:
            logger.warning("Trying again after a failure: %s", cause.message)
            time.sleep(PAUSE_SECONDS * 2 ** (number - 1))
    advice = "; --set tasks=1 needs no connection between tasks" if cause.severity == Severity.LOST_PEER else ""
    raise PassingError(f"{cause.message} (tried {ATTEMPTS} times){advice}")
