"""An in-process run whose commits are written as Delta tables without Spark, one table at a time if need be."""

import json
from datetime import UTC, datetime

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from deltalake import DeltaTable, write_deltalake

from banditlib.core.events import Items
from banditlib.core.markers import FORMAT_VERSION
from banditlib.store.schemas import ITEM_STATE, PROGRESS, USER_STATE
from banditlib.store.snapshot import open_table
from banditlib.store.state_rows import item_rows, user_rows
from banditlib.training.checks import run_settings
from tests.policies.harness import scores_of, start, world
from tests.worlds import FEATURES, ids

ITEM_IDS = ids(12).to_pylist()
UNSEEN_ITEM = "12"
CENTRES = np.random.default_rng(0).random((5, FEATURES))
LISTED = {"dialect": "R6A", "centres": CENTRES.tolist(), "user_features": FEATURES, "item_features": FEATURES}
CONTEXT = [1.0, 0.1, 0.4, 0.2, 0.05, 0.25]


class StoredRun:
    def __init__(self, path, name="hlinucb", settings=None, encoding=LISTED, **config):
        known, _ = world(0)
        # The learner holds one more item, which no event mentions and so no table does.
        items = Items(ids(13), np.vstack([known.features, np.eye(1, FEATURES)]))
        self.path, self.local, self.segment, self._encoding = path, start(name, items, settings, **config), -1, encoding

    def learn(self, **sizes):
        """Learn a segment, and return the rows of its commit by table, in the order of writing."""
        self.segment += 1
        self.local.feed(world(self.segment, first_day=20 * self.segment, **sizes)[1])
        worker = self.local.worker
        users = pa.Table.from_batches(user_rows(worker), USER_STATE)
        return {
            "user_state": users.filter(pc.field("segment") == self.segment),
            "item_state": pa.Table.from_batches(item_rows(worker, np.array([0] * 12 + [-1]), self.segment), ITEM_STATE),
            "metrics": self.local.metrics.filter(pc.field("segment") == self.segment),
            "progress": self.marker(),
        }

    def marker(self, **columns):
        worker = self.local.worker
        row = {
            "segment": self.segment,
            "format_version": FORMAT_VERSION,
            "name": "a segment",
            **dict.fromkeys(("events", "rejected", "logged_reward", "checksum"), 0),
            "notices": [],
            "encoding": None if self.segment else json.dumps(self._encoding),
            "settings": json.dumps(run_settings(worker.plan.config)),
            "shared_state": [(learner.label, learner.shared.records.tobytes()) for learner in worker.learners],
            "committed_at": datetime.now(UTC),
        }
        return pa.Table.from_pylist([row | columns], PROGRESS)

    def write(self, tables):
        for name, rows in tables.items():
            write_deltalake(self.path / name, rows, mode="append")

    def commit(self, **sizes):
        self.write(self.learn(**sizes))
        return self

    def compact_and_vacuum(self):
        for name, key in (("user_state", "user_id"), ("item_state", "item_id")):
            rows = open_table(str(self.path), name).to_table().sort_by("segment")
            latest = list({id_: row for row, id_ in enumerate(rows[key].to_pylist())}.values())
            write_deltalake(self.path / name, rows.take(latest), mode="overwrite")
            DeltaTable(self.path / name).vacuum(retention_hours=0, dry_run=False, enforce_retention_duration=False)

    def scores(self, user, candidates=ITEM_IDS, context=CONTEXT, key=0):
        """What the learner would score now, by item id."""
        self.local.worker.rows_of(pa.array([user]))
        now = datetime.now(UTC).timestamp() * 1e6
        scores, _ = scores_of(self.local, user, list(map(int, candidates)), context, now, key)
        return dict(zip(candidates, scores.tolist(), strict=True))


def served(model, user, candidates=ITEM_IDS, features=CONTEXT):
    decision = model.rank(user, candidates, len(candidates), features=features)
    return dict(zip(decision.items, decision.scores, strict=True))
