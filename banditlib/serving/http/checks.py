"""What a request may not hold, since `learn` would reject its record or misread it."""

from collections.abc import Collection, Iterable, Sequence

import pyarrow as pa

from banditlib.core.errors import BanditError
from banditlib.core.messages import RECORD_KEYS
from banditlib.formats.table.columns import fold
from banditlib.formats.table.ids import NO_USER, NULLS, R_NULL, lost_digits

_NULLS = frozenset(NULLS)
_FOLDED_KEYS = frozenset(map(fold, RECORD_KEYS))


def check_names(given: Iterable[str], role: str, allowed: Collection[str] = (), position: str | None = None) -> None:
    """`given` is merged into a record, where `learn` reads `userId` as `user_id`."""
    spellings: dict[str, str] = {}
    for name in given:
        folded = fold(name)
        if spellings.setdefault(folded, name) != name and not (name in allowed and spellings[folded] in allowed):
            raise BanditError(f"{spellings[folded]:.60} and {name:.60} would be read as one name")
        is_taken = folded in _FOLDED_KEYS or (position and folded == fold(position))
        if is_taken and name not in allowed:
            raise BanditError(f"{role} cannot be named {name}, since the record needs that key")


def check_ids(user: str | None, candidates: Sequence[str]) -> None:
    if not _NULLS.isdisjoint(candidates):
        raise BanditError(f"the candidate {min(_NULLS.intersection(candidates))!r} stands for a missing value")
    ids = [user or "", *candidates]
    together = "".join(ids)
    if "+" in together or ".0" in together or ("." in together and "E" in together):  # Or else none is a float.
        for place in lost_digits(pa.array(ids)).nonzero()[0][:1]:
            raise BanditError(f"the id {ids[place]} was rounded as a number; send all its digits, as text")


def check_event_id(event_id: str) -> None:
    if event_id in (*NO_USER, R_NULL):
        raise BanditError(f"the event_id {event_id!r} stands for a missing value")
    check_ids(event_id, ())
