"""The report of a run as one JSON-safe object. `keys` describes it."""

import math
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd

from banditlib.core.errors import BanditError
from banditlib.engines.opening import open_stored_run
from banditlib.evaluation import findings
from banditlib.evaluation.findings import Finding
from banditlib.reporting.ab_tests import began_with, judge_tests, recorded_tests
from banditlib.reporting.answer import answer
from banditlib.reporting.arm_sums import Limits
from banditlib.reporting.features import importance
from banditlib.reporting.findings import ignored_features, intake_findings
from banditlib.reporting.keys import arranged
from banditlib.reporting.live import live_figures
from banditlib.reporting.replay_view import Options, evaluate
from banditlib.reporting.reward_flow import reward_findings
from banditlib.reporting.tables import (
    RunTables,
    is_live,
    snapshot_of,
    tally_of,
)
from banditlib.reporting.trust import trust_in

_UNEVALUATED = {"matched": 0, "clicks": 0} | dict.fromkeys(("ctr", "ctr_ratio", "low", "high", "ctr_low", "ctr_high"))


def summarise(run: RunTables, options: Options | None = None) -> dict[str, Any]:
    options = options or Options()
    summary, found = _summarise(run, options)
    recorded = recorded_tests(run) if is_live(run) else None  # A replay of a live run has settings of its own.
    if recorded and recorded.standing:
        summary["ab_tests"], of_tests = judge_tests(run, recorded, summary, _summary_of_start(run), options.limits)
        found += of_tests
    elif options.limits != Limits():
        raise BanditError(
            f"{run.path} has no A/B test for these limits to apply to. To limit the rewards of its estimates, "
            "replay its log to a new --out with table.reward_min or table.reward_max"
        )
    summary["warnings"] = [finding.message for finding in found]
    summary["findings"] = [finding._asdict() for finding in found]
    summary = dict(json_safe(summary))
    return arranged(summary | {"answer": answer(summary)})


def _summarise(run: RunTables, options: Options) -> tuple[dict[str, Any], list[Finding]]:
    progress = run.progress
    summary: dict[str, Any] = {
        "events": progress["events"].sum(),
        "rejected": progress["rejected"].sum(),
        "evaluated": 0,
        "first_time": _date(progress["first_time"].min()),
        "last_time": _date(progress["last_time"].max()),
        "live": live_figures(run) if is_live(run) else None,
        "propensities": trust_in(run).figures(),
        "single_item": None,
        "without_wild": None,
        "importance": importance(snapshot_of(run).encoding, list(run.settings["policies"]), tally_of(run).effects),
        "logged_ctr": None,
        "synthetic": run.synthetic,
        "rewards": "clicks",
        "minimise": run.settings["minimise"],
        "verdict": {"supported": False, "winner": None},
        "best": None,
        "policies": dict.fromkeys(run.settings["policies"], _UNEVALUATED),
        "differences": [],
        "seeds": {},
        "sweep": None,
        "slices": {},
        "losses": [],
        "positions": {},
        "outcomes": {},
        "training": None,
        "users": {},
        "ab_tests": [],
    }
    snapshot = snapshot_of(run)
    found = [*intake_findings(run), *reward_findings(snapshot.last.reward_flow), *ignored_features(snapshot)]
    if run.metrics.empty:
        cause = "every line was rejected" if summary["rejected"] else "none has arrived"
        if summary["events"]:
            cause = "all of them fall within pretrain_days"
        found.append(findings.NOTHING_EVALUATED.saying(f"No event has been evaluated yet: {cause}."))
    else:
        figures, doubts = evaluate(run, options, summary["live"])
        summary |= figures
        found += doubts
    return summary, found


def _date(time: pd.Timestamp) -> str | None:
    """A log without times counts its rows from the start of 1970."""
    return None if pd.isna(time) or time.year <= 1970 else time.isoformat(timespec="seconds")


def _summary_of_start(run: RunTables) -> dict[str, Any] | None:
    """Of the run that `start_from` named, if that is still as it was, and was itself no mixture of arms."""
    path = next(iter(snapshot_of(run).last.recipes.values())).run.get("start_from")
    if path is None:
        return None
    with suppress(BanditError):
        start = RunTables(path, open_stored_run(path))
        if began_with(snapshot_of(run), snapshot_of(start)) and not recorded_tests(start).standing:
            return _summarise(start, Options())[0]
    return None


def json_safe(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: json_safe(entry) for key, entry in value.items()}
    if isinstance(value, list):
        return [json_safe(entry) for entry in value]
    plain = value.item() if isinstance(value, np.generic) else value
    return None if isinstance(plain, float) and not math.isfinite(plain) else plain
