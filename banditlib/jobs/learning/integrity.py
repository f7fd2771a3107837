"""Checking that a run's tables are all from one moment, before anything is added to them or removed."""

from collections.abc import Sequence

import numpy as np

from banditlib.backends.base import Backend
from banditlib.config import Config
from banditlib.core.markers import ANONYMOUS_VISITS, ProgressMarker, SegmentMarker
from banditlib.jobs.learning.state_totals import state_total
from banditlib.store.log import count_events
from banditlib.store.schemas import RUN_TABLES
from banditlib.store.tables import Tables, restored_error


def check_run(backend: Backend, run: Tables, learnt: Sequence[ProgressMarker], config: Config) -> None:
    """Every event is counted once by its user, if any, and once in `metrics`, and every update once by its item."""
    for name in RUN_TABLES:
        if not run.exists(name):
            raise restored_error(run.root, name, "progress")

    last = learnt[-1]
    shared_records = [entry.state for entry in last.shared_state or ()]
    measured = count_events(run, "metrics", last.segment)
    expected = len(shared_records) * sum(marker.events for marker in learnt)
    if measured != expected and not config.pretrain_days:  # Pre-training is not measured.
        raise restored_error(run.root, "metrics", "progress")

    anonymous = sum(one.events for marker in learnt for one in marker.notices if one.message == ANONYMOUS_VISITS)
    of_no_user = measured - state_total(backend, run, "user_state", last.segment, "events").column_sum
    if not (0 if config.pretrain_days else anonymous) <= of_no_user <= anonymous:
        raise restored_error(run.root, "user_state", "progress")

    updates = sum(np.frombuffer(record, np.float64)[0] for record in shared_records)  # It is the first field.
    if state_total(backend, run, "item_state", last.segment, "updates").column_sum != updates:
        raise restored_error(run.root, "item_state", "progress")


def check_breakdowns(run: Tables, learnt: Sequence[ProgressMarker], cuts: int) -> None:
    """Each cut counts every event that was measured."""
    last = learnt[-1].segment
    if not run.exists("breakdowns") or count_events(run, "breakdowns", last) != cuts * count_events(
        run, "metrics", last
    ):
        raise restored_error(run.root, "breakdowns", "progress")


def check_feature_changes(run: Tables, learnt: Sequence[SegmentMarker]) -> None:
    """A change of features is no update, so the counts would not miss a commit that held nothing else."""
    changes = [marker.segment for marker in learnt if marker.changes_items]
    if changes and not run.count("item_state", changes[-1], learnt[-1].segment):
        raise restored_error(run.root, "item_state", "progress")
