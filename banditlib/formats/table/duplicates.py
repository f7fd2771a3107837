"""Finding the rows that repeat an event, without holding all rows or their ids.

Each row has a key of 64 bits. Keys are dealt into groups, each group finds its own repeats, and the driver keeps one
bit for each line. A row without an event id is keyed by its values, and its repeats are only counted.
"""

import zlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from banditlib.compiled.hashes import mixed_with_numbers, mixed_with_texts
from banditlib.core.markers import DUPLICATE_ROW
from banditlib.core.times import HOUR
from banditlib.formats.records import REJECT_TEXT_LENGTH, Duplicates
from banditlib.formats.table.columns import FEATURE, Raw
from banditlib.formats.table.files import Read
from banditlib.formats.table.ids import event_id_text, whole_ids
from banditlib.formats.table.values import as_mask, is_text, lengths_of

_SUSPICIOUS_SHARE = 0.01
RESENT_WITHIN = HOUR  # After a longer gap an id may have been given out again.


class SurveyedFile(NamedTuple):
    """A file of one of the sources that are surveyed together."""

    source: int
    name: str


STORED = SurveyedFile(-1, "")  # Of the keys that the log already holds.


def row_keys(rows: pa.Table, finds_resent: bool = False) -> pa.Table:
    """For checked rows: `key` tells events apart. `user` and `content` show if two versions differ.

    If it `finds_resent` rows, none of the three depends on the time of a row that has an id.
    """
    time, reward = rows["time"].to_numpy(), rows["reward"].to_numpy()
    has_id = as_mask(rows["event_key"].combine_chunks().is_valid())
    user = mixed_with_texts(np.where(has_id & finds_resent, 0, time), rows["user_id"].combine_chunks())
    propensity = np.nan_to_num(rows["propensity"].to_numpy()).astype(np.float32)  # Exports differ in their last digits.
    content = mixed_with_numbers(mixed_with_numbers(user, reward), propensity.astype(np.float64))
    content = mixed_with_numbers(content, lengths_of(rows["candidates"]).astype(np.int64))
    for name in rows.column_names:
        if name.startswith(FEATURE) and is_text(rows[name]):
            content = mixed_with_texts(content, whole_ids(rows[name].combine_chunks()))

    keys = rows["id_key" if finds_resent else "event_key"].fill_null(0).to_numpy()
    if not has_id.all():
        keys = np.where(has_id, keys, mixed_with_texts(content, rows["item_id"].combine_chunks()))
    facts = {"reward": reward, "line": rows["line"], "has_id": has_id, "user": user.astype(np.int8)}
    return pa.table({"time": time, "key": keys, "content": content.astype(np.int16)} | facts)


def keys_to_store(rows: pa.Table, finds_resent: bool) -> pa.Table:
    """What later commands need, to know these rows again."""
    with_ids = rows.filter(rows["event_key"].is_valid()) if rows["event_key"].null_count else rows
    return row_keys(with_ids, finds_resent).select(["time", "key", "content"])


def restored_keys(stored: pa.Table) -> pa.Table:
    for name, value in {"reward": 0.0, "line": 0, "has_id": True, "user": pa.scalar(0, pa.int8())}.items():
        stored = stored.append_column(name, pa.repeat(value, len(stored)))
    return stored


def are_suspicious(identical: int, rows: int, identical_rewarded: int, rewarded: int) -> bool:
    """A join with a table of clicks repeats only the few rows that have one."""
    return identical > _SUSPICIOUS_SHARE * rows or identical_rewarded > _SUSPICIOUS_SHARE * rewarded


class Combined(NamedTuple):
    """The events of one file whose reward or outcomes are changed by further rows."""

    lines: np.ndarray
    values: np.ndarray  # For each line: the reward, and then the outcomes in order of name.


@dataclass
class Repeats:
    """What some keys show of one file."""

    packed_lines: list[bytes] = field(default_factory=list)  # Of the rows that repeat an event id.
    counts: Counter[str] = field(default_factory=Counter)  # By the kinds that `find_repeats` names.
    packed_combined: list[bytes] = field(default_factory=list)  # The lines that give an event a further reward.
    totals: list[Combined] = field(default_factory=list)

    def add(self, other: "Repeats") -> None:
        self.packed_lines += other.packed_lines
        self.counts.update(other.counts)
        self.packed_combined += other.packed_combined
        self.totals += other.totals

    def totals_by_line(self) -> Combined:
        """For one that has some."""
        lines = np.concatenate([part.lines for part in self.totals])
        values = np.concatenate([part.values for part in self.totals])
        order = np.argsort(lines)
        return Combined(lines[order], values[order])


def pack_lines(lines: np.ndarray) -> list[bytes]:
    return [zlib.compress(np.diff(np.sort(lines), prepend=0).tobytes(), 1)] if len(lines) else []


