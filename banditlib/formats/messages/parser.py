"""Parsing impressions and rewards by the rules of the `table` format. Nothing here needs Spark.

No payload is an error: what cannot be read becomes a Reject.
"""

import io
import json
import pickle
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from banditlib.core.encoding import Encoding, Numeric
from banditlib.core.errors import BanditError, is_passing
from banditlib.core.extras import KEPT, OUTCOME, POSITION, conformed
from banditlib.core.messages import CANDIDATE_FEATURES, NEVER_SHOWN_KEY, NO_ITEM, PARSED, RECORD_KEYS, SERVED_KEYS
from banditlib.core.notices import Code, Notice
from banditlib.formats.lines import MAX_LINE_BYTES, open_bytes
from banditlib.formats.messages.columns import Carried, served_columns
from banditlib.formats.messages.lines import FRAME_BYTES, Lines, MessageLines, line_chunks, regular_messages, unframed
from banditlib.formats.records import REJECT_TEXT_LENGTH, Reject
from banditlib.formats.table.columns import FEATURE, HINT, OFFERED, Raw, Wanted, fold, log_columns
from banditlib.formats.table.files import is_table, read_file
from banditlib.formats.table.ids import NO_USER, R_NULL, event_id_text, whole_ids, without
from banditlib.formats.table.json_lines import read_json_lines, unaltered_columns
from banditlib.formats.table.kept import position_evidence
from banditlib.formats.table.mending import mend
from banditlib.formats.table.rows import Faults, check_rows, checked_ids, convert
from banditlib.formats.table.settings import TableSettings
from banditlib.formats.table.spelling import Evidence, Habits, Spelling
from banditlib.formats.table.values import as_mask, as_numbers, as_text

_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_NAMED_FEATURES = 20
_SPOOL_BYTES = 2**26  # What a file gives beyond this waits on disk.

Message = tuple[int, bytes | None]  # A line number or an offset, and its payload.
Part: TypeAlias = pa.Table | Reject | Notice


def table_encoding(encoding: Encoding) -> Encoding:
    """A Yahoo log's encoding as a table's: features named by their index, taken as they are, after the constant."""
    if encoding.dialect is None:
        return encoding
    user_columns = _numbered_features(encoding.user_features)
    item_columns = _numbered_features(encoding.item_features)
    return encoding.model_copy(update={"user_columns": user_columns, "item_columns": item_columns})


def _numbered_features(width: int) -> tuple[Numeric, ...]:
    return tuple(Numeric(name=str(index), mean=0.0, scale=1.0) for index in range(2, width + 1))


