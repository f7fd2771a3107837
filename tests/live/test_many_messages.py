"""Messages that are read together, or by several tasks, give what each gives alone."""

import gzip
import io
import json
import re
import threading

import numpy as np
import pyarrow as pa
import pytest

import banditlib
from banditlib.core.extras import CODED_LISTS
from banditlib.core.messages import ID_BUCKETS
from banditlib.core.notices import Notice, added_up
from banditlib.engines.embedded import EmbeddedEngine
from banditlib.formats.messages import lines as message_files
from banditlib.formats.messages import lines as regular_messages
from banditlib.formats.messages.lines import Lines, line_chunks
from banditlib.formats.messages.parser import MessageParser
from banditlib.formats.messages.template import fitting, template_of
from banditlib.formats.table.coded import take_rows
from banditlib.live import id_index, log, message_rows
from banditlib.live.join import FIELDS, Entries
from banditlib.store.snapshot import open_table
from banditlib.store.storage import Disk
from banditlib.training.trainer import Trainer
from tests.live.test_messages import parser, sort_out
from tests.live.traffic import START, as_learnt, as_sent, drop_file, impression, learn, part, split_rewards, visits

ODD_VALUES = {
    "event_id": [None, 7, 2**60 + 1, 7.0, "", "NULL", "2024-01-01", "1.2E+15"],
    "timestamp": [None, START + 0.25, (START + 3) * 1000, "2023-11-14T22:13:20Z", "soon", str(START), 2023111422],
    "user_id": [None, 5, 5.0, "5.0", "2024-01-01 10:00:00", True, "é"],
    "userId": ["other"],
    "item_id": [None, "b", "c", 1.5],
    "candidates": [None, [], "a|b", ["a", None], ["a", "a"], ["a", 1], {"a": 1}, ["2024-01-01", "a"]],
    "propensity": [None, 1, "0,5", 0, float("nan"), 1.0005],
    "reward": [None, True, 1.125, "1.125", "x", 1e13],
    "position": [2, "top"],
}
ODD_PAYLOADS = [b"{}", b"[]", b'{"a":1}{"a":2}', b'{"a":"}', b'{"}', b'{"a":{}', b'{"user_id":"\xff"}', b'{"\xff":1}']


def traffic(seed, odd_share):
    rng = np.random.default_rng(seed)
    for number in range(120):
        message = impression(f"e{number}", number, reward=number % 2)
        for key, values in ODD_VALUES.items():
            if rng.random() < odd_share:
                message[key] = values[rng.integers(len(values))]
        payload = json.dumps(message, indent=1 if rng.random() < odd_share else None).encode()
        if rng.random() < odd_share:
            payload = [b"\0\0\0\0\1" + payload, b" " + payload, *ODD_PAYLOADS][rng.integers(2 + len(ODD_PAYLOADS))]
        yield payload


def outcome(parts):
    parts = list(parts)
    return sort_out(parts), added_up(one for one in parts if isinstance(one, Notice))


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize(("joined", "is_reward"), [(False, False), (True, False), (True, True)])
def test_messages_read_together_give_what_they_give_one_by_one(monkeypatch, seed, joined, is_reward):
    monkeypatch.setattr(regular_messages, "_LEAST_MESSAGES", 2)
    payloads = list(traffic(seed, odd_share=0.01 * (1 + seed % 4)))
    together = parser(joined).parse_many("t/0", Lines(10 + np.arange(len(payloads)), pa.array(payloads)), is_reward)
    assert outcome(together) == outcome(parser(joined).parse_messages("t/0", enumerate(payloads, 10), is_reward))


@pytest.mark.parametrize("separators", [(",", ":"), (", ", ": ")])
def test_a_message_that_fits_the_template_is_what_json_makes_of_it(separators):
    """Each is the first with a few bytes changed."""
    rng = np.random.default_rng(0)
    record = {"id": "é1", "n": -10.5e3, "k": 12, "candidates": ["a", "", "b,c"], "last": "}"}
    first = json.dumps(record, separators=separators, ensure_ascii=False).encode()
    payloads = []
    for _ in range(20_000):
        place, added = rng.integers(1, len(first) - 1), rng.choice(list(b'01.eE+-",:[]{} \\\t\nx'), rng.integers(3))
        changed = first[:place] + bytes(added.tolist()) + first[min(place + rng.integers(3), len(first) - 1) :]
        if "é".encode() in changed:
            payloads.append(changed + b"\r\n"[rng.integers(3) :])
    template = template_of(first, "candidates")
    payloads = [one for one in payloads if not re.search(rb"[eE]\+?\d\d", one)]  # A huge number sends all to Arrow.

    fits, columns = fitting(pa.array(payloads), template)

    assert 1_000 < fits.sum() < len(payloads)
    assert columns.to_pylist() == [json.loads(payloads[place]) for place in np.flatnonzero(fits)]
    assert fitting(pa.array([first, first.replace("é".encode(), b"\xff")]), template) is None
    assert fitting(pa.array([first, first.replace(b"12", b"1e999")]), template) is None
    assert fitting(pa.array([first, first.replace(b"12", b"1" * 30)]), template) is None


