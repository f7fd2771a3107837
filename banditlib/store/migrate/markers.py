"""The marker tables. Their notices were sentences, and their `settings` held what now has columns of its own."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from functools import cache
from typing import Any

import pyarrow as pa

from banditlib.core.encoding import Encoding
from banditlib.core.markers import FORMAT_VERSION, StateBase
from banditlib.core.notices import Code, Flaw, Notice
from banditlib.core.training import SHAPING_SETTINGS

Row = dict[str, Any]

_DEFAULT_POLICY = "hlinucb-pooled"
# The settings that later versions brought, at the values that a run or a log without them had.
_OF_A_RUN = {"reward_model": "means", "minimise": False, "slices": [], "max_slice_values": 20}
_OF_A_TABLE: Row = {"keep": [], "outcomes": [], "reward_min": None, "reward_max": None, "beyond_limits": "clip"}
_OF_A_TABLE |= {"combine_rewards": None, "uniform": False, "estimate_propensities": False}
_OF_A_TABLE |= {"weight": None, "candidate_features": [], "words": []}
_OLD_TYPES = {
    "notices": pa.list_(pa.struct({"message": pa.string(), "subject": pa.string(), "events": pa.int64()})),
    "files": pa.list_(pa.struct({"name": pa.string(), "size": pa.int64(), "modified": pa.int64()})),
    "settings": pa.string(),
    "stream": pa.string(),
    "format_version": pa.int64(),
}
_LATER_COLUMNS: tuple[str, ...] = ("late_rewards", "reward_flow", "min_reward", "checked", "tally", "total")
_LATER_COLUMNS += ("event_weight", "sample", "erased", "erasures", "erased_keys")
_IN_SETTINGS = ("profile", "layouts", "traits", "recipes", "models", "starts", "carousel", "state_base")

# How each sentence began.
_CODES = {
    "decisions were part of an": Code.AB_DECISIONS,
    "a file lacks a kept": Code.ABSENT_COLUMN,
    "categories that differ only in": Code.ALIKE_CATEGORIES,
    "visits without a user id": Code.ANONYMOUS_VISITS,
    "the items table changed an": Code.CHANGED_FEATURES,
    "a reward far beyond all": Code.CLIPPED_REWARD,
    "rows with a further reward": Code.COMBINED_REWARDS,
    "times such as 2024030112 were": Code.COMPACT_TIMES,
    "rows that were counted as": Code.CONFLICTING_DUPLICATES,
    "a file holds the same": Code.COPIED_FILE,
    "a date that could have": Code.DATE_ORDER,
    "a few rewards outweigh all": Code.DOMINANT_REWARDS,
    "rows that repeat an earlier": Code.DUPLICATES,
    "an item's features changed, and": Code.FIRST_FEATURES_KEPT,
    "this log was begun when": Code.FLOAT_IDS,
    "many rows without an event": Code.IDENTICAL_ROWS,
    "a feature index outside the": Code.IGNORED_INDEX,
    "an impression carried a reward,": Code.IGNORED_REWARD,
    "a reward was beyond table.reward_min": Code.LIMITED_REWARD,
    "Kafka had deleted messages before": Code.LOST_OFFSETS,
    "a feature had no value,": Code.MISSING_FEATURE,
    "an outcome had no value,": Code.MISSING_OUTCOME,
    "different users share values of": Code.NOT_EVENT_IDS,
    "a mark that could set": Code.NUMBER_MARKS,
    "a file was older than": Code.OLD_FILE,
    "the log has no user": Code.ONE_USER,
    "an id that may stand": Code.PLACEHOLDER_USER,
    "a value was not among": Code.RARE_CATEGORY,
    "a file was removed before": Code.REMOVED_FILE,
    "a Kafka partition was deleted": Code.RESET_OFFSETS,
    "items that had not been": Code.RETIRED_ITEMS,
    "rows of an event that": Code.REWARDS_AFTER_STORING,
    "a file was changed after": Code.REWRITTEN_FILE,
    "the model was rolled back": Code.ROLLED_BACK,
    "all times are multiples of": Code.ROUND_TIMES,
    "an event id was rounded": Code.ROUNDED_EVENT_ID,
    "a propensity was just above": Code.ROUNDED_PROPENSITY,
    "lines above a file's header": Code.SKIPPED_LINES,
    "some rows have no event": Code.SOME_WITHOUT_IDS,
    "Kafka messages without a value": Code.TOMBSTONES,
    "the log has no propensity": Code.UNIFORM_ASSUMED,
    "a record's ab_test or arm": Code.UNKNOWN_ARM,
    "an item is not in": Code.UNLISTED_ITEM,
    "a decision among a whole": Code.UNLISTED_POOL,
    "the items table was changed": Code.UNREADABLE_ITEMS,
    "a reward had no timestamp,": Code.UNTIMED_REWARD,
    "a column looks like a": Code.UNUSED_POSITION,
}
_FLAWS = {
    "its value is missing": Flaw.MISSING,
    "a score is NaN": Flaw.NOT_A_NUMBER,
    "it has more or fewer scores": Flaw.WRONG_LENGTH,
    "its probability is not": Flaw.NO_PROBABILITY,
    "a column of numbers that its model": Flaw.UNREADABLE_INPUT,
    "its choice is not among": Flaw.OUTSIDE_POOL,
    "it gives all candidates": Flaw.ALL_EQUAL,
    "it has no candidate left": Flaw.RULED_OUT,
    "it chooses an item that it has put": Flaw.REPEATED,
}
# The subjects that hold facts on which later steps act.
_SUBJECTS: dict[str, str] = {
    Code.COPIED_FILE: r"(?P<subject>.*?) repeats (?P<original>.*)",
    Code.DATE_ORDER: r"(?P<subject>)(?P<first>\w+) first",
    Code.DOMINANT_REWARDS: r"(?P<reward>\S+) on line (?P<line>\d+) of (?P<subject>.*)",
    Code.NUMBER_MARKS: r"'(?P<subject>.*)' with '(?P<mark>.)' for decimals",
}


def is_old(columns: Sequence[str]) -> bool:
    """Of a marker table."""
    return "rollback_to" not in columns


def edition_of(stored_policy: Mapping[str, Any]) -> int | None:
    """Which of its two earlier forms the default policy was stored in, if it was. Version 1 named none."""
    if stored_policy["type"] != _DEFAULT_POLICY:
        return None
    edition: int | None = stored_policy.get("edition", None if "memory" in stored_policy else 1)
    return edition


def outdated(stored_settings: Mapping[str, Any]) -> list[str]:
    """The labels of the policies whose state a commit has in an earlier format."""
    return [label for label, own in stored_settings["policies"].items() if edition_of(own)]


class OldMarkers:
    """Makes some of today's columns from the stored columns that they need."""

    def __init__(self, wanted: pa.Schema, first_encoding: str) -> None:
        self._wanted = wanted
        self._encoding = Encoding.model_validate_json(first_encoding)
        self._split: dict[str, Row] = {}  # By the text of `settings`, which most rows share.

    @property
    def stored_schema(self) -> pa.Schema:
        needs: dict[str, tuple[str, ...]] = dict.fromkeys(_IN_SETTINGS, ("settings",))
        needs |= {"rollback_to": ("notices",), "files": ("files", "stream", "format_version")}
        needs |= dict.fromkeys(_LATER_COLUMNS, ("segment",))
        names = sorted({need for name in self._wanted.names for need in needs.get(name, [name])})
        return pa.schema({name: _OLD_TYPES.get(name) or self._wanted.field(name).type for name in names})

    def converted(self, stored: pa.Table) -> pa.Table:
        return pa.table([self._column(field, stored) for field in self._wanted], schema=self._wanted)

    def _column(self, field: pa.Field, stored: pa.Table) -> pa.Array | pa.ChunkedArray:
        values: list[Any]
        match field.name:
            case "format_version":
                values = [FORMAT_VERSION] * len(stored)
            case "notices":
                values = [list(map(_notice, row)) for row in stored["notices"].to_pylist()]
            case name if name in _LATER_COLUMNS:
                values = [None] * len(stored)
            case "rollback_to":
                values = list(map(_rollback_to, stored["notices"].to_pylist()))
            case "files":
                values = list(map(self._files, stored.select(["files", "stream", "format_version"]).to_pylist()))
            case "stream":
                values = [text and _position(text) for text in stored["stream"].to_pylist()]
            case name if name in ("settings", *_IN_SETTINGS):
                texts = stored["settings"].to_pylist()
                self._split |= {text: self._split_settings(text) for text in set(texts) - {None, *self._split}}
                values = [text and self._split[text].get(name) for text in texts]
            case name:
                return stored[name].cast(field.type)
        return pa.array(values, field.type)

    def _files(self, row: Row) -> list[Row]:
        if row["stream"]:
            checksums = json.loads(row["stream"]).get("checksums", {})
            return [file | {"checksum": checksums.get(file["name"])} for file in row["files"]]
        if row["format_version"] == 1 and not self._encoding.dialect:
            # Its reader had other rules, so reading such a table again could not show whether it has changed.
            return [file | {"modified": None} for file in row["files"]]
        return list(row["files"])

    def _split_settings(self, text: str) -> Row:
        """By column."""
        settings = json.loads(text)
        parts = {name: settings.pop(name) for name in _IN_SETTINGS if name in settings}
        if "policies" in settings:
            settings = _OF_A_RUN | settings
            parts.setdefault("recipes", {label: _recipe(settings, own) for label, own in settings["policies"].items()})
            settings["policies"] = {label: _with_sizes(own) for label, own in settings["policies"].items()}
            parts["traits"] = parts.get("traits") or _traits(settings, self._encoding)
        if "table" in settings:
            settings["table"] = (
                _OF_A_TABLE | settings["table"] | {"position": settings["table"].get("position") or None}
            )
        if settings:
            parts["settings"] = settings
        base = StateBase(**parts.pop("state_base", {}))
        return {name: json.dumps(part) for name, part in parts.items()} | {"state_base": base}


