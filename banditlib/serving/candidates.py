"""The ids that a caller passes to `rank`, and the items that one request chooses among."""

from collections.abc import Iterable, Mapping
from numbers import Integral
from typing import Any, NamedTuple, Self

from banditlib.core.errors import BanditError
from banditlib.core.events import MAX_POOL_SIZE
from banditlib.core.messages import CANDIDATE_IDS, CATALOGUE_DIGEST, CATALOGUE_EXCLUDED, catalogue_digest
from banditlib.formats.table.ids import whole_id
from banditlib.formats.table.values import EXACT_FLOATS


def distinct_candidates(candidates: Any, whole_ids: bool) -> tuple[list[Any], list[str]]:
    """Each candidate once: as it was given, and as text."""
    if type(candidates) is not list:
        if isinstance(candidates, str | bytes) or not isinstance(candidates, Iterable):
            raise BanditError(f"candidates must be a list of item ids, not {candidates!r:.60}")
        candidates = list(candidates)
    if not 1 <= len(candidates) <= MAX_POOL_SIZE:
        raise BanditError(f"there must be from 1 to {MAX_POOL_SIZE:,} candidates, not {len(candidates):,}")
    if _are_plain(candidates):  # The usual case needs no loop in Python.
        return candidates, candidates.copy()
    by_text = {id_text(_id_of(candidate), "a candidate", whole_ids): candidate for candidate in candidates}
    return list(by_text.values()), list(by_text)


def _id_of(candidate: Any) -> Any:
    if not isinstance(candidate, Mapping):
        return candidate
    for key in CANDIDATE_IDS:
        if key in candidate:
            return candidate[key]
    raise BanditError(f"a candidate that brings features needs the key 'id', and this has none: {candidate!r:.60}")


def excluded_ids(exclude: Any, whole_ids: bool) -> set[str]:
    if isinstance(exclude, str | bytes) or not isinstance(exclude, Iterable):
        raise BanditError(f"exclude must be a list of item ids, not {exclude!r:.60}")
    return {id_text(item, "an excluded item", whole_ids) for item in exclude}


def _are_plain(candidates: list[Any]) -> bool:
    """Whether all are text that can stay as it is, and none is repeated."""
    try:
        together = "".join(candidates)
    except TypeError:
        return False
    if not together.isascii() or ".0" in together or ",0" in together:
        return False
    distinct = set(candidates)
    return len(distinct) == len(candidates) and "" not in distinct


def id_text(id_: Any, role: str, whole_ids: bool) -> str:
    """`whole_ids` says whether the run's log reads 101.0 as 101."""
    if isinstance(id_, str):
        if id_ and (id_.isascii() or id_.encode(errors="ignore").decode() == id_):
            return whole_id(id_) if whole_ids else id_
    elif is_whole(id_):
        return str(id_)
    elif whole_ids and isinstance(id_, float) and id_.is_integer() and abs(id_) < EXACT_FLOATS:
        return str(int(id_))
    raise BanditError(f"{role} must be an id, which is some text or a whole number, not {id_!r:.60}")


def is_whole(value: Any) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


class Pool(NamedTuple):
    given: list[Any]  # Each candidate once, as it was given.
    ids: list[str]  # The same as text.
    recorded: dict[str, Any]  # What a record says of them.
    features: Mapping[str, list[Any]] = {}  # By name, the value that each has brought, or None.


class Catalogue(NamedTuple):
    """The items that a model knows."""

    ids: list[str]  # In order.
    digest: str

    @classmethod
    def of(cls, ids: Iterable[str]) -> Self:
        in_order = sorted(ids)
        return cls(in_order, catalogue_digest(in_order))


def listed_pool(candidates: Any, exclude: Any, whole_ids: bool) -> Pool:
    given, ids = distinct_candidates(candidates, whole_ids)
    if exclude is not None:
        excluded = excluded_ids(exclude, whole_ids)
        given = [candidate for candidate, id_ in zip(given, ids, strict=True) if id_ not in excluded]
        ids = _without(ids, excluded)
    if given == ids:
        return Pool(given, ids, {"candidates": ids})
    described = [candidate if isinstance(candidate, Mapping) else {} for candidate in given]
    names = dict.fromkeys(name for own in described for name in own if name not in CANDIDATE_IDS)
    features = {str(name): [own.get(name) for own in described] for name in names}
    return Pool(list(map(_id_of, given)), ids, {"candidates": ids}, features)


def catalogue_pool(catalogue: Catalogue, exclude: Any, whole_ids: bool) -> Pool:
    ids = catalogue.ids
    if not 1 <= len(ids) <= MAX_POOL_SIZE:
        raise BanditError(
            f"the model knows {len(ids):,} items, and can rank a catalogue of 1 to {MAX_POOL_SIZE:,}; give candidates"
        )
    recorded: dict[str, Any] = {CATALOGUE_DIGEST: catalogue.digest}
    if exclude is not None and (excluded := excluded_ids(exclude, whole_ids)):
        recorded[CATALOGUE_EXCLUDED] = sorted(excluded)
        ids = _without(ids, excluded)
    return Pool(ids, ids, recorded)


def _without(ids: list[str], excluded: set[str]) -> list[str]:
    left = [id_ for id_ in ids if id_ not in excluded]
    if not left:
        raise BanditError("exclude leaves no item to choose")
    return left
