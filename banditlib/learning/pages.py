"""Carousels: finding the rows that were shown together, and the loop's steps taken a page at a time."""

from typing import Any

import numpy as np

from banditlib.compiled.jit import routine
from banditlib.compiled.lanes import borrow
from banditlib.core.times import MICROSECONDS
from banditlib.learning import reward_model
from banditlib.learning.choice import choose, rank_for_slot
from banditlib.learning.loop import (
    CHOICE_DRAWS,
    Columns,
    EventRecords,
    Match,
    Outcomes,
    Pick,
    Rules,
    State,
    Workspace,
    begin_visit,
    evaluate,
    learn,
    note_changes,
    read_visit,
    record_scores,
    record_verdict,
    revise_items,
    sums_for,
)
from banditlib.policies.base import Policy

# `specialise` binds these names to one policy's kernels, and to the run's reward model.
score = Policy.score
recall_user = Policy.recall_user
update = Policy.update
revise = Policy.revise
predict_reward = reward_model.predict
fit_reward = reward_model.fit

_PAGE_MICROSECONDS = 60 * MICROSECONDS


@routine
def number_pages(times: Any, users: Any, slots: Any, user_count: int) -> Any:
    """A row joins its user's last page, if that began at most a minute ago and has this slot free."""
    pages = np.empty(len(times), np.int32)
    first_row = np.full(user_count, -1, np.int32)  # Of each user's last page, which goes by that number.
    filled = np.zeros(user_count, np.int64)
    for row in range(len(times)):
        user = users[row]
        bit = 1 << slots[row] % 63
        start = first_row[user]
        if start < 0 or filled[user] & bit or times[row] - times[start] > _PAGE_MICROSECONDS:
            first_row[user] = row
            filled[user] = 0
        filled[user] |= bit
        pages[row] = first_row[user]
    return pages


def run_pages(
    state: State, rules: Rules, events: Columns, rows: tuple[int, int], space: Workspace, sums: Any, outcomes: Outcomes
) -> None:
    """As `run_events`, but slot j shows the j-th best candidate, and a page is chosen before any of it is learnt."""
    state, events, space, sums, outcomes = borrow((state, events, space, sums, outcomes))
    first, stop = rows
    page_start = first
    for row in range(first, stop):
        visit = read_visit(events, row, rules)
        if row == page_start:
            begin_visit(state, events, visit)
        model = EventRecords(state.settings[0], state.shared[0], state.users[visit.user_row], state.items)
        recall_user(model.settings, model.shared, model.user, state.known)
        choice = visit.shown
        verdict = Match(0.0, True, 0.0, 0.0, False)
        if visit.event.time >= rules.teach_until:
            scores = space.scores
            epsilon = score(model.settings, model.shared, model.user, model.items, visit.pool, visit.event, scores)
            ranking = rank_for_slot(scores, len(visit.pool), epsilon, visit.event.key, events.slot[row])
            choice = choose(ranking, visit.event.key, CHOICE_DRAWS)
            decision = Pick(choice, ranking, scores)
            verdict = evaluate(predict_reward, sums_for(visit, sums, rules), model, visit, rules, decision)
        record_verdict(outcomes, row - first, choice, verdict)
        record_scores(outcomes, row - first, space.scores)
        space.teaches[row - first] = verdict.learn

        if row + 1 == stop or events.page[row + 1] != events.page[row]:
            for shown_row in range(page_start, row + 1):
                teaches = space.teaches[shown_row - first]
                if rules.learns and (teaches or rules.doubly_robust):
                    shown = read_visit(events, shown_row, rules)
                    item_row = learn(update, fit_reward, model, shown, rules, teaches)
                    if teaches:
                        revise_items(revise, state, model, rules, 0)
                    note_changes(state, item_row, rules)
            page_start = row + 1
