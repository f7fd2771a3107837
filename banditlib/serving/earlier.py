"""An earlier version of a run, made again in a temporary folder."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

from banditlib.core.errors import BanditError
from banditlib.store.paths import is_local
from banditlib.store.schemas import STATE_KEYS
from banditlib.store.snapshot import Snapshot, open_table


@contextmanager
def earlier_commit(run: Snapshot, label: str, segment: int) -> Iterator[tuple[Snapshot, bytes]]:
    """The run as of a segment, with the state of one policy; and that policy's shared record."""
    # A service that follows the latest commit need not wait for these imports.
    from banditlib.backends.embedded.backend import EmbeddedBackend
    from banditlib.jobs.versions.rebuild import rebuild

    if not (is_local(run.root) and is_local(run.log_root)):
        raise BanditError(f"an earlier version is made without Spark, so copy {run.root} and its log to a local folder")
    backend = EmbeddedBackend()
    with tempfile.TemporaryDirectory(prefix="banditlib-version-") as folder:
        tables = backend.tables(run.root), backend.tables(run.log_root)
        version = rebuild(backend, *tables, segment, [label], backend.tables(folder))
        yield run.as_of(segment, {name: open_table(folder, name) for name in STATE_KEYS}), version.shared[label]
