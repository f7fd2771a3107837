"""Another program that compacts every table of a run, over and over. As a script it takes the run and an engine."""

import sys
from contextlib import contextmanager, suppress

from deltalake import DeltaTable
from deltalake.exceptions import DeltaError

from banditlib.store.s3_access import storage_options
from banditlib.store.schemas import TASK_SCHEMAS
from tests.slow.processes import ROOT, started

TABLES = [*TASK_SCHEMAS, "segments", "items", "sightings", "snapshots", "metrics", "progress"]


@contextmanager
def compacting(run, engine="deltalake"):
    with started(sys.executable, "-m", __name__, run, engine, cwd=ROOT) as process:
        yield process
        assert process.poll() is None


def compactions(run, table):
    """By other programs, among the commits that the table still has."""
    history = DeltaTable(f"{run}/{table}", storage_options=storage_options(str(run))).history()
    return sum(commit["operation"] == "OPTIMIZE" and commit.get("engineInfo") != "banditlib" for commit in history)


def by_deltalake(run):
    while True:
        for table in TABLES:
            with suppress(DeltaError, OSError):  # The table may not exist yet, and the job may get there first.
                DeltaTable(f"{run}/{table}", storage_options=storage_options(run)).optimize.compact()


def by_spark(run):
    from banditlib.engines.spark.query import SPARK_ERRORS
    from banditlib.engines.spark.session import start_spark

    spark = start_spark("local[1]")
    for name in ("spark.databricks.delta.snapshotPartitions", "spark.sql.shuffle.partitions"):
        spark.conf.set(name, 1)  # With the defaults, one compaction takes longer than the whole job.
    while True:
        for table in TABLES:
            with suppress(*SPARK_ERRORS):
                spark.sql(f"OPTIMIZE delta.`{run}/{table}`")


if __name__ == "__main__":
    {"deltalake": by_deltalake, "spark": by_spark}[sys.argv[2]](sys.argv[1])
