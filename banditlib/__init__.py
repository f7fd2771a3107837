"""Contextual bandits that learn hidden features, on Spark Structured Streaming and Delta Lake.

The examples in the functions' docstrings build on each other: `generate` writes "ydata", `replay` makes "run" of it,
and `learn` makes "live-run". In them, `spark` is a SparkSession.
"""

import importlib
from typing import TYPE_CHECKING, Any

from banditlib.core.errors import BanditError

if TYPE_CHECKING:
    from banditlib.commands.events import read_events
    from banditlib.commands.jobs import ingest, learn, replay
    from banditlib.commands.rollback import rollback
    from banditlib.commands.serve import serve
    from banditlib.experiments.run import experiment
    from banditlib.reporting.run import open_run, report
    from banditlib.serving.frame import score_frame
    from banditlib.serving.model import load_model
    from banditlib.synthetic.writer import generate

__all__ = [
    "BanditError",
    "experiment",
    "generate",
    "ingest",
    "learn",
    "load_model",
    "open_run",
    "read_events",
    "replay",
    "report",
    "rollback",
    "score_frame",
    "serve",
]

# Imported on first use, so that reading a run does not wait for Spark and Numba to load.
_MODULES = {
    "experiment": "experiments.run",
    "generate": "synthetic.writer",
    "ingest": "commands.jobs",
    "load_model": "serving.model",
    "learn": "commands.jobs",
    "open_run": "reporting.run",
    "read_events": "commands.events",
    "replay": "commands.jobs",
    "report": "reporting.run",
    "rollback": "commands.rollback",
    "score_frame": "serving.frame",
    "serve": "commands.serve",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'banditlib' has no attribute '{name}'")
    return getattr(importlib.import_module(f"banditlib.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
