"""Comparing the models of runs."""

from collections import Counter

import pandas as pd

import banditlib
from banditlib.core.notices import Notice
from banditlib.evaluation.findings import subject_of
from banditlib.store.snapshot import open_snapshot

CANDIDATES = [*(f"item-{number}" for number in range(14)), "spam"]
USERS = ["user-1", "user-2", "user-17", "bot", "nobody"]


def scores(model):
    decisions = [model.rank(user, CANDIDATES, len(CANDIDATES)) for user in USERS]
    return [dict(zip(decision.items, decision.scores, strict=True)) for decision in decisions]


def served(run, policy, **options):
    return scores(banditlib.load_model(run, policy, exploration=0, **options))


def state(run):
    """Every current record of the learners, and the shared ones."""
    snapshot = open_snapshot(run)
    found = {}
    for kind in ("user", "item"):
        columns = ["policy", f"{kind}_id", "state"] + ["features"] * (kind == "item")
        rows = [row for batch in snapshot.current(f"{kind}_state", columns) for row in batch.to_pylist()]
        found |= {(kind, row["policy"], row[f"{kind}_id"]): row["state"] for row in rows if row.get("features", True)}
    markers = snapshot.read("progress", ["segment", "shared_state"]).sort_by("segment")
    found |= {("shared", one["policy"], ""): one["state"] for one in markers["shared_state"][-1].as_py()}
    return {key: record for key, record in found.items() if snapshot.settings["policies"][key[1]]["type"] != "fixed"}


def write_items(file, prices):
    pd.DataFrame({"item_id": [f"item-{n}" for n in range(len(prices))], "price": prices}).to_csv(file, index=False)


def notices(run):
    counts = Counter()
    for notice in (Notice(**stored) for stored in run.progress["notices"].explode().dropna()):
        counts[notice.code, subject_of(notice)] += notice.events
    return dict(counts)
