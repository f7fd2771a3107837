"""Pages, some of whose slots the caller may have filled."""

from collections.abc import Callable, Mapping
from typing import Any

from banditlib.core.errors import BanditError
from banditlib.core.extras import POSITION, UNPINNED
from banditlib.serving.candidates import distinct_candidates, excluded_ids, id_text, is_whole
from banditlib.serving.decisions import Slate

# Given candidates, a number of slots, and ids to exclude. Its records have no position yet.
Fill = Callable[[Any, int, Any], Slate]


def page(fill: Fill, candidates: Any, k: Any, exclude: Any, pins: Any, whole_ids: bool) -> Slate:
    """Its records share an event id and a time.

    A pinned item was certain, so it is its slot's only candidate. The other slots are a page of their own among the
    other candidates, which keeps each propensity exact and gives each candidate a chance in each of them.
    """
    pinned = _pinned_ids(pins, k, whole_ids)
    if not pinned:
        chosen = fill(candidates, k, exclude)
        return chosen._replace(records=[one | {POSITION: place} for place, one in enumerate(chosen.records, 1)])

    excluded = set() if exclude is None else excluded_ids(exclude, whole_ids)
    if clash := excluded.intersection(pinned.values()):
        raise BanditError(f"the item '{min(clash)}' is both pinned and excluded")
    given, ids = ([], []) if candidates is None else distinct_candidates(candidates, whole_ids)
    as_given = dict(zip(ids, given, strict=True))
    parts = [([position], fill([as_given.get(item, item)], 1, None)) for position, item in pinned.items()]
    if free := [position for position in range(1, k + 1) if position not in pinned]:
        if candidates is not None and len(as_given.keys() - excluded - {*pinned.values()}) < len(free):
            raise BanditError(f"the candidates that are not pinned are too few for the {len(free)} other slots")
        parts.append((free, fill(given or None, len(free), [*excluded, *pinned.values()])))

    of_page = {key: parts[-1][1].records[0][key] for key in ("event_id", "timestamp")}
    slots = {}
    for positions, chosen in parts:
        for turn, (position, item, score, probability, record) in enumerate(zip(positions, *chosen, strict=True), 1):
            slots[position] = item, score, probability, record | of_page | {POSITION: position, UNPINNED: turn}
    return Slate(*map(list, zip(*map(slots.get, sorted(slots)), strict=True)))


def _pinned_ids(pins: Any, k: Any, whole_ids: bool) -> dict[int, str]:
    """By position."""
    if not (pins is None or isinstance(pins, Mapping)):
        raise BanditError(f"pins must give a position for each pinned item, not {pins!r:.60}")
    pinned: dict[int, str] = {}
    for item, position in (pins or {}).items():
        item_id = id_text(item, "a pinned item", whole_ids)
        if not (is_whole(k) and is_whole(position) and 1 <= position <= k):
            raise BanditError(
                f"the position of '{item_id:.60}' must be a whole number from 1 to k, not {position!r:.20}"
            )
        if position in pinned or item_id in pinned.values():
            raise BanditError(f"pins must name each item and each position once, and '{item_id:.60}' repeats one")
        pinned[int(position)] = item_id
    return pinned
