"""Joining rewards to impressions, and counting each once.

Accepted messages are only ever appended. What happens to one follows from its time and from the clock before and
after the micro-batch, so no state is rewritten. Spark's own stream join would drop late rows without a trace.
"""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa

from banditlib.compiled.hashes import mixed_with_numbers, mixed_with_texts, wide_keys
from banditlib.core.markers import DUPLICATE_MESSAGE, NEVER_SHOWN
from banditlib.core.messages import NEVER_SHOWN_KEY, NO_ITEM
from banditlib.engines.live import Clock, within
from banditlib.formats.messages.columns import named
from banditlib.formats.table.values import as_mask

FIELDS = 9  # Besides any outcomes.

LATE_IMPRESSION = "the impression came too late"
LATE_REWARD = "the reward came more than live.attribution_hours after its impression"
ORPHAN = "the reward has no impression within live.attribution_hours"
UNPLACED = "the reward names none of the items that were shown under its event id"

LATE_WITHDRAWAL = "the decision was learnt before it was said to be never shown"
UNSHOWN_REWARD = "the reward is for a decision that was said to be never shown"

_IMPRESSION, _REWARD, _WITHDRAWAL = _KINDS = range(3)
_LOWEST = np.iinfo(np.int64).min


class Entries(NamedTuple):
    numbers: np.ndarray  # int64, with a column for each message. Its rows are the properties below, in order.

    @classmethod
    def of(cls, messages: pa.Table, outcomes: Sequence[str]) -> Self:
        """`messages` have a `segment`."""
        ids = messages["event_id"].combine_chunks()
        keys, checks = np.stack(wide_keys(ids)) * as_mask(ids.is_valid())
        times = messages["time"].cast(pa.int64()).to_numpy()
        is_reward = messages["is_reward"].to_numpy()
        rewards = messages["reward"].to_numpy()
        items = _item_keys(messages["item_id"].combine_chunks())
        kinds = np.where(as_mask(messages[NEVER_SHOWN_KEY].combine_chunks()), _WITHDRAWAL, is_reward)

        values = mixed_with_numbers(np.where(is_reward, 0, times), rewards)  # A reward may be timed by its arrival.
        values = mixed_with_numbers(values, messages["propensity"].fill_null(0).to_numpy())
        values = mixed_with_texts(values, messages["user_id"].combine_chunks())

        earned = [rewards, *(values.fill_null(0.0).to_numpy() for values in named(messages["outcomes"], outcomes))]
        places = [messages[name].fill_null(0).to_numpy() for name in ("segment", "line")]
        fields = [keys, checks, times, kinds, items, values, *places]
        return cls(np.stack(fields + [column.view(np.int64) for column in earned]))

    @property
    def key(self) -> np.ndarray:
        """This and `check` stand for the event id. Both are 0 without one."""
        return self._field(0)

    @property
    def check(self) -> np.ndarray:
        return self._field(1)

    @property
    def time(self) -> np.ndarray:
        return self._field(2)

    @property
    def kind(self) -> np.ndarray:
        return self._field(3)

    @property
    def is_reward(self) -> np.ndarray:
        """Whether it is of that stream. A *withdrawal* there says that a decision was never shown."""
        return np.asarray(self.kind != _IMPRESSION)

    @property
    def item(self) -> np.ndarray:
        return self._field(4)

    @property
    def names_no_item(self) -> np.ndarray:
        return np.asarray(self.is_reward & (self.item == _item_keys(pa.array([NO_ITEM]))))

    @property
    def values(self) -> np.ndarray:
        """What a duplicate should have in common with the message that it repeats."""
        return self._field(5)

    @property
    def segment(self) -> np.ndarray:
        return self._field(6)

    @property
    def line(self) -> np.ndarray:
        return self._field(7)

    @property
    def earned(self) -> np.ndarray:
        """A row for the reward, and one for each outcome."""
        return np.ascontiguousarray(self.numbers[FIELDS - 1 :]).view(np.float64)

    @property
    def event_keys(self) -> np.ndarray:
        """For impressions. The time is part of it, since an id that is forgotten may be used again."""
        return mixed_with_numbers(mixed_with_numbers(self.key, self.item), self.time)

    @property
    def has_id(self) -> np.ndarray:
        return np.asarray((self.key | self.check) != 0)

    @classmethod
    def joined(cls, parts: Sequence["Entries"]) -> Self:
        return cls(np.hstack([part.numbers for part in parts]))

    def take(self, rows: np.ndarray) -> Self:
        return type(self)(self.numbers.take(rows, axis=1))

    def _field(self, place: int) -> np.ndarray:
        return np.asarray(self.numbers[place])


