"""Every job on a real S3 server, with the results that it has on a local disk."""

import json
import signal
import time
from contextlib import suppress
from functools import partial

import pyarrow as pa
import pytest
from deltalake import DeltaTable

import banditlib
from banditlib.core.errors import PassingError
from banditlib.engines.opening import open_engine
from banditlib.engines.spark import lease
from banditlib.store import s3_access
from banditlib.store.bucket import BucketTables
from banditlib.store.staging import write_files
from banditlib.training.run import RunWriter
from tests.erasing.traces import files_with
from tests.live.traffic import drop_file, part, split_rewards, visits
from tests.live.versions import served, state
from tests.logs import assert_same_tables, stored
from tests.releases.archives import assert_resumed_as_the_release_did, unpacked
from tests.releases.cases import LiveRun
from tests.slow.processes import COMMAND, killed_after, output_of, run, started, wait_for
from tests.slow.seaweed import SECRET, Seaweed

pytestmark = pytest.mark.slow

POLICIES = ["--policy=hlinucb", "--policy=linucb"]
IMPRESSIONS, CLICKS = split_rewards(visits(300, items=3_000))
ROWS = pa.table({"segment": [0], "value": [1.0]})


@pytest.fixture(scope="module")
def days(tmp_path_factory):
    return banditlib.generate(tmp_path_factory.mktemp("days"), 30_000, days=3)


def killed(s3, table, *command, out):
    assert run(*killed_after(table), *command) == -signal.SIGKILL, table
    s3.delete(f"{out}/_writers")  # In place of waiting for the lease to run out.


def test_ingest_replay_and_report_from_the_command_line_with_kills(s3, bucket, days, tmp_path):
    s3.upload(days[0].parent, f"{bucket}/days")
    log, out = f"{bucket}/log", f"{bucket}/my run"
    ingest, replay = ["ingest", f"{bucket}/days", "--out", log], ["replay", log, "--out", out, *POLICIES]
    replay += ["--set", "commit_events=1", "--set", "tasks=2"]

    assert run(*killed_after("events"), *ingest) == -signal.SIGKILL
    refused = output_of(*COMMAND, *ingest)
    assert (refused.returncode, "or died less than 90 s ago" in refused.stderr) == (1, True)
    s3.delete(f"{log}/_writers")
    assert run(*COMMAND, *ingest) == 0
    for table in ("item_state", "progress", "user_state"):
        killed(s3, table, *replay, out=out)
    finished = output_of(*COMMAND, *replay)

    assert (finished.returncode, "hlinucb" in finished.stdout) == (0, True), finished.stderr
    local = banditlib.replay(days, tmp_path, policies=["hlinucb", "linucb"], engine="embedded")
    assert_same_tables(out, local.path)
    assert json.loads(output_of(*COMMAND, "report", out, "--json").stdout)["events"] == 30_000
    events = DeltaTable(f"{log}/events", storage_options=s3_access.storage_options(log))
    committed = len(events.file_uris()) + len(events.vacuum(0, enforce_retention_duration=False))
    assert sum(name.startswith("part-") for name in s3.names(f"{log}/events")) == committed
    assert s3.names(f"{out}/_staging") == s3.names(f"{out}/_writers") == []


def live_config(folder, sources):
    """Each batch has new items, retires old ones, takes a snapshot, and gives every table its upkeep."""
    folder.mkdir(exist_ok=True)
    (folder / "live.toml").write_text(
        f"""upkeep_commits = 1
        keep_seconds = 0
        poll_seconds = 0.2
        policies.ucb1 = {{}}
        [live]
        wait_seconds = 10
        retire_hours = 0.02
        snapshot_hours = 0.01
        impressions = {{ folder = "{sources}/in" }}
        rewards = {{ folder = "{sources}/rewards" }}
        """
    )
    return folder / "live.toml"


