"""From rows of `breakdowns` to a comparison of the policies in each slice, and on each further outcome."""

import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from banditlib.core.breakdowns import OTHER_SLICE, PAGE_TERMS
from banditlib.evaluation.comparison import Comparison, PagePairs, Pairs
from banditlib.evaluation.estimates import within_pages_key
from banditlib.evaluation.totals import Sums, totals

_PAGE_KEYS = [within_pages_key(*pair) for pair in itertools.product(PAGE_TERMS, repeat=2)]
_PAIR_SUMS = ("weight2", "weight2_reward", "weight2_reward2")

Slices = Mapping[str, Mapping[str, Comparison]]  # By column and value.


class Breakdown(NamedTuple):
    whole: Comparison
    slices: Slices
    outcomes: Mapping[str, Comparison]


def break_down(rows: pd.DataFrame, by_rows: Comparison, max_values: int, position: str | None) -> Breakdown:
    """`rows` have their kept weights. `by_rows` is the whole log's comparison, which takes no notice of pages."""
    whole = by_rows
    of_pages = rows[rows["slice_column"].isna() & rows["outcome"].isna()]
    if len(of_pages):
        with_pages = _compare(of_pages, by_rows)
        sums = {label: {**with_pages.sums[label], **own} for label, own in by_rows.sums.items()}
        whole = with_pages.with_sums(sums)

    slices = {}
    for column, own in rows.groupby("slice_column", sort=False):
        names = _in_order_of_position(own) if column == position else _commonest(own, max_values)
        groups = own.groupby(own["slice_value"].where(own["slice_value"].isin(names), OTHER_SLICE))
        compared = {value: _compare(part, by_rows) for value, part in groups}
        slices[column] = {value: compared[value] for value in [*names, OTHER_SLICE] if value in compared}
    outcomes = {name: _compare(own, by_rows, is_outcome=True) for name, own in rows.groupby("outcome", sort=False)}
    return Breakdown(whole, slices, outcomes)


def _commonest(rows: pd.DataFrame, count: int) -> list[str]:
    events = rows.groupby("slice_value")["events"].sum().drop(OTHER_SLICE, errors="ignore")
    return list(events.sort_values(ascending=False, kind="stable").index[:count])


def _in_order_of_position(rows: pd.DataFrame) -> list[str]:
    return sorted(set(rows["slice_value"]), key=lambda name: int(name.rstrip("+")))


def _compare(rows: pd.DataFrame, whole: Comparison, is_outcome: bool = False) -> Comparison:
    """With too many policies for their pairs to be stored, they are taken to be as correlated as in the whole log."""
    sums = totals(rows)
    ordered = {label: _with_pages(sums[label], rows, label) for label in whole.sums}
    pairs, page_pairs = _pairs(rows["policy"], rows["pairs"])
    return Comparison(ordered, pairs, None if pairs else whole, page_pairs, minimise=whole.minimise and not is_outcome)


def _with_pages(sums: Sums, rows: pd.DataFrame, label: str) -> Sums:
    if rows["within_pages"].iloc[0] is None:
        return sums
    products = np.sum(rows["within_pages"][rows["policy"] == label].tolist(), axis=0)
    return {**sums, **dict(zip(_PAGE_KEYS, products, strict=True))}


def _pairs(labels: Sequence[str], stored: Sequence[Sequence[Mapping]]) -> tuple[Pairs, PagePairs]:
    pairs: dict[frozenset[str], np.ndarray] = {}
    page_pairs: dict[tuple[str, str], np.ndarray] = {}
    for label, own in zip(labels, stored, strict=True):
        for pair in own:
            other = pair["other"]
            both = frozenset((label, other))
            pairs[both] = pairs.get(both, 0.0) + np.array([pair[name] for name in _PAIR_SUMS])
            if pair["within_pages"] is not None:
                page_pairs[label, other] = page_pairs.get((label, other), 0.0) + pair["within_pages"].reshape(2, 2)
                page_pairs[other, label] = page_pairs[label, other].T
    return {both: sums.tolist() for both, sums in pairs.items()}, page_pairs
