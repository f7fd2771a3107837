"""The Structured Streaming query of a replay: Spark's file source finds the input, and each micro-batch learns it."""

import logging
import re
import tempfile
import time
from collections import defaultdict
from collections.abc import Sequence
from functools import reduce

from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as sql

from banditlib.core.markers import Totals
from banditlib.engines.base import Watch
from banditlib.engines.spark.progress import showing, with_observed_totals
from banditlib.engines.spark.query import FILES_OF_ANY_AGE, SPARK_ERRORS, Query, whole_files
from banditlib.store.listing import Files, Source
from banditlib.store.paths import for_spark, is_local, literal_for_spark

_STEP_SECONDS = 0.2  # How soon `stop` is noticed.
_START_SECONDS = 10.0  # Time for a new query to bring its first micro-batch.
_SOURCES_AT_MOST = 8
# A file may be renamed or cleared away between being found and the end of its micro-batch.
_SOURCE_OPTIONS = FILES_OF_ANY_AGE | {"ignoreMissingFiles": "true"}
_UNNAMEABLE = "Relative path in absolute URI|Illegal file pattern"

logger = logging.getLogger(__name__)


class FileStream:
    """Its checkpoint is temporary, because the run's own tables are the record of what was learnt."""

    def __init__(self, spark: SparkSession, files: Files, watch: Watch) -> None:
        self._spark = spark
        self._patterns = hadoop_patterns(files, watch.patterns)
        self._watch = watch
        self._last_take: float | None = None
        self._failure: Exception | None = None
        self._waiting = True  # Until the first take, since the source may find nothing.

    def run(self, is_seen: bool) -> None:
        """A query takes seconds to plan. Without files to follow, it is only worth that if its progress `is_seen`."""
        follows = self._watch.poll_seconds is not None
        if not self._patterns or not (follows or is_seen):  # DataFrames have no patterns.
            self._poll()
            return
        try:
            self._run_query()
        except SPARK_ERRORS as error:
            if self._failure is not None or not re.search(_UNNAMEABLE, str(error)):
                raise
            logger.warning("Hadoop cannot spell a name in the input, such as one with a colon, so no query is used")
            self._poll()
        if self._last_take is None:  # The source found nothing, as it does with hidden or empty files.
            self._take([])

    def _run_query(self) -> None:
        watch = self._watch
        with (
            tempfile.TemporaryDirectory(prefix="banditlib-") as checkpoint,
            Query(watch.name, self._source(), self._on_batch, watch.poll_seconds, checkpoint) as query,
        ):
            self._wait_for(query)

    def _poll(self) -> None:
        self._take([])
        while self._watch.poll_seconds is not None and not self._watch.stop.wait(self._watch.poll_seconds):
            self._take([])

    def _wait_for(self, query: Query) -> None:
        poll_seconds = self._watch.poll_seconds
        started = time.monotonic()
        while not query.ended(_STEP_SECONDS) and not self._watch.stop.is_set():
            if self._last_take is not None:
                query.if_idle(self._watch.on_idle)
            if poll_seconds is None or not self._waiting:
                continue
            # The source names a file only once, even if it is half written, and never names one that it saw empty.
            idle_seconds = time.monotonic() - (self._last_take or started + _START_SECONDS)
            if idle_seconds > 2 * poll_seconds and query.between_batches.acquire(blocking=False):
                try:
                    self._take([])
                finally:
                    query.between_batches.release()

    def _source(self) -> DataFrame:
        found = [whole_files(self._spark.readStream.options(**_SOURCE_OPTIONS), one) for one in self._patterns]
        modified = sql.unix_millis("modificationTime").alias("modified")
        files = reduce(DataFrame.union, found).select("path", "length", modified)
        return with_observed_totals(files.coalesce(1))

    def _on_batch(self, batch: DataFrame, number: int) -> None:
        found = [Source(row.path, row.length, row.modified) for row in batch.collect()]
        totals = self._take(found)
        context = self._spark.sparkContext
        context.setJobDescription(f"{self._watch.name}: {totals}")
        with showing(context, totals):
            batch.collect()

    def _take(self, found: list[Source]) -> Totals:
        if self._failure is not None:  # It may have left half a commit, which only a new job clears away.
            raise self._failure
        try:
            totals, self._waiting = self._watch.take(found)
        except Exception as error:
            self._failure = error
            raise
        self._last_take = time.monotonic()
        return totals


def hadoop_patterns(files: Files, patterns: Sequence[str]) -> list[str]:
    """Patterns for the file source that match at least the same files."""
    globs = [_hadoop_glob(files, pattern) for pattern in patterns]
    if len(globs) <= _SOURCES_AT_MOST:
        return globs
    # A shell has expanded a glob, and a source for each file would take minutes to plan.
    by_folder = defaultdict(list)
    for glob in globs:
        folder, _, name = glob.rpartition("/")
        by_folder[folder].append(name.replace(",", r"\,"))
    return [f"{folder}/{{{','.join(names)}}}" for folder, names in by_folder.items()]


def _hadoop_glob(files: Files, pattern: str) -> str:
    if not is_local(pattern):
        return pattern
    if files.exists(pattern):
        return literal_for_spark(pattern)
    # Python's globs have `**`, take braces as they are, and write a plain `[` as `[[]`.
    glob = re.sub(r"\*\*.*", "*", pattern)  # The source looks into the folders that it matches.
    glob = re.sub(r"([\\{}])", r"\\\1", glob)
    glob = re.sub(r"\[([\[*?])\]", r"\\\1", glob)
    return for_spark(glob)
