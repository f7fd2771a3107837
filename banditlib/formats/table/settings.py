"""The `[table]` section of the configuration, and the Open Bandit Dataset's preset of it."""

from typing import Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from banditlib.core.settings import Settings

# Microseconds in each unit that `time_format` may name.
TIME_UNITS = {"s": 1_000_000, "ms": 1_000, "us": 1, "ns": 0.001, "days": 86_400_000_000, "excel": 86_400_000_000}
OPEN_BANDIT_ITEMS = "item_context.csv"
EVERY_COLUMN = "*"  # In `keep`.
# These change what a log stores of each event.
EVENT_SETTINGS = (
    *("weight", "position", "keep", "outcomes", "estimate_propensities"),
    *("reward_min", "reward_max", "beyond_limits", "combine_rewards"),
)
LATER_SETTINGS = ("uniform", "reward_min", "reward_max")  # A replay can apply these to a log that is stored already.
_LISTS_OF_FEATURES = ("user_features", "candidate_features", "item_features", "categorical", "words")
FEATURE_SETTINGS = (*_LISTS_OF_FEATURES, "max_categories")  # A live run may change these.


class TableSettings(Settings):
    timestamp: str = "timestamp"
    """The column of times. With `""`, a row's number is its time."""
    item_id: str = Field("item_id", min_length=1)
    """The column of the item shown, and of the ids in the items table."""
    reward: str = Field("reward", min_length=1)
    """The column of rewards."""
    user_id: str | None = None
    """The column of user ids. By default it is read if it has the key's name. `""` ignores it."""
    candidates: str | None = None
    """The column of candidates. By default it is read if it has the key's name. `""` ignores it."""
    propensity: str | None = None
    """The column of propensities. By default it is read if it has the key's name. `""` ignores it."""
    uniform: bool = False
    """Whether a row without a propensity showed each of its candidates with the same chance. Unless you say so, such
    a log [names no winner](estimates.md#propensities)."""
    estimate_propensities: bool = False
    """Whether to [estimate them](estimates.md#estimated-propensities), in a log that has none."""
    event_id: str | None = None
    """The column of event ids. By default it is read if it has the key's name. `""` ignores it."""
    weight: str | None = Field(None, min_length=1)
    """The column that says how many events each row of a [sampled log](#sampled-logs) stands for."""
    position: str | None = None
    """The column with the row's slot in a [carousel](carousels.md)."""
    anonymous: tuple[str, ...] = ()
    """Further user ids that stand for no one, such as `["guest", "0"]`."""
    keep: tuple[str, ...] = ()
    """Columns to [store with the events](fixed-policies.md#kept-columns), or `"*"` for all."""

    outcomes: tuple[str, ...] = ()
    """Columns of [further outcomes](rewards.md#further-outcomes)."""
    reward_min: float | None = None
    """The lower [limit](rewards.md#limits) of a reward."""
    reward_max: float | None = None
    """The upper limit."""
    beyond_limits: Literal["clip", "reject"] = "clip"
    """What becomes of a reward beyond a limit: `"clip"` or `"reject"`."""
    combine_rewards: Literal["first", "last", "sum", "max"] | None = None
    """What to do with [several rewards for one event](rewards.md#several-rewards-for-one-event)."""

    user_features: tuple[str, ...] = ()
    """The columns that describe the user."""
    candidate_features: tuple[str, ...] = ()
    """The columns with a list that has [a value for each candidate](features.md#a-candidates-own-features)."""
    items: str | None = None
    """The items table, relative to the working folder. `--items` overrides it."""
    item_features: tuple[str, ...] | None = None
    """The columns of the items table to use. By default all but `item_id`."""
    categorical: tuple[str, ...] = ()
    """Features to treat as categories although they look like numbers."""
    words: tuple[str, ...] = ()
    """Features to treat as [tags or text](features.md#tags-and-text), whatever they look like."""
    max_categories: int = Field(20, ge=1)
    """How many of a feature's commonest values get a column."""

    delimiter: str | None = Field(None, pattern=r"^[\t !#-~]$")
    """One ASCII character. By default whichever of comma, semicolon, tab and vertical bar gives the required
    columns."""
    decimal: Literal[".", ","] | None = None
    """`"."` or `","`, if the [values](#values) do not show it. It may be set later on a log that was begun without
    it."""
    list_separator: str | None = Field(None, min_length=1)
    """What separates candidates written as text, if the [values](#values) do not show it."""
    time_format: str | None = None
    """`"s"`, `"ms"`, `"us"`, `"ns"` or `"days"` since 1970, `"excel"` (a spreadsheet's days), or a pattern
    such as `"%d/%m/%Y %H:%M"`."""
    encoding: str = "utf-8-sig"
    """A Python codec, such as `"cp1252"` or `"utf-16"`. The default is UTF-8, with or without a BOM."""

    @field_validator(*_LISTS_OF_FEATURES, "keep", "outcomes", mode="before")
    @classmethod
    def _list_one_name(cls, names: object) -> object:
        return [names] if isinstance(names, str) else names

    @field_validator("anonymous", mode="before")
    @classmethod
    def _ids_as_text(cls, ids: object) -> object:
        return [str(id_) for id_ in (ids if isinstance(ids, list | tuple) else [ids])]

    @field_validator("time_format")
    @classmethod
    def _check_time_format(cls, text: str | None) -> str | None:
        if text is not None and text not in TIME_UNITS and "%" not in text:
            raise ValueError(f"expected one of {', '.join(TIME_UNITS)} or a pattern such as '%d/%m/%Y', not '{text}'")
        return text

    @field_validator("encoding")
    @classmethod
    def _check_encoding(cls, name: str) -> str:
        try:
            "a".encode(name)
        except (LookupError, UnicodeError):
            raise ValueError(f"unknown text encoding '{name}'") from None
        return name

    @model_validator(mode="after")
    def _refuse_outcome_as_feature(self) -> Self:
        for name in (self.reward, self.item_id, *self.outcomes):
            if name in self.user_features:
                raise ValueError(f"'{name}' cannot be a user feature: it is not known before the item is chosen")
        if both := {*self.user_features} & {*self.candidate_features}:
            raise ValueError(f"'{min(both)}' cannot be both a user feature and a candidate feature")
        if both := {*self.categorical} & {*self.words}:
            raise ValueError(f"'{min(both)}' cannot be both categorical and words")
        if self.candidate_features and self.candidates == "":
            raise ValueError('candidate_features follow the column of candidates, so candidates cannot be ""')
        return self

    @model_validator(mode="after")
    def _refuse_what_ignores_weights(self) -> Self:
        for name in ("position", "estimate_propensities") if self.weight else ():
            if getattr(self, name):
                raise ValueError(f"{name} needs every event of a log, so it cannot be used with weight")
        return self

    @model_validator(mode="after")
    def _check_reward_rules(self) -> Self:
        limits = [limit for limit in (self.reward_min, self.reward_max) if limit is not None]
        if limits != sorted(limits):
            raise ValueError(f"reward_min = {limits[0]:g} is above reward_max = {limits[1]:g}")
        if self.beyond_limits == "reject" and not limits:
            raise ValueError("beyond_limits needs reward_min or reward_max")
        if self.combine_rewards and self.event_id == "":
            raise ValueError('combine_rewards finds the rows of an event by their id, so event_id cannot be ""')
        if len({self.reward, *self.outcomes}) <= len(self.outcomes):
            raise ValueError("outcomes must name columns other than the reward, each once")
        return self

    @model_validator(mode="after")
    def _refuse_two_kinds_of_propensity(self) -> Self:
        if self.uniform and self.estimate_propensities:
            raise ValueError("the propensities of a uniform log are known, so estimate_propensities cannot be set")
        return self

    @property
    def combining(self) -> str | None:
        """The rule for rows with one id and item, if their times may differ. Row numbers always do."""
        return self.combine_rewards or (None if self.timestamp else "max")

    @property
    def needs_columns(self) -> bool:
        has_limits = self.reward_min is not None or self.reward_max is not None
        return bool(self.weight or self.position or self.keep or self.outcomes or self.combining or has_limits)

    @property
    def has_time_pattern(self) -> bool:
        return self.time_format is not None and self.time_format not in TIME_UNITS

    def as_compared(self) -> dict[str, Any]:
        """What a log keeps for life. Whether to look for a likely column of positions changes no event."""
        return self.model_dump(mode="json") | {"position": self.position or None}

    def for_open_bandit(self) -> "TableSettings":
        """The data set's columns, unless these settings name others."""
        users = tuple(f"user_feature_{number}" for number in range(4))
        preset = {"reward": "click", "propensity": "propensity_score", "user_features": users}
        return self.model_copy(update={key: preset[key] for key in preset.keys() - self.model_fields_set})
