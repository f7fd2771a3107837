"""Visitors' features, encoded as the run encoded those in its log."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from banditlib.core.encoding import Embedding, Encoding
from banditlib.core.errors import BanditError
from banditlib.formats.clusters import by_feature, nearest_centre
from banditlib.formats.records import MAX_FEATURE
from banditlib.formats.table.columns import FEATURE, fold
from banditlib.formats.table.features import Encoder
from banditlib.formats.table.lists import as_feature, plain_numbers
from banditlib.formats.table.values import python_text, refuse_faults
from banditlib.store.arrays import to_matrix

# The context that a policy sees, and the fields from which a reader of the decision's record rebuilds it.
Encoded = tuple[np.ndarray, dict[str, Any]]


NO_OFFERS = np.zeros((0, 0), np.float32)


class Features(ABC):
    names: list[str]  # The columns that hold them.

    def __init__(self, encoding: Encoding) -> None:
        self.centres = np.array(encoding.centres, np.float64) if encoding.centres else None
        self._coordinates = None if self.centres is None else by_feature(self.centres)
        self.candidate_names = [feature.name for feature in encoding.candidate_columns]
        self._of_candidates = Encoder.of(encoding, "candidate")

    @staticmethod
    def of(encoding: Encoding) -> "Features":
        return _Listed(encoding) if encoding.dialect else _Named(encoding)

    @property
    def typical(self) -> np.ndarray:
        """The context of a visitor of whom nothing is known."""
        return self.encode(None)[0] if self.centres is None else self.centres.mean(axis=0).astype(np.float32)

    @abstractmethod
    def encode(self, features: Any, user_id: str | None = None) -> Encoded:
        """One visitor's features, which may be None."""

    @abstractmethod
    def in_record(self, record: Mapping[str, Any]) -> Any:
        """The features that a decision's record holds, as `encode` takes them."""

    @abstractmethod
    def encode_rows(self, columns: Sequence[pa.Array], count: int) -> np.ndarray:
        """The contexts of `count` rows, from one column for each of `names`."""

    def encode_candidates(self, given: Mapping[str, Sequence[Any]], count: int) -> Encoded:
        """From a list for each name. The offers have a row for each of `count` candidates."""
        spellings = {fold(name): name for name in self.candidate_names}
        lists = {spellings.get(fold(name), name): list(map(_entry_for_json, own)) for name, own in given.items()}
        if not self.candidate_names:
            return NO_OFFERS, lists
        columns = [lists.get(name, [None] * count) for name in self.candidate_names]
        rows = (dict(zip(self.candidate_names, values, strict=True)) for values in zip(*columns, strict=True))
        return np.array([self._of_candidates.encode_values(row)[1:] for row in rows]), lists

    def take_missed(self) -> list[str]:
        """Those that have been given a value which is far off or none of their categories, since the last call."""
        return self._of_candidates.take_missed()

    def cluster(self, context: np.ndarray) -> str:
        assert self._coordinates is not None
        return str(nearest_centre(context, self._coordinates))


class _Listed(Features):
    """Yahoo's: a list of numbers, used as they are."""

    def __init__(self, encoding: Encoding) -> None:
        super().__init__(encoding)
        self.names = ["context"]
        self._width = encoding.user_features
        self._centres_by_id = {str(number): centre for number, centre in enumerate(encoding.centres or ())}
        self._zeros = (0.0,) * self._width

    def encode(self, features: Any, user_id: str | None = None) -> Encoded:
        if features is None:
            # A cluster's centre stands in for the features of its members.
            values = list(self._centres_by_id.get(user_id or "", self._zeros))
        else:
            values = _as_floats(features)
            if len(values) != self._width or math.isnan(sum(values)) or max(map(abs, values)) > MAX_FEATURE:
                raise self._refusal(f", not {features!r:.80}")
        return np.array(values, np.float32), {"context": values}

    def in_record(self, record: Mapping[str, Any]) -> Any:
        return record.get("context")

    def encode_rows(self, columns: Sequence[pa.Array], count: int) -> np.ndarray:
        refusal = self._refusal(" in the column 'context'")
        try:
            lists = columns[0].cast(pa.list_(pa.float64()))
        except pa.ArrowException:
            raise refusal from None
        lengths = lists.value_lengths().fill_null(0).to_numpy()
        if (lengths != self._width).any() or lists.flatten().null_count:
            raise refusal
        contexts = to_matrix(pa.chunked_array([lists]))
        if not (np.abs(contexts) <= MAX_FEATURE).all():  # Which also refuses NaN.
            raise refusal
        return contexts.astype(np.float32)

    def _refusal(self, end: str) -> BanditError:
        return BanditError(f"this run's features are a list of {self._width} numbers within ±{MAX_FEATURE:g}{end}")


