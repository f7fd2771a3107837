"""A micro-batch whose tasks can reach the run. Its parsed messages go from one set of tasks to the next in files."""

import itertools
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial

import pyarrow as pa

from banditlib.core.messages import PARSER_OUTPUT, PAYLOADS
from banditlib.core.tasks import Output, TaskResult
from banditlib.engines.live import Join, JoinShare, JoinTask, LiveEngine, LiveFile, ParsedBatch, Parser
from banditlib.engines.outcome import Outcome
from banditlib.formats.messages.parser import holds_json
from banditlib.store.direct import DirectTables
from banditlib.store.storage import Storage

_BYTES_PER_FILE = 2**16  # Opening a file costs about as much as parsing this many bytes.
_LEAST_SPAN_BYTES = 2**22  # A file is shared among tasks only if each gets this much.


@dataclass(frozen=True)
class Spooled(TaskResult):
    path: str  # A file of the messages and rejects that one task has parsed.
    lanes: list[str]


class SpooledBatch(ParsedBatch):
    def __init__(self, engine: LiveEngine, run: DirectTables, spooled: Sequence[Spooled]) -> None:
        self._engine = engine
        self._run = run
        self._spooled = spooled

    def lanes(self) -> list[str]:
        return [lane for one in self._spooled for lane in one.lanes]

    def join(self, join: Join) -> AbstractContextManager[Outcome]:
        share = partial(join_spooled, join.task, self._run.storage, [one.path for one in self._spooled])
        return self._engine.run([partial(share, number, join.tasks) for number in range(join.tasks)], self._run)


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
    path = f"{folder}/{uuid.uuid4().hex}.arrow"
    lanes: list[str] = []
    with pa.OSFile(storage.draft(path), "wb") as sink, pa.ipc.new_stream(sink, schema) as file:
        for batch in parsed:
            if batch["lane"].null_count < len(batch):
                lanes += batch["lane"].drop_null().to_pylist()
                batch = batch.filter(batch["lane"].is_null())
            if len(batch):
                file.write(batch.cast(schema))
    storage.publish(path)
    return Spooled(path, lanes)


def join_spooled(task: JoinTask, storage: Storage, paths: Sequence[str], number: int, count: int) -> Iterator[Output]:
    parsed = []
    for path in storage.local_files(paths, "parsed"):
        with pa.memory_map(path) as file:
            parsed += pa.ipc.open_stream(file.read_buffer())
    return task(JoinShare(parsed, number, count))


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
