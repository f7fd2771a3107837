"""The features of some of a micro-batch's impressions. They are drawn by a hash, so tasks do not change which."""

import base64
from collections.abc import Iterable

import numpy as np
import pyarrow as pa

from banditlib.compiled.hashes import mixed_with_numbers, mixed_with_texts
from banditlib.core.messages import PARSED
from banditlib.store.arrays import from_bytes, to_bytes

NO_SAMPLE = pa.schema([("draw", pa.int64()), PARSED.field("features")]).empty_table()


def drawn(messages: pa.Table) -> pa.Table:
    """Each of these impressions, with its draw."""
    draws = mixed_with_numbers(messages["time"].cast(pa.int64()).to_numpy(), messages["line"].to_numpy())
    return pa.table(
        [mixed_with_texts(draws, messages["event_id"].combine_chunks()), messages["features"]], NO_SAMPLE.column_names
    )


def lowest(parts: Iterable[pa.Table], rows: int) -> pa.Table:
    together = pa.concat_tables([NO_SAMPLE, *parts])
    return together.take(np.argsort(together["draw"].to_numpy(), kind="stable")[:rows])


def as_note(sample: pa.Table) -> str:
    return base64.b64encode(to_bytes(sample)).decode()


def from_note(note: str) -> pa.Table:
    return from_bytes(base64.b64decode(note))
