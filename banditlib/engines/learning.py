"""The tasks that learn one commit, and how they read tables themselves."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from banditlib.core.events import BUCKETS, user_buckets
from banditlib.core.tasks import Output
from banditlib.learning.merging import Exchange
from banditlib.store.blocks import Block, item_ids_in, read_blocks, user_ids_in
from banditlib.store.direct import DirectTables
from banditlib.store.lookup import StateFiles
from banditlib.store.storage import Storage
from banditlib.store.tables import Tables


class Share(NamedTuple):
    """What one task is given. It must read all of `users` before any of `blocks`."""

    number: int
    shards: range
    users: Iterable[pa.RecordBatch]  # Rows of `user_state`. Later batches have the later rows of a user.
    blocks: Iterable[Block]  # In order of segment, start and bucket.
    exchange: Exchange
    offered: Callable[[], pa.Array] | None = None  # The items in its blocks' pools, if the task reads those itself.


class Division(NamedTuple):
    """Buckets are dealt out to shards in turn, and shards to tasks."""

    shards: int
    tasks: int

    def shards_of(self, task: int) -> range:
        return range(task, self.shards, self.tasks)

    def buckets_of(self, task: int) -> set[int]:
        return {bucket for bucket in range(BUCKETS) if bucket % self.shards in self.shards_of(task)}


class Learning(NamedTuple):
    task: Callable[[Share], Iterator[Output]]
    division: Division
    log: Tables
    run: Tables
    segments: range
    events: int
    uses_context: bool
    user_bytes: Mapping[str, int]  # The size of a user's record, by policy. Empty if no user is stored yet.
    few_users: bool  # Whether the events may touch only a small part of the stored users.


class FileInput(NamedTuple):
    """The files from which each task reads its own share, so that nothing passes through the engine."""

    division: Division
    segments: range
    uses_context: bool
    log: Storage
    event_files: Sequence[str]
    users: StateFiles | None

    @classmethod
    def of(cls, learning: Learning) -> "FileInput | None":
        """None unless tasks can read both the log and the run."""
        log, run = learning.log, learning.run
        if not (isinstance(log, DirectTables) and isinstance(run, DirectTables)):
            return None
        event_files = log.files("events", learning.segments.start, learning.segments.stop - 1)
        users = run.state_files("user_state", learning.user_bytes) if learning.user_bytes else None
        return cls(learning.division, learning.segments, learning.uses_context, log.storage, event_files, users)

    def share(self, number: int, exchange: Exchange) -> Share:
        buckets = self.division.buckets_of(number)
        files = self.log.local_files(self.event_files, "events")
        blocks = read_blocks(files, self.segments, buckets, self.uses_context)
        users, offered = self._stored_users(files, buckets), lambda: item_ids_in(self._bare_blocks(files, buckets))
        return Share(number, self.division.shards_of(number), users, blocks, exchange, offered)

    def _bare_blocks(self, event_files: Sequence[str], buckets: set[int]) -> Iterator[pa.Buffer]:
        return (block.data for block in read_blocks(event_files, self.segments, buckets, with_context=False))

    def _stored_users(self, event_files: Sequence[str], buckets: set[int]) -> Iterator[pa.RecordBatch]:
        if self.users and self.users.paths:
            touched = user_ids_in(self._bare_blocks(event_files, buckets))
            if self.division.tasks > 1:
                touched = touched.filter(np.isin(user_buckets(touched), list(buckets)))
            yield from self.users.find(touched)
