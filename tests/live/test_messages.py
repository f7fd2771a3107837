import gzip
import json

import pyarrow as pa
import pytest

from banditlib.core.encoding import Encoding, Numeric
from banditlib.core.messages import PAYLOADS
from banditlib.core.notices import Code, Notice
from banditlib.formats.messages import lines as message_files
from banditlib.formats.messages import parser as reader
from banditlib.formats.messages.columns import Carried
from banditlib.formats.messages.parser import PARSED, MessageParser, table_encoding
from banditlib.formats.records import Reject
from banditlib.formats.table.encoding import to_events
from banditlib.formats.table.settings import TableSettings
from banditlib.live.kafka_source import lost_ranges
from banditlib.live.lanes import Lane
from banditlib.live.parsing import parse_payloads
from tests.live.traffic import START, impression, reward

PLAIN = Encoding(item_features=1, user_features=1)


def parser(joined=True, encoding=PLAIN):
    return MessageParser(TableSettings(), "event_id", joined, encoding, (START + 1000) * 10**6)


def sort_out(parsed):
    parsed = list(parsed)
    rows = pa.concat_tables([PARSED.empty_table(), *(part for part in parsed if isinstance(part, pa.Table))])
    return rows.sort_by("line").to_pylist(), {part.line: part.reason for part in parsed if isinstance(part, Reject)}


def parse(messages, is_reward=False, **options):
    payloads = [m if m is None or isinstance(m, bytes) else json.dumps(m, indent=1).encode() for m in messages]
    return sort_out(parser(**options).parse_messages("topic/0", enumerate(payloads, 10), is_reward))


@pytest.mark.parametrize(
    ("message", "reason"),
    [
        (None, "not one JSON object"),
        (b"\xff\xfe", "not one JSON object"),
        (b"[1]", "not one JSON object"),
        (b"[" * 100_000, "not one JSON object"),
        ({"hello": 1}, "has no column"),
        (impression(None, 0), "has no column 'event_id'"),
        (impression("1.2E+15", 0), "rounded"),
        (impression("NULL", 0), "the event_id is missing"),
        (impression("e", 0, timestamp="1.7E+9"), "digits were lost"),
        (impression("e", 0, timestamp="01/02/2023 10:00"), "the day or the month first"),
        (impression("e", 0, item="c"), "not among its candidates"),
        (impression("e", 0, propensity=2), "outside (0, 1]"),
        (impression("e", 0, timestamp="soon"), "timestamp is not"),
        (impression("e", 5000), "in the future"),
        (impression("e", 0, candidates={"a": [1]}), "candidates"),
    ],
)
def test_a_bad_message_is_rejected_and_its_neighbours_are_kept(message, reason):
    rows, rejects = parse([impression("first", 0), message, impression("last", 1)])
    assert [(row["line"], row["event_id"]) for row in rows] == [(10, "first"), (12, "last")]
    assert list(rejects) == [11]
    assert reason in rejects[11]


def test_optional_keys_may_come_and_go():
    rows, rejects = parse([impression("a", 0, reward=1), impression(None, 1, reward=0, candidates=None)], joined=False)
    assert not rejects
    assert [(row["event_id"], row["reward"], row["candidates"]) for row in rows] == [
        ("a", 1, ["a", "b"]),
        (None, 0, None),
    ]


def test_a_reward_needs_no_time_and_an_id_may_be_a_number():
    rows, _ = parse([reward("a", 3, 2.5), {"event_id": 2**60 + 1, "reward": True}], is_reward=True)
    assert [(row["event_id"], row["reward"]) for row in rows] == [("a", 2.5), (str(2**60 + 1), 1)]
    assert (rows[0]["time"].timestamp(), rows[1]["time"]) == (START + 3, None)


def test_a_yahoo_models_context_is_read_as_features():
    encoding = table_encoding(Encoding(dialect="R6A", centres=[[1, 0, 0]], user_features=3, item_features=1))
    (row,), _ = parse([impression("a", 0, context=[1, 0.25, 0.75])], encoding=encoding)
    assert ([float(one["value"]) for one in row["features"]], row["user_id"]) == ([0.25, 0.75], None)


def test_a_decision_for_a_cluster_is_learnt_by_that_cluster_unless_features_say_otherwise():
    columns = [Numeric(name="age", mean=0, scale=1)]
    encoding = Encoding(item_features=1, user_features=2, user_columns=columns, centres=[[1, 0], [1, 5], [1, 9]])
    given = [("2", None), ("2", 5), ("3", None), ("visitor", None)]
    rows, _ = parse([impression("e", 0, user=user, age=age) for user, age in given], encoding=encoding)
    *_, events = to_events(
        Carried.of(encoding, TableSettings()).checked_rows(pa.Table.from_pylist(rows, PARSED)),
        encoding,
        TableSettings(),
    )
    assert events.user_ids.take(events.user).to_pylist() == ["2", "1", "0", "0"]


def test_files_may_be_csv_or_gzipped_and_a_damaged_one_is_one_reject():
    text = f"event_id;timestamp;reward\r\na;{START};1\r\nb;{START};x\r\n".encode()
    rows, rejects = sort_out(parser().parse_file("file:/in/r.csv", text, True))
    assert ([(row["file"], row["line"]) for row in rows], list(rejects)) == ([("file:/in/r.csv", 2)], [3])
    packed = gzip.compress(json.dumps(reward("a", 0)).encode())
    assert len(sort_out(parser().parse_file("r.jsonl.gz", packed, True))[0]) == 1
    for name in ("r.jsonl.gz", "r.parquet"):
        assert sort_out(parser().parse_file(name, packed[:-9], True)) == ([], {0: "the file cannot be read"})


