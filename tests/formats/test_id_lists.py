"""Arrow splits a column of candidates. `split_ids`, which takes one text at a time, is the reference."""

import json
import sys

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from banditlib.formats.table import values
from banditlib.formats.table.values import as_id_lists, split_ids

PIECES = [*"ab07é|;,[](){}'\"\\ \t\n\x00\x1f\xa0-", "...", ", ", "null"]
SCRAPS = st.lists(st.sampled_from(PIECES), max_size=5).map("".join)
IDS = st.lists(st.sampled_from(["a", "b c", "007", "é", 5, -3]) | SCRAPS, max_size=4)
MARKS = st.sampled_from(["|", ";", ",", ", ", " "])
JOINED = st.builds(lambda mark, ids: mark.join(map(str, ids)), MARKS, IDS)
TEXTS = st.one_of(st.none(), SCRAPS, JOINED, JOINED.map("[{}]".format), IDS.map(json.dumps), IDS.map(repr))


def one_by_one(texts, separator):
    return [split_ids(text, separator) if text else None for text in texts]


@settings(max_examples=300)
@given(st.lists(TEXTS, max_size=12), st.sampled_from([None, None, None, "|", " ", ", ", "é"]))
def test_a_column_is_split_as_each_of_its_texts_would_be(texts, separator):
    assert as_id_lists(pa.array(texts, pa.string()), separator).to_pylist() == one_by_one(texts, separator)


@pytest.mark.parametrize("template", ["_a__b_", "a_|_b", '["_a_"]', "['_a_']"])
def test_arrow_and_python_agree_on_what_a_space_is(template):
    spaces = [chr(code) for code in range(sys.maxunicode + 1) if chr(code).isspace()]
    others = [*map(chr, range(256)), "\u180e", "\u200b", "\u2060", "\ufeff"]
    texts = [template.replace("_", character) for character in spaces + others]
    assert as_id_lists(pa.array(texts), None).to_pylist() == one_by_one(texts, None)


def test_the_usual_spellings_are_not_split_in_python(monkeypatch):
    monkeypatch.delattr(values, "split_ids")
    texts = ["1|2", "1;2", "1, 2", "1 2", "[1, 2]", '["1","2"]', "['1', '2']"]
    assert as_id_lists(pa.array(texts), None).to_pylist() == [["1", "2"]] * len(texts)
