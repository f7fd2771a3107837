"""Tables on S3. A file cannot be moved there, so tasks write theirs straight into the table's folder."""

import errno
import functools
import math
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import Any

import obstore
from obstore.exceptions import AlreadyExistsError, BaseError, PermissionDeniedError, UnauthenticatedError
from obstore.store import S3Store

from banditlib.core.errors import BanditError, first_line
from banditlib.store.copies import Copies
from banditlib.store.delta_access import delta_runtime
from banditlib.store.direct import STAGING, TRUSTED_SECONDS, DeltaAccess, DirectTables
from banditlib.store.s3_access import Options, bucket_of, storage_options
from banditlib.store.schemas import PROOFS_OF_A_TABLE, TASK_SCHEMAS
from banditlib.store.staging import StagedFile, Staging, is_our_file
from banditlib.store.storage import Storage
from banditlib.store.tables import Tables

_DRAFTS = "drafts"
_RETRIES = 4  # Of one request, within a second or two. Tasks and the live job have slower retries of their own.
_ERROR_CODES = {
    AlreadyExistsError: errno.EEXIST,
    FileNotFoundError: errno.ENOENT,
    PermissionDeniedError: errno.EACCES,
    UnauthenticatedError: errno.EACCES,
}

_UNFINISHED = "_unfinished"


class Bucket(Storage):
    def __init__(self, root: str) -> None:
        self.copies = Copies()
        self._root = root
        self._sent_options: Options | None = None

    def __getstate__(self) -> dict[str, Any]:
        """A task gets the credentials that the driver has as it sends it."""
        return vars(self) | {"_sent_options": self._options()}

    def local_files(self, paths: Sequence[str], kind: str) -> list[str]:
        with self._client() as client:

            def download(path: str, copy: Path) -> None:
                with copy.open("wb") as file:
                    file.writelines(obstore.get(client, _key(path)))

            return self.copies.of(paths, kind, download)

    def draft(self, path: str) -> str:
        return str(self.copies.folder(_DRAFTS) / PurePosixPath(path).name)

    def publish(self, path: str) -> None:
        draft = Path(self.draft(path))
        try:
            with self._client() as client:
                obstore.put(client, _key(path), draft)
        finally:
            draft.unlink()

    def exists(self, path: str) -> bool:
        try:
            with self._client() as client:
                obstore.head(client, _key(path))
        except FileNotFoundError:
            return False
        return True

    def read(self, path: str) -> bytes:
        with self._client() as client:
            return bytes(obstore.get(client, _key(path)).bytes())

    def write(self, path: str, content: bytes) -> None:
        with self._client() as client:
            obstore.put(client, _key(path), content)

    def create(self, path: str, content: bytes) -> None:
        """S3 refuses it if the file exists, so no second writer can replace a commit."""
        with self._client() as client:
            obstore.put(client, _key(path), content, mode="create")

    def delete(self, paths: Sequence[str]) -> None:
        if paths:
            with self._client() as client:
                obstore.delete(client, list(map(_key, paths)))

    def delete_folder(self, folder: str) -> None:
        with self._client() as client:
            for page in obstore.list(client, _key(folder)):
                obstore.delete(client, [file["path"] for file in page])

    def _options(self) -> Options:
        return storage_options(self._root) if self._sent_options is None else self._sent_options

    @contextmanager
    def _client(self) -> Iterator[S3Store]:
        """Its errors become those of the system, by which the callers tell what is worth another try."""
        try:
            yield _open_client(bucket_of(self._root), tuple(self._options().items()))
        except (BaseError, FileNotFoundError) as error:
            raise OSError(_ERROR_CODES.get(type(error), errno.EIO), first_line(error)) from None


@functools.lru_cache(maxsize=8)
def _open_client(bucket: str, options: tuple[tuple[str, str], ...]) -> S3Store:
    """It is kept for its open connections."""
    config: Any = dict(options)
    allow_http = config.pop("aws_allow_http", None) is not None
    # By default a whole download has 30 s, however large it is.
    client_options: Any = {"allow_http": allow_http, "timeout": "1h", "read_timeout": "60s"}
    return S3Store(bucket, config=config, client_options=client_options, retry_config={"max_retries": _RETRIES})


