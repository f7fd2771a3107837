"""A standalone cluster whose workers know banditlib only from `make archive`, and share nothing but a bucket."""

import os
import subprocess
from contextlib import ExitStack, contextmanager, suppress

import psutil
import pytest

import banditlib
from tests.live.broker import free_port
from tests.live.traffic import drop_file, part, split_rewards, visits
from tests.logs import assert_same_tables
from tests.slow.processes import ROOT, environment, is_executor, started, wait_for

pytestmark = pytest.mark.slow

SPARK_HOME = environment()["SPARK_HOME"]
QUICK_JVM = "-XX:TieredStopAtLevel=1"


def bare_environment():
    """Without the checkout, its Python or any credentials."""
    kept = {name: os.environ[name] for name in ("HOME", "JAVA_HOME", "XDG_CACHE_HOME") if name in os.environ}
    spark = {"SPARK_HOME": SPARK_HOME, "SPARK_SCALA_VERSION": "2.13", "SPARK_LOCAL_IP": "127.0.0.1"}
    return kept | spark | {"PATH": "/usr/bin:/bin", "AWS_EC2_METADATA_DISABLED": "true"}


@pytest.fixture(scope="module")
def packed(tmp_path_factory):
    """A folder with the archive, and the same unpacked for the driver."""
    folder = tmp_path_factory.mktemp("packed")
    subprocess.run(["make", "archive", f"OUT={folder}"], cwd=ROOT, check=True)
    (folder / "driver").mkdir()
    subprocess.run(["tar", "-xf", "banditlib-env.tar.gz", "-C", "driver"], cwd=folder, check=True)
    return folder


@pytest.fixture
def cluster(tmp_path):
    """The master's URL, and the processes of the two workers."""
    port = free_port()
    url = f"spark://127.0.0.1:{port}"

    def daemon(name, *arguments):
        folder = tmp_path / f"{name}-{free_port()}"
        folder.mkdir()
        own = {"SPARK_LOCAL_DIRS": str(folder), "SPARK_WORKER_DIR": str(folder), "TMPDIR": str(folder)}
        own["SPARK_DAEMON_JAVA_OPTS"] = f"{QUICK_JVM} -Dspark.master.rest.enabled=false"
        command = [f"{SPARK_HOME}/bin/spark-class", f"org.apache.spark.deploy.{name.lower()}.{name}"]
        command += ["--host", "127.0.0.1", "--webui-port", free_port(), *arguments]
        return stack.enter_context(started(*command, env=bare_environment() | own, cwd=folder))

    with ExitStack() as stack:
        daemon("Master", "--port", port)
        yield url, [daemon("Worker", "--cores", 1, "--memory", "1g", url) for _ in range(2)]


@contextmanager
def submitted(s3, packed, url, job, *arguments):
    pythons = {"PYSPARK_PYTHON": "./environment/bin/python", "PYSPARK_DRIVER_PYTHON": f"{packed}/driver/bin/python"}
    command = [f"{SPARK_HOME}/bin/spark-submit", "--master", url, "--driver-java-options", QUICK_JVM]
    command += ["--archives", f"{packed}/banditlib-env.tar.gz#environment"]
    settings = ["spark.driver.host=127.0.0.1", "spark.ui.enabled=false", f"spark.executor.extraJavaOptions={QUICK_JVM}"]
    command += [word for setting in settings for word in ("--conf", setting)]
    env = bare_environment() | s3.environment | pythons
    with started(*command, ROOT / "jobs" / job, *arguments, env=env, cwd=packed) as process:
        yield process


def kill_a_worker_after(commits, s3, table, workers, job):
    """With its executor and Python processes, as when a machine is lost."""
    wait_for(lambda: sum(name.endswith(".json") for name in s3.names(f"{table}/_delta_log")) >= commits, job)
    assert all(any(map(is_executor, worker.children())) for worker in workers)
    for process in [workers[0], *workers[0].children(recursive=True)]:
        with suppress(psutil.NoSuchProcess):
            process.kill()


def test_a_replay_outlives_a_worker(s3, bucket, packed, cluster, tmp_path):
    days = banditlib.generate(tmp_path / "days", 400_000, days=8)
    s3.upload(days[0].parent, f"{bucket}/days")
    url, workers = cluster
    options = ["--policy=hlinucb", "--policy=linucb", "--set", "commit_events=1", "--set", "tasks=2"]
    with submitted(s3, packed, url, "replay.py", f"{bucket}/days", "--out", f"{bucket}/run", *options) as job:
        kill_a_worker_after(1, s3, f"{bucket}/run/progress", workers, job)
        assert job.wait(900) == 0
    banditlib.replay(days, tmp_path / "run", policies=["hlinucb", "linucb"], engine="embedded")
    assert_same_tables(f"{bucket}/run", tmp_path / "run")


def test_a_live_job_outlives_a_worker(s3, bucket, packed, cluster, broker, spark, tmp_path):
    impressions, clicks = split_rewards(visits(400, items=300))
    topic = broker.create_topic()
    broker.send(topic, impressions)
    drop_file(tmp_path / "rewards", "all.jsonl", [*clicks, *part(clicks, 1), "bad"])
    s3.upload(tmp_path / "rewards", f"{bucket}/rewards")
    for name, root in (("s3", bucket), ("local", tmp_path)):
        (tmp_path / f"{name}.toml").write_text(
            f"""tasks = 2
            [live]
            wait_seconds = 20
            impressions = {{ kafka = "{broker.address}", topic = "{topic}", max_per_batch = 50 }}
            rewards = {{ folder = "{root}/rewards" }}
            """
        )
    url, workers = cluster
    options = ["--config", tmp_path / "s3.toml", "--out", f"{bucket}/run", "--drain"]
    with submitted(s3, packed, url, "learn.py", *options) as job:
        kill_a_worker_after(3, s3, f"{bucket}/run/progress", workers, job)
        assert job.wait(900) == 0
    assert len(banditlib.learn(tmp_path / "local.toml", tmp_path / "run", drain=True).events) == 400
    assert_same_tables(f"{bucket}/run", tmp_path / "run")
