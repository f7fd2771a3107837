"""Features that are lists of numbers, from every kind of file to the context."""

import io
import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from banditlib import BanditError
from banditlib.config import load_config
from banditlib.core.encoding import Categorical, Embedding, Encoding, Numeric
from banditlib.core.notices import Code, Notice
from banditlib.engines.reading import PandasFrames
from banditlib.formats.messages.columns import Carried
from banditlib.formats.messages.parser import PARSED, MessageParser
from banditlib.formats.records import Reject
from banditlib.formats.table import order
from banditlib.formats.table.columns import FEATURE, log_columns
from banditlib.formats.table.encoding import to_events
from banditlib.formats.table.features import Encoder
from banditlib.formats.table.files import read_pandas, read_text
from banditlib.formats.table.settings import TableSettings
from banditlib.formats.table.values import as_text, python_text
from banditlib.serving.features import Features
from tests.formats.local_table import read_log
from tests.formats.references import encode_user, fit_list

CONFIG = load_config({"table": {"user_features": ["taste"]}, "clusters": 3})
TASTE = Embedding(name="taste", means=(0.0, 1.0, -2.0), scale=2.0)
ENCODING = Encoding(item_features=1, user_features=5, user_columns=(Numeric(name="age", mean=0, scale=1), TASTE))
NAN = float("nan")


def vectors(count=30, length=40):
    """Large enough for NumPy's eight decimals to hold all their digits."""
    numbers = np.random.default_rng(0).uniform(1, np.arange(length) + 2, (count, length))
    return list(numbers.astype(np.float32))


def log_of(lists, **more):
    rows = pd.DataFrame({"timestamp": range(len(lists)), "user_id": "u", "item_id": "a", "reward": 0})
    return rows.assign(taste=pd.Series(lists, dtype=object), propensity=1.0, **more)


def spelt(rows, spell):
    return rows.assign(taste=[None if value is None else spell(value) for value in rows["taste"]])


def as_csv(spell):
    def write(rows, folder):
        spelt(rows, spell).to_csv(folder / "log.csv", index=False)
        return folder / "log.csv"

    return write


def as_parquet(kind):
    def write(rows, folder):
        table = pa.Table.from_pandas(rows.drop(columns="taste"))
        lists = pa.array(spelt(rows, np.ndarray.tolist)["taste"].tolist(), kind)
        pq.write_table(table.append_column("taste", lists), folder / "log.parquet")
        return folder / "log.parquet"

    return write


def as_json_lines(rows, folder):
    lines = [json.dumps(row, default=np.ndarray.tolist) for row in rows.to_dict("records")]
    (folder / "log.jsonl").write_text("\n".join(lines))
    return folder / "log.jsonl"


ROUTES = {
    "arrays": lambda rows, folder: rows,
    "lists": lambda rows, folder: spelt(rows, np.ndarray.tolist),
    "arrays of two types": lambda rows, folder: spelt(rows, lambda one: one.astype("f8" if one[0] > 1.5 else "f4")),
    "text in a frame": lambda rows, folder: spelt(rows, str),
    "parquet": as_parquet(pa.list_(pa.float32())),
    "parquet of doubles": as_parquet(pa.large_list(pa.float64())),
    "parquet of one size": as_parquet(pa.list_(pa.float32(), 40)),
    "json lines": as_json_lines,
    "csv by python": as_csv(lambda one: str(one.tolist())),
    "csv by json": as_csv(lambda one: json.dumps(one.tolist(), separators=(",", ":"))),
    "csv by numpy": as_csv(str),
    "csv by numpy's repr": as_csv(repr),
    "csv of numpy's scalars": as_csv(lambda one: str(list(one))),
}


