"""Markers after an erasure. They name a user only as a slice, a category, a sampled feature or a notice's subject."""

import json
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from banditlib.core.notices import Code
from banditlib.formats.table.values import as_mask
from banditlib.store.arrays import from_bytes, to_bytes
from banditlib.store.erasing.people import People
from banditlib.store.erasing.plan import Changes
from banditlib.store.tallies import packed, unpacked


def edited_markers(people: People, changes: Changes, has_slices: bool, markers: pa.Table) -> pa.Table | None:
    """A live run has millions, so only those that may change become Python values."""
    notices = markers["notices"].combine_chunks()
    is_open = np.isin(markers["segment"].to_numpy(), list(changes)) | has_slices
    is_open[pc.list_parent_indices(notices).to_numpy()[people.among(notices.flatten().field("subject"))]] = True
    for name in {"encoding", "profile"}.intersection(markers.column_names):
        is_open |= people.named_in(markers[name])
    if "sample" in markers.column_names:
        is_open |= as_mask(markers["sample"].is_valid())
    rows = markers.filter(is_open).to_pylist()
    edited = [_without(people, row) | changes.get(row["segment"], {}) for row in rows]
    if edited == rows:
        return None
    return pa.concat_tables([markers.filter(~is_open), pa.Table.from_pylist(edited, markers.schema)]).sort_by("segment")


def _without(people: People, marker: dict[str, Any]) -> dict[str, Any]:
    steps = {
        "notices": _notices,
        "encoding": _encoding,
        "profile": _profile,
        "sample": _sample,
        "tally": _tally,
        "total": _tally,
    }
    return marker | {name: step(people, marker[name]) for name, step in steps.items() if marker.get(name)}  # type: ignore[operator]


def _renamed(people: People, values: Iterable[str], column: str) -> list[str | None]:
    return [people.alias_of(value, column) for value in values]


def _notices(people: People, notices: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return [
        notice | {"subject": people.alias_of(notice["subject"], people.user_column)}
        if notice["code"] == Code.PLACEHOLDER_USER
        else notice
        for notice in notices
    ]


def _encoding(people: People, text: str) -> str:
    encoding = json.loads(text)
    for feature in encoding.get("user_columns", ()):
        if "categories" in feature:
            feature["categories"] = _renamed(people, feature["categories"], feature["name"])
    return json.dumps(encoding)


def _profile(people: People, text: str) -> str:
    profile = json.loads(text)
    for column, values in profile.get("values", {}).items():
        profile["values"][column] = _renamed(people, values, column)
    return json.dumps(profile)


def _sample(people: People, content: bytes) -> bytes:
    sample = from_bytes(content)
    if "features" not in sample.column_names:  # It is encoded.
        return content
    features = sample["features"].combine_chunks()
    theirs = pc.list_parent_indices(features).to_numpy()[people.among(features.flatten().field("value"))]
    return to_bytes(sample.take(np.setdiff1d(np.arange(len(sample)), theirs))) if len(theirs) else content


def _tally(people: People, content: bytes) -> bytes:
    tally = unpacked(content)
    users = {part._replace(value=people.alias_of(part.value, part.column)): sums for part, sums in tally.users.items()}
    return content if users.keys() == tally.users.keys() else packed(replace(tally, users=users))
