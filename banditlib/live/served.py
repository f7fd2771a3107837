"""What a service's records bring besides events: references to a whole catalogue, and the arms of A/B tests."""

from collections import deque
from collections.abc import Collection, Iterator, Mapping
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from banditlib.core.extras import conformed
from banditlib.core.messages import (
    AB_TEST,
    AB_UNIT,
    ARM,
    CATALOGUE_DIGEST,
    CATALOGUE_EXCLUDED,
    ABTest,
    catalogue_digest,
)
from banditlib.core.notices import Code, Notice
from banditlib.core.tasks import Output, Rows
from banditlib.formats.table.values import as_mask, lengths_of, offsets_of
from banditlib.ingestion.parts import to_outputs
from banditlib.store.schemas import ARM_SUMS, ITEMS
from banditlib.store.tables import Tables

# Each block of events lists its pools, so a larger one would cost here what the record has saved.
MAX_CATALOGUE = 1_000
_REMEMBERED = 16


class Catalogues:
    """The last sets of items that the run has had. They follow from its log, so a restart changes no event."""

    def __init__(self, log: Tables, segments: int, items: Collection[str]) -> None:
        """`items` are the catalogue after the log's `segments`."""
        self._recent: deque[tuple[str, pa.Array]] = deque(maxlen=_REMEMBERED)
        if segments and len(items) <= MAX_CATALOGUE:
            for earlier in reversed(list(islice(_sets_backwards(log, segments, set(items)), _REMEMBERED))):
                self.follow(earlier)

    @property
    def by_digest(self) -> dict[str, pa.Array]:
        return dict(self._recent)

    def follow(self, items: Collection[str]) -> None:
        """Take note of the run's items after a segment."""
        if len(items) > MAX_CATALOGUE:
            self._recent.clear()
            return
        ids = sorted(items)
        digest = catalogue_digest(ids)
        if not self._recent or self._recent[-1][0] != digest:
            self._recent.append((digest, pa.array(ids, pa.string())))


def _sets_backwards(log: Tables, segments: int, items: set[str]) -> Iterator[set[str]]:
    """`items`, and then the set before each segment that added or ended one."""
    yield items
    rows = log.collect("items", ITEMS, 0, segments - 1).sort_by([("item_id", "ascending"), ("segment", "ascending")])
    item_of_row = rows["item_id"].combine_chunks().dictionary_encode().indices.to_numpy()
    is_there = as_mask(rows["features"].is_valid()) & ~as_mask(rows["on_trial"])
    was_there = np.roll(is_there, 1) & (np.diff(item_of_row, prepend=-1) == 0)
    changes = rows.filter(is_there != was_there)
    for segment in np.unique(changes["segment"])[::-1]:
        items = items ^ set(changes.filter(pc.field("segment") == segment)["item_id"].to_pylist())
        yield items


def with_catalogues(rows: pa.Table, messages: pa.Table, known: Mapping[str, pa.Array]) -> tuple[pa.Table, list[Notice]]:
    """Give each row that refers to a known catalogue its candidates.

    Any other is left without, and so counts as a choice among one item. Its probability must then be 1.
    """
    candidates = rows["candidates"].combine_chunks()
    digests, excluded = (messages[name].combine_chunks() for name in (CATALOGUE_DIGEST, CATALOGUE_EXCLUDED))
    refers = as_mask(digests.is_valid()) & as_mask(candidates.is_null())
    if not refers.any():
        return rows, []
    lists = [candidates]
    list_of_row = np.arange(len(rows))
    for digest in known.keys() & set(digests.unique().to_pylist()):
        own = np.flatnonzero(refers & as_mask(pc.equal(digests, digest).fill_null(False)))
        list_of_row[own] = sum(map(len, lists)) + np.arange(len(own))
        lists.append(_pools(known[digest], excluded.take(own), rows["item_id"].take(own)).cast(candidates.type))
    candidates = pa.concat_arrays(lists).take(list_of_row)

    unlisted = refers & as_mask(candidates.is_null())
    propensities = pc.if_else(unlisted, 1.0, rows["propensity"])
    for name, column in (("candidates", candidates), ("propensity", propensities)):
        rows = rows.set_column(rows.column_names.index(name), name, column)
    return rows, [Notice(Code.UNLISTED_POOL, "", int(unlisted.sum()))] if unlisted.any() else []


def _pools(catalogue: pa.Array, excluded: pa.Array, shown: pa.ChunkedArray) -> pa.Array:
    """Null where the shown item is not in the pool, as happens if a caller changed the record."""
    rows = np.arange(len(shown))
    offered = np.ones((len(rows), len(catalogue) + 1), bool)  # The last column stands for any other item.
    offered[rows.repeat(lengths_of(excluded)), _places(excluded.flatten(), catalogue)] = False
    offered[:, -1] = False
    lacks_shown = ~offered[rows, _places(shown.combine_chunks(), catalogue)]
    offered[lacks_shown] = False
    entries = catalogue.take(np.nonzero(offered)[1])
    return pa.ListArray.from_arrays(offsets_of(offered.sum(axis=1)), entries, mask=pa.array(lacks_shown))


def _places(ids: pa.Array, catalogue: pa.Array) -> np.ndarray:
    return np.asarray(pc.index_in(ids, catalogue).fill_null(len(catalogue)).to_numpy())


def arm_sums(impressions: pa.Table, values: Mapping[str, np.ndarray], segment: int) -> Iterator[Output]:
    """Rows for `arm_sums` from these `values` of its columns, and notices that count their decisions."""
    keys = {name: impressions[name].fill_null("") for name in (AB_TEST, ARM)} | {"unit": impressions[AB_UNIT]}
    # With one stream no reward is yet to come, so time does not matter.
    if values.keys() != {"decisions", "reward", "each"}:
        keys["time"] = pc.floor_temporal(impressions["time"], unit="second")
    columns = {"decisions": np.zeros(len(impressions), np.int64), "reward": np.zeros(len(impressions)), **values}
    keys |= {name: columns.pop(name) for name in ("each", "earlier") if name in columns}  # For limits afterwards.
    decisions = pa.table(keys | {name: pa.array(own, from_pandas=True) for name, own in columns.items()})
    decisions = decisions.filter(impressions[AB_UNIT].is_valid())
    totals = [(name, "max" if name == "delay" else "sum") for name in columns]
    sums = decisions.group_by(list(keys), use_threads=False).aggregate(totals)
    sums = sums.rename_columns({f"{name}_{total}": name for name, total in totals})
    sums = conformed(sums.append_column("segment", pa.repeat(segment, len(sums))), ARM_SUMS)

    unknown = pc.sum(sums["decisions"], min_count=0).as_py()
    notices = []
    for text in sums["ab_test"].unique().to_pylist():
        test = ABTest.parse(text)
        if test is None:
            continue
        own = sums.filter((pc.field("ab_test") == text) & pc.field("arm").isin(list(test.shares)))
        if len(own):
            counted = pc.sum(own["decisions"]).as_py()
            unknown -= counted
            yield from (Rows("arm_sums", segment, batch) for batch in own.combine_chunks().to_batches())
            notices.append(Notice(Code.AB_DECISIONS, text, counted))
    if unknown:
        notices.append(Notice(Code.UNKNOWN_ARM, "", unknown))
    yield from to_outputs(segment, notices)
