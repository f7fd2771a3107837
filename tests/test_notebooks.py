"""The notebooks run in this process, which saves each a JVM of its own."""

import shutil
from pathlib import Path

import nbformat
import pytest
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

from tests.questions.test_real_data import DATA, HILLSTROM

NOTEBOOKS = Path(__file__).parents[1] / "notebooks"
NAMES = sorted(path.name for path in NOTEBOOKS.glob("*.ipynb"))
LONG = ("1-ctr-ratios.ipynb", "2-learnt-model.ipynb")  # They replay 600,000 events.
# What each must print, and how many plots it must show.
EXPECTED = {
    "1-ctr-ratios.ipynb": ("600,000 synthetic events, 0 rejected", 4),
    "2-learnt-model.ipynb": ("items and 40 users", 1),
    "3-your-own-log.ipynb": ("Importance weights", 2),
    "4-your-own-model.ipynb": ("Decision: ", 1),
    "5-similar-artists.ipynb": ("Metallica: ", 1),
}
# The real data that some need, by its environment variable.
NEEDED = {
    "4-your-own-model.ipynb": ("HILLSTROM_CSV", HILLSTROM),
    "5-similar-artists.ipynb": ("LASTFM", DATA / "lastfm"),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Shared, so that the second notebook finds the first one's run."""
    folder = tmp_path_factory.mktemp("notebooks")
    shutil.copy(NOTEBOOKS / "example.toml", folder)
    return folder


@pytest.fixture
def shell(folder, monkeypatch):
    monkeypatch.chdir(folder)
    monkeypatch.setenv("IPYTHONDIR", str(folder))
    shell = InteractiveShell.instance(config=Config(HistoryManager={"enabled": False}))
    yield shell
    shell.restore_sys_module_state()
    InteractiveShell.clear_instance()


@pytest.mark.parametrize("name", NAMES)
def test_notebook_is_stored_clean(name):
    notebook = nbformat.read(NOTEBOOKS / name, as_version=4)
    nbformat.validate(notebook)
    assert not any(cell.outputs or cell.execution_count for cell in notebook.cells if cell.cell_type == "code")


@pytest.mark.parametrize("name", [pytest.param(name, marks=[pytest.mark.slow] * (name in LONG)) for name in NAMES])
def test_notebook_runs(spark, shell, capsys, monkeypatch, name):
    if name in NEEDED:
        variable, path = NEEDED[name]
        if not path.exists():
            pytest.skip(f"{path.name} is not there")
        monkeypatch.setenv(variable, str(path))
    notebook = nbformat.read(NOTEBOOKS / name, as_version=4)
    shown = []
    for cell in notebook.cells:
        if cell.cell_type == "code":
            outcome = shell.run_cell(cell.source)
            outcome.raise_error()
            shown += shell.display_formatter.format(outcome.result)[0]
    printed, plots = EXPECTED[name]
    assert printed in capsys.readouterr().out
    assert shown.count("image/png") == plots
