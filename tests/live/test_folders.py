"""Folders as sources: what is learnt is what was sent, and the rest is said."""

import gzip
import os
import subprocess
import sys

import pandas as pd
import pytest

import banditlib
from banditlib.core.live_settings import SourceSettings
from banditlib.core.notices import Code
from banditlib.engines.embedded import EmbeddedEngine
from banditlib.engines.spark import folders
from banditlib.store.listing import Files
from tests.live.traffic import (
    START,
    as_learnt,
    as_sent,
    drop_file,
    impression,
    learn,
    part,
    split_rewards,
    visits,
)
from tests.live.versions import notices
from tests.logs import assert_same_tables, stored

SCRAMBLED = (3, 5, 0, 2, 4, 1)  # The order in which six parts of 50 seconds arrive.


def test_a_scrambled_backlog_of_one_stream_is_learnt_whole_and_in_order(engine, tmp_path):
    sent = list(visits(300))
    for event in sent[::3]:
        del event["event_id"]
    stray = impression("far later", 10**6, reward=1)
    for number in SCRAMBLED:
        drop_file(tmp_path / "in", f"{number} %20:[é].jsonl", part(sent, number) + [stray] * (number == 3))
    run = learn(tmp_path, engine, wait_seconds=5, impressions={"folder": str(tmp_path / "in"), "max_per_batch": 2})
    assert as_learnt(run) == as_sent([*sent, stray])
    assert run.progress["events"].tolist() == [0, 0, 50, 251]  # As soon as no unread file can come before them.
    assert (len(run.rejects), notices(run)) == (0, {})


def test_scrambled_backlogs_of_two_streams_keep_every_reward(tmp_path, traffic_goes_on):
    sent = list(visits(300))
    impressions, clicks = split_rewards(sent)
    impressions[7] |= {"reward": 5}
    drop_file(tmp_path / "shown", "last.jsonl", [impression("far later", 10**6)])
    for number in SCRAMBLED:
        drop_file(tmp_path / "shown", f"{number}.jsonl", part(impressions, number))
    for number in (6, *reversed(SCRAMBLED)):
        drop_file(tmp_path / "clicks", f"{number}.jsonl", part(clicks, number))
    run = learn(
        tmp_path,
        wait_seconds=5,
        impressions={"folder": str(tmp_path / "shown"), "max_per_batch": 4},
        rewards={"folder": str(tmp_path / "clicks"), "options": {"maxFilesPerTrigger": 3}},
    )
    assert as_learnt(run) == as_sent(sent)
    assert (len(run.rejects), notices(run)) == (0, {(Code.IGNORED_REWARD, ""): 1})


def test_a_file_that_changes_is_reported_once_and_one_that_is_old_or_was_empty_is_read(tmp_path, caplog):
    folder = tmp_path / "in"
    source = {"folder": str(folder), "options": {"maxFileAge": "1h"}}
    sent = list(visits(250))
    for number, name in enumerate(("grown", "same time", "untouched")):
        drop_file(folder, f"{name}.jsonl", part(sent, number))
    drop_file(folder, "empty.jsonl", [])
    assert notices(learn(tmp_path, impressions=source)) == {}
    assert "live.impressions.options.maxFileAge has no effect" in caplog.text

    moment = (folder / "same time.jsonl").stat().st_mtime
    for name, number in (("grown", 4), ("same time", 4), ("empty", 3), ("old", 4)):
        drop_file(folder, f"{name}.jsonl", part(sent, number) * (1 + (name in ("grown", "same time"))))
    os.utime(folder / "same time.jsonl", (moment, moment))
    os.utime(folder / "old.jsonl", (START - 7_200, START - 7_200))
    expected = {(Code.REWRITTEN_FILE, str(folder / f"{name}.jsonl")): 1 for name in ("grown", "same time")}
    for _ in range(2):
        run = learn(tmp_path, impressions=source)
        assert (as_learnt(run), notices(run)) == (as_sent(sent), expected)
    assert caplog.text.count("grown.jsonl") == 1
    assert any("grown.jsonl" in warning for warning in banditlib.report(run)["warnings"])


def test_the_engines_give_the_same_rows_and_resume_each_other(spark, tmp_path):
    impressions, clicks = split_rewards(visits(200))
    sources = {"impressions": {"folder": str(tmp_path / "shown")}, "rewards": {"folder": str(tmp_path / "clicks")}}
    turns = {"spark": ["spark"] * 3, "embedded": ["embedded"] * 3, "mixed": ["spark", "embedded", "spark"]}
    for number in range(3):
        drop_file(tmp_path / "shown", f"{number}.jsonl", [*part(impressions, number), impressions[0], "bad"])
        drop_file(tmp_path / "clicks", f"{number}.jsonl", part(clicks, number))
        for name, engines in turns.items():
            learn(tmp_path / name, engines[number], wait_seconds=20, **sources)

    for name in ("embedded", "mixed"):
        run, expected = tmp_path / name / "run", tmp_path / "spark" / "run"
        assert_same_tables(run, expected)
        for table in ("segments", "events", "items", "rejects", "messages"):
            assert stored(run, table).equals(stored(expected, table)), table