@pytest.mark.parametrize("route", ROUTES)
def test_every_route_gives_the_references_context(route, tmp_path):
    lists = [None, *vectors()]
    log = read_log([ROUTES[route](log_of(lists), tmp_path)], CONFIG)
    (feature,) = log.encoding.user_columns
    means, scale = fit_list(lists[1:])
    assert (*feature.means, feature.scale) == pytest.approx((*means, scale), rel=1e-12)
    assert (
        log.encoding
        == read_log([log_of(lists)], CONFIG).encoding
        == Encoding.model_validate_json(log.encoding.model_dump_json())
    )
    expected = np.array([encode_user(log.encoding, {"taste": one}) for one in lists])
    assert log.events.context.tobytes() == expected.tobytes()
    assert (log.rejects, log.notices) == ([], [Notice(Code.MISSING_FEATURE, "taste", 1)])


def test_a_list_is_centred_by_position_and_scaled_as_a_whole():
    log = read_log([log_of([[0, 3], [2, 17]])], CONFIG)
    assert log.encoding.user_columns == (Embedding(name="taste", means=(1, 10), scale=5),)
    np.testing.assert_allclose(log.events.context, [[1, -0.2, -1.4], [1, 0.2, 1.4]])


def test_files_of_several_kinds_share_a_segment(tmp_path):
    rows = log_of([None, None, *vectors()])
    parts = [rows[:2], ROUTES["parquet"](rows[2:12], tmp_path), ROUTES["csv by numpy"](rows[12:], tmp_path)]
    assert read_log(parts, CONFIG).events.context.tobytes() == read_log([rows], CONFIG).events.context.tobytes()


ENTRIES = st.one_of(st.floats(-9, 9), st.integers(-9, 9), st.floats(), st.sampled_from([None, "x", True, -0.0]))
TEXTS = ["", "N/A", "5", "[]", "[ 1.  2.\n  3.]", "[1e-3,+2,.5]", "[1 2 ... 3]", "[1, 2, 3", "[1, nan, 3]", "[é]"]
LISTS = st.one_of(st.lists(ENTRIES, min_size=3, max_size=3), st.lists(ENTRIES, max_size=4))


@given(st.lists(st.one_of(LISTS, st.sampled_from([None, 5, NAN, *TEXTS])), max_size=6))
@example([[1, 2, 1e300], [1, 2, 2_000_001], [-0.0, 1, 1], np.arange(3), (1, 2, 3), "[1, 2, 1e400]"])
def test_columns_and_visitors_give_the_references_bits_and_faults(values):
    encoder = Encoder([TASTE])
    encoding = Encoding(item_features=1, user_features=4, user_columns=(TASTE,))
    text = as_text(pa.array(map(python_text, values), pa.string()))
    columns, faults = encoder.read({FEATURE + "taste": text})
    for row, value in enumerate(values):
        reasons = [fault.reason for fault in faults if fault.rows[row]]
        try:
            expected = encode_user(encoding, {"taste": value}).tobytes()
        except BanditError as refusal:
            assert reasons[0].startswith(str(refusal))
            with pytest.raises(BanditError, match=str(refusal)):
                Features.of(encoding).encode({"taste": value})
        else:
            assert not reasons
            one_row = {key: column[row : row + 1] for key, column in columns.items()}
            assert encoder.encode_columns(one_row, 1, np.float32).tobytes() == expected
            context, record = Features.of(encoding).encode({"Taste": value})
            logged = json.loads(json.dumps(record, allow_nan=False))
            assert context.tobytes() == encode_user(encoding, logged).tobytes() == expected


FAULTS = [
    ([1.0, 2.0], "is a list whose length is not 3", "length 2"),
    ([], "is not a list of numbers in square brackets", "length 0"),
    ([1.0, NAN, 2.0], "has NaN in its list", "index 1"),
    ([1.0, 2.0, None], "has text or null in its list", "index 2"),
    (["x", 1.0, 2.0], "has text or null in its list", "index 0"),
    ([1.0, 1e300, 2.0], "is too large", "index 1"),
]