def parse_lane(messages, offsets):
    """The rows and the lane of some rewards from Kafka, each of which arrived at its offset's second."""
    payloads = []
    for message, offset in zip(messages, offsets, strict=True):
        place = {"is_reward": True, "file": "t/0", "line": offset, "arrived": (START + offset) * 10**6}
        payloads.append(place | {"payload": json.dumps(message).encode()})
    batches = parse_payloads(parser(), [pa.RecordBatch.from_pylist(payloads, PAYLOADS)])
    *rows, last = pa.Table.from_batches(batches).to_pylist()
    return rows, Lane.from_json(last["lane"])


def test_a_reward_without_a_time_takes_that_of_its_arrival_and_is_counted():
    rows, lane = parse_lane([reward("a", 3), {"event_id": "b", "reward": 1}], [8, 9])
    assert {row["event_id"]: row["time"].timestamp() - START for row in rows} == {"a": 3, "b": 9}
    assert lane.notices == [Notice(Code.UNTIMED_REWARD, "", 1)]


@pytest.mark.parametrize(
    ("read", "earliest", "lost"),
    [
        ([12, 15, 18], 0, []),  # Gaps that the broker still holds are markers or aborted messages.
        ([10, 11, 12, 13, 14, 15, 16, 17, 18, 19], 20, []),  # They were deleted after they had been read.
        ([16, 17], 14, [range(10, 14)]),
        ([10, 11, 17, 18], 17, [range(12, 17)]),  # Retention overtook the reader.
        ([10], 90, [range(11, 90)]),
    ],
)
def test_only_offsets_that_were_neither_read_nor_kept_are_lost(read, earliest, lost):
    _, lane = parse_lane([reward("a", 0)] * len(read), read)
    assert lost_ranges(range(10, 20), [lane], range(earliest, 100)) == lost


def test_a_frame_of_a_schema_registry_is_taken_off_json_and_named_on_anything_else():
    frame = b"\x00\x00\x01\x86\x7b"
    payloads = [(0, frame + json.dumps(reward("a", 0)).encode()), (1, frame + b"\x02a\x02")]
    (reject, accepted) = parser().parse_messages("t/0", payloads, True)
    assert accepted["event_id"].to_pylist() == ["a"]
    assert (reject.line, "Avro" in reject.detail) == (1, True)


def test_what_a_file_has_but_is_not_used_is_noticed():
    rows = [f"e{number},{START},u,a,{value}" for number, value in enumerate(["1", "0", "", "0.0", "yes", "?"])]
    text = "\n".join(["An export", "event_id,timestamp,user_id,item_id,Reward", *rows])
    parts = list(parser().parse_file("in/a.csv", text.encode(), False))
    found = [part for part in parts if isinstance(part, Notice)]
    assert found == [Notice(Code.SKIPPED_LINES, "a.csv"), Notice(Code.IGNORED_REWARD, "", 3)]
    assert [row["reward"] for row in sort_out(parts)[0]] == [0] * 6


def test_a_file_is_parsed_in_chunks_and_a_late_fault_still_rejects_it_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(message_files, "CHUNK_BYTES", 200)
    monkeypatch.setattr(reader, "_SPOOL_BYTES", 200)
    lines = [json.dumps(reward(f"e{number}", number)) for number in range(30)]
    lines[10:12] = ["", " " * 3 * 2**20 + "{}"]
    packed = gzip.compress("\n".join(lines).encode())
    file = tmp_path / "r.jsonl.gz"
    file.write_bytes(packed)
    rows, rejects = sort_out(parser().parse_file(file.name, file, True))
    assert [(row["line"], row["event_id"]) for row in rows] == [
        (n + 1, f"e{n}") for n in range(30) if n not in (10, 11)
    ]
    assert list(rejects) == [12]
    file.write_bytes(packed[:-9])
    assert sort_out(parser().parse_file(file.name, file, True)) == ([], {0: "the file cannot be read"})


def test_small_files_that_are_parsed_together_keep_their_own_names_lines_and_times():
    payloads = []
    for number in range(200):
        lines = ["", json.dumps(reward(f"e{number}", number)), "bad", json.dumps({"event_id": "x", "reward": 1})]
        place = {"is_reward": True, "file": f"{number}.jsonl", "arrived": (START + number + 500) * 10**6}
        payloads.append(place | {"payload": "\n".join(lines).encode()})
    batches = parse_payloads(parser(), [pa.RecordBatch.from_pylist(payloads, PAYLOADS)])
    rows = pa.Table.from_batches(batches).to_pylist()
    found = {(row["file"], row["line"]): row["text"] or row["time"].timestamp() - START for row in rows if row["file"]}
    assert found == {(f"{n}.jsonl", line): v for n in range(200) for line, v in ((2, n), (3, "bad\n"), (4, n + 500))}
    lanes = [Lane.from_json(row["lane"]) for row in rows if row["lane"]]
    assert [(lane.file, lane.oldest) for lane in lanes] == [(f"{n}.jsonl", (START + n) * 10**6) for n in range(200)]
    assert sum(notice.events for lane in lanes for notice in lane.notices) == 200


def test_a_very_long_file_name_is_no_fault():
    assert (
        len(sort_out(parser().parse_file("%D0%B6" * 80 + ".jsonl", json.dumps(reward("a", 0)).encode(), True))[0]) == 1
    )
