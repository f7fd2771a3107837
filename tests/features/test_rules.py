"""How an encoding is fitted and revised, without a model."""

import numpy as np
import pyarrow as pa
import pytest

from banditlib.core.carrying import Carry
from banditlib.core.encoding import Categorical, Encoding, Numeric, Words
from banditlib.formats.table.columns import FEATURE
from banditlib.formats.table.features import Encoder, fit_features
from banditlib.formats.table.lists import as_feature
from banditlib.formats.table.revising import Sample, revise, with_named
from banditlib.formats.table.settings import TableSettings

SETTINGS = TableSettings()
TITLES = [f"{size} {colour} {thing}" for size in ("Small", "Big") for colour in "rgbcmy" for thing in "12345"]
TITLES = [title.replace(" ", " word-") for title in TITLES]


def columns(**values):
    return {FEATURE + name: as_feature(pa.array(own)) for name, own in values.items()}


def fitted(values, **settings):
    (feature,) = fit_features(columns(x=values), TableSettings(**settings))
    return feature


def revised(encoding, events=0, settings=SETTINGS, **values):
    rows = len(next(iter(values.values())))
    named = with_named(encoding, list(values), [])
    revision = revise(named, Sample(rows, columns(**values), {}), settings, events or rows, {"user"})
    return revision.new if revision else encoding


def vector(feature, value):
    return Encoder([feature]).encode_values({"x": value})[1:]


EMPTY = Encoding(item_features=1, user_features=1)


@pytest.mark.parametrize(
    "values",
    [TITLES, [["a", "b"], ["c"]], ['["a", "b"]', "[]"], ["{a,b}", "{c}"], [f"t{n}|u{n}" for n in range(60)]],
    ids=["titles", "lists", "JSON", "PostgreSQL", "bars"],
)
def test_tags_and_text_are_words(values):
    assert isinstance(fitted(values), Words)


def test_a_few_names_stay_categories_unless_the_settings_say_otherwise():
    cities = ["New York", "San Jose", "New York"]
    assert isinstance(fitted(cities), Categorical)
    assert isinstance(fitted(cities, words=["x"]), Words)
    assert isinstance(fitted(TITLES, categorical=["x"]), Categorical)


def test_tags_mean_the_same_however_they_are_written():
    feature = Words(name="x", places=256)
    spellings = [["Sci Fi", "drama"], '["drama", "sci fi"]', "['DRAMA', 'sci fi']", '{drama,"sci fi"}', "drama|sci fi"]
    expected = vector(feature, {"drama", "sci fi"})
    assert sorted(np.abs(expected))[-3:] == pytest.approx([0, 0.5**0.5, 0.5**0.5])
    for spelling in spellings:
        assert vector(feature, spelling).tolist() == expected.tolist(), spelling
        assert Encoder([feature]).encode_columns(columns(x=[spelling]), 1, np.float32)[0, 1:].tolist() == list(expected)


def test_titles_are_as_alike_as_their_words():
    one, other, none = (vector(Words(name="x", places=256), text) for text in ("Red shoes!", "red HAT", None))
    assert (one @ other, none.any()) == (pytest.approx(0.5), False)


@pytest.mark.parametrize(
    ("logged", "sent"),
    [(["t", "f"], True), ([True, False], "t"), (["TRUE", "FALSE"], True), (["iOS", "web"], "ios"), ([1, 0], True)],
)
def test_a_value_means_the_same_in_a_log_and_in_a_request(logged, sent):
    feature = fitted(logged)
    in_log = Encoder([feature]).encode_columns(columns(x=logged), 2, np.float32)[0, 1:]
    assert in_log.any()
    assert vector(feature, sent).tolist() == in_log.tolist()


def test_a_first_batch_fixes_neither_kind_nor_scale():
    first = revised(EMPTY, size=["1"], age=[0.01])
    later = revised(first, size=["1", "XL", "M"] * 30, age=[30, 40, 50] * 30)
    size, age = later.user_columns
    assert size.categories == ("1", "M", "XL")
    assert (age.mean, age.scale) == pytest.approx((40, np.std([30, 40, 50])))


def test_an_encoding_settles_and_then_only_grows():
    encoding, fits = revised(EMPTY, age=[1, 3], plan=["a", "b"]), 1
    while encoding.refit_after:
        encoding, fits = revised(encoding, encoding.refit_after, age=[1, 3], plan=["a", "b"]), fits + 1
    assert fits == 6
    grown = revised(encoding, age=[4, 5, 6], plan=["c", "c", "once"])
    assert grown.user_columns == (encoding.user_columns[0], Categorical(name="plan", categories=("a", "b", "c")))


def test_the_first_categories_give_way_to_commoner_ones():
    settings = TableSettings(max_categories=2)
    encoding = revised(EMPTY, settings=settings, plan=["test", "demo"])
    encoding = revised(encoding, settings=settings, plan=["free", "pro"] * 40)
    assert encoding.user_columns[0].categories == ("free", "pro")


def test_a_vector_is_carried_by_names():
    old = (Numeric(name="age", mean=10, scale=2), Categorical(name="plan", categories=("b", "c")))
    new = (Categorical(name="plan", categories=("a", "c")), Numeric(name="age", mean=40, scale=8))
    encodings = [Encoding(item_features=1, user_features=4, user_columns=own) for own in (old, new)]
    before, after = (Encoder.of(own, "user").encode_values({"age": 20, "plan": "c"}) for own in encodings)
    assert Carry.between(*encodings, "user").applied(before) == pytest.approx(after)
