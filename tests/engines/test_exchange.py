import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from banditlib.engines.outcome import PeerLostError
from banditlib.engines.spark import exchange
from banditlib.engines.spark.exchange import Link, Relay


def test_a_task_that_never_comes_does_not_hang_the_others(monkeypatch):
    monkeypatch.setattr(exchange, "GATHER_SECONDS", 0.1)
    with Relay("127.0.0.1", "127.0.0.1", 2, lambda events: None) as relay, pytest.raises(PeerLostError):
        Link(relay.address).exchange({}, 0)


def test_a_silent_connection_does_not_hold_up_the_tasks(monkeypatch):
    monkeypatch.setattr(exchange, "_GREETING_SECONDS", 1)
    with (
        Relay("127.0.0.1", "127.0.0.1", 2, lambda events: None) as relay,
        socket.create_connection(relay.address[:2]),
        ThreadPoolExecutor() as pool,
    ):
        assert list(pool.map(lambda _: Link(relay.address).exchange({}, 0), range(2))) == [{}, {}]
