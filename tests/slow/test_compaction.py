"""Jobs beside a second process that compacts their tables all the time."""

import threading
from contextlib import contextmanager
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pyarrow as pa
import pytest

import banditlib
from banditlib.store.bucket import BucketTables
from tests.live.traffic import drop_file, split_rewards, visits
from tests.live.versions import served, state
from tests.logs import assert_same_tables, stored
from tests.slow.compactor import compacting, compactions
from tests.slow.processes import wait_for

pytestmark = pytest.mark.slow

BATCHES = 40


def learn(source, out, engine, first_batch, batches):
    """Upkeep comes often, and deletes all that it may at once."""
    for number in range(first_batch, first_batch + batches):
        impressions, clicks = split_rewards(visits(25, first=25 * number, items=300))
        drop_file(source / "in", f"{number:03}.jsonl", [*impressions, "bad"])
        drop_file(source / "rewards", f"{number:03}.jsonl", clicks)
    live = {"wait_seconds": 10, "retire_hours": 0.02, "snapshot_hours": 0.05}
    live["impressions"] = {"folder": str(source / "in"), "max_per_batch": 1}
    live["rewards"] = {"folder": str(source / "rewards"), "max_per_batch": 1}
    config = {"upkeep_commits": 10, "keep_seconds": 0, "policies": {"ucb1": {}}, "live": live | {"restarts": 0}}
    banditlib.learn(config, out, drain=True, engine=engine)


def learn_roll_back_and_learn(source, out, engine, compactor=None):
    source.mkdir()
    learn(source, out, engine, 0, 5)
    if compactor:  # Spark is slow to start.
        wait_for(lambda: compactions(out, "events"), compactor)
    learn(source, out, engine, 5, BATCHES - 5)
    banditlib.rollback(out, 30)
    learn(source, out, engine, BATCHES, 5)


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("undisturbed")
    learn_roll_back_and_learn(folder / "source", folder / "run", "embedded")
    return folder / "run"


def assert_same_live_run(out, undisturbed, compactor="deltalake"):
    assert state(out) == state(undisturbed)
    assert stored(out, "metrics").equals(stored(undisturbed, "metrics"))
    assert len(banditlib.open_run(out).rejects) == len(banditlib.open_run(undisturbed).rejects)
    assert served(out, "ucb1", segment=12) == served(undisturbed, "ucb1", segment=12)
    if compactor == "deltalake":  # Spark's few may be gone from the log, so the job waits for its first.
        assert sum(compactions(out, table) for table in ("user_state", "item_state", "messages", "events")) >= 4


@pytest.mark.parametrize("compactor", ["deltalake", "spark"])
def test_a_local_live_run(engine, undisturbed, tmp_path, compactor):
    with compacting(tmp_path / "run", compactor) as process:
        learn_roll_back_and_learn(tmp_path / "source", tmp_path / "run", engine, process)
    assert_same_live_run(tmp_path / "run", undisturbed, compactor)


def test_a_live_run_on_s3(undisturbed, s3, bucket, spark, tmp_path):
    for name, value in s3.spark_settings(bucket).items():
        spark.conf.set(name, value)
    with compacting(f"{bucket}/run"):
        learn_roll_back_and_learn(tmp_path / "source", f"{bucket}/run", "spark")
    assert_same_live_run(f"{bucket}/run", undisturbed)


def test_a_replay(engine, tmp_path):
    days = banditlib.generate(tmp_path / "days", 100_000, days=20)
    config = {"commit_events": 1, "upkeep_commits": 1, "keep_seconds": 0, "policies": {"hlinucb": {}}}
    with compacting(tmp_path / "run"):
        for last in (10, 20):
            banditlib.replay(days[:last], tmp_path / "run", config=config, engine=engine)
    banditlib.replay(days, tmp_path / "undisturbed", config=config, engine="embedded")
    assert_same_tables(tmp_path / "run", tmp_path / "undisturbed")
    assert compactions(tmp_path / "run", "metrics")


@contextmanager
def losing_replies(endpoint, lost):
    """The address of a proxy. It passes each first attempt at a commit on, and then says that the server failed."""

    class Proxy(BaseHTTPRequestHandler):
        def forward(self):
            server = HTTPConnection(endpoint.removeprefix("http://"))
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            server.request(self.command, self.path, body, dict(self.headers))
            reply = server.getresponse()
            if b'"banditlib"' in body and self.path not in lost:
                lost.add(self.path)
                self.send_error(500)
                return
            self.send_response_only(reply.status)
            for name, value in reply.getheaders():
                if name != "Transfer-Encoding":
                    self.send_header(name, value)
            self.end_headers()
            self.wfile.write(reply.read())

        do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = forward

    with ThreadingHTTPServer(("127.0.0.1", 0), Proxy) as proxy:
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{proxy.server_port}"
        proxy.shutdown()


def test_a_commit_whose_reply_is_lost_counts_once(s3, bucket, monkeypatch):
    lost = set()
    with losing_replies(s3.endpoint, lost) as address:
        monkeypatch.setenv("AWS_ENDPOINT_URL", address)
        tables = BucketTables(f"{bucket}/run")
        for number in range(3):
            tables.append("table", pa.table({"segment": [number]}))
        tables.merge_small_files("table")
        assert (len(lost), tables.count("table"), len(tables.files("table"))) == (3, 3, 1)
