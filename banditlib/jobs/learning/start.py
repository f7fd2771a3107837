"""Starting a run from another run's model."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from banditlib.backends.base import Backend, StateScan
from banditlib.config import Config
from banditlib.core.encoding import Encoding
from banditlib.core.errors import BanditError
from banditlib.core.events import Items
from banditlib.core.markers import ProgressMarker
from banditlib.core.settings import first_difference
from banditlib.core.tasks import Output, Rows
from banditlib.engine.records import USER_TALLIES, Records
from banditlib.jobs.learning.identity import run_settings, with_later_defaults
from banditlib.store.arrays import to_matrix
from banditlib.store.latest import latest_rows
from banditlib.store.layouts import check_layout
from banditlib.store.paths import normalise
from banditlib.store.schemas import COPIED, ITEM_STATE, ITEMS, STATE_KEYS, TASK_SCHEMAS
from banditlib.store.tables import Tables


class StartingRun(NamedTuple):
    tables: Tables
    markers: list[ProgressMarker]

    def items(self) -> Items | None:
        """The features that its items have now, if it has any items."""
        rows = self.tables.collect("item_state", ITEMS.append(ITEM_STATE.field("policy")))
        last = self.markers[-1]
        any_policy = next(iter(last.settings["policies"]))  # They all have the same features.
        rows = rows.filter((pc.field("segment") <= last.segment) & (pc.field("policy") == any_policy))
        if not len(rows):
            return None
        current = latest_rows(rows, "item_id")
        return Items(current["item_id"].combine_chunks(), to_matrix(current["features"]))


def starting_run(backend: Backend, start_from: str) -> StartingRun:
    tables = backend.tables(normalise(start_from))
    markers = tables.progress()
    if not markers:
        raise BanditError(f"start_from: {tables.root} is not a run, or its job has not committed anything yet")
    return StartingRun(tables, markers)


def copy_model(
    backend: Backend, run: Tables, config: Config, encoding: Encoding, records: Mapping[str, Records]
) -> dict[str, bytes]:
    """Fill a new run's state tables from `start_from`, and return each policy's shared record."""
    source, markers = starting_run(backend, config.start_from or "")
    last = markers[-1]
    if markers[0].encoding != encoding:
        raise BanditError(f"start_from: {source.root} encodes users or items otherwise than this log; ingest with it")
    _check_policies(source.root, last, config)
    for label, own in records.items():
        check_layout(source.root, last.settings, label, own)

    for name in STATE_KEYS:
        scan = StateScan(source, name, last.segment, TASK_SCHEMAS[name].names, partial(_copied, name, list(records)))
        with backend.scan_state(scan, run) as outcome:
            run.overwrite(name, outcome.rows(name))
    if source.progress(len(markers)):
        raise BanditError(f"start_from: {source.root} changed while it was copied; stop its job and run this again")
    return {label: state for label, state in last.shared_state or () if label in records}


def _check_policies(source: str, last: ProgressMarker, config: Config) -> None:
    of_run = first_difference(
        with_later_defaults(last.settings), config.model_dump(include={"minimise", "reward_model"})
    )
    if of_run:
        raise BanditError(f"start_from: {source} has {of_run}")
    theirs = last.settings["policies"]
    for label, settings in run_settings(config)["policies"].items():
        if label not in theirs:
            raise BanditError(f"start_from: {source} has the policies {', '.join(theirs)}, and not {label}")
        binding = {key: value for key, value in settings.items() if key not in ("seed", "half_life_hours")}
        difference = first_difference(theirs[label], binding)
        if difference:
            raise BanditError(f"start_from: {label} in {source} has {difference}")


def _copied(table: str, labels: Sequence[str], batches: Iterable[pa.RecordBatch]) -> Iterator[Output]:
    """The rows of these policies, without the counts of what happened in the other run."""
    fresh = {"segment": COPIED} | dict.fromkeys(USER_TALLIES, 0)
    for batch in batches:
        rows = batch.filter(pc.is_in(batch["policy"], pa.array(labels)))
        columns = dict(zip(rows.schema.names, rows.columns, strict=True))
        for name in columns.keys() & fresh.keys():
            columns[name] = pa.repeat(fresh[name], len(rows))
        yield Rows(table, COPIED, pa.record_batch(columns).cast(TASK_SCHEMAS[table]))