@pytest.mark.parametrize("seed", range(3))
def test_rows_with_coded_lists_are_taken_as_arrow_takes_them(seed):
    rng = np.random.default_rng(seed)
    ids = [*"abcdefgh", None if seed % 2 else "i"]
    lists = [[ids[n] for n in rng.integers(9, size=size)] if size < 4 else None for size in rng.integers(5, size=40)]
    table = pa.table({"n": range(40), "pool": pa.array(lists, CODED_LISTS), "none": pa.nulls(40, pa.string())}).slice(3)
    rows = rng.integers(len(table), size=25 * seed)
    assert take_rows(table, rows).to_pylist() == table.take(rows).to_pylist()
    assert take_rows(table, rows).schema == table.schema


@pytest.mark.parametrize(("stored", "wanted"), [(1, 40), (7, 3), (64, 40), (1_000, 5), (1_000, 2_000), (9, 0)])
def test_the_index_finds_every_entry_of_the_wanted_ids(stored, wanted, tmp_path):
    rng = np.random.default_rng(stored + wanted)
    numbers = rng.integers(1, 99, size=(FIELDS, stored))
    numbers[0] = rng.integers(-stored, stored, size=stored)
    keys = rng.integers(-stored - 2, stored + 2, size=wanted)
    index = id_index.IndexView(Disk(), str(tmp_path))
    index = index._replace(files=list(index.write(list(map(Entries, np.array_split(numbers, 3, axis=1))), forgotten=0)))
    (found,) = index.find(keys, range(ID_BUCKETS))
    assert sorted(found.numbers.T.tolist()) == sorted(numbers.T[np.isin(numbers[0], keys)].tolist())


def test_one_bad_message_sends_only_its_neighbours_the_slow_way(monkeypatch):
    payloads = [json.dumps(impression(f"e{n}", 0, user=None if n % 3 else "u")).encode() for n in range(5_000)]
    payloads[1_234] = b"{oops}"
    alone = []
    monkeypatch.setattr(MessageParser, "parse_messages", lambda self, file, messages, _: alone.extend(messages) or [])
    rows, _ = sort_out(parser().parse_many("t/0", Lines(np.arange(5_000), pa.array(payloads)), False))
    assert len(rows) + len(alone) == 5_000
    assert 1 <= len(alone) <= 256


@pytest.mark.parametrize("content", [b"{1}\n\n{22}\r\n  \n{333}\n{4}", b"\n\n{1}\n" + b"x" * 30 + b"\n{2}\n"])
def test_any_two_spans_of_a_file_have_its_lines_once(content, monkeypatch):
    def lines(span=None):
        chunks = line_chunks(io.BytesIO(content), span)
        return [line for chunk in chunks for line in zip(chunk.numbers, chunk.payloads.to_pylist(), strict=True)]

    expected = [(number, line) for number, line in enumerate(content.splitlines(True), 1) if line.strip()]
    monkeypatch.setattr(message_files, "CHUNK_BYTES", 4)
    assert lines() == expected
    for cut in range(1, len(content)):
        assert lines(range(cut)) + lines(range(cut, len(content))) == expected


def test_files_and_joins_that_tasks_share_give_every_event_in_order(engine, tmp_path, monkeypatch, traffic_goes_on):
    """Each batch adds a file to the index of ids, and the last repeats ids from files that have been merged."""
    monkeypatch.setattr("banditlib.engines.spool._LEAST_SPAN_BYTES", 500)
    monkeypatch.setattr("banditlib.live.log.CHUNK_MESSAGES", 10)
    monkeypatch.setattr(id_index, "_FILES_MERGED", 2)
    sent = list(visits(250))
    impressions, clicks = split_rewards(sent)
    for number in range(5):
        drop_file(tmp_path / "in", f"{number}.jsonl", part(impressions, number))
    drop_file(tmp_path / "in", "5.jsonl", [*impressions[::10], impression("far later", 10**5)])
    drop_file(tmp_path / "rewards", "all.jsonl", [])
    (tmp_path / "rewards" / "all.jsonl").write_bytes(gzip.compress("\n".join(map(json.dumps, clicks * 9)).encode(), 0))
    folders = {"impressions": {"folder": str(tmp_path / "in"), "max_per_batch": 1}}
    run = learn(tmp_path, engine, wait_seconds=100, rewards={"folder": str(tmp_path / "rewards")}, **folders)
    assert as_learnt(run) == as_sent(sent)
    assert run.rejects["reason"].tolist() == ["a duplicate of an earlier message"] * (25 + 8 * len(clicks))


