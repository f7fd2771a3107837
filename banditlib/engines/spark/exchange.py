"""How tasks swap their changes at the end of each window.

A Spark job per window costs tenths of a second, and Spark's own barrier call a whole second. So the tasks of a
micro-batch stay alive, and the driver relays their messages over one socket each. Messages are plain numbers.
"""

import math
import os
import secrets
import socket
import struct
import threading
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import AuthenticationError
from multiprocessing.connection import Client, Connection, answer_challenge, deliver_challenge
from time import monotonic
from typing import NamedTuple, Self

import numpy as np

from banditlib.engines.outcome import PeerLostError
from banditlib.learning.merging import Post

GATHER_SECONDS = 120.0  # How long after one task the next may connect.
_GREETING_SECONDS = 10
_EVENT_COUNT = struct.Struct("q")  # Leads a task's message, for the driver alone.


class Address(NamedTuple):
    host: str
    port: int
    secret: bytes


class Relay:
    """The driver's side. It serves one attempt: when any task leaves, it hangs up on all."""

    def __init__(self, host: str, bind_host: str, tasks: int, on_events: Callable[[int], None]) -> None:
        family = socket.getaddrinfo(bind_host, 0, type=socket.SOCK_STREAM)[0][0]
        self._server = socket.create_server((bind_host, 0), family=family, backlog=tasks)
        self._server.settimeout(0.05)
        self.address = Address(host, self._server.getsockname()[1], secrets.token_bytes(32))
        self._tasks = tasks
        self._on_events = on_events
        self._closing = threading.Event()

    def __enter__(self) -> Self:
        threading.Thread(target=self._serve, daemon=True).start()
        return self

    def __exit__(self, *failure: object) -> None:
        self._closing.set()

    def _serve(self) -> None:
        peers: list[Connection] = []
        with self._server, suppress(EOFError, OSError):
            deadline = math.inf
            while len(peers) < self._tasks and not self._closing.is_set() and monotonic() < deadline:
                with suppress(OSError, AuthenticationError, EOFError):
                    peers.append(self._accept())
                    deadline = monotonic() + GATHER_SECONDS
            self._server.close()
            while len(peers) == self._tasks and not self._closing.is_set():
                messages = [peer.recv_bytes() for peer in peers]
                everything = b"".join([memoryview(message)[_EVENT_COUNT.size :] for message in messages])
                for peer in peers:
                    peer.send_bytes(everything)
                self._on_events(*_EVENT_COUNT.unpack_from(messages[0]))
        for peer in peers:
            peer.close()

    def _accept(self) -> Connection:
        accepted, _ = self._server.accept()
        with accepted:
            accepted.setblocking(True)
            # Anything else that connects, such as a health check, must not hold up the tasks.
            accepted.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", _GREETING_SECONDS, 0))
            peer = _without_delay(Connection(os.dup(accepted.fileno())))
            deliver_challenge(peer, self.address.secret)
            answer_challenge(peer, self.address.secret)
            accepted.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", 0, 0))
        return peer


class Link:
    """A task's side."""

    def __init__(self, address: Address) -> None:
        try:
            self._connection = _without_delay(Client((address.host, address.port), authkey=address.secret))
        except (EOFError, OSError) as error:
            raise PeerLostError(f"a task cannot reach the driver at {address.host}:{address.port}: {error}") from None

    def close(self) -> None:
        self._connection.close()

    def exchange(self, own: Post, events: int) -> Post:
        try:
            self._connection.send_bytes(_EVENT_COUNT.pack(events) + _encode(own))
            return _decode(self._connection.recv_bytes())
        except (EOFError, OSError):
            raise PeerLostError("a task ended in the middle of a window") from None


def _without_delay(connection: Connection) -> Connection:
    with socket.fromfd(connection.fileno(), socket.AF_INET, socket.SOCK_STREAM) as duplicate:
        duplicate.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return connection


def _encode(post: Post) -> bytes:
    parts = [np.zeros(0)]
    for shard, matrices in post.items():
        parts.append(np.array([shard, len(matrices)], np.float64))
        for matrix in matrices:
            parts += [np.array(matrix.shape, np.float64), matrix.reshape(-1)]
    return np.concatenate(parts).tobytes()


def _decode(message: bytes) -> Post:
    numbers, at = np.frombuffer(message, np.float64), 0

    def take(count: int) -> np.ndarray:
        nonlocal at
        at += count
        return numbers[at - count : at]

    def take_matrix() -> np.ndarray:
        rows, columns = take(2).astype(int).tolist()
        return take(rows * columns).reshape(rows, columns)

    post: Post = {}
    while at < len(numbers):
        shard, matrices = take(2).astype(int).tolist()
        post[shard] = [take_matrix() for _ in range(matrices)]
    return post
