"""A run as users hold it, and its report."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any

import pandas as pd

from banditlib.core.errors import BanditError
from banditlib.engines.opening import open_stored_run
from banditlib.evaluation import sweeps
from banditlib.reporting.arm_sums import Limits
from banditlib.reporting.replay_view import Options
from banditlib.reporting.summary import json_safe, summarise
from banditlib.reporting.tables import RunTables
from banditlib.research import summary as experiments
from banditlib.store.paths import PathLike, is_local
from banditlib.store.s3_access import is_lent

_FIGURES = ("ctr", "ctr_low", "ctr_high", "ctr_ratio", "low", "high")
_COLUMNS = ("policy", "estimator", "events", "logged_ctr", "matched", *_FIGURES)


class Run(RunTables):
    """A notebook shows it as its report. It can stand wherever the path of a run is expected."""

    def _repr_html_(self) -> str | None:
        from banditlib.reporting.page import notebook_report  # Only a page waits for matplotlib to load.

        return None if self._opened is None else notebook_report(self, self._report)

    @cached_property
    def slices(self) -> pd.DataFrame:
        """The report's estimates, with one row for each slice, policy and estimator."""
        return _slice_frame(self._report)

    @cached_property
    def outcomes(self) -> pd.DataFrame:
        """The same for each further outcome."""
        return _outcome_frame(self._report)

    @cached_property
    def importance(self) -> pd.DataFrame:
        """How much each feature matters to each policy."""
        rows = [{"policy": label} | row for label, own in self._report["importance"].items() for row in own]
        return pd.DataFrame(rows, columns=["policy", "side", "feature", "effect", "share"])

    @cached_property
    def _report(self) -> dict[str, Any]:
        return summarise(self)


def open_run(path: PathLike) -> Run:
    """Open the folder that `replay` or `learn` wrote, as of its latest commit. Its tables are pandas frames.

    >>> run = banditlib.open_run("run")
    >>> sorted(set(run.metrics["policy"]))
    ['linucb', 'random']
    """
    snapshot = open_stored_run(path)
    return Run(snapshot.root, snapshot)


def finished_run(root: str) -> Run:
    """What a job returns. It has succeeded even if it found no input yet, or wrote where only Spark can read."""
    if is_local(root) or is_lent(root):
        with suppress(BanditError):
            return open_run(root)
    return Run(root)


def report(
    run: PathLike | Run,
    *,
    html: PathLike | None = None,
    choose_share: float | None = None,
    trust_estimates: bool = False,
    reward_min: float | None = None,
    reward_max: float | None = None,
) -> dict[str, Any]:
    """Each policy's estimates with their intervals, and warnings on what the log cannot tell.

    `html` names a file for a page with plots. A sweep's settings are chosen on the first `choose_share` of the events,
    by default 0.3, and judged on the rest. `trust_estimates` lets estimated propensities name a winner.
    `reward_min` and `reward_max` limit the rewards of A/B tests.

    >>> summary = banditlib.report("run", html="run.html")
    >>> linucb = summary["policies"]["linucb"]
    >>> linucb["ctr_low"] < linucb["ctr"] < linucb["ctr_high"]
    True
    """
    choose_share = sweeps.DEFAULT_CHOOSE_SHARE if choose_share is None else choose_share
    if not 0 < choose_share < 1:
        raise BanditError(f"the share of the log to choose settings on must be between 0 and 1, not {choose_share}")
    if not isinstance(run, Run) and experiments.is_experiment(run):
        return _report_experiment(run, html)
    opened = run if isinstance(run, Run) else open_run(run)
    summary = summarise(opened, Options(choose_share, trust_estimates, Limits.of(reward_min, reward_max)))
    if html is not None:
        from banditlib.reporting.page import write_run_page  # Only a page waits for matplotlib to load.

        write_run_page(html, opened, summary)
    return summary


def _report_experiment(path: PathLike, html: PathLike | None) -> dict[str, Any]:
    summary = dict(json_safe(experiments.summarise(path)))
    if html is not None:
        from banditlib.reporting.page import write_experiment_page

        write_experiment_page(html, path, experiments.render(summary))
    return summary


def _slice_frame(summary: Mapping[str, Any]) -> pd.DataFrame:
    rows = [
        (column, value, *row)
        for column, by_value in summary["slices"].items()
        for value, part in by_value.items()
        for row in _rows(part)
    ]
    return _frame(rows, ["column", "value"])


def _outcome_frame(summary: Mapping[str, Any]) -> pd.DataFrame:
    return _frame([(name, *row) for name, part in summary["outcomes"].items() for row in _rows(part)], ["outcome"])


def _rows(part: Mapping[str, Any]) -> Iterator[tuple[Any, ...]]:
    for label, result in part["policies"].items():
        for estimator, figures in {"replay": result, **result["estimates"]}.items():
            counts = part["events"], part["logged_ctr"], result["matched"]
            yield label, estimator, *counts, *(figures[name] for name in _FIGURES)


def _frame(rows: list[tuple[Any, ...]], names: list[str]) -> pd.DataFrame:
    return pd.DataFrame(rows, columns=[*names, *_COLUMNS]).astype(dict.fromkeys(_FIGURES, float))