def _notice(old: Row) -> Notice:
    message, subject, events = old["message"], old["subject"] or "", old["events"] or 0
    for start, flaw in _FLAWS.items():
        if message.startswith(start):
            policy, *examples = json.loads(subject)
            return Notice.of(Code.FLAWED_CHOICES, policy, events, flaw=flaw.name, examples=examples)
    code = _code(message)
    if code is None:
        return Notice.of(Code.OTHER_NOTICE, subject, events, message=message)
    found = re.fullmatch(_SUBJECTS[code], subject, re.DOTALL) if code in _SUBJECTS else None
    if found is None:
        return Notice(code, subject, events)
    facts: Row = found.groupdict()
    if code == Code.DOMINANT_REWARDS:
        facts |= {"reward": float(facts["reward"].replace(",", "")), "line": int(facts["line"])}
    return Notice.of(code, events=events, **facts)


@cache
def _code(message: str) -> Code | None:
    return next((code for start, code in _CODES.items() if message.startswith(start)), None)


def _rollback_to(notices: Sequence[Row]) -> int | None:
    return next((int(old["subject"]) for old in notices if _code(old["message"]) == Code.ROLLED_BACK), None)


def _position(text: str) -> str:
    """Both sources get all Kafka offsets, and each takes those of its own topic."""
    old = json.loads(text)
    kept = {key: old[key] for key in ("batch", "clock", "newest_impression", "messages_segment", "messages")}
    source = {"offsets": old["offsets"], "lost_until": old.get("lost_until", {})}
    return json.dumps(kept | {"sources": [source, source], "checkpoint": old["query"]})


