"""Features as vectors: a constant 1, then numbers and their lists standardised, categories one-hot, and words hashed.

A log is encoded a column at a time, and a visitor who waits for a ranking a value at a time, because one call to
Arrow costs more than a whole visitor may. Both go through one class of rules for each kind of feature.
"""

import unicodedata
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from banditlib.core.encoding import Categorical, Embedding, Encoding, Feature, Numeric, Side, Words, places_taken
from banditlib.core.errors import BanditError
from banditlib.core.notices import Code, Notice
from banditlib.formats.records import MAX_FEATURE
from banditlib.formats.table.columns import FEATURE, is_categorical, is_words
from banditlib.formats.table.embeddings import (
    MAX_LIST_LENGTH,
    EmbeddingRules,
    fit_embedding,
    not_numbers_error,
    unscaled_embedding,
)
from banditlib.formats.table.ids import NULLS, whole_id, without
from banditlib.formats.table.lists import as_list_text, holds_lists, mostly_lists
from banditlib.formats.table.number_marks import unmarked
from banditlib.formats.table.settings import TableSettings
from banditlib.formats.table.values import (
    EXACT_FLOATS,
    MAX_RAW_FEATURE,
    Fault,
    as_numbers,
    as_text,
    lacks_number,
    matching,
    python_text,
    refuse_faults,
)
from banditlib.formats.table.words import PLACES, WordRules, are_words

# Of the constant and all numbers and categories. Most policies keep a square matrix of this side for each user or item.
MAX_WIDTH = 1_024
MAX_TOTAL_WIDTH = MAX_WIDTH + 2 * MAX_LIST_LENGTH

Columns = Mapping[str, pa.Array]  # As `as_feature` gives them, by the key `FEATURE + name`.

_NO_PLACE = -1
_FAR = 8.0  # Standard deviations.
# A column of "12%" or "1,234" must be refused as bad numbers, not quietly learnt as categories.
_LIKE_A_NUMBER = r"^[-+−($€£¥\s]*\d[\d.,'’\s\x{a0}\x{202f}]*[-)%$€£¥\s\x{a0}]*$"
_LIST_OR_OBJECT = r"^[\[{].*[\]}]$"


class Encoder:
    """Makes vectors of fitted features. A missing value leaves zeros, which stand for the mean or for no category."""

    def __init__(self, features: Sequence[Feature], least_width: int = 1, is_lenient: bool = False) -> None:
        """If it `is_lenient`, a value with a fault counts as missing."""
        self._is_lenient = is_lenient
        self._rules: list[_NumericRules | _CategoricalRules | EmbeddingRules | WordRules] = []
        place = 1  # After the constant.
        for feature in features:
            if isinstance(feature, Numeric):
                self._rules.append(_NumericRules(feature, place))
            elif isinstance(feature, Embedding):
                self._rules.append(EmbeddingRules(feature, place))
            elif isinstance(feature, Words):
                self._rules.append(WordRules(feature, place))
            else:
                self._rules.append(_CategoricalRules(feature, place))
            place += places_taken(feature)
        self._all_missing = np.eye(1, max(place, least_width), dtype=np.float32)[0]

    @classmethod
    def of(cls, encoding: Encoding, side: Side) -> "Encoder":
        """An encoding that is yet to settle may have mistaken a feature's kind, so it refuses no value."""
        with_constant = encoding.width_of(side) + (side == "candidate")
        return cls(encoding.columns_of(side), with_constant, side != "item" and encoding.refit_after is not None)

    def read(self, given: Columns) -> tuple[dict[str, pa.Array], list[Fault]]:
        """The columns in the one type that each feature has, and the faults that some row has."""
        columns = {}
        faults = []
        for rules in self._rules:
            key = FEATURE + rules.name
            columns[key], own_faults = rules.read(given[key])
            faults += own_faults
        return columns, [] if self._is_lenient else faults

    def notices(self, columns: Columns) -> Iterator[Notice]:
        """What is odd about rows that were read without faults."""
        for rules in self._rules:
            for notice in rules.notices(columns[FEATURE + rules.name]):
                if notice.events:
                    yield notice

    def encode_columns(self, columns: Columns, count: int, dtype: type) -> np.ndarray:
        """A vector for each of `count` rows that were read without faults."""
        matrix: np.ndarray = np.zeros((count, len(self._all_missing)), dtype)
        matrix[:, 0] = 1.0
        for rules in self._rules:
            rules.write_column(matrix, columns[FEATURE + rules.name])
        return matrix

    def take_missed(self) -> list[str]:
        """Those for which `encode_values` has met a value that is far off or no category, since the last call."""
        missed = [
            rules for rules in self._rules if isinstance(rules, _NumericRules | _CategoricalRules) and rules.has_missed
        ]
        for rules in missed:
            rules.has_missed = False
        return [rules.name for rules in missed]

    def encode_values(self, values: Mapping[str, Any]) -> np.ndarray:
        """The context of a row with these Python values, one for each feature's name. A fault is an error."""
        vector = self._all_missing.copy()
        for rules in self._rules:
            value = values[rules.name]
            try:
                if value is not None:
                    rules.write_value(vector, value)
            except BanditError:
                if not self._is_lenient:
                    raise
        return vector


