"""Finding the stored messages that have some ids, at a cost that does not follow how many are stored.

The index is a few files of `Entries` in order of key. Each task of a join adds one, and those of like size are merged.
It is only a cache of the table `messages`, and a job makes it anew when it starts.
"""

import math
import uuid
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from banditlib.compiled.jit import routine
from banditlib.compiled.keys import first_not_below
from banditlib.core.tasks import Output, TaskResult
from banditlib.engines.live import LiveEngine, overlap
from banditlib.formats.messages.columns import buckets_of
from banditlib.live.join import Entries
from banditlib.live.message_rows import stored_briefs
from banditlib.store.arrays import mapped_numbers
from banditlib.store.direct import DirectTables
from banditlib.store.storage import Storage
from banditlib.training.upkeep import Chores

_FILES_MERGED = 8
_MOST_MERGED = 2**19  # Entries. A larger file is left as it is, which bounds the memory of a merge.


@dataclass(frozen=True)
class IndexFile(TaskResult):
    path: str
    entries: int
    last_time: int
    buckets: range  # Those of its ids lie within it.


class IndexView(NamedTuple):
    """What a task is given of the index."""

    storage: Storage
    folder: str
    files: Sequence[IndexFile] = ()

    def read(self, kind: str = "ids") -> list[Entries]:
        paths = self.storage.local_files([file.path for file in self.files], kind)
        return [
            Entries(mapped_numbers(path).reshape(-1, file.entries))
            for path, file in zip(paths, self.files, strict=True)
        ]

    def find(self, keys: np.ndarray, buckets: range) -> Iterator[Entries]:
        """The `keys` are of these `buckets`."""
        keys = np.sort(keys)
        keys = keys[np.append(True, np.diff(keys) != 0)[: len(keys)]]
        files = [file for file in self.files if overlap(file.buckets, buckets)]
        for entries in self._replace(files=files).read():
            starts, counts = np.empty((2, len(keys)), np.int64)
            _locate(entries.key, keys, starts, counts)
            starts, counts = starts[counts > 0], counts[counts > 0]
            yield entries.take(np.repeat(starts - counts.cumsum() + counts, counts) + np.arange(counts.sum()))

    def write(self, parts: Sequence[Entries], forgotten: int, kept: np.ndarray | bool = True) -> Iterator[IndexFile]:
        """A new file of the `kept` entries that can still matter, if there are any."""
        keys = np.concatenate([part.key for part in parts])
        times = np.concatenate([part.time for part in parts])
        has_id = np.concatenate([part.has_id for part in parts])
        rows = np.flatnonzero(kept & has_id & (times > forgotten))
        if not len(rows):
            return
        last_time = int(times[rows].max())
        rows = rows[np.argsort(keys[rows])]

        path = f"{self.folder}/{uuid.uuid4().hex}.ids"
        draft = Path(self.storage.draft(path))
        draft.parent.mkdir(parents=True, exist_ok=True)
        with draft.open("wb") as file:
            for field in zip(*(part.numbers for part in parts), strict=True):  # One at a time fits in the cache.
                file.write(np.concatenate(field).take(rows).data)
        self.storage.publish(path)
        first, last = buckets_of(keys[rows[[0, -1]]]).tolist()
        yield IndexFile(path, len(rows), last_time, range(first, last + 1))


@routine
def _locate(stored: Any, keys: Any, starts: Any, counts: Any) -> None:
    """Where each of the sorted `keys` begins among the `stored`, and how often it is there."""
    place = 0
    for row in range(len(keys)):
        starts[row] = place = first_not_below(stored, keys[row], place)
        while place < len(stored) and stored[place] == keys[row]:
            place += 1
        counts[row] = place - starts[row]


class IdIndex:
    """The driver's side, which holds only the list of files."""

    def __init__(
        self, engine: LiveEngine, run: DirectTables, chores: Chores, outcomes: Sequence[str], forgotten: int
    ) -> None:
        self._run = run
        self._chores = chores
        self._folder = f"{run.indexes}/{uuid.uuid4().hex}"
        self._forgotten = forgotten
        self._files: list[IndexFile] = []
        stored = [file.path for file in run.data_files("messages") if file.last_time > forgotten]
        if stored:
            shares = [stored[first :: engine.cores] for first in range(min(engine.cores, len(stored)))]
            tasks = [partial(_index_stored, share, self.view(), outcomes, forgotten) for share in shares]
            with engine.run(tasks, run) as outcome:
                self._files = outcome.results(IndexFile)

    def view(self) -> IndexView:
        return IndexView(self._run.storage, self._folder, list(self._files))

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
            with self._run.lock_of("messages"):
                alike = self.view()._replace(files=self._alike_in_size())
                if not alike.files:
                    return
                parts = alike.read("merged ids")  # They stay readable if they expire.
            self._replace(alike.files, list(alike.write(parts, self._forgotten)))

    def _replace(self, old: Sequence[IndexFile], new: Sequence[IndexFile]) -> None:
        with self._run.lock_of("messages"):
            self._files = [*(file for file in self._files if file not in old), *new]
            self._run.storage.delete([file.path for file in old])


def _index_stored(paths: Sequence[str], index: IndexView, outcomes: Sequence[str], forgotten: int) -> Iterator[Output]:
    waiting: list[Entries] = []
    paths = index.storage.local_files(paths, "messages")
    for path in paths:
        waiting += [Entries.of(brief, outcomes) for brief in stored_briefs(path)]
        if waiting and (path == paths[-1] or sum(len(part.key) for part in waiting) > _MOST_MERGED):
            yield from index.write(waiting, forgotten)
            waiting = []
