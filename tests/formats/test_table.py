import csv
import gzip
import io
import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from banditlib import BanditError
from banditlib.config import load_config
from banditlib.core.encoding import Categorical, Encoding
from banditlib.core.events import ANONYMOUS
from banditlib.core.notices import Code, Notice
from banditlib.formats.checksum import events_checksum
from banditlib.formats.records import Reject
from banditlib.formats.table import order, text
from banditlib.formats.table.columns import Raw, log_columns
from banditlib.formats.table.files import read_text
from banditlib.formats.table.settings import TableSettings
from banditlib.formats.table.values import NO_TIME, as_id_lists, as_times
from banditlib.serving.features import Features
from tests.formats.local_table import read_log

FEATURES = {"table": {"user_features": ["age", "device"]}}
HEADER = "timestamp,user_id,item_id,reward,propensity,candidates\n"
NOON = 1_709_294_400_000_000


def clicks(count=200):
    random = np.random.default_rng(1)
    pools = [random.permutation(list("abcde"))[: random.integers(2, 6)] for _ in range(count)]
    columns = {
        "timestamp": pd.date_range("2024-03-01 12:00", periods=count, freq="min"),
        "user_id": random.choice(["007", "7", "Zoë", "Na2"], count).tolist(),
        "item_id": [str(random.choice(pool)) for pool in pools],
        "reward": random.integers(0, 2, count),
        "propensity": random.choice([0.125, 0.25, 0.5], count),
        "candidates": ["|".join(pool) for pool in pools],
        "age": random.integers(36, 160, count) / 2,
        "device": random.choice(["phone", "desk top", "tv"], count).tolist(),
    }
    return pd.DataFrame(columns)


@pytest.fixture
def read(tmp_path):
    def read(content, name="log.csv", items=None, **table):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_log([tmp_path / name], load_config({"table": table}), items)

    return read


def pools(events):
    ids = np.array(events.item_ids.to_pylist())[events.pool_items].tolist()
    return [ids[events.pool_offsets[pool] : events.pool_offsets[pool + 1]] for pool in events.pool]


def shown(events):
    return [pool[place] for pool, place in zip(pools(events), events.shown, strict=True)]


def users(events):
    return events.user_ids.take(events.user).to_pylist()


def as_csv(rows, **options):
    return rows.to_csv(index=False, **options)


def as_json(rows, **options):
    return rows.to_json(orient="records", lines=True, **{"date_format": "iso"} | options)


def as_parquet(rows):
    return rows.to_parquet()


def with_lists(rows, spell=list):
    return rows.assign(candidates=rows["candidates"].str.split("|").map(spell))


