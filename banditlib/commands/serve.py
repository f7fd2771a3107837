"""`serve`, as users call it."""

import logging
import os
from collections.abc import Mapping

from banditlib.backends.opening import open_stored_run
from banditlib.core.errors import BanditError
from banditlib.core.logs import log_shown
from banditlib.core.served import ABTest
from banditlib.service.server import run_service
from banditlib.service.settings import ServiceSettings
from banditlib.store.paths import PathLike, is_local, normalise

_TOKEN = "BANDITLIB_TOKEN"
_DEFAULT_TEST = "main"
_DAY_SECONDS = 86_400

logger = logging.getLogger(__name__)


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
