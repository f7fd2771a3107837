"""Events as the loops take them: in arrays of fixed types, with what the run's questions need."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from banditlib.compiled.draws import text_keys
from banditlib.compiled.hashes import mixed_with_numbers
from banditlib.core.events import Events
from banditlib.core.extras import POSITION, UNPINNED
from banditlib.core.notices import EXAMPLES, Flaw
from banditlib.core.profile import LAST_POSITION, Attention
from banditlib.learning.fixed.given import Given
from banditlib.learning.loop import NO_CHOICE, Columns
from banditlib.learning.pages import number_pages
from banditlib.learning.plan import Grouped

# It names the rows of the events at some positions, as in "line 7 of clicks.csv".
Locator = Callable[[Sequence[int]], list[str]]


class Bound(NamedTuple):
    columns: Columns
    given: Mapping[str, Given]  # By the label of each fixed policy.
    grouped: Sequence[Grouped]  # For each cut.
    user_groups: np.ndarray
    earlier: "Bound | None" = None  # If these are late rewards, the same events as they were before.


class StateRows(NamedTuple):
    """The rows of the state that some events' own numbers of users and items stand for."""

    users: np.ndarray
    items: np.ndarray
    anonymous: int


def slots_of(events: Events, positions: Sequence[Attention]) -> np.ndarray:
    """Which of a policy's choices each row holds, counted from 0. A pinned slot before it takes none."""
    slots = _slots_on_page(events, positions)
    if UNPINNED not in events.extras:
        return slots
    unpinned = events.extras[UNPINNED].fill_null(0).to_numpy()
    return np.where(unpinned > 0, unpinned - 1, slots).astype(np.int32)


def _slots_on_page(events: Events, positions: Sequence[Attention]) -> np.ndarray:
    """Counted from 0. A log counts its positions from 1, unless 0 is among its `positions`."""
    if not positions:
        return np.zeros(len(events), np.int32)
    slots = events.extras[POSITION].to_numpy() - min(positions[0].position, 1)
    return np.asarray(slots.clip(min=0), np.int32)


def groups_of_users(events: Events, columns: Columns, segment: int, has_user_ids: bool, count: int) -> np.ndarray:
    """Each event's, by a hash of its user. A visit without one goes by its page, or else by itself."""
    visits = columns.position[columns.page] if len(columns.page) else columns.position
    of_visits = _spread(visits + (segment << 32), count)
    if not has_user_ids:
        return of_visits
    of_users = _spread(text_keys(events.user_ids), count)[events.user]
    return np.where(columns.user == np.int64(columns.anonymous_row), of_visits, of_users)


def _spread(keys: np.ndarray, count: int) -> np.ndarray:
    return (mixed_with_numbers(keys, np.zeros(len(keys), np.int64)) & (count - 1)).astype(np.uint32)


def mark_repeats(given: Given, columns: Columns) -> None:
    """Flaw each certain choice that an earlier row of its page has too."""
    if len(columns.page):
        rows = np.flatnonzero((given.choice != NO_CHOICE) & (given.flaw == Flaw.NONE))
        items = columns.pool_items[columns.pool_offsets[columns.pool[rows]] + given.choice[rows]]
        _, firsts = np.unique(columns.page[rows].astype(np.int64) << 32 | items, return_index=True)
        given.flaw[np.delete(rows, firsts)] = Flaw.REPEATED


def as_columns(events: Events, rows: StateRows, positions: Sequence[Attention], minimise: bool) -> Columns:
    time = _column(events.time, np.int64)
    slots = pages = np.empty(0, np.int32)
    if positions:
        slots = slots_of(events, positions)
        pages = number_pages(
            time, _column(events.user, np.int32), _slots_on_page(events, positions), len(events.user_ids)
        )
    return Columns(
        position=_column(events.position, np.int64),
        time=time,
        user=rows.users.take(events.user),
        pool=_column(events.pool, np.int32),
        shown=_column(events.shown, np.int32),
        reward=_column(events.reward, np.float64),
        propensity=_column(events.logged_chances, np.float64),
        weight=_column(np.empty(0) if events.weights is None else events.weights, np.float64),
        offers=_column(np.empty(0) if events.offers is None else events.offers.reshape(-1), np.float32),
        offer_width=0 if events.offers is None else events.offers.shape[1],
        context=_column(events.context, np.float32),
        pool_offsets=_column(events.pool_offsets, np.int64),
        pool_items=rows.items.take(events.pool_items),
        payoffs=_column(np.empty(0) if events.payoffs is None else events.payoffs, np.float64),
        scale=_scales(events, positions, minimise),
        slot=slots,
        page=pages,
        largest_pool=int(np.diff(events.pool_offsets).max(initial=0)),
        anonymous_row=rows.anonymous,
    )


def _scales(events: Events, positions: Sequence[Attention], minimise: bool) -> np.ndarray:
    sign = -1.0 if minimise else 1.0
    if not positions:
        return np.full(len(events) if minimise else 0, sign)
    scales = np.full(LAST_POSITION + 1, sign)
    for attention in positions:
        scales[attention.position] = sign / attention.assumed
    return scales[np.minimum(events.extras[POSITION].to_numpy(), LAST_POSITION)]


def _column(values: np.ndarray, dtype: type) -> np.ndarray:
    # Any other type, order or read-only flag would compile the loop again.
    return np.require(values, dtype, ["C", "W", "A"])


class Flaws:
    """Those on one shard's events of a segment. The fixed policies' are by label and flaw."""

    def __init__(self) -> None:
        self.limited = 0  # Rewards that were beyond a limit of the run's.
        self.counts: Counter[tuple[str, Flaw]] = Counter()
        self.examples: dict[tuple[str, Flaw], list[tuple[int, str]]] = defaultdict(list)  # Behind their positions.

    def add(self, label: str, flaws: np.ndarray, positions: np.ndarray, locate: Locator | None) -> None:
        for flaw in map(Flaw, np.unique(flaws[flaws != 0]).tolist()):
            flawed = positions[flaws == flaw]
            self.counts[label, flaw] += len(flawed)
            examples = self.examples[label, flaw]
            if to_name := flawed[: EXAMPLES - len(examples)].tolist():
                places = locate(to_name) if locate else [f"event {position + 1}" for position in to_name]
                examples += zip(to_name, places, strict=True)
