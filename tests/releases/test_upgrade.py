"""The default policy's stored editions are converted: when they are served, resumed, started from or rolled back."""

import shutil

import numpy as np
import pandas as pd
import pytest

import banditlib
from banditlib.store.tables import Tables
from tests.live.versions import state
from tests.releases.archives import assert_answers_hold, assert_upgraded_whole, recorded, unpacked
from tests.releases.cases import EDITION_CASES, UNDONE_DEFAULT, answers

EDITIONS, STARTED = EDITION_CASES
FIRST, SECOND = "hlinucb-pooled[edition=1]", "hlinucb-pooled[edition=2]"


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    return unpacked("editions", tmp_path_factory)


def copy_of(release, case, tmp_path):
    return shutil.copytree(release / case.name, tmp_path / "case")


def ranked(run, label, **options):
    model = banditlib.load_model(run, label, exploration=0, **options)
    return [model.rank(user, list("abcdef"), 6, features=features).scores for user, features in EDITIONS.visitors]


@pytest.mark.parametrize("case", [*EDITION_CASES, UNDONE_DEFAULT], ids=lambda case: case.name)
@pytest.mark.long
def test_a_converted_model_expects_the_rewards_that_it_did(release, case):
    found, then = answers(case, release / case.name / "out"), recorded(release, case)["stored"]

    for label, (of_known_user, of_stranger) in then["guesses"].items():
        np.testing.assert_allclose(found["guesses"][label][1], of_stranger, atol=0.005)
        # A known user now gets the present shared weights, and in edition 1 the context of this visit.
        np.testing.assert_allclose(found["guesses"][label][0], of_known_user, atol=0.1 if label == FIRST else 0.025)


@pytest.mark.long
def test_a_frame_is_scored_as_the_converted_model_ranks(spark, release):
    run = release / EDITIONS.name / "out"
    rows = [(user, list("abcdef"), features["age"], features["plan"]) for user, features in EDITIONS.visitors]
    frame = spark.createDataFrame(rows, "user_id string, candidates array<string>, age int, plan string")

    scored = {row.user_id: row.scores for row in banditlib.score_frame(run, frame, SECOND).collect()}

    assert [sorted(scored[user], reverse=True) for user, _ in EDITIONS.visitors] == ranked(run, SECOND)


@pytest.mark.long
def test_an_upgrade_that_is_killed_changes_nothing_and_is_done_again(release, tmp_path, monkeypatch):
    unbroken = EDITIONS.resume(copy_of(release, EDITIONS, tmp_path / "unbroken"), engine="embedded")
    folder = copy_of(release, EDITIONS, tmp_path)
    service = banditlib.load_model(folder / "out", FIRST)
    with monkeypatch.context() as killing:
        killing.setattr(Tables, "commit_progress", lambda *_: exit(9))
        with pytest.raises(SystemExit):
            EDITIONS.resume(folder, engine="embedded")
    assert ranked(folder / "out", FIRST) == ranked(release / EDITIONS.name / "out", FIRST)

    run = EDITIONS.resume(folder, engine="embedded")

    assert state(run) == state(unbroken)
    assert service.refresh()
    user, features = EDITIONS.visitors[0]
    assert sorted(service.rank(user, list("abcdef"), 6, features=features).scores)[::-1] == ranked(run, FIRST)[0]


def test_the_versions_on_both_sides_of_an_upgrade_can_be_made_again(release, tmp_path, caplog):
    folder = copy_of(release, EDITIONS, tmp_path)
    before = ranked(folder / "out", SECOND)
    run = EDITIONS.resume(folder, engine="embedded")
    after = ranked(run, SECOND)
    later = pd.read_csv(folder / "input" / "1.csv").assign(timestamp=pd.date_range("2024-04-01", periods=200))

    banditlib.replay(later, run, config=EDITIONS.config, items=folder / "input" / "items.csv", engine="embedded")

    assert "policies.bold.user_optimism no longer exists" in caplog.text
    assert ranked(run, SECOND, segment=1) == before
    assert ranked(run, SECOND, segment=2) == after != ranked(run, SECOND)
    assert np.allclose(ranked(run, SECOND, segment=0), before, atol=0.3)  # Today's learner makes this one.


def test_a_run_resumes_without_the_settings_that_were_removed(release, tmp_path):
    policies = EDITIONS.config["policies"] | {"bold": {"type": "hlinucb-pooled"}}
    run = EDITIONS.resume(copy_of(release, EDITIONS, tmp_path), engine="embedded", policies=policies)
    assert banditlib.report(run)["events"] == 599


@pytest.mark.parametrize("setting", [{"edition": 1}, {"edition": 2}, {"user_optimism": 0.1}])
def test_a_new_run_refuses_them(release, tmp_path, setting):
    config = {"policies": {"hlinucb-pooled": setting}}
    with pytest.raises(banditlib.BanditError, match=f"hlinucb-pooled.{min(setting)}: this setting no longer exists"):
        banditlib.replay(release / EDITIONS.name / "input" / "1.csv", tmp_path, config=config)


@pytest.mark.long
def test_a_live_run_is_upgraded_by_its_next_batch_or_by_a_rollback(spark, release, tmp_path, traffic_goes_on):
    case, then = UNDONE_DEFAULT, recorded(release, UNDONE_DEFAULT)
    folder = copy_of(release, case, tmp_path)
    stored = answers(case, folder / "out")
    assert_answers_hold(stored, then["stored"])
    last = len(banditlib.open_run(folder / "out").progress) - 1
    rolled_back = shutil.copytree(folder / "out", tmp_path / "rolled-back")

    run = case.resume(folder)

    assert_upgraded_whole(release / case.name / "out", run)
    assert banditlib.report(run)["events"] == then["resumed"]["report"]["events"]
    assert answers(case, banditlib.rollback(run, last).path)["guesses"] == stored["guesses"]

    banditlib.rollback(rolled_back, 1)
    earlier = answers(case, rolled_back)["guesses"]
    assert earlier != stored["guesses"]
    assert answers(case, banditlib.rollback(rolled_back, last).path)["guesses"] == stored["guesses"]
    assert answers(case, banditlib.rollback(rolled_back, last + 1).path)["guesses"] == earlier
