"""Features that a candidate brings for one visit. A row has a list of each, in the order of its candidates."""

import json
import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from banditlib.compiled.jit import routine
from banditlib.compiled.vectors import padded
from banditlib.core.encoding import Embedding, Encoding, Feature, places_taken
from banditlib.core.notices import Notice
from banditlib.formats.table.coded import as_coded, codes_of, is_codable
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

# Lists of text, by the key `OFFERED + name`. The text may be coded by a dictionary, since most values recur.
Offers = Mapping[str, pa.Array]

_BETWEEN = "\x1f"  # ASCII's separator of units.


def as_offered(column: pa.Array) -> pa.Array:
    """Lists of coded text, from lists of any type or from text. What is no list becomes an empty one."""
    if pa.types.is_nested(column.type):
        lists = column
    elif matching(text := as_text(column), r"^\s*\[.*\[").any():
        lists = pa.array(map(_entries_in, text.to_pylist()), ID_LISTS)
    else:
        lists = pc.if_else(text.is_null(), None, as_id_lists(text, None).fill_null([]))
    entries = lists.flatten()
    plain = entries if is_codable(entries) else as_list_text(as_feature(entries))
    return with_entries(lists, as_coded(plain, lambda values: without(as_text(values), NULLS)))


def _entries_in(text: str | None) -> list[str | None] | None:
    with suppress(ValueError, TypeError, RecursionError):
        return None if text is None else list(map(python_text, json.loads(text)))
    return []


def joined(lists: pa.Array) -> pa.Array:
    """One text for each list, as a live message stores it."""
    entries = pc.replace_substring(lists.flatten().cast(pa.string()).fill_null(""), _BETWEEN, " ")
    return pc.binary_join(with_entries(lists, entries), _BETWEEN)


def parted(text: pa.Array) -> pa.Array:
    lists = pc.split_pattern(text, _BETWEEN)
    return with_entries(lists, as_text(lists.flatten()))


def offers_in(rows: pa.Table) -> Offers:
    return {key: rows[key].combine_chunks() for key in rows.column_names if key.startswith(OFFERED)}


def entries_of(offers: Offers) -> Columns:
    """As the features of so many rows as there are candidates."""
    return {_as_feature_key(key): lists.flatten().cast(pa.string()) for key, lists in offers.items()}


def _as_feature_key(key: str) -> str:
    return FEATURE + key.removeprefix(OFFERED)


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
    if encoding is None or not offers:
        return
    encoder, entries = Encoder.of(encoding, "candidate"), _aligned(offers, sizes)
    _, faults = encoder.read({key: coded.values for key, coded in entries.items()})
    if faults:
        _, faults = encoder.read({key: coded.spelt_out() for key, coded in entries.items()})
        row_of_entry = np.repeat(np.arange(len(sizes)), sizes)
        for fault in faults:
            rows, firsts = np.unique(row_of_entry[fault.rows], return_index=True)
            faulty = np.zeros(len(sizes), np.int64)
            faulty[rows] = np.flatnonzero(fault.rows)[firsts]
            yield Fault(np.isin(np.arange(len(sizes)), rows), fault.reason, fault.text.take(faulty))


def encode_offers(
    offers: Offers, sizes: np.ndarray, encoding: Encoding, rows: np.ndarray | None = None
) -> tuple[np.ndarray, list[Notice]]:
    """A vector for each candidate of each row: in the order of the rows' lists, or in these `rows` of the result."""
    entries = _aligned(offers, sizes)
    rows = np.arange(sizes.sum()) if rows is None else rows
    columns = max(encoding.candidate_features, width(encoding.candidate_columns) - 1)
    vectors = np.zeros((len(rows), columns), np.float32)
    first = 0
    for feature in encoding.candidate_columns:
        key = FEATURE + feature.name
        values, codes = entries[key]
        distinct = Encoder([feature]).encode_columns({key: values}, len(values), np.float32)
        _spread(distinct, codes, vectors, rows, first)
        first += places_taken(feature)

    encoder = Encoder.of(encoding, "candidate")
    has_notices = any(encoder.notices({key: coded.values for key, coded in entries.items()}))
    counted = encoder.notices({key: coded.spelt_out() for key, coded in entries.items()}) if has_notices else ()
    return vectors, list(counted)


@routine
def _spread(distinct: Any, codes: Any, vectors: Any, rows: Any, first: int) -> None:
    """The first column of `distinct` is the constant, which offers lack."""
    for entry in range(len(codes)):
        for column in range(1, distinct.shape[1]):
            vectors[rows[entry], first + column - 1] = distinct[codes[entry], column]


class _Coded(NamedTuple):
    """So that each distinct value is read once."""

    values: pa.Array  # The last is null if any entry is.
    codes: np.ndarray

    @classmethod
    def of(cls, entries: pa.Array) -> "_Coded":
        coded = entries.dictionary_encode()
        values = pa.concat_arrays([coded.dictionary, pa.nulls(min(coded.null_count, 1), pa.string())])
        return cls(values, codes_of(coded, missing=len(values) - 1))

    def spelt_out(self) -> pa.Array:
        return self.values.take(self.codes)


def _aligned(offers: Offers, sizes: np.ndarray) -> dict[str, _Coded]:
    """By the key of a feature, with a null for each candidate of a row whose list does not fit."""
    aligned = {}
    for key, lists in offers.items():
        entries, lengths = lists.flatten(), lengths_of(lists)
        if (lengths != sizes).any():
            places = np.arange(sizes.sum()) + np.repeat(offsets_of(lengths)[:-1] - offsets_of(sizes)[:-1], sizes)
            entries = entries.take(pa.array(places, mask=np.repeat(lengths != sizes, sizes)))
        aligned[_as_feature_key(key)] = _Coded.of(entries)
    return aligned
