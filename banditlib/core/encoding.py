"""How a log turns its input into users and feature vectors. It is fitted on the first segment and kept for life."""

from banditlib.core.settings import Stored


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
