"""A micro-batch whose tasks can reach the run. Its parsed messages go from one set of tasks to the next in files."""

import itertools
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import pyarrow as pa

from banditlib.core.messages import PARSER_OUTPUT, PAYLOADS
from banditlib.core.tasks import Output, TaskResult
from banditlib.engines.live import Join, JoinShare, LiveEngine, LiveFile, ParsedBatch, Parser
from banditlib.engines.outcome import Outcome
from banditlib.formats.messages.parser import holds_json
from banditlib.store.direct import DirectTables
from banditlib.store.storage import Storage

_BYTES_PER_FILE = 2**16  # Opening a file costs about as much as parsing this many bytes.
_LEAST_SPAN_BYTES = 2**22  # A file is shared among tasks only if each gets this much.


@dataclass(frozen=True)
class Spooled(TaskResult):
    path: str  # A file of one task's rows, for the next round.
    lanes: list[str]


class SpooledBatch(ParsedBatch):
    def __init__(self, engine: LiveEngine, run: DirectTables, folder: str, spooled: Sequence[Spooled]) -> None:
        self._engine = engine
        self._run = run
        self._folder = folder
        self._spooled = spooled

    def lanes(self) -> list[str]:
        return [lane for one in self._spooled for lane in one.lanes]

    @contextmanager
    def join(self, join: Join) -> Iterator[Outcome]:
        storage = self._run.storage
        if join.tasks == 1:
            with self._round(partial(join_alone, join, storage, self._folder), self._spooled, 1) as outcome:
                yield outcome
            return
        with (
            self._round(partial(_settle, join, storage, self._folder), self._spooled, join.tasks) as settled,
            self._round(join.make_events, settled.results(Spooled), join.tasks) as made,
        ):
            yield Outcome([*settled.all_results, *made.all_results])

    def _round(
        self, task: Callable[[JoinShare], Iterator[Output]], spooled: Sequence[Spooled], count: int
    ) -> AbstractContextManager[Outcome]:
        share = partial(_run_on_files, task, self._run.storage, [one.path for one in spooled])
        return self._engine.run([partial(share, number, count) for number in range(count)], self._run)


def _run_on_files(
    task: Callable[[JoinShare], Iterator[Output]], storage: Storage, paths: Sequence[str], number: int, count: int
) -> Iterator[Output]:
    rows = [batch for path in storage.local_files(paths, "spooled") for batch in mapped_batches(path)]
    return task(JoinShare(rows, number, count))


def join_alone(join: Join, storage: Storage, folder: str, share: JoinShare) -> Iterator[Output]:
    """Both rounds in one task. The events that fall due may not fit in memory, so they too wait in a file."""
    path = storage.draft(_new_path(folder))
    try:
        yield from _passing_on(join.settle(share), path)
        yield from join.make_events(JoinShare(mapped_batches(path)))
    finally:
        Path(path).unlink(missing_ok=True)


def _settle(join: Join, storage: Storage, folder: str, share: JoinShare) -> Iterator[Output]:
    path = _new_path(folder)
    yield from _passing_on(join.settle(share), storage.draft(path))
    storage.publish(path)
    yield Spooled(path, [])


def _passing_on(outputs: Iterable[Output | pa.RecordBatch], path: str) -> Iterator[Output]:
    """Write the batches to a file, and yield the rest."""
    with pa.OSFile(path, "wb") as sink:
        stream = None
        for output in outputs:
            if isinstance(output, pa.RecordBatch):
                stream = stream or pa.ipc.new_stream(sink, output.schema)
                stream.write(output)
            else:
                yield output


def mapped_batches(path: str) -> list[pa.RecordBatch]:
    with pa.memory_map(path) as file:
        return list(pa.ipc.open_stream(file.read_buffer())) if file.size() else []


def _new_path(folder: str) -> str:
    return f"{folder}/{uuid.uuid4().hex}.arrow"


def parse_local(
    engine: LiveEngine, parser: Parser, files: Sequence[LiveFile], run: DirectTables, folder: str
) -> list[Spooled]:
    if not files:
        return []
    shares = local_payloads(files, engine.cores)
    tasks = [partial(_parse_share, run.storage, folder, partial(parser, [share])) for share in shares]
    with engine.run(tasks, run) as outcome:
        return outcome.results(Spooled)


def _parse_share(storage: Storage, folder: str, parsed: Callable[[], Iterator[pa.RecordBatch]]) -> Iterator[Output]:
    yield spool(storage, folder, parsed())


def spool(
    storage: Storage, folder: str, parsed: Iterable[pa.RecordBatch], schema: pa.Schema = PARSER_OUTPUT
) -> Spooled:
    path = _new_path(folder)
    lanes: list[str] = []
    with pa.OSFile(storage.draft(path), "wb") as sink, pa.ipc.new_stream(sink, schema) as file:
        for batch in parsed:
            if batch["lane"].null_count < len(batch):
                lanes += batch["lane"].drop_null().to_pylist()
                if not batch["lane"].null_count:
                    continue
                batch = batch.filter(batch["lane"].is_null())
            if len(batch):
                file.write(batch if batch.schema == schema else batch.cast(schema))
    storage.publish(path)
    return Spooled(path, lanes)


def local_payloads(files: Sequence[LiveFile], cores: int) -> list[pa.RecordBatch]:
    """One batch for each task. Each file or span of one, from the largest down, goes where there is least work."""
    total = sum(file.source.size + _BYTES_PER_FILE for file in files)
    span_bytes = max(total // cores, _LEAST_SPAN_BYTES)
    pieces = [piece for file in files for piece in _pieces(file, span_bytes)]
    shares: list[list[dict[str, object]]] = [[] for _ in range(min(cores, len(pieces), 1 + total // _LEAST_SPAN_BYTES))]
    work = [0] * len(shares)
    for size, payload in sorted(pieces, key=lambda piece: -piece[0]):
        lightest = work.index(min(work))
        shares[lightest].append(payload)
        work[lightest] += size + _BYTES_PER_FILE
    return [pa.RecordBatch.from_pylist(share, PAYLOADS) for share in shares]


def _pieces(file: LiveFile, span_bytes: int) -> Iterator[tuple[int, dict[str, object]]]:
    """Payloads with their sizes."""
    path, size = file.source.path, file.source.size
    payload = file_payload(file, f"file:{path}", path)
    count = round(size / span_bytes) if holds_json(path) and not path.lower().endswith(".gz") else 1
    if count <= 1:
        yield size, payload
        return
    for first, stop in itertools.pairwise(size * number // count for number in range(count + 1)):
        yield size // count, payload | {"first_byte": first, "stop_byte": stop}


def file_payload(file: LiveFile, name: str, local_path: str) -> dict[str, object]:
    return {"is_reward": file.is_reward, "file": name, "local_path": local_path, "arrived": file.source.modified * 1000}