def _item_keys(item_ids: pa.Array) -> np.ndarray:
    return mixed_with_texts(np.zeros(len(item_ids), np.int64), item_ids)


class Messages(NamedTuple):
    """The new ones, and all stored ones that share an id with those or with one that stirs."""

    entries: Entries
    is_new: np.ndarray
    file: np.ndarray  # For a new one, the rank of its file's name.


class Rewards(NamedTuple):
    """What the join of two streams adds. Each has a value for each message."""

    impression: np.ndarray  # The row of its event's impression, or a negative number.
    counts: np.ndarray  # It is a reward that is part of what its event earns.
    is_fresh: np.ndarray  # It counts, and did not before this micro-batch.
    is_lost: np.ndarray  # It has an impression, but came too late for it.
    amended: np.ndarray  # It is an impression that was learnt before, and now earns something else
    earlier: np.ndarray  # than this.
    withdraws: np.ndarray  # It is a new withdrawal that has found its decision, in time or not.


class Decided(NamedTuple):
    """One value for each message."""

    rejected: dict[str, np.ndarray]  # By reason. No message has two.
    keep: np.ndarray  # It is stored now.
    due: np.ndarray  # It is learnt now,
    earned: np.ndarray  # with the reward in the first row, and any outcomes in the others.
    conflicts: int  # How many duplicates differ from the message that counts.
    rewards: Rewards | None = None


def decide_one_stream(messages: Messages, clock: Clock, in_order: bool, released: np.ndarray) -> Decided:
    """With `in_order`, an event waits for the clock to reach it. `released` are the stored ones whose wait ends."""
    entries, is_new = messages.entries, messages.is_new
    has_id = entries.has_id
    own_number = np.where(has_id, 0, np.arange(len(has_id)))
    first = _first_of(_numbered(entries.key, entries.check, entries.item, own_number), messages)

    duplicate = is_new & (first != np.arange(len(first)))
    late = is_new & ~duplicate & has_id & (entries.time <= clock.was.forgotten)
    accepted = is_new & ~duplicate & ~late
    waits = (entries.time > clock.now.learnt) & in_order
    return Decided(
        rejected={DUPLICATE_MESSAGE: duplicate, LATE_IMPRESSION: late},
        keep=accepted & (has_id | waits),
        due=(accepted & ~waits) | released,
        earned=entries.earned[:1],
        conflicts=_conflicts(messages, first),
    )


