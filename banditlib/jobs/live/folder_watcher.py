"""A folder: its unread files hold the clock back, and files that Spark passes over are reported."""

import logging
import os
import re
import time
from collections.abc import Sequence
from dataclasses import replace

import pyarrow.compute as pc

from banditlib.backends.live import LiveBackend, LiveFile, Parser, from_hadoop
from banditlib.core.live_settings import SourceSettings
from banditlib.core.markers import Notice, StoredFile
from banditlib.jobs.live.checkpoint import Checkpoint, TakenFile
from banditlib.jobs.live.lanes import Lane, read_lanes
from banditlib.jobs.live.position import Position
from banditlib.jobs.live.watcher import Review, Watcher
from banditlib.readers.table.duplicates import COPIED_FILE
from banditlib.store.history import LogHistory
from banditlib.store.listing import Source
from banditlib.store.paths import is_local, normalise

REWRITTEN = "a file was changed after it had been read, and was not read again (new messages need a new name)"
TOO_OLD = "a file was older than maxFileAge allows, and was not read"
VANISHED = "a file was removed before it could be read"

_LISTING_SECONDS = 60.0  # How often a busy job looks for files that were passed over.
_NAMED_FILES = 20
_MILLISECONDS = {"us": 0.001, "ms": 1, "": 1, "s": 1e3, "m": 60e3, "min": 60e3, "h": 3_600e3, "d": 86_400e3}

logger = logging.getLogger(__name__)


class FolderWatcher(Watcher):
    def __init__(
        self,
        backend: LiveBackend,
        checkpoint: Checkpoint,
        source: SourceSettings,
        is_reward: bool,
        history: LogHistory,
    ) -> None:
        super().__init__(backend, checkpoint, source, is_reward)
        last_batch = Position.of(history).batch
        self._taken = dict(checkpoint.files_taken(self._number, -1, last_batch))  # With their modification times.
        self._recorded = {
            file["name"]: StoredFile(**file) for file in pc.list_flatten(history.stored("files")).to_pylist()
        }
        streams = history.stored("stream")
        with_checksums = streams.filter(pc.match_substring(streams, '"checksums": {"')).to_pylist()
        checksums = (Position.from_json(stream).checksums for stream in with_checksums)
        self._originals = {checksum: name for in_batch in checksums for name, checksum in in_batch.items()}
        self._in_batch: list[TakenFile] = []
        self._oldest: dict[Source, int | None] = {}  # The earliest time in each unread file.
        self._listed_at = time.monotonic()
        self._names_when_surveyed: set[str] | None = None

    def files_of(self, batch: int, review: Review) -> list[Source]:
        self._in_batch = self._checkpoint.files_taken(self._number, batch - 1, batch)
        self._taken.update(self._in_batch)
        found = {taken.path: self._backend.files.status(taken.path) for taken in self._in_batch}
        review.notices += _notices(VANISHED, [path for path, file in found.items() if file is None])
        files = [file for file in found.values() if file is not None]
        self._record(files, review)
        return [file for file in files if file.size]

    def after_batch(self, batch: int, lanes: Sequence[Lane], surveyor: Parser, review: Review) -> None:
        self._find_copies(lanes, review)
        is_full = len(self._in_batch) >= self._source.batch_limit
        since_listing = time.monotonic() - self._listed_at
        if not is_full:
            if since_listing >= _LISTING_SECONDS:
                self._list(review)
            return
        self._oldest = {file: oldest for file, oldest in self._oldest.items() if file.path not in self._taken}
        names = self._local_names()  # Spark's listing can take as long as a micro-batch.
        if names is None or names != self._names_when_surveyed or since_listing >= _LISTING_SECONDS:
            self._names_when_surveyed = names
            # Modification times say nothing sure about what a file holds, so each is read ahead once.
            self._survey(self._list(review), surveyor)
        review.limits += [oldest - 1 for oldest in self._oldest.values() if oldest is not None]

    def between_batches(self, review: Review) -> None:
        self._list(review)

    def _local_names(self) -> set[str] | None:
        """Of the files in the folder. None unless it is local."""
        folder = normalise(self._source.folder or "")
        if not is_local(folder):
            return None
        return {f"{parent}/{name}" for parent, _, names in os.walk(folder, followlinks=True) for name in names}

    def _find_copies(self, lanes: Sequence[Lane], review: Review) -> None:
        """Of two files in one batch, the one with the shorter name is the original."""
        new = {}
        repeats = []
        for lane in sorted(lanes, key=lambda lane: (len(lane.file), lane.file)):
            if lane.checksum in self._originals:
                review.copies.append(lane.file)
                repeats.append(f"{from_hadoop(lane.file)} repeats {self._originals[lane.checksum]}")
            elif lane.checksum is not None:
                self._originals[lane.checksum] = from_hadoop(lane.file)
                new[from_hadoop(lane.file)] = lane.checksum
        review.notices += _notices(COPIED_FILE, repeats)
        review.position = replace(review.position, checksums=new)

    def _list(self, review: Review) -> list[Source]:
        """Report the files that Spark passes over, and return those that it has yet to give."""
        listed = self._backend.list_folder(self._source)
        self._listed_at = time.monotonic()
        rewritten = [file for file in listed if file.path in self._taken and not self._is_known(file)]
        untaken = [file for file in listed if file.path not in self._taken]
        oldest_allowed = max(self._taken.values(), default=0) - self._max_age()
        too_old = [file for file in untaken if file.modified < oldest_allowed and not self._is_known(file)]
        for message, files in ((REWRITTEN, rewritten), (TOO_OLD, too_old)):
            review.notices += _notices(message, [file.path for file in files])
            self._record(files, review)
        return [file for file in untaken if file.modified >= oldest_allowed]

    def _is_known(self, file: Source) -> bool:
        """Whether it was read or reported as it is now. Markers of the first release name no files."""
        if file.path in self._recorded:
            return self._recorded[file.path] == _stored(file)
        return self._taken.get(file.path) == file.modified

    def _record(self, files: Sequence[Source], review: Review) -> None:
        for file in map(_stored, files):
            self._recorded[file.name] = file
            review.files.append(file)

    def _survey(self, unread: Sequence[Source], surveyor: Parser) -> None:
        new = [file for file in unread if file not in self._oldest]
        if new:
            logger.info("Looking ahead at a backlog of %s file(s) of %s", f"{len(new):,}", self._name)
            notes = self._backend.survey([LiveFile(file, self.is_reward) for file in new], surveyor)
            oldest = {from_hadoop(lane.file): lane.oldest for lane in read_lanes(notes)}
            self._oldest |= {file: oldest.get(file.path) for file in new}
        self._oldest = {file: self._oldest[file] for file in unread}

    def _max_age(self) -> float:
        """In milliseconds. Spark has checked the option's spelling, and ignores it if the newest files come first."""
        age = re.fullmatch(r"(\d+)([a-z]*)", self._source.option("maxFileAge", "").strip().lower())
        if age is None or self._source.option("latestFirst", "").lower() == "true":
            return float("inf")
        return int(age[1]) * _MILLISECONDS.get(age[2], float("inf"))


def _stored(file: Source) -> StoredFile:
    return StoredFile(file.path, file.size, file.modified)


def _notices(message: str, paths: Sequence[str]) -> list[Notice]:
    notices = [Notice(message, path, 1) for path in sorted(paths)[:_NAMED_FILES]]
    if len(paths) > _NAMED_FILES:
        notices.append(Notice(message, "others", len(paths) - _NAMED_FILES))
    return notices
