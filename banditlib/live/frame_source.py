"""A user's streaming DataFrame. Spark's checkpoint says what is read, and the markers which micro-batch is stored."""

import logging
import time
from collections.abc import Sequence

from banditlib.core.live_settings import FrameSettings
from banditlib.core.markers import BEFORE_ALL_TIME, SourcePosition
from banditlib.core.times import MICROSECONDS
from banditlib.engines.live import FramePlan, LiveEngine, Plan, Portion
from banditlib.formats.table.columns import Wanted, fold
from banditlib.live.lanes import Lane
from banditlib.live.sources import MessageSource, Review
from banditlib.store.tables import Tables

logger = logging.getLogger(__name__)


class FrameSource(MessageSource):
    """Nobody can look ahead in it, so a backlog holds the clock by what the last micro-batches took."""

    def __init__(
        self, engine: LiveEngine, settings: FrameSettings, number: int, run: Tables, start: SourcePosition
    ) -> None:
        super().__init__(engine, settings, number)
        self._run = run
        self._started = time.time() * MICROSECONDS
        self._was_full: bool | None = start.is_behind or None  # None if that is not known.
        self.clock_limit = BEFORE_ALL_TIME if start.is_behind else None

    def has_news(self, plan: Plan | None, position: SourcePosition) -> bool:
        """Even an empty micro-batch is stored, since only an unbroken row of them proves that none was skipped."""
        return isinstance(plan, FramePlan) and (plan.batch != position.query_batch or position.is_behind)

    def review(self, plan: Plan | None, lanes: Sequence[Lane], review: Review) -> None:
        assert isinstance(plan, FramePlan)
        self.clock_limit = self._limit(plan.portions, lanes)
        is_behind = self.clock_limit is not None
        if self.clock_limit == BEFORE_ALL_TIME and not review.positions[self.number].is_behind:
            logger.info("The %s may have a backlog. Messages are stored, and learnt once that has ended", self.name)
        review.positions[self.number] = SourcePosition(query_batch=plan.batch, is_behind=is_behind)

    def done(self) -> None:
        """Spark's checkpoint moves on next, and must not be ahead after a loss of power."""
        self._run.flush()

    def _limit(self, portions: Sequence[Portion], lanes: Sequence[Lane]) -> int | None:
        """Files come in any order of time. Other sources, such as Kafka, are taken to be roughly in order."""
        of_files = [portion for portion in portions if portion.files]
        was_full = any(portion.most_bytes for portion in of_files) if self._was_full is None else self._was_full
        self._was_full = any(map(_is_full, of_files))
        reached = min((lane.oldest - 1 for lane in lanes if lane.oldest is not None), default=BEFORE_ALL_TIME)
        # One short micro-batch ends no backlog: Spark's last listing may be used up, or the next file be too large.
        if of_files and (self._was_full or was_full):
            # Spark takes the oldest files first. So with messages from after the start, only running traffic is left.
            return reached if reached > self._started else BEFORE_ALL_TIME
        return None if len(of_files) == len(portions) else reached


def _is_full(portion: Portion) -> bool:
    """Within a backlog, two micro-batches together pass a limit on bytes. So one of them reaches half of it."""
    by_count = portion.most_files is not None and portion.files >= portion.most_files
    by_size = portion.most_bytes is not None and 2 * portion.size >= portion.most_bytes
    return by_count or by_size


def check_columns(frame: FrameSettings, wanted: Wanted, name: str) -> None:
    """Every row would be rejected, and could not be read again. Only the rows tell what a column has within it."""
    present = set(map(fold, frame.columns))
    inner = [key for key, column in wanted.required.items() if "." in column and fold(column.split(".")[0]) in present]
    wanted.without(inner).locate(frame.columns, f"the DataFrame of {name}")