def line_bits(packed_lines: Sequence[bytes]) -> bytes:
    bits = np.zeros(0, np.uint8)
    for packed in packed_lines:
        lines = np.frombuffer(zlib.decompress(packed), np.int64).cumsum()
        bits = np.pad(bits, (0, max(0, lines[-1] // 8 + 1 - len(bits))))
        np.bitwise_or.at(bits, lines // 8, (1 << lines % 8).astype(np.uint8))
    return bits.tobytes()


def origin_order(origin: SurveyedFile) -> tuple[bool, int, str, int]:
    """Of two files, the one with the shorter name is the original: a second download is `clicks (1).csv`."""
    return origin != STORED, len(origin.name), origin.name, origin.source


class Suspects(NamedTuple):
    """The rows that share their key with another."""

    origins: list[SurveyedFile]  # In `origin_order`.
    origin_of_row: np.ndarray
    keys: pa.Table


def repeated_rows(parts: Sequence[tuple[SurveyedFile, pa.Table]]) -> Suspects | None:
    origins = sorted({origin for origin, _ in parts}, key=origin_order)
    numbers = {origin: number for number, origin in enumerate(origins)}
    keys = pa.concat_tables([part for _, part in parts], promote_options="default")  # Stored keys have no outcomes.
    origin_of_row = np.repeat([numbers[origin] for origin, _ in parts], [len(part) for _, part in parts])

    # Sorting the keys alone is many times quicker, and most have no repeat.
    ordered = np.sort(keys["key"].to_numpy())
    repeated = pa.array(ordered[1:][ordered[1:] == ordered[:-1]])
    if not len(repeated):
        return None
    rows = np.flatnonzero(as_mask(pc.is_in(keys["key"].combine_chunks(), repeated)))
    return Suspects(origins, origin_of_row[rows], keys.take(rows))


def find_repeats(parts: Sequence[tuple[SurveyedFile, pa.Table]]) -> dict[SurveyedFile, Repeats]:
    """Of the rows with one key and time, a stored one is kept, or else the one with the highest reward.

    That choice does not depend on the order of files or rows, and a later export has seen more of the rewards.
    A row that differs from the one before it only in a slightly later time was sent again.
    """
    suspects = repeated_rows(parts)
    if suspects is None:
        return {}
    origins, origin, keys = suspects
    names = ("time", "key", "content", "reward", "line", "has_id", "user")
    time, key, content, reward, line, has_id, user = (keys[name].to_numpy() for name in names)
    is_new = np.array([one != STORED for one in origins])[origin]
    order = np.lexsort((line, origin, content, -reward, is_new, time, key))
    time, key, content, reward, line, has_id, user, origin, is_new = (
        column[order] for column in (time, key, content, reward, line, has_id, user, origin, is_new)
    )

    starts_event = np.append(True, (key[1:] != key[:-1]) | (time[1:] != time[:-1]))
    kept_row = np.flatnonzero(starts_event)[starts_event.cumsum() - 1]
    kept = np.flatnonzero(starts_event)
    before, after = kept[:-1], kept[1:]
    is_alike = (key[after] == key[before]) & (content[after] == content[before])
    is_resent = np.zeros(len(key), bool)
    is_resent[after] = is_alike & (time[after] - time[before] <= RESENT_WITHIN)
    repeats = (~starts_event | is_resent) & is_new
    kinds = {
        "duplicate": repeats & has_id,
        "conflicting": repeats & has_id & (content != content[kept_row]),
        "of another user": repeats & has_id & (origin == origin[kept_row]) & (user != user[kept_row]),
        "identical": repeats & ~has_id,
        "rewarded": repeats & ~has_id & (reward != 0),
    }
    found = {}
    for number in np.unique(origin[repeats]).tolist():
        own = origin == number
        counts = Counter({kind: int((rows & own).sum()) for kind, rows in kinds.items()})
        found[origins[number]] = Repeats(pack_lines(line[kinds["duplicate"] & own]), counts)
    return found


class DuplicateLines(NamedTuple):
    """Which rows of one source are left out."""

    bits: Mapping[str, bytes]  # By the file's name, one for each line.
    copies: frozenset[str] = frozenset()  # The names of the files that are left out whole.
    reason: str = DUPLICATE_ROW

    def among(self, name: str, lines: np.ndarray) -> np.ndarray:
        if name in self.copies:
            return np.ones(len(lines), bool)
        bits = np.frombuffer(self.bits.get(name, b""), np.uint8)
        found = lines // 8 < len(bits)
        found[found] = bits[lines[found] // 8] >> lines[found] % 8 & 1
        return found


def without_duplicates(read: Read, duplicates: DuplicateLines) -> Read:
    for record in read:
        repeated = duplicates.among(record.name, record.lines) if isinstance(record, Raw) else None
        if isinstance(record, Raw) and repeated is not None and repeated.any():
            yield from _split(record, repeated, duplicates.reason)
        else:
            yield record


def _split(raw: Raw, repeated: np.ndarray, reason: str) -> Iterator[Raw | Duplicates]:
    lines = raw.lines[repeated]
    ids = event_id_text(raw.columns.get("event_id", pa.nulls(len(repeated)))).filter(repeated).fill_null("")
    texts = raw.text.take(lines) if raw.text else pa.repeat("", len(lines))
    yield Duplicates(raw.path, lines, ids, pc.utf8_slice_codeunits(texts, 0, REJECT_TEXT_LENGTH), reason)
    kept = pa.array(~repeated)
    yield raw._replace(lines=raw.lines[~repeated], columns={key: own.filter(kept) for key, own in raw.columns.items()})