def decide_two_streams(messages: Messages, clock: Clock, rule: str | None) -> Decided:
    """`rule` is that of `table.combine_rewards`. Without one, an event's rewards but the first are duplicates."""
    entries, is_new = messages.entries, messages.is_new
    time, is_reward = entries.time, entries.is_reward
    late = is_new & ~is_reward & (time <= clock.was.closed)
    event, has_its_id = _events(entries, shown=~is_reward & ~late)

    kind = len(_KINDS) * event + entries.kind
    if rule:  # Each reward that differs from the others in its time or its values counts.
        kind = _numbered(kind, time * is_reward, *entries.earned.view(np.int64) * is_reward)
    first = _first_of(kind, messages)
    is_first = first == np.arange(len(first))

    shown = is_first & ~is_reward & ~late
    was_learnt = ~is_reward & ~is_new & (time <= clock.was.learnt)
    withdrawals = _withdrawals(messages, event, shown, was_learnt)
    impression, fits = _pairs(entries, event, shown, is_new, clock)
    impression, fits = np.maximum(impression, withdrawals.impression), fits | (withdrawals.impression >= 0)
    was_shown = impression >= 0
    shown_at, shown_now = time[impression.clip(min=0)], is_new[impression.clip(min=0)]
    expired = np.where(is_new, time <= clock.now.orphaned, within(time, clock.being_orphaned))

    duplicate = is_new & ~is_first
    missed = is_new & is_reward & is_first & was_shown & (~fits | (shown_at <= clock.was.closed))
    alone = is_reward & ~duplicate & ~missed & ~fits & expired
    unplaced = alone & has_its_id & ~was_shown
    is_withdrawal = entries.kind == _WITHDRAWAL
    too_late = withdrawals.too_late & ~(duplicate | missed)
    is_unshown = was_shown & withdrawals.withdrawn[impression.clip(min=0)]
    unshown = is_new & is_reward & ~is_withdrawal & is_unshown & ~(duplicate | missed | alone)
    accepted = ~(duplicate | late | missed | alone | too_late | unshown)
    rejected = {DUPLICATE_MESSAGE: duplicate, LATE_IMPRESSION: late & is_first, LATE_REWARD: missed}

    counts = is_reward & accepted & fits & ~is_withdrawal & ~is_unshown
    earned = np.where(is_reward, entries.earned, _combined(entries, event, counts, rule))
    earlier = _earned_before(messages, clock, rule) if was_learnt.any() else earned
    amended = was_learnt & ~withdrawals.withdrawn & (earned != earlier).any(axis=0)
    due = ~is_reward & accepted & ~was_learnt & (time <= clock.now.learnt)
    rejected |= {NEVER_SHOWN: due & withdrawals.withdrawn, LATE_WITHDRAWAL: too_late, UNSHOWN_REWARD: unshown}
    withdraws = is_withdrawal & is_new & ~duplicate & was_shown
    return Decided(
        rejected=rejected | {UNPLACED: unplaced, ORPHAN: alone & ~unplaced},
        keep=is_new & accepted,
        due=due & ~withdrawals.withdrawn,
        earned=earned,
        conflicts=_conflicts(messages, first),
        rewards=Rewards(impression, counts, counts & (is_new | shown_now), missed, amended, earlier, withdraws),
    )


class _Withdrawals(NamedTuple):
    impression: np.ndarray  # For a withdrawal, the row of one that it is about. Otherwise a negative number.
    too_late: np.ndarray  # Such a one is not stored, so each that is stored has had its effect.
    withdrawn: np.ndarray  # It is an impression that is never learnt.


def _withdrawals(messages: Messages, event: np.ndarray, shown: np.ndarray, was_learnt: np.ndarray) -> _Withdrawals:
    """One that names no item is about its whole page."""
    entries = messages.entries
    is_withdrawal = entries.kind == _WITHDRAWAL
    impression = np.full(len(event), _LOWEST)
    too_late, withdrawn = np.zeros((2, len(event)), bool)
    if not is_withdrawal.any():
        return _Withdrawals(impression, too_late, withdrawn)
    for groups, of_kind in (
        (_numbered(entries.key, entries.check), entries.names_no_item),
        (event, ~entries.names_no_item),
    ):
        own = is_withdrawal & of_kind
        impression[own] = _highest(groups, np.arange(len(event)), shown)[own]
        too_late |= own & messages.is_new & (np.bincount(groups, was_learnt)[groups] > 0)
        withdrawn |= shown & (np.bincount(groups, own & ~too_late)[groups] > 0)
    return _Withdrawals(impression, too_late, withdrawn)


def _pairs(
    entries: Entries, event: np.ndarray, shown: np.ndarray, is_new: np.ndarray, clock: Clock
) -> tuple[np.ndarray, np.ndarray]:
    """For each message, the row of its event's impression, if any, and whether their times fit."""
    impression = _highest(event, np.arange(len(event)), shown)
    row = impression.clip(min=0)
    delay = entries.time - entries.time[row]
    was_accepted = ~is_new & (entries.segment[row] <= entries.segment)  # The attribution may have been longer then.
    return impression, (impression >= 0) & (was_accepted | ((delay <= clock.attribution) & (-delay <= clock.lead)))


