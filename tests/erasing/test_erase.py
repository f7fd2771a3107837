import json
import shutil
from types import SimpleNamespace

import pandas as pd
import pytest

import banditlib
from banditlib.cli import main
from banditlib.core.messages import unit_of
from banditlib.serving.http.sinks import DECISIONS, REWARDS, FolderSink
from banditlib.store.direct import DirectTables
from banditlib.store.storage import Disk
from tests.erasing.traces import files_with
from tests.live.traffic import START, impression, reward, split_rewards, visits
from tests.live.versions import state
from tests.logs import stored
from tests.releases.archives import unpacked
from tests.releases.cases import UNDONE_DEFAULT, UNDONE_RUN, LiveRun

PERSON = "zoë@example.org"
IN_TEST = {"ab_test": "main: control=0.5; ucb1=0.5", "arm": "ucb1"}


def with_person(events):
    for event in events:
        user = PERSON if event["user_id"] == "user-3" else event["user_id"]
        yield event | {"user_id": user, "customer": user, "ab_unit": unit_of("main", user).hex()} | IN_TEST


def config(run):
    live = {
        name: {"folder": f"{run}/_traffic/{own}"} for name, own in (("impressions", DECISIONS), ("rewards", REWARDS))
    }
    live |= {"wait_seconds": 5, "snapshot_hours": 0.02}
    return {
        "policies": {"hlinucb-pooled": {}, "ucb1": {}},
        "live": live,
        "slices": ["customer"],
        "max_slice_values": 40,
    }


def send(run, impressions, rewards=()):
    sink = FolderSink(f"{run}/_traffic")
    for stream, messages in ((DECISIONS, impressions), (REWARDS, rewards)):
        for message in messages:
            sink.write(stream, [json.dumps(message, ensure_ascii=False).encode()])
    sink.close()


def learn(run):
    return banditlib.learn(config(run), run, drain=True, engine="embedded")


@pytest.fixture(scope="module")
def history(tmp_path_factory):
    """The person has events, late rewards, a reject, a slice, snapshots, a segment alone and an unread record."""
    run, late = tmp_path_factory.mktemp("erased") / "run", []
    for first in range(0, 400, 100):
        impressions, clicks = split_rewards(with_person(visits(100, first=first, users=10)))
        send(
            run, [*impressions, impression("bad", first, PERSON, propensity=7, customer=PERSON)], [*late, *clicks[::2]]
        )
        late = clicks[1::2]
        learn(run)
    send(run, [impression("alone", 450, PERSON, customer=PERSON)], late)
    events = learn(run).events
    send(
        run,
        [impression("unread", 500, PERSON), impression("other", 501, "user-1", customer="user-1")],
        [reward("unread", 501)],
    )
    return SimpleNamespace(
        run=run, others=events[events["user_id"] != PERSON], count=int((events["user_id"] == PERSON).sum())
    )


@pytest.fixture
def run(history, tmp_path):
    return shutil.copytree(history.run, tmp_path / "run")


def without_person(found):
    return {key: record for key, record in found.items() if key[2] != PERSON}


def assert_erased(history, run):
    assert files_with(run, PERSON) == files_with(run, unit_of("main", PERSON).hex()) == []
    columns = ["segment", "position", "user_id", "item_id", "reward"]
    assert (
        banditlib.open_run(run)
        .events[columns][: len(history.others)]
        .equals(history.others[columns].reset_index(drop=True))
    )


def test_no_file_holds_the_person_and_nothing_else_changes(history, run):
    assert {path.split("/")[0] for path in files_with(run, PERSON)} == {
        *("_traffic", "breakdowns", "events", "messages", "progress", "rejects", "segments"),
        *("user_snapshots", "user_state"),
    }
    before, summary, model = state(run), banditlib.report(run), banditlib.load_model(run, "ucb1")

    found = banditlib.erase(run, [PERSON, "nobody"])

    assert (found["users"], found["events"], found["rejects"]) == (1, history.count, 4)
    assert_erased(history, run)
    assert state(run) == without_person(before) != before
    assert banditlib.report(run)["live"]["ctr"] == summary["live"]["ctr"]
    assert model.refresh()
    assert PERSON not in model._users.stored
    assert banditlib.erase(run, PERSON)["events"] == 0


def test_the_run_resumes_rolls_back_and_is_replayed_without_them(history, run, tmp_path):
    banditlib.erase(run, [PERSON])

    resumed = learn(run)
    assert (len(resumed.events), len(resumed.rejects)) == (len(history.others) + 1, 4)
    for _ in range(2):
        again = banditlib.replay(run, tmp_path / "again", config=config(run), engine="embedded")
    assert again.events["reward"].sum() == again.progress["logged_reward"].sum() == history.others["reward"].sum()
    assert banditlib.report(again)["events"] == len(again.events) == len(resumed.events)
    for segment in range(len(resumed.progress) - 1, -1, -3):
        assert PERSON not in set(banditlib.rollback(run, segment).user_state["user_id"])
    learn(run)
    assert_erased(history, run)


def test_a_rollback_to_the_start_does_not_copy_them_from_the_run_that_it_started_from(history, tmp_path):
    run = tmp_path / "later"
    settings = config(run) | {"start_from": str(history.run)}
    for first in (500, 600):
        send(run, *split_rewards(with_person(visits(20, first=first, users=10))))
        banditlib.learn(settings, run, drain=True, engine="embedded")
        if first == 500:  # They then come back, as a new user.
            assert str(history.run) in banditlib.erase(run, PERSON)["out_of_reach"][0]

    banditlib.rollback(run, 0)

    assert state(run).keys() == without_person(state(history.run)).keys()
    assert without_person(state(run)) == state(run)


