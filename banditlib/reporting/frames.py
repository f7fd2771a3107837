"""The report's slices and outcomes as pandas frames."""

from collections.abc import Iterator, Mapping
from typing import Any

import pandas as pd

_FIGURES = ("ctr", "ctr_low", "ctr_high", "ctr_ratio", "low", "high")
_COLUMNS = ("policy", "estimator", "events", "logged_ctr", "matched", *_FIGURES)


def slice_frame(summary: Mapping[str, Any]) -> pd.DataFrame:
    rows = [
        (column, value, *row)
        for column, by_value in summary["slices"].items()
        for value, part in by_value.items()
        for row in _rows(part)
    ]
    return _frame(rows, ["column", "value"])


def outcome_frame(summary: Mapping[str, Any]) -> pd.DataFrame:
    return _frame([(name, *row) for name, part in summary["outcomes"].items() for row in _rows(part)], ["outcome"])


def _rows(part: Mapping[str, Any]) -> Iterator[tuple[Any, ...]]:
    for label, result in part["policies"].items():
        for estimator, figures in {"replay": result, **result["estimates"]}.items():
            counts = part["events"], part["logged_ctr"], result["matched"]
            yield label, estimator, *counts, *(figures[name] for name in _FIGURES)


def _frame(rows: list[tuple[Any, ...]], names: list[str]) -> pd.DataFrame:
    return pd.DataFrame(rows, columns=[*names, *_COLUMNS]).astype(dict.fromkeys(_FIGURES, float))