def _earned_before(messages: Messages, clock: Clock, rule: str | None) -> np.ndarray:
    """By the stored messages alone. A new impression can make a page of an id, and so take another's reward."""
    entries, is_new = messages.entries, messages.is_new
    shown = ~entries.is_reward & ~is_new
    event, _ = _events(entries, shown)
    _, fits = _pairs(entries, event, shown, is_new, clock)
    return _combined(entries, event, (entries.kind == _REWARD) & ~is_new & fits, rule)


def _events(entries: Entries, shown: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A number for each message's event, and whether any impression has its id.

    Impressions that share an id and show different items are a page. Only there must a reward name its item.
    One that names an item is never credited to another.
    """
    same_id = _numbered(entries.key, entries.check)
    one_item = _highest(same_id, entries.item, shown)
    has_impression = np.bincount(same_id, shown)[same_id] > 0
    is_page = np.bincount(same_id, shown & (entries.item != one_item))[same_id] > 0
    slot = np.where(entries.names_no_item & has_impression & ~is_page, one_item, entries.item)
    has_one_slot = _highest(same_id, slot, np.ones(len(slot), bool)) == slot
    return same_id if has_one_slot.all() else _numbered(same_id, slot), has_impression


def _first_of(groups: np.ndarray, messages: Messages) -> np.ndarray:
    """For each message, the one of its group that counts: a stored one, or the earliest, or the best rewarded."""
    first = np.arange(len(groups))
    shared = np.flatnonzero(np.bincount(groups)[groups] > 1)
    if len(shared):
        own = messages.entries.take(shared)
        order = groups[shared], messages.is_new[shared], own.time, -own.earned[0], messages.file[shared], own.line
        rows = shared[np.lexsort((own.values, *reversed(order)))]
        begins_group = np.append(True, np.diff(groups[rows]) != 0)
        first[rows] = rows[begins_group][begins_group.cumsum() - 1]
    return first


def _conflicts(messages: Messages, first: np.ndarray) -> int:
    values = messages.entries.values
    return int((messages.is_new & (values != values[first])).sum())


def _combined(entries: Entries, event: np.ndarray, counts: np.ndarray, rule: str | None) -> np.ndarray:
    """For each message, what the rewards that count make of its event's reward and outcomes. It is 0 without any."""
    totals = np.zeros((len(entries.earned), event.max(initial=0) + 1))
    rewards, events = entries.take(np.flatnonzero(counts)), event[counts]
    if len(events):
        in_order = np.lexsort((rewards.earned[0], rewards.line, rewards.segment, rewards.time, events))
        values, events = rewards.earned[:, in_order], events[in_order]  # This also fixes the rounding of a sum.
        firsts = np.flatnonzero(np.append(True, np.diff(events) != 0))
        if rule in ("first", "last"):
            combined = values[:, firsts if rule == "first" else np.append(firsts[1:], len(events)) - 1]
        elif rule == "sum":
            combined = np.array([np.bincount(events, row)[events[firsts]] for row in values])
        else:
            combined = np.maximum.reduceat(values, firsts, axis=1)
        totals[:, events[firsts]] = combined
    return totals.take(event, axis=1)


def _highest(groups: np.ndarray, values: np.ndarray, among: np.ndarray) -> np.ndarray:
    """For each row, the highest value in its group of the rows `among`."""
    highest = np.full(groups.max(initial=0) + 1, _LOWEST)
    np.maximum.at(highest, groups[among], values[among])
    return highest.take(groups)


def _numbered(*columns: np.ndarray) -> np.ndarray:
    """Small numbers, which are equal for the rows that agree in all these columns."""
    rows = np.ascontiguousarray(np.column_stack(columns), np.int64)
    as_bytes = pa.Array.from_buffers(pa.binary(8 * len(columns)), len(rows), [None, pa.py_buffer(rows)])
    return np.asarray(as_bytes.dictionary_encode().indices.to_numpy(), np.int64)
