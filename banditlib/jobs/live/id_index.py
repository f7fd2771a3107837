"""Finding the stored messages that have some ids, at a cost that does not follow how many are stored.

The index is a few files of `Entries` in order of key. Each micro-batch adds one, and those of like size are merged. It
is only a cache of the table `messages`, and a job makes it anew when it starts.
"""

import math
import uuid
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from banditlib.backends.live import LiveBackend
from banditlib.core.tasks import Output, TaskResult
from banditlib.jobs.chores import Chores
from banditlib.jobs.live.entries import FIELDS, Entries
from banditlib.jobs.live.message_rows import stored_briefs
from banditlib.store.arrays import mapped_numbers
from banditlib.store.local import LocalTables

_FILES_MERGED = 4
_MOST_MERGED = 2**20  # Entries. A larger file is left as it is, which bounds the memory of a merge.


@dataclass(frozen=True)
class IndexFile(TaskResult):
    path: str
    entries: int
    last_time: int

    def read(self) -> Entries:
        return Entries(mapped_numbers(self.path).reshape(-1, self.entries))


class IndexView(NamedTuple):
    """What a task is given of the index."""

    folder: str
    files: Sequence[IndexFile]

    def find(self, keys: np.ndarray) -> Iterator[Entries]:
        keys = np.sort(keys)  # A search is quicker for keys that come in order.
        keys = keys[np.append(True, np.diff(keys) != 0)[: len(keys)]]
        for file in self.files:
            entries = file.read()
            starts = np.searchsorted(entries.key, keys)
            is_stored = entries.key[starts.clip(max=file.entries - 1)] == keys
            starts = starts[is_stored]
            counts = np.searchsorted(entries.key, keys[is_stored], "right") - starts
            yield entries.take(np.repeat(starts - counts.cumsum() + counts, counts) + np.arange(counts.sum()))


def write_index(folder: str, entries: Entries, forgotten: int) -> Iterator[IndexFile]:
    """Of the entries that can still matter, if there are any."""
    rows = np.flatnonzero(entries.has_id & (entries.time > forgotten))
    if len(rows):
        path = Path(folder, f"{uuid.uuid4().hex}.ids")
        path.parent.mkdir(parents=True, exist_ok=True)
        entries.take(rows[np.argsort(entries.key[rows])]).numbers.tofile(path)
        yield IndexFile(str(path), len(rows), int(entries.time[rows].max()))


class IdIndex:
    """The driver's side, which holds only the list of files."""

    def __init__(
        self, backend: LiveBackend, run: LocalTables, chores: Chores, outcome_places: Sequence[int], forgotten: int
    ) -> None:
        self._run = run
        self._chores = chores
        self._folder = f"{run.indexes}/{uuid.uuid4().hex}"
        self._forgotten = forgotten
        self._files: list[IndexFile] = []
        stored = [file.path for file in run.data_files("messages") if file.last_time > forgotten]
        if stored:
            shares = [stored[first :: backend.cores] for first in range(min(backend.cores, len(stored)))]
            tasks = [partial(_index_stored, share, self._folder, outcome_places, forgotten) for share in shares]
            with backend.run(tasks, run) as outcome:
                self._files = outcome.results(IndexFile)

    def view(self) -> IndexView:
        return IndexView(self._folder, list(self._files))

    def add(self, files: Sequence[IndexFile], forgotten: int) -> None:
        """Once their messages are committed."""
        self._forgotten = forgotten
        self._replace([file for file in self._files if file.last_time <= forgotten], files)
        if self._alike_in_size():
            self._chores.add("index of ids", self._merge)

    def _alike_in_size(self) -> list[IndexFile]:
        by_size = defaultdict(list)
        for file in self._files:
            if file.entries <= _MOST_MERGED:
                by_size[int(math.log(file.entries, _FILES_MERGED))].append(file)
        return next((files[:_FILES_MERGED] for _, files in sorted(by_size.items()) if len(files) >= _FILES_MERGED), [])

    def _merge(self) -> None:
        while True:
            with self._run.in_use:
                files = self._alike_in_size()
                parts = [file.read().numbers for file in files]  # They stay readable even if they expire meanwhile.
            if not files:
                return
            self._replace(files, list(write_index(self._folder, Entries(np.hstack(parts)), self._forgotten)))

    def _replace(self, old: Sequence[IndexFile], new: Sequence[IndexFile]) -> None:
        with self._run.in_use:
            self._files = [*(file for file in self._files if file not in old), *new]
            for file in old:
                Path(file.path).unlink(missing_ok=True)


def _index_stored(paths: Sequence[str], folder: str, outcome_places: Sequence[int], forgotten: int) -> Iterator[Output]:
    waiting = [np.zeros((FIELDS + len(outcome_places), 0), np.int64)]
    for path in paths:
        waiting += [Entries.of(brief, outcome_places).numbers for brief in stored_briefs(path, bool(outcome_places))]
        if path == paths[-1] or sum(part.shape[1] for part in waiting) > _MOST_MERGED:
            yield from write_index(folder, Entries(np.hstack(waiting)), forgotten)
            del waiting[1:]
