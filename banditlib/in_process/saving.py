"""Storing a Bandit as a run. Its log has one segment without events, and its model is as if copied by `start_from`."""

import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa

from banditlib.config import Config
from banditlib.core.encoding import Encoding
from banditlib.core.errors import BanditError
from banditlib.engines.embedded import EmbeddedEngine
from banditlib.engines.outcome import Outcome
from banditlib.in_process.memory import VISITOR_ROW, Memory
from banditlib.ingestion.log import LogWriter
from banditlib.ingestion.summary import Summary
from banditlib.learning.learner import Saved
from banditlib.learning.plan import Plan, Segment
from banditlib.learning.records import USER_TALLIES
from banditlib.learning.worker import Worker
from banditlib.store.history import RunHistory
from banditlib.store.listing import require_local
from banditlib.store.local import LocalTables
from banditlib.store.paths import PathLike, normalise
from banditlib.store.schemas import COPIED, ITEM_STATE, USER_STATE
from banditlib.store.state_rows import item_rows, restamped, user_rows
from banditlib.store.tables import Tables
from banditlib.training.start import CopiedModel
from banditlib.training.trainer import Trainer

_NAME = "saved Bandit"


def save(memory: Memory, config: Config, encoding: Encoding, path: PathLike) -> None:
    """The run is made beside its place and then moved there, so a failure leaves the earlier one."""
    root = normalise(path)
    require_local(root)
    target = Path(root)
    try:
        if target.exists() and any(target.iterdir()) and not _is_saved_bandit(root):
            raise BanditError(f"{root} holds something other than a saved Bandit; choose another folder")
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=f".{target.name}-", dir=target.parent) as folder:
            _write(memory, config, encoding, f"{folder}/new")
            if target.exists():
                target.rename(f"{folder}/earlier")
            Path(folder, "new").rename(target)
    except OSError as error:
        raise BanditError(f"cannot write to {root}: {error.strerror}") from None


def _is_saved_bandit(root: str) -> bool:
    markers = RunHistory(LocalTables(root))
    return bool(markers) and markers.last.name == _NAME


def _write(memory: Memory, config: Config, encoding: Encoding, root: str) -> None:
    engine = EmbeddedEngine()
    with engine.sole_writer(root) as run:
        log = LogWriter(engine, run, {"format": _NAME}, config)
        summary = Summary(0, _NAME, Outcome([]))
        summary.items = memory.known_items().by_id()
        log.commit(Outcome([]), [log.mark(summary, _NAME, encoding, [])])
        Trainer(engine, run, run, config, first_model=partial(_write_state, memory, config, encoding, run)).catch_up()


def _write_state(memory: Memory, config: Config, encoding: Encoding, run: Tables) -> CopiedModel:
    (label,) = (variant.label for variant in config.variants())
    items, shared = memory.items[: len(memory.item_rows)], memory.shared.tobytes()
    plan = Plan.of(config, encoding, Segment(0, 0, 0, 1.0, 1.0))
    worker = Worker(
        plan, memory.known_items(), [0], saved={label: Saved(np.arange(len(items)), items.tobytes(), shared)}
    )
    rows = worker.rows_of(pa.array(memory.user_rows, pa.string()))
    (learner,) = worker.learners
    learner.users[rows] = memory.users[VISITOR_ROW + 1 :][: len(rows)]
    for tally in USER_TALLIES:  # They count what a job has evaluated.
        learner.users[tally] = 0.0
    worker.user_seen_in[rows] = 0

    tables = {
        "user_state": (user_rows(worker), USER_STATE),
        "item_state": (item_rows(worker, np.zeros(len(items), np.int64), since=0), ITEM_STATE),
    }
    for name, (batches, schema) in tables.items():
        run.overwrite(name, pa.Table.from_batches([restamped(batch, COPIED) for batch in batches], schema))
    retired_updates = int(memory.shared["updates"][0] - items["updates"].sum())
    return CopiedModel({label: shared}, retired_updates, {})
