"""`read_events`: a run's or a log's events as a Spark DataFrame."""

from typing import TYPE_CHECKING

from banditlib.backends.spark.events import events_frame, tables_in_session
from banditlib.core.errors import BanditError
from banditlib.reporting.run import Run
from banditlib.reporting.tables import snapshot_of
from banditlib.store.history import LogHistory, RunHistory
from banditlib.store.log import check_events_kept, check_whole
from banditlib.store.paths import PathLike, normalise

if TYPE_CHECKING:
    from pyspark.sql import DataFrame, SparkSession


def read_events(run: PathLike | Run, spark: "SparkSession") -> "DataFrame":
    """One row for each event that a run has learnt, or that an ingested log holds, in no particular order.

    The columns are those of `Run.events`. The result stays tied to the commit that was the latest at this call, or to
    the one that `run` was opened at.

    >>> banditlib.read_events("run", spark).count()
    20000
    """
    root = normalise(run)
    tables = tables_in_session(spark, root)
    learnt = RunHistory(tables)
    if isinstance(run, Run) and tables.is_direct:
        learnt.rows = learnt.rows[: snapshot_of(run).last_segment + 1]
    if learnt:
        log = tables_in_session(spark, learnt.last.log or root)
        check_events_kept(tables, log, learnt)
        return events_frame(spark, log, len(learnt))

    segments = LogHistory(tables)
    if not segments:
        raise BanditError(f"{root} is neither a run nor a log, or its job has not committed anything yet")
    check_whole(tables, segments)
    return events_frame(spark, tables, len(segments))