class _NumericRules:
    def __init__(self, feature: Numeric, place: int) -> None:
        self.name = feature.name
        self._mean = feature.mean
        self._scale = feature.scale
        self._place = place
        self.has_missed = False  # Whether `write_value` has met a value that is far off.

    # These two take one number or an array of them.
    def _standardised(self, numbers: Any) -> Any:
        return (numbers - self._mean) / self._scale

    def _too_large(self, numbers: Any) -> Any:
        far_from_mean = abs(numbers - self._mean) > MAX_FEATURE * self._scale
        return far_from_mean | (abs(numbers) > MAX_RAW_FEATURE)

    def read(self, column: pa.Array) -> tuple[pa.Array, list[Fault]]:
        text = as_list_text(column)
        return text, list(self._faults(text))

    def _faults(self, text: pa.Array) -> Iterator[Fault]:
        numbers = as_numbers(text)
        unreadable = np.isnan(numbers)
        if unreadable.any():
            unreadable &= ~lacks_number(text)
        if unreadable.any():
            advice = "no units or thousands marks; see table.decimal and table.categorical"
            yield Fault(unreadable, f"the feature '{self.name}' is not a number ({advice})", text)
        too_large = self._too_large(numbers)
        if too_large.any():
            yield Fault(too_large, f"the feature '{self.name}' is too large", text)

    def notices(self, text: pa.Array) -> Iterator[Notice]:
        numbers = as_numbers(as_list_text(text))
        yield Notice(Code.MISSING_FEATURE, self.name, int(np.isnan(numbers).sum()))
        yield Notice(Code.FAR_FEATURE, self.name, int((np.abs(numbers - self._mean) > _FAR * self._scale).sum()))

    def write_column(self, matrix: np.ndarray, text: pa.Array) -> None:
        numbers = as_numbers(as_list_text(text))
        matrix[:, self._place] = np.where(self._too_large(numbers), 0.0, np.nan_to_num(self._standardised(numbers)))

    def write_value(self, vector: np.ndarray, value: Any) -> None:
        is_plain_number = type(value) in (int, float) and abs(value) < EXACT_FLOATS
        if is_plain_number and not self._too_large(value):
            vector[self._place] = self._standardised(value + 0.0)  # As in `as_numbers`, the sum drops a -0.
            self.has_missed |= abs(value - self._mean) > _FAR * self._scale
            return
        # Anything else is rare enough to be read, or refused, as a column of one row.
        text = unmarked(without(as_text(pa.array([python_text(value)], pa.string())), NULLS))
        refuse_faults(self._faults(text))
        self.write_column(vector[np.newaxis], text)


class _CategoricalRules:
    def __init__(self, feature: Categorical, first_place: int) -> None:
        self.name = feature.name
        self.has_missed = False  # Whether `write_value` has met a value that is no category.
        self._places = {category: place for place, category in enumerate(feature.categories, first_place)}
        forms = list(map(_loose_form, feature.categories))
        counts = Counter(forms)
        self._loose_places = {form: place for place, form in enumerate(forms, first_place) if counts[form] == 1}

    def _place_of(self, value: Any) -> int:
        if type(value) is str and value in self._places:
            return self._places[value]
        category = category_form(python_text(value) or "")
        for spelling in (category, whole_id(category)):
            if spelling in self._places:
                return self._places[spelling]
        return self._loose_places.get(_loose_form(category), _NO_PLACE)

    def _places_of(self, text: pa.Array) -> np.ndarray:
        distinct = as_list_text(text).dictionary_encode(null_encoding="encode")
        places = [self._place_of(value) for value in distinct.dictionary.to_pylist()]
        return np.array(places, np.int32).take(distinct.indices.to_numpy())

    def read(self, column: pa.Array) -> tuple[pa.Array, list[Fault]]:
        return as_list_text(column), []  # Any text can be a category.

    def notices(self, text: pa.Array) -> Iterator[Notice]:
        places = self._places_of(text)
        unplaced = int((places == _NO_PLACE).sum())
        yield Notice(Code.MISSING_FEATURE, self.name, text.null_count)
        yield Notice(Code.RARE_CATEGORY, self.name, unplaced - text.null_count)

        # Alike categories may be slips of typing or true codes, such as "m" and "M", so they are not merged.
        first_spellings: dict[str, str] = {}
        for category, place in self._places.items():
            first = first_spellings.setdefault(category.casefold().rstrip("."), category)
            if first != category:
                count = int((places == place).sum())
                yield Notice.of(Code.ALIKE_CATEGORIES, self.name, count, first=first, second=category)

    def write_column(self, matrix: np.ndarray, text: pa.Array) -> None:
        places = self._places_of(text)
        rows = np.flatnonzero(places != _NO_PLACE)
        matrix[rows, places[rows]] = 1.0

    def write_value(self, vector: np.ndarray, value: Any) -> None:
        place = self._place_of(value)
        if place != _NO_PLACE:
            vector[place] = 1.0
        else:
            self.has_missed = True


