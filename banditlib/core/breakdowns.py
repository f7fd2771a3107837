"""The ways in which a run divides its sums, besides by period."""

from typing import NamedTuple

MISSING_SLICE = "(missing)"
OTHER_SLICE = "(other)"

# What an event adds to each of these sums is multiplied with what the other rows of its page add.
PAGE_TERMS = (
    *("events", "logged_reward", "match_weight", "match_weight_reward"),
    *("weight", "weight_reward", "kept_weight", "kept_weight_reward", "robust"),
)


class Cut(NamedTuple):
    """The slices of one column, or one further outcome. With neither it is the whole log, for the sums within pages."""

    column: str | None = None
    values: tuple[str, ...] = ()  # The names of the column's slices.
    outcome: str | None = None

    @property
    def groups(self) -> int:
        return max(len(self.values), 1)
