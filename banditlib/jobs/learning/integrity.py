"""Checking that a run's tables are all from one moment, before anything is added to them or removed."""

from collections.abc import Mapping

import numpy as np

from banditlib.backends.base import Backend
from banditlib.core.markers import StateBase
from banditlib.core.notices import Code
from banditlib.engine.breakdown_rows import BREAKDOWNS
from banditlib.engine.metrics import METRICS
from banditlib.jobs.learning.state_totals import state_total
from banditlib.store.history import LogHistory, RunHistory
from banditlib.store.log import check_learnt_from, check_whole, count_events, recent_segments
from banditlib.store.schemas import COPIED, ITEM_STATE, RUN_TABLES, STATE_KEYS, USER_STATE
from banditlib.store.tables import Tables, restored_error


def check_run(backend: Backend, run: Tables, learnt: RunHistory, log: Tables, logged: LogHistory) -> None:
    if learnt:
        check_learnt_from(run.root, learnt, log.root, logged)
        _check_counts(backend, run, learnt)
        _check_feature_changes(run, learnt)
    else:
        for name, schema in (("user_state", USER_STATE), ("item_state", ITEM_STATE), ("metrics", METRICS)):
            run.check_ours(name, schema)
    if log is not run:
        check_whole(log, logged)
    run.check_not_restored("progress", len(learnt), RUN_TABLES)
    run.check_ours("breakdowns", BREAKDOWNS)


def clear_unfinished(run: Tables, learnt: RunHistory) -> None:
    for name in [*RUN_TABLES, "breakdowns"]:
        run.discard_from(name, len(learnt) if learnt else COPIED)
    if learnt:
        drop_undone_state(run, learnt.last.state_base)


def drop_undone_state(run: Tables, base: StateBase) -> None:
    """Readers already pass over the rows from before a rollback. A writer needs them gone."""
    if base.first_segment > COPIED:
        for name in STATE_KEYS:
            run.discard(name, COPIED, base.first_segment - 1)


def updates_in(shared: Mapping[str, bytes]) -> int:
    """Of these policies together."""
    return int(sum(np.frombuffer(record, count=1)[0] for record in shared.values()))  # It is the first field.


def _check_counts(backend: Backend, run: Tables, learnt: RunHistory) -> None:
    """Every event is counted once by its user, if any, and once in `metrics`, and every update once by its item."""
    for name in RUN_TABLES:
        if not run.exists(name):
            raise restored_error(run.root, name, "progress")

    last = learnt.last
    base = last.state_base
    shared = dict(last.shared_state or ())
    events = len(shared) * learnt.column("events")
    counted = range(max(base.first_segment, 0), len(learnt))
    pretrains = bool(last.settings["pretrain_days"])  # Pre-training is not measured.
    recent = recent_segments(learnt)
    if not pretrains and count_events(run, "metrics", recent) != events[recent.start :].sum():
        raise restored_error(run.root, "metrics", "progress")
    measured = count_events(run, "metrics", counted) if pretrains else events[counted.start :].sum()

    visits = learnt.noticed(Code.ANONYMOUS_VISITS)
    anonymous = len(shared) * visits["events"].to_numpy()[visits["segment"].to_numpy() >= counted.start].sum()
    segments = range(base.first_segment, len(learnt))
    of_users = state_total(backend, run, "user_state", segments, "events").column_sum - base.user_events
    if not (0 if pretrains else anonymous) <= measured - of_users <= anonymous:
        raise restored_error(run.root, "user_state", "progress")

    of_items = state_total(backend, run, "item_state", segments, "updates").column_sum
    if of_items + base.retired_updates != updates_in(shared):
        raise restored_error(run.root, "item_state", "progress")


def check_breakdowns(run: Tables, learnt: RunHistory, cuts: int) -> None:
    """Each cut counts every event that was measured."""
    recent = recent_segments(learnt)
    expected = cuts * count_events(run, "metrics", recent)
    if learnt.totals.events and (not run.exists("breakdowns") or count_events(run, "breakdowns", recent) != expected):
        raise restored_error(run.root, "breakdowns", "progress")


def _check_feature_changes(run: Tables, learnt: RunHistory) -> None:
    """A change of features is no update, so the counts would not miss a commit that held nothing else."""
    changed_in = max(learnt.noticed(Code.CHANGED_FEATURES)["segment"].to_pylist(), default=COPIED)
    is_in_force = changed_in > learnt.last.state_base.first_segment
    if is_in_force and not run.count("item_state", changed_in, len(learnt) - 1):
        raise restored_error(run.root, "item_state", "progress")
