"""The learner of `serve --learn`. It is a process of its own, so that its death or its work holds up no request.

It is sent its settings on one line, answers with READY or an error, and stops when its input ends.
"""

import json
import logging
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from banditlib.config import ConfigSource, load_config, read_settings
from banditlib.core.errors import BanditError
from banditlib.core.extras import POSITION
from banditlib.core.process import tune_own_process
from banditlib.serving.http.sinks import DECISIONS, REWARDS, mark_folder
from banditlib.store.history import LogHistory
from banditlib.store.local import LOCK, LocalTables
from banditlib.store.paths import is_local, normalise
from banditlib.store.schemas import TRAFFIC

READY = "ready"
_SIGN_OF_LIFE = "learning"
_STOPPING_SECONDS = 15.0  # It is then killed, which loses nothing.
_LONGEST_PAUSE_SECONDS = 60.0
_SOURCES = {"impressions": DECISIONS, "rewards": REWARDS}

logger = logging.getLogger(__name__)


def is_learning(shared: str) -> bool:
    return Path(shared, _SIGN_OF_LIFE).exists()


def learning_settings(run: str, config: ConfigSource, log: str | None) -> tuple[dict[str, Any], str]:
    """The learner's, and the folder of the service's records."""
    if not is_local(run):
        raise BanditError(f"--learn needs a local folder, and not {run}; run learn on Spark beside the service")
    settings = read_settings(config)
    live, table = dict(settings.get("live", {})), dict(settings.get("table", {}))
    named = live.get("impressions", {}).get("folder")
    log = log or (str(Path(normalise(named)).parent) if named else f"{run}/{TRAFFIC}")
    for source, stream in _SOURCES.items():
        own = live[source] = {"folder": f"{log}/{stream}"} | live.get(source, {})
        if own.get("kafka") or own.get("delta") or normalise(own["folder"]) != f"{log}/{stream}":
            raise BanditError(
                f"--learn reads the service's own records, so remove live.{source} from the configuration"
            )
    live.setdefault("new_features", not (table.get("user_features") or table.get("candidate_features")))

    stored = LogHistory(LocalTables(run))
    if stored and stored.last.stream is None:
        raise BanditError(f"{run} holds a replay; give --learn a new folder, and a --config with start_from")
    position = (stored.first.settings or {})["table"].get("position") if stored else POSITION
    if position:
        table.setdefault("position", position)
    settings |= {"live": live, "table": table}
    _refuse_other_names(load_config(settings).table.model_dump())
    return settings, log


def _refuse_other_names(table: dict[str, Any]) -> None:
    for role in ("timestamp", "item_id", "reward", "user_id", "candidates", "propensity", "event_id"):
        if table[role] not in (None, role):
            raise BanditError(f"the service's records have the column '{role}', so remove table.{role}")


@contextmanager
def kept_learning(run: str, settings: dict[str, Any], log: str, shared: str, stop: threading.Event) -> Iterator[None]:
    """It is entered once the run has a model, or `stop` is set. A fault up to then is an error."""
    try:
        for stream in _SOURCES.values():
            mark_folder(Path(log, stream))
        orders = json.dumps([run, settings], default=_as_path)
    except OSError as error:
        raise BanditError(f"cannot write to {log}: {error.strerror}") from None
    keeper = _Keeper(orders, Path(shared, _SIGN_OF_LIFE))
    try:
        while not (keeper.has_started.wait(0.1) or stop.is_set()):
            pass
        if keeper.first_fault:
            raise BanditError(keeper.first_fault)
        yield
    finally:
        keeper.end()


def _as_path(value: object) -> str:
    if not isinstance(value, Path):
        raise BanditError(f"the learner is another process, and cannot be given {value!r:.60}; name it by its module")
    return str(value)


class _Keeper:
    """Starts the learner, and again whenever it ends."""

    def __init__(self, orders: str, sign_of_life: Path) -> None:
        self.has_started = threading.Event()
        self.first_fault: str | None = None
        self._orders = orders
        self._sign_of_life = sign_of_life
        self._ending = threading.Event()
        self._lock = threading.Lock()  # So that none is started once the end has begun.
        self._process = self._start()
        self._thread = threading.Thread(target=self._keep, daemon=True)
        self._thread.start()

    def end(self) -> None:
        with self._lock:
            self._ending.set()
            self._process.terminate()
        self._thread.join(_STOPPING_SECONDS)
        self._process.kill()
        self._thread.join()

    def _start(self) -> subprocess.Popen[str]:
        command = [sys.executable, "-m", __name__]
        return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def _keep(self) -> None:
        pause = 1.0
        while True:
            started = time.monotonic()
            fault = self._follow()
            if not self.has_started.is_set():
                self.first_fault = fault
                self.has_started.set()
                return
            if time.monotonic() - started > _LONGEST_PAUSE_SECONDS:
                pause = 1.0
            if self._ending.wait(pause):
                return
            logger.warning("Starting the learner again: %s", fault)
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
            with self._lock, suppress(OSError):
                if self._ending.is_set():
                    return
                self._process = self._start()

    def _follow(self) -> str:
        """Until it ends. Return why it did."""
        process, fault = self._process, ""
        assert process.stdin and process.stdout
        with suppress(OSError, ValueError), process:
            print(self._orders, file=process.stdin, flush=True)
            for line in process.stdout:
                if line.strip() == READY:
                    self._sign_of_life.touch()
                    self.has_started.set()
                else:
                    fault = line.strip()
        self._sign_of_life.unlink(missing_ok=True)
        return fault or f"the learner ended with the status {process.wait()}"


def _learn() -> int:
    from banditlib.engines.embedded import EmbeddedEngine
    from banditlib.live.job import Learn

    tune_own_process()
    stop = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: stop.set())
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the service too, which then stops this.
    run, settings = json.loads(sys.stdin.readline())

    def stop_with_the_service() -> None:
        os.read(sys.stdin.fileno(), 1)
        stop.set()

    threading.Thread(target=stop_with_the_service, daemon=True).start()
    with suppress(Timeout), FileLock(Path(run, LOCK), _STOPPING_SECONDS):
        pass  # The learner of a service that was killed may be ending its last micro-batch.
    try:
        config = load_config(settings)
        assert config.live is not None
        Learn(EmbeddedEngine(), config, config.live, stop).run(run, False, lambda: print(READY, flush=True))
    except (BanditError, OSError) as error:
        print(" ".join(str(error).splitlines()), flush=True)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(_learn())