@dataclass(frozen=True)
class MessageParser:
    settings: TableSettings
    event_id: str
    joined: bool  # Whether rewards are a stream of their own.
    encoding: Encoding
    latest_time: int  # A later message would push the clock ahead, and make all that follow it late.
    sampled_rows: int = 0  # How many impressions' features the driver wants to see.

    @property
    def feature_names(self) -> list[str]:
        return [feature.name for feature in self.encoding.user_columns]

    def parse_file(
        self, path: str, content: bytes | Path, is_reward: bool, span: range | None = None
    ) -> Iterator[Part]:
        """`content` is the file's bytes, or where they are on this machine. A `span` is one task's share of them."""
        if isinstance(content, Path):
            yield from self._parse_all_or_nothing(content, path, is_reward, span)
            return
        with tempfile.TemporaryDirectory() as folder:
            copy = Path(folder, path.rpartition("/")[2][-100:])  # Its end tells the format; the whole may be too long.
            copy.write_bytes(content)
            yield from self._parse_all_or_nothing(copy, path, is_reward, None)

    def _parse_all_or_nothing(self, local: Path, path: str, is_reward: bool, span: range | None) -> Iterator[Part]:
        """A file that turns out to be damaged gives no message, so a mended copy repeats none."""
        name = path.rpartition("/")[2]
        with closing(_WaitingParts()) as parts:
            try:
                for part in self._parse_local(local, name, path, is_reward, span):
                    parts.add(part)
            except (BanditError, ValueError, OSError, pa.ArrowException) as error:
                if is_passing(error):
                    raise  # A reject is final, and would lose the file's messages.
                yield Reject(path, 0, "the file cannot be read", str(error).replace(str(local), name), "")
                return
            yield from parts

    def _parse_local(self, local: Path, name: str, path: str, is_reward: bool, span: range | None) -> Iterator[Part]:
        if not holds_json(name):
            yield from self._parse_table(local, name, path, is_reward)
            return
        with open_bytes(local) as stream:
            if span is not None and not isinstance(stream.raw, io.FileIO):  # Gzip cannot be shared after all.
                if span.start:
                    return
                span = None
            for lines in line_chunks(stream, span):
                yield from self.parse_many(path, lines, is_reward)

    def _parse_table(self, local: Path, name: str, path: str, is_reward: bool) -> Iterator[Part]:
        """It is read twice, since how it spells its values is judged from whole columns."""
        wanted = self._wanted(is_reward, has_header=True)
        evidence = Evidence()
        for record in read_file(str(local), name, wanted, self.settings):
            if isinstance(record, Raw):
                evidence.observe(record, self.settings)
        spelling = evidence.spelling(self.settings, Habits.of(self.encoding))
        evidence.refuse_doubtful_numbers(spelling, self.settings)
        yield from evidence.notices(spelling, self.settings)
        yield from self._check_all(read_file(str(local), name, wanted, self.settings), spelling, path, is_reward)

    def parse_together(self, files: Sequence[tuple[str, bytes]], is_reward: bool) -> Iterator[Part]:
        """Small files of plain JSON Lines, each with its path. Every step has a fixed cost, which they then share."""
        chunks = [(path, lines) for path, content in files for lines in line_chunks(io.BytesIO(content))]
        if not chunks:
            return
        paths = pa.concat_arrays([pa.repeat(path, len(lines.numbers)) for path, lines in chunks])
        numbers = np.concatenate([lines.numbers for _, lines in chunks])
        together = Lines(np.arange(len(numbers)), pa.concat_arrays([lines.payloads for _, lines in chunks]))
        for part in self.parse_many("", together, is_reward):
            yield _with_true_lines(_with_true_files(part, paths), numbers)

    def parse_many(self, file: str, lines: Lines, is_reward: bool) -> Iterator[Part]:
        """What `parse_messages` gives, several times sooner."""
        wanted = self._wanted(is_reward)
        payloads = unframed(lines.payloads)
        texts = MessageLines(payloads)
        is_left = np.ones(len(payloads), bool)
        regular = regular_messages(payloads, self.settings.candidates or "candidates")
        for places, table in () if self.encoding.dialect or wanted.is_nested else regular:
            try:
                columns = unaltered_columns(table, wanted, self.settings)
                if columns is None:
                    continue
                raw = Raw("the message", file, places, columns, texts)
                parts = list(self._check_all([raw], self._lone_spelling(), file, is_reward))
            except (BanditError, ValueError, pa.ArrowException):
                continue
            is_left[places] = False
            decisions = table
            if {"model_version", self._position} <= {*table.schema.names}:
                decisions = table.filter(list(map(_opens_page, table[self._position].to_pylist())))
            counts = {name: len(decisions) - decisions[name].null_count for name in table.schema.names}
            yield from _unused_features(wanted, counts, table[:1].to_pylist()[0])
            yield from (_with_true_lines(part, lines.numbers) for part in parts)
        if is_left.any():
            left = zip(lines.numbers[is_left].tolist(), lines.payloads.filter(is_left).to_pylist(), strict=True)
            yield from self.parse_messages(file, left, is_reward)

    def parse_messages(self, file: str, messages: Iterable[Message], is_reward: bool) -> Iterator[Part]:
        # Messages with the same keys are read together, so that none is judged by what its neighbours hold.
        lines_by_keys: dict[tuple[str, ...], list[int]] = defaultdict(list)
        texts_by_keys: dict[tuple[str, ...], list[str]] = defaultdict(list)
        for line, payload in messages:
            try:
                keys, text = self._one_line(_unframed(payload or b""))
            except (ValueError, RecursionError):
                excerpt = (payload or b"")[:REJECT_TEXT_LENGTH].decode(errors="replace")
                detail = "it may be Avro or Protobuf, which are not read" if _is_framed(payload or b"") else ""
                yield Reject(file, line, "the message is not one JSON object of at most 1 MiB", detail, excerpt)
            else:
                lines_by_keys[keys].append(line)
                texts_by_keys[keys].append(text)
        for keys, texts in texts_by_keys.items():
            lines = np.array(lines_by_keys[keys])
            decisions = len(texts)
            if {"model_version", self._position} <= {*keys}:
                decisions = sum(_opens_page(json.loads(text)[self._position]) for text in texts)
            yield from _unused_features(self._wanted(is_reward), dict.fromkeys(keys, decisions), json.loads(texts[0]))
            for part in self._parse_alike(file, texts, is_reward):
                yield _with_true_lines(part, lines)

    @property
    def _position(self) -> str:
        return self.settings.position or POSITION

    def _parse_alike(self, file: str, texts: list[str], is_reward: bool) -> list[Part]:
        """Messages that have the same keys. Each one's line is its place in `texts`."""
        block = "".join(f"{text}\n" for text in texts)
        try:
            read = read_json_lines([(0, block)], "the message", file, self._wanted(is_reward), self.settings)
            return list(self._check_all(read, self._lone_spelling(), file, is_reward))
        except (BanditError, ValueError, pa.ArrowException) as error:
            reason, _, detail = str(error).partition("; ")
            return [Reject(file, place, reason, detail, text[:REJECT_TEXT_LENGTH]) for place, text in enumerate(texts)]

    def _lone_spelling(self) -> Spelling:
        """Which messages share a micro-batch is chance, so the settings and the run's encoding alone decide."""
        numeric = [FEATURE + feature.name for feature in self.encoding.user_columns if isinstance(feature, Numeric)]
        numeric += [OUTCOME + name for name in self.settings.outcomes]
        return Spelling(
            whole_ids=bool(self.encoding.whole_ids),
            day_first=self.encoding.day_first,
            rounded_times=True,
            decimals=tuple((key, self.settings.decimal) for key in ("reward", "propensity", *numeric)),
            message_clock=self.latest_time,
        )

    def _one_line(self, payload: bytes) -> tuple[tuple[str, ...], str]:
        """The keys of a message, and its JSON on one line. Anything but one object is a ValueError."""
        if len(payload) > MAX_LINE_BYTES:
            raise ValueError
        text = payload.decode("utf-8-sig")
        record = json.loads(text)
        if not isinstance(record, dict) or not record:
            raise ValueError
        if self.encoding.dialect and isinstance(record.get("context"), list):
            context = record.pop("context")
            record |= {str(index): value for index, value in enumerate(context, 1)}
            text = json.dumps(record)
        text = text.strip()
        # A null is an absent key, as it is in a message made from a row of a Delta table.
        if None in record.values() or "\n" in text or "\r" in text:
            record = {key: value for key, value in record.items() if value is not None}
            text = json.dumps(record)
        return tuple(record), text

    def table_columns(self, is_reward: bool) -> Wanted:
        """Those of a source whose rows all have the same."""
        return self._wanted(is_reward, has_header=True)

    def _wanted(self, is_reward: bool, has_header: bool = False) -> Wanted:
        settings = self.settings
        identity = {"event_id": self.event_id} if self.event_id else {}
        outcomes = {OUTCOME + name: name for name in settings.outcomes}
        if is_reward:
            optional = {"timestamp": settings.timestamp, "item_id": settings.item_id} | outcomes
            optional[NEVER_SHOWN_KEY] = NEVER_SHOWN_KEY
            return Wanted(identity | {"reward": settings.reward}, optional, "")
        in_a_log = log_columns(
            settings.model_copy(update={"user_features": (), "candidate_features": (), "event_id": ""})
        )
        required = dict(in_a_log.required)
        # As in a table, a feature without a value counts as its mean.
        optional = in_a_log.optional | {FEATURE + name: name for name in self.feature_names}
        optional |= {OFFERED + feature.name: feature.name for feature in self.encoding.candidate_columns}
        optional |= {key: key for key in SERVED_KEYS}
        if not has_header:  # A message leaves out the keys for which it has no value.
            optional |= {key: required.pop(key) for key in list(required) if key.startswith((KEPT, OUTCOME))}
        if self.joined:
            optional |= {key: required.pop(key) for key in outcomes if key in required}
            optional["reward"] = required.pop("reward")  # Only to say that it is ignored.
            required |= identity
        else:
            optional |= identity
        if "user_id" in required and not has_header:  # The message of an anonymous visit leaves the key out.
            optional["user_id"] = required.pop("user_id")
        if "user_id" in optional and has_header and self.encoding.centres is None:
            required["user_id"] = optional.pop("user_id")
        return Wanted(required, optional, in_a_log.features_setting)

    def _check_all(self, read: Iterable[Any], spelling: Spelling, file: str, is_reward: bool) -> Iterator[Part]:
        for record in read:
            if isinstance(record, Reject):
                yield record._replace(file=file)
            elif isinstance(record, Raw):
                yield from self._mend_and_check(record, spelling, file, is_reward)
            elif isinstance(record, Notice):
                yield record

    def _mend_and_check(self, raw: Raw, spelling: Spelling, file: str, is_reward: bool) -> Iterator[Part]:
        columns = dict(raw.columns)
        for key, column in columns.items():
            is_unused = key.startswith(HINT) and key.removeprefix(HINT) not in self.feature_names
            if is_unused and position_evidence(column).get("later slot"):
                yield Notice(Code.UNUSED_POSITION, key.removeprefix(HINT))
        join_keys = {}
        if self.joined:
            for key in [] if is_reward else [key for key in columns if key.startswith(("reward", OUTCOME))]:
                yield from _ignored_rewards(columns.pop(key))
            # A table's row does without an id that was rounded. Here it is needed, and so is left to be rejected.
            ids = without(event_id_text(columns["event_id"]), (*NO_USER, R_NULL))
            join_keys["event_id"] = whole_ids(ids) if spelling.whole_ids else ids
            del columns["event_id"]
        offered = tuple(feature.name for feature in self.encoding.candidate_columns)
        settings = self.settings.model_copy(update={"candidate_features": offered})  # With any that it started from.
        for record in mend(raw._replace(columns=columns), settings, spelling):
            if isinstance(record, Raw):
                yield from self._check(record._replace(columns=record.columns | join_keys), file, is_reward)
            else:
                yield record

    def _check(self, raw: Raw, file: str, is_reward: bool) -> Iterator[Part]:
        columns = dict(raw.columns)
        untimed = "timestamp" not in columns
        if is_reward and "item_id" in columns:
            columns["item_id"] = columns["item_id"].fill_null(NO_ITEM)
        named_cluster = columns.pop("user_id", None) if self.encoding.centres is not None else None
        raw = raw._replace(columns=self._fillers(len(raw.lines), is_reward) | columns)
        rows, rejects = check_rows(raw, self.settings, None if is_reward else self.encoding, keyed=False)
        yield from (reject._replace(file=file) for reject in rejects)

        # The rows that are left must also pass the checks that only messages have.
        places = np.searchsorted(raw.lines, rows["line"].to_numpy())
        kept_columns = columns
        if len(places) < len(raw.lines):
            kept_columns = {key: column.take(places) for key, column in columns.items()}
        kept = raw._replace(lines=raw.lines[places], columns=kept_columns, faults=())
        faults = Faults(kept)
        times = rows["time"].combine_chunks()
        if self.joined:
            event_id = checked_ids(kept, "event_id", faults)
        else:
            event_id = as_text(kept.columns.get("event_id", pa.nulls(len(rows))))
        faults.add(times.to_numpy() > self.latest_time, "the timestamp is in the future", times)
        yield from (reject._replace(file=file) for reject in faults.rejects())

        parsed = {name: rows[name] for name in PARSED.names if name in rows.column_names} | {
            "time": pa.nulls(len(rows)) if untimed else times,
            "event_id": event_id,
            "is_reward": pa.repeat(is_reward, len(rows)),
            "file": pa.repeat(file, len(rows)),
            "is_learnt": pa.repeat(False, len(rows)),
        }
        parsed |= Carried.of(self.encoding, self.settings).packed(rows) | served_columns(kept.columns, len(rows))
        if NEVER_SHOWN_KEY in kept.columns:
            parsed[NEVER_SHOWN_KEY] = pa.array(convert(kept, NEVER_SHOWN_KEY, as_numbers) == 1)
        if named_cluster is not None:
            parsed["user_id"] = self._unless_features(as_text(named_cluster.take(places)), rows)
        messages = conformed(pa.table(parsed), PARSED)
        yield messages.filter(~faults.bad) if faults.bad.any() else messages

    def _fillers(self, count: int, is_reward: bool) -> dict[str, pa.Array]:
        """Stand-ins for what a kind of message lacks, so that the table's checks can serve both kinds."""
        roles = {
            "timestamp": pa.repeat(pa.scalar(0, pa.timestamp("us")), count),
            "reward": pa.repeat(0.0, count),
            "item_id": pa.repeat(NO_ITEM, count),
        }
        if self.encoding.centres is None and not is_reward:
            roles["user_id"] = pa.nulls(count, pa.string())
        if not is_reward:
            roles |= {OFFERED + feature.name: pa.nulls(count) for feature in self.encoding.candidate_columns}
        return roles | {FEATURE + name: pa.nulls(count) for name in self.feature_names}

    def _unless_features(self, ids: pa.Array, rows: pa.Table) -> pa.Array:
        """Features decide the cluster. Without any, it is the one that the service ranked for."""
        clusters = pa.array([str(number) for number in range(len(self.encoding.centres or ()))])
        usable = pc.is_in(ids, clusters)
        for name in self.feature_names:
            usable = pc.and_(usable, rows[FEATURE + name].combine_chunks().is_null())
        return pc.if_else(usable, ids, None)


