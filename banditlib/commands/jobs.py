"""`ingest`, `replay` and `learn`, as users call them."""

import atexit
import logging
import shutil
import tempfile
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, TypeAlias

from banditlib.backends.live import LiveBackend
from banditlib.backends.opening import open_backend
from banditlib.commands.choice import choose_engine, choose_live_engine
from banditlib.config import ConfigSource, load_config, with_engine
from banditlib.core.errors import BanditError, PassingError, SparkError
from banditlib.core.logs import log_shown
from banditlib.core.markers import Totals
from banditlib.jobs import ingest as ingest_job
from banditlib.jobs.inputs import Inputs
from banditlib.jobs.replay import Replay
from banditlib.reporting.run import Run, finished_run
from banditlib.store.paths import PathLike, normalise

if TYPE_CHECKING:
    import pandas
    import pyspark.sql

# A path or a glob, or a Spark or pandas DataFrame.
Input: TypeAlias = "PathLike | pyspark.sql.DataFrame | pandas.DataFrame"

logger = logging.getLogger(__name__)


def ingest(
    inputs: "Input | Sequence[Input]",
    out: PathLike,
    *,
    config: ConfigSource = None,
    overrides: dict[str, Any] | None = None,
    format: str | None = None,
    items: "Input | None" = None,
    master: str | None = None,
    engine: str | None = None,
    progress: bool = False,
) -> dict[str, int]:
    """Parse `inputs` into a log at `out` that can be replayed many times, and return the log's totals.

    Running it again adds the files that are new. Here "ydata" is the folder that `generate` wrote:

    >>> totals = banditlib.ingest("ydata", "log")
    >>> totals["events"], totals["rejected"]
    (20000, 0)
    """
    settings = load_config(config, with_engine(overrides, engine))
    given = Inputs(inputs, format, items)
    root = normalise(out)
    with log_shown(progress), open_backend(choose_engine(settings, given, root, master), master) as backend:
        segments = ingest_job.ingest(backend, given, root, settings, progress)
    totals = Totals().plus(segments)
    return {"events": totals.events, "rejected": totals.rejected, "segments": len(segments)}


def replay(
    inputs: "Input | Sequence[Input]",
    out: PathLike | None = None,
    *,
    policies: Sequence[str] | None = None,
    config: ConfigSource = None,
    overrides: dict[str, Any] | None = None,
    format: str | None = None,
    items: "Input | None" = None,
    follow: bool = False,
    stop: threading.Event | None = None,
    master: str | None = None,
    engine: str | None = None,
    progress: bool = False,
) -> Run:
    """Replay files, folders, globs, DataFrames or an ingested log through `policies`, and return the run.

    The run is stored at `out`, or else in a temporary folder that lasts until Python exits. Running it again with the
    same `out` resumes. With `follow` it keeps watching for new input. Setting `stop` ends it after the commit in hand.
    `engine` is "auto", "embedded" or "spark", in place of the setting of that name.

    >>> run = banditlib.replay("ydata", "run", policies=["linucb", "random"])
    >>> list(run.settings["policies"])
    ['linucb', 'random']
    """
    settings = load_config(config, with_engine(overrides, engine), policies)
    given = Inputs(inputs, format, items)
    root = normalise(_temporary_folder() if out is None else out)
    with log_shown(progress), open_backend(choose_engine(settings, given, root, master, follow), master) as backend:
        if out is None and not backend.on_one_machine:
            raise BanditError("on a cluster, replay needs `out`: a folder that every executor can reach")
        Replay(backend, given, root, settings, follow, stop or threading.Event(), progress).run()
    return finished_run(root)


def learn(
    config: ConfigSource,
    out: PathLike,
    *,
    overrides: dict[str, Any] | None = None,
    drain: bool = False,
    stop: threading.Event | None = None,
    master: str | None = None,
    engine: str | None = None,
    progress: bool = False,
) -> Run:
    """Learn from the sources in the configuration's `[live]` section, into the run at `out`, and return that run.

    It runs until `stop` is set, or with `drain` until it has read what was there at the start. Running it again
    resumes. `progress` prints a line for each micro-batch.

    >>> from pathlib import Path
    >>> Path("incoming").mkdir()
    >>> message = '{"timestamp": 1700000000, "user_id": "u7", "item_id": "a", "reward": 1}'
    >>> _ = Path("incoming/first.jsonl").write_text(message)
    >>> config = {"policies": {"ucb1": {}}, "live": {"impressions": {"folder": "incoming"}}}
    >>> run = banditlib.learn(config, "live-run", drain=True)
    >>> list(run.events["item_id"])
    ['a']
    """
    from banditlib.jobs.learn import Learn  # A small replay need not wait for its imports.

    settings = load_config(config, with_engine(overrides, engine))
    root = normalise(out)
    if settings.live is None:
        raise BanditError("the configuration needs a [live.impressions] section with kafka, delta or folder")
    stop = stop or threading.Event()
    with (
        log_shown(progress),
        _cut_short_by(stop),
        open_backend(choose_live_engine(settings, settings.live, root, master), master, not drain) as backend,
    ):
        assert isinstance(backend, LiveBackend)
        Learn(backend, settings, settings.live, stop).run(root, drain)
    return finished_run(root)


@contextmanager
def _cut_short_by(stop: threading.Event) -> Iterator[None]:
    """A service manager sends SIGTERM to the JVM too, which ends at once. That loses nothing, and is no failure."""
    try:
        yield
    except (SparkError, PassingError) as error:
        if not stop.is_set():
            raise
        logger.warning("Stopped before the last micro-batch had ended; the next start resumes it. %s", error)


def _temporary_folder() -> str:
    folder = tempfile.mkdtemp(prefix="banditlib-run-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder
