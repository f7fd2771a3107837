"""Our reader of a table's log, against `deltalake`'s."""

import pyarrow as pa
import pyarrow.compute as pc
import pytest
from deltalake import write_deltalake

from banditlib import BanditError
from banditlib.store.local import LocalTables
from banditlib.store.log_reader import read_table
from banditlib.store.snapshot import open_local_table, open_table
from tests.releases.archives import unpacked


def assert_read_alike(path):
    ours, theirs = read_table(str(path)), open_local_table(str(path))
    assert ours.schema == theirs.schema
    assert sorted(ours.files) == sorted(theirs.files)
    late = pc.field("segment") >= 1
    assert {file.path for file in ours.get_fragments(late)} >= {file.path for file in theirs.get_fragments(late)}
    assert ours.count_rows(filter=late) == theirs.count_rows(filter=late)


def test_a_table_past_its_checkpoint_with_files_removed_on_both_sides(tmp_path):
    tables = LocalTables(str(tmp_path / "a%20b"))
    path = tmp_path / "a%20b" / "table"
    for number in range(55):
        tables.append("table", pa.table({"segment": [number]}))
        if number == 20:
            tables.merge_small_files("table")
    tables.discard_from("table", 40)
    tables.vacuum("table", 0)
    assert len(list(path.glob("*.parquet"))) == 20
    (path / "_delta_log" / f"{3:020}.json").unlink()  # Delta clears away old commits that a checkpoint covers.

    assert_read_alike(path)
    assert sorted(read_table(str(path)).to_table()["segment"].to_pylist()) == list(range(40))
    assert len(list(read_table(str(path)).get_fragments(pc.field("segment") > 37))) == 2

    (path / "_delta_log" / f"{54:020}.checkpoint.parquet").touch()  # Its writer has only just begun.
    assert open_table(tables.root, "table").count_rows() == 40
    (path / "_delta_log" / f"{54:020}.checkpoint.parquet").unlink()

    (path / "_delta_log" / f"{53:020}.json").unlink()
    with pytest.raises(FileNotFoundError):
        read_table(str(path))


def test_the_tables_that_spark_wrote_for_the_first_release(tmp_path_factory):
    logs = list(unpacked("format-1", tmp_path_factory).glob("live-run/out/*/_delta_log"))
    assert len(logs) > 5
    for log in logs:
        assert_read_alike(log.parent)


def test_a_table_with_other_features_is_left_to_deltalake(tmp_path):
    write_deltalake(tmp_path / "parts", pa.table({"segment": [0, 1], "day": ["a", "b"]}), partition_by="day")
    assert sorted(open_table(str(tmp_path), "parts").to_table()["day"].to_pylist()) == ["a", "b"]
    write_deltalake(tmp_path / "new", pa.table({"segment": [0]}), configuration={"delta.enableDeletionVectors": "true"})
    with pytest.raises(BanditError, match="deletionVectors"):
        open_table(str(tmp_path), "new")
