"""What `rank` allows and `learn` would reject or misread. The service refuses it before it answers."""

from collections.abc import Collection, Sequence
from typing import Any

import pyarrow as pa

from banditlib.core.errors import BanditError
from banditlib.core.served import RECORD_KEYS
from banditlib.readers.table.columns import fold
from banditlib.readers.table.ids import NULLS, lost_digits

_NULLS = frozenset(NULLS)
_FOLDED_KEYS = frozenset(map(fold, RECORD_KEYS))


def check_names(given: Any, role: str, allowed: Collection[str] = ()) -> None:
    """`given` is merged into a record, where `learn` reads `userId` as `user_id`."""
    for name in given if isinstance(given, dict) else ():
        if name not in allowed and fold(name) in _FOLDED_KEYS:
            raise BanditError(f"{role} cannot be named {name}, since the record needs that key")


def check_ids(user: str | None, candidates: Sequence[str]) -> None:
    if not _NULLS.isdisjoint(candidates):
        raise BanditError(f"the candidate {min(_NULLS.intersection(candidates))!r} stands for a missing value")
    ids = [user or "", *candidates]
    together = "".join(ids)
    if "+" in together or ".0" in together or ("." in together and "E" in together):  # Or else none is a float.
        for place in lost_digits(pa.array(ids)).nonzero()[0][:1]:
            raise BanditError(f"the id {ids[place]} was rounded as a number; send all its digits, as text")
