"""Values as exports spell them."""

import json
import os
from collections import Counter

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from deltalake import write_deltalake
from hypothesis import given
from hypothesis import strategies as st

import banditlib
from banditlib import BanditError
from banditlib.compiled.hashes import mixed_with_texts
from banditlib.config import load_config
from banditlib.core.encoding import Categorical
from banditlib.core.events import ANONYMOUS
from banditlib.core.notices import Code
from banditlib.core.times import DAY
from banditlib.formats.table.ids import whole_id, whole_ids
from banditlib.formats.table.strays import believable_period
from banditlib.serving.features import Features
from tests.formats.local_table import read_log
from tests.formats.test_table import pools, shown, users

TIMES = pd.to_datetime(["2024-03-01 00:05:07", "2024-03-12 12:30:00", "2024-03-13 23:59:59"])


@pytest.fixture
def read(tmp_path):
    def read(sep=",", table=None, **columns):
        count = len(next(iter(columns.values())))
        plain = {"timestamp": range(count), "user_id": "u", "item_id": "a", "reward": 0}
        pd.DataFrame(plain | columns).to_csv(tmp_path / "log.csv", index=False, sep=sep)
        return read_log([tmp_path / "log.csv"], load_config({"table": table or {}}))

    return read


@pytest.mark.parametrize(
    "pattern",
    [
        "%d/%m/%Y %H:%M:%S",
        "%m/%d/%Y %I:%M:%S %p",
        "%m/%d/%y %H:%M:%S",
        "%d.%m.%Y, %H:%M:%S",
        "%d %b %Y %H:%M:%S",
        "%d-%b-%y %H:%M:%S",
        "%B %d, %Y at %I:%M:%S%p",
        "%a, %d %b %Y %H:%M:%S GMT",
        "%a %b %d %H:%M:%S +0000 %Y",
        "%Y.%m.%d %H:%M:%S",
        "%Y-%m-%d %I:%M:%S %p",
        "%Y-%m-%d %H:%M:%S,000",
        "%Y%m%d%H%M%S",
        "%Y%m%d%H%M%S000",
        "%Y%m%dT%H%M%SZ",
        "%d/%b/%Y:%H:%M:%S +0000",
        "%d%b%Y:%H:%M:%S",
        "%a %b %d %Y %H:%M:%S GMT+0000 (Coordinated Universal Time)",
        "%Y-%m-%d %H:%M:%S +0000 WET",
        "%Y-%m-%dT%H:%M:%S+00:00[Europe/London]",
        "%Y-%m-%d %H.%M.%S",
        "%Y-%m-%d-%H-%M-%S",
    ],
)
def test_dates_that_their_column_settles_need_no_setting(read, pattern):
    assert read(timestamp=TIMES.strftime(pattern)).events.time.tolist() == (TIMES.asi8 // 1_000).tolist()


def test_offsets_and_fractions_of_written_dates_count(read):
    spellings = ["13 Mar 2024 13:00:00.25 +01:00", "Wed Mar 13 2024 17:30:00.25 GMT+0530", "13/03/2024 12:00:00,25"]
    assert set(read(timestamp=spellings).events.time) == {pd.Timestamp("2024-03-13 12:00:00.25").value // 1_000}


@pytest.mark.parametrize(
    ("times", "rejected", "reason"),
    [
        (["01/02/2024", "03/02/2024"], 2, "day or the month first"),
        (["13/02/2024", "02/13/2024", "01/02/2024"], 1, "day or the month first"),
        (["13/03/24"], 1, "table.time_format"),
        (["13 Mar", "March 2024", "10:30", "Wednesday"], 4, "whole date"),
        (["13 Mar 2024 10:00 IST"], 1, "table.time_format"),
        *[([short] * 20, 20, "unknown order") for short in ("2403011230", "240301123000", "24030112", "01032024")],
        (["31/02/2024", "20240231"], 1, "whole date"),
        (["1.70925E+12", "1.71E+09", "1,70925E+12"], 3, "digits were lost"),
        ([*(f"202403{day}" for day in range(10, 30)), "20240231", "20241301"], 2, "is no date"),
    ],
)
def test_times_that_nothing_settles_are_rejected(read, times, rejected, reason):
    assert [reason in reject.reason for reject in read(timestamp=times).rejects] == [True] * rejected


def test_times_with_an_exponent_and_all_their_digits_are_read(read):
    assert read(timestamp=["1.70925e+09", "1.709251261e+09"]).events.time.tolist() == [1709250000e6, 1709251261e6]
    assert read(timestamp=["1.70925e+09", "1709251261"]).events.time.tolist() == [1709250000e6, 1709251261e6]


def test_a_file_takes_the_order_of_its_dates_from_the_rest_of_the_log(tmp_path):
    days = {"a": "12/03/2024", "b": "13/03/2024", "c": "01/04/2024"}
    for name, day in days.items():
        (tmp_path / f"{name}.csv").write_text(f"timestamp,user_id,item_id,reward\n{day},u,x,1\n")
    config = {"engine": "embedded", "policies": {"hlinucb": {}}}
    banditlib.replay(tmp_path / "[ab].csv", tmp_path / "run", config=config)
    run = banditlib.replay(tmp_path / "c.csv", tmp_path / "run", config=config)
    assert run.events["timestamp"].dt.strftime("%d/%m/%Y").tolist() == list(days.values())
    assert any("day first (seen 2 times)" in sentence for sentence in banditlib.report(run)["warnings"])


def test_what_a_file_took_from_its_sibling_holds_when_it_is_touched(tmp_path):
    rows = {"a": "2024-01-01\t1", "b": "12/03/2024\t1.200", "c": "13/03/2024\t12,5"}
    for name, row in rows.items():
        (tmp_path / f"{name}.tsv").write_text(f"timestamp\treward\titem_id\n{row}\tx\n")
    config = {"engine": "embedded", "policies": {"hlinucb": {}}}
    banditlib.replay(tmp_path / "a.tsv", tmp_path / "run", config=config)
    banditlib.replay(tmp_path / "*.tsv", tmp_path / "run", config=config)
    os.utime(tmp_path / "b.tsv", (0, 0))
    events = banditlib.replay(tmp_path / "*.tsv", tmp_path / "run", config=config).events
    assert (events["reward"].tolist(), events["timestamp"].dt.month.tolist()) == ([1, 1200, 12.5], [1, 3, 3])


@pytest.mark.parametrize("kind", ["pandas", "csv", "jsonl"])
@pytest.mark.parametrize("table", [{}, {"decimal": ","}])
def test_another_columns_decimal_comma_counts_in_every_kind_of_table(tmp_path, kind, table):
    rows = pd.DataFrame({"timestamp": 1, "item_id": "a", "reward": ["1.200", "950"], "propensity": "0,25"})
    rows.to_csv(tmp_path / "log.csv")
    rows.to_json(tmp_path / "log.jsonl", orient="records", lines=True)
    given = rows if kind == "pandas" else tmp_path / f"log.{kind}"
    assert read_log([given], load_config({"table": table})).events.reward.tolist() == [1200, 950]


def test_a_number_of_json_has_no_thousands_mark_whatever_the_setting(tmp_path):
    (tmp_path / "log.jsonl").write_text('{"timestamp": 1, "item_id": 1.0, "reward": 1.125, "propensity": "0,25"}')
    assert read_log([tmp_path / "log.jsonl"], load_config({"table": {"decimal": ","}})).events.reward[0] == 1.125


@pytest.mark.parametrize(
    ("sep", "written", "expected"),
    [
        (",", ["1,250.50", "1,200", "950"], [1250.5, 1200, 950]),
        (",", ["1,234,567", "12,34,567", "-1,200"], [1234567, 1234567, -1200]),
        (",", ["1 250.5", "1'200", "1\u202f200"], [1250.5, 1200, 1200]),
        (",", ["1.200", "950"], [1.2, 950]),
        (",", ["\uff11\uff12.\uff15", "\uff19", "10²"], [12.5, 9]),
        (",", ["0,5", "1,200"], [0.5, 1.2]),
        (",", [*["12.345"] * 20, "0,5"], [*[12.345] * 20, 0.5]),
        (";", ["1.250,50", "1.200", "1,200", "1 250,5", ",5", "1,5e-3"], [1250.5, 1200, 1.2, 1250.5, 0.5, 0.0015]),
        (";", ["1.200", "0.25"], [1.2, 0.25]),
        (";", ["1.234.567", "1.200"], [1234567, 1200]),
        ("\t", ["1.200", "950"], [1.2, 950]),
    ],
)
def test_numbers_that_their_column_settles_need_no_setting(read, sep, written, expected):
    assert read(sep, reward=written).events.reward.tolist() == expected


@pytest.mark.parametrize(
    ("sep", "written"),
    [(",", ["950", "1,200"]), (";", ["950", "1.200"]), ("\t", ["950", "1,200"]), (";", ["0,5", "1.200", "0.5"])],
)
def test_numbers_that_nothing_settles_are_an_error_that_a_setting_resolves(read, sep, written):
    with pytest.raises(BanditError, match=r"line 3 has the number 1.200 in 'reward'.*table\.decimal"):
        read(sep, reward=written)
    assert read(sep, {"decimal": "." if "," in written[1] else ","}, reward=written[:2]).events.reward[1] == 1200


def test_the_value_that_settles_a_column_may_come_in_a_later_block(tmp_path):
    rows = pd.DataFrame({"timestamp": "01/02/2024", "user_id": "u", "item_id": "a", "reward": ["1,200"] * 70_000})
    rows.loc[69_999, ["timestamp", "reward"]] = "13/02/2024", "1,200.00"
    log = read_log([rows], load_config())
    assert set(log.events.reward) == {1200}
    assert log.events.time[0] == pd.Timestamp("2024-02-01").value // 1_000


def test_marks_are_read_in_features_and_items_but_not_in_categories(read, tmp_path):
    (tmp_path / "items.csv").write_text("item_id;price;size\n1,0;1.200;1,5\n2,0;950,5;big\n3,0;7;small\n")
    table = {"user_features": ["income"], "items": str(tmp_path / "items.csv")}
    log = read(table=table, item_id=[1, 2], income=["1,000.5", "3,000"])
    assert log.encoding.user_columns[0].mean == 2000.25
    price, size = log.encoding.item_columns
    assert (price.mean, size.categories) == (pytest.approx(2157.5 / 3), ("1,5", "big", "small"))
    assert log.items.ids.to_pylist() == ["1", "2", "3"]


def test_float_ids_are_whole_in_candidates_and_categories_too(read):
    candidates = ["1.0|2.0|1.10", "[1, 2.0]", "['2.0' '007']"]
    table = {"user_features": "zip", "categorical": "zip"}
    log = read(table=table, item_id=["1.0", "2", "007"], candidates=candidates, zip=["75.0", "75", "NULL"])
    assert (shown(log.events), pools(log.events)) == (["1", "2", "007"], [["1", "1.10", "2"], ["1", "2"], ["007", "2"]])
    assert log.encoding.user_columns == (Categorical(name="zip", categories=("75",)),)
    assert log.events.context[:, 1].tolist() == [1, 1, 0]


def test_ids_with_an_exponent_are_whole_if_they_have_all_their_digits_and_else_rejected(read):
    exact = {"1.2345678E7": "12345678", "1.0E7": "10000000", "1e+05": "100000", "101.": "101", "1e5": "1e5"}
    rounded = ["1,23457E+11", "1E+15", "1.23457E+11", "9007199254740992.0", "1.2345678901234568E17"]
    log = read(user_id=[*exact, *rounded])
    assert users(log.events) == list(exact.values())
    assert ["rounded" in reject.reason for reject in log.rejects] == [True] * len(rounded)


@given(
    st.lists(st.text("01.,-x\n", max_size=5) | st.from_regex(r"[0-9](\.[0-9]{1,9}E|e\+)[0-9][0-9]?", fullmatch=True))
)
def test_one_id_is_made_whole_as_a_column_is(ids):
    assert whole_ids(pa.array(ids, pa.string())).to_pylist() == list(map(whole_id, ids))


def test_ids_and_times_that_float32_has_rounded_are_rejected():
    rows = pd.DataFrame({"timestamp": [1, 2, 1.7e9], "user_id": [1, 2**25, 1], "item_id": 1, "reward": 0})
    rejects = read_log([rows.astype(np.float32)], load_config()).rejects
    assert [(reject.line, "rounded" in reject.reason) for reject in rejects] == [(2, True), (3, True)]


def test_na_is_no_user_among_numbered_ids_and_a_noticed_one_among_words(read):
    assert users(read(user_id=["u1", "NA", "None", "\\N"]).events) == ["u1", ANONYMOUS, ANONYMOUS, ANONYMOUS]
    log = read(user_id=["AB", "NA", "guest"])
    assert users(log.events) == ["AB", "NA", "guest"]
    assert [notice.subject for notice in log.notices if notice.code == Code.PLACEHOLDER_USER] == ["NA", "guest"]
    assert users(read(table={"anonymous": [0, "guest"]}, user_id=["0.0", "guest", "1"]).events)[1:] == [ANONYMOUS, "1"]


def test_the_user_0_is_noticed_only_if_it_is_far_busier_than_all_others(read):
    for ids, noticed in [([0] * 20 + [1, 2], ["0"]), ([0, 1, 2] * 9, [])]:
        assert [
            notice.subject for notice in read(user_id=ids).notices if notice.code == Code.PLACEHOLDER_USER
        ] == noticed


def test_a_visitors_features_may_be_spelt_as_the_logs(read):
    log = read(table={"user_features": "income"}, income=["1,250.50", "<NA>", "3"])
    encode = Features.of(log.encoding).encode
    assert [encode({"income": value})[0].tolist() for value in ("1,250.50", pd.NA, 3)] == log.events.context.tolist()


def test_an_item_may_be_called_none(read):
    assert shown(read(item_id=["None", "none", "NA"]).events) == ["None", "none", "NA"]


def test_pandas_categoricals_are_categories_whatever_their_labels():
    ages = pd.Series([5, 25, 70, None])
    rows = pd.DataFrame({"timestamp": range(4), "user_id": "u", "item_id": pd.Categorical([1, 2, 1, 2]), "reward": 0})
    rows["band"] = pd.cut(ages, [0, 18, 65, 99])
    rows["closed"] = pd.IntervalIndex.from_arrays([0, 0, 5, 5], [4, 4, 9, 9], closed="both")
    rows["tier"] = pd.Categorical([3, 1, 3, 1])
    items = pd.DataFrame({"item_id": [1, 2], "price": pd.qcut([1.0, 9.0], 2)})
    log = read_log([rows], load_config({"table": {"user_features": ["band", "closed", "tier"]}}), items)
    band, closed, tier = log.encoding.user_columns
    assert band.categories == ("(0, 18]", "(18, 65]", "(65, 99]")
    assert (closed.categories, tier.categories) == (("[0, 4]", "[5, 9]"), ("1", "3"))
    assert log.items.features.tolist() == [[1, 1, 0], [1, 0, 1]]
    visitor = {"band": pd.Interval(18, 65), "closed": rows["closed"][1], "tier": 1}
    assert Features.of(log.encoding).encode(visitor)[0].tolist() == log.events.context[1].tolist()


NESTED = [
    {"timestamp": 1, "reward": 1, "who": {"id": 2**60 + 1}, "shown": {"item": {"id": "a"}, "among": ["a", "b"]}},
    {"timestamp": 2, "reward": 0, "who": None, "shown": {"item": {"id": "b"}, "among": ["b", "c"]}},
]


def assert_reads_nested(given, engine="embedded"):
    table = {"user_id": "who.id", "item_id": "shown.item.id", "candidates": "shown.among"}
    events = banditlib.replay(given, config={"table": table, "policies": {"hlinucb": {}}}, engine=engine).events
    assert events[["user_id", "item_id"]].to_numpy().tolist() == [[str(2**60 + 1), "a"], [None, "b"]]
    assert events["candidates"][1].tolist() == ["b", "c"]


@pytest.mark.parametrize("kind", ["json", "json of mixed types", "parquet", "delta", "pandas"])
def test_nested_keys_are_columns_in_every_kind_of_table(tmp_path, kind):
    given = tmp_path / "log"
    if kind.startswith("json"):
        lines = [NESTED[0], NESTED[1] | {"reward": "0" if "mixed" in kind else 0}]
        (tmp_path / "log").write_text("\n".join(map(json.dumps, lines)))
    elif kind == "delta":
        write_deltalake(given, pa.Table.from_pylist(NESTED))
    elif kind == "parquet":
        given = tmp_path / "log.parquet"
        pd.DataFrame(NESTED).to_parquet(given)
    assert_reads_nested(pd.DataFrame(NESTED) if kind == "pandas" else given)


def test_nested_keys_are_columns_of_a_spark_frame(spark):
    assert_reads_nested(spark.createDataFrame(pa.Table.from_pylist(NESTED)), "spark")


@pytest.mark.parametrize(
    ("rows_by_day", "days"),
    [
        ({19_000: 199, 47_000: 1}, (19_000, 19_001)),
        ({0: 1, 19_000: 100, 19_001: 100}, (19_000, 19_002)),
        ({0: 1, 19_000: 200, 19_500: 1}, (19_000, 19_001)),
        ({19_990: 5, 20_100: 1}, (19_990, 19_991)),  # It is only months ahead, but has not come yet.
        ({19_000: 70, 47_000: 30}, (19_000, 19_001)),
        ({19_000: 199, 19_365: 1}, (19_000, 19_001)),
        ({0: 4, 19_000: 196}, (19_000, 19_001)),
        ({18_600: 1, 19_000: 49}, None),
        ({19_000: 199, 19_100: 1}, None),
        ({10_000: 100, 19_000: 100}, None),
        ({18_000: 100, 18_300: 100, 19_000: 1}, None),
        ({47_000: 100, 47_001: 1}, None),  # A simulation of the future.
        ({19_999: 100, 20_000: 100, 20_002: 9}, None),
        ({0: 1, 19_000: 1}, None),
    ],
)
def test_only_a_few_times_far_from_the_rest_are_strays(rows_by_day, days):
    assert believable_period(Counter(rows_by_day), today=20_000) == (days and (days[0] * DAY, days[1] * DAY))


def test_a_file_that_lies_wholly_in_the_future_of_the_log_has_no_believable_time():
    period = believable_period(Counter({47_000: 1}), 20_000, Counter({19_000: 200, 47_000: 1}))
    assert period.stop == 19_001 * DAY


def test_stored_keys_never_change():
    keys = mixed_with_texts(np.array([1, 2]), pa.array(["e1", "a longer id than one word"]))
    assert keys.tolist() == [-9135519893513006029, 7634793175894349149]


def test_keys_tell_where_one_text_ends_and_the_next_begins():
    firsts, seconds = pa.array(["ab", "a", "", "ab\0", "12345678" * 2]), pa.array(["c", "bc", "abc", "c", None])
    keys = mixed_with_texts(mixed_with_texts(np.zeros(5, np.int64), firsts), seconds)
    assert len(set(keys)) == 5
    assert mixed_with_texts(mixed_with_texts(np.zeros(2, np.int64), firsts[3:]), seconds[3:]).tolist() == list(keys[3:])
