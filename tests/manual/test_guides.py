"""The guides in docs/guides, followed as they are printed, in one shell and an empty folder.

A block after "Save this as `NAME`:" is a file. Other `sh` and `python` blocks are run. A `text` block is part of what
the last of those printed: white space does not count, and "…" stands for anything.
"""

import os
import platform
import re
import shutil

import pytest

from tests.live.broker import free_port
from tests.slow.processes import BIN, ROOT, environment, started

BLOCK = re.compile(r"(?:[Ss]ave\s+this\s+as\s+`(\S+)`:\s+)?^```(\w+)\n(.*?)^```", re.DOTALL | re.MULTILINE)
NUMBER = re.compile(r"\d+([.,]\d+)*")


def follow(guides, folder, seconds):
    """Pairs of what a guide shows and what was printed."""
    pages = "".join((ROOT / "docs" / "guides" / f"{guide}.md").read_text(encoding="utf-8") for guide in guides)
    port, steps, shown = str(free_port()), [], []
    for name, language, body in BLOCK.findall(pages):
        if name:
            steps.append(f"cat > {name} <<'END'\n{body}END\n")
        elif language == "python":
            steps.append(f"python - <<'END'\n{body}END\n")
        elif language == "sh":
            steps.append(re.sub(r"\b8000\b", port, body))
        elif language == "text":
            shown.append((body, len(steps) - 1))
        else:
            assert language == "mermaid", f"this block is neither saved nor run:\n{body}"
    script = "".join(f"exec > step-{number:02}.log 2>&1\n{step}" for number, step in enumerate(steps))
    shutil.copy(ROOT / "examples" / "shop.py", folder)
    variables = environment() | {"PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}", "no_proxy": "127.0.0.1"}

    with started("bash", "-eu", "-o", "pipefail", "-c", script, env=variables, cwd=folder) as shell:
        status = shell.wait(seconds)

    printed = [log.read_text(encoding="utf-8") for log in sorted(folder.glob("step-*.log"))]
    assert status == 0, f"{steps[len(printed) - 1]}\n{printed[-1]}"
    assert shown
    return [(text, printed[step]) for text, step in shown]


def is_excerpt(shown, printed):
    pattern = ".*".join(re.escape("".join(part.split())) for part in shown.split("…"))
    return re.search(pattern, "".join(printed.split())) is not None


def is_alike(shown, printed):
    return is_excerpt(NUMBER.sub("0", shown), NUMBER.sub("0", printed))


@pytest.mark.parametrize(
    "guide",
    ["in-process", *(pytest.param(one, marks=pytest.mark.long) for one in ("evaluate", "choose", "extend", "from-vw"))],
)
def test_a_guide_without_spark_prints_what_it_shows(guide, tmp_path, monkeypatch):
    """OpenBLAS has routines for each kind of CPU, which round differently. The guides' figures are from Haswell's."""
    matches = is_alike
    if platform.system() == "Linux" and platform.machine() == "x86_64":
        monkeypatch.setenv("OPENBLAS_CORETYPE", "Haswell")
        matches = is_excerpt
    for shown, printed in follow([guide], tmp_path, seconds=300):
        assert matches(shown, printed), f"The guide shows\n{shown}\nbut the command printed\n{printed}"


@pytest.mark.long
def test_the_live_guides_print_what_they_show_with_other_numbers(tmp_path):
    outputs = follow(["go-live", "operate"], tmp_path, seconds=900)

    for shown, printed in outputs:
        assert is_alike(shown, printed), f"The guide shows\n{shown}\nbut the command printed\n{printed}"
    *_, damaged, rolled_back, _, pinned, erased = (printed for _, printed in outputs)
    assert float(re.findall(r"(\S+) +\S+\nRejects", damaged)[0]) > 0.5  # The last segment's CTR.
    assert re.search(r"has the model of segment [1-9]\d*, without [1-9]", rolled_back)
    assert '"model_version":0,' in pinned
    assert re.search(r"of 1 of 1 users, [1-9]\d* events", erased)
