"""The first commit to a run whose state has an earlier format. It writes all state anew, as a rollback does.

So its marker makes the whole upgrade count at once, and a job that is killed before then has changed nothing.
"""

from collections.abc import Iterable, Iterator
from functools import partial

import pyarrow as pa

from banditlib.backends.base import Backend, StateScan
from banditlib.backends.outcome import Outcome
from banditlib.core.encoding import Encoding
from banditlib.core.markers import ProgressMarker
from banditlib.core.tasks import Output, Rows
from banditlib.jobs.versions.rebuild import Version
from banditlib.jobs.versions.restore import write_state
from banditlib.store.migrate.state import Upgrade
from banditlib.store.schemas import STATE_KEYS, TASK_SCHEMAS
from banditlib.store.tables import Tables


def upgraded_copy(backend: Backend, run: Tables, last: ProgressMarker, encoding: Encoding, into: Tables) -> Version:
    first_segment = last.state_base.first_segment
    upgrade = Upgrade.of(run, "item_state", first_segment, last, encoding)
    into.uncompressed = run.uncompressed
    for name in STATE_KEYS:
        task = partial(_upgraded_rows, upgrade, name)
        scan = StateScan(run, name, last.segment, TASK_SCHEMAS[name].names, task, first_segment)
        with backend.scan_state(scan, into) as outcome:
            into.append(name, outcome.rows(name))
    return Version(into, last.segment, upgrade.shared)


def write_with_changes(backend: Backend, run: Tables, copy: Tables, segment: int, learnt: Outcome) -> None:
    """All of the copy's state, with what one more segment has made of it, becomes that segment's rows."""
    for name in STATE_KEYS:
        copy.append(name, learnt.rows(name))
    write_state(backend, run, copy, segment, segment)


def _upgraded_rows(upgrade: Upgrade, table: str, batches: Iterable[pa.RecordBatch]) -> Iterator[Output]:
    for batch in batches:
        yield Rows(table, 0, upgrade.rows(batch.cast(TASK_SCHEMAS[table])))
