import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest

from banditlib.engines.spark.tables import latest_frame
from banditlib.store import latest
from banditlib.store.local import LocalTables
from banditlib.store.snapshot import open_table


def commits():
    rng = np.random.default_rng(0)
    for segment in rng.permutation(np.arange(-1, 6)).tolist():
        users = rng.permutation(300)[: rng.integers(1, 200)].tolist()
        rows = [
            {"segment": segment, "policy": policy, "user_id": f"u{user}", "bucket": user % 64, "value": rng.random()}
            for user in users
            for policy in ("a", "b")
        ]
        yield pa.Table.from_pylist(rows)


ROWS = pa.concat_tables(commits())


def by_dictionary(last_segment=99):
    rows = [row for row in ROWS.sort_by("segment").to_pylist() if row["segment"] <= last_segment]
    return sorted({(row["policy"], row["user_id"]): row["value"] for row in rows}.values())


def test_rows_in_memory():
    assert sorted(latest.latest_rows(ROWS, "user_id")["value"].to_pylist()) == by_dictionary()
    assert len(latest.latest_rows(ROWS[:0], "user_id")) == 0


@pytest.mark.parametrize("keys_at_once", [10**6, 300])
def test_rows_in_files_up_to_a_segment(tmp_path, monkeypatch, keys_at_once):
    monkeypatch.setattr(latest, "_KEYS_AT_ONCE", keys_at_once)
    monkeypatch.setattr(latest, "_BATCH_ROWS", 50)
    for first in range(0, len(ROWS), 333):
        LocalTables(str(tmp_path)).append("user_state", ROWS[first : first + 333])
    table = open_table(str(tmp_path), "user_state")
    batches = latest.scan_latest(table, "user_id", ["value"], pc.field("segment") <= 3)
    assert sorted(value for batch in batches for value in batch["value"].to_pylist()) == by_dictionary(3)


def test_rows_on_executors(spark):
    assert (
        sorted(row.value for row in latest_frame(spark.createDataFrame(ROWS), "user_id").collect()) == by_dictionary()
    )
