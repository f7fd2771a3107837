"""Which of a table's columns hold what."""

import re
from collections.abc import Container, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from banditlib.core.errors import BanditError
from banditlib.core.extras import KEPT, OUTCOME, POSITION, UNPINNED, WEIGHT
from banditlib.core.messages import CATALOGUE_DIGEST
from banditlib.formats.table.settings import EVERY_COLUMN, TableSettings
from banditlib.formats.table.text import BlockLines
from banditlib.formats.table.values import Fault

# A column's key is its role, such as "reward", or this prefix and the name of a feature.
FEATURE = "feature:"
OFFERED = "offered:"  # Before the name of a candidate feature. Each row has a list of its values.
# Columns that are read only to say that they look like a position. Their keys are this prefix and the name.
HINT = "hint:"
_POSITION_NAMES = ("position", "pos", "slot", "rank", "position_index", "slot_index", "item_position", "list_position")
_LISTED_COLUMNS = 50

Path = tuple[str, ...]


class Raw(NamedTuple):
    """Rows of one file as its reader gave them: the wanted columns by key, in any types."""

    path: str
    name: str  # Orders rows of equal time from different files.
    lines: np.ndarray
    columns: dict[str, pa.Array]
    text: BlockLines | None = None  # Of a text file.
    delimiter: str | None = None  # Of a CSV file.
    faults: tuple[Fault, ...] = ()  # Of rows that are already known to be bad.
    omitted: Mapping[str, str] = {}  # By key, the error for a feature that is null because JSON has left it out.


@lru_cache(4_096)
def fold(name: str) -> str:
    """What `User ID`, `userId` and `user_id` have in common."""
    return re.sub(r"[\s_\-\ufeff]", "", name).casefold()


class Wanted(NamedTuple):
    """The names to look for, by key."""

    required: dict[str, str]
    optional: dict[str, str]
    features_setting: str
    takes_rest: bool = False  # Every other column is a feature.
    keeps_rest: bool = False  # Every column that has no role is kept.
    refuses_catalogues: bool = False  # A record that refers to one would pass for a choice among all items.

    @property
    def is_nested(self) -> bool:
        """Whether a name may reach into a column of objects."""
        return any("." in name for name in (self.required | self.optional).values())

    def omitted_features(self, found: Sequence[str], path: str) -> dict[str, str]:
        """By key, the error that each missing user feature would be."""
        keys = [key for key in self.missing(found) if key.startswith(FEATURE)]
        return {key: str(self._no_column(key, found, path)) for key in keys if self.features_setting == "user_features"}

    def without(self, keys: Container[str]) -> "Wanted":
        return self._replace(required={key: name for key, name in self.required.items() if key not in keys})

    def missing(self, found: Sequence[str]) -> list[str]:
        folded = set(map(fold, found))
        return [key for key, name in self.required.items() if fold(name) not in folded]

    def locate(self, found: Sequence[str], path: str) -> dict[str, int]:
        """The place of each wanted column among those `found`."""
        missing = self.missing(found)
        if missing:
            raise self._no_column(missing[0], found, path)
        if self.refuses_catalogues and CATALOGUE_DIGEST in found:
            raise BanditError(
                f"{path} has decisions among a model's whole catalogue ({CATALOGUE_DIGEST}), whose candidates only "
                'learn can restore; replay the live run, or set table.candidates = "" to offer every item on every row'
            )
        names = self.required | self.optional
        if self.takes_rest:
            taken = set(map(fold, names.values()))
            rest = [name.strip() for name in found if fold(name) not in taken and not _is_saved_index(name)]
            names |= {FEATURE + name: name for name in rest}
        if self.keeps_rest:
            taken = {fold(name) for key, name in names.items() if not key.startswith((FEATURE, HINT))}
            names |= {
                KEPT + name.strip(): name for name in found if fold(name) not in taken and not _is_saved_index(name)
            }
        places = {key: _place_of(key, found, name, path) for key, name in names.items()}
        return {key: place for key, place in places.items() if place is not None}

    def _no_column(self, key: str, found: Sequence[str], path: str) -> BanditError:
        settings = {FEATURE: self.features_setting, OUTCOME: "outcomes"}
        setting = settings.get(key[: key.find(":") + 1], key)
        asker = (
            "slices, a fixed policy or table.keep names it"
            if key.startswith(KEPT)
            else f"table.{setting} sets the name"
        )
        listed = ", ".join(repr(name[:60]) for name in found[:_LISTED_COLUMNS]) or "none"
        if len(found) > _LISTED_COLUMNS:
            listed += ", …"
        return BanditError(f"{path} has no column '{self.required[key]}' ({asker}); the columns found are {listed}")


def _place_of(key: str, found: Sequence[str], name: str, owner: str) -> int | None:
    if key.startswith(HINT):  # Nobody asked for it, so two of that name are no error.
        return next((place for place, other in enumerate(found) if fold(other) == fold(name)), None)
    return find_column(found, name, owner)


