"""A real service that learns, under kills, stops, wild requests and a broker's faults."""

import http.client
import itertools
import os
import random
import signal
import socket
import subprocess
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import httpx
import psutil
import pytest

import banditlib
from banditlib.core.markers import DUPLICATE_MESSAGE
from tests.live.broker import free_port
from tests.service.running import served, started_service
from tests.service.test_routes import make_run

pytestmark = pytest.mark.slow


@contextmanager
def clients(visit, count=4):
    stop = threading.Event()

    def keep_visiting(client):
        with httpx.Client(trust_env=False, timeout=30) as session:
            for number in itertools.takewhile(lambda _: not stop.is_set(), itertools.count()):
                visit(session, f"{client}-{number}")

    with ThreadPoolExecutor() as pool:
        running = [pool.submit(keep_visiting, client) for client in range(count)]
        try:
            yield
        finally:
            stop.set()
    for one in running:
        one.result()


def children(service, word):
    return [child for child in psutil.Process(service.process.pid).children() if word in " ".join(child.cmdline())]


def test_each_answered_page_is_learnt_once_across_kills_of_the_learner_a_worker_and_the_service(tmp_path):
    port, earned = free_port(), Counter()
    command = [sys.executable, "-m", "banditlib", "serve", tmp_path / "run", "--learn", "--port", port, "--workers", 2]

    def until_answered(session, route, **body):
        for _ in range(1_200):
            with suppress(httpx.TransportError):
                return session.post(f"http://127.0.0.1:{port}{route}", json=body).raise_for_status().json()
            time.sleep(0.1)
        raise TimeoutError

    def visit(session, name):
        page = until_answered(session, "/slate", user=name, event_id=name, candidates=list("abcdefgh"), k=3)
        clicked = random.choice(page["items"])
        until_answered(session, "/reward", event_id=name, item_id=clicked, reward=1)
        earned.update((name, item, float(item == clicked)) for item in page["items"])
        time.sleep(0.02)

    def learns_more(service):
        before = banditlib.open_run(tmp_path / "run").progress["events"].sum()
        service.until(lambda: banditlib.open_run(tmp_path / "run").progress["events"].sum() > before)

    with ExitStack() as services, clients(visit):
        service = services.enter_context(started_service(command, port))
        for victim in ("learner", "spawn_main", "learner", "service", "spawn_main", "all"):
            learns_more(service)
            time.sleep(random.random())
            if victim in ("service", "all"):
                (os.kill if victim == "service" else os.killpg)(service.process.pid, signal.SIGKILL)
                wait_until_free(port)
                service = services.enter_context(started_service(command, port))
            else:
                children(service, victim)[0].kill()
        learns_more(service)
        last = services.pop_all()
    with last:
        service.until(lambda: banditlib.open_run(tmp_path / "run").progress["logged_reward"].sum() >= len(earned) / 3)
        service.until(lambda: banditlib.open_run(tmp_path / "run").progress["events"].sum() >= len(earned))
        assert service.health()["is_learning"]
        service.stop()

    run = banditlib.open_run(tmp_path / "run")
    assert Counter(run.events[["user_id", "item_id", "reward"]].itertuples(index=False, name=None)) == earned
    assert run.user_state["updates"].sum() == run.item_state["updates"].sum() == len(earned) > 1_000
    assert set(run.rejects["reason"]) <= {DUPLICATE_MESSAGE}


def wait_until_free(port):
    for _ in range(300):
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return
        time.sleep(0.1)
    raise TimeoutError


def test_schemathesis_finds_no_server_error_and_the_learner_survives_all_that_was_accepted(tmp_path):
    with served(tmp_path / "run", "--learn", token="sesame") as service:
        (learner,) = children(service, "learner")
        command = [Path(sys.executable).with_name("schemathesis"), "run", f"{service.client.base_url}/openapi.json"]
        command += ["--checks", "not_a_server_error", "--seed", "0", "--header", "Authorization: Bearer sesame"]
        for routes, examples in (("--exclude-path", "300"), ("--include-path", "5")):  # A report takes seconds.
            subprocess.run([*command, routes, "/report", "--max-examples", examples], cwd=tmp_path, check=True)

        service.client.headers["Authorization"] = "Bearer sesame"
        wild = [
            None,
            True,
            -1e300,
            2**70,
            "",
            "NULL",
            "1,5",
            "\0",
            "é" * 999,
            [],
            [[1]],
            ["a", 1],
            [1.5] * 300,
            {"a": {}},
        ]
        draws = random.Random(0)
        for number in range(3_000):
            features = {name: draws.choice(wild) for name in ("a", "b", "Rank", "c.d") if draws.random() < 0.8}
            candidates = [{"id": draws.randrange(9), "e": draws.choice(wild)}, f"junk {number}"]
            answer = service.client.post("/slate", json={"features": features, "candidates": candidates, "k": 2})
            assert answer.status_code in (200, 400), answer.text
        service.rank(user="last").raise_for_status()
        service.until(lambda: "last" in set(banditlib.open_run(tmp_path / "run").user_state["user_id"]))
        assert children(service, "learner") == [learner]
        service.stop()


def test_a_hundred_stops_under_load_all_end_with_0(tmp_path):
    run = make_run(tmp_path)
    for number in range(100):
        options = [run, "--log", tmp_path / "traffic"] if number % 4 else [tmp_path / "live", "--learn"]
        with served(*options, "--refresh-seconds", 0.01, "--workers", 1 + (number % 10 < 2)) as service:

            def visit(session, name, url=f"{service.client.base_url}/rank"):
                with suppress(httpx.TransportError):
                    session.post(url, json={"user": name, "candidates": ["a", "b"]}).raise_for_status()

            with clients(visit, 2):
                time.sleep(0.1 + number % 7 / 20)
                service.stop()


def test_an_idle_connection_outlasts_a_load_balancers_minute(tmp_path):
    with served(make_run(tmp_path)) as service:
        connection = http.client.HTTPConnection("127.0.0.1", service.client.base_url.port)
        for pause in (62, 0):
            connection.request("GET", "/health")
            assert b"model_version" in connection.getresponse().read()
            time.sleep(pause)


def test_kafka_may_create_the_topics_and_a_record_too_large_for_it_gets_413(broker, tmp_path):
    with served(make_run(tmp_path), "--kafka", broker.address, "--topic-prefix", "unheard-of") as service:
        statuses = [
            service.rank(candidates=["a"], features={"x": "y" * size}).status_code for size in (999_000, 1_020_000)
        ]
        assert statuses == [200, 413]
        assert service.client.post("/slate", json={"candidates": ["a", "b"], "k": 2}).is_success
        service.stop()


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"security.protocol": "SSL"}, "SSL handshake"),
        (
            {
                "security.protocol": "SASL_PLAINTEXT",
                "sasl.mechanism": "PLAIN",
                "sasl.username": "u",
                "sasl.password": "secret",
            },
            "SASL",
        ),
    ],
)
def test_a_fault_of_tls_or_sasl_is_named(broker, tmp_path, settings, cause):
    with pytest.raises(banditlib.BanditError, match=cause) as caught:
        banditlib.serve(make_run(tmp_path), kafka={"bootstrap.servers": broker.address} | settings, port=free_port())
    assert "secret" not in str(caught.value)
