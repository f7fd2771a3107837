"""The run's report, for `/report`. The command makes it in another process, whose work holds up no request."""

import asyncio
import sys
import time
import uuid
from http import HTTPStatus
from pathlib import Path
from typing import Literal

from banditlib.serving.http.worker import RefusedError

Format = Literal["html", "json", "text"]
MEDIA_TYPES = {"html": "text/html", "json": "application/json", "text": "text/plain"}
_FRESH_SECONDS = 1.0


class Reports:
    """One is made at a time, and serves all who asked for it meanwhile."""

    def __init__(self, run: str, folder: str) -> None:
        self._run = run
        self._page = Path(folder, f"{uuid.uuid4().hex}.html")
        self._lock = asyncio.Lock()
        self._latest: dict[Format, tuple[float, bytes]] = {}

    async def get(self, format: Format) -> bytes:
        asked_at = time.monotonic()
        async with self._lock:
            if format not in self._latest or self._latest[format][0] < asked_at - _FRESH_SECONDS:
                self._latest[format] = time.monotonic(), await self._make(format)
            return self._latest[format][1]

    async def _make(self, format: Format) -> bytes:
        options = {"html": ["--html", str(self._page)], "json": ["--json"], "text": []}[format]
        command = [sys.executable, "-m", "banditlib", "report", self._run, *options]
        process = await asyncio.create_subprocess_exec(
            *command, stdout=asyncio.subprocess.PIPE, stderr=asyncio.subprocess.PIPE
        )
        printed, errors = await process.communicate()
        if process.returncode:
            cause = errors.decode(errors="replace").strip().rpartition("\n")[2].removeprefix("banditlib: error: ")
            raise RefusedError(HTTPStatus.SERVICE_UNAVAILABLE, f"cannot make the report: {cause}")
        return self._page.read_bytes() if format == "html" else printed
