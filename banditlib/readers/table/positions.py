"""The column that says which slot of a page a row was shown in."""

from contextlib import suppress

import numpy as np
import pyarrow as pa

from banditlib.core.events import MAX_POOL_SIZE
from banditlib.readers.table.values import as_numbers


def is_position(numbers: np.ndarray) -> np.ndarray:
    return (numbers >= 0) & (numbers <= MAX_POOL_SIZE) & (numbers == np.floor(numbers))


def position_evidence(column: pa.Array) -> dict[str, int]:
    """How many of its values are of each kind. The column was not asked for, so it may have any type."""
    with suppress(pa.ArrowException):
        tally = column.drop_null().value_counts()
        numbers = as_numbers(tally.field("values"))
        counts = tally.field("counts").to_numpy()
        is_slot = is_position(numbers)
        kinds = {"slot": is_slot, "first slot": is_slot & (numbers <= 1), "later slot": is_slot & (numbers > 1)}
        return {"given": int(counts.sum())} | {kind: int(counts[rows].sum()) for kind, rows in kinds.items()}
    return {}
