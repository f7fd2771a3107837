"""An error that may pass stays an OSError, so that the task is tried again. One that will last is the user's to fix."""

import errno
import gzip
import io
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from banditlib.core.encoding import Encoding
from banditlib.core.errors import BanditError, is_passing
from banditlib.formats.messages.parser import MessageParser
from banditlib.formats.table.columns import log_columns
from banditlib.formats.table.files import read_file
from banditlib.formats.table.settings import TableSettings

PASSING = [OSError(errno.EIO, "disk"), OSError(errno.ESTALE, "stale"), TimeoutError(), ConnectionResetError()]
CSV = b"timestamp,user_id,item_id,reward\n1,u,a,0\n"


def parquet_bytes():
    sink = io.BytesIO()
    pq.write_table(pa.table({"timestamp": [1], "user_id": ["u"], "item_id": ["a"], "reward": [0]}), sink)
    return sink.getvalue()


FILES = {"a.csv": CSV, "a.csv.gz": gzip.compress(CSV), "a.parquet": parquet_bytes()}


def read(path):
    return list(read_file(str(path), path.name, log_columns(TableSettings()), TableSettings()))


def break_reads(monkeypatch, content, error):
    """Files open and show their first bytes, and then fail."""

    class Failing(io.BytesIO):
        def peek(self, size):
            return content[:size]

        def read(self, *_):
            raise error

        read1 = readinto = read

    real_open = Path.open

    def open_path(path, mode="r", *arguments, **options):
        return Failing(content) if mode == "rb" else real_open(path, mode, *arguments, **options)

    monkeypatch.setattr(Path, "open", open_path)
    monkeypatch.setattr(pa, "OSFile", lambda path: pa.PythonFile(Failing(content), "r"))


@pytest.mark.parametrize("error", PASSING, ids=repr)
@pytest.mark.parametrize("name", FILES)
def test_a_passing_error_is_neither_the_users_fault_nor_a_reject(monkeypatch, name, error):
    parser = MessageParser(TableSettings(), "event_id", False, Encoding(item_features=1, user_features=1), 10**12)
    break_reads(monkeypatch, FILES[name], error)
    with pytest.raises(type(error)):
        read(Path(name))
    with pytest.raises(type(error)):
        list(parser.parse_file(name, FILES[name], is_reward=False))


@pytest.mark.parametrize("name", FILES)
def test_a_lasting_fault_names_the_file(tmp_path, monkeypatch, name):
    path = tmp_path / name
    with pytest.raises(BanditError, match=f"{name}.*No such file"):
        read(path)
    path.mkdir()
    with pytest.raises(BanditError, match=f"{name}.*directory"):
        read(path)
    break_reads(monkeypatch, FILES[name], PermissionError(errno.EACCES, "Permission denied"))
    with pytest.raises(BanditError, match=f"{name}.*Permission denied"):
        read(path)


@pytest.mark.parametrize("name", FILES)
def test_corrupt_data_is_a_lasting_fault(tmp_path, name):
    content = FILES[name]
    (tmp_path / name).write_bytes(content[:4] + b"\xff" * (len(content) - 12) + content[-8:])
    with pytest.raises(BanditError, match=name):
        read(tmp_path / name)


@pytest.mark.parametrize("error", [BanditError("no"), ValueError(), EOFError(), OSError("corrupt"), gzip.BadGzipFile()])
def test_an_error_without_a_code_from_the_system_is_not_passing(error):
    assert not is_passing(error)
