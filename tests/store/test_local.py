import os
import time
import uuid
from pathlib import Path

import pyarrow as pa
import pytest

from banditlib.store import staging
from banditlib.store.local import LocalTables
from banditlib.store.schemas import MESSAGES

NUMBERS = pa.schema({"segment": pa.int64()})


@pytest.fixture
def tables(tmp_path):
    return LocalTables(str(tmp_path))


def segments(*numbers):
    return pa.table([list(numbers)], schema=NUMBERS)


def held(tables, name="table"):
    return sorted(tables.collect(name, NUMBERS)["segment"].to_pylist())


def test_discarding_keeps_the_other_rows_of_a_file_and_touches_no_other_file(tables):
    tables.append("table", segments(0))
    (untouched,) = tables.files("table")
    tables.append("table", segments(1, 2, 3))
    tables.discard_from("table", 2)
    assert held(tables) == [0, 1]
    assert untouched in tables.files("table")
    assert (tables.count("table"), tables.count("table", 1), tables.count("table", last_segment=0)) == (2, 1, 1)


def test_many_rows_are_spread_over_files(tables, monkeypatch):
    monkeypatch.setattr(staging, "_FILE_ROWS", 4)
    tables.append("table", pa.concat_tables(segments(n, n) for n in range(5)))
    assert (len(tables.files("table")), held(tables)) == (3, sorted([*range(5)] * 2))


def test_old_messages_go_by_the_microsecond(tables):
    rows = [{"segment": segment, "time": time} for segment in (0, 1) for time in (1_000_400, 1_000_500, 1_000_600)]
    tables.append("messages", pa.Table.from_pylist(rows, MESSAGES))
    tables.discard_until("messages", 1_000_500, before_segment=1)
    assert held(tables, "messages") == [0, 1, 1, 1]


@pytest.mark.parametrize("keep_seconds", [60, 3600])
def test_vacuum_counts_from_when_a_file_was_replaced(tables, keep_seconds):
    tables.append("table", segments(0))
    (replaced,) = map(Path, tables.files("table"))
    stray = replaced.with_name(f"part-{uuid.uuid4()}.parquet")  # Of a killed commit.
    stray.touch()
    for file in (replaced, stray):
        os.utime(file, (0, time.time() - 2 * keep_seconds))
    tables.overwrite("table", segments(1))

    tables.vacuum("table", keep_seconds)
    assert (replaced.exists(), stray.exists()) == (True, False)
    tables.vacuum("table", 0)
    assert (replaced.exists(), held(tables)) == (False, [1])


@pytest.mark.long
def test_spark_reads_a_table_past_its_checkpoint_and_skips_no_file_wrongly(spark, tables):
    for number in range(55):
        tables.append("messages", pa.Table.from_pylist([{"segment": number, "time": 1_000 * number + 500}], MESSAGES))
        if number == 20:
            tables.merge_small_files("messages")
    assert list(Path(tables.root).glob("messages/_delta_log/*.checkpoint.parquet"))
    rows = spark.read.format("delta").load(f"{tables.root}/messages")
    assert rows.where("segment >= 10 and time >= timestamp_micros(30500)").count() == 25
