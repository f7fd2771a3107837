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

from banditlib.config import ConfigSource
from banditlib.core.console import log_shown
from banditlib.core.errors import BanditError
from banditlib.core.messages import ABTest
from banditlib.serving.http.app import make_app
from banditlib.serving.http.learner import kept_learning, learning_settings
from banditlib.serving.http.messages import ServiceSettings
from banditlib.serving.http.worker import ServiceWorker
from banditlib.store.paths import PathLike, is_local, normalise

_SETTINGS = "BANDITLIB_SERVICE"  # Workers are started anew, and find their settings in this variable.
_CLOSING_SECONDS = 5  # For the requests in hand. A client that stalls must not keep the records from being handed over.
_IDLE_SECONDS = 75  # A load balancer commonly reuses a connection for 60.

logger = logging.getLogger(__name__)

_TOKEN = "BANDITLIB_TOKEN"
_DEFAULT_TEST = "main"
_DAY_SECONDS = 86_400


def run_service(settings: ServiceSettings, listener: socket.socket, stop: threading.Event) -> None:
    # With several workers, this one only shows any fault as one line, and compiles the policy for them all.
    app = make_app(ServiceWorker(settings), settings.token)
    limits = {"timeout_keep_alive": _IDLE_SECONDS, "timeout_graceful_shutdown": _CLOSING_SECONDS}
    config = uvicorn.Config(app, log_level="warning", access_log=False, **limits)  # type: ignore[arg-type]
    if stop.is_set():
        return
    host, port = listener.getsockname()[:2]
    listener.listen()
    logger.info("Serving %s on port %d of %s; /docs has the routes", settings.run, port, host)
    if settings.workers == 1:
        server = uvicorn.Server(config)
        signal.signal(signal.SIGTERM, server.handle_exit)  # At once, and not only when its loop runs.
        server.run([listener])
        return
    del app
    config.app, config.factory, config.workers = f"{__name__}:worker_app", True, settings.workers
    with _in_environment({_SETTINGS: settings.model_dump_json(), "PROMETHEUS_MULTIPROC_DIR": settings.shared}):
        Multiprocess(config, sockets=[listener]).run()


def worker_app() -> FastAPI:
    settings = ServiceSettings.model_validate_json(os.environ[_SETTINGS])
    return make_app(ServiceWorker(settings), settings.token)


@contextmanager
def _bound(host: str, port: int) -> Iterator[socket.socket]:
    """It does not listen yet, so a client is refused and not kept waiting while the model is made."""
    with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as listener:
        try:
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.bind((host, port))
        except (OSError, OverflowError) as error:
            raise BanditError(f"cannot listen on port {port} of {host}: {error}") from None
        yield listener


@contextmanager
def _stopped_by_sigterm() -> Iterator[threading.Event]:
    """Uvicorn ends its requests and then raises the signal again, which would end the process as a failure."""
    if threading.current_thread() is not threading.main_thread():
        raise BanditError("serve must be called on the main thread, since a signal is what ends it")
    stop = threading.Event()
    before = signal.signal(signal.SIGTERM, lambda *_: stop.set())
    try:
        yield stop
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
    learn: bool = False,
    config: ConfigSource = None,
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
    """Answer `/rank`, `/slate` and `/reward` over HTTP with a run's latest model, until SIGTERM or Ctrl-C.

    With `learn` it makes the run if there is none, and learns from its own traffic, as any `config` says.
    The records go to two folders in `log`, or to two topics of `kafka`: its servers, or all settings of a producer.
    If the environment has BANDITLIB_TOKEN, requests must bring it as a bearer token.

    `arms` splits the users for an A/B test, which `ab_test` may name. It gives the share of each policy,
    `policy@segment`, "control" or "random". The others are compared with the first.

    >>> banditlib.serve("run", log="traffic", port=8000, arms={"control": 0.5, "linucb": 0.5})
    """
    if log is not None and kafka is not None:
        raise BanditError("give --log or --kafka, and not both")
    if learn and (kafka is not None or segment is not None):
        raise BanditError("--learn goes with neither --kafka nor --segment; run learn beside the service instead")
    if config is not None and not learn:
        raise BanditError("--config is the learner's, so it needs --learn")
    if log is not None and not is_local(normalise(log)):
        raise BanditError(f"--log needs a local folder, and not {log}")
    if workers < 1 or not 0 < refresh_seconds <= _DAY_SECONDS:
        raise BanditError("--workers and --refresh-seconds must be above 0, and the latter at most a day")
    if arms is not None and (policy is not None or segment is not None):
        raise BanditError("each --arm names its own policy and segment, so leave out --policy and --segment")
    if arms is not None and log is None and kafka is None and not learn:
        raise BanditError("an A/B test needs its records, so give --learn, --log or --kafka")
    if arms is None and ab_test is not None:
        raise BanditError("--ab-test names a test, which needs an --arm for each of its arms")
    token = os.environ.get(_TOKEN)
    if token is not None and not token.strip():
        raise BanditError(f"{_TOKEN} is empty; give it a value, or unset it to serve without one")
    producer = {"bootstrap.servers": kafka} if isinstance(kafka, str) else kafka
    root, folder = normalise(run), None if log is None else normalise(log)
    test = None if arms is None else ABTest.of(_DEFAULT_TEST if ab_test is None else ab_test, arms)
    with log_shown(progress), _stopped_by_sigterm() as stop, _bound(host, port) as listener, ExitStack() as stack:
        if token is None and host not in ("127.0.0.1", "localhost", "::1"):
            logger.warning("Anyone who reaches %s can teach the model and read its report; set %s", host, _TOKEN)
        shared = stack.enter_context(tempfile.TemporaryDirectory(prefix="banditlib-service-"))
        if learn:
            of_learner, folder = learning_settings(root, config, folder)
            stack.enter_context(kept_learning(root, of_learner, folder, shared, stop))
        settings = ServiceSettings(
            run=root,
            policy=policy,
            exploration=exploration,
            segment=segment,
            refresh_seconds=refresh_seconds,
            log=folder,
            kafka=None if producer is None else {name: str(value) for name, value in producer.items()},
            topic_prefix=topic_prefix,
            token=token and token.strip(),
            shared=shared,
            workers=workers,
            learns=learn,
            ab_test=test,
        )
        if not stop.is_set():
            run_service(settings, listener, stop)
