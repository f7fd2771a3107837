import gzip
import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from banditlib.core.errors import BanditError
from banditlib.core.events import Events, Items
from banditlib.core.notices import Code, Notice
from banditlib.formats.lines import MAX_LINE_BYTES, open_bytes
from banditlib.formats.records import Reject
from banditlib.formats.yahoo.line import R6A, R6B, BadLineError, parse_line
from banditlib.formats.yahoo.reader import YahooReader
from tests.logs import only, parse, plain
from tests.worlds import DATA

CLEAN = (DATA / "r6a-clean.20090501").read_bytes()
CLEAN_R6B = (DATA / "r6b-clean.20111002").read_bytes()


def events_of(parsed):
    return [row for events in only(Events, parsed) for row in plain(events)]


def items_of(parsed):
    found = only(Items, parsed)
    return {id_: tuple(row) for items in found for id_, row in zip(items.ids.to_pylist(), items.features, strict=True)}


def read_file(path):
    with open_bytes(path) as stream:
        return list(YahooReader(path.name).read(stream))


def slow_parse(text, dialect):
    events, items, rejects = [], {}, []
    for number, raw in enumerate(text.split(b"\n"), 1):
        if not raw.strip():
            continue
        try:
            line = parse_line(raw, dialect)
        except BadLineError as bad:
            rejects.append((number, bad.reason))
            continue
        pool, context = sorted(article.id for article in line.pool), np.float32(line.context).tolist()
        events.append((len(events), line.seconds * 10**6, line.click, 1 / len(pool), "", line.shown, pool, context))
        for article in line.pool:
            items.setdefault(article.id, article.features)
    return events, items, rejects


@pytest.mark.parametrize(
    ("name", "events", "clicks", "rejected"),
    [
        ("r6a-clean.20090501", 300, 26, []),
        ("r6a-windows.txt", 300, 26, []),
        ("r6a-odd-article.txt", 300, 26, []),
        ("r6a-bad-lines.txt", 300, 26, [21, 202]),
        ("r6b-clean.20111002", 200, 13, []),
    ],
)
def test_sample_files(name, events, clicks, rejected):
    parsed = read_file(DATA / name)
    found = Events.concatenate(only(Events, parsed))
    assert (len(found), found.reward.sum()) == (events, clicks)
    assert [reject.line for reject in only(Reject, parsed)] == rejected


@pytest.mark.parametrize("name", ["r6a-windows.txt", "r6a-bad-lines.txt"])
def test_messy_files_give_the_clean_events(name):
    parsed = read_file(DATA / name)
    assert (events_of(parsed), items_of(parsed)) == (events_of(parse(CLEAN)), items_of(parse(CLEAN)))


def test_first_line_is_read_field_by_field():
    _, time, click, propensity, _, shown, pool, context = events_of(parse(CLEAN))[0]
    assert (time, click, propensity, shown, len(pool)) == (1241160900 * 10**6, 0, 0.2, "900101", 5)
    np.testing.assert_allclose(context, [1, 0.218069, 0.376233, 0.010122, 0.009312, 0.386263], rtol=1e-7)
    assert items_of(parse(CLEAN))["900100"] == (1, 0.005796, 0.007672, 0.001739, 0.937058, 0.047736)


def test_an_index_outside_the_format_is_one_notice():
    parsed = read_file(DATA / "r6a-odd-article.txt")
    assert [notice[:2] for notice in only(Notice, parsed)] == [(Code.IGNORED_INDEX, "article 900102")]
    assert items_of(parsed)["900102"] == (0,) * 6


def test_an_article_keeps_its_first_features():
    parsed = parse(b"1 a 0 |user 1:1.0 |a 1:1.0\n2 a 0 |user 1:1.0 |a 1:2.0\n")
    assert items_of(parsed)["a"][0] == 1
    assert only(Notice, parsed) == [Notice(Code.FIRST_FEATURES_KEPT, "a", 1)]


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        (b"time,item,click", "does not start with"),
        (b"1.5 a 0 |user 1:1.0 |a", "whole seconds"),
        (b"1 a 2 |user 1:1.0 |a", "not 0 or 1"),
        (b"1 a 0 |user 1:inf |a", "not a finite number"),
        (b"1 a 0 |user 1:1.0 |a 1:1e999", "beyond"),
        (b"1 a 0 |user 1:1.0 1:2.0 |a", "given twice"),
        (b"1 a 0 |user 1 2 |a", "not written as in R6A"),
        (b"1 a 0 |user 1:1.0 |a |b |a", "an article twice"),
        (b"1 a 0 |user 1:1.0 |a | ", "no id"),
        (b"1 a 0 |user 1:1.0", "not in its pool"),
        (b"1 a 0 |user 1:1.0 |a |\xff", "not UTF-8"),
    ],
)
def test_reasons(line, reason):
    (reject,) = parse(line, R6A)
    assert reason in reject.reason


