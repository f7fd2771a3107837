"""Live messages are read as a table's rows are, but each message is judged alone."""

import json
from datetime import UTC, datetime

import pandas as pd
import pytest

import banditlib
from banditlib.core.encoding import Encoding
from banditlib.core.events import ANONYMOUS
from banditlib.core.notices import Code
from banditlib.formats.messages.parser import MessageParser
from banditlib.formats.table.settings import TableSettings
from tests.jobs.test_exports import EXPORTS
from tests.live.test_messages import sort_out
from tests.live.traffic import START, drop_file, impression, learn
from tests.live.versions import notices

NEW_RUN = Encoding(item_features=1, user_features=1, whole_ids=True)
NOON = datetime(2023, 3, 13, 12, tzinfo=UTC)


def parser(encoding=NEW_RUN, now=START + 1000, **table):
    return MessageParser(TableSettings(**table), "event_id", False, encoding, now * 10**6)


def parse(messages, **options):
    payloads = [json.dumps({"reward": 0} | message).encode() for message in messages]
    return sort_out(parser(**options).parse_messages("topic/0", enumerate(payloads), False))


@pytest.mark.parametrize(
    ("given", "read"),
    [
        ({"user": "7.0", "item": "1.0", "candidates": [1.0, "2.0"]}, {"user_id": "7", "candidates": ["1", "2"]}),
        *[({"user": nobody}, {"user_id": ANONYMOUS}) for nobody in (None, "", "NULL", "\\N")],
        *[({"timestamp": noon}, {"time": NOON}) for noon in ("13/03/2023 12:00", "13 Mar 2023 12:00", 2023031312)],
        ({"reward": "1,250.50"}, {"reward": 1250.5}),
        ({"reward": "0,5"}, {"reward": 0.5}),
        ({"reward": 1.125}, {"reward": 1.125}),
        ({"propensity": 1.0000000000000002}, {"propensity": 1}),
    ],
)
def test_a_message_reads_the_same_alone_and_among_others(given, read):
    others = [impression("x", 0, reward="2,5"), impression("y", 0, timestamp="03/13/2023 12:00")]
    for neighbours in ([], others):
        rows, rejects = parse([impression("e", 0, **given), *neighbours])
        assert not rejects
        assert {key: rows[0][key] for key in read} == read


def test_a_doubtful_number_needs_the_setting():
    message = impression("e", 0, reward="1,200")
    assert "table.decimal" in parse([message])[1][0]
    assert [parse([message], decimal=mark)[0][0]["reward"] for mark in ".,"] == [1200, 1.2]
    rows, _ = parse([impression("a", 0, reward="1.200"), impression("b", 0, reward=1.125)], decimal=",")
    assert [row["reward"] for row in rows] == [1200, 1.125]


def test_seconds_since_1970_that_look_like_a_date_are_seconds_when_their_day_has_come():
    (row,), _ = parse([impression("e", 0, timestamp=2024030112)], now=2024030200)
    assert row["time"].year == 2034


def test_a_run_of_the_first_release_keeps_its_ids():
    (row,), _ = parse([impression("e", 0, user="7.0")], encoding=Encoding(item_features=1, user_features=1))
    assert row["user_id"] == "7.0"


def test_nested_keys_and_a_named_user_that_is_absent():
    message = {"timestamp": START, "action": {"id": 101}}
    (row,), _ = parse([message], item_id="action.id", user_id="visitor.id")
    assert (row["item_id"], row["user_id"]) == ("101", ANONYMOUS)


def test_a_file_is_judged_by_its_whole_columns():
    read = parser(now=2 * 10**9).parse_file
    rows, rejects = sort_out(read("thousands.csv", EXPORTS / "thousands.csv", False))
    assert (sum(row["reward"] for row in rows) / 200, rejects) == (537.5, {})
    text = "timestamp,user_id,item_id,reward\n01/03/2023,u,a,0\n13/03/2023,u,a,0\n"
    assert [row["time"].month for row in sort_out(read("days.csv", text.encode(), False))[0]] == [3, 3]


def test_learn_counts_an_export_as_replay_does(tmp_path):
    rows = pd.read_csv(EXPORTS / "null-users.csv", dtype=str, keep_default_na=False)
    rows = rows.drop(columns="event_id", errors="ignore").rename_axis("request").reset_index()
    rows["item_id"] += ".0"
    messages = rows.to_dict("records")
    before_the_clicks = [message | {"reward": 0} for message in messages[:150]]
    drop_file(tmp_path / "in", "1.jsonl", [*before_the_clicks, *messages])
    live = {"impressions": {"folder": str(tmp_path / "in")}, "wait_seconds": 86_400}
    config = {"policies": {"hlinucb": {}}, "live": live, "table": {"event_id": "request"}}
    run = banditlib.learn(config, tmp_path / "run", drain=True)

    report = banditlib.report(run)
    codes = {finding["code"] for finding in report["findings"]}
    assert (report["events"], report["rejected"], report["logged_ctr"]) == (200, 150, pytest.approx(0.2))
    assert codes >= {"duplicates", "many_conflicts", "anonymous_visits"}
    assert not codes & {"many_rejects", "some_rejects"}
    assert (len(run.user_state), run.events["user_id"].isna().sum()) == (4, 87)
    assert sorted(run.item_state["item_id"]) == ["101", "102", "103", "104"]


def test_without_ids_learn_leaves_out_a_copied_file_and_warns_of_identical_messages(tmp_path):
    sent = [impression(None, second, reward=second % 2) for second in (0, 1, 1, 2)]
    for names in (["a (1).jsonl", "a.jsonl"], ["a (2).jsonl"]):
        for name in names:
            drop_file(tmp_path / "in", name, sent)
        run = learn(tmp_path, impressions={"folder": str(tmp_path / "in")})
    assert (len(run.events), len(run.rejects)) == (4, 8)
    copies = [subject for message, subject in notices(run) if message == Code.COPIED_FILE]
    assert copies == [f"{tmp_path}/in/a ({copy}).jsonl repeats {tmp_path}/in/a.jsonl" for copy in (1, 2)]
    assert (Code.IDENTICAL_ROWS, "") in notices(run)
