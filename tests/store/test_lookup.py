import tempfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from banditlib.compiled.hashes import short_keys
from banditlib.store import lookup, staging
from banditlib.store.local import LocalTables
from banditlib.store.storage import Disk

SIZES = {"wide": 800, "narrow": 48}
WANTED = pa.array(["nobody", "it's", *(f"user-{n}" for n in range(0, 3_000, 7))])


def commit(segment, users):
    rng, ids = np.random.default_rng(segment + 1), ["it's", *(f"user-{n}" for n in users)]
    rows = [(policy, id_, rng.bytes(size)) for id_ in ids for policy, size in SIZES.items()]
    columns = dict(zip(("policy", "user_id", "state"), zip(*rows, strict=True), strict=True))
    return pa.table({"segment": [segment] * len(rows), "theta": [[1.0]] * len(rows)} | columns)


COMMITS = [commit(1, range(500, 1_000)), commit(-1, range(2_000)), commit(0, range(900, 1_100))]


def found(files, ids=WANTED):
    with tempfile.TemporaryDirectory() as indexes:
        stored = lookup.StateFiles(Disk(), list(map(str, files)), "user_id", SIZES, indexes)
        rows = [row for batch in stored.find(ids) for row in batch.to_pylist()]
        assert rows == [row for batch in stored.find(ids) for row in batch.to_pylist()]  # Now from the indexes.
    return sorted((row["policy"], row["user_id"], row["state"]) for row in rows)


def by_reading_everything():
    rows = pa.concat_tables(COMMITS).sort_by("segment").to_pylist()
    current = {(row["policy"], row["user_id"]): row["state"] for row in rows}
    return sorted((*key, state) for key, state in current.items() if key[1] in set(WANTED.to_pylist()))


@pytest.mark.parametrize("dense_span", [0, 1e9], ids=["one by one", "together"])
def test_what_a_job_writes_is_read_in_place_also_once_its_files_are_merged(tmp_path, monkeypatch, dense_span):
    monkeypatch.setattr(lookup, "_DENSE_SPAN", dense_span)
    tables = LocalTables(str(tmp_path))
    tables.uncompressed.add("user_state")
    monkeypatch.setattr(staging, "_ROW_GROUP_BYTES", 500_000)
    tables.append("user_state", COMMITS[1])
    tables.append("user_state", pa.concat_tables(COMMITS[::2]))
    assert max(pq.read_metadata(file).num_row_groups for file in tables.files("user_state")) > 2
    monkeypatch.delattr(lookup.StateFiles, "_states_by_row_group")
    assert found(tables.files("user_state")) == by_reading_everything()
    tables.merge_small_files("user_state")
    (merged,) = tables.files("user_state")
    assert found([merged]) == by_reading_everything()


@pytest.mark.parametrize(
    "layout",
    [
        {},
        {"compression": "none"},
        {"compression": "none", "use_dictionary": False, "row_group_size": 700},
        {"compression": "none", "use_dictionary": False, "write_statistics": False},
        {"compression": "none", "use_dictionary": False, "write_statistics": False, "max_rows_per_page": 900},
        {"compression": "none", "use_dictionary": False, "write_statistics": False, "data_page_version": "2.0"},
        {"compression": "none", "use_dictionary": False, "column_encoding": {"state": "DELTA_LENGTH_BYTE_ARRAY"}},
    ],
)
def test_any_other_writers_layout_gives_the_same_records(tmp_path, layout):
    for number, table in enumerate([*COMMITS, COMMITS[0][:0]]):
        pq.write_table(table, tmp_path / f"{number}.parquet", **layout)
    assert found(tmp_path.iterdir()) == by_reading_everything()
    assert found(tmp_path.iterdir(), pa.array([], pa.string())) == []


def test_ids_that_share_a_key_are_told_apart(tmp_path, monkeypatch):
    wide_keys = lookup.wide_keys
    monkeypatch.setattr(lookup, "wide_keys", lambda *texts: (wide_keys(*texts)[0] % 50, wide_keys(*texts)[1]))
    pq.write_table(pa.concat_tables(COMMITS), tmp_path / "all.parquet")
    assert found(tmp_path.iterdir()) == by_reading_everything()


def test_ids_are_found_by_their_short_keys(tmp_path):
    files = [str(tmp_path / f"{number}.parquet") for number in range(len(COMMITS))]
    for file, rows in zip(files, COMMITS, strict=True):
        pq.write_table(rows, file, row_group_size=300)

    rows = lookup.StateFiles(Disk(), files, "user_id", SIZES, str(tmp_path)).found_by_keys(short_keys(WANTED))

    assert sorted((row["policy"], row["user_id"], row["state"]) for row in rows.to_pylist()) == by_reading_everything()
