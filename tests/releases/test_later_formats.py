"""Runs of the format versions after the first still open, serve and resume. `cases` says what each one adds."""

import shutil

import pytest

import banditlib
from banditlib.store.direct import DirectTables
from tests.releases.archives import (
    assert_answers_hold,
    assert_holds,
    assert_resumed_answers_hold,
    assert_resumed_as_the_release_did,
    recorded,
    unpacked,
)
from tests.releases.cases import EDITION_CASES, FORMAT_2_CASES, FORMAT_3_CASES, LIVE_CASES, UNDONE_RUN, LiveRun, answers

ARCHIVES = {"format-2": FORMAT_2_CASES, "format-3": FORMAT_3_CASES, "editions": EDITION_CASES}
CASES = [pytest.param(archive, case, id=case.name) for archive, cases in ARCHIVES.items() for case in cases]


@pytest.mark.parametrize(("archive", "case"), CASES)
def test_a_run_opens_serves_and_resumes(archive, case, tmp_path_factory, tmp_path):
    release = unpacked(archive, tmp_path_factory)
    folder = shutil.copytree(release / case.name, tmp_path / "case")
    assert_answers_hold(answers(case, folder / "out"), recorded(release, case)["stored"])

    run = case.resume(folder, engine="embedded")

    assert_resumed_as_the_release_did(release, case, run)
    assert_resumed_answers_hold(answers(case, run), recorded(release, case)["resumed"])


def test_a_live_run_that_was_rolled_back_opens_serves_resumes_and_keeps_its_versions(spark, tmp_path_factory, tmp_path):
    release = unpacked("format-4", tmp_path_factory)
    folder, then = shutil.copytree(release / UNDONE_RUN.name, tmp_path / "case"), recorded(release, UNDONE_RUN)
    assert_holds(answers(UNDONE_RUN, folder / "out"), then["stored"])

    run = UNDONE_RUN.resume(folder)

    assert_resumed_as_the_release_did(release, UNDONE_RUN, run)
    assert_holds(answers(UNDONE_RUN, run), then["resumed"])
    assert_holds(answers(UNDONE_RUN, banditlib.rollback(run, 2).path)["rankings"], then["stored"]["rankings"])


@pytest.mark.parametrize("case", LIVE_CASES, ids=lambda case: case.name)
def test_a_live_run_resumes_with_what_was_waiting_or_half_read(spark, case, tmp_path_factory, tmp_path):
    release = unpacked("live", tmp_path_factory)
    folder, then = shutil.copytree(release / case.name, tmp_path / "case"), recorded(release, case)
    assert_holds(answers(case, folder / "out"), then["stored"])

    run = case.resume(folder)

    assert_holds(answers(case, run), then["resumed"])
    events, expected = (banditlib.open_run(one).events.drop(columns="segment") for one in (run, folder / "resumed"))
    assert events.equals(expected)
    if not case.name.startswith("delta"):  # Its backlog now takes fewer segments.
        assert_resumed_as_the_release_did(release, case, run)


@pytest.mark.parametrize("table", ["messages", "segments", "progress"])
def test_a_live_run_may_be_killed_after_any_table_is_converted(table, tmp_path_factory, tmp_path, monkeypatch):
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

    assert_resumed_as_the_release_did(release, case, case.resume(folder))


def test_a_run_whose_markers_list_its_files_needs_no_checkpoint(spark, tmp_path_factory):
    release = unpacked("format-4", tmp_path_factory)
    shutil.rmtree(release / UNDONE_RUN.name / "out" / "_checkpoint")
    assert_resumed_as_the_release_did(release, UNDONE_RUN, UNDONE_RUN.resume(release / UNDONE_RUN.name))


@pytest.mark.parametrize(("archive", "case"), [("format-1", LiveRun()), ("live", LIVE_CASES[-1])], ids=["1", "delta"])
def test_any_other_is_refused_without_it(spark, archive, case, tmp_path_factory):
    folder = unpacked(archive, tmp_path_factory) / case.name
    shutil.rmtree(folder / "out" / "_checkpoint")
    with pytest.raises(banditlib.BanditError, match=r"only the checkpoint of .* says what an earlier release has read"):
        case.resume(folder)