class _Named(Features):
    """The `table` format's: values by column name."""

    def __init__(self, encoding: Encoding) -> None:
        super().__init__(encoding)
        self.names = [feature.name for feature in encoding.user_columns]
        self._encoder = Encoder.of(encoding, "user")
        self._missing = dict.fromkeys(self.names)
        self._lists = {feature.name for feature in encoding.user_columns if isinstance(feature, Embedding)}

    def encode(self, features: Any, user_id: str | None = None) -> Encoded:
        if features is None:
            values = self._missing.copy()
        elif type(features) is dict or isinstance(features, Mapping):  # The first test is the quicker.
            values = {str(name): value for name, value in features.items()}
            if not values.keys() >= self._missing.keys():
                values = self._complete(values)
        else:
            raise BanditError(f"features must be a dict with the keys {self.names}, not {features!r:.80}")
        arrays = {}
        for name, value in values.items():
            numbers = plain_numbers(value) if name in self._lists else None
            if numbers is None:
                values[name] = _for_json(value)
            else:
                arrays[name] = numbers
                values[name] = numbers.tolist()  # Finite, or else the encoder refuses it.
        return self._encoder.encode_values(values | arrays), values

    def in_record(self, record: Mapping[str, Any]) -> Any:
        return {name: record.get(name) for name in self.names}

    def encode_rows(self, columns: Sequence[pa.Array], count: int) -> np.ndarray:
        given = {}
        for name, column in zip(self.names, columns, strict=True):
            try:
                given[FEATURE + name] = as_feature(column)
            except pa.ArrowException:
                raise BanditError(f"cannot read the feature '{name}' from a column of type {column.type}") from None
        read, faults = self._encoder.read(given)
        refuse_faults(faults)
        return self._encoder.encode_columns(read, count, np.float32)

    def take_missed(self) -> list[str]:
        return super().take_missed() + self._encoder.take_missed()

    def _complete(self, values: dict[str, Any]) -> dict[str, Any]:
        """Spell the names as the run does, and add those that are absent."""
        spellings = {fold(name): name for name in self.names}
        values = {spellings.get(fold(name), name): value for name, value in values.items()}
        absent = self._missing.keys() - values.keys()
        unknown = values.keys() - self._missing.keys()
        if absent and unknown:
            raise BanditError(
                f"features has '{min(unknown)}', which the run does not use, and lacks '{min(absent)}'; "
                "correct the name, or give None for a value that is missing"
            )
        return self._missing | values


def _as_floats(features: Any) -> list[float]:
    """Empty unless `features` is a sequence of numbers."""
    if isinstance(features, str | bytes | Mapping):
        return []
    try:
        return list(map(float, features))
    except (TypeError, ValueError, OverflowError):
        return []


def _entry_for_json(value: Any) -> Any:
    if isinstance(value, list | tuple | np.ndarray):
        return list(map(_for_json, value))
    return _for_json(value)


def _for_json(value: Any) -> Any:
    """The value itself if JSON can hold it, or else the text that a log would have for it."""
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or type(value) in (str, int, bool):
        return value
    if type(value) is float and math.isfinite(value):
        return value
    if isinstance(value, set | frozenset):
        value = sorted(map(str, value))
    return python_text(value)
