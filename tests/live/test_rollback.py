"""A run whose fourth segment is a bot's, and whose items table changed in that segment too."""

import shutil
from types import SimpleNamespace

import pytest

import banditlib
from banditlib.cli import main
from banditlib.live.joiner import UNDONE
from banditlib.store.local import LocalTables
from banditlib.training.rebuild import lineage
from banditlib.training.snapshots import Kept, kept_snapshots
from tests.live.traffic import drop_file, impression, visits
from tests.live.versions import scores, served, state, write_items
from tests.logs import stored
from tests.questions.reference import finding

LEARNERS = {"hlinucb": {"half_life_hours": 4}, "ucb1": {}}
GOOD, LAST = 3, 4


def prefers_low_ids(rows):
    return -rows["item_id"].str.len()


def learn(config, run):
    return banditlib.learn(config, run, drain=True)


@pytest.fixture(scope="module")
def history(tmp_path_factory):
    """With a copy of the run after each segment. Upkeep drops all replaced state at once."""
    root = tmp_path_factory.mktemp("versions")
    live = {"impressions": {"folder": str(root / "in")}, "snapshot_hours": 150 / 3600}
    config = {"live": live, "table": {"items": str(root / "items.csv")}, "upkeep_commits": 1, "keep_seconds": 0}
    config["policies"] = LEARNERS | {"mine": {"type": "fixed", "model": f"{__name__}:prefers_low_ids"}}
    write_items(root / "items.csv", range(10))
    spam = {"user": "bot", "item": "spam", "candidates": ["spam", "item-1"], "reward": 1}
    for segment in range(1, LAST + 1):
        messages = [
            *visits(100, first=100 * segment),
            impression(f"anonymous {segment}", 100 * segment, None, reward=0),
        ]
        if segment > GOOD:
            write_items(root / "items.csv", [5, *range(1, 11)])
            messages += [impression(f"spam {number}", 100 * segment + number, **spam) for number in range(50)]
        drop_file(root / "in", f"{segment}.jsonl", messages)
        learn(config, root / "run")
        shutil.copytree(root / "run", root / str(segment))
    return SimpleNamespace(root=root, config=config, after=lambda segment: root / str(segment))


@pytest.fixture
def run(history, tmp_path):
    return shutil.copytree(history.after(LAST), tmp_path / "run")


@pytest.mark.parametrize("with_snapshots", [True, False])
def test_any_version_can_be_pinned(history, run, with_snapshots):
    assert [one.segment for one in kept_snapshots(LocalTables(str(run)))] == [2, 4]
    if not with_snapshots:
        shutil.rmtree(run / "snapshots")
    for segment in range(1, LAST + 1):
        assert served(run, "hlinucb", segment=segment) == served(history.after(segment), "hlinucb")
    model = banditlib.load_model(run, "ucb1", segment=0)
    assert (model.refresh(), model.segment) == (False, 0)
    assert model.rank("u", ["a"]).record.items() >= {"policy": "ucb1", "model_version": 0}.items()
    with pytest.raises(banditlib.BanditError, match="has the segments 0 to 4, and not 5"):
        banditlib.load_model(run, "ucb1", segment=5)


def test_a_rollback_is_served_learnt_on_from_and_replayed(history, run, tmp_path):
    service = banditlib.load_model(run, "hlinucb", exploration=0)
    assert main(["rollback", str(run), "--to", str(GOOD)]) == 0
    assert state(run) == state(history.after(GOOD))
    assert service.refresh()
    assert scores(service) == served(history.after(GOOD), "hlinucb")
    assert service.rank("u", ["a"]).record["model_version"] == LAST + 1
    assert banditlib.open_run(run).events.equals(banditlib.open_run(history.after(LAST)).events)
    assert "3 (seen 151 times)" in finding(banditlib.report(run), "rolled_back")

    drop_file(history.root / "in", "5.jsonl", [*visits(100, first=500), *visits(10, first=400)])
    try:
        went_on = learn(history.config, run)
    finally:
        (history.root / "in" / "5.jsonl").unlink()
    assert went_on.progress["events"].tolist()[-2:] == [0, 100]
    assert "bot" not in set(went_on.user_state["user_id"])
    items = went_on.item_state.query("policy == 'hlinucb'").set_index("item_id")
    assert items["updates"].sum() == 101 * GOOD + 100
    assert list(items["features"]["item-0"]) == list(items["features"]["item-5"])  # The table's edit applies again.

    again = banditlib.replay(run, tmp_path / "again", config=history.config, engine="embedded")
    assert state(again.path) == state(run)
    assert stored(again.path, "metrics").equals(stored(run, "metrics"))

    banditlib.rollback(run, LAST)  # What was undone can be had again.
    assert state(run) == state(history.after(LAST))
    assert served(run, "hlinucb", segment=LAST + 2) == served(again.path, "hlinucb")


def test_a_time_stands_for_the_last_commit_before_it(history, run):
    times = banditlib.open_run(run).progress["committed_at"]
    banditlib.rollback(run, (times[2] + (times[3] - times[2]) / 2).tz_convert("Asia/Tokyo").isoformat())
    assert state(run) == state(history.after(2))


@pytest.mark.parametrize(
    ("to", "message"),
    [
        (5, "has the segments 0 to 4, and not 5"),
        ("-1", "and not -1"),
        ("2001-01-01", "had no model at 2001-01-01T00:00:00"),
        ("2200-01-01T10:00+02:00", "has not changed since"),
        ("yesterday", "the number of a segment, or a time"),
        (True, "the number of a segment, or a time"),
    ],
)
def test_what_names_no_version_is_refused(run, to, message):
    with pytest.raises(banditlib.BanditError, match=message):
        banditlib.rollback(run, to)
    assert len(stored(run, "segments")) == LAST + 1


