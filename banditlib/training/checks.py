"""What must hold for a run to be resumed: the same settings, and tables that are all from one moment."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from banditlib.config import RESUMABLE_SETTINGS, Config
from banditlib.core.errors import BanditError
from banditlib.core.markers import ProgressMarker, StateBase
from banditlib.core.notices import Code
from banditlib.core.settings import first_difference
from banditlib.core.tasks import Output, TaskResult
from banditlib.core.training import SHAPING_SETTINGS, Recipe
from banditlib.engines.base import Engine, StateScan
from banditlib.formats.table.settings import TableSettings
from banditlib.learning.metrics import BREAKDOWNS, METRICS
from banditlib.policies.fixed import UNNAMED_MODEL
from banditlib.store.history import LogHistory, RunHistory
from banditlib.store.log import check_learnt_from, check_whole, count_events, recent_segments
from banditlib.store.paths import normalise
from banditlib.store.schemas import COPIED, ITEM_STATE, RUN_TABLES, STATE_KEYS, USER_STATE
from banditlib.store.tables import Tables, restored_error

# These decide how input is read or how work is divided, and the log checks its own.
_NOT_COMPARED = {"policies", "clusters", "table", "live", "start_from", *RESUMABLE_SETTINGS}


@dataclass(frozen=True)
class StateTotal(TaskResult):
    rows: int
    column_sum: int


def state_total(
    engine: Engine, run: Tables, name: str, segments: range, column: str = "updates", beside_batches: bool = False
) -> StateTotal:
    scan = StateScan(run, name, segments.stop - 1, [column], _add_up, segments.start, beside_batches)
    with engine.scan_state(scan, run) as outcome:
        parts = outcome.results(StateTotal)
    return StateTotal(sum(part.rows for part in parts), sum(part.column_sum for part in parts))


def _add_up(batches: Iterable[pa.RecordBatch]) -> Iterator[Output]:
    rows = column_sum = 0
    for batch in batches:
        rows += len(batch)
        column_sum += pc.sum(batch.column(0), min_count=0).as_py()
    yield StateTotal(rows, column_sum)


def check_run(engine: Engine, run: Tables, learnt: RunHistory, log: Tables, logged: LogHistory) -> None:
    if learnt:
        check_learnt_from(run.root, learnt, log.root, logged)
        _check_counts(engine, run, learnt)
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


def _check_counts(engine: Engine, run: Tables, learnt: RunHistory) -> None:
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
    of_users = state_total(engine, run, "user_state", segments, "events").column_sum - base.user_events
    if not (0 if pretrains else anonymous) <= measured - of_users <= anonymous:
        raise restored_error(run.root, "user_state", "progress")

    of_items = state_total(engine, run, "item_state", segments, "updates").column_sum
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


def run_settings(config: Config) -> dict[str, Any]:
    """Every setting that can change a run's results, with defaults spelt out."""
    policies = {variant.label: variant.as_stored() for variant in config.variants()}
    table = {"table": afterwards} if (afterwards := config.afterwards.model_dump(exclude_defaults=True)) else {}
    return config.model_dump(mode="json", exclude=_NOT_COMPARED) | table | {"policies": policies}


def stored_config(marker: ProgressMarker, labels: Sequence[str] | None = None) -> Config:
    """A configuration that learns as a run did, with these of its policies or with all."""
    settings = marker.settings
    labels = list(settings["policies"]) if labels is None else labels
    for label in labels:
        if settings["policies"][label].get("model") == UNNAMED_MODEL:
            raise BanditError(f"a stored segment is not learnt yet, and needs the model of {label}; resume learn first")
    return Config.of_run({**settings, "start_from": marker.recipes[labels[0]].run.get("start_from")}, labels)


def recipes(config: Config) -> dict[str, Recipe]:
    """By label."""
    of_run = config.model_dump(mode="json", include={*SHAPING_SETTINGS, "start_from"}, exclude_defaults=True)
    of_run |= {f"table.{key}": value for key, value in config.afterwards.model_dump(exclude_defaults=True).items()}
    if config.start_from:  # Its records must have the same fields.
        of_run |= {"start_from": normalise(config.start_from), "reward_model": config.reward_model}
    return {
        variant.label: Recipe(of_run, variant.policy.model_dump(mode="json", exclude_defaults=True))
        for variant in config.variants()
    }


def check_settings(run: str, stored: Mapping[str, Any], config: Config, has_own_log: bool) -> None:
    """A run's own log checks the settings of its table."""
    given = run_settings(config)
    stored_labels = ", ".join(sorted(stored["policies"]))
    given_labels = ", ".join(sorted(given["policies"]))
    difference: str | None = f"the policies {stored_labels}, not {given_labels}"
    if stored_labels == given_labels:
        difference = (
            first_difference(stored, given)
            if has_own_log
            else first_difference(_with_table(stored), _with_table(given))
        )
    if difference:
        raise BanditError(f"{run} was started with {difference}; use the same settings or another --out")


def _with_table(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {**settings, "table": TableSettings().model_dump() | settings.get("table", {})}
