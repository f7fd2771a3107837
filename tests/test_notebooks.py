"""The notebooks run in this process, which saves each a JVM of its own."""

import re
import shutil
from pathlib import Path

import nbformat
import pytest
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

from tests.questions.test_real_data import DATA, HILLSTROM

NOTEBOOKS = Path(__file__).parents[1] / "notebooks"
NAMES = sorted(path.name for path in NOTEBOOKS.glob("*.ipynb"))
ON_SPARK = "3-your-own-log.ipynb"
LONG = ("1-ctr-ratios.ipynb", "2-learnt-model.ipynb", "5-similar-artists.ipynb")  # They replay over 300,000 events.
# What each must print, and how many plots it must show.
EXPECTED = {
    "1-ctr-ratios.ipynb": ("600,000 synthetic events, 0 rejected", 4),
    "2-learnt-model.ipynb": ("items and 40 users", 1),
    "3-your-own-log.ipynb": ("linucb-disjoint chose 5,000 e-mails", 2),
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


@pytest.mark.long
def test_the_notebook_from_a_frame_to_a_campaign(spark, shell, capsys):
    printed = run_notebook(shell, capsys, ON_SPARK)
    commonest = re.findall(r"\| *(free|plus|pro)\| *(\w+)\| *\d+\|", printed)
    assert dict(commonest) == {"free": "games", "plus": "books", "pro": "tools"}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.long] * (name in LONG)) for name in NAMES if name != ON_SPARK]
)
def test_a_notebook_without_spark(shell, capsys, monkeypatch, name):
    monkeypatch.setattr("banditlib.choice._spark_is_running", lambda: False)  # As in a kernel of its own.
    if name in NEEDED:
        variable, path = NEEDED[name]
        if not path.exists():
            pytest.skip(f"{path.name} is not there")
        monkeypatch.setenv(variable, str(path))
    assert run_notebook(shell, capsys, name)


def run_notebook(shell, capsys, name):
    """What it printed."""
    shown = []
    for cell in nbformat.read(NOTEBOOKS / name, as_version=4).cells:
        if cell.cell_type == "code":
            outcome = shell.run_cell(cell.source)
            outcome.raise_error()
            shown += shell.display_formatter.format(outcome.result)[0]
    printed, (excerpt, plots) = capsys.readouterr().out, EXPECTED[name]
    assert excerpt in printed
    assert shown.count("image/png") == plots
    return printed
