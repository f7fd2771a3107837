import gzip

import pytest
from isal import isal_zlib

from banditlib.core.errors import BanditError
from banditlib.formats.lines import open_bytes

TEXT = b"".join(b"line %d\n" % number for number in range(100_000))


def test_isal_still_has_the_private_reader_that_saves_a_copy(tmp_path):
    (tmp_path / "a.gz").write_bytes(gzip.compress(TEXT))
    target = bytearray(len(TEXT))
    with open_bytes(tmp_path / "a.gz") as stream:
        assert type(stream.raw) is isal_zlib._GzipReader
        assert stream.readinto(target) == len(TEXT)
    assert target == TEXT


def test_members_are_joined_and_damage_is_noticed(tmp_path):
    def read(content):
        (tmp_path / "a.gz").write_bytes(content)
        with open_bytes(tmp_path / "a.gz") as stream:
            return stream.read()

    packed = gzip.compress(TEXT)
    assert read(packed + packed) == TEXT + TEXT
    with pytest.raises(BanditError, match="is cut short"):
        read(packed[:-20])
    with pytest.raises(BanditError, match="is not valid gzip"):
        read(packed[:-8] + bytes(8))
