"""The rules for a feature that is a list of tags or some text. Hashing bounds its width."""

import re
import unicodedata
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from banditlib.core.encoding import Words
from banditlib.core.notices import Code, Notice
from banditlib.formats.table.lists import as_list_text
from banditlib.formats.table.values import Fault, matching, python_text, split_ids

PLACES = 256
_TEXTS_AT_ONCE = 4_096
_TAGS = r"""^\s*(\[\s*(["'].*)?\]|\{[^:]*\})\s*$"""  # As JSON, Python and PostgreSQL write a list of text.


class WordRules:
    def __init__(self, feature: Words, first_place: int) -> None:
        from sklearn.feature_extraction import FeatureHasher  # It takes a second to import.

        self.name = feature.name
        self._hasher = FeatureHasher(feature.places, input_type="string", dtype=np.float32)
        self._places = slice(first_place, first_place + feature.places)

    def read(self, column: pa.Array) -> tuple[pa.Array, list[Fault]]:
        return as_list_text(column), []

    def notices(self, text: pa.Array) -> Iterator[Notice]:
        yield Notice(Code.MISSING_FEATURE, self.name, text.null_count)

    def write_column(self, matrix: np.ndarray, text: pa.Array) -> None:
        distinct = as_list_text(text).fill_null("").dictionary_encode()
        vectors = np.empty((len(distinct.dictionary), self._hasher.n_features), np.float32)
        for first in range(0, len(vectors), _TEXTS_AT_ONCE):
            part = slice(first, first + _TEXTS_AT_ONCE)
            vectors[part] = self._vectors(distinct.dictionary[part].to_pylist())
        matrix[:, self._places] = vectors[distinct.indices.to_numpy()]

    def write_value(self, vector: np.ndarray, value: Any) -> None:
        vector[self._places] = self._vectors([python_text(value) or ""])[0]

    def _vectors(self, texts: list[str]) -> np.ndarray:
        counts = self._hasher.transform(map(_words_in, texts)).toarray()
        return np.asarray(counts / np.sqrt(np.square(counts).sum(axis=1, keepdims=True).clip(min=1.0)))


def _words_in(text: str) -> set[str]:
    """The entries of a list are whole tags. Any other text is cut into words."""
    text = text.strip()
    is_list = text[:1] + text[-1:] in ("[]", "{}") or ("|" in text and " | " not in text)
    tags = split_ids(text, None) if is_list else None
    found = re.findall(r"\w+", _plain(text)) if tags is None else map(_plain, filter(None, tags))
    return set(found)


def _plain(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold().strip().strip('"')


def are_words(values: pa.Array, counts: np.ndarray, most_categories: int) -> bool:
    """Of a feature's distinct values. Short text is taken for categories, unless those would leave out half of it."""
    half = counts.sum() / 2
    if counts[matching(values, _TAGS)].sum() > half and matching(values, r"\pL").any():
        return True
    covered = np.sort(counts)[-most_categories:].sum()
    return bool(covered < half < counts[matching(values, r"\pL.*[ |].*\pL")].sum())
