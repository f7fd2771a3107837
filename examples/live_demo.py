"""The whole loop on one machine: `serve` answers simulated visitors, `learn` follows it, and `report` gives the lift.

Half of the visitors get the learner. The others are the control, and see the first candidate, which is a random one.
"""

import argparse
import json
import shlex
import shutil
import socket
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from http.client import HTTPConnection
from pathlib import Path

import numpy as np

import banditlib

USERS, ITEMS, POOL = 1_000, 40, 10
VISITS_PER_SECOND, SECONDS_PER_LINE = 500, 10
BANDITLIB = [sys.executable, "-m", "banditlib"]


class Visitors:
    """Each item has a hidden quality, and each user a hidden taste. All that they know of banditlib is HTTP."""

    def __init__(self, port: int) -> None:
        self._service = HTTPConnection("127.0.0.1", port)
        self._rng = rng = np.random.default_rng(0)
        taste = rng.normal(size=(USERS, 2)) @ rng.normal(size=(2, ITEMS))
        self._chance = 1 / (1 + np.exp(3 - 0.7 * rng.normal(size=ITEMS) - 0.4 * taste))

    def visit(self) -> tuple[str, bool]:
        """The arm that answered, and whether the visitor clicked."""
        user = self._rng.integers(USERS)
        candidates = self._rng.permutation(ITEMS)[:POOL].tolist()
        answer = self._post("/rank", {"user": f"user-{user}", "candidates": candidates})
        clicked = self._rng.random() < self._chance[user, answer["items"][0]]
        if clicked:
            self._post("/reward", {"event_id": answer["event_id"], "reward": 1})
        return answer["arm"], clicked

    def _post(self, route: str, body: dict) -> dict:
        self._service.request("POST", route, json.dumps(body))
        response = self._service.getresponse()
        answer = json.load(response)
        if response.status != 200:
            raise SystemExit(f"{route} was refused: {answer['error']}")
        return answer


def send_traffic(visitors: Visitors, seconds: int) -> None:
    for elapsed in range(SECONDS_PER_LINE, seconds + 1, SECONDS_PER_LINE):
        clicks = defaultdict(list)
        for _ in range(SECONDS_PER_LINE):
            started = time.monotonic()
            for _ in range(VISITS_PER_SECOND):
                arm, clicked = visitors.visit()
                clicks[arm].append(clicked)
            time.sleep(max(0.0, started + 1 - time.monotonic()))
        rates = [f"{arm} {np.mean(clicks[arm]):.3f}" for arm in sorted(clicks)]
        print(f"{elapsed:4} s  CTR of {', '.join(rates)}", flush=True)


def through_folders(root: Path) -> tuple[list[str], list[str]]:
    """The options of `serve`, and the sources of `learn` as TOML."""
    folders = [root / "traffic" / stream for stream in ("decisions", "rewards")]
    for folder in folders:
        folder.mkdir(parents=True)
    return ["--log", str(root / "traffic")], [f"{{ folder = {json.dumps(str(folder))} }}" for folder in folders]


def through_kafka(servers: str) -> tuple[list[str], list[str]]:
    from confluent_kafka import Producer

    prefix = f"demo-{time.time_ns()}"
    topics = [f"{prefix}-{stream}" for stream in ("decisions", "rewards")]
    for topic in topics:
        Producer({"bootstrap.servers": servers}).list_topics(topic, timeout=30)  # Asking for a topic creates it.
    sources = [f'{{ kafka = {json.dumps(servers)}, topic = "{topic}" }}' for topic in topics]
    return ["--kafka", servers, "--topic-prefix", prefix], sources


@contextmanager
def running(arguments: list[str], log: Path, try_it: Callable[[], object]) -> Iterator[None]:
    """A command of banditlib in the background. `try_it` raises an error until the command is ready."""
    print(f"$ banditlib {shlex.join(arguments)} &", flush=True)
    with log.open("w") as output, subprocess.Popen([*BANDITLIB, *arguments], stdout=output, stderr=output) as process:
        try:
            while process.poll() is None:
                time.sleep(0.5)
                with suppress(banditlib.BanditError, ConnectionError):
                    try_it()
                    break
            if process.poll() is None:
                yield
        finally:
            process.terminate()
            if process.wait():
                raise SystemExit(log.read_text())


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="the folder to make `live-demo` in")
    parser.add_argument("--seconds", type=int, default=60)
    parser.add_argument("--kafka", metavar="SERVERS", help="use Kafka in place of two folders")
    parser.add_argument("--engine", default="auto", help="of `learn`; by default folders need no Spark")
    options = parser.parse_args()
    root = options.out / "live-demo"
    shutil.rmtree(root, ignore_errors=True)
    root.mkdir(parents=True)

    sink, (decisions, rewards) = through_kafka(options.kafka) if options.kafka else through_folders(root)
    config, run, port = root / "live.toml", str(root / "run"), free_port()
    config.write_text(f"[live]\nimpressions = {decisions}\nrewards = {rewards}\n")
    learn = ["learn", "--config", str(config), "--out", run, "--engine", options.engine]
    serve = ["serve", run, *sink, "--port", str(port), "--arm", "control=0.5", "--arm", "hlinucb-pooled=0.5"]

    with (
        running(learn, root / "learn.log", lambda: banditlib.open_run(run)),
        running(serve, root / "serve.log", lambda: socket.create_connection(("127.0.0.1", port)).close()),
    ):
        send_traffic(Visitors(port), options.seconds)
    print(f"$ banditlib report {shlex.quote(run)}", flush=True)
    subprocess.run([*BANDITLIB, "report", run], check=True)


if __name__ == "__main__":
    main()