PIECES = [
    b"",
    b" ",
    b"|",
    b"\t",
    b"\r",
    b"\n",
    b":",
    b".",
    b"-",
    b"0",
    b"1",
    b"7",
    b"e-3",
    b"nan",
    b"\xff",
    b"\0",
    b" |",
]
EDITS = st.lists(
    st.tuples(st.integers(0, 5), st.integers(0, 200), st.integers(0, 12), st.sampled_from(PIECES)), max_size=6
)


@pytest.mark.parametrize(("sample", "dialect"), [(CLEAN, R6A), (CLEAN_R6B, R6B)], ids=["R6A", "R6B"])
@given(edits=EDITS, block_bytes=st.sampled_from([97, 1000, 2**16]))
def test_the_scanner_agrees_with_the_plain_parser(sample, dialect, edits, block_bytes):
    lines = sample.splitlines()[:6]
    for line, at, length, piece in edits:
        lines[line] = lines[line][:at] + piece + lines[line][at + length // 4 :]
    text = b"\n".join(lines)
    parsed = parse(text, dialect, block_bytes)
    rejects = [(reject.line, reject.reason) for reject in only(Reject, parsed)]
    assert (events_of(parsed), items_of(parsed), rejects) == slow_parse(text, dialect)


def test_the_order_of_candidates_changes_nothing():
    shuffler, lines = random.Random(0), []
    for line in CLEAN.splitlines():
        head, user, *pool = line.split(b" |")
        lines.append(b" |".join([head, user, *shuffler.sample(pool, len(pool))]))
    parsed = parse(b"\n".join(lines))
    assert events_of(parsed) == events_of(parse(CLEAN))
    assert len(only(Events, parsed)[0].pool_offsets) == len(only(Events, parse(CLEAN))[0].pool_offsets)


def test_large_pools_of_many_articles():
    rng = np.random.default_rng(0)
    pools = [rng.permutation(5000)[:1500] for _ in range(4)]
    text = "\n".join(f"1 id-{pool[7]} 0 |user 1 " + " ".join(f"|id-{item}" for item in pool) for pool in pools).encode()
    assert events_of(parse(text)) == slow_parse(text, R6B)[0]


def test_gzip_is_told_by_content_and_may_have_several_members(tmp_path):
    (tmp_path / "log").write_bytes(gzip.compress(CLEAN[:1000]) + gzip.compress(CLEAN[1000:]))
    (tmp_path / "plain.gz").write_bytes(CLEAN)
    for name in ("log", "plain.gz"):
        assert events_of(read_file(tmp_path / name)) == events_of(parse(CLEAN))


def test_damaged_gzip_is_an_error_that_names_the_file(tmp_path):
    with pytest.raises(BanditError, match=r"r6a-cut-short\.gz is cut short"):
        read_file(DATA / "r6a-cut-short.gz")
    damaged = bytearray(gzip.compress(CLEAN))
    damaged[-6] ^= 1
    (tmp_path / "crc.gz").write_bytes(damaged)
    with pytest.raises(BanditError, match=r"crc\.gz is not valid gzip"):
        read_file(tmp_path / "crc.gz")


@pytest.mark.parametrize("ending", [b"", b"\n"])
def test_a_line_over_the_limit_is_an_error(ending):
    assert len(only(Reject, parse(CLEAN + b"x" * MAX_LINE_BYTES + ending, block_bytes=2**18))) == 1
    with pytest.raises(BanditError, match="line 301 is longer than 1,048,576 bytes"):
        parse(CLEAN + b"x" * (MAX_LINE_BYTES + 1) + ending, block_bytes=2**18)
