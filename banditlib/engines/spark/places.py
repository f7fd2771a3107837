"""Choosing how to read and write the tables of a folder, by where it is."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from pyspark.sql import SparkSession

from banditlib.engines.spark import s3
from banditlib.engines.spark.lease import Lease
from banditlib.engines.spark.session import file_system
from banditlib.engines.spark.tables import SparkTables
from banditlib.store.bucket import BucketTables
from banditlib.store.s3_access import is_s3
from banditlib.store.tables import Tables

logger = logging.getLogger(__name__)


def remote_tables(spark: SparkSession, root: str) -> Tables:
    """For reading."""
    if is_s3(root) and _obstacle(spark, root) is None:
        return BucketTables(root)
    return SparkTables(spark, root)


@contextmanager
def sole_remote_writer(spark: SparkSession, root: str) -> Iterator[Tables]:
    with Lease(spark, root) as lease:
        if is_s3(root):
            obstacle = _obstacle(spark, root)
            if obstacle is None:
                tables = BucketTables(root)
                with tables.sole_writer(lease.check):
                    yield tables
                return
            logger.warning("Spark itself writes to %s, which is several times slower, because %s", root, obstacle)
        through_spark = SparkTables(spark, root, lease)
        try:
            yield through_spark
        finally:
            through_spark.drop_copies()


def _obstacle(spark: SparkSession, root: str) -> str | None:
    """What keeps Python from a folder on S3."""
    system = file_system(spark, root)
    s3.lend_credentials(system, root)
    if obstacle := s3.obstacle(system, root):
        return obstacle
    return None if BucketTables(root).is_plain() else "its tables use later features of Delta"
