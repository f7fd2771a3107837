"""What only a Spark of its own can show: how it is started, and Spark Connect."""

import sys

import pytest

from tests.live.broker import free_port
from tests.slow.processes import BIN, output_of, started, wait_for

pytestmark = pytest.mark.slow

SHOW_THE_JVM = """
from banditlib.engines.spark.session import start_spark
print(*start_spark()._jvm.java.lang.management.ManagementFactory.getRuntimeMXBean().getInputArguments())
"""
USE_CONNECT = """
import sys
from pyspark.sql import SparkSession
import banditlib

port, log, out = sys.argv[1:]
spark = SparkSession.builder.remote(f"sc://127.0.0.1:{port}").getOrCreate()
frame = spark.sql("select 'u' as user_id, 'a' as item_id, 1 as reward, 1700000000 as timestamp")
run = banditlib.replay(log, out, engine="embedded")
for call in (
    lambda: banditlib.replay(log, out + "-2", engine="spark"),
    lambda: banditlib.replay(frame, out + "-3"),
    lambda: banditlib.score_frame(run, frame),
    lambda: banditlib.read_events(run, spark),
):
    try:
        call()
    except banditlib.BanditError as error:
        print(error)
"""


def test_the_users_memory_and_garbage_collector_are_used(tmp_path, monkeypatch):
    (tmp_path / "spark-defaults.conf").write_text(
        "spark.driver.memory 700m\nspark.driver.extraJavaOptions -XX:+UseG1GC"
    )
    monkeypatch.setenv("SPARK_CONF_DIR", str(tmp_path))
    arguments = output_of(sys.executable, "-c", SHOW_THE_JVM).stdout.split()
    assert [one for one in arguments if one.startswith("-Xmx") or one.endswith("GC")] == ["-Xmx700m", "-XX:+UseG1GC"]


def test_spark_connect_gets_a_clear_message(tmp_path):
    (tmp_path / "log.csv").write_text("timestamp,user_id,item_id,reward\n1700000000,u,a,1\n1700000001,u,b,0\n")
    port = free_port()
    server = [BIN / "spark-submit", "--class", "org.apache.spark.sql.connect.service.SparkConnectServer"]
    for setting in ("connect.grpc.binding.address=127.0.0.1", f"connect.grpc.binding.port={port}", "ui.enabled=false"):
        server += ["--conf", f"spark.{setting}"]
    with started(*server, "--master", "local[1]", cwd=tmp_path) as process:
        wait_for(lambda: any(one.laddr.port == port for one in process.net_connections()), process)
        done = output_of(sys.executable, "-c", USE_CONNECT, port, tmp_path / "log.csv", tmp_path / "run")
    assert done.stdout.count("this is a Spark Connect session") == 4, done.stdout + done.stderr
