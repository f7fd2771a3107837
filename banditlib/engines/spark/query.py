"""Running a function on each micro-batch, and Spark's failures as one-line errors."""

import re
import threading
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Self

from py4j.protocol import Py4JError, Py4JJavaError
from pyspark.errors import PySparkException, StreamingQueryException
from pyspark.sql import DataFrame
from pyspark.sql.streaming import DataStreamReader

from banditlib.core.errors import redact
from banditlib.store.paths import for_spark

SPARK_ERRORS = (PySparkException, Py4JError, ConnectionError)
LOG_LEVEL = "BANDITLIB_SPARK_LOG"

# By default Spark skips, in silence, a file that is a week older than the newest.
FILES_OF_ANY_AGE = {"maxFileAge": "36500d"}
IDLE_SECONDS = 10.0


def failure_message(error: Exception, secrets: Collection[str] = ()) -> str:
    cause = redact(_root_cause(error), secrets)[:500]
    if 'No FileSystem for scheme "s3"' in cause:
        return "this Spark has no connector for s3://, so write the path with s3a://"
    return f"Spark failed: {cause} ({LOG_LEVEL}=warn shows its log)"


def _root_cause(error: Exception) -> str:
    """The one line of a Spark failure that says what went wrong."""
    text = str(error)
    if isinstance(error, Py4JJavaError):
        cause = error.java_exception
        while cause.getCause() is not None:
            cause = cause.getCause()
        text = cause.toString()
    lines = text.strip().splitlines() or [type(error).__name__]
    python_errors = [line for line in lines if re.match(r"[\w.]+(Error|Exception): ", line)]
    line = python_errors[-1] if python_errors and "Traceback" in text else lines[0]
    return line.strip()


def whole_files(reader: DataStreamReader, pattern: str) -> DataFrame:
    """Spark's file source, with a row for each file. It reads `content` only for a query that uses it."""
    schema = "path string, modificationTime timestamp, length long, content binary"
    return reader.format("binaryFile").schema(schema).option("recursiveFileLookup", True).load(pattern)


class Query:
    def __init__(
        self,
        name: str,
        source: DataFrame,
        on_batch: Callable[[DataFrame, int], None],
        poll_seconds: float | None,
        checkpoint: str,
    ) -> None:
        """Without `poll_seconds` it drains what is there."""
        self.between_batches = threading.Lock()  # Whoever holds it keeps the next micro-batch waiting.
        self._on_batch = on_batch
        self._failure: Exception | None = None
        self._closing = False
        self._last_active = time.monotonic()
        self._context = source.sparkSession.sparkContext
        writer = source.writeStream.queryName(name).foreachBatch(self._run_batch)
        writer = writer.option("checkpointLocation", for_spark(checkpoint))
        if poll_seconds is None:
            writer = writer.trigger(availableNow=True)
        else:
            writer = writer.trigger(processingTime=f"{max(1, round(poll_seconds * 1000))} milliseconds")
        self.started = writer.start()

    def ended(self, within: float) -> bool:
        """Wait some seconds for the query to end, and raise what ended it."""
        try:
            return bool(self.started.awaitTermination(within))  # type: ignore[arg-type]
        except StreamingQueryException:
            if self._failure is not None:
                raise self._failure from None
            raise

    def between(self, action: Callable[[], None]) -> None:
        """Act unless a micro-batch is running or has failed. If the action fails, no other begins."""
        if not self.between_batches.acquire(blocking=False):
            return
        try:
            if self._failure is None:
                action()
        except BaseException:
            self._closing = True
            raise
        finally:
            self.between_batches.release()

    def if_idle(self, action: Callable[[], None]) -> None:
        """Act between two micro-batches, if neither one of those nor this has run for a while."""

        def when_due() -> None:
            if time.monotonic() - self._last_active > IDLE_SECONDS:
                action()
                self._last_active = time.monotonic()

        self.between(when_due)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *details: object) -> None:
        """Stop between two micro-batches. After an error, such as Ctrl-C, the one in hand is cut short."""
        self._closing = True
        self._wait_for_batch(cancel=error_type is not None)
        if self.started.isActive:
            self.started.stop()
        if error_type is None and self._failure is not None:
            raise self._failure

    def _wait_for_batch(self, cancel: bool) -> None:
        """Not even Ctrl-C ends this wait, since the folder's lock must outlast whatever writes there."""
        while True:
            try:
                if self.between_batches.acquire(timeout=0.2):
                    self.between_batches.release()
                    return
                if cancel:
                    with suppress(*SPARK_ERRORS):
                        self._context.cancelJobGroup(str(self.started.runId))
            except KeyboardInterrupt:
                cancel = True

    def _run_batch(self, batch: DataFrame, number: int) -> None:
        with self.between_batches:
            if self._closing:
                raise InterruptedError("the query is closing")  # Returning would tell Spark that the batch is done.
            try:
                self._on_batch(batch, number)
            except Exception as error:
                self._failure = error
                raise
            self._last_active = time.monotonic()