class _WaitingParts:
    """In memory, and on disk beyond a size."""

    def __init__(self) -> None:
        self._held: list[Part] = []
        self._bytes = self._spilt = 0
        self._file = tempfile.SpooledTemporaryFile(1)  # noqa: SIM115  # It is opened by the first write.

    def add(self, part: Part) -> None:
        self._bytes += part.get_total_buffer_size() if isinstance(part, pa.Table) else REJECT_TEXT_LENGTH
        if self._bytes <= _SPOOL_BYTES:
            self._held.append(part)
        else:
            pickle.dump(part, self._file, pickle.HIGHEST_PROTOCOL)  # The file never outlives this object.
            self._spilt += 1

    def __iter__(self) -> Iterator[Part]:
        yield from self._held
        self._file.seek(0)
        for _ in range(self._spilt):
            yield pickle.load(self._file)

    def close(self) -> None:
        self._file.close()


def holds_json(name: str) -> bool:
    """A file that is named as no other kind of table is taken for JSON Lines."""
    return name.lower().removesuffix(".gz").endswith(_JSON_SUFFIXES) or not is_table(name)


def _opens_page(position: object) -> bool:
    return position in (None, 1)


def _unused_features(wanted: Wanted, counts: Mapping[str, int], example: Mapping[str, Any]) -> Iterator[Notice]:
    """In a decision's record, every key that is not the record's own was sent as a feature.

    `counts` are by key, of decisions that have the keys of the `example`. A page is one decision.
    """
    if counts.get("model_version"):
        read = [name for key, name in (wanted.required | wanted.optional).items() if not key.startswith(HINT)]
        used = {fold(name.partition(".")[0]) for name in (*read, *RECORD_KEYS, "policy", POSITION, "context")}
        unused = [key for key, count in counts.items() if count and fold(key) not in used]
        for key in sorted(unused)[:_NAMED_FEATURES]:
            of_candidates = example.get(CANDIDATE_FEATURES)
            side = "candidate" if isinstance(of_candidates, list) and key in of_candidates else "user"
            yield Notice.of(Code.UNUSED_FEATURE, key[:100], counts[key], side=side)


