"""The people who are erased, and how they are told in each kind of row."""

import json
import re
from collections.abc import Iterator
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from banditlib.core.events import Events, user_buckets
from banditlib.core.settings import Stored
from banditlib.formats.table.columns import fold
from banditlib.formats.table.values import as_mask, matching
from banditlib.store.blocks import EVERY_BUCKET, decode_block, every_extra, user_ids_in

TELLING_LENGTH = 6  # A shorter id, such as 7, may equal some other value by chance.
_IDS_IN_A_PATTERN = 200


class People(Stored):
    aliases: dict[str, str]  # By id, a name that leads back to nobody.
    user_column: str
    event_ids: tuple[str, ...] = ()  # Of their impressions.
    units: dict[str, str] = {}  # noqa: RUF012  # By the hash that stands for one in an A/B test, a random one.

    @cached_property
    def ids(self) -> pa.Array:
        return pa.array(list(self.aliases), pa.string())

    def among(self, user_ids: pa.Array | pa.ChunkedArray) -> np.ndarray:
        return is_in(user_ids, self.ids)

    def alias_of(self, value: str | None, column: str | None) -> str | None:
        """A slice's or a category's value, unless that is one of their ids."""
        is_telling = len(value or "") >= TELLING_LENGTH or fold(column or "") == fold(self.user_column)
        return self.aliases.get(value, value) if value and is_telling else value

    def named_in(self, texts: pa.ChunkedArray, least_length: int = 1) -> np.ndarray:
        """Whether each holds one of their ids as a whole word, in any of the ways in which JSON or CSV spell it."""
        spellings = sorted({one for id_ in self.aliases if len(id_) >= least_length for one in _spellings(id_)})
        found, whole = np.zeros(len(texts), bool), texts.cast(pa.string()).combine_chunks()
        for first in range(0, len(spellings), _IDS_IN_A_PATTERN):
            choices = "|".join(map(_literal, spellings[first : first + _IDS_IN_A_PATTERN]))
            found |= matching(whole, rf"(^|[^\pL\pN]|\\[nrt])({choices})($|[^\pL\pN])")
        return found

    def in_messages(self, rows: pa.Table) -> np.ndarray:
        is_of_their_event = is_in(rows["event_id"], pa.array(self.event_ids, pa.string()))
        return np.asarray(self.among(rows["user_id"]) | (rows["is_reward"].to_numpy() & is_of_their_event))

    def in_rejects(self, rows: pa.Table) -> np.ndarray:
        is_of_their_event = is_in(rows["detail"], pa.array(self.event_ids, pa.string()))
        return np.asarray(is_of_their_event | self.named_in(rows["detail"]) | self.named_in(rows["text"]))

    def in_blocks(self, rows: pa.Table) -> Iterator[tuple[int, Events, np.ndarray]]:
        """For each row of `events` that has any of them: its place, its events, and which are theirs."""
        may_hold = np.isin(rows["bucket"].to_numpy(), [EVERY_BUCKET, *user_buckets(self.ids)])
        for place in np.flatnonzero(may_hold).tolist():
            block, context = (rows[name][place].as_buffer() for name in ("block", "context"))
            if self.among(user_ids_in([block])).any():
                events = decode_block(block, context, every_extra)
                yield place, events, self.among(events.user_ids)[events.user]


def is_in(texts: pa.Array | pa.ChunkedArray, values: pa.Array) -> np.ndarray:
    return as_mask(pc.is_in(texts.cast(pa.string()), values))


def _spellings(user_id: str) -> set[str]:
    escaped = json.dumps(user_id)[1:-1]
    as_json = {escaped, escaped.replace("/", r"\/"), json.dumps(user_id, ensure_ascii=False)[1:-1]}
    return {user_id, user_id.replace('"', '""'), *as_json}


def _literal(text: str) -> str:
    """For RE2, which knows fewer escapes than `re.escape` writes."""
    return re.sub(r"[^0-9A-Za-z]", lambda found: rf"\x{{{ord(found[0]):x}}}", text)
