"""One writer at a time, on a file system that has no locks."""

import threading
import time
import uuid
from contextlib import suppress
from typing import Self

from pyspark.sql import SparkSession

from banditlib.core.errors import BanditError
from banditlib.engines.spark.internals import hadoop_path
from banditlib.engines.spark.query import SPARK_ERRORS
from banditlib.engines.spark.session import file_system

LEASE_SECONDS = 60.0
_TAKEOVER_SECONDS = 1.5 * LEASE_SECONDS


class Lease:
    """A writer keeps its own file fresh, and yields to any other fresh one."""

    def __init__(self, spark: SparkSession, root: str) -> None:
        self._root = root
        self._files = file_system(spark, root)
        self._own = hadoop_path(f"{root}/_writers/{uuid.uuid4()}")
        self._done = threading.Event()
        self._renewer = threading.Thread(target=self._keep_renewing, daemon=True)

    def __enter__(self) -> Self:
        self._renew()
        try:
            self._refuse_other_writers()
        except BaseException:
            self._files.delete(self._own, False)
            raise
        self._renewer.start()
        return self

    def __exit__(self, *failure: object) -> None:
        self._done.set()
        self._renewer.join()
        self._files.delete(self._own, False)

    def check(self) -> None:
        """Stop a job that was paused for so long that another may have taken over."""
        if self._done.is_set() or time.time() - self._renewed > LEASE_SECONDS:
            raise BanditError(f"this job lost its lease on {self._root}; run it again if no other job is writing there")

    def _refuse_other_writers(self) -> None:
        now = self._files.getFileStatus(self._own).getModificationTime()  # The file system's clock, not this machine's.
        for other in self._files.listStatus(self._own.getParent()):
            age_seconds = (now - other.getModificationTime()) / 1000
            if age_seconds < _TAKEOVER_SECONDS and other.getPath().getName() != self._own.getName():
                raise BanditError(
                    f"another job is writing to {self._root}, or died less than {_TAKEOVER_SECONDS:.0f} s ago"
                )

    def _renew(self) -> None:
        started = time.time()
        self._files.create(self._own, True).close()
        self._renewed = started

    def _keep_renewing(self) -> None:
        with suppress(BanditError):
            while not self._done.wait(LEASE_SECONDS / 6):
                self.check()
                with suppress(*SPARK_ERRORS):
                    self._renew()