def _key(path: str) -> str:
    return path.split("/", 3)[3]


class BucketTables(DirectTables):
    def __init__(self, root: str) -> None:
        self._bucket = Bucket(root)
        super().__init__(root, self._bucket)
        self._opened_at = time.monotonic()
        self._replaced_at: dict[str, float] = {}  # By path, until the file is deleted.

    @contextmanager
    def sole_writer(self, check_lease: Callable[[], None]) -> Iterator[None]:
        """For the holder of the folder's lease. Nobody else changes rows, so logs need few checks."""
        self._check_writer = check_lease
        self._log_trusted_for = TRUSTED_SECONDS
        self._opened = {}
        self._delete_folder(f"{self.root}/{STAGING}")  # What a killed job left.
        last_job_failed = bool(self.read_file(_UNFINISHED))
        self.write_file(_UNFINISHED, b"A job is writing here, or did not reach its end.")
        try:
            yield
            with suppress(BanditError), self._writing(_UNFINISHED):  # The work is done, and the next job tidies up.
                if last_job_failed:
                    self._delete_uncommitted()
                self._check_writer()
                self.storage.delete([f"{self.root}/{_UNFINISHED}"])
        finally:
            self._bucket.copies.drop_all()
            with suppress(BanditError):  # The next job does it.
                self._delete_folder(f"{self.root}/{STAGING}")

    def is_plain(self) -> bool:
        """False if Spark has made these tables with later features of Delta, as a platform's defaults can."""
        return not any(self._log(name).unsupported for name in ("segments", "progress") if self.exists(name))

    @contextmanager
    def scratch(self) -> Iterator[Tables]:
        with self.temporary_folder() as folder:
            tables = BucketTables(folder)
            with tables.sole_writer(self._check_writer):
                yield tables

    @contextmanager
    def temporary_folder(self) -> Iterator[str]:
        folder = f"{self.root}/{STAGING}/{uuid.uuid4().hex}"
        try:
            yield folder
        finally:
            with suppress(BanditError):  # The end of the job does it.
                self._delete_folder(folder)

    @contextmanager
    def staging(self) -> Iterator[Staging]:
        """The files that were not committed are left to `vacuum`, or to the job after one that failed."""
        yield Staging(self.storage, self.root, frozenset(self.uncompressed), by_table=True)

    def _delete_uncommitted(self) -> None:
        """The files that tasks wrote and no commit named. An ingestion or a short replay never vacuums."""
        for name in filter(self.exists, TASK_SCHEMAS):
            with self._writing(name):
                uncommitted = self._unused_for(name, 0) - self._unused_for(name, 0, never_committed_too=False)
                self._check_writer()
                self.storage.delete(sorted(filter(is_our_file, uncommitted - set(self.files(name)))))

    def _delete_folder(self, folder: str) -> None:
        with self._writing(STAGING):
            self._check_writer()
            self._bucket.delete_folder(folder)

    def _has_commits(self, name: str) -> bool:
        with self._reading(name):
            return any(self.storage.exists(f"{self.root}/{name}/{file}") for file in PROOFS_OF_A_TABLE)

    @contextmanager
    def _delta_access(self, name: str, with_files: bool = False) -> Iterator[DeltaAccess]:
        with delta_runtime(self.root):
            yield DeltaAccess(f"{self.root}/{name}", storage_options(self.root))

    def _placed(self, name: str, files: Sequence[StagedFile]) -> list[StagedFile]:
        assert all(file.path.startswith(f"{self.root}/{name}/") for file in files)
        return list(files)

    def _note_replaced(self, paths: Sequence[str]) -> None:
        self._replaced_at |= dict.fromkeys(paths, time.monotonic())

    def _expired(self, name: str, keep_seconds: float) -> set[str]:
        hours = keep_seconds / 3600
        expired = self._unused_for(name, math.ceil(hours))
        if not hours.is_integer():
            # What an earlier job replaced has been unused at least since this one began.
            latest = time.monotonic() - keep_seconds
            recent = self._unused_for(name, math.floor(hours))
            expired |= {path for path in recent if self._replaced_at.get(path, self._opened_at) <= latest}
        for path in expired:
            self._replaced_at.pop(path, None)
        return expired