@pytest.mark.parametrize("write", [ROUTES["arrays"], as_json_lines, as_csv(str)])
@pytest.mark.parametrize(("bad", "reason", "detail"), FAULTS)
def test_a_bad_list_is_a_reject_in_the_log_and_an_error_in_the_items(write, bad, reason, detail, tmp_path):
    good = [[0.0, 1.0, 2.0], [2.0, 1.5, 0.0], [1.0, 1.0, 7.0]]
    log = read_log([write(log_of([*good, bad]), tmp_path)], CONFIG)
    assert [(one.reason, one.detail) for one in log.rejects] == [(f"the feature 'taste' {reason}", detail)]
    assert log.encoding == read_log([log_of(good)], CONFIG).encoding

    items = log_of([*good, bad], item_id=list("abcd"))[["item_id", "taste"]]
    with pytest.raises(BanditError, match=f"for the item 'd' the feature 'taste' {reason}: '{detail}'"):
        read_log([log_of(good)], CONFIG, write(items, tmp_path))


@pytest.mark.parametrize("route", ROUTES)
def test_items_take_lists_and_may_be_listed_twice_only_with_the_same(route, tmp_path):
    one, other = vectors(2)
    items = log_of([other, None, one, other], item_id=list("cbac"))[["item_id", "taste"]]
    log = read_log([log_of([one])], CONFIG, ROUTES[route](items, tmp_path))
    half_gap = (one.astype(float) - other) / 2
    scaled = half_gap / np.sqrt(np.mean(half_gap**2))
    np.testing.assert_allclose(log.items.features[:, 1:], [scaled, 0 * scaled, -scaled], rtol=1e-12)
    with pytest.raises(BanditError, match="lists the item 'c' twice"):
        read_log([log_of([one])], CONFIG, ROUTES[route](items.assign(item_id=list("cbca")), tmp_path))


@pytest.mark.parametrize(
    ("lists", "message"),
    [
        ([np.zeros(4097)], "lists of 4,097 numbers, over the limit of 4,096"),
        ([str(np.arange(1001.0))] * 2, "NumPy left out the middle"),
        ([repr(np.arange(1001.0))] * 2, "NumPy left out the middle"),
        (['["1", "2"]'], "not flat lists of numbers"),
        ([np.zeros((1, 3))], "not flat lists of numbers"),
        ([[1], [1, 2], [1, 2, 3]], "lists of different lengths, from 1 to 3"),
    ],
)
def test_a_column_that_is_no_embedding_is_refused(lists, message):
    with pytest.raises(BanditError, match=message):
        read_log([log_of(lists)], CONFIG)


def test_long_lists_are_refused_before_the_rest_is_read():
    def read():
        yield from read_pandas(log_of([np.zeros(5000)] * 20), "first", log_columns(CONFIG.table))
        pytest.fail("the survey went on")

    with pytest.raises(BanditError, match="over the limit of 4,096"):
        list(order.surveyed_rows(read(), CONFIG.table, order.Survey()))


def test_the_whole_width_is_bounded_too():
    longest = [np.zeros(4096)]
    rows = log_of(longest, second=longest, third=[np.zeros(1024)], age=1)
    config = load_config({"table": {"user_features": ["taste", "second", "age"]}})
    assert read_log([rows], config).encoding.user_features == 8_194
    with pytest.raises(BanditError, match="9,217 columns, over the limit of 9,216"):
        read_log([rows], load_config({"table": {"user_features": ["taste", "second", "third"]}}))


def test_brackets_alone_do_not_make_a_list(tmp_path):
    bands = ["[0, 18)", "[18, 25)"]
    assert read_log([log_of(bands)], CONFIG).encoding.user_columns == (Categorical(name="taste", categories=bands),)
    config = load_config({"table": {"user_features": ["taste"], "categorical": ["taste"]}})
    log = read_log([as_json_lines(log_of([[1, 2], [1.0, 2.5]]), tmp_path)], config)
    assert log.encoding.user_columns[0].categories == ("[1, 2]", "[1.0, 2.5]")


