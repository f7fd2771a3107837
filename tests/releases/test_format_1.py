"""What commit cafbe4a stored still opens, serves and resumes, with the results that it gave."""

import json
import os
import shutil

import pytest

import banditlib
from tests.logs import stored
from tests.releases.archives import (
    assert_answers_hold,
    assert_holds,
    assert_resumed_answers_hold,
    assert_resumed_as_the_release_did,
    recorded,
    unpacked,
)
from tests.releases.cases import CASES, FLOAT_IDS, LiveRun, answers
from tests.releases.surface import public_surface
from tests.worlds import DATA


def cases(chosen):
    marks = dict.fromkeys(["yahoo-replay", "every-policy"], pytest.mark.long)  # They compile policies once more.
    return [pytest.param(case, id=case.name, marks=marks.get(case.name, ())) for case in CASES if chosen(case)]


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    return unpacked("format-1", tmp_path_factory)


@pytest.mark.parametrize("case", cases(lambda case: case.name != "ingested-log"))
def test_a_run_opens_and_serves(release, case):
    folder = release / case.name / "out"
    assert_answers_hold(answers(case, folder), recorded(release, case)["stored"])
    run = banditlib.open_run(folder)
    assert len(run.events) == run.progress["events"].sum() > 0
    assert len(run.rejects) == run.progress["rejected"].sum()


@pytest.mark.parametrize("case", cases(lambda case: not isinstance(case, LiveRun)))
def test_a_replay_resumes(release, case, engine, tmp_path, monkeypatch):
    monkeypatch.setattr("banditlib.learning.forgetting._MOST_PIECES", 1)  # That release faded only between windows.
    if engine == "spark" and case.name == "yahoo-replay":
        pytest.skip("it forgets, and Spark's workers do not get that patch")
    run = case.resume(shutil.copytree(release / case.name, tmp_path / "case"), engine=engine)
    assert_resumed_as_the_release_did(release, case, run)
    assert_resumed_answers_hold(answers(case, run), recorded(release, case)["resumed"])


def test_a_live_run_resumes_from_its_checkpoint_and_learns_its_waiting_impressions(
    spark, release, tmp_path, traffic_goes_on
):
    case = LiveRun()
    folder = shutil.copytree(release / case.name, tmp_path / "case")
    assert banditlib.report(folder / "out")["events"] == 90
    run = case.resume(folder)
    assert banditlib.report(run)["events"] == 120
    assert_resumed_as_the_release_did(release, case, run)
    assert_resumed_answers_hold(answers(case, run), recorded(release, case)["resumed"])
    notices = [notice for row in stored(run, "segments").to_pylist() for notice in row["notices"]]
    assert notices == [{"code": "duplicates", "subject": "", "events": 1, "data": ""}]  # One impression is sent again.
    rolled_back = banditlib.rollback(run, 1)
    assert_holds(answers(case, rolled_back.path)["rankings"], recorded(release, case)["stored"]["rankings"])


def test_a_log_keeps_its_float_ids_and_its_duplicates_and_can_be_added_to(tmp_path_factory):
    release = unpacked("format-1-float-ids", tmp_path_factory)
    folder, then = release / FLOAT_IDS.name, recorded(release, FLOAT_IDS)
    assert_holds(answers(FLOAT_IDS, folder / "out")["rankings"], then["stored"]["rankings"])
    os.utime(folder / "input" / "1.csv", (0, 0))  # As a copy does.

    run = FLOAT_IDS.resume(folder, engine="embedded")

    assert_holds(answers(FLOAT_IDS, run)["rankings"], then["resumed"]["rankings"])
    assert banditlib.report(run)["events"] == then["resumed"]["report"]["events"] == 209
    later = banditlib.replay(DATA / "exports" / "float-ids" / "day2.csv", run, config=FLOAT_IDS.config)
    assert {"101.0", "101"} <= set(later.item_state["item_id"])
    assert any("keeps them apart" in sentence for sentence in banditlib.report(later)["warnings"])


def test_a_new_run_starts_from_a_stored_one(release, tmp_path):
    (case,) = [case for case in CASES if case.name == "yahoo-replay"]
    folder = release / case.name
    config = case.config | {"start_from": str(folder / "out"), "engine": "embedded"}
    run = banditlib.replay(max((folder / "input").iterdir()), tmp_path, config=config)
    updates = [one.item_state["updates"].sum() for one in (banditlib.open_run(folder / "out"), run)]
    assert updates[1] == updates[0] + run.metrics["matched"].sum()
    assert run.settings["policies"]["hlinucb-pooled"]["hidden"] == 6  # The default of that time.


def test_a_new_setting_for_a_stored_first_edition_is_refused(release, tmp_path):
    (case,) = [case for case in CASES if case.name == "yahoo-replay"]
    folder = shutil.copytree(release / case.name, tmp_path / "case")
    policies = case.config["policies"] | {"hlinucb-pooled": {"landmarks": 8}}
    with pytest.raises(banditlib.BanditError, match=r"was started with policies.hlinucb-pooled.landmarks = 0, not 8"):
        case.resume(folder, policies=policies, engine="embedded")


def test_every_public_name_argument_flag_and_setting_is_still_there(release):
    then, now = json.loads((release / "surface.json").read_text()), public_surface()
    changed = {"policies.hlinucb-pooled." + name: value for name, value in (("hidden", 6), ("alpha", 0.5))}
    changed["policies.hlinucb-pooled.trait_spread"] = 0.2  # A stored run keeps these defaults of its time.
    changed["live.wait_seconds"] = 600.0
    assert changed.keys() <= now["settings"].keys()
    assert_holds(now["settings"] | changed, then["settings"])
    for command, flags in then["flags"].items():
        assert set(flags) <= set(now["flags"][command])
    for name, parameters in then["arguments"].items():
        current = {one[0]: one for one in now["arguments"][name]}
        positional = [one[0] for one in parameters if one[1] != "KEYWORD_ONLY"]
        assert list(current)[: len(positional)] == positional, name
        for parameter, kind, default in parameters:
            _, current_kind, current_default = current.pop(parameter)
            assert current_kind == kind, name
            assert default in (None, current_default), name  # One that was required may have gained a default.
        assert all(default is not None for _, _, default in current.values()), name
