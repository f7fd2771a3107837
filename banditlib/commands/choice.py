"""Which engine runs a command."""

import logging
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any

from banditlib.backends.live import need_of_spark
from banditlib.backends.opening import EMBEDDED, SPARK
from banditlib.backends.reading import is_spark_frame, open_plain_delta
from banditlib.commands.sizing import holds_more_than
from banditlib.config import Config
from banditlib.core.errors import BanditError
from banditlib.core.live_settings import LiveSettings
from banditlib.jobs.inputs import Inputs
from banditlib.store.listing import Files
from banditlib.store.paths import is_local, normalise

EMBEDDED_EVENTS = 5_000_000  # Up to this many, `auto` picks the embedded engine.

logger = logging.getLogger(__name__)


def choose_engine(config: Config, given: Inputs, out: str, master: str | None, follow: bool = False) -> str:
    """For `ingest` and `replay`. It logs the choice and its reason."""

    def need() -> str | None:
        if follow:
            return "--follow needs Spark"
        return _need_of_spark(config, [*given.paths, *given.frames], given.item_table(config), out, master)

    if settled := _settled(config, need):
        return settled
    if holds_more_than(given, EMBEDDED_EVENTS):
        return _chosen(SPARK, f"because the input seems to hold over {EMBEDDED_EVENTS:,} events")
    return _chosen(EMBEDDED, f"because the input is local and seems to hold at most {EMBEDDED_EVENTS:,} events")


def choose_live_engine(config: Config, live: LiveSettings, out: str, master: str | None) -> str:
    """The size of a stream is not known, so it plays no part."""

    def need() -> str | None:
        if of_a_source := next(filter(None, map(need_of_spark, live.streams)), None):
            return of_a_source
        return _need_of_spark(config, [], config.table.items and normalise(config.table.items), out, master)

    return _settled(config, need) or _chosen(EMBEDDED, "because the sources are local folders")


def _settled(config: Config, find_need: Callable[[], str | None]) -> str | None:
    """None if either engine would do."""
    if config.engine == SPARK:
        return _chosen(SPARK, "as asked")
    need = find_need()
    if config.engine == EMBEDDED:
        if need:
            raise BanditError(f"the embedded engine cannot be used, because {need}; use --engine spark")
        return _chosen(EMBEDDED, "as asked")
    if need:
        return _chosen(SPARK, f"because {need}")
    return _chosen(SPARK, "because it is already running") if _spark_is_running() else None


def _chosen(engine: str, reason: str) -> str:
    logger.info("Using the %s engine, %s", "Spark" if engine == SPARK else engine, reason)
    return engine


def _need_of_spark(config: Config, inputs: Sequence[Any], items: Any, out: str, master: str | None) -> str | None:
    """The `inputs` and the `items` are normalised paths or DataFrames."""
    if master is not None:
        return "--master names a Spark master"
    if any(map(is_spark_frame, [*inputs, items])):
        return "a Spark DataFrame was given"
    read = [path for path in (*inputs, items) if isinstance(path, str)]
    others = [out, normalise(config.start_from)] if config.start_from else [out]
    for path in [*read, *others]:
        if not is_local(path):
            return f"{path} is not on the local file system"
    files = Files()
    for match in files.all_matches(read):
        if match.is_folder and files.last_delta_commit(match.path) and open_plain_delta(match.path) is None:
            return f"the Delta table {match.path} has features that only Spark reads, such as deletion vectors"
    return None


def _spark_is_running() -> bool:
    if "PYSPARK_GATEWAY_PORT" in os.environ:  # spark-submit started this process.
        return True
    if sys.modules.get("pyspark") is None:
        return False
    from banditlib.backends.spark.internals import context_is_running

    return context_is_running()
