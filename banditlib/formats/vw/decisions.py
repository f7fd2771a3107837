"""Decisions as both of Vowpal Wabbit's formats hold them, and the rows of a table that they make."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from banditlib.core.errors import BanditError
from banditlib.core.extras import KEPT, WEIGHT
from banditlib.core.markers import NEVER_SHOWN
from banditlib.core.notices import Code, Notice
from banditlib.formats.records import Duplicates
from banditlib.formats.table.columns import FEATURE, HINT, OFFERED, Raw, Wanted, fold
from banditlib.formats.table.text import BlockLines
from banditlib.formats.table.values import EXACT_FLOATS, as_numbers, as_text, offsets_of, python_text, uncoded

# The keys of a line of DSJSON that are read, besides `c`.
TIME, EVENT, COST, PROBABILITY, INDEX = "Timestamp", "EventId", "_label_cost", "_label_probability", "_labelIndex"
DROPPED, SKIPPED = "pdrop", "_skipLearn"
FIELDS = (TIME, EVENT, COST, PROBABILITY, INDEX, DROPPED, SKIPPED)
TAG = "_tag"
EXAMPLE_TAG = "_example_tag"  # A tag that is no candidate's id.
OF_CANDIDATE = "candidate."  # Before the name of a candidate's feature, if the visit has one of that name too.
NO_FEATURES = (TAG, "i.constant")  # Personalizer gives each candidate the second.

_NAMED_FEATURES = 20
_LONGEST_ID = 60

Values = dict[str, Any]  # By a name such as "namespace.feature".


class Decision(NamedTuple):
    line: int
    fields: Values
    shared: Values
    candidates: list[Values]


class Decisions(NamedTuple):
    """The same in columns. Those of the candidates have a value for each, one decision after another."""

    lines: np.ndarray
    fields: dict[str, pa.Array]
    shared: dict[str, pa.Array]
    sizes: np.ndarray
    ids: pa.Array
    candidates: dict[str, pa.Array]

    @classmethod
    def of(cls, decisions: Sequence[Decision]) -> "Decisions":
        candidates = [dict(candidate) for decision in decisions for candidate in decision.candidates]
        ids = pa.array(list(map(_take_id, candidates)), pa.string())
        return cls(
            lines=np.array([decision.line for decision in decisions], np.int64),
            fields=_columns([decision.fields for decision in decisions]),
            shared=_columns([decision.shared for decision in decisions]),
            sizes=np.array([len(decision.candidates) for decision in decisions], np.int64),
            ids=ids,
            candidates=_columns(candidates),
        )


def id_names(names: Sequence[str]) -> list[str]:
    """Those that may hold a candidate's id, the likeliest first."""
    return sorted((name for name in names if name == TAG or _last_part(name) == "id"), key=_id_rank)


def _id_rank(name: str) -> tuple[bool, bool, str]:
    return name != TAG, name != "i.id", name


def _take_id(candidate: Values) -> str:
    """One without a tag or an id is known by its features."""
    ids = [python_text(candidate.pop(name)) for name in id_names(list(candidate))[:1]]
    if ids and ids[0]:
        return ids[0]
    text = " ".join(f"{name}={python_text(value)}" for name, value in sorted(candidate.items()) if name != EXAMPLE_TAG)
    return text if len(text) <= _LONGEST_ID else hashlib.sha256(json.dumps(text).encode()).hexdigest()[:16]


def _columns(rows: Sequence[Values]) -> dict[str, pa.Array]:
    names = dict.fromkeys(name for row in rows for name in row)
    return {name: column_of([row.get(name) for row in rows]) for name in names}


def column_of(values: Sequence[Any]) -> pa.Array:
    """Numbers if all are, and floats can hold them. Otherwise text."""
    given = [value for value in values if value is not None]
    if all(type(value) is float or (type(value) is int and abs(value) < EXACT_FLOATS) for value in given):
        return pa.array(values, pa.float64())
    return pa.array(map(python_text, values), pa.string())


