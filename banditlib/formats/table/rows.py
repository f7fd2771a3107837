"""Checking raw rows, and giving those that pass one set of types."""

import json
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from banditlib.compiled.hashes import counter_order, mixed_with_texts
from banditlib.core.encoding import Encoding
from banditlib.core.errors import BanditError
from banditlib.core.events import ANONYMOUS, MAX_POOL_SIZE
from banditlib.core.extras import CODED_LISTS, KEPT, OUTCOME, POSITION, UNPINNED, WEIGHT
from banditlib.formats.pools import check_pools
from banditlib.formats.records import REJECT_TEXT_LENGTH, Reject
from banditlib.formats.table.coded import as_coded_lists, codes_of
from banditlib.formats.table.columns import FEATURE, OFFERED, Raw, is_categorical, is_numberless, is_words
from banditlib.formats.table.features import Encoder
from banditlib.formats.table.kept import is_position, kept_text
from banditlib.formats.table.lists import as_feature, as_tags, compact
from banditlib.formats.table.offers import as_offered, offer_faults
from banditlib.formats.table.settings import TableSettings
from banditlib.formats.table.values import (
    NO_TIME,
    as_mask,
    as_numbers,
    as_text,
    as_times,
    contains_bytes,
    lacks_number,
    lengths_of,
    matching,
    offsets_of,
)

# Within these, sums of squared weighted rewards stay far from overflow.
MAX_REWARD = 1e12
MIN_PROPENSITY = 1e-12
MAX_WEIGHT = 10_000  # A policy may learn from a row so many times.

_ROUNDED_ID = r"^\d\.\d+[eE]\+\d+$"


class Checked(NamedTuple):
    """`rows` has file, line, time, user_id, item_id, reward, propensity, candidates, the `_identities` and features.

    A feature is text or lists of numbers. An optional column that the file lacks is all null, and the user of an
    anonymous visit is ANONYMOUS. Any candidate features follow, and then the extras under their keys.
    """

    rows: pa.Table
    rejects: Iterator[Reject]  # Made only if they are read.


def check_rows(raw: Raw, settings: TableSettings, encoding: Encoding | None = None, keyed: bool = True) -> Checked:
    """Without an `encoding` it is not known which features are numbers, so they go unchecked.

    The kept columns, in which no value is a fault, are then left out. Only `keyed` rows have the `_identities`.
    """
    if encoding is not None:
        _check_user_ids(raw, encoding)
    count = len(raw.lines)
    faults = Faults(raw)
    # A row is rejected for its first fault, so the order of these checks decides the reason.
    time = _times(raw, settings, faults)
    user = _users(raw, faults) if "user_id" in raw.columns else pa.nulls(count, pa.string())
    item = checked_ids(raw, "item_id", faults)
    reward = _rewards(raw, faults)
    has_propensities = "propensity" in raw.columns and count > 0
    propensity = _propensities(raw, faults) if has_propensities else np.full(count, np.nan)
    has_candidates = "candidates" in raw.columns
    candidates = _candidates(raw, item, settings, faults) if has_candidates else pa.nulls(count, CODED_LISTS)
    extras = {key: _outcomes(raw, key, faults) for key in raw.columns if key.startswith(OUTCOME)}
    if POSITION in raw.columns:
        extras |= _positions(raw, candidates, faults)
    if WEIGHT in raw.columns:
        extras[WEIGHT] = _weights(raw, faults)
    offers = {key: convert(raw, key, as_offered) for key in raw.columns if key.startswith(OFFERED)}
    for fault in offer_faults(offers, lengths_of(candidates), encoding) if offers else ():
        faults.add(*fault)
    features = feature_columns(raw, settings)
    if encoding is not None:
        extras |= {key: kept_text(column) for key, column in raw.columns.items() if key.startswith(KEPT)}
        features, feature_faults = Encoder.of(encoding, "user").read(features)
        for fault in feature_faults:
            faults.add(fault.rows, fault.reason, fault.text)

    columns = {
        "file": pa.repeat(raw.name, count),
        "line": raw.lines,
        "time": time,
        "user_id": user,
        "item_id": item,
        "reward": reward,
        "propensity": pa.array(propensity, from_pandas=True),
        "candidates": candidates,
    }
    if keyed:
        columns |= _identities(raw, np.zeros_like(time) if settings.combining else time, item)
    rows = pa.table(columns | features | offers | extras)
    good_rows = rows.filter(~faults.bad) if faults.bad.any() else rows
    return Checked(good_rows, faults.rejects())


