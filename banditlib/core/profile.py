"""The kept columns and positions of a log, by which a run divides its sums."""

from collections.abc import Iterable
from typing import Literal, NamedTuple, Self

from pydantic import Field

from banditlib.core.settings import Stored

MAX_TRACKED_VALUES = 256  # Of one kept column.
LAST_POSITION = 50  # Later positions are measured together with this one.

# What a column is given to a model as. "words" are a text file's, in which NULL or NA is no value.
Kind = Literal["text", "words", "whole", "number", "float32", "truth", "list", "date", "time", "UTC time", "unknown"]

MISSING_SLICE = "(missing)"
OTHER_SLICE = "(other)"

# What an event adds to each of these sums is multiplied with what the other rows of its page add.
PAGE_TERMS = (
    *("events", "logged_reward", "match_weight", "match_weight_reward"),
    *("weight", "weight_reward", "kept_weight", "kept_weight_reward", "robust"),
)


class Attention(Stored):
    """How much one position is seen, as a share of how much the first is."""

    position: int
    seen: float | None  # These three are None where the log cannot tell.
    low: float | None
    high: float | None
    assumed: float  # What learners divide its rewards by: `seen`, drawn towards 1 while there are few rewards.


class Carousel(Stored):
    column: str  # That of the positions.
    positions: tuple[Attention, ...]


class Profile(Stored):
    """A segment's marker holds what that segment added."""

    # By kept column, the values that can be slices. A value enters in the first segment that has it, or never.
    values: dict[str, tuple[str, ...]] = Field(default_factory=dict)
    # By key, of the ids and kept columns to which their file gave a type.
    kinds: dict[str, Kind] = Field(default_factory=dict)
    positions: tuple[Attention, ...] = ()  # From the log up to and with this segment.

    def then(self, later: Iterable[Self]) -> Self:
        """The profile of the log once it has these further segments."""
        values, kinds, positions = dict(self.values), self.kinds, self.positions
        for one in later:
            for name, added in one.values.items():
                values[name] = values.get(name, ()) + added
            kinds = kinds or one.kinds
            positions = one.positions or positions
        return self.model_copy(update={"values": values, "kinds": kinds, "positions": positions})


def position_name(position: int) -> str:
    return f"{LAST_POSITION}+" if position >= LAST_POSITION else str(position)


class Cut(NamedTuple):
    """The slices of one column, or one further outcome. With neither it is the whole log, for the sums within pages."""

    column: str | None = None
    values: tuple[str, ...] = ()  # The names of the column's slices.
    outcome: str | None = None

    @property
    def groups(self) -> int:
        return max(len(self.values), 1)
