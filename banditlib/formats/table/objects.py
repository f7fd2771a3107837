"""Candidates that are objects, such as {"id": "hat", "price": 12}, as a list of ids and a list for each feature."""

import ast
import json
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import pyarrow as pa

from banditlib.core.messages import CANDIDATE_IDS
from banditlib.core.notices import Code, Notice
from banditlib.formats.table.columns import OFFERED, fold
from banditlib.formats.table.values import ID_LISTS, as_text, is_text, matching, python_text, with_entries

_HOLDS_AN_OBJECT = r"^\s*\[.*\{\s*['\"]"
_NAMED_FEATURES = 20

Lists = dict[str, pa.Array]  # By a key of the objects.


def lists_by_key(candidates: pa.Array) -> Lists | None:
    """None unless some candidates are objects."""
    if is_text(candidates):
        text = as_text(candidates)
        has_objects = matching(text, _HOLDS_AN_OBJECT).any()
        return _from_text(text) if has_objects else None
    if not (
        isinstance(candidates.type, pa.ListType | pa.LargeListType) and pa.types.is_struct(candidates.type.value_type)
    ):
        return None
    objects = candidates.flatten()
    return {
        field.name: with_entries(candidates, values)
        for field, values in zip(objects.type, objects.flatten(), strict=True)
    }


def as_columns(lists: Lists, features: list[str], count: int) -> tuple[dict[str, pa.Array], list[Notice]]:
    """The column `candidates`, and one for each of the named `features`."""
    id_keys = [key for name in CANDIDATE_IDS for key in lists if fold(key) == fold(name)][:1]
    columns = {"candidates": lists[id_keys[0]] if id_keys else pa.nulls(count, ID_LISTS)}
    unused = {fold(key): key for key in lists if key not in id_keys}
    for name in features:
        key = unused.pop(fold(name), None)
        columns[OFFERED + name] = pa.nulls(count) if key is None else lists[key]
    named = sorted(unused.values())[:_NAMED_FEATURES]
    return columns, [Notice(Code.UNUSED_FEATURE, key[:100], count - lists[key].null_count) for key in named]


def _from_text(text: pa.Array) -> Lists:
    rows = [list(_objects_in(row)) for row in text.to_pylist()]
    keys = dict.fromkeys(key for row in rows for candidate in row for key in candidate)
    return {
        key: pa.array([[python_text(one.get(key)) for one in row] or None for row in rows], ID_LISTS) for key in keys
    }


def _objects_in(text: str | None) -> Iterator[dict[str, Any]]:
    """From JSON, or from a list as pandas saves it. A plain id among them is an object too."""
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError):
            listed = parse(text or "")
            for entry in listed if isinstance(listed, list) else ():
                given = entry if isinstance(entry, dict) else {CANDIDATE_IDS[0]: entry}
                yield {
                    CANDIDATE_IDS[0] if key in CANDIDATE_IDS else python_text(key) or "": given[key] for key in given
                }
            return