def test_the_number_of_a_joins_tasks_changes_no_row(tmp_path, monkeypatch):
    """Many events share a time, some messages are repeated or broken, and some rewards come late or never fit."""
    monkeypatch.setattr("banditlib.live.log.CHUNK_MESSAGES", 10)
    monkeypatch.setattr(message_rows, "CHUNK_MESSAGES", 10)
    monkeypatch.setattr(message_rows, "_LONGEST_PAGE", 3)
    impressions, clicks = split_rewards([one | {"timestamp": one["timestamp"] // 8 * 8} for one in visits(150)])
    for number in range(3):
        drop_file(tmp_path / "in", f"{number}.jsonl", [*part(impressions, number), impressions[0], {"no": "id"}])
        drop_file(tmp_path / "rewards", f"{number}.jsonl", clicks[number::3])
    live = {"impressions": {"folder": str(tmp_path / "in"), "max_per_batch": 1}, "wait_seconds": 10}
    live["rewards"] = {"folder": str(tmp_path / "rewards")}
    for cores in (1, 5):
        monkeypatch.setattr(EmbeddedEngine, "cores", cores)
        config = {"live": live, "policies": {"ucb1": {}}}
        run = banditlib.learn(config, tmp_path / str(cores), drain=True, engine="embedded")
    assert run.progress[["events", "logged_reward"]].sum().tolist() == [150, len(clicks)]
    for table, keys in {"events": ["start"], "messages": ["file", "line"], "rejects": ["file", "line"]}.items():
        order = [(key, "ascending") for key in ("segment", *keys)]
        one, five = (open_table(str(tmp_path / cores), table).to_table().sort_by(order) for cores in "15")
        assert len(one) > 5
        assert one.to_pylist() == five.to_pylist()


def test_a_micro_batch_is_joined_while_the_one_before_is_learnt(tmp_path, monkeypatch):
    joined, learn_next, settle = [threading.Event() for _ in range(4)], Trainer.learn_next, log.settle

    def settling(joiner, share):
        yield from settle(joiner, share)
        joined[joiner.segment].set()

    def learning(trainer, marker, *rest):
        assert marker.segment == 3 or joined[marker.segment + 1].wait(60)
        learn_next(trainer, marker, *rest)

    monkeypatch.setattr(log, "settle", settling)
    monkeypatch.setattr(Trainer, "learn_next", learning)
    sent = list(visits(150))
    for number in range(3):
        drop_file(tmp_path / "in", f"{number}.jsonl", part(sent, number))
    run = learn(tmp_path, "embedded", impressions={"folder": str(tmp_path / "in"), "max_per_batch": 1})
    assert as_learnt(run) == as_sent(sent)


def test_a_live_job_writes_each_checkpoint_that_falls_due_by_its_end(tmp_path, monkeypatch):
    monkeypatch.setattr("banditlib.store.direct.CHECKPOINT_INTERVAL", 1)
    sent = list(visits(150))
    for number in range(3):
        drop_file(tmp_path / "in", f"{number}.jsonl", part(sent, number))
    learn(tmp_path, "embedded", impressions={"folder": str(tmp_path / "in"), "max_per_batch": 1})
    for table in ("segments", "progress", "user_state"):
        folder = tmp_path / "run" / table / "_delta_log"
        assert max(folder.glob("*.json")).with_suffix(".checkpoint.parquet").exists()


def test_chunks_are_even_and_keep_the_rows_of_one_time_together(monkeypatch):
    monkeypatch.setattr(message_rows, "CHUNK_MESSAGES", 4)
    assert message_rows.chunks(np.array([0, 1, 2, 2, 3, 4, 5, 6, 7]), 2) == [slice(0, 4), slice(4, 6), slice(6, 9)]
    assert message_rows.chunks(np.arange(0), 2) == []
    assert len(message_rows.chunks(np.zeros(4_000), 2)) > 1
