"""The replay job: ingest what the engine finds, and learn each segment of the log."""

import threading
from functools import partial
from typing import NamedTuple

from banditlib.backends.base import Backend, Taken, Watch
from banditlib.config import Config
from banditlib.core.errors import BanditError
from banditlib.core.settings import first_difference
from banditlib.jobs.arrivals import Arrivals
from banditlib.jobs.ingest import Ingester
from banditlib.jobs.inputs import Inputs
from banditlib.jobs.learning.trainer import Trainer
from banditlib.jobs.widths import check_widths
from banditlib.readers.table.settings import EVENT_SETTINGS, TableSettings
from banditlib.store.listing import Source
from banditlib.store.paths import literal_glob
from banditlib.store.tables import Tables


class Replay(NamedTuple):
    backend: Backend
    given: Inputs
    root: str
    config: Config
    follow: bool
    stop: threading.Event
    show_progress: bool

    def run(self) -> None:
        self.given.require(self.backend.files, self.follow)
        with self.backend.sole_writer(self.root) as run:
            log = self._ingested_log()
            trainer = Trainer(self.backend, run, log or run, self.config, self.show_progress)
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
        self.backend.watch(Watch(self._name, [commits], take, self._poll_seconds, self.stop))

    def _replay_sources(self, run: Tables, trainer: Trainer) -> None:
        reader, log = self.given.open(self.backend, run, self.config)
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
        self.backend.watch(Watch(self._name, self.given.paths, take, self._poll_seconds, self.stop, on_idle))
        if self.follow:  # The engine tells of new files only, and not of one that was edited after it was learnt.
            ingester.verify(reader.sources(self.given.paths))

    def _ingested_log(self) -> Tables | None:
        logs = [log for log in map(self.backend.tables, self.given.paths) if log.exists("segments")]
        if not logs:
            return None
        log = logs[0]
        if len(self.given.paths) + len(self.given.frames) > 1:
            raise BanditError(f"{log.root} is an ingested log, which must be the only input")
        self._check_fixed_settings(log)
        return log

    def _check_fixed_settings(self, log: Tables) -> None:
        """These would change the results, and are not applied to a log that is stored already."""
        stored = log.segments()[0].settings or {}
        table = self.config.table.as_compared()
        named = self.config.table.model_fields_set & set(EVENT_SETTINGS) - {"keep"}
        given = self.config.model_dump(include={"clusters"}, exclude_unset=True)
        given["table"] = {key: table[key] for key in named}
        difference = first_difference({"table": TableSettings().as_compared()} | stored, given)
        if difference:
            raise BanditError(f"{log.root} was ingested with {difference}; ingest again")

    @property
    def _name(self) -> str:
        return f"banditlib replay {self.root}"

    @property
    def _poll_seconds(self) -> float | None:
        return self.config.poll_seconds if self.follow else None
