"""`/rank` with logging, beside an empty route on the same server; and its cost as the pool grows.

python benchmarks/serve.py

One worker has one core, and the clients the other. The model is the default policy's, from synthetic traffic.
"""

import asyncio
import json
import multiprocessing
import socket
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import uvicorn
from common import hardware
from fastapi import Response
from live_traffic import events

import banditlib
from banditlib.serving.http.app import make_app
from banditlib.serving.http.messages import ServiceSettings
from banditlib.serving.http.worker import ServiceWorker

ITEMS, CLIENTS, ROUNDS = 100_000, 8, 5


def run_server(run: str, log: str, listener: socket.socket) -> None:
    unset = dict.fromkeys(("policy", "segment", "kafka", "token", "ab_test"))
    settings = ServiceSettings(
        run=run, log=log, exploration=0.05, refresh_seconds=1, topic_prefix="", shared=log, **unset
    )
    app = make_app(ServiceWorker(settings), None)

    @app.get("/empty")
    async def empty() -> Response:
        return Response()

    app.router.routes.insert(0, app.router.routes.pop())  # Routes are tried in order.
    uvicorn.Server(uvicorn.Config(app, log_level="warning", access_log=False)).run([listener])


def ranking(pool: int | None) -> bytes:
    """None asks for the whole catalogue."""
    listed = {} if pool is None else {"candidates": [str(item) for item in range(pool)]}
    body = json.dumps({"user": "user-7"} | listed).encode()
    return b"POST /rank HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body)


async def rate(port: int, request: bytes, clients: int, seconds: float) -> float:
    async def client() -> int:
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        answers = 0
        while time.monotonic() - started < seconds or not answers:
            writer.write(request)
            head = await reader.readuntil(b"\r\n\r\n")
            body = await reader.readexactly(int(head.partition(b"content-length: ")[2].partition(b"\r")[0]))
            if not head.startswith(b"HTTP/1.1 200"):
                raise SystemExit(body.decode())
            answers += 1
        writer.close()
        return answers

    started = time.monotonic()
    return sum(await asyncio.gather(*(client() for _ in range(clients)))) / (time.monotonic() - started)


def main(root: Path) -> None:
    rows = events(0, np.arange(ITEMS) % 1_000, 1_000).assign(item_id=np.arange(ITEMS).astype(str), propensity=1.0)
    rows["candidates"] = [[item] for item in rows["item_id"]]
    run = banditlib.replay(rows, root / "run", config={"learn_from": "all"}, engine="embedded")
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    server = multiprocessing.get_context("spawn").Process(target=run_server, args=(run.path, str(root), listener))
    server.start()
    try:
        asyncio.run(rate(port, ranking(20), 1, 0))
        requests = b"GET /empty HTTP/1.1\r\nHost: x\r\n\r\n", ranking(20)
        rounds = [[asyncio.run(rate(port, request, CLIENTS, 2)) for request in requests] for _ in range(ROUNDS)]
        empty, rank = map(statistics.median, zip(*rounds, strict=True))
        print(
            f"Requests per second: {empty:,.0f} of the empty route, {rank:,.0f} of /rank, a ratio of {rank / empty:.2f}"
        )
        for pool in (100, 1_000, 10_000, ITEMS):
            seconds = 1 / asyncio.run(rate(port, ranking(pool), 1, 2))
            print(f"{pool:,} candidates: {1e3 * seconds:.2f} ms, or {1e6 * seconds / pool:.2f} µs for each")
        seconds = 1 / asyncio.run(rate(port, ranking(None), 1, 2))
        print(f"The catalogue of {ITEMS:,}: {1e3 * seconds:.2f} ms, or {1e6 * seconds / ITEMS:.2f} µs for each")
    finally:
        server.terminate()
        server.join()


if __name__ == "__main__":
    print(hardware())
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
