"""Write the fixtures of a release. In a checkout of it, with this folder: `python -m tests.releases.record ARCHIVE`.

Names of cases may follow. Without any, it records those of format version 1.

For each case the archive holds its `input`, the tables `out` that the release stored, the tables `resumed` that it
went on to make of them, and its `answers.json` about both.
"""

import inspect
import json
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

import banditlib
from tests.releases.cases import CASES, EVERY_CASE, answers
from tests.releases.surface import public_surface


def record(case, folder):
    folder.mkdir()
    case.make_input(folder)
    case.begin(folder)
    stored = shutil.copytree(folder, folder.with_name("stored"))
    is_run = (folder / "out" / "progress").exists()
    found = {"stored": answers(case, folder / "out") if is_run else None}
    found["resumed"] = answers(case, case.resume(folder))
    (folder / "out").rename(stored / "resumed")
    (stored / "answers.json").write_text(json.dumps(found, indent=1))
    shutil.rmtree(folder)
    stored.rename(folder)


def anonymous(entry):
    return entry.replace(uid=0, gid=0, uname="", gname="", deep=False)


if __name__ == "__main__":
    print("Recording", inspect.getfile(banditlib))
    with tempfile.TemporaryDirectory() as scratch, tarfile.open(sys.argv[1], "w:xz") as archive:
        Path(scratch, "surface.json").write_text(json.dumps(public_surface(), indent=1))
        for case in [case for case in EVERY_CASE if case.name in sys.argv[2:]] or CASES:
            record(case, Path(scratch, case.name))
        for path in sorted(Path(scratch).iterdir()):
            archive.add(path, path.name, filter=anonymous)
