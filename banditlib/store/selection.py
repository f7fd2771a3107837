"""Some rows of a table, chosen by segment and time, and the files that they may be in."""

import math
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from banditlib.store.open_log import DataFile


class Selection(NamedTuple):
    """Each bound is included, and None is no bound."""

    first_segment: int | None
    last_segment: int | None
    last_time: int | None = None  # In microseconds.

    @property
    def filter(self) -> pc.Expression:
        chosen = pc.scalar(True)
        if self.first_segment is not None:
            chosen &= pc.field("segment") >= self.first_segment
        if self.last_segment is not None:
            chosen &= pc.field("segment") <= self.last_segment
        if self.last_time is not None:
            chosen &= pc.field("time") <= pa.scalar(self.last_time, pa.timestamp("us", "UTC"))
        return chosen

    def may_be_in(self, file: DataFile) -> bool:
        first, last, latest = self._bounds()
        return file.last_segment >= first and file.first_segment <= last and file.first_time <= latest

    def covers(self, file: DataFile) -> bool:
        """Whether the log shows that every row of the file is chosen."""
        first, last, latest = self._bounds()
        return file.first_segment >= first and file.last_segment <= last and file.last_time <= latest

    def _bounds(self) -> tuple[float, float, float]:
        return (
            -math.inf if self.first_segment is None else self.first_segment,
            math.inf if self.last_segment is None else self.last_segment,
            math.inf if self.last_time is None else self.last_time,
        )
