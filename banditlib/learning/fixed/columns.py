"""Fixed policies that a kept column gives: as a choice, a probability, or a score for each candidate."""

import ast
import json
import math
import re
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from banditlib.core.events import Events
from banditlib.core.extras import KEPT, LISTED, no_values
from banditlib.core.notices import Flaw
from banditlib.formats.pools import places_in_pools
from banditlib.formats.table.ids import whole_id
from banditlib.formats.table.kept import plain_values
from banditlib.formats.table.lists import entry_numbers
from banditlib.formats.table.values import (
    as_mask,
    as_numbers,
    lacks_number,
    lengths_of,
    matching,
    offsets_of,
    with_entries,
)
from banditlib.learning.fixed.given import Given, by_scores
from banditlib.learning.loop import NO_CHOICE

_PROBABILITY_SLACK = 1e-6  # A sum of float32 may come out this far above 1.
_BY_ITEM = r"^\s*\{.*:"  # As in {"shoes": 0.3, "hat": 0.1}.
_NUMPY_VALUE = re.compile(r"np\.\w+\(([^()]*)\)")
_INFINITY = re.compile(r"(:\s*-?)inf(?=\s*[,}])")
_NUMPY_WRAPPING = r"np\.\w+\(|array\(|, *dtype=\w+|\)"


def kept_column(events: Events, name: str) -> pa.DictionaryArray:
    return events.extras[KEPT + name] if KEPT + name in events.extras else no_values(len(events))


def by_choice(name: str, events: Events, slots: np.ndarray) -> Given:
    column = kept_column(events, name)
    ids = plain_values(column.dictionary)
    codes = column.indices.to_numpy()

    # Pools are sorted by id, so they can be searched once the items are numbered in that order.
    in_order = events.item_ids.sort()
    numbers = pc.index_in(events.item_ids, in_order).to_numpy()
    chosen = pc.coalesce(pc.index_in(column.dictionary, in_order), pc.index_in(ids, in_order)).fill_null(-1).to_numpy()
    places = places_in_pools(events.pool_offsets, numbers.take(events.pool_items), events.pool, chosen.take(codes))

    flaws = np.zeros(len(events), np.int8)
    unplaced = np.flatnonzero(places < 0)
    flaws[unplaced] = np.where(as_mask(ids.is_null())[codes[unplaced]], Flaw.MISSING, Flaw.OUTSIDE_POOL)
    return Given((places == events.shown).astype(np.float64), places, flaws)


def by_probability(name: str, events: Events, slots: np.ndarray) -> Given:
    column = kept_column(events, name)
    numbers = as_numbers(pc.replace_substring(column.dictionary, ",", "."))  # No probability has a thousands mark.
    flaws = np.zeros(len(numbers), np.int8)
    unusable = ~((numbers >= 0) & (numbers <= 1 + _PROBABILITY_SLACK))
    if unusable.any():
        flaws[unusable] = np.where(lacks_number(column.dictionary.filter(unusable)), Flaw.MISSING, Flaw.NO_PROBABILITY)
    chances = np.where(unusable, 0.0, np.minimum(numbers, 1.0))
    codes = column.indices.to_numpy()
    return Given(chances[codes], np.full(len(events), NO_CHOICE, np.int32), flaws[codes])


def by_score_column(name: str, separator: str | None, has_candidates: bool, events: Events, slots: np.ndarray) -> Given:
    """A list has its scores in the order of its row's candidates. An object has them by item id."""
    column = kept_column(events, name)
    codes = column.indices.to_numpy()
    sizes = np.diff(events.pool_offsets)[events.pool]
    offsets = offsets_of(sizes)
    is_object = matching(column.dictionary, _BY_ITEM)
    lists = number_lists(pc.if_else(is_object, "", column.dictionary), separator).take(codes)

    listed = events.extras.get(LISTED)
    has_order = sizes == (1 if listed is None else lengths_of(listed))
    fits = (lengths_of(lists) == sizes) & has_order
    scores = np.full(offsets[-1], np.nan)
    places = 0 if listed is None else listed.filter(fits).flatten().to_numpy()
    scores[np.repeat(offsets[:-1][fits], sizes[fits]) + places] = as_floats(lists.filter(fits).flatten())

    prefers_another = _fill_by_item(scores, offsets, events, column, np.flatnonzero(is_object[codes]), slots)

    given = by_scores(offsets, scores, events.shown, slots)
    if not has_candidates:  # Nothing says that the item could not have been chosen.
        outside = prefers_another & (given.flaw != Flaw.NOT_A_NUMBER)
        given.chance[outside], given.choice[outside], given.flaw[outside] = 0.0, NO_CHOICE, Flaw.OUTSIDE_POOL
    given.flaw[~fits & ~is_object[codes]] = Flaw.WRONG_LENGTH  # These and the missing ones have only NaN for scores.
    given.flaw[lacks_number(column.dictionary)[codes]] = Flaw.MISSING
    return given


def has_scores_by_item(column: pa.DictionaryArray) -> bool:
    return bool(matching(column.dictionary, _BY_ITEM).any())


def number_lists(text: pa.Array, separator: str | None = None) -> pa.Array:
    """Lists of float64, with null for an entry that is no number."""
    if matching(text, r"\(").any():
        text = pc.replace_substring_regex(text, _NUMPY_WRAPPING, "")
    marks = [mark for mark in (separator, "|", ";") if mark and mark != ","]
    has_decimal_commas = np.zeros(len(text), bool)
    for mark in marks:
        has_decimal_commas |= as_mask(pc.match_substring(text, mark))
    if has_decimal_commas.any():
        text = pc.if_else(has_decimal_commas, pc.replace_substring(text, ",", "."), text)
        for mark in marks:
            text = pc.replace_substring(text, mark, " ")
    text = pc.ascii_trim(pc.replace_substring(text, ",", " "), "[](){} \t\r\n")
    lists = pc.ascii_split_whitespace(pc.if_else(pc.equal(text, ""), None, text))
    return with_entries(lists, entry_numbers(lists.flatten()))


def as_floats(numbers: pa.Array) -> np.ndarray:
    return np.asarray(numbers.to_numpy(zero_copy_only=False), np.float64)


def _fill_by_item(
    scores: np.ndarray,
    offsets: np.ndarray,
    events: Events,
    column: pa.DictionaryArray,
    rows: np.ndarray,
    slots: np.ndarray,
) -> np.ndarray:
    """A candidate that its object lacks keeps its NaN. Return on which events another item would take the slot."""
    prefers_another = np.zeros(len(events), bool)
    item_ids = events.item_ids.to_pylist() if len(rows) else []
    for row, text in zip(rows.tolist(), column.take(rows).to_pylist(), strict=True):
        by_item = _parsed_object(text)
        first, stop = events.pool_offsets[events.pool[row] :][:2]
        own = [by_item.pop(item_ids[item], math.nan) for item in events.pool_items[first:stop].tolist()]
        scores[offsets[row] : offsets[row + 1]] = own
        if by_item:
            prefers_another[row] = max(by_item.values()) > sorted(own, reverse=True)[min(slots[row], len(own) - 1)]
    return prefers_another


def _parsed_object(text: str) -> dict[str, float]:
    """As JSON or Python writes it, without the values that are no numbers. It is empty if it cannot be read."""
    plain = _INFINITY.sub(r"\g<1>1e999", _NUMPY_VALUE.sub(r"\1", text.strip()))
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, AttributeError, OverflowError):
            entries = parse(plain).items()
            return {whole_id(str(key)): float(value) for key, value in entries if isinstance(value, int | float)}
    return {}
