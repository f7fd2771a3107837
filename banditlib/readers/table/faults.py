"""What every kind of feature may find wrong with a column."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from banditlib.core.errors import BanditError

MAX_RAW_FEATURE = 1e15


class Fault(NamedTuple):
    """One thing that may be wrong with a column. A row that has several is judged by the first."""

    rows: np.ndarray  # True for each row that has the fault.
    reason: str
    text: pa.Array

    @property
    def first_row(self) -> int:
        return int(self.rows.argmax())

    @property
    def first_text(self) -> str:
        return self.text[self.first_row].as_py()[:100]


def refuse_faults(faults: Iterable[Fault]) -> None:
    """For callers that cannot set a bad row aside."""
    fault = next(iter(faults), None)
    if fault is not None:
        raise BanditError(f"{fault.reason}: {fault.first_text!r}")