def test_a_second_writer_a_replay_and_a_folder_without_a_run_are_refused(history, run, tmp_path):
    with LocalTables(str(run)).sole_writer(), pytest.raises(banditlib.BanditError, match="another job is writing"):
        banditlib.rollback(run, 1)
    replay = banditlib.replay(run, config={"policies": {"ucb1": {}}}, engine="embedded")
    with pytest.raises(banditlib.BanditError, match="only a run of learn can be rolled back"):
        banditlib.rollback(replay, 1)
    with pytest.raises(banditlib.BanditError, match="is not a run"):
        banditlib.rollback(tmp_path / "nothing", 1)
    assert not (tmp_path / "nothing").exists()


def fail_after(monkeypatch, run, table):
    append = LocalTables.append

    def append_and_fail(tables, name, rows):
        append(tables, name, rows)
        if name == table and tables.root == str(run):
            raise banditlib.BanditError("killed")

    monkeypatch.setattr(LocalTables, "append", append_and_fail)


@pytest.mark.parametrize("table", ["items", "segments", "user_state", "item_state", "progress"])
def test_a_rollback_that_is_cut_short_shows_one_whole_model_and_can_be_finished(history, run, monkeypatch, table):
    with monkeypatch.context() as patch, pytest.raises(banditlib.BanditError, match="killed"):
        fail_after(patch, run, table)
        banditlib.rollback(run, GOOD)
    assert state(run) == state(history.after(GOOD if table == "progress" else LAST))
    if table == "user_state":
        learn(history.config, run)
    else:
        banditlib.rollback(run, GOOD)
    assert state(run) == state(history.after(GOOD))
    assert len(stored(run, "progress")) == LAST + 2
    assert set(stored(run, "user_state")["segment"].to_pylist()) == {LAST + 1}


@pytest.mark.parametrize("table", ["events", "segments"])
def test_a_job_that_was_killed_can_be_rolled_back_at_once(history, tmp_path, monkeypatch, table):
    run = shutil.copytree(history.after(GOOD), tmp_path / "run")
    with monkeypatch.context() as patch, pytest.raises(banditlib.BanditError, match="killed"):
        fail_after(patch, run, table)
        learn(history.config, run)
    banditlib.rollback(run, 2)
    assert state(run) == state(history.after(2))
    assert len(learn(history.config, run).events) == banditlib.report(history.after(LAST))["events"]


def test_the_model_that_start_from_brought_outlasts_that_run(history, tmp_path):
    source = shutil.copytree(history.after(2), tmp_path / "source")
    drop_file(tmp_path / "in", "1.jsonl", visits(20, first=900))
    config = {"start_from": source, "policies": LEARNERS, "live": {"impressions": {"folder": str(tmp_path / "in")}}}
    learn(config, tmp_path / "run")
    shutil.rmtree(source)
    banditlib.rollback(tmp_path / "run", 0)
    assert served(tmp_path / "run", "hlinucb") == served(history.after(2), "hlinucb")
    drop_file(tmp_path / "in", "2.jsonl", visits(30, first=950))
    assert learn(config, tmp_path / "run").user_state["events"].sum() == 2 * 30
    learn(config, tmp_path / "run")  # Its tables still agree.


def test_a_replay_rolls_back_to_the_middle_of_a_commit_unless_its_start_has_moved_on(history, run, tmp_path):
    banditlib.rollback(run, 2)
    source = shutil.copytree(history.after(3), tmp_path / "source")
    config = {"start_from": source, "policies": LEARNERS, "learn_from": "all", "doubly_robust": False}
    whole = banditlib.replay(run, config=config, engine="embedded")
    assert state(whole.path) == state(banditlib.replay(history.after(2), config=config, engine="embedded").path)
    banditlib.rollback(source, 1)
    with pytest.raises(banditlib.BanditError, match="is gone or has moved on"):
        banditlib.load_model(whole, "ucb1", segment=1)


def test_a_snapshot_that_has_lost_rows_is_refused(run):
    LocalTables(str(run)).discard("user_snapshots", 2, 2)
    with pytest.raises(banditlib.BanditError, match=r"snapshot of segment 2 .* is not whole"):
        banditlib.rollback(run, GOOD)


def test_impressions_of_the_undone_segments_that_still_wait_are_not_learnt(tmp_path, traffic_goes_on):
    (tmp_path / "rewards").mkdir()
    sources = {name: {"folder": str(tmp_path / name)} for name in ("impressions", "rewards")}
    config = {"policies": {"ucb1": {}}, "live": sources | {"wait_seconds": 100}}
    for time, user in enumerate(["before", "bot"]):
        drop_file(tmp_path / "impressions", f"{user}.jsonl", [impression(user, time, user)])
        learn(config, tmp_path / "run")
    banditlib.rollback(tmp_path / "run", 1)
    drop_file(tmp_path / "impressions", "after.jsonl", [impression("after", 2, "after"), impression("later", 999)])
    run = learn(config, tmp_path / "run")
    assert run.events["user_id"].tolist() == ["before", "after"]
    assert run.rejects[["detail", "reason"]].to_numpy().tolist() == [["bot", UNDONE]]


def test_a_lineage_leaves_out_what_was_undone():
    assert lineage(9, {4: 1, 7: 5, 8: 7}) == [0, 1, 4, 5, 7, 8, 9]
    assert lineage(6, {4: 1, 5: 3}) == [0, 1, 2, 3, 5, 6]


def test_few_snapshots_are_kept_and_they_reach_far_back():
    for newest in range(32, 200):
        kept = [number for number in range(1, newest + 1) if Kept(0, number, None, 0).is_kept_beside(newest)]
        assert len(kept) <= 6
        assert 16 <= newest - kept[0] < 32
