"""Runs of the format versions after the first still open, serve and resume. `cases` says what each one adds."""

import json
import shutil

import pytest

import banditlib
from banditlib.engines.opening import open_stored_run
from banditlib.live.join import LATE_REWARD
from banditlib.reporting import summary
from banditlib.store.direct import DirectTables
from tests.live.traffic import drop_file
from tests.logs import stored
from tests.releases.archives import (
    assert_answers_hold,
    assert_holds,
    assert_resumed_answers_hold,
    assert_resumed_as_the_release_did,
    comparable_rows,
    recorded,
    unpacked,
)
from tests.releases.cases import EDITION_CASES, FORMAT_2_CASES, FORMAT_3_CASES, LIVE_CASES, UNDONE_RUN, LiveRun, answers

pytestmark = pytest.mark.usefixtures("traffic_goes_on")  # The releases left the last wait unlearnt.

ARCHIVES = {"format-2": FORMAT_2_CASES, "format-3": FORMAT_3_CASES, "editions": EDITION_CASES}
OF_OWN_SHAPES = ("changed-items", "editions", "started")  # Each compiles the default policy once more.
CASES = [
    pytest.param(archive, case, id=case.name, marks=[pytest.mark.long] * (case.name in OF_OWN_SHAPES))
    for archive, cases in ARCHIVES.items()
    for case in cases
]


@pytest.mark.parametrize(("archive", "case"), CASES)
def test_a_run_opens_serves_and_resumes(archive, case, tmp_path_factory, tmp_path):
    release = unpacked(archive, tmp_path_factory)
    folder = shutil.copytree(release / case.name, tmp_path / "case")
    assert_answers_hold(answers(case, folder / "out"), recorded(release, case)["stored"])

    run = case.resume(folder, engine="embedded")

    assert_resumed_as_the_release_did(release, case, run)
    assert_resumed_answers_hold(answers(case, run), recorded(release, case)["resumed"])


def assert_resumed_but_for_the_items_that_came_back(release, run):
    """One that the rollback brought back now gets a whole period before it retires again."""
    then = release / UNDONE_RUN.name / "resumed"
    for name in ("events", "rejects", "metrics", "user_state"):
        assert_holds(comparable_rows(run, name), comparable_rows(then, name), name)
    found, expected = (banditlib.open_run(one).item_state.set_index("item_id")["updates"] for one in (run, then))
    assert found.reindex(expected.index, fill_value=0).equals(expected)  # Those that are merely offered are not stored.
    retired_in_undone_segment = stored(run, "items").to_pandas().query("segment == 3 and features.isna()")
    assert set(found.index) - set(expected.index) <= set(retired_in_undone_segment["item_id"])


def test_a_live_run_that_was_rolled_back_opens_serves_resumes_and_keeps_its_versions(spark, tmp_path_factory, tmp_path):
    release = unpacked("format-4", tmp_path_factory)
    folder, then = shutil.copytree(release / UNDONE_RUN.name, tmp_path / "case"), recorded(release, UNDONE_RUN)
    assert_answers_hold(answers(UNDONE_RUN, folder / "out"), then["stored"])

    run = UNDONE_RUN.resume(folder)

    assert_resumed_but_for_the_items_that_came_back(release, run)
    assert_holds(answers(UNDONE_RUN, banditlib.rollback(run, 2).path)["rankings"], then["stored"]["rankings"])


@pytest.mark.parametrize("case", LIVE_CASES, ids=lambda case: case.name)
@pytest.mark.long
def test_a_live_run_resumes_with_what_was_waiting_or_half_read(spark, case, tmp_path_factory, tmp_path, monkeypatch):
    release = unpacked("live", tmp_path_factory)
    folder, then = shutil.copytree(release / case.name, tmp_path / "case"), recorded(release, case)
    monkeypatch.setattr(summary, "open_stored_run", lambda _: open_stored_run(folder / "source"))  # It has moved.
    assert_answers_hold(answers(case, folder / "out"), then["stored"])

    run = case.resume(folder)

    events, expected = (banditlib.open_run(one).events.drop(columns="segment") for one in (run, folder / "resumed"))
    assert events.equals(expected)
    if not case.name.startswith("delta"):  # Its backlog now takes fewer segments, whose numbers seed the ties.
        assert_resumed_answers_hold(answers(case, run), then["resumed"])
        assert_resumed_as_the_release_did(release, case, run)


@pytest.mark.parametrize("table", ["messages", "segments", "progress"])
@pytest.mark.long
def test_a_live_run_may_be_killed_after_any_table_is_converted(spark, table, tmp_path_factory, tmp_path, monkeypatch):
    release, case, rewrite = unpacked("live", tmp_path_factory), LIVE_CASES[0], DirectTables.rewrite
    folder = shutil.copytree(release / case.name, tmp_path / "case")

    def rewrite_then_die(tables, name, *arguments):
        rewrite(tables, name, *arguments)
        if name == table:
            raise MemoryError

    with monkeypatch.context() as killing:
        killing.setattr(DirectTables, "rewrite", rewrite_then_die)
        with pytest.raises(MemoryError):
            case.resume(folder)
    assert_holds(answers(case, folder / "out")["rankings"], recorded(release, case)["stored"]["rankings"])

    case.learn(folder)

    assert_resumed_as_the_release_did(release, case, folder / "out")


def test_a_run_whose_markers_list_its_files_needs_no_checkpoint(spark, tmp_path_factory):
    release = unpacked("format-4", tmp_path_factory)
    shutil.rmtree(release / UNDONE_RUN.name / "out" / "_checkpoint")
    assert_resumed_but_for_the_items_that_came_back(release, UNDONE_RUN.resume(release / UNDONE_RUN.name))


@pytest.mark.parametrize(("archive", "case"), [("format-1", LiveRun()), ("live", LIVE_CASES[-1])], ids=["1", "delta"])
def test_any_other_is_refused_without_it(spark, archive, case, tmp_path_factory):
    folder = unpacked(archive, tmp_path_factory) / case.name
    shutil.rmtree(folder / "out" / "_checkpoint")
    with pytest.raises(banditlib.BanditError, match=r"only the checkpoint of .* says what an earlier release has read"):
        case.resume(folder)


@pytest.mark.long
def test_an_upgraded_live_run_takes_late_rewards_only_for_what_it_learns_from_then_on(
    spark, tmp_path_factory, monkeypatch
):
    monkeypatch.undo()
    case = LiveRun()
    folder = unpacked("format-1", tmp_path_factory) / case.name
    messages = stored(folder / "out", "messages").to_pandas()
    missed = messages.drop_duplicates("event_id", keep=False).sort_values("time")
    forgotten, waiting = missed.iloc[0], missed.iloc[-1]  # The release remembered an id for three waits of 30 s.
    learnt = missed[(waiting.time - missed["time"]).dt.total_seconds() >= 45].iloc[-1]
    case.learn(folder)
    before = banditlib.open_run(folder / "out").events["reward"].sum()
    late = [
        {"event_id": one.event_id, "timestamp": one.time.timestamp() + 900, "reward": 1}
        for one in (forgotten, learnt, waiting)
    ]
    drop_file(folder / "input" / "rewards", "late.jsonl", late)

    case.learn(folder)

    run = banditlib.open_run(folder / "out")
    assert run.events["reward"].sum() == before + 1
    assert run.rejects["detail"][run.rejects["reason"] == LATE_REWARD].tolist() == [learnt.event_id]
    assert json.loads(stored(run.path, "progress")["reward_flow"][-1].as_py())["unmatched"] == 1
