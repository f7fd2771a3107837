"""Vowpal Wabbit's DSJSON and its text for --cb_adf."""

import json
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import banditlib
from banditlib.core.markers import NEVER_SHOWN
from banditlib.formats.vw import dsjson
from banditlib.formats.vw.decisions import Decisions
from banditlib.formats.vw.scan import scan

CONFIG = {"policies": {"random": {}}}


def decision(number, **more):
    visit = {"User": [{"plan": ["free", "pro"][number % 2]}, {"geo": {"floor": number % 5}}], "_private": 1}
    candidates = [{"_tag": name, "i": {"constant": 1, "id": name}, "j": [{"price": number % 7}]} for name in "abc"]
    if number % 3 == 0:
        candidates[0]["j"].append({"sale": 1, "genres": ["jazz", "folk"]})
    label = {"_label_cost": -float(number % 4 == 0), "_label_probability": 1 / 3, "_labelIndex": number % 3}
    place = {"Timestamp": f"2024-03-01T00:{number // 60:02}:{number % 60:02}.1234567Z", "EventId": f"e{number}"}
    return label | place | {"a": [number % 3 + 1], "c": visit | {"_multi": candidates}} | more


def replayed(path, lines, **table):
    path.write_text("".join(f"{line if isinstance(line, str) else json.dumps(line)}\n" for line in lines))
    return banditlib.replay(path, config=CONFIG | {"table": table, "max_reject_share": 0.2}, engine="embedded")


def names(run):
    return run.features.groupby("side")["feature"].unique().map(list).to_dict()


def as_values(column):
    """The scan leaves some numbers, and lists of numbers, as the file spells them."""

    def value(cell):
        with suppress(ValueError, TypeError):
            return json.loads(cell)
        return cell

    return list(map(value, column.to_pylist()))


def assert_read_alike(block):
    quick, slow = dsjson.in_columns(5, block), Decisions.of(list(dsjson.line_by_line(5, block, "")))
    assert (quick.lines.tolist(), quick.sizes.tolist()) == (slow.lines.tolist(), slow.sizes.tolist())
    assert quick.ids.to_pylist() == slow.ids.to_pylist()
    for one, other in ((quick.fields, slow.fields), (quick.shared, slow.shared), (quick.candidates, slow.candidates)):
        assert one.keys() == other.keys()
        for name, column in other.items():
            assert as_values(one[name]) == as_values(column), name


PLAIN = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text()
NAMESPACES = st.recursive(
    st.dictionaries(st.sampled_from(["x", "é", 'q"', "_text", "_own"]), PLAIN | st.lists(PLAIN, max_size=3)),
    lambda inner: st.dictionaries(st.sampled_from(["N", "_multi2", "c"]), inner | st.lists(inner, max_size=2)),
    max_leaves=3,
)


@given(
    st.lists(st.tuples(NAMESPACES, NAMESPACES, st.sampled_from([(",", ":"), (" ,\t", " : ")])), min_size=1, max_size=4)
)
def test_the_scan_reads_what_a_line_by_line_reading_does(lines):
    block = ""
    for number, (shared, own, separators) in enumerate(lines):
        line = decision(number, o=[{"v": 1}])
        line["c"] |= shared
        line["c"]["_multi"][1] |= own
        block += f" {json.dumps(line, separators=separators, ensure_ascii=len(lines) % 2)} \n" + "\n" * (number % 2)
    assert_read_alike(block)


def test_a_namespace_that_is_named_twice_has_the_features_of_both():
    block = json.dumps(decision(0)).replace('"_private": 1', '"D": {"a": 1, "b": 2}, "D": {"b": 3}') + "\n"
    assert_read_alike(block)
    shared = dsjson.in_columns(1, block).shared
    assert (shared["D.a"].to_pylist(), shared["D.b"].to_pylist()) == ([1], [3])


@settings(max_examples=1_000)
@given(st.data())
def test_the_scan_takes_a_damaged_line_only_if_it_is_still_json(data):
    line = '{"a":[1,-0.5e+3,true],"b":"x\\u00e9\\n","c":{"_multi":[{"d":null},{"e":[{}],"f":false}]},"g":[]}'
    place, dropped = data.draw(st.integers(0, len(line))), data.draw(st.integers(0, 2))
    line = line[:place] + data.draw(st.text('{}[]",:\\0-e. ', max_size=2)) + line[place + dropped :]
    found = scan(f"{line}\n".encode())
    if found is not None:
        assert len(found.decisions) == 1
        assert isinstance(json.loads(line), dict)