def _with_sizes(policy: Row) -> Row:
    """These hold what a model of edition 1 knows: each item feature, and a projection of the context."""
    if policy["type"] != _DEFAULT_POLICY or "memory" in policy:
        return policy
    sizes = {"item_components": 200, "context_components": max(policy["hidden"] - 1, 1)}
    return sizes | {"landmarks": 0, "curves": 0, "full_width": False} | policy


def _recipe(settings: Row, stored: Row) -> Row:
    """A run without recipes does not say which of its settings are defaults."""
    others = ("type", "group", "swept", "seed", "half_life_hours")
    own = {key: value for key, value in stored.items() if key not in others and value is not None}
    return {"run": {key: settings[key] for key in SHAPING_SETTINGS if key in settings}, "policy": own}


def _traits(settings: Row, encoding: Encoding) -> Row:
    from banditlib.config import Config  # Only such a run waits for Numba to load.
    from banditlib.policies.base import Shape
    from banditlib.policies.registry import traits_of

    shape = Shape(encoding.item_features, encoding.user_features)
    traits = {}
    for label, stored in settings["policies"].items():
        if ":" in stored["type"]:  # A report must not import a module because a table names it.
            continue
        section = {key: value for key, value in stored.items() if key not in ("group", "swept")}
        (variant,) = Config(policies={label: section}).inheriting({label: section}).variants()
        traits[label] = asdict(traits_of(variant.policy, shape, deploys=settings["learning_share"] < 1))
    return traits
