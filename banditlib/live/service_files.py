"""A service's files are deleted once they are stored, or each batch would cost more than the last."""

import hashlib
import logging
import os
import re
from contextlib import suppress
from pathlib import Path

from banditlib.core.messages import SERVICE_FILE, SERVICE_MARK
from banditlib.store.paths import is_local

_READER = ".read-by-"

logger = logging.getLogger(__name__)


def is_service_file(path: str) -> bool:
    return re.search(SERVICE_FILE, path) is not None


def is_service_folder(folder: str) -> bool:
    """Not so a copy of one, or one that was moved. That is somebody's archive."""
    with suppress(OSError):
        return is_local(folder) and Path(folder, SERVICE_MARK).read_bytes() == os.fsencode(Path(folder).resolve())
    return False


class ServiceFolder:
    """Each run that reads it leaves a file there, so that none deletes what another still needs."""

    def __init__(self, folder: str, run: str) -> None:
        self._folder = folder
        self._run = os.fsencode(os.path.realpath(run) if is_local(run) else run)
        self._own_mark = Path(folder, _READER + hashlib.sha256(self._run).hexdigest()[:16])
        self._has_warned = False

    def join_readers(self) -> bool:
        """False unless it is a service's folder, and can be written to."""
        with suppress(OSError):
            if is_service_folder(self._folder):
                return self._own_mark.exists() or bool(self._own_mark.write_bytes(self._run))
        return False

    def may_delete(self) -> bool:
        if not self.join_readers():
            return False
        for mark in set(Path(self._folder).glob(f"{_READER}*")) - {self._own_mark}:
            run = os.fsdecode(mark.read_bytes())
            if not is_local(run) or Path(run).exists():
                if not self._has_warned:
                    logger.warning("The service's files stay, since %s reads them too. If not, delete %s", run, mark)
                self._has_warned = True
                return False
        return True
