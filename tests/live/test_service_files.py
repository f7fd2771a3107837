"""What `learn` does with the files and the features that a service's records bring."""

import json
import shutil

import banditlib
from banditlib.live.discovery import LEAST_SIGHTINGS
from banditlib.live.folder_source import FolderSource
from banditlib.serving.http.sinks import DECISIONS, REWARDS, FolderSink
from tests.features.shop import favourite, visits
from tests.live.traffic import drop_file, impression, reward
from tests.live.versions import state


def serve(traffic, first):
    sink = FolderSink(str(traffic))
    for number in range(first, first + 3):
        sink.write(DECISIONS, [json.dumps(impression(f"e{number}", number)).encode()])
        sink.write(REWARDS, [json.dumps(reward(f"e{number}", number)).encode()])
        sink.hand_over()


def learn(traffic, out, table=(), **options):
    live = {"impressions": {"folder": str(traffic / DECISIONS), "options": options}}
    live["rewards"] = {"folder": str(traffic / REWARDS), "options": options}
    return banditlib.learn({"policies": {"ucb1": {}}, "live": live, "table": dict(table)}, out, drain=True)


def files(traffic):
    return len(list(traffic.glob("*/*.jsonl")))


def test_they_go_once_they_are_stored_even_after_a_kill(tmp_path, monkeypatch):
    serve(tmp_path, 0)
    drop_file(tmp_path / DECISIONS, "mine.jsonl", [impression("mine", 3)])
    with monkeypatch.context() as patch:
        patch.setattr(FolderSource, "delete_service_files", lambda _: None)
        learn(tmp_path, tmp_path / "run")
    assert files(tmp_path) == 7
    serve(tmp_path, 100)
    run = learn(tmp_path, tmp_path / "run")
    assert [file.name for file in tmp_path.glob("*/*.jsonl")] == ["mine.jsonl"]
    assert (len(run.events), run.events["reward"].sum(), len(run.rejects)) == (7, 6, 0)


def test_they_stay_if_the_user_says_so_and_in_a_copy_or_a_folder_that_was_moved(tmp_path):
    serve(tmp_path / "traffic", 0)
    learn(tmp_path / "traffic", tmp_path / "1", cleanSource="off")
    learn(shutil.copytree(tmp_path / "traffic", tmp_path / "copy"), tmp_path / "2")
    learn((tmp_path / "traffic").rename(tmp_path / "archive"), tmp_path / "3")
    assert files(tmp_path / "copy") == files(tmp_path / "archive") == 6


def test_they_stay_while_another_run_reads_them(tmp_path):
    FolderSink(str(tmp_path))
    learn(tmp_path, tmp_path / "other")
    serve(tmp_path, 0)
    learn(tmp_path, tmp_path / "run")
    assert len(learn(tmp_path, tmp_path / "other").events) == 3
    shutil.rmtree(tmp_path / "other")
    learn(tmp_path, tmp_path / "run")
    assert files(tmp_path) == 0


def test_a_job_with_wrong_settings_keeps_the_decisions(tmp_path):
    serve(tmp_path, 0)
    for _ in range(2):
        assert len(learn(tmp_path, tmp_path / "run", {"timestamp": "seen_at"}).events) == 0
    assert files(tmp_path) == 6


def test_features_are_taken_up_once_they_recur_and_a_restart_changes_nothing(tmp_path):
    records = [visit | {"candidate_features": ["price"]} for visit in visits(1_500)]
    records[0]["slip"] = 1
    records += [records[0] | {"event_id": f"slot {position}", "position": position} for position in range(2, 50)]
    for number, part in enumerate([slice(LEAST_SIGHTINGS - 1), slice(LEAST_SIGHTINGS - 1, 400), slice(400, None)]):
        drop_file(tmp_path / "in", f"{number}.jsonl", records[part])
        config = {"live": {"impressions": {"folder": str(tmp_path / "in")}, "new_features": True}}
        run = banditlib.learn(config, tmp_path / "run", drain=True)

    assert run.features.groupby("side")["feature"].unique().map(sorted).to_dict() == {
        "candidate": ["price"],
        "user": ["age", "plan", "region"],
    }
    assert favourite(banditlib.load_model(run, exploration=0), plan="pro", region="north") == "pro north"
    (unused,) = [text for text in banditlib.report(run)["warnings"] if "does not use" in text]
    assert unused.endswith(": slip (seen 1 time).")
    assert state(banditlib.replay(run, config=config).path) == state(run.path)