def test_learn_serve_and_roll_back_with_kills_and_a_second_writer(s3, bucket, spark, tmp_path):
    local, out = tmp_path / "run", f"{bucket}/run"
    local_config = live_config(tmp_path, tmp_path)
    config = live_config(tmp_path / "s3", bucket)
    learn = ["learn", "--config", config, "--out", out]
    for name, value in s3.spark_settings(bucket).items():  # This session was started without the environment.
        spark.conf.set(name, value)
    drop_file(tmp_path / "rewards", "all.jsonl", CLICKS)
    s3.upload(tmp_path / "rewards", f"{bucket}/rewards")

    def send(number):
        name = f"{number}.jsonl"
        drop_file(tmp_path / "in", name, [*part(IMPRESSIONS, number), IMPRESSIONS[max(50 * number - 5, 0)], "bad"])
        s3.put(f"{bucket}/in/{name}", tmp_path / "in" / name)
        banditlib.learn(local_config, local, drain=True)

    for number, table in enumerate(["messages", "segments", "user_snapshots", "overwrite:user_state"]):
        send(number)
        killed(s3, table, *learn, "--drain", out=out)
        banditlib.learn(config, out, drain=True)

    model = banditlib.load_model(out)
    with started(*COMMAND, *learn) as process:
        send(4)
        wait_for(model.refresh, process)
        refused = output_of(*COMMAND, "rollback", out, "--to", 3)
        process.terminate()
        assert process.wait(300) == 0
    assert (refused.returncode, "another job is writing" in refused.stderr) == (1, True)
    banditlib.learn(config, out, drain=True)  # The job was stopped before its last wait ended.
    assert state(out) == state(local)

    banditlib.rollback(local, 3)
    killed(s3, f"{out}/item_state", "rollback", out, "--to", 3, out=out)
    assert run(*COMMAND, "rollback", out, "--to", 3) == 0
    assert model.refresh()
    send(5)
    banditlib.learn(config, out, drain=True)

    assert state(out) == state(local)
    assert stored(out, "metrics").equals(stored(local, "metrics"))
    rejects = [banditlib.open_run(one).rejects[["segment", "line", "reason"]] for one in (out, local)]
    assert rejects[0].equals(rejects[1])
    for segment in (1, 4, 6):
        assert served(out, "ucb1", segment=segment) == served(local, "ucb1", segment=segment)
    in_table = DeltaTable(f"{out}/user_state", storage_options=s3_access.storage_options(out)).file_uris()
    assert len([name for name in s3.names(f"{out}/user_state") if name.startswith("part-")]) == len(in_table)