def category_form(text: str) -> str:
    """Texts that read the same are one category, whatever their spacing or Unicode form. "" is no category."""
    return " ".join(unicodedata.normalize("NFKC", text).split())


def _loose_form(category: str) -> str:
    """A value that is no category stands for the only one that it is like, as ios for iOS, and True for t."""
    folded = category.casefold()
    return {"true": "t", "false": "f"}.get(folded, folded)


def width(features: Sequence[Feature]) -> int:
    """The length of a vector of these features, with its constant."""
    return 1 + sum(places_taken(feature) for feature in features)


def fit_features(
    columns: Columns, settings: TableSettings, list_lengths: Mapping[str, int] | None = None
) -> tuple[Feature, ...]:
    """A feature is numeric or a list if most of its values are, unless the settings call it categorical.

    `list_lengths` are those that a survey found, by key. They serve a feature that has no value in these rows.
    """
    keys = [key for key in columns if key.startswith(FEATURE)]
    features = tuple(_fit(key, columns[key], settings, (list_lengths or {}).get(key)) for key in keys)
    check_widths_of(features)
    return features


def check_widths_of(features: Sequence[Feature]) -> None:
    others = [feature for feature in features if not isinstance(feature, Embedding | Words)]
    _check_width(others, MAX_WIDTH, "name fewer, or lower table.max_categories")
    _check_width(features, MAX_TOTAL_WIDTH, "name fewer, or shorten the lists")


def _check_width(features: Sequence[Feature], limit: int, advice: str) -> None:
    if width(features) > limit:
        names = ", ".join(feature.name for feature in features[:10])
        taken = width(features)
        raise BanditError(f"the features {names} take {taken:,} columns, over the limit of {limit:,}; {advice}")


def _fit(key: str, column: pa.Array, settings: TableSettings, list_length: int | None) -> Feature:
    name = key.removeprefix(FEATURE)
    if is_words(key, settings) or (not is_categorical(key, settings) and _holds_words(column, settings)):
        return Words(name=name, places=PLACES)
    if not is_categorical(key, settings):
        if mostly_lists([column]):
            return fit_embedding(name, column)
        if list_length and (holds_lists(column) or lacks_number(column).all()):
            return unscaled_embedding(name, list_length)
    return _fit_text(key, as_list_text(column), settings)


def _holds_words(column: pa.Array, settings: TableSettings) -> bool:
    if holds_lists(column):
        return False
    tally = pc.value_counts(column.drop_null())
    return are_words(tally.field("values"), tally.field("counts").to_numpy(), settings.max_categories)


def _fit_text(key: str, text: pa.Array, settings: TableSettings) -> Feature:
    name = key.removeprefix(FEATURE)
    # Each distinct value is judged once, since Arrow is slow to find that text is not a number.
    tally = pc.value_counts(text.drop_null())
    values = tally.field("values")
    counts = tally.field("counts").to_numpy()
    if not is_categorical(key, settings):
        half_of_given = counts[~lacks_number(values)].sum() / 2
        if counts[matching(values, _LIST_OR_OBJECT)].sum() > half_of_given:
            raise not_numbers_error(name)
        like_a_number = np.isfinite(as_numbers(values)) | matching(values, _LIKE_A_NUMBER)
        is_letter = matching(values, "(?i)^[tf]$")
        if (~is_letter & ~lacks_number(values)).any():  # As among f and m.
            like_a_number &= ~is_letter
        if counts[like_a_number].sum() > half_of_given:
            return _fit_numeric(name, as_numbers(text))
    return _fit_categorical(name, values.to_pylist(), counts.tolist(), settings.max_categories)


def _fit_numeric(name: str, numbers: np.ndarray) -> Numeric:
    usable = numbers[np.abs(numbers) <= MAX_RAW_FEATURE]
    if not len(usable):
        return Numeric(name=name, mean=0.0, scale=1.0)
    if usable.min() == usable.max():  # Rounding could give a constant a tiny spread.
        return Numeric(name=name, mean=float(usable[0]), scale=1.0)
    return Numeric(name=name, mean=float(usable.mean()), scale=float(usable.std()) or 1.0)


def _fit_categorical(name: str, values: list[str], counts: list[int], limit: int) -> Categorical:
    totals: Counter[str] = Counter()
    for value, count in zip(values, counts, strict=True):
        totals[whole_id(category_form(value))] += count
    del totals[""]
    commonest_first = sorted(totals, key=lambda category: (-totals[category], category))
    return Categorical(name=name, categories=tuple(sorted(commonest_first[:limit])))
