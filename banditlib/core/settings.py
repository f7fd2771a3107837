"""Validation shared by every group of settings."""

import difflib
import itertools
import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from banditlib.core.errors import BanditError, is_secret

# By type of policy, the settings that only a stored run may still name. They have no effect.
REMOVED_SETTINGS = {"hlinucb-pooled": ("edition", "user_optimism")}


def suggestion(word: str, known: Iterable[str]) -> str:
    """The end of an error message about an unknown `word`."""
    names = sorted(known)
    nearest = difflib.get_close_matches(word, names, n=1, cutoff=0.5)
    return f"did you mean '{nearest[0]}'?" if nearest else f"the choices are: {', '.join(names) or 'none'}"


def first_difference(stored: Mapping[str, Any], given: Mapping[str, Any], section: str = "") -> str | None:
    """The first setting that differs, as "key = stored, not given". Keys that only one side has are not compared."""
    for key in sorted(stored.keys() & given.keys()):
        old, new = stored[key], given[key]
        if isinstance(old, Mapping) and isinstance(new, Mapping):
            difference = first_difference(old, new, f"{section}{key}.")
            if difference:
                return difference
        elif json.dumps(old) != json.dumps(new):
            return f"{section}{key} = {json.dumps(old)}, not {json.dumps(new)}"
    return None


def grid(values: Mapping[str, Any], section: str = "", checked: int | None = None) -> Iterator[dict[str, Any]]:
    """Every combination of the `values` that are lists. `checked` bounds the quadratic search for repeats."""
    swept = {key: choices for key, choices in values.items() if isinstance(choices, list)}
    for key, choices in swept.items():
        has_repeats = any(choices.count(choice) > 1 for choice in choices[:checked])
        if not choices or has_repeats:
            raise BanditError(f"{section}{key}: a sweep needs at least one value, and none twice")
    return (dict(zip(swept, point, strict=True)) for point in itertools.product(*swept.values()))


def label(name: str, swept: Mapping[str, Any]) -> str:
    """As in `linucb[alpha=0.1,seed=2]`."""
    if not swept:
        return name
    settings = ",".join(f"{key}={value}" for key, value in swept.items())
    return f"{name}[{settings}]"


def _shown(value: Any, place: str) -> str:
    """A refused value. One that may be or hold a secret is only described."""
    if isinstance(value, Mapping):
        return "a section"
    may_be_secret = is_secret(place) or (place.startswith("live") and not isinstance(value, int | float))
    return f"a value of type {type(value).__name__}" if may_be_secret or ".options" in place else repr(value)


class Stored(BaseModel):
    """An immutable value that a table holds."""

    model_config = ConfigDict(frozen=True, defer_build=True)


class Settings(BaseModel):
    """Immutable values that refuse unknown keys."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, hide_input_in_errors=True)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, values: Any) -> Any:
        if not isinstance(values, Mapping):
            return values
        for key in values:
            if key not in cls.model_fields:
                raise ValueError(f"unknown setting '{key}'; {suggestion(str(key), cls.model_fields)}")
        return values

    @classmethod
    def parse(cls, values: Mapping[str, Any], section: str = "") -> Self:
        """Validate `values`, which stand under `section` of the configuration."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            first = error.errors()[0]
            place = ".".join(str(part) for part in (section, *first["loc"]) if part != "")
            if first["type"] == "value_error":
                cause = str(first["ctx"]["error"])
            else:
                message = first["msg"]
                cause = f"{message[0].lower()}{message[1:]}, not {_shown(first['input'], place)}"
            raise BanditError(f"{place}: {cause}" if place else cause) from None