def find_column(found: Sequence[str], name: str, owner: str) -> int | None:
    """The place of the column with this name, in this spelling if there are several."""
    alike = [place for place, other in enumerate(found) if fold(other) == fold(name)]
    exact = [place for place in alike if found[place] == name]
    if exact:
        alike = exact
    if len(alike) > 1:
        raise BanditError(f"{owner} has {len(alike)} columns that could be '{name}'; rename all but one")
    return alike[0] if alike else None


def log_columns(settings: TableSettings) -> Wanted:
    required = {"timestamp": settings.timestamp, "item_id": settings.item_id, "reward": settings.reward}
    if not settings.timestamp:
        del required["timestamp"]
    optional = {}
    for role in ("user_id", "candidates", "propensity", "event_id"):
        name = getattr(settings, role)
        if name is None:
            optional[role] = role
        elif name:  # "" ignores the column.
            required[role] = name
    required |= {FEATURE + name: name for name in settings.user_features}
    optional |= {OFFERED + name: name for name in settings.candidate_features}  # The candidates may hold them.
    if settings.candidate_features and "candidates" in optional:
        required["candidates"] = optional.pop("candidates")
    if settings.weight:
        required[WEIGHT] = settings.weight
    required |= {OUTCOME + name: name for name in settings.outcomes}
    required |= {KEPT + name: name for name in settings.keep if name != EVERY_COLUMN}
    if settings.combine_rewards and "event_id" in optional:
        required["event_id"] = optional.pop("event_id")
    if settings.position:
        required[POSITION] = settings.position
        optional[UNPINNED] = UNPINNED
    elif settings.position is None:
        has_a_role = {fold(name) for key, name in required.items() if not key.startswith((FEATURE, KEPT))}
        optional |= {HINT + name: name for name in _POSITION_NAMES if fold(name) not in has_a_role}
    keeps_rest, refuses_catalogues = EVERY_COLUMN in settings.keep, settings.candidates != ""
    return Wanted(required, optional, "user_features", keeps_rest=keeps_rest, refuses_catalogues=refuses_catalogues)


def item_columns(settings: TableSettings) -> Wanted:
    names = {"item_id": settings.item_id} | {FEATURE + name: name for name in settings.item_features or ()}
    return Wanted(names, {}, "item_features", takes_rest=settings.item_features is None)


def is_categorical(key: str, settings: TableSettings) -> bool:
    """Whether the settings say that this feature is."""
    return key.startswith(FEATURE) and fold(key.removeprefix(FEATURE)) in map(fold, settings.categorical)


def is_words(key: str, settings: TableSettings) -> bool:
    """Whether the settings say that this feature is."""
    return key.startswith(FEATURE) and fold(key.removeprefix(FEATURE)) in map(fold, settings.words)


def is_numberless(key: str, settings: TableSettings) -> bool:
    return is_categorical(key, settings) or is_words(key, settings)


def holds_numbers(key: str, settings: TableSettings) -> bool:
    """Whether a column may."""
    if key == "timestamp":
        return settings.time_format in ("s", "ms", "days", "excel")
    if key.startswith(OUTCOME):
        return True
    return key in ("reward", "propensity", WEIGHT) or (key.startswith(FEATURE) and not is_numberless(key, settings))


def names_a_frame(key: str) -> bool:
    """Whether a column counts towards a DataFrame's name. Stored logs have named their frames without the others."""
    return key != "event_id" and not key.startswith(HINT)


def _is_saved_index(name: str) -> bool:
    return bool(re.fullmatch(r"\s*|Unnamed: \d+|__index_level_\d+__", name))


def locate_paths(schema: pa.Schema, wanted: Wanted, owner: str) -> dict[str, Path]:
    """By key, the names that lead to each wanted column."""
    paths: list[Path] = [(name,) for name in schema.names]
    if wanted.is_nested:
        paths += _inner_paths(schema)
    places = wanted.locate([".".join(path) for path in paths], owner)
    return {key: paths[place] for key, place in places.items()}


def with_inner_columns(rows: pa.Table) -> pa.Table:
    for path in _inner_paths(rows.schema):
        rows = rows.append_column(".".join(path), column_at(rows, path))
    return rows


def column_at(rows: pa.RecordBatch | pa.Table, path: Sequence[str]) -> pa.Array | pa.ChunkedArray:
    column = rows[path[0]]
    for name in path[1:]:
        column = pc.struct_field(column, [name])
    return column


def inner_values(record: dict, prefix: str = "") -> Iterator[tuple[str, object]]:
    """Each value of an object and of the objects within it, by its dotted name."""
    for key, value in record.items():
        yield f"{prefix}{key}", value
        if isinstance(value, dict):
            yield from inner_values(value, f"{prefix}{key}.")


def _inner_paths(schema: pa.Schema) -> list[Path]:
    """A column whose own name has the dots comes first."""
    own_names = set(map(fold, schema.names))
    paths = [path for column in schema for path in _paths_below((column.name,), column.type)]
    return [path for path in paths if fold(".".join(path)) not in own_names]


def _paths_below(path: Path, kind: pa.DataType) -> Iterator[Path]:
    for child in kind if pa.types.is_struct(kind) else ():
        yield (*path, child.name)
        yield from _paths_below((*path, child.name), child.type)