def test_credentials_given_to_spark_alone_reach_every_reader(s3, sparks_bucket, spark, days, tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", f"{s3.endpoint}/elsewhere")  # Spark's own address comes first.
    out = f"{sparks_bucket}/run"
    remote = banditlib.replay(days, out, policies=["hlinucb"], config={"tasks": 2})
    local = banditlib.replay(days, tmp_path, policies=["hlinucb"], engine="embedded")
    assert_same_tables(out, local.path)
    assert banditlib.read_events(remote, spark).count() == 30_000
    assert spark.read.format("delta").load(f"{out}/metrics").count() == len(local.metrics)

    monkeypatch.setattr(s3_access, "_lenders", {})  # As in a notebook that has run no job.
    assert banditlib.report(out)["policies"] == banditlib.report(local)["policies"]
    pairs = spark.createDataFrame(local.events[["user_id", "item_id"]].head(20))
    scores = [sorted(banditlib.score_frame(one, pairs).collect()) for one in (out, local)]
    assert scores[0] == scores[1]


def test_the_variable_for_s3_alone_comes_before_the_general_address(s3, bucket, days, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", s3.endpoint)
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"{s3.endpoint}/elsewhere")
    assert run(*COMMAND, "replay", days[0], "--out", f"{bucket}/run", "--policy", "ucb1") == 0
    assert s3.names(f"{bucket}/run/progress")
    assert banditlib.report(f"{bucket}/run")["events"] == 10_000


def test_wrong_keys_get_one_line_without_the_secret(bucket, days, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", f"not-{SECRET}")
    causes = {  # Spark and deltalake word the server's refusal differently.
        ("replay", days[0], "--out", f"{bucket}/run"): "Check your key",
        ("report", f"{bucket}/run"): "lacked the necessary privileges",
    }
    for command, cause in causes.items():
        failed = output_of(*COMMAND, *command)
        assert (failed.returncode, "Traceback" in failed.stderr) == (1, False), failed.stderr
        assert cause in failed.stderr.splitlines()[-1]
        assert SECRET not in failed.stderr


def test_spark_writes_where_python_would_not_follow_its_settings(sparks_bucket, spark, days, tmp_path, caplog):
    spark.conf.set(f"fs.s3a.bucket.{s3_access.bucket_of(sparks_bucket)}.create.storage.class", "standard")
    banditlib.replay(days[0], f"{sparks_bucket}/run", policies=["ucb1"])
    assert "because fs.s3a.create.storage.class is set" in caplog.text
    banditlib.replay(days[0], tmp_path, policies=["ucb1"], engine="embedded")
    assert_same_tables(f"{sparks_bucket}/run", tmp_path)


def test_a_live_run_of_the_first_release_resumes_on_s3(
    s3, sparks_bucket, tmp_path_factory, monkeypatch, traffic_goes_on
):
    release, case, out = unpacked("format-1", tmp_path_factory), LiveRun(), f"{sparks_bucket}/out"
    s3.upload(release / case.name / "out", out)
    learn = banditlib.learn
    monkeypatch.setattr(banditlib, "learn", lambda config, _, **options: learn(config, out, **options))
    case.resume(release / case.name)
    assert_resumed_as_the_release_did(release, case, s3.download(out, tmp_path_factory.mktemp("resumed")))


def test_the_requests_of_a_batch_do_not_grow_with_the_run(s3, sparks_bucket, broker, monkeypatch):
    batches, size, topic = 300, 20, broker.create_topic()
    broker.send(topic, list(visits(batches * size)))
    counts, commit = [], RunWriter.commit

    def count_after_commit(*arguments):
        commit(*arguments)
        counts.append(s3.requests(sparks_bucket))

    monkeypatch.setattr(RunWriter, "commit", count_after_commit)
    live = {"impressions": {"kafka": broker.address, "topic": topic, "max_per_batch": size}, "wait_seconds": 10}
    banditlib.learn({"policies": {"ucb1": {}}, "live": live, "keep_seconds": 10}, f"{sparks_bucket}/run", drain=True)

    # From batch 100 on, Spark also deletes its oldest checkpoint files.
    early, late = counts[200] - counts[100], counts[300] - counts[200]
    print("Requests in 100 batches:", counts[100] - counts[0], early, late)
    assert 0 < late.total() <= 1.1 * early.total()
    assert late.total() <= 100 * 250


def test_a_writer_that_lost_its_lease_changes_nothing(s3, sparks_bucket, monkeypatch):
    root = f"{sparks_bucket}/run"
    with open_engine("spark") as runner, runner.sole_writer(root) as tables:
        for _ in range(3):
            tables.append("table", ROWS)
        tables.merge_small_files("table")
        tables.append("table", ROWS)
        before = s3.names(f"{root}/table")
        monkeypatch.setattr(lease, "LEASE_SECONDS", 0)
        changes = [(tables.vacuum, 0), (tables.discard_from, 0), (tables.shorten_log, 0), (tables.append, ROWS)]
        for change, argument in [*changes, (tables.merge_small_files, None)]:
            with pytest.raises(banditlib.BanditError, match="lost its lease"):
                change("table", argument)
    after = s3.names(f"{root}/table")
    assert set(before) <= set(after)
    assert [name for name in after if "_delta_log" in name] == [name for name in before if "_delta_log" in name]


def test_no_commit_replaces_another_writers(bucket):
    one, other = BucketTables(f"{bucket}/run"), BucketTables(f"{bucket}/run")
    with one.sole_writer(lambda: None):
        one.append("table", ROWS)
        one.append("table", ROWS)
        other.append("table", ROWS)
        with pytest.raises(PassingError, match="cannot write to"):
            one.append("table", ROWS)
        assert one.count("table") == 3


def test_files_that_a_failed_job_never_committed_go_with_the_next(s3, bucket):
    root = f"{bucket}/run"
    failing, following = BucketTables(root), BucketTables(root)
    with suppress(ZeroDivisionError), failing.sole_writer(lambda: None), failing.staging() as staging:
        failing.append("events", ROWS)
        failing.overwrite("events", ROWS)
        (lost,) = write_files(staging, "events", ROWS.schema, ROWS.to_batches()).files
        raise ZeroDivisionError
    before = set(s3.names(root))
    with following.sole_writer(lambda: None):
        pass
    assert before - set(s3.names(root)) == {"_unfinished", lost.path.removeprefix(f"{root}/")}


def test_a_writer_follows_renewed_keys(s3, bucket):
    options = s3_access.storage_options(bucket)
    s3_access.lend(bucket, options.copy)
    tables = BucketTables(f"{bucket}/run")
    with tables.sole_writer(lambda: None):
        tables.append("table", ROWS)
        assert tables.collect("table", ROWS.schema) == ROWS
        options["aws_secret_access_key"] = "another"
        with pytest.raises(banditlib.BanditError, match="cannot read"):
            tables.collect("table", ROWS.schema)
        del options["aws_secret_access_key"]


def test_an_outage_is_worth_another_try(tmp_path, monkeypatch):
    with Seaweed(tmp_path) as own:
        for name, value in own.environment.items():
            monkeypatch.setenv(name, value)
        tables = BucketTables(f"{own.new_bucket()}/run")
        tables.append("table", ROWS)
    for use in (tables.count, tables.files, partial(tables.vacuum, keep_seconds=0), partial(tables.append, rows=ROWS)):
        with pytest.raises(PassingError):
            use("table")


def test_replaced_files_are_kept_for_a_time_that_is_no_whole_hour(s3, bucket):
    tables = BucketTables(f"{bucket}/run")

    def files_after_vacuum(keep_seconds):
        tables.vacuum("table", keep_seconds)
        return sum(name.startswith("part-") for name in s3.names(f"{bucket}/run/table"))

    tables.append("table", ROWS)
    tables.overwrite("table", ROWS)
    assert (files_after_vacuum(3600), files_after_vacuum(600)) == (2, 2)
    time.sleep(1.1)
    assert (files_after_vacuum(1), tables.count("table")) == (1, 1)


def test_erase_with_a_kill(s3, bucket, spark, tmp_path):
    out, config = f"{bucket}/run", live_config(tmp_path / "s3", bucket)
    for name, value in s3.spark_settings(bucket).items():
        spark.conf.set(name, value)
    impressions, clicks = split_rewards(visits(200))
    for folder, messages in (("rewards", clicks), ("in", impressions[:100]), ("in", impressions[100:])):
        drop_file(tmp_path / folder, f"{len(messages)}-{messages[0]['event_id']}.jsonl", messages)
        s3.upload(tmp_path / folder, f"{bucket}/{folder}")
        if folder == "in":
            events = banditlib.learn(config, out, drain=True).events
    s3.download(out, tmp_path / "before")
    assert files_with(tmp_path / "before", "user-17")

    killed(s3, "segments", "erase", out, "--user", "user-17", out=out)
    assert "earlier versions" in " ".join(banditlib.erase(out, "user-17")["out_of_reach"])

    s3.download(out, tmp_path / "after")
    assert files_with(tmp_path / "after", "user-17") == []
    assert len(banditlib.learn(config, out, drain=True).events) == (events["user_id"] != "user-17").sum()
    assert "user-17" not in set(banditlib.rollback(out, 1).user_state["user_id"])