def test_events_hold_what_the_file_says(read):
    rows = clicks()
    log = read(as_csv(rows), user_features=["age", "device"])
    events = log.events
    assert events.time.tolist() == (rows["timestamp"].astype("int64") // 1_000).tolist()
    assert (users(events), shown(events)) == (rows["user_id"].tolist(), rows["item_id"].tolist())
    assert (events.reward.tolist(), events.propensity.tolist()) == (
        rows["reward"].tolist(),
        rows["propensity"].tolist(),
    )
    assert pools(events) == [sorted(pool.split("|")) for pool in rows["candidates"]]
    age = (rows["age"] - rows["age"].mean()) / rows["age"].std(ddof=0)
    expected = np.column_stack([np.ones(len(rows)), age, pd.get_dummies(rows["device"])])
    assert events.context.dtype == np.float32
    np.testing.assert_allclose(events.context, expected, atol=1e-6)
    assert log.items.features.tolist() == [[1.0]] * 5
    assert (log.rejects, log.notices) == ([], [])


SPELLINGS = {
    "semicolons.csv": lambda rows: as_csv(rows, sep=";", decimal=","),
    "tabs.tsv": lambda rows: as_csv(rows, sep="\t"),
    "bars.csv": lambda rows: as_csv(rows, sep="|"),
    "windows.csv": lambda rows: "\ufeff" + as_csv(rows, lineterminator="\r\n"),
    "old-mac.csv": lambda rows: as_csv(rows, lineterminator="\r").rstrip(),
    "header.csv": lambda rows: as_csv(rows.rename(columns=lambda name: f" {name.replace('_', ' ').title()}")),
    "titled.csv": lambda rows: "Clicks, March\n\n" + as_csv(rows),
    "empty-rows.csv": lambda rows: as_csv(rows).replace("\n", "\n\n,,,,,,,\n  \n,,\n"),
    "quoted.csv": lambda rows: as_csv(rows, quoting=csv.QUOTE_ALL),
    "padded.csv": lambda rows: as_csv(rows, quoting=csv.QUOTE_ALL).replace(",", ", "),
    "notes.csv": lambda rows: as_csv(rows.assign(note='two\n"lines"')),
    "indexed.csv": lambda rows: rows.to_csv(),
    "booleans.csv": lambda rows: as_csv(rows.astype({"reward": bool})),
    "seconds.csv": lambda rows: as_csv(rows.assign(timestamp=rows["timestamp"].astype("int64") // 10**9)),
    "zoned.csv": lambda rows: as_csv(
        rows.assign(timestamp=rows["timestamp"].dt.tz_localize("UTC").dt.tz_convert("CET"))
    ),
    "shuffled.csv": lambda rows: as_csv(rows.sample(frac=1, random_state=0)),
    "printed-lists.csv": lambda rows: as_csv(with_lists(rows)),
    "packed.csv.gz": lambda rows: gzip.compress(as_csv(rows).encode()),
    "lists.jsonl": lambda rows: as_json(with_lists(rows)),
    "milliseconds.json": lambda rows: as_json(rows.astype({"reward": bool}), date_format="epoch"),
    "mixed-types.jsonl": lambda rows: as_json(with_lists(rows)).replace('"reward":1', '"reward":"1"', 3),
    "windows.jsonl": lambda rows: "\ufeff" + as_json(rows).replace("\n", "\r\n\r\n"),
    "typed.parquet": lambda rows: as_parquet(with_lists(rows).astype({"device": "category", "reward": bool})),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_every_spelling_gives_the_clean_events(read, name):
    log = read(SPELLINGS[name](clicks()), name, **FEATURES["table"])
    assert log.rejects == []
    assert events_checksum(log.events) == events_checksum(read_log([clicks()], load_config(FEATURES)).events)


def test_settings_settle_what_a_file_cannot(read):
    rows = clicks().rename(columns={"timestamp": "when", "reward": "geklickt"})
    content = as_csv(rows, sep="~", decimal=",", date_format="%d.%m.%Y %H:%M").replace("|", "+").encode("cp1252")
    settings = {"delimiter": "~", "decimal": ",", "encoding": "cp1252", "list_separator": "+"}
    log = read(content, timestamp="when", reward="geklickt", time_format="%d.%m.%Y %H:%M", **settings)
    assert events_checksum(log.events) == events_checksum(read_log([clicks()], load_config()).events)


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        ("01/02/2024,u,a,1,0.5,a|b", "table.time_format"),
        ("now,u,a,1,0.5,a|b", "timestamp"),
        ("1e300,u,a,1,0.5,a|b", "timestamp"),
        ("2,u,NULL,1,0.5,a|b", "item_id is missing"),
        ("2,1.23457E+11,a,1,0.5,a|b", "user_id was rounded"),
        ("2,u,,1,0.5,a|b", "item_id is missing"),
        ("2,u,a,,0.5,a|b", "reward is missing"),
        ("2,u,a,nan,0.5,a|b", "reward is not a finite number"),
        ("2,u,a,1e13,0.5,a|b", "reward is beyond"),
        ('2,u,a,"1,2,3",0.5,a|b', "reward is not a finite number"),
        ("2,u,a,1,0,a|b", "outside (0, 1]"),
        ("2,u,a,1,1.01,a|b", "outside (0, 1]"),
        ("2,u,a,1,1e-200,a|b", "below"),
        ("2,u,a,1,,a|b", "propensity is missing"),
        ("2,u,a,1,0.5,", "candidates are missing"),
        ("2,u,a,1,0.5,[a ... z]", "not a list"),
        ("2,u,a,1,0.5,a||b", "has no id"),
        ("2,u,a,1,0.5,a|b|a", "twice"),
        ("2,u,c,1,0.5,a|b", "not among its candidates"),
        ("2,u,a,1,0.5,a/b", "table.list_separator"),
        ("2,u,a,1,0.5", "fewer fields"),
        pytest.param("2,u,0,1,0.5," + "|".join(map(str, range(100_001))), "more than 100,000", id="huge pool"),
    ],
)
def test_a_bad_row_is_rejected_with_its_line_and_reason(read, row, reason):
    log = read(f"{HEADER}1,u,a,0,1,a\n\n{row}\n3,u,b,1,0.5,a|b\n")
    (reject,) = log.rejects
    assert (reject.line, reject.text) == (4, row[:2_000])
    assert reason in reject.reason
    assert (pools(log.events), log.items.ids.to_pylist()) == ([["a"], ["a", "b"]], ["a", "b"])


def test_bad_json_lines_are_rejected_one_by_one(read):
    good = '{"timestamp": 1, "item_id": "a", "reward": 1}'
    log = read("\n".join(["oops", good, "", good + good, "[1]", good[:-1], '{"timestamp": 2}', good]), "log.jsonl")
    assert ([reject.line for reject in log.rejects], len(log.events)) == ([1, 4, 5, 6, 7], 2)


@pytest.mark.parametrize("ids", [[2**64 + 1, 2**64 + 2], [1, "01"], ["2024-01-01", "2024-01-01T00:00:00"]])
def test_json_ids_keep_their_spelling(read, ids):
    lines = [json.dumps({"timestamp": 1, "item_id": id_, "reward": 0, "candidates": ids}) for id_ in ids]
    assert shown(read("\n".join(lines), "log.jsonl").events) == list(map(str, ids))


def test_a_dataframes_gaps_and_mixed_types_keep_the_ids():
    rows = pd.DataFrame({"user_id": [7, None, 8], "item_id": [1, "b", 2.0], "reward": 1})
    log = read_log([rows.set_index(pd.Index([1, 2, 3], name="timestamp"))], load_config())
    assert (users(log.events), shown(log.events), [reject.line for reject in log.rejects]) == (
        ["7", ANONYMOUS, "8"],
        ["1", "b", "2"],
        [],
    )


@pytest.mark.parametrize(
    ("content", "name", "settings", "message"),
    [
        ("time,item_id,click\n1,a,1\n", "a.csv", {}, r"no column 'timestamp'.*found are 'time', 'item_id', 'click'$"),
        ("x;y;z\n1;a;1\n", "a.csv", {}, "found are 'x', 'y', 'z'$"),
        (HEADER, "a.csv", {"propensity": "p"}, r"no column 'p' \(table.propensity"),
        (HEADER, "a.csv", {"user_features": "age"}, r"no column 'age' \(table.user_features"),
        ("timestamp item_id reward\n", "a.csv", {}, "table.delimiter"),
        ("timestamp,item_id,Reward,REWARD\n", "a.csv", {}, "2 columns that could be 'reward'"),
        ("timestamp;item_id;reward\n1;a;1,234\n", "a.csv", {}, "line 2 has the number 1,234.*table.decimal"),
        ("timestamp;item_id;reward\n1;a;950\n1;a;1.234\n", "a.csv", {}, "line 3 has the number 1.234 in 'reward'"),
        ("timestamp,item_id,reward\n45352.5,a,1\n", "a.csv", {}, 'table.time_format to "s" or "excel"'),
        (HEADER + '1,u,a,1,1,"a\nb\n', "a.csv", {}, "line 2 opens a quote"),
        (HEADER.encode("utf-16"), "a.csv", {}, "not utf-8 text.*table.encoding"),
        (gzip.compress(HEADER.encode(), mtime=0)[:-9], "a.csv.gz", {}, "cut short"),
        ('[{"timestamp": 1}', "a.json", {}, "starts as one JSON array"),
        ("PAR1", "a.parquet", {}, "as Parquet"),
        (HEADER + "1,u,a,1,1,a\n", "a.csv", {"categorical": "zip"}, "'zip' is not one of the"),
        (HEADER + "1,u,a,1,1,[a]\n", "a.csv", {"user_features": "candidates"}, "holds lists"),
        (HEADER, "a.csv", {"user_features": "reward"}, "cannot be a user feature"),
        (HEADER, "a.csv", {"encoding": "klingon"}, "unknown text encoding"),
        (HEADER, "a.csv", {"time_format": "iso"}, "table.time_format: expected"),
        (HEADER + "1,u,a,1,1,a\n", "a.csv", {"time_format": "%Q"}, "table.time_format: "),
        (HEADER, "a.csv", {"delimeter": ";"}, "did you mean 'delimiter'"),
    ],
)
def test_a_file_that_cannot_be_read_names_the_cause(read, content, name, settings, message):
    with pytest.raises(BanditError, match=message):
        read(content, name, **settings)


def test_a_column_of_the_wrong_type_is_named(tmp_path):
    pq.write_table(pa.table({"timestamp": [1], "item_id": [{"a": 1}], "reward": [1]}), tmp_path / "a.parquet")
    with pytest.raises(BanditError, match="cannot read item_id from a column of type struct"):
        read_log([tmp_path / "a.parquet"], load_config())


def test_a_line_over_the_limit_is_an_error(monkeypatch):
    monkeypatch.setattr(text, "MAX_LINE_CHARACTERS", 20)
    with pytest.raises(BanditError, match="line 2 is longer"):
        list(text.text_blocks(io.BytesIO(b"a\n" + b"b" * 21), "log", "utf-8", 5))


@given(
    st.lists(st.lists(st.text('a1,"\n', min_size=1, max_size=4), min_size=2, max_size=4), max_size=8),
    st.integers(1, 60),
)
def test_rows_and_their_lines_do_not_depend_on_the_blocks(rows, block_size):
    content, expected = io.StringIO(), []
    content.write("timestamp,item_id,reward\n")
    for row in rows:
        row[0] = "a" + row[0] + "a"
        expected.append((content.getvalue().count("\n") + 1, row[0] if len(row) == 3 else None))
        csv.writer(content, lineterminator="\n").writerow(row)
    found, settings, stream = [], TableSettings(), io.BytesIO(content.getvalue().encode())
    for record in read_text(stream, "log", "log", log_columns(settings), settings, block_size):
        if isinstance(record, Raw):
            found += zip(record.lines.tolist(), record.columns["timestamp"].to_pylist(), strict=True)
        elif isinstance(record, Reject):
            found.append((record.line, None))
    assert sorted(found) == expected


def test_times_in_any_usual_spelling_agree():
    spellings = [
        "2024-03-01T13:00:00+01:00",
        "2024-03-01 12:00",
        "2024-03-01T12:00:00.000000001Z",
        "2024/03/01 12:00:00",
    ]
    spellings += ["2024-03-01 12:00:00 UTC", "1709294400", "1709294400.0", "1709294400000", f"{NOON}", f"{NOON}999"]
    assert as_times(pa.array([*spellings, "2024-13-01", None]), None).tolist() == [NOON] * 10 + [NO_TIME] * 2
    assert as_times(pa.array([45352.5]), "excel").tolist() == [NOON]
    assert as_times(pa.array([5]), "ms").tolist() == [5_000]


@pytest.mark.parametrize("spelling", ["1|b", "1;b", "1, b", "1 b", '[1, "b"]', "['1', 'b']", "['1' 'b']", "{1,b}"])
def test_candidates_in_any_usual_spelling_agree(spelling):
    assert as_id_lists(pa.array([spelling, None]), None).to_pylist() == [["1", "b"], None]


def test_ties_keep_the_order_of_files_and_rows(tmp_path):
    (tmp_path / "a.csv").write_text("timestamp,item_id,reward\n2,z,0\n1,y,0\n2,x,0\n")
    (tmp_path / "b.csv").write_text("timestamp,item_id,reward\n2,b,0\n1,a,0\n")
    assert shown(read_log([tmp_path / "b.csv", tmp_path / "a.csv"], load_config()).events) == list("yazxb")


@given(
    st.lists(st.tuples(st.integers(0, 2), st.sampled_from("aé"), st.integers(1, 3)), min_size=1, unique=True), st.data()
)
def test_a_row_goes_to_the_range_after_the_splits_that_it_has_reached(keys, data):
    splits = sorted(data.draw(st.sets(st.sampled_from(keys))))
    rows = pa.table(list(zip(*keys, strict=True)), names=["time", "file", "line"])
    for name in ("event_key", "id_order"):
        rows = rows.append_column(name, pa.nulls(len(keys), pa.int64()))
    full_splits = [(time, -1, file, line) for time, file, line in splits]
    assert order.range_numbers(rows, full_splits).tolist() == [sum(key >= split for split in splits) for key in keys]


def test_only_files_that_overlap_share_a_segment():
    times = {"a": (20, 30), "b": (5, 6), "c": (0, 10), "d": (10, 12), "e": (8, 9)}
    surveys = {name: order.Survey(first_time=first, last_time=last) for name, (first, last) in times.items()}
    assert order.group_by_time(surveys) == [["b", "c", "e"], ["d"], ["a"]]


def test_the_barest_log_has_one_user_one_pool_and_says_what_was_assumed(read):
    log = read("timestamp,item_id,reward\n1,b,-2.5\n2,a,0\n3,b,1\n")
    assert (log.events.pool_offsets.tolist(), log.events.propensity.tolist()) == ([0, 2], [0.5] * 3)
    assert (users(log.events), log.events.context.tolist()) == (["0"] * 3, [[1.0]] * 3)
    assert [(notice.code, notice.events) for notice in log.notices] == [
        (Code.ONE_USER, 3),
        (Code.UNIFORM_ASSUMED, 3),
    ]


def test_users_without_ids_are_clustered_by_their_features(read):
    log = read(as_csv(clicks()), user_id="", user_features="device")
    assert len(log.encoding.centres) == len(set(zip(users(log.events), clicks()["device"], strict=True))) == 3


def test_files_must_agree_on_having_user_ids():
    with pytest.raises(BanditError, match="column of user ids"):
        read_log([clicks(), clicks().drop(columns="user_id")], load_config())


def test_features_are_fitted_on_the_start_of_the_log(monkeypatch):
    monkeypatch.setattr(order, "FIT_EVENTS", 300)
    rows = clicks(2_000).assign(propensity=1.0)
    rows.loc[300:, "device"] = "watch"
    log = read_log([rows[::-1]], load_config(FEATURES))
    age, device = log.encoding.user_columns
    assert (age.mean, device.categories) == (rows["age"][:300].mean(), ("desk top", "phone", "tv"))
    assert log.notices == [Notice(Code.RARE_CATEGORY, "device", 1_700)]


def test_missing_features_are_noticed_and_bad_ones_rejected(read):
    values = ["1", "3", "", "N/A", "12%", "1e16", "1", "3"]
    log = read(
        "timestamp,item_id,reward,user_id,propensity,x\n" + "".join(f"1,a,0,u,1,{x}\n" for x in values),
        user_features="x",
    )
    assert log.events.context[:, 1].tolist() == [-1, 1, 0, 0, -1, 1]
    assert [(reject.line, reject.detail) for reject in log.rejects] == [(6, "12%"), (7, "1e16")]
    assert log.notices == [Notice(Code.MISSING_FEATURE, "x", 2)]


def test_numbers_with_units_are_not_taken_for_categories_unless_the_settings_say_so(read):
    content = "timestamp,item_id,reward,x\n1,a,0,$5\n1,a,0,$6\n1,a,0,$6\n"
    assert len(read(content, user_features="x").rejects) == 3
    log = read(content, user_features="x", categorical="x", max_categories=1)
    assert log.encoding.user_columns == (Categorical(name="x", categories=("$6",)),)


def test_categories_that_read_the_same_are_one_and_near_misses_are_noticed():
    rows = clicks(5).assign(device=["é tv", "e\u0301\xa0tv ", "phone", "Phone.", "phone"])
    log = read_log([rows], load_config(FEATURES))
    assert log.encoding.user_columns[1].categories == ("Phone.", "phone", "é tv")
    assert log.notices == [Notice.of(Code.ALIKE_CATEGORIES, "device", 2, first="Phone.", second="phone")]


def test_features_wider_than_the_limit_are_refused(read):
    content = "timestamp,item_id,reward,x\n" + "".join(f"1,a,0,c{number}\n" for number in range(1024))
    with pytest.raises(BanditError, match="1,025 columns, over the limit of 1,024"):
        read(content, user_features="x", max_categories=2000)


def test_one_user_is_encoded_as_in_the_log():
    rows = clicks()
    log = read_log([rows], load_config(FEATURES))
    features = Features.of(Encoding.model_validate_json(log.encoding.model_dump_json()))
    assert np.array_equal([features.encode(row)[0] for row in rows[:9].to_dict("records")], log.events.context[:9])
    assert features.encode({"Device": "tv"})[0].tolist() == [1, 0, 0, 0, 1]
    with pytest.raises(BanditError, match="'age' is not a number"):
        features.encode({"age": "old"})


def test_the_items_table_gives_features_and_the_pool(read, tmp_path):
    (tmp_path / "items.csv").write_text(",Item ID,price.eur,kind\n0,c,30,toy\n1,a,10,book\n2,a,10,book\n")
    log = read("timestamp,user_id,item_id,reward\n1,u,a,1\n2,u,b,0\n", items=tmp_path / "items.csv")
    assert pools(log.events) == [["a", "b", "c"]] * 2
    assert log.items.features.tolist() == [[1, 1, 0, -1], [1, 0, 0, 0], [1, 0, 1, 1]]
    assert Notice(Code.UNLISTED_ITEM, "b", 1) in log.notices


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("item_id,x\na,1\na,2\n", "lists the item 'a' twice"),
        ("item_id,x\na,1\nb,2\nc,cheap\n", "item 'c' the feature 'x' is not a number"),
        ("item_id,x\na,1\n,2\n", "line 3 the item_id is missing"),
        ("item_id,x\n", "holds no items"),
        ("sku,x\na,1\n", "found are 'sku', 'x'"),
    ],
)
def test_a_fault_in_the_items_table_is_an_error(read, tmp_path, content, message):
    (tmp_path / "items.csv").write_text(content)
    with pytest.raises(BanditError, match=message):
        read(as_csv(clicks()), items=tmp_path / "items.csv")


@pytest.mark.parametrize(
    ("stamps", "time_format", "microseconds"),
    [
        (["1700000000.25", "1700000001"], None, [1700000000250000, 1700000001000000]),
        (["1700000000.5", "1700000001000000999"], None, [1700000000500000, 1700000001000000]),
        (["20231114221320.5"], "%Y%m%d%H%M%S.%f", [1700000000500000]),
    ],
)
def test_json_times_with_a_fraction_are_exact(read, stamps, time_format, microseconds):
    lines = [f'{{"timestamp": {stamp}, "item_id": "a", "reward": 1}}' for stamp in stamps]
    assert read("\n".join(lines), "log.jsonl", time_format=time_format).events.time.tolist() == microseconds
