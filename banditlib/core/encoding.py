"""How a log turns its input into users and feature vectors. It holds until a segment brings another."""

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


class Words(Stored):
    """A column of tags or of text. Each tag or word is hashed to one of the `places`. A row has a length of 1."""

    name: str
    places: int


Feature = Numeric | Categorical | Embedding | Words
Centres = tuple[tuple[float, ...], ...]
Side = Literal["user", "item", "candidate"]


def unfitted(name: str) -> Feature:
    """A feature that has had no value yet. It takes no place."""
    return Categorical(name=name, categories=())


def places_taken(feature: Feature) -> int:
    if isinstance(feature, Embedding):
        return len(feature.means)
    if isinstance(feature, Words):
        return feature.places
    return 1 if isinstance(feature, Numeric) else len(feature.categories)


class Span(NamedTuple):
    """The places of one feature in the vector of its side."""

    side: Side
    name: str
    start: int
    stop: int
    categories: tuple[str, ...] = ()


def spans_of(side: Side, features: Sequence[Feature], width: int) -> list[Span]:
    """The first place is the constant, which candidates lack. Yahoo's features have numbers for names."""
    if not features:
        if width - 1 > _MOST_UNNAMED:
            return [Span(side, "all", 1, width)]
        return [Span(side, f"feature {place + 1}", place, place + 1) for place in range(1, width)]
    spans, start = [], int(side != "candidate")
    for feature in features:
        categories = feature.categories if isinstance(feature, Categorical) else ()
        spans.append(Span(side, feature.name, start, start + places_taken(feature), categories))
        start = spans[-1].stop
    return spans


class Encoding(Stored):
    item_features: int  # The lengths of the two vectors.
    user_features: int
    centres: Centres | None = None  # Of the user clusters, in a log without user ids.
    dialect: str | None = None  # Of a Yahoo log. The fields below are those of a table.
    item_columns: tuple[Feature, ...] = ()
    user_columns: tuple[Feature, ...] = ()
    has_candidates: bool | None = None  # A live run does not say, since each message may differ.
    whole_ids: bool | None = None  # Whether 101.0 is read as 101. A log that was begun without this keeps them apart.
    day_first: bool | None = None  # What the first segment showed of dates such as 01/02/2024.
    decimal_comma: bool | None = None  # Whether it had them.
    candidate_features: int = 0
    candidate_columns: tuple[Feature, ...] = ()
    refit_after: int | None = None  # After so many more events it is fitted again. None once it has settled.
    listed_items: int | None = None  # How many items the `item_columns` were fitted on.

    def columns_of(self, side: Side) -> tuple[Feature, ...]:
        return {"user": self.user_columns, "item": self.item_columns, "candidate": self.candidate_columns}[side]

    def width_of(self, side: Side) -> int:
        """It may have spare places after those of its features."""
        return {"user": self.user_features, "item": self.item_features, "candidate": self.candidate_features}[side]

    def unfitted_names(self) -> list[str]:
        """Of users' and candidates' features."""
        return [one.name for one in (*self.user_columns, *self.candidate_columns) if not places_taken(one)]

    def spans(self) -> list[Span]:
        sides: tuple[Side, ...] = ("user", "item", "candidate")
        return [span for side in sides for span in spans_of(side, self.columns_of(side), self.width_of(side))]
