"""Features that a candidate brings for one visit. A row has a list of each, in the order of its candidates."""

import json
import math
from collections.abc import Iterator, Mapping
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from banditlib.compiled.vectors import padded
from banditlib.core.encoding import Embedding, Encoding, Feature
from banditlib.core.notices import Notice
from banditlib.formats.table.columns import FEATURE, OFFERED
from banditlib.formats.table.features import Columns, Encoder, fit_features, width
from banditlib.formats.table.ids import NULLS, without
from banditlib.formats.table.lists import as_feature, as_list_text
from banditlib.formats.table.settings import TableSettings
from banditlib.formats.table.values import (
    ID_LISTS,
    Fault,
    as_id_lists,
    as_mask,
    as_text,
    lengths_of,
    matching,
    offsets_of,
    python_text,
    with_entries,
)

Offers = Mapping[str, pa.Array]  # Lists of text, by the key `OFFERED + name`.

_BETWEEN = "\x1f"  # ASCII's separator of units.


def as_offered(column: pa.Array) -> pa.Array:
    """Lists of text, from lists of any type or from text. What is no list becomes an empty one."""
    if pa.types.is_nested(column.type):
        lists = with_entries(column, as_list_text(as_feature(column.flatten())))
    elif matching(text := as_text(column), r"^\s*\[.*\[").any():
        lists = pa.array(map(_entries_in, text.to_pylist()), ID_LISTS)
    else:
        lists = pc.if_else(text.is_null(), None, as_id_lists(text, None).fill_null([]))
    return with_entries(lists, without(lists.flatten(), NULLS))


def _entries_in(text: str | None) -> list[str | None] | None:
    with suppress(ValueError, TypeError, RecursionError):
        return None if text is None else list(map(python_text, json.loads(text)))
    return []


def joined(lists: pa.Array) -> pa.Array:
    """One text for each list, as a live message stores it."""
    entries = pc.replace_substring(lists.flatten().fill_null(""), _BETWEEN, " ")
    return pc.binary_join(with_entries(lists, entries), _BETWEEN)


def parted(text: pa.Array) -> pa.Array:
    lists = pc.split_pattern(text, _BETWEEN)
    return with_entries(lists, as_text(lists.flatten()))


def offers_in(rows: pa.Table) -> Offers:
    return {key: rows[key].combine_chunks() for key in rows.column_names if key.startswith(OFFERED)}


def entries_of(offers: Offers) -> Columns:
    """As the features of so many rows as there are candidates."""
    return {FEATURE + key.removeprefix(OFFERED): lists.flatten() for key, lists in offers.items()}


def fit_offers(entries: Columns, settings: TableSettings) -> tuple[Feature, ...]:
    """A list of numbers gets a length of about 1, as each other feature has."""
    return tuple(
        one.model_copy(update={"scale": one.scale * math.sqrt(len(one.means))}) if isinstance(one, Embedding) else one
        for one in fit_features(entries, settings)
    )


def offer_width(features: tuple[Feature, ...]) -> int:
    return padded(width(features) - 1)


def offer_faults(offers: Offers, sizes: np.ndarray, encoding: Encoding | None) -> Iterator[Fault]:
    """`sizes` are those of the rows' pools. A row without a list has no value for any candidate."""
    for key, lists in offers.items():
        misfits = as_mask(lists.is_valid()) & (lengths_of(lists) != sizes)
        name = key.removeprefix(OFFERED)
        yield Fault(misfits, f"the feature '{name}' is not a list with a value for each candidate", lists)
    if encoding is not None and offers:
        _, faults = Encoder.of(encoding, "candidate").read(_aligned(offers, sizes))
        row_of_entry = np.repeat(np.arange(len(sizes)), sizes)
        for fault in faults:
            rows, firsts = np.unique(row_of_entry[fault.rows], return_index=True)
            entries = np.zeros(len(sizes), np.int64)
            entries[rows] = np.flatnonzero(fault.rows)[firsts]
            yield Fault(np.isin(np.arange(len(sizes)), rows), fault.reason, fault.text.take(entries))


def encode_offers(offers: Offers, sizes: np.ndarray, encoding: Encoding) -> tuple[np.ndarray, list[Notice]]:
    """A vector for each candidate of each row, in the order of the rows' lists."""
    encoder, entries = Encoder.of(encoding, "candidate"), _aligned(offers, sizes)
    return encoder.encode_columns(entries, int(sizes.sum()), np.float32)[:, 1:], list(encoder.notices(entries))


def _aligned(offers: Offers, sizes: np.ndarray) -> Columns:
    """With a null for each candidate of a row whose list does not fit."""
    aligned = {}
    for (key, entries), lists in zip(entries_of(offers).items(), offers.values(), strict=True):
        lengths = lengths_of(lists)
        aligned[key] = entries
        if (lengths != sizes).any():
            places = np.arange(sizes.sum()) + np.repeat(offsets_of(lengths)[:-1] - offsets_of(sizes)[:-1], sizes)
            aligned[key] = entries.take(pa.array(places, mask=np.repeat(lengths != sizes, sizes)))
    return aligned