def _is_framed(payload: bytes) -> bool:
    return len(payload) > FRAME_BYTES and payload[0] == 0


def _unframed(payload: bytes) -> bytes:
    return payload[FRAME_BYTES:] if _is_framed(payload) else payload


def _ignored_rewards(rewards: pa.Array) -> Iterator[Notice]:
    """A reward of 0 says no more than none does."""
    ignored = as_mask(rewards.is_valid())
    if not pa.types.is_nested(rewards.type):
        ignored = as_mask(as_text(rewards).is_valid()) & (as_numbers(rewards) != 0)
    if ignored.any():
        yield Notice(Code.IGNORED_REWARD, events=int(ignored.sum()))


def _with_true_files(part: Part, files: pa.Array) -> Part:
    """Each line number is a place in `files`."""
    if isinstance(part, Notice):
        return part
    if isinstance(part, Reject):
        return part._replace(file=files[part.line].as_py())
    return part.set_column(PARSED.get_field_index("file"), "file", files.take(part["line"]))


def _with_true_lines(part: Part, lines: np.ndarray) -> Part:
    """Replace each line number, which is a place in `lines`, by what stands there."""
    if isinstance(part, Notice):
        return part
    if isinstance(part, Reject):
        return part._replace(line=int(lines[part.line]))
    true_lines = lines[part["line"].to_numpy()]
    return part.set_column(PARSED.get_field_index("line"), "line", pa.array(true_lines))
