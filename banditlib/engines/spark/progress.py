"""A job's totals in the progress of its query.

That shows only what is computed from the query's rows. So some rows are computed again once their micro-batch is
stored, and then take the totals from the driver.
"""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager

from pyspark import SparkContext, TaskContext
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as sql

from banditlib.core.markers import Totals

OBSERVED = "banditlib"  # The name of the totals among the `observedMetrics` of the query's progress.
_TOTALS_PROPERTY = "banditlib.totals"
_OBSERVERS = re.compile(r"Listeners$|^spark\.(eventLog|metrics|plugins)|metricsEnabled$")


def is_observed(spark: SparkSession) -> bool:
    """Whether its settings let anyone see a query's progress."""
    context = spark.sparkContext
    names = [name for name, _ in context.getConf().getAll()]
    return context.uiWebUrl is not None or any(map(_OBSERVERS.search, names))


def with_observed_totals(rows: DataFrame) -> DataFrame:
    name = _TOTALS_PROPERTY

    def totals_from_driver(any_value: object) -> str | None:
        context = TaskContext.get()
        return context.getLocalProperty(name) if context else None

    text = sql.udf(totals_from_driver, "string", useArrow=False)(rows.columns[0])
    rows = rows.withColumn("totals", sql.from_json(text, "events long, rejected long, ctr double"))
    return rows.observe(OBSERVED, *(sql.max(f"totals.{field}").alias(field) for field in ("events", "rejected", "ctr")))


@contextmanager
def showing(context: SparkContext, totals: Totals) -> Iterator[None]:
    """The observed rows that this thread computes meanwhile take these totals."""
    context.setLocalProperty(_TOTALS_PROPERTY, json.dumps(totals._asdict() | {"ctr": totals.ctr}))
    try:
        yield
    finally:
        context.setLocalProperty(_TOTALS_PROPERTY, None)  # type: ignore[arg-type]
