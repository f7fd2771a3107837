"""What each user of an A/B test earned in one segment."""

from collections.abc import Iterator

import pyarrow as pa
import pyarrow.compute as pc

from banditlib.core.notices import Code, Notice
from banditlib.core.served import AB_TEST, AB_UNIT, ARM, ABTest
from banditlib.store.schemas import ARM_SUMS


def arm_sums(messages: pa.Table, rewards: pa.ChunkedArray, segment: int) -> Iterator[pa.RecordBatch | Notice]:
    """Rows for `arm_sums`, and notices that count their decisions."""
    keys = {"ab_test": messages[AB_TEST].fill_null(""), "arm": messages[ARM].fill_null(""), "unit": messages[AB_UNIT]}
    decisions = pa.table(keys | {"reward": rewards}).filter(messages[AB_UNIT].is_valid())
    sums = decisions.group_by(list(keys), use_threads=False).aggregate([([], "count_all"), ("reward", "sum")])
    sums = sums.rename_columns({"count_all": "decisions", "reward_sum": "reward"})
    sums = sums.append_column("segment", pa.repeat(segment, len(sums))).select(ARM_SUMS.names).cast(ARM_SUMS)

    unknown = len(decisions)
    for text in sums["ab_test"].unique().to_pylist():
        test = ABTest.parse(text)
        if test is None:
            continue
        own = sums.filter((pc.field("ab_test") == text) & pc.field("arm").isin(list(test.shares)))
        if len(own):
            counted = pc.sum(own["decisions"]).as_py()
            unknown -= counted
            yield from own.combine_chunks().to_batches()
            yield Notice(Code.AB_DECISIONS, text, counted)
    if unknown:
        yield Notice(Code.UNKNOWN_ARM, "", unknown)
