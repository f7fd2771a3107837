"""A folder of Parquet or a Delta table that has grown gives only what is new."""

import pandas as pd
import pyarrow as pa
import pytest
from deltalake import DeltaTable, write_deltalake

import banditlib
from banditlib.ingestion.surveyor import SourceStudy

CONFIG = {"policies": {"ucb1": {}}, "max_reject_share": 0.1}


def day(number):
    """It has no event ids, and one bad row."""
    times = pd.date_range(f"2024-03-{number:02}", periods=50, freq="min", unit="us")
    rows = pd.DataFrame({"timestamp": times, "user_id": "u", "item_id": list("ab") * 25, "reward": [0.0, 1.0] * 25})
    return rows.assign(reward=rows["reward"].where(rows.index != 7))


def add(kind, folder, name, rows):
    if kind == "delta":
        write_deltalake(folder, pa.Table.from_pandas(rows), mode="append")
    else:
        (folder / f"day={name}").mkdir(parents=True, exist_ok=True)
        rows.to_parquet(folder / f"day={name}" / "part.parquet")


def replay(root, engine="embedded"):
    return banditlib.replay(root / "clicks", root / "run", config=CONFIG, engine=engine)


@pytest.mark.parametrize("kind", ["parquet", "delta"])
def test_each_command_takes_the_new_rows_once(tmp_path, kind):
    for number in (1, 2, 3):
        add(kind, tmp_path / "clicks", number, day(number))
        if kind == "delta" and number > 1:
            DeltaTable(tmp_path / "clicks").optimize.compact()
        replay(tmp_path)
    run = replay(tmp_path)
    assert run.progress[["events", "rejected"]].to_numpy().tolist() == [[49, 1]] * 3
    assert run.events["timestamp"].is_unique


@pytest.mark.parametrize("stray", ["2099-01-01", "1970-01-01"])
def test_a_stray_time_is_rejected_once_and_blocks_nothing(tmp_path, stray):
    for number in (1, 2, 3):
        rows = day(number)
        if number < 3:
            rows.loc[5, "timestamp"] = pd.Timestamp(stray)
        add("delta", tmp_path / "clicks", number, rows)
        run = replay(tmp_path)
    assert run.progress[["events", "rejected"]].to_numpy().tolist() == [[48, 2], [48, 2], [49, 1]]


def test_a_new_file_may_repeat_the_last_rows_and_share_their_time(tmp_path):
    rows = pd.concat([day(number) for number in (1, 2, 3)], ignore_index=True).reset_index(names="event_id")
    rows.loc[50, "timestamp"] = rows.loc[49, "timestamp"]
    for number, part in enumerate((rows[:50], rows[47:100], rows[100:])):
        add("delta", tmp_path / "clicks", number, part.reset_index(drop=True))
        run = replay(tmp_path)
    assert run.progress[["events", "rejected"]].to_numpy().tolist() == [[49, 1], [49, 4], [49, 1]]


def test_a_compaction_alone_adds_nothing(tmp_path):
    for number in (1, 2):
        add("delta", tmp_path / "clicks", number, day(number))
    replay(tmp_path)
    DeltaTable(tmp_path / "clicks").optimize.compact()
    assert replay(tmp_path).progress["events"].tolist() == [98]


@pytest.mark.parametrize("has_digest", [True, False], ids=["this release", "an earlier one"])
@pytest.mark.parametrize(
    "first",
    [day(2), day(2).assign(reward=1.0), day(2)[:-3], pd.concat([day(2), day(2)[:1]]), pd.concat([day(1), day(2)])],
)
def test_earlier_rows_must_be_as_they_were(tmp_path, monkeypatch, has_digest, first):
    add("parquet", tmp_path / "clicks", 2, day(2))
    with monkeypatch.context() as patch:
        if not has_digest:
            stored_form = SourceStudy.stored_form
            blanks = dict.fromkeys(("checksum", "first_time", "last_time"))
            patch.setattr(SourceStudy, "stored_form", lambda *given: stored_form(*given)._replace(**blanks))
        replay(tmp_path)
    add("parquet", tmp_path / "clicks", 2, first)
    add("parquet", tmp_path / "clicks", 3, day(3))
    if first.equals(day(2)):
        assert replay(tmp_path).progress["events"].tolist() == [49, 49]
    else:
        with pytest.raises(banditlib.BanditError, match="differs from the clicks that"):
            replay(tmp_path)


@pytest.mark.long
def test_so_it_is_on_another_file_system(tmp_path, remote):
    for number in (1, 2):
        add("parquet", tmp_path / "clicks", number, day(number))
        totals = banditlib.ingest(f"{remote}/clicks", tmp_path / "log", config=CONFIG)
    assert (totals["events"], totals["rejected"]) == (98, 2)
