"""Making one event of the rows that share an event id and an item, as `table.combine_rewards` asks.

The earliest row is the event. A row with the same time, reward and outcomes as another is only a duplicate.
"""

from collections import Counter
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from banditlib.compiled.hashes import mixed_with_texts
from banditlib.core.extras import OUTCOME
from banditlib.formats.table.duplicates import (
    STORED,
    Combined,
    Repeats,
    SurveyedFile,
    find_repeats,
    pack_lines,
    repeated_rows,
    row_keys,
)


def combining_keys(rows: pa.Table) -> pa.Table:
    """`row_keys`, with the outcomes. Rows of one event differ in time, so `user` must not depend on that."""
    keys = row_keys(rows)
    user = mixed_with_texts(np.zeros(len(rows), np.int64), rows["user_id"].combine_chunks())
    keys = keys.set_column(keys.column_names.index("user"), "user", pa.array(user.astype(np.int8)))
    for key in _earnings(rows)[1:]:
        keys = keys.append_column(key, rows[key])
    return keys


def combine_repeats(parts: Sequence[tuple[SurveyedFile, pa.Table]], rule: str) -> dict[SurveyedFile, Repeats]:
    """As `find_repeats`, which still counts the identical ones among the rows without an id."""
    with_ids = [(origin, keys.filter(keys["has_id"])) for origin, keys in parts]
    without_ids = [(origin, keys.filter(~keys["has_id"].to_numpy())) for origin, keys in parts]
    found = find_repeats(without_ids)
    suspects = repeated_rows(with_ids)
    if suspects is not None:
        for origin, repeats in _combine(*suspects, rule).items():
            found.setdefault(origin, Repeats()).add(repeats)
    return found


def _combine(origins: list[SurveyedFile], origin: np.ndarray, keys: pa.Table, rule: str) -> dict[SurveyedFile, Repeats]:
    is_new = np.array([one != STORED for one in origins])[origin]
    order = np.lexsort((keys["line"].to_numpy(), origin, keys["time"].to_numpy(), is_new, keys["key"].to_numpy()))
    keys, origin, is_new = keys.take(order), origin[order], is_new[order]
    time, key, line, user = (keys[name].to_numpy() for name in ("time", "key", "line", "user"))
    earnings = np.column_stack([keys[name].fill_null(0.0).to_numpy() for name in _earnings(keys)])

    starts_event = np.append(True, key[1:] != key[:-1])
    first_rows = np.flatnonzero(starts_event)
    event = starts_event.cumsum() - 1
    event_row = first_rows[event]
    further = ~starts_event & is_new
    is_open = is_new[event_row]  # A stored event can no longer change.
    counted = _is_first_of_its_kind(np.column_stack([event, time, is_new, earnings.view(np.int64)]))

    totals = _by_rule(rule, earnings[counted], np.flatnonzero(starts_event[counted]))
    changed = starts_event & is_open & (totals[event] != earnings).any(axis=1)
    source = np.array([one.source for one in origins])[origin]
    kinds = {
        "duplicate": further & ~(counted & is_open),
        "combined": further & counted & is_open,
        "after stored": further & ~is_open,
        "conflicting": further & is_open & (user != user[event_row]),
        "of another user": further & (origin == origin[event_row]) & (user != user[event_row]),
        "across sources": further & is_open & (source != source[event_row]),
    }
    found = {}
    for number in np.unique(origin[is_new]).tolist():
        own = origin == number
        found[origins[number]] = Repeats(
            packed_lines=pack_lines(line[kinds["duplicate"] & own]),
            counts=Counter({kind: int((rows & own).sum()) for kind, rows in kinds.items()}),
            packed_combined=pack_lines(line[kinds["combined"] & own]),
            totals=[Combined(line[changed & own], totals[event[changed & own]])],
        )
    return found


def _is_first_of_its_kind(rows: np.ndarray) -> np.ndarray:
    order = np.lexsort(rows.T)  # It is stable, so the first of equal rows stays first.
    is_first = np.empty(len(rows), bool)
    is_first[order] = np.append(True, (rows[order[1:]] != rows[order[:-1]]).any(axis=1))
    return is_first


def _by_rule(rule: str, earnings: np.ndarray, first_rows: np.ndarray) -> np.ndarray:
    """One row for each event, whose rows follow each other in order of time."""
    if rule == "first":
        return earnings[first_rows]
    if rule == "last":
        return earnings[np.append(first_rows[1:], len(earnings)) - 1]
    return (np.add if rule == "sum" else np.maximum).reduceat(earnings, first_rows)


def with_totals(rows: pa.Table, totals: Combined | None) -> pa.Table:
    """Checked rows of one file, with the reward and outcomes that their events have in all."""
    if totals is None or not len(totals.lines):
        return rows
    lines = rows["line"].to_numpy()
    places = np.searchsorted(totals.lines, lines).clip(max=len(totals.lines) - 1)
    has_total = totals.lines[places] == lines
    for column, key in enumerate(_earnings(rows)):
        values = np.where(has_total, totals.values[places, column], rows[key].to_numpy())
        rows = rows.set_column(rows.column_names.index(key), key, pa.array(values, from_pandas=True))
    return rows


def _earnings(rows: pa.Table) -> list[str]:
    return ["reward", *sorted(key for key in rows.column_names if key.startswith(OUTCOME))]