def test_a_reward_stays_if_its_event_id_has_their_id_but_its_impression_is_anothers(run):
    theirs, others = f"lone {PERSON}", f"for {PERSON}"
    send(run, [impression(others, 502, "user-1", customer="user-1")], [reward(others, 503), reward(theirs, 503)])
    learn(run)
    banditlib.erase(run, PERSON)
    kept = stored(run, "messages")["event_id"].to_pylist()
    assert (kept.count(others), kept.count(theirs)) == (2, 0)


class KilledError(BaseException):
    pass


@pytest.mark.parametrize("steps", [pytest.param(n, marks=[pytest.mark.long] * (n % 18 != 1)) for n in range(0, 36)])
def test_a_kill_at_any_step_leaves_a_model_to_serve_and_the_next_job_finishes(history, run, monkeypatch, steps):
    left = iter(range(steps))

    def dying(step):
        def wrapped(*given, **named):
            if next(left, None) is None:
                raise KilledError
            return step(*given, **named)

        return wrapped

    with monkeypatch.context() as patch, pytest.raises(KilledError):
        patch.setattr(DirectTables, "_commit", dying(DirectTables._commit))
        patch.setattr(Disk, "delete", dying(Disk.delete))
        banditlib.erase(run, [PERSON])
    assert banditlib.load_model(run, "ucb1").rank("user-1", ["item-1"]).items == ["item-1"]

    assert len(learn(run).events) == len(history.others) + 1
    assert_erased(history, run)


def test_a_replay_forgets_them_even_as_a_category_and_goes_on(tmp_path, capsys):
    log = (
        pd.DataFrame(with_person(visits(300)))
        .drop(columns=[*IN_TEST, "ab_unit"])
        .assign(timestamp=START + pd.RangeIndex(300))
    )
    log.loc[5, ["user_id", "reward"]] = PERSON, None
    (tmp_path / "in").mkdir()
    log[:200].to_csv(tmp_path / "in" / "1.csv", index=False)
    settings = {"policies": {"ucb1": {}, "mine": {"type": "fixed", "model": lambda rows: rows["item_id"].str.len()}}}
    settings["table"] = {"user_features": ["customer"], "max_categories": 40}
    banditlib.replay(tmp_path / "in", tmp_path / "run", config=settings, engine="embedded")

    assert main(["erase", str(tmp_path / "run"), "--user", PERSON, "user-29"]) == 0

    assert "the files or DataFrames that were ingested" in capsys.readouterr().out
    assert files_with(tmp_path / "run", PERSON) == files_with(tmp_path / "run", "user-29") == []
    log[200:].query("user_id != @PERSON").to_csv(tmp_path / "in" / "2.csv", index=False)
    run = banditlib.replay(tmp_path / "in", tmp_path / "run", config=settings, engine="embedded")
    assert files_with(run.path, PERSON) == []
    assert set(run.events["segment"]) == {0, 1}


def test_a_shared_log_is_named_and_is_erased_apart(tmp_path):
    pd.DataFrame(with_person(visits(200))).to_parquet(tmp_path / "in.parquet")
    banditlib.ingest(tmp_path / "in.parquet", tmp_path / "log", engine="embedded")
    banditlib.replay(tmp_path / "log", tmp_path / "run", policies=["ucb1"], engine="embedded")
    assert f"the log {tmp_path / 'log'}" in banditlib.erase(tmp_path / "run", PERSON)["out_of_reach"][0]
    banditlib.erase(tmp_path / "log", PERSON)
    (tmp_path / "in.parquet").touch()
    banditlib.ingest(tmp_path / "in.parquet", tmp_path / "log", engine="embedded")
    assert files_with(tmp_path, PERSON) == ["in.parquet"]
    assert PERSON not in set(banditlib.replay(tmp_path / "log", tmp_path / "run", policies=["ucb1"]).events["user_id"])


@pytest.mark.parametrize(
    ("archive", "case"), [("format-1", LiveRun()), ("format-4", UNDONE_RUN), ("editions", UNDONE_DEFAULT)]
)
@pytest.mark.long
def test_a_run_of_an_earlier_release_forgets_them_too(spark, archive, case, tmp_path_factory, tmp_path):
    folder = shutil.copytree(unpacked(archive, tmp_path_factory) / case.name, tmp_path / "case")
    assert files_with(folder / "out", "user-17")
    banditlib.erase(folder / "out", "user-17")
    assert files_with(folder / "out", "user-17") == []
    run = case.resume(folder)
    assert "user-17" not in set(banditlib.rollback(run, 1).user_state["user_id"])


def test_what_cannot_be_erased_is_refused(tmp_path):
    with pytest.raises(banditlib.BanditError, match="neither a run nor a log"):
        banditlib.erase(tmp_path / "nothing", "u")
    assert not (tmp_path / "nothing").exists()
    banditlib.ingest(pd.DataFrame(visits(20)).drop(columns="user_id"), tmp_path / "log", engine="embedded")
    with pytest.raises(banditlib.BanditError, match="has no user ids"):
        banditlib.erase(tmp_path / "log", "u")
