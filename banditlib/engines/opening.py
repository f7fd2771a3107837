"""Opening an engine by name. Each is imported only when it is asked for."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from banditlib.store.paths import PathLike, normalise
from banditlib.store.s3_access import is_lent, is_s3
from banditlib.store.snapshot import Snapshot, open_snapshot

if TYPE_CHECKING:
    from banditlib.engines.base import Engine

EMBEDDED, SPARK = "embedded", "spark"


def open_stored_run(path: PathLike) -> Snapshot:
    """No engine is started."""
    borrow_credentials(normalise(path))
    snapshot = open_snapshot(path)
    if is_s3(snapshot.root):
        borrow_credentials(snapshot.log_root)
    return snapshot


def borrow_credentials(root: str) -> None:
    """A Spark that is running lends its credentials for S3, unless the environment has some."""
    if is_s3(root) and not is_lent(root) and "pyspark" in sys.modules and "AWS_ACCESS_KEY_ID" not in os.environ:
        from banditlib.engines.spark.s3 import lend_from_running_spark

        lend_from_running_spark(root)


@contextmanager
def open_engine(engine: str, master: str | None = None, long_running: bool = False) -> Iterator["Engine"]:
    if engine == EMBEDDED:
        from banditlib.engines.embedded import EmbeddedEngine

        yield EmbeddedEngine()
    else:
        from banditlib.engines.spark.engine import spark_engine

        with spark_engine(master, long_running) as opened:
            yield opened
