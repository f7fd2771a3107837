"""Their records in the files that a service has written, and that a run reads."""

import fcntl
import json
import logging
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from banditlib.core.messages import SERVICE_FILE
from banditlib.store.erasing.people import People
from banditlib.store.paths import is_local
from banditlib.store.schemas import TRAFFIC

_UNFINISHED = r"/\.[0-9]{19}-[0-9a-f]{12}\.(open|erasing)$"

logger = logging.getLogger(__name__)


def source_folders(root: str, settings: Mapping[str, Any]) -> list[str]:
    """The local ones, by a log's stored settings."""
    names = [settings.get("live", {}).get(stream) or "" for stream in ("impressions", "rewards")]
    paths = [f"{root}/{name}" if name.startswith(f"{TRAFFIC}/") else name for name in names]
    return [path for path in paths if path.startswith("/") and is_local(path) and Path(path).is_dir()]


def event_ids_in_traffic(folders: Sequence[str], people: People) -> set[str]:
    found = set()
    for file in _service_files(folders):
        with suppress(FileNotFoundError):  # A service has given it its visible name.
            records = map(_record, file.read_bytes().splitlines())
            found |= {record["event_id"] for record in records if record.get("user_id") in people.aliases}
    return found


def erase_from_traffic(folders: Sequence[str], people: People) -> None:
    event_ids = set(people.event_ids)

    def is_kept(line: bytes) -> bool:
        """A line that is no record was cut short by a crash, and could be anybody's."""
        record = _record(line)
        is_theirs = record["user_id"] in people.aliases if "user_id" in record else record.get("event_id") in event_ids
        return bool(record) and not is_theirs

    for file in _service_files(folders):
        try:
            with file.open("rb") as opened:
                fcntl.flock(opened, fcntl.LOCK_EX | fcntl.LOCK_NB)
                lines = opened.readlines()
                kept = [] if file.suffix == ".erasing" else list(filter(is_kept, lines))
                if len(kept) < len(lines):
                    _replace(file, b"".join(kept))
        except (BlockingIOError, FileNotFoundError):
            logger.warning("A running service is writing %s, so that was left as it is", file)


def _service_files(folders: Sequence[str]) -> Iterator[Path]:
    for folder in folders:
        yield from sorted(
            file for file in Path(folder).iterdir() if re.search(f"{SERVICE_FILE}|{_UNFINISHED}", str(file))
        )


def _record(line: bytes) -> dict[str, Any]:
    with suppress(ValueError, TypeError):
        return dict(json.loads(line))
    return {}


def _replace(file: Path, content: bytes) -> None:
    if not content:
        file.unlink()
        return
    draft, times = file.with_name(f".{file.stem.removeprefix('.')}.erasing"), file.stat()
    draft.write_bytes(content)
    os.utime(draft, ns=(times.st_atime_ns, times.st_mtime_ns))  # Files are read in order of this time.
    draft.replace(file)