def test_a_folder_is_listed_as_spark_lists_it(spark, tmp_path):
    for name in ("a", "day=1/b c%20", "_day=2/c", "_temporary/d", ".hidden/e", "_SUCCESS", ".f", "g._COPYING_"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("{}")
    source = SourceSettings(folder=str(tmp_path))
    expected = [f"{tmp_path}/{name}" for name in ("_day=2/c", "a", "day=1/b c%20")]
    assert sorted(EmbeddedEngine().folder_names(source)) == sorted(folders.folder_names(spark, source)) == expected


@pytest.mark.parametrize("cleaning", ["delete", "archive"])
def test_files_are_cleaned_away_once_they_are_stored(tmp_path, cleaning):
    sent = list(visits(100))
    for number in range(2):
        drop_file(tmp_path / "in", f"{number}.jsonl", part(sent, number))
    options = {"cleanSource": cleaning, "sourceArchiveDir": str(tmp_path / "old")}

    run = learn(tmp_path, impressions={"folder": str(tmp_path / "in"), "options": options})

    assert (as_learnt(run), list((tmp_path / "in").iterdir())) == (as_sent(sent), [])
    assert len(list(tmp_path.glob(f"old{tmp_path}/in/*.jsonl"))) == (2 if cleaning == "archive" else 0)


@pytest.mark.parametrize("spelling", ["file://{}/in/", "file:{}//in", "file://{}/./in", "{}/link/"])
def test_each_file_is_read_once_however_its_folder_is_spelt(tmp_path, spelling):
    sent = list(visits(150))
    for number in range(3):
        drop_file(tmp_path / "in", f"{number}.jsonl", part(sent, number))
    (tmp_path / "link").symlink_to(tmp_path / "in")
    for _ in range(2):
        run = learn(tmp_path, impressions={"folder": spelling.format(tmp_path), "max_per_batch": 2})
    assert (as_learnt(run), len(run.rejects), notices(run)) == (as_sent(sent), 0, {})


def test_a_file_that_goes_while_it_is_looked_up_is_taken_as_gone(tmp_path, monkeypatch):
    answers = iter([True, False])
    monkeypatch.setattr(Files, "exists", lambda files, path: next(answers))
    assert Files().status(str(tmp_path / "gone.jsonl")) is None


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such a name")
def test_a_name_that_is_not_text_is_refused_until_it_is_changed(tmp_path):
    name = os.fsdecode(b"caf\xe9.jsonl")
    drop_file(tmp_path / "in", name, visits(50))
    with pytest.raises(banditlib.BanditError, match=r"cannot read .*caf.*not valid UTF-8; rename it"):
        learn(tmp_path, impressions={"folder": str(tmp_path / "in")})
    (tmp_path / "in" / name).rename(tmp_path / "in" / "cafe.jsonl")
    assert len(learn(tmp_path, impressions={"folder": str(tmp_path / "in")}).events) == 50


def test_an_archive_inside_the_folder_is_refused(tmp_path):
    options = {"cleanSource": "archive", "sourceArchiveDir": str(tmp_path / "old")}
    with pytest.raises(banditlib.BanditError, match="sourceArchiveDir must lie outside"):
        learn(tmp_path, impressions={"folder": str(tmp_path), "options": options})


def test_a_local_folder_needs_no_java(tmp_path):
    drop_file(tmp_path / "in", "1.jsonl", visits(50))
    (tmp_path / "live.toml").write_text('policies.ucb1 = {}\nlive.impressions.folder = "in"')
    script = (
        "import sys, banditlib; banditlib.learn('live.toml', 'run', drain=True); assert 'pyspark' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    assert banditlib.report(tmp_path / "run")["events"] == 50


def test_large_files_of_another_file_system_are_read_in_pieces(spark, tmp_path, remote, monkeypatch):
    monkeypatch.setattr(folders, "WHOLE_BYTES", 300)
    sent = list(visits(151))
    frames = [pd.DataFrame(part(sent, number)) for number in range(3)]
    drop_file(tmp_path / "in", "small.jsonl", sent[150:])
    frames[0].to_parquet(tmp_path / "in" / "a.parquet")
    frames[1].to_csv(tmp_path / "in" / "b.csv", index=False, lineterminator="\r\n")
    (tmp_path / "in" / "c.jsonl.gz").write_bytes(
        gzip.compress(frames[2].to_json(orient="records", lines=True).encode())
    )
    run = learn(tmp_path, impressions={"folder": f"{remote}/in"})
    assert (as_learnt(run), len(run.rejects), notices(run)) == (as_sent(sent), 0, {})
