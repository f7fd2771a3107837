"""The settings with which a log of Vowpal Wabbit's is read as a table. It names its own features."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow.compute as pc

from banditlib.core.errors import BanditError
from banditlib.core.extras import WEIGHT, names_after
from banditlib.core.messages import RECORD_KEYS
from banditlib.core.tasks import Output, TaskResult
from banditlib.engines.base import Engine
from banditlib.engines.reading import RowReading
from banditlib.formats.lines import READING_ERRORS, open_bytes
from banditlib.formats.table.columns import FEATURE, OFFERED, Raw, Wanted, fold
from banditlib.formats.table.files import Read
from banditlib.formats.table.settings import TableSettings
from banditlib.formats.vw.decisions import OF_CANDIDATE, short_names
from banditlib.formats.vw.dsjson import is_dsjson
from banditlib.store.history import LogHistory
from banditlib.store.listing import Source
from banditlib.store.paths import is_local

_FOUND_IN_THE_LOG = ("timestamp", "weight", "user_features", "candidate_features")
_LOOKED_AT = 65_536


def is_vw(file: Source) -> bool:
    """By its name. Personalizer's files end in .json, so the start of a local one is looked at."""
    name = file.name.lower()
    if not (name.endswith((".json", ".jsonl")) and is_local(file.path)):
        return name.endswith((".dsjson", ".vw"))
    try:
        with open_bytes(file.path) as stream:
            return is_dsjson(stream.read(_LOOKED_AT).decode("utf-8-sig", "replace"))
    except (BanditError, *READING_ERRORS):  # The job will say what is wrong with it.
        return False


@dataclass(frozen=True)
class _Start(TaskResult):
    shared: list[str]
    of_candidates: list[str]
    has_times: bool
    is_sampled: bool


def _look(read: Read) -> Iterator[Output]:
    for record in read:
        if isinstance(record, Raw) and WEIGHT in record.columns:
            columns = record.columns
            has_times = columns["timestamp"].null_count < len(record.lines)
            is_sampled = pc.max(columns[WEIGHT]).as_py() > 1
            yield _Start(names_after(FEATURE, columns), names_after(OFFERED, columns), has_times, is_sampled)
            return


def vw_settings(engine: Engine, given: TableSettings, log: LogHistory, sources: Sequence[Source]) -> TableSettings:
    """What `given` leaves open is as the log has it, or else as the start of the first file shows."""
    if log:
        stored = TableSettings.parse((log.first.settings or {}).get("table", {}) | {"items": None})
        found = {key: getattr(stored, key) for key in _FOUND_IN_THE_LOG}
    else:
        found = _found(engine, given, [source for source in sources if source.size][:1])
    return given.model_copy(update={key: found[key] for key in found.keys() - given.model_fields_set})


def _found(engine: Engine, given: TableSettings, first: Sequence[Source]) -> dict[str, Any]:
    if not first:
        raise BanditError("this format takes its features from the first file, and there is none yet")
    reading = RowReading(first[0], Wanted({}, {}, "", takes_rest=True), given, _look)
    starts = engine.peek([reading], brief=True).results(_Start)
    if not starts:
        raise BanditError(f"{first[0].path} holds no decision in DSJSON or in the text of --cb_adf")
    start, user = starts[0], fold(given.user_id or "")
    of_candidates = [OF_CANDIDATE + name if name in start.shared else name for name in start.of_candidates]
    names = short_names([*start.shared, *of_candidates], RECORD_KEYS)
    shared = [name for name, whole in zip(names, start.shared, strict=False) if user not in (fold(name), fold(whole))]
    return {
        "timestamp": "timestamp" if start.has_times else "",
        "weight": WEIGHT if start.is_sampled else None,
        "user_features": tuple(shared),
        "candidate_features": tuple(names[len(start.shared) :]),
    }