def as_rows(
    found: Decisions, path: str, name: str, wanted: Wanted, text: BlockLines | None
) -> Iterator[Raw | Duplicates | Notice]:
    """If `wanted` takes the rest, that is every feature."""
    count = len(found.lines)
    fields = dict.fromkeys(FIELDS, pa.nulls(count)) | found.fields
    offsets = offsets_of(found.sizes)
    index = as_numbers(fields[INDEX])
    is_listed = (index >= 0) & (index < found.sizes)
    shown = pa.array(offsets[:-1] + np.where(is_listed, index, 0).astype(np.int64), mask=~is_listed)
    dropped = np.nan_to_num(as_numbers(fields[DROPPED]))
    own = {
        "timestamp": fields[TIME],
        "event_id": fields[EVENT],
        "item_id": uncoded(found.ids.take(shown)),
        "candidates": _lists(offsets, found.ids),
        "reward": pa.array(0.0 - as_numbers(fields[COST]), from_pandas=True),
        "propensity": pa.array(as_numbers(fields[PROBABILITY]), from_pandas=True),
        WEIGHT: pa.array(1.0 / np.maximum(1.0 - dropped, 1e-9)),
    }
    if EVENT not in found.fields:
        del own["event_id"]
    if dropped.any() and WEIGHT not in wanted.required and not wanted.takes_rest:
        raise BanditError(
            f'{path} has lines with a pdrop, and its start had none; set table.weight = "{WEIGHT}", and use a new --out'
        )

    candidates = {key: values for key, values in found.candidates.items() if not _is_no_feature(key, values, found.ids)}
    if wanted.takes_rest:
        candidates.pop(EXAMPLE_TAG, None)
        columns = {FEATURE + key: values for key, values in found.shared.items()}
        columns |= {OFFERED + key: _lists(offsets, values) for key, values in candidates.items()}
        yield Raw(path, name, found.lines, own | columns)
        return
    shared, of_candidates = _Side(found.shared, count, path), _Side(candidates, offsets[-1], path)
    columns = {}
    for key, asked in (wanted.required | wanted.optional).items():
        if key.startswith(OFFERED):
            columns[key] = _lists(offsets, of_candidates.take(asked))
        elif key == asked and key in own:
            columns[key] = own[key]
        elif key.startswith(KEPT) and of_candidates.has(asked):
            columns[key] = _lists(offsets, uncoded(of_candidates.take(asked)))
        elif key.startswith(FEATURE):
            columns[key] = shared.take(asked)
        elif key in wanted.required and not key.startswith(HINT):
            columns[key] = shared.take(asked, are_zeros=False)
    yield from (*shared.unused(), *of_candidates.unused())

    skipped = np.nan_to_num(as_numbers(fields[SKIPPED])) != 0
    if skipped.any():
        lines, ids = found.lines[skipped], as_text(fields[EVENT]).filter(skipped).fill_null("")
        texts = pc.utf8_slice_codeunits(text.take(lines), 0, 2_000) if text else pa.repeat("", len(lines))
        yield Duplicates(path, lines, ids, texts, NEVER_SHOWN)
        columns = {key: column.filter(~skipped) for key, column in columns.items()}
    yield Raw(path, name, found.lines[~skipped], columns, text)


def _is_no_feature(name: str, values: pa.Array, ids: pa.Array) -> bool:
    repeats_id = _last_part(name) == "id" and (values.equals(ids) or as_text(values).equals(uncoded(ids)))
    return repeats_id or name in NO_FEATURES


def _lists(offsets: np.ndarray, values: pa.Array) -> pa.Array:
    return pa.ListArray.from_arrays(offsets.astype(np.int32), values)


def _last_part(name: str) -> str:
    return name.rpartition(".")[2]


class _Side:
    """The visits' features or the candidates'. Each goes by its whole name, or by a last part that no other has."""

    def __init__(self, columns: Mapping[str, pa.Array], count: int, path: str) -> None:
        self._columns = columns
        self._count = count
        self._path = path
        self._unused = set(columns)

    def has(self, name: str) -> bool:
        return bool(self._matches(name))

    def _matches(self, name: str) -> list[str]:
        whole = [own for own in self._columns if fold(own) == fold(name.removeprefix(OF_CANDIDATE))]
        return whole or [own for own in self._columns if fold(_last_part(own)) == fold(name)]

    def take(self, name: str, are_zeros: bool = True) -> pa.Array:
        """To Vowpal Wabbit, the numbers that a line leaves out `are_zeros`."""
        matches = self._matches(name)
        if len(matches) > 1:
            raise BanditError(f"{self._path}: '{name}' could be {' or '.join(matches)}; give its whole name in [table]")
        if not matches:
            return pa.nulls(self._count, pa.string())
        self._unused -= set(matches)
        column = self._columns[matches[0]]
        is_numeric = pa.types.is_integer(column.type) or pa.types.is_floating(column.type)
        return column.fill_null(0) if is_numeric and are_zeros else column

    def unused(self) -> Iterator[Notice]:
        for name in sorted(self._unused)[:_NAMED_FEATURES]:
            yield Notice(Code.UNUSED_FEATURE, name, self._count - self._columns[name].null_count)


def short_names(names: Sequence[str], reserved: Sequence[str]) -> list[str]:
    """Each one's last part, unless another has it too."""
    counts = Counter(fold(_last_part(name)) for name in (*names, *reserved))
    return [_last_part(name) if counts[fold(_last_part(name))] == 1 else name for name in names]