def _identities(raw: Raw, times: np.ndarray, items: pa.Array) -> dict[str, pa.Array]:
    """Numbers stand for an event id, which is often longer than the rest of its row. Only `id_key` ignores the time."""
    if "event_id" not in raw.columns:
        return dict.fromkeys(("event_key", "id_key", "id_order"), pa.nulls(len(times), pa.int64()))
    ids = convert(raw, "event_id", as_text)
    numbers = {
        "event_key": mixed_with_texts(mixed_with_texts(times, items), ids),
        "id_key": mixed_with_texts(mixed_with_texts(np.zeros_like(times), items), ids),
        "id_order": counter_order(ids),
    }
    missing = as_mask(ids.is_null())
    return {name: pa.array(values, mask=missing) for name, values in numbers.items()}


def _check_user_ids(raw: Raw, encoding: Encoding) -> None:
    is_clustered = encoding.centres is not None
    if "user_id" in raw.columns and is_clustered:
        raise BanditError(f"{raw.path} has a column of user ids, and the start of the log had none")
    if "user_id" not in raw.columns and not is_clustered:
        raise BanditError(f"{raw.path} has no column of user ids, and the start of the log had one")


def convert(raw: Raw, key: str, to: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return to(raw.columns[key], *arguments)
    except pa.ArrowException:
        kind = raw.columns[key].type
        raise BanditError(f"{raw.path}: cannot read {key.replace(':', ' ', 1)} from a column of type {kind}") from None


def feature_columns(raw: Raw, settings: TableSettings) -> dict[str, pa.Array]:
    columns = {}
    for key in raw.columns:
        if key.startswith(FEATURE):
            as_named = as_tags if is_words(key, settings) else as_text if is_categorical(key, settings) else None
            columns[key] = convert(raw, key, as_named or as_feature)
    return columns


def compacted(rows: pa.Table, settings: TableSettings) -> pa.Table:
    """For rows that wait on the driver for an encoding: lists that are written as text become typed."""
    for place, key in enumerate(rows.column_names):
        if key.startswith(FEATURE) and not is_numberless(key, settings):
            rows = rows.set_column(place, key, compact(rows[key].combine_chunks()))
    return rows


class Faults:
    """Each bad row's first fault."""

    def __init__(self, raw: Raw) -> None:
        self._raw = raw
        self.bad = np.zeros(len(raw.lines), bool)
        self._found: list[tuple[np.ndarray, str, pa.Array]] = []
        for fault in raw.faults:
            self.add(*fault)

    def add(self, rows: np.ndarray, reason: str, values: pa.Array) -> None:
        self._found.append((np.flatnonzero(rows & ~self.bad), reason, values))
        self.bad |= rows

    def rejects(self) -> Iterator[Reject]:
        """An empty row is dropped without one."""
        raw = self._raw
        for rows, reason, values in self._found:
            for row in rows.tolist():
                line = int(raw.lines[row])
                if raw.text:
                    text = raw.text.at(line)
                    empty = not text.strip(' \t,;|"{}')
                else:
                    record = {key: _shown(column[row]) for key, column in raw.columns.items()}
                    text = json.dumps(record)
                    empty = not any(record.values())
                if not empty:
                    yield Reject(raw.path, line, reason, _shown(values[row])[:100], text[:REJECT_TEXT_LENGTH])


def _shown(value: pa.Scalar) -> str:
    try:
        if isinstance(value, pa.ListScalar) and value.is_valid:
            return str(value.values[: REJECT_TEXT_LENGTH // 2].to_pylist())  # The rest would be cut off.
        return str(value) if value.is_valid else ""
    except (OverflowError, ValueError):  # A time that Python cannot hold.
        return str(value.value)


def checked_ids(raw: Raw, key: str, faults: Faults) -> pa.Array:
    ids = convert(raw, key, as_text)
    faults.add(as_mask(ids.is_null()), f"the {key} is missing", ids)
    _reject_rounded(ids, key, faults)
    return ids


def _users(raw: Raw, faults: Faults) -> pa.Array:
    ids = convert(raw, "user_id", as_text)
    _reject_rounded(ids, "user_id", faults)
    return ids.fill_null(ANONYMOUS)


def _reject_rounded(ids: pa.Array, key: str, faults: Faults) -> None:
    if contains_bytes(ids, b"+"):
        faults.add(matching(ids, _ROUNDED_ID), f"the {key} was rounded as a number; save it as text", ids)


def _times(raw: Raw, settings: TableSettings, faults: Faults) -> np.ndarray:
    times = convert(raw, "timestamp", as_times, settings.time_format)
    if settings.time_format:
        reason = "the timestamp is not as table.time_format says"
    else:
        reason = "the timestamp is not a whole date in a known spelling (table.time_format sets others)"
    faults.add(times == NO_TIME, reason, raw.columns["timestamp"])
    return times


def _rewards(raw: Raw, faults: Faults) -> np.ndarray:
    rewards = _numbers(raw, "reward", faults)
    faults.add(np.abs(rewards) > MAX_REWARD, f"the reward is beyond ±{MAX_REWARD:g}", raw.columns["reward"])
    return rewards


def _outcomes(raw: Raw, key: str, faults: Faults) -> pa.Array:
    """Null where there is no value, as is usual for the revenue of a visit that bought nothing."""
    given = raw.columns[key]
    numbers = convert(raw, key, as_numbers)
    unusable = ~(np.abs(numbers) <= MAX_REWARD)
    if unusable.any():
        reason = f"the outcome '{key.removeprefix(OUTCOME)}' is not a number within ±{MAX_REWARD:g}"
        faults.add(unusable & ~lacks_number(as_text(given)), reason, given)
    return pa.array(numbers, mask=unusable)


def _positions(raw: Raw, candidates: pa.Array, faults: Faults) -> dict[str, pa.Array]:
    """The candidates of a page with pins are only those of its other slots."""
    given = raw.columns[POSITION]
    numbers = _numbers(raw, POSITION, faults)
    usable = is_position(numbers)
    faults.add(~usable, f"the position is not a whole number from 0 to {MAX_POOL_SIZE:,}", given)
    columns = {POSITION: pa.array(np.where(usable, numbers, 0).astype(np.int32))}
    if UNPINNED in raw.columns:
        unpinned = convert(raw, UNPINNED, as_numbers)
        unpinned = np.where(is_position(unpinned), unpinned, 0)
        columns[UNPINNED] = pa.array(unpinned.astype(np.int32))
        numbers = np.where(unpinned > 0, unpinned, numbers)
    if "candidates" in raw.columns:
        too_late = numbers > lengths_of(candidates)
        faults.add(too_late, "the position is beyond the number of candidates, which must be the whole page's", given)
    return columns


def _weights(raw: Raw, faults: Faults) -> pa.Array:
    weights = _numbers(raw, WEIGHT, faults)
    reason = f"the weight is not a number of events from 1 to {MAX_WEIGHT:,}"
    faults.add((weights < 1) | (weights > MAX_WEIGHT), reason, raw.columns[WEIGHT])
    return pa.array(weights)


def _propensities(raw: Raw, faults: Faults) -> np.ndarray:
    given = raw.columns["propensity"]
    propensities = _numbers(raw, "propensity", faults)
    faults.add(propensities == 0, "the propensity is outside (0, 1]; if it was rounded, export all its digits", given)
    faults.add((propensities <= 0) | (propensities > 1), "the propensity is outside (0, 1]", given)
    faults.add(propensities < MIN_PROPENSITY, f"the propensity is below {MIN_PROPENSITY:g}", given)
    return propensities


def _numbers(raw: Raw, key: str, faults: Faults) -> np.ndarray:
    given = raw.columns[key]
    numbers = convert(raw, key, as_numbers)
    unread = ~np.isfinite(numbers)
    if unread.any():
        text = as_text(given)
        faults.add(as_mask(text.is_null()), f"the {key} is missing", given)
        advice = 'for a decimal comma in CSV, set table.decimal = ","'
        faults.add(matching(text, r"^-?\d*,\d+$"), f"the {key} has a comma ({advice})", given)
        faults.add(unread, f"the {key} is not a finite number", given)
    return numbers


def _candidates(raw: Raw, shown: pa.Array, settings: TableSettings, faults: Faults) -> pa.Array:
    given = raw.columns["candidates"]
    lists = convert(raw, "candidates", as_coded_lists, settings.list_separator)
    sizes = lengths_of(lists)
    faults.add(sizes == 0, "the candidates are missing or not a list", given)
    faults.add(sizes > MAX_POOL_SIZE, f"there are more than {MAX_POOL_SIZE:,} candidates", given)

    entries = lists.flatten()
    if entries.null_count:
        row_of_entry = np.repeat(np.arange(len(lists)), sizes)
        lacks_an_id = np.zeros(len(lists), bool)
        lacks_an_id[row_of_entry[as_mask(entries.is_null())]] = True
        faults.add(lacks_an_id, "a candidate has no id", given)

    # The last number stands for a missing id.
    ids = pa.concat_arrays([entries.dictionary, shown.fill_null(""), pa.array([""])]).dictionary_encode()
    numbers, first_shown = ids.indices.to_numpy(), len(entries.dictionary)
    items = numbers.take(codes_of(entries, missing=-1))
    repeats, absent = check_pools(offsets_of(sizes), items, numbers[first_shown:-1], len(ids.dictionary))
    faults.add(repeats, "the candidates list an item twice", given)
    unsplit = "the shown item is not among its candidates, which are one id (table.list_separator splits them)"
    faults.add(absent & (sizes == 1), unsplit, shown)
    faults.add(absent, "the shown item is not among its candidates", shown)
    return lists
