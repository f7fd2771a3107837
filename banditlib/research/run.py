"""`banditlib experiment`: each trial is a task, and the results go to Delta."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from banditlib.config import ConfigSource, with_engine
from banditlib.core.console import Progress
from banditlib.core.errors import BanditError
from banditlib.engines.base import Engine
from banditlib.engines.opening import EMBEDDED, SPARK, open_engine
from banditlib.research.figures import draw_figures
from banditlib.research.summary import is_experiment, summarise, summarise_rows
from banditlib.research.trials import CURVES, RESULTS, Trial, TrialRows, plan_trials, run_trial, to_tables
from banditlib.store.paths import PathLike, is_local, normalise
from banditlib.store.snapshot import open_table


def experiment(
    file: ConfigSource,
    out: PathLike,
    *,
    data: PathLike | None = None,
    policies: Sequence[str] | None = None,
    overrides: Mapping[str, Any] | None = None,
    master: str | None = None,
    engine: str | None = None,
    progress: bool = False,
) -> dict[str, Any]:
    """Run the studies of an experiment's file, and return the summary that `report` gives.

    `out` gets the tables `results` and `curves` and a folder `figures`, in place of any earlier experiment's.
    `data` is the folder of the data set. With `policies`, only the main study is run, on those. The trials run on
    Spark, or one after another in this process if the engine is "embedded". A dict may stand for the file:

    >>> data = {"events": 500, "users": 5, "items": 50}
    >>> file = {"dataset": "simulation", "data": data, "policies": {"linucb": {}, "random": {}}}
    >>> summary = banditlib.experiment(file, "simulated", engine="embedded")
    >>> sorted(summary["policies"])
    ['linucb', 'random']
    """
    trials = plan_trials(file, with_engine(overrides, engine), policies)
    root = normalise(out)
    if not is_local(root):
        raise BanditError(f"an experiment writes figures, so --out must be a local folder, not {root}")
    if any(open_table(root, name) is not None for name in ("progress", "segments")):
        raise BanditError(f"{root} holds a run or a log; choose another --out")
    embedded = trials[0].config.engine == EMBEDDED
    if embedded and master is not None:
        raise BanditError("the embedded engine cannot be used, because --master names a Spark master")

    loaded = trials[0].dataset.load(None if data is None else Path(normalise(data)))
    with open_engine(EMBEDDED if embedded else SPARK, master) as opened, opened.sole_writer(root) as tables:
        tables.check_ours("results", RESULTS)
        tables.check_ours("curves", CURVES)
        results, curves = to_tables(_run_trials(opened, trials, loaded, progress))
        earlier = summarise(root)["studies"] if is_experiment(root) else {}
        tables.overwrite("curves", curves)
        tables.overwrite("results", results)
        for name in earlier:
            Path(root, "figures", f"{name}.png").unlink(missing_ok=True)
        draw_figures(trials, results, curves, Path(root, "figures"))
    return summarise_rows(results.to_pylist())


def _run_trials(opened: Engine, trials: list[Trial], loaded: Any, progress: bool) -> list[TrialRows]:
    finished = []
    with Progress("Running", len(trials), "trials", progress) as bar:
        for rows in opened.map(_run_numbered, list(enumerate(trials)), loaded):
            finished.append(rows)
            bar.advance(1)
    return finished


def _run_numbered(numbered: tuple[int, Trial], loaded: Any) -> TrialRows:
    """Neighbouring trials start from opposite ends, so each finds half the policies compiled by the other."""
    number, trial = numbered
    return run_trial(trial, loaded, backwards=number % 2 == 1)
