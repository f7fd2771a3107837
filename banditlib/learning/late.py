"""Teaching a policy that an event which it has learnt earned another reward."""

from typing import Any

import numpy as np

from banditlib.compiled.jit import kernel
from banditlib.learning.loop import Columns, Rules, State, as_shown, begin_visit, note_changes, read_visit
from banditlib.policies.base import Policy

# `specialise` binds these names to one policy's kernels.
amend = Policy.amend
update = Policy.update


def amend_events(state: State, rules: Rules, events: Columns, rows: Any, earlier: Any, rewards: Any) -> None:
    """For a policy that has a kernel for it."""
    for row in rows:
        visit = read_visit(events, row, rules)
        item_row = visit.pool[visit.shown]
        item = state.items[item_row]
        if item.updates > 0.0:  # Or else it has retired since.
            begin_visit(state, events, visit)
            user = state.users[visit.user_row]
            before, now = earlier[row] * visit.scale, rewards[row] * visit.scale
            amend(state.settings[0], state.shared[0], user, item, as_shown(visit), before, now)
            note_changes(state, item_row, rules)


def amend_by_difference(state: State, rules: Rules, events: Columns, rows: Any, earlier: Any, rewards: Any) -> None:
    """For any other. Its records move by what `update` makes of the new reward, less what it makes of the earlier.

    So a sum of rewards gets the rise, and a count or a gram stays as it is.
    """
    for row in rows:
        visit = read_visit(events, row, rules)
        item_row = visit.pool[visit.shown]
        if state.items[item_row].updates > 0.0:
            begin_visit(state, events, visit)
            records = (
                state.shared_journal.current[0],
                state.user_numbers[visit.user_row],
                state.item_journal.current[item_row],
            )
            saved = _joined(records)
            moved = np.zeros(len(saved))
            for reward, sign in ((rewards[row], 1.0), (earlier[row], -1.0)):
                user, item = state.users[visit.user_row], state.items[item_row]
                update(state.settings[0], state.shared[0], user, item, as_shown(visit), reward * visit.scale)
                _add(moved, _joined(records), sign)
                _fill(records, saved)
            _add(saved, moved, 1.0)
            _fill(records, saved)
            note_changes(state, item_row, rules)


@kernel
def _joined(records: Any) -> Any:
    numbers = np.empty(len(records[0]) + len(records[1]) + len(records[2]))
    at = 0
    for record in records:
        for value in record:
            numbers[at] = value
            at += 1
    return numbers


@kernel
def _fill(records: Any, numbers: Any) -> None:
    at = 0
    for record in records:
        for column in range(len(record)):
            record[column] = numbers[at]
            at += 1


@kernel
def _add(total: Any, numbers: Any, factor: float) -> None:
    for at in range(len(total)):
        total[at] += factor * numbers[at]
