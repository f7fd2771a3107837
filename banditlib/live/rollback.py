"""The rollback job: a segment in the log says which model to go back to, and the run then learns that segment."""

import logging
import sys
from datetime import datetime

import numpy as np

from banditlib.config import Config
from banditlib.core.errors import BanditError
from banditlib.core.markers import SegmentMarker
from banditlib.core.notices import Code, Notice
from banditlib.engines.base import Engine
from banditlib.engines.outcome import Outcome
from banditlib.ingestion.log import LogWriter
from banditlib.ingestion.summary import Summary
from banditlib.live.log import clear_unfinished_messages
from banditlib.store.history import LogHistory, RunHistory
from banditlib.store.log import read_items, read_on_trial
from banditlib.store.schemas import STATE_KEYS
from banditlib.store.tables import Tables
from banditlib.training.checks import check_run, clear_unfinished, stored_config
from banditlib.training.rebuild import lineage
from banditlib.training.restore import earlier_version, restore
from banditlib.training.trainer import Trainer

logger = logging.getLogger(__name__)


def roll_back(engine: Engine, root: str, to: int | datetime) -> None:
    if not engine.tables(root).exists("progress"):
        raise BanditError(f"{root} is not a run, or its job has not committed anything yet")
    with engine.sole_writer(root) as run:
        learnt, logged = RunHistory(run), LogHistory(run)
        if not logged or logged.last.stream is None:
            raise BanditError(
                f"{root} holds a replay, and only a run of learn can be rolled back; "
                "load_model(run, segment=N) serves an earlier version of any run"
            )
        target = _target(root, learnt, to)
        if learnt.last.settings["learn_from"] == "all":
            run.uncompressed.update(STATE_KEYS)
        check_run(engine, run, learnt, run, logged)
        log = LogWriter(engine, run, logged.first.settings or {}, Config())
        clear_unfinished(run, learnt)
        clear_unfinished_messages(run, log.count)
        learnt = _finish_pending(engine, run, learnt)

        if learnt.last.rollback_to != target:  # Or else this command was killed near its end, and is run again.
            # A version that cannot be made must leave no mark in the log.
            with earlier_version(engine, run, run, learnt.last, target) as version:
                restore(engine, run, learnt.last, _record(log, learnt, target), version)


def _target(root: str, learnt: RunHistory, to: int | datetime) -> int:
    if isinstance(to, int):
        if not 0 <= to < len(learnt):
            raise BanditError(f"{root} has the segments 0 to {len(learnt) - 1}, and not {to}")
        return to
    commits = [(time, segment) for segment, time in enumerate(learnt.rows["committed_at"].to_pylist()) if time]
    if to < commits[0][0]:
        raise BanditError(
            f"{root} had no model at {to.isoformat()}: its first commit was at {commits[0][0].isoformat()}"
        )
    if to >= commits[-1][0] and learnt.last.rollback_to is None:
        raise BanditError(
            f"{root} has not changed since {to.isoformat()}: its last commit was at {commits[-1][0].isoformat()}"
        )
    return max(segment for time, segment in commits if time <= to)


def _finish_pending(engine: Engine, run: Tables, learnt: RunHistory) -> RunHistory:
    """Learn what a killed job had stored, since segments are learnt in order."""
    pending = run.segments(len(learnt))
    if not pending:
        return learnt
    if len(pending) == 1 and pending[0].rollback_to is not None:  # This needs no model of a fixed policy.
        with earlier_version(engine, run, run, learnt.last, pending[0].rollback_to) as version:
            restore(engine, run, learnt.last, pending[0], version)
    else:
        config = stored_config(learnt.last).model_copy(update={"upkeep_commits": sys.maxsize})
        Trainer(engine, run, run, config).catch_up()
    return RunHistory(run)


def _record(log: LogWriter, learnt: RunHistory, target: int) -> SegmentMarker:
    """The log's items go back too. So `learn` finds that its items table differs, and applies that again."""
    rollbacks = learnt.rollbacks()
    undone = sorted(set(lineage(len(learnt) - 1, rollbacks)) - set(lineage(target, rollbacks)))
    events = int(learnt.column("events")[undone].sum())
    name = f"rollback to {target}"
    summary = Summary(log.count, name, Outcome([]))
    summary.notice(Notice(Code.ROLLED_BACK, str(target), events))

    then = read_items(log.tables, target)[0].by_id()
    on_trial = read_on_trial(log.tables, target)
    of_other_standing, log.on_trial = on_trial.keys() ^ log.on_trial.keys(), on_trial
    differing = {
        id_: row
        for id_, row in then.items()
        if id_ in of_other_standing or not np.array_equal(row, log.items.get(id_, ()))
    }
    resets = differing | dict.fromkeys(log.items.keys() - then.keys())
    marker = log.mark(summary, name, learnt.encoding_at(target), [], stream=log.history.last.stream, resets=resets)
    marker = marker.model_copy(update={"rollback_to": target, "reward_flow": log.history.last.reward_flow})
    log.commit(Outcome([]), [marker])
    logger.info("Segment %d has the model of segment %d, without %s events", marker.segment, target, f"{events:,}")
    return marker