def test_personalizers_json_is_known_by_its_content_and_names_its_nested_features(tmp_path):
    run = replayed(tmp_path / "01_0000000000.json", map(decision, range(60)))
    assert names(run) == {"candidate": ["price", "sale", "genres"], "user": ["plan", "floor"]}
    assert run.events["item_id"].tolist() == list("abc") * 20


def test_a_number_that_a_line_leaves_out_is_zero(tmp_path):
    run = replayed(tmp_path / "log.dsjson", map(decision, range(90)))
    (sale,) = [one for one in run._snapshot.encoding.candidate_columns if one.name == "sale"]
    assert sale.mean == pytest.approx(1 / 9)


def test_pdrop_weighs_a_line_and_one_that_was_never_shown_is_counted_apart(tmp_path):
    lines = [decision(number, pdrop=0.6 * (number % 4 > 0), _skipLearn=number >= 100) for number in range(160)]
    run = replayed(tmp_path / "log.dsjson", lines)
    summary = banditlib.report(run)
    assert summary["logged_ctr"] == pytest.approx(25 / (25 + 75 * 2.5))
    assert run.rejects["reason"].tolist() == [NEVER_SHOWN] * 60
    assert {"never_shown"} == {one["code"] for one in summary["findings"]} & {"never_shown", "many_rejects"}


def test_bad_lines_are_rejected_and_the_ranking_stands_in_for_the_index(tmp_path):
    lines = [decision(number) for number in range(30)]
    del lines[1]["_labelIndex"], lines[2]["_label_cost"]
    lines[3:6] = ['{"RewardValue": 1, "EventId": "e0"}', "{cut", lines[5] | {"_labelIndex": 3}]
    run = replayed(tmp_path / "log.dsjson", lines)
    assert run.events["item_id"][1] == "b"
    assert run.rejects["line"].tolist() == [3, 4, 5, 6]


def test_a_later_file_keeps_the_features_of_the_first_and_says_what_it_adds(tmp_path):
    later = [decision(number) for number in range(30, 60)]
    for line in later:
        line["c"]["Device"] = {"system": "iOS"}
    for name, lines in (("1.dsjson", map(decision, range(30))), ("2.dsjson", later)):
        (tmp_path / name).write_text("\n".join(map(json.dumps, lines)))
        run = banditlib.replay(tmp_path / name, tmp_path / "run", config=CONFIG, engine="embedded")
    assert any("Device.system (seen 30 times)" in text for text in banditlib.report(run)["warnings"])


def test_a_feature_can_be_the_users_id(tmp_path):
    run = replayed(tmp_path / "log.dsjson", map(decision, range(30)), user_id="floor")
    assert (names(run)["user"], sorted(set(run.events["user_id"]))) == (["plan"], list("01234"))


def test_text_may_have_bare_names_on_both_sides_and_repeat_a_name(tmp_path):
    event = "shared | s_1 s_2 |U likes=jazz likes={}\n0:1.0:0.5 | a b\n| c d\n"
    run = replayed(tmp_path / "log.vw", [event.format(kind) for kind in ("folk", "rock") * 5])
    assert names(run) == {"candidate": ["candidate.words"], "user": ["words", "likes"]}
    assert {np.count_nonzero(context[257:]) for context in run.events["context"]} == {2}


def test_text_has_tags_numbers_categories_and_words(tmp_path):
    event = [
        "shared |User plan={} age:3{} |Query red shoes",
        "{}'hat |Item age:1",
        "{}'cap |Item colour=blue age:2",
        "",
    ]
    labels = [("0:-1:0.25 ", ""), ("", "0:0:0.75 ")]
    text = ["\n".join(event).format(number % 2 * "x" + "y", number % 9, *labels[number % 2]) for number in range(40)]
    run = replayed(tmp_path / "log.vw", text)
    assert names(run) == {"candidate": ["Item.age", "colour"], "user": ["plan", "User.age", "Query"]}
    assert run.events["item_id"][:2].tolist() == ["hat", "cap"]
    assert np.array_equal(run.events[["reward", "propensity"]][:2], [[1, 0.25], [0, 0.75]])


@pytest.mark.parametrize(
    ("event", "items"),
    [
        ("0:-1:0.5 e{0}a|Item id=hat\ne{0}b|Item id=cap\n", {"hat"}),
        ("0:-1:0.5 e{0}| colour=red\ne{0}| colour=blue\n", {"colour=red"}),
        ("| colour=red\n0:-1:0.5 e{0}| colour=blue\n", {"colour=blue"}),
    ],
)
def test_a_tag_that_names_the_example_is_no_items_id(tmp_path, event, items):
    run = replayed(tmp_path / "log.vw", ["shared | x:1\n" + event.format(number) for number in range(20)])
    assert set(run.events["item_id"]) == items
    assert any("_example_tag" in text for text in banditlib.report(run)["warnings"])
