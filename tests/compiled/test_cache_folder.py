"""A file in the place of a folder makes it unwritable here, since permissions would not stop root."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from banditlib.compiled.cache_folder import private_folder

PROGRAM = """
from banditlib.compiled.jit import routine

@routine
def three():
    return 3

print(three(), len(three.stats.cache_hits))
"""
NAME = f"banditlib-cache-{os.geteuid()}"


@pytest.fixture
def temporary(tmp_path, monkeypatch):
    """The temporary folder of a user without a home."""
    folder = tmp_path / "tmp"
    folder.mkdir()
    folder.chmod(0o1777)
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.setenv("HOME", os.devnull)
    for name in ("XDG_CACHE_HOME", "NUMBA_CACHE_DIR"):
        monkeypatch.delenv(name, raising=False)
    return folder


@pytest.mark.long
def test_a_read_only_installation_caches_privately_or_not_at_all(temporary, tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    (tmp_path / "__pycache__").touch()

    def run():
        environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
        return subprocess.check_output([sys.executable, tmp_path / "program.py"], env=environment, timeout=120).split()

    assert (run(), run()) == ([b"3", b"0"], [b"3", b"1"])
    (temporary / NAME).chmod(0o777)
    assert run() == [b"3", b"0"]


def test_the_home_folder_comes_first_unless_others_can_write_there(temporary, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert private_folder() == tmp_path / ".cache" / "banditlib"
    (tmp_path / ".cache").chmod(0o777)
    assert private_folder() == temporary / NAME
    assert (temporary / NAME).stat().st_mode & 0o777 == 0o700


def test_a_link_is_not_followed(temporary, tmp_path):
    (temporary / NAME).symlink_to(tmp_path)
    assert private_folder() is None


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a folder away")
def test_another_users_folder_is_not_used(temporary):
    (temporary / NAME).mkdir(mode=0o700)
    os.chown(temporary / NAME, 12345, 12345)
    assert private_folder() is None
