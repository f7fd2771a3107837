"""`serve`, as users call it: it starts the service's processes."""

import logging
import os
import signal
import socket
import tempfile
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager

import uvicorn
from fastapi import FastAPI
from uvicorn.supervisors import Multiprocess

from banditlib.core.console import log_shown
from banditlib.core.errors import BanditError
from banditlib.core.messages import ABTest
from banditlib.engines.opening import open_stored_run
from banditlib.serving.http.app import make_app
from banditlib.serving.http.messages import ServiceSettings
from banditlib.serving.http.worker import ServiceWorker
from banditlib.store.paths import PathLike, is_local, normalise

_SETTINGS = "BANDITLIB_SERVICE"  # Workers are started anew, and find their settings in this variable.
_CLOSING_SECONDS = 5  # For the requests in hand. A client that stalls must not keep the records from being handed over.

logger = logging.getLogger(__name__)

_TOKEN = "BANDITLIB_TOKEN"
_DEFAULT_TEST = "main"
_DAY_SECONDS = 86_400


def run_service(settings: ServiceSettings, host: str, port: int, workers: int) -> None:
    # With several workers, this one only shows any fault as one line, and compiles the policy for them all.
    app = make_app(ServiceWorker(settings), settings.token)
    config = uvicorn.Config(app, log_level="warning", access_log=False, timeout_graceful_shutdown=_CLOSING_SECONDS)
    with _listening(host, port) as listener, _returning_after_sigterm(), ExitStack() as stack:
        logger.info("Serving %s on port %d of %s; /docs has the routes", settings.run, listener.getsockname()[1], host)
        if workers == 1:
            uvicorn.Server(config).run([listener])
            return
        del app
        config.app, config.factory, config.workers = f"{__name__}:worker_app", True, workers
        counts = stack.enter_context(tempfile.TemporaryDirectory(prefix="banditlib-metrics-"))
        stack.enter_context(
            _in_environment({_SETTINGS: settings.model_dump_json(), "PROMETHEUS_MULTIPROC_DIR": counts})
        )
        Multiprocess(config, sockets=[listener]).run()


def worker_app() -> FastAPI:
    settings = ServiceSettings.model_validate_json(os.environ[_SETTINGS])
    return make_app(ServiceWorker(settings), settings.token)


def _listening(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, OverflowError) as error:
        raise BanditError(f"cannot listen on port {port} of {host}: {error}") from None


@contextmanager
def _returning_after_sigterm() -> Iterator[None]:
    """Uvicorn ends its requests and then raises the signal again, which would end the process as a failure."""
    if threading.current_thread() is not threading.main_thread():
        raise BanditError("serve must be called on the main thread, since a signal is what ends it")
    before = signal.signal(signal.SIGTERM, lambda *_: None)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


@contextmanager
def _in_environment(variables: dict[str, str]) -> Iterator[None]:
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            del os.environ[name]


def serve(
    run: PathLike,
    policy: str | None = None,
    *,
    log: PathLike | None = None,
    kafka: str | Mapping[str, str] | None = None,
    topic_prefix: str = "banditlib",
    host: str = "127.0.0.1",
    port: int = 8000,
    workers: int = 1,
    exploration: float = 0.05,
    segment: int | None = None,
    refresh_seconds: float = 1.0,
    arms: Mapping[str, float] | None = None,
    ab_test: str | None = None,
    progress: bool = False,
) -> None:
    """Answer `/rank` and `/reward` over HTTP with a run's latest model, until SIGTERM or Ctrl-C.

    The records go to two folders in `log`, or to two topics of `kafka`: its servers, or all settings of a producer.
    If the environment has BANDITLIB_TOKEN, requests must bring it as a bearer token.

    `arms` splits the users for an A/B test, which `ab_test` may name. It gives the share of each policy,
    `policy@segment`, "control" or "random". The others are compared with the first.

    >>> banditlib.serve("run", log="traffic", port=8000, arms={"control": 0.5, "linucb": 0.5})
    """
    if log is not None and kafka is not None:
        raise BanditError("give --log or --kafka, and not both")
    if log is not None and not is_local(normalise(log)):
        raise BanditError(f"--log needs a local folder, and not {log}")
    if workers < 1 or not 0 < refresh_seconds <= _DAY_SECONDS:
        raise BanditError("--workers and --refresh-seconds must be above 0, and the latter at most a day")
    if arms is not None and (policy is not None or segment is not None):
        raise BanditError("each --arm names its own policy and segment, so leave out --policy and --segment")
    if arms is not None and log is None and kafka is None:
        raise BanditError("an A/B test needs its records, so give --log or --kafka")
    if arms is None and ab_test is not None:
        raise BanditError("--ab-test names a test, which needs an --arm for each of its arms")
    token = os.environ.get(_TOKEN)
    if token is not None and not token.strip():
        raise BanditError(f"{_TOKEN} is empty; give it a value, or unset it to serve without one")
    producer = {"bootstrap.servers": kafka} if isinstance(kafka, str) else kafka
    settings = ServiceSettings(
        run=normalise(run),
        policy=policy,
        exploration=exploration,
        segment=segment,
        refresh_seconds=refresh_seconds,
        log=None if log is None else normalise(log),
        kafka=None if producer is None else {name: str(value) for name, value in producer.items()},
        topic_prefix=topic_prefix,
        token=token and token.strip(),
        ab_test=None if arms is None else ABTest.of(_DEFAULT_TEST if ab_test is None else ab_test, arms),
    )
    with log_shown(progress):
        if token is None and host not in ("127.0.0.1", "localhost", "::1"):
            logger.warning("Anyone who reaches %s can teach the model; set %s", host, _TOKEN)
        if (log is not None or kafka is not None) and open_stored_run(run).last.carousel:
            logger.warning("These records have no position, so a learn job with table.position will reject them all")
        run_service(settings, host, port, workers)
