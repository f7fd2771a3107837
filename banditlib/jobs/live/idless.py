"""Messages without an event id, whose repeats can only be told from their values."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from banditlib.compiled.hashes import mixed_with_numbers, mixed_with_texts
from banditlib.core.notices import Code, Notice
from banditlib.readers.table.duplicates import are_suspicious
from banditlib.readers.table.values import lengths_of, offsets_of


def value_keys(messages: pa.Table) -> np.ndarray:
    """One for each message. Its lowest bit says whether the message has a reward."""
    rewards = messages["reward"].to_numpy()
    keys = mixed_with_numbers(messages["time"].cast(pa.int64()).to_numpy(), rewards)
    keys = mixed_with_numbers(keys, messages["propensity"].fill_null(0).to_numpy())
    features = _joined(messages["features"])
    for texts in (messages["user_id"], messages["item_id"], features):
        keys = mixed_with_texts(keys, texts.combine_chunks())
    for further in (messages["position"].cast(pa.string()), _joined(messages["outcomes"]), _joined(messages["kept"])):
        texts = further.combine_chunks().fill_null("")
        keys = np.where(pc.binary_length(texts).to_numpy() > 0, mixed_with_texts(keys, texts), keys)
    return keys & ~1 | (rewards != 0)


def _joined(lists: pa.ChunkedArray) -> pa.ChunkedArray:
    """The values of each list of names and values, as one text."""
    values = lists.cast(pa.list_(pa.struct({"value": pa.string()}))).combine_chunks()
    texts = values.flatten().field("value").fill_null("")
    return pa.chunked_array([pc.binary_join(pa.ListArray.from_arrays(offsets_of(lengths_of(values)), texts), "\n")])


def identical_messages(keys: np.ndarray) -> Iterator[Notice]:
    distinct = np.unique(keys)
    identical = len(keys) - len(distinct)
    rewarded = int((keys & 1).sum())
    if are_suspicious(identical, len(keys), rewarded - int((distinct & 1).sum()), rewarded):
        yield Notice(Code.IDENTICAL_ROWS, "", identical)
