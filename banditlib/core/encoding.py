"""How a log turns its input into users and feature vectors. It is fitted on the first segment and kept for life."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from banditlib.core.settings import Stored

_MOST_UNNAMED = 16


class Numeric(Stored):
    """A column of numbers, which takes one place in a vector: (value − mean) / scale."""

    name: str
    mean: float
    scale: float


class Categorical(Stored):
    """A column of text, which takes one place in a vector for each of its `categories`."""

    name: str
    categories: tuple[str, ...]


class Embedding(Stored):
    """A column of lists of numbers, which takes one place in a vector for each position: (value − its mean) / scale.

    All positions share the scale, so that distances between lists keep their proportions.
    """

    name: str
    means: tuple[float, ...]
    scale: float


Feature = Numeric | Categorical | Embedding


def places_taken(feature: Feature) -> int:
    if isinstance(feature, Embedding):
        return len(feature.means)
    return 1 if isinstance(feature, Numeric) else len(feature.categories)


class Span(NamedTuple):
    """The places of one feature in the user's vector or in the item's."""

    side: Literal["user", "item"]
    name: str
    start: int
    stop: int
    categories: tuple[str, ...] = ()


def _spans(side: Literal["user", "item"], features: Sequence[Feature], width: int) -> list[Span]:
    """The first place is the constant. Yahoo's features have numbers for names."""
    if not features:
        if width - 1 > _MOST_UNNAMED:
            return [Span(side, "all", 1, width)]
        return [Span(side, f"feature {place + 1}", place, place + 1) for place in range(1, width)]
    spans, start = [], 1
    for feature in features:
        categories = feature.categories if isinstance(feature, Categorical) else ()
        spans.append(Span(side, feature.name, start, start + places_taken(feature), categories))
        start = spans[-1].stop
    return spans


class Encoding(Stored):
    item_features: int  # The lengths of the two vectors.
    user_features: int
    centres: tuple[tuple[float, ...], ...] | None = None  # Of the user clusters, in a log without user ids.
    dialect: str | None = None  # Of a Yahoo log. The fields below are those of a table.
    item_columns: tuple[Feature, ...] = ()
    user_columns: tuple[Feature, ...] = ()
    has_candidates: bool | None = None  # A live run does not say, since each message may differ.
    whole_ids: bool | None = None  # Whether 101.0 is read as 101. A log that was begun without this keeps them apart.
    day_first: bool | None = None  # What the first segment showed of dates such as 01/02/2024.
    decimal_comma: bool | None = None  # Whether it had them.

    def spans(self) -> list[Span]:
        users = _spans("user", self.user_columns, self.user_features)
        return users + _spans("item", self.item_columns, self.item_features)