@pytest.mark.parametrize("route", ["arrays", "csv by numpy"])
def test_long_lists_shorten_the_start_that_is_fitted_on(route, monkeypatch, tmp_path):
    monkeypatch.setattr(order, "_FIT_VALUES", 10 * 40)
    rows = log_of(vectors()).drop(columns="user_id")
    log = read_log([ROUTES[route](rows[::-1], tmp_path)], CONFIG)
    assert log.encoding == read_log([rows[:10]], CONFIG).encoding
    assert (len(log.events), len(log.encoding.centres)) == (30, 3)

    late = read_log([ROUTES[route](log_of([None] * 10 + vectors()), tmp_path)], CONFIG)
    assert late.encoding.user_columns == (Embedding(name="taste", means=(0,) * 40, scale=1),)


def test_rows_of_many_lines_do_not_join_a_files_blocks(tmp_path):
    rows = spelt(log_of(vectors(200)), str)
    content = rows.to_csv(index=False).encode()
    raws = list(read_text(io.BytesIO(content), "log.csv", "log.csv", log_columns(CONFIG.table), CONFIG.table, 2_000))
    assert max(len(raw.lines) for raw in raws) < 8
    assert [text for raw in raws for text in raw.columns[FEATURE + "taste"].to_pylist()] == rows["taste"].tolist()
    lines_of_rows = rows["taste"].str.count("\n") + 1
    assert np.concatenate([raw.lines for raw in raws]).tolist() == (2 + lines_of_rows.cumsum() - lines_of_rows).tolist()


def test_messages_and_frames_to_score_give_the_references_context():
    good = [*vectors(3, 3), None, "[1 2 3]"]
    expected = np.array([encode_user(ENCODING, {"age": 2, "taste": one}) for one in good]).tobytes()
    parser = MessageParser(CONFIG.table, "event_id", False, ENCODING, 10**9)
    for values in (good[:4], [*good, [1, 2], "[1 ... 2]"]):  # Arrow reads the first alone, and not the second.
        records = log_of(values, age=2, candidates="a").to_dict("records")
        payloads = [json.dumps(record, default=np.ndarray.tolist).encode() for record in records]
        parsed = list(parser.parse_messages("topic/0", enumerate(payloads), False))
        rejected = sorted(part.line for part in parsed if isinstance(part, Reject))
        assert rejected == list(range(len(good), len(values)))
        messages = pa.concat_tables(part for part in parsed if isinstance(part, pa.Table)).sort_by("line")
        assert messages.schema == PARSED
        *_, events = to_events(
            Carried(["age", "taste"], (), (), False).checked_rows(messages), ENCODING, TableSettings()
        )
        assert events.context.tobytes() == expected[: 4 * 5 * (len(values) - len(rejected))]

    features = Features.of(ENCODING)
    assert features.encode_rows([pa.repeat(2, 4), pa.array(good[:4])], 4).tobytes() == expected[: 4 * 5 * 4]
    with pytest.raises(BanditError, match="length is not 3: 'length 1'"):
        features.encode_rows([pa.array([2]), pa.array([[1.0]])], 1)


def test_a_record_holds_a_list_as_a_list():
    _, record = Features.of(ENCODING).encode({"age": 3, "taste": np.array([0.5, 1, 2], np.float32)})
    assert json.dumps(record) == '{"age": 3, "taste": [0.5, 1.0, 2.0]}'


def test_a_frame_is_known_by_its_lists_and_one_without_any_as_it_always_was():
    def name(rows):
        return PandasFrames().hold(rows, log_columns(CONFIG.table)).name

    assert name(log_of([[1, 2], None])) == name(log_of([np.array([1.0, 2.0]), NAN]))
    assert name(log_of([[1, 2], None])) not in (name(log_of([[1, 3], None])), name(log_of([None, [1, 2]])))
    assert name(log_of(["x", "[0, 5)"] * 40_000, candidates=[[1, 2]] * 80_000)) == "DataFrame 771cf249b67dc2a7"
