"""The replay job: ingest what the engine finds, and learn each segment of the log."""

import itertools
import logging
import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from banditlib.config import Config
from banditlib.core.errors import BanditError
from banditlib.core.settings import first_difference
from banditlib.engines.base import Engine, Taken, Watch
from banditlib.formats.table.settings import EVENT_SETTINGS, LATER_SETTINGS, TableSettings
from banditlib.ingestion.inputs import Inputs
from banditlib.ingestion.job import Ingester
from banditlib.ingestion.needs import check_widths
from banditlib.store.history import LogHistory
from banditlib.store.listing import Source
from banditlib.store.paths import literal_glob
from banditlib.store.tables import Tables
from banditlib.training.trainer import Trainer

logger = logging.getLogger(__name__)


class Arrivals:
    """A file has settled once it is the same at two looks, and is not empty.

    Files are learnt in order of name, so one that has not settled holds back those after it.
    """

    def __init__(self, look: Callable[[], list[Source]], poll_seconds: float, stop: threading.Event) -> None:
        """`look` gives the input's sources in order."""
        self.held_back: list[Source] = []
        self._look = look
        self._poll_seconds = poll_seconds
        self._stop = stop
        self._last_seen: dict[str, tuple[int, int]] = {}  # Size and time, by name.
        self._ready: list[Source] = []

    def settled(self, found: Sequence[Source]) -> list[Source]:
        """The sources that may be read now. `found` are new files, as the engine first saw them.

        It looks again until there is more to read than before, or until none of those files is still growing.
        """
        self._last_seen |= {source.name: (source.size, source.modified) for source in found}
        found_names = {source.name for source in found}
        ready_before = len(self._ready)
        while not self._stop.wait(self._poll_seconds):
            changed = self._look_again()
            if len(self._ready) > ready_before or not changed & found_names:
                return self._ready
        return []

    def _look_again(self) -> set[str]:
        """The names of the sources that are new or different."""
        sources = self._look()
        seen = {source.name: (source.size, source.modified) for source in sources}
        changed = {name for name, state in seen.items() if self._last_seen.get(name) != state}
        self._last_seen = seen
        self._ready = list(itertools.takewhile(lambda source: source.size and source.name not in changed, sources))

        held_back = sources[len(self._ready) :]
        if held_back and not held_back[0].size and held_back[:1] != self.held_back[:1]:
            logger.info("%s is empty, so it and any files after it are waiting", held_back[0].path)
        self.held_back = held_back
        return changed


class Replay(NamedTuple):
    engine: Engine
    given: Inputs
    root: str
    config: Config
    follow: bool
    stop: threading.Event
    show_progress: bool

    def run(self) -> None:
        self.given.require(self.engine.files, self.follow)
        with self.engine.sole_writer(self.root) as run:
            log = self._ingested_log()
            config = self.config.applying(self._afterwards(log)) if log else self.config
            trainer = Trainer(self.engine, run, log or run, config, self.show_progress)
            if log is None:
                self._replay_sources(run, trainer)
            else:
                self._replay_log(log, trainer)
            trainer.compact()

    def _replay_log(self, log: Tables, trainer: Trainer) -> None:
        def take(found: list[Source]) -> Taken:
            trainer.catch_up(self.stop)
            return Taken(trainer.totals)

        # Each commit to the log is one more file here, and it appears whole.
        commits = f"{literal_glob(log.root)}/segments/_delta_log/*.json"
        self.engine.watch(Watch(self._name, [commits], take, self._poll_seconds, self.stop))

    def _replay_sources(self, run: Tables, trainer: Trainer) -> None:
        reader, log = self.given.open(self.engine, run, self.config)
        ingester = Ingester(reader, log, self.show_progress, partial(check_widths, self.config))
        arrivals = Arrivals(lambda: reader.sources(self.given.paths), self.config.poll_seconds, self.stop)

        def take(found: list[Source]) -> Taken:
            try:
                ingester.add(arrivals.settled(found) if self.follow else self.given.sources(reader))
            except BanditError:
                # What came before the faulty input is whole, and is learnt.
                trainer.catch_up(self.stop)
                trainer.compact()
                raise
            trainer.catch_up(self.stop)
            return Taken(trainer.totals, waiting=bool(arrivals.held_back))

        on_idle = reader.warn_of_waiting_changes
        self.engine.watch(Watch(self._name, self.given.paths, take, self._poll_seconds, self.stop, on_idle))
        if self.follow:  # The engine tells of new files only, and not of one that was edited after it was learnt.
            ingester.verify(reader.sources(self.given.paths))

    def _ingested_log(self) -> Tables | None:
        logs = [log for log in map(self.engine.tables, self.given.paths) if log.exists("segments")]
        if not logs:
            return None
        log = logs[0]
        if len(self.given.paths) + len(self.given.frames) > 1:
            raise BanditError(f"{log.root} is an ingested log, which must be the only input")
        return log

    def _afterwards(self, log: Tables) -> dict[str, Any]:
        """The settings that the run applies to a stored log. Any other that would change its events is refused."""
        stored = {"table": TableSettings().as_compared()} | (LogHistory(log).first.settings or {})
        table = self.config.table.as_compared()
        afterwards = {
            key: table[key] for key in LATER_SETTINGS if _is_stricter(key, table[key], stored["table"].get(key))
        }
        named = self.config.table.model_fields_set & set(EVENT_SETTINGS) - {"keep", *afterwards}
        given = self.config.model_dump(include={"clusters"}, exclude_unset=True)
        given["table"] = {key: table[key] for key in named}
        difference = first_difference(stored, given)
        if difference:
            raise BanditError(f"{log.root} was ingested with {difference}; ingest again")
        return afterwards

    @property
    def _name(self) -> str:
        return f"banditlib replay {self.root}"

    @property
    def _poll_seconds(self) -> float | None:
        return self.config.poll_seconds if self.follow else None


def _is_stricter(key: str, given: Any, stored: Any) -> bool:
    if given is None or stored is None:
        return given is not None and given is not False
    return bool(given < stored if key == "reward_max" else given > stored)
