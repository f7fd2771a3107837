import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pytest

from banditlib import BanditError, load_model
from banditlib.serving import model as serving
from tests.policies.harness import LABEL
from tests.serving.runs import StoredRun, served


def assert_serves(model, run):
    assert model.segment == run.segment
    for user in "01234":
        assert served(model, user) == run.scores(user)


def test_a_commit_counts_only_once_its_last_table_is_written(tmp_path):
    run = StoredRun(tmp_path, "linucb-hybrid").commit()
    model, before = load_model(tmp_path), run.scores("0")
    *state, marker = run.learn().items()
    for table in state:
        run.write(dict([table]))
        assert not model.refresh()
        assert served(model, "0") == served(load_model(tmp_path), "0") == before
    run.write(dict([marker]))
    assert model.refresh()
    assert served(model, "0") != before
    assert_serves(model, run)


def test_only_the_files_of_new_commits_are_read(tmp_path):
    run = StoredRun(tmp_path).commit()
    model = load_model(tmp_path)
    old_files = list(tmp_path.glob("*_state/*.parquet"))
    run.commit(users=2).commit(users=3)
    for file in old_files:
        file.unlink()
    assert model.refresh()
    assert_serves(model, run)


def test_compaction_and_vacuum_between_refreshes(tmp_path):
    run = StoredRun(tmp_path).commit()
    model = load_model(tmp_path)
    run.commit(users=4).commit(users=2).compact_and_vacuum()
    assert model.refresh()
    assert_serves(model, run)
    assert_serves(load_model(tmp_path), run)


def test_a_vacuum_in_the_middle_of_a_refresh(tmp_path, monkeypatch):
    run = StoredRun(tmp_path).commit()
    model, open_run = load_model(tmp_path), serving.open_snapshot
    run.commit()

    def open_and_fall_behind(path, known_segment):
        monkeypatch.undo()
        opened = open_run(path, known_segment)
        run.commit(users=2).compact_and_vacuum()
        return opened

    monkeypatch.setattr(serving, "open_snapshot", open_and_fall_behind)
    assert model.refresh()
    assert_serves(model, run)


def test_rows_copied_from_another_run_and_commits_without_events(tmp_path):
    run = StoredRun(tmp_path, "linucb-hybrid")
    tables = run.learn()
    for name in ("user_state", "item_state"):
        tables[name] = tables[name].set_column(0, "segment", pa.repeat(-1, len(tables[name])))
    run.write(tables)
    model = load_model(tmp_path)
    assert_serves(model, run)
    run.segment += 1
    run.write({"progress": run.marker(events=0, shared_state=None)})
    assert model.refresh()
    assert_serves(model, run)


def test_a_run_that_was_made_again_is_refused_and_the_model_keeps_working(tmp_path):
    first = StoredRun(tmp_path).commit().commit()
    model = load_model(tmp_path)
    shutil.rmtree(tmp_path)
    second = StoredRun(tmp_path)
    for _ in range(3):
        second.commit(count=50)
        with pytest.raises(BanditError, match="replaced or restored"):
            model.refresh()
    assert_serves(model, first)


def test_state_of_another_size_is_refused(tmp_path):
    run = StoredRun(tmp_path)
    tables = run.learn()
    users = tables["user_state"]
    tables["user_state"] = users.drop_columns("state").append_column("state", pa.repeat(b"12345678", len(users)))
    run.write(tables)
    with pytest.raises(BanditError, match="does not fit this version"):
        load_model(tmp_path)


def test_threads_only_ever_see_whole_commits(tmp_path):
    run = StoredRun(tmp_path).commit()
    model, done, commits = load_model(tmp_path), threading.Event(), [run.scores("1")]

    def keep_ranking():
        seen = [served(model, "1")]
        while not done.wait(1e-4):
            if (scores := served(model, "1")) != seen[-1]:
                seen.append(scores)
        return [*seen, served(model, "1")]

    with ThreadPoolExecutor(5) as pool:
        rankers = [pool.submit(keep_ranking) for _ in range(3)]
        try:
            for _ in range(5):
                commits.append(run.commit().scores("1"))
                assert sorted(pool.map(lambda _: model.refresh(), range(2))) == [False, True]
        finally:
            done.set()
    for ranker in rankers:
        order = [commits.index(scores) for scores in ranker.result()]
        assert order == sorted(order)
        assert order[-1] == 5


@pytest.mark.parametrize("name", ["hlinucb", "hlinucb-pooled"])
def test_absent_users_fade_to_the_models_time_as_the_learner_would_fade_them(name, tmp_path):
    run = StoredRun(tmp_path, name, half_life_hours=240, window=100).commit()
    model = load_model(tmp_path)
    run.commit(users=2, items=8)
    model.refresh()
    unfaded, learner = run.scores("4"), run.local.learner(LABEL)
    learner.fade_users(np.arange(5, dtype=np.uint32), learner.shared.records["clock"][0])
    assert_serves(model, run)
    assert served(model, "4") != unfaded
