"""Adding a fixed policy's events to the same sums as a learner's. It has no choice to find and nothing to learn."""

from typing import Any

from banditlib.compiled.draws import uniform
from banditlib.compiled.jit import Record, kernel
from banditlib.compiled.lanes import borrow
from banditlib.learning import reward_model
from banditlib.learning.fixed.given import Given
from banditlib.learning.loop import (
    KEEP_DRAW,
    NO_CHOICE,
    Arrival,
    Columns,
    EventRecords,
    Match,
    Outcomes,
    Rules,
    State,
    begin_visit,
    expected_reward,
    note_changes,
    read_visit,
    record_verdict,
    sums_for,
)
from banditlib.learning.sums import add_event, add_importance, add_kept, add_match, add_robust

# `specialise` binds these names to the run's reward model.
predict_reward = reward_model.predict
fit_reward = reward_model.fit


def run_given(
    state: State, rules: Rules, events: Columns, rows: tuple[int, int], given: Given, sums: Any, outcomes: Outcomes
) -> None:
    state, events, given, sums, outcomes = borrow((state, events, given, sums, outcomes))
    first, stop = rows
    for row in range(first, stop):
        visit = read_visit(events, row, rules)
        begin_visit(state, events, visit)
        model = EventRecords(state.settings[0], state.shared[0], state.users[visit.user_row], state.items)
        verdict = Match(0.0, False, 0.0, 0.0, False)
        if visit.event.time >= rules.teach_until:
            importance = given.chance[row] / visit.propensity
            robust = 0.0
            if rules.doubly_robust:
                robust = _robust_value(predict_reward, model, visit, given.choice[row], importance)
            verdict = _evaluate(sums_for(visit, sums, rules), model.user, visit, rules, importance, robust)
        record_verdict(outcomes, row - first, given.choice[row], verdict)

        if rules.learns and rules.doubly_robust:
            item_row = visit.pool[visit.shown]
            fit_reward(model.shared, model.user, model.items[item_row], visit.event.context, visit.reward * visit.scale)
            note_changes(state, item_row, rules)


@kernel
def _evaluate(sums: Record, user: Record, visit: Arrival, rules: Rules, importance: float, robust: float) -> Match:
    """Every event that the policy might have matched counts with its probability, so no estimate rests on a draw."""
    add_event(sums, user, visit.event.time, visit.weight, visit.reward)
    if rules.doubly_robust:
        add_robust(sums, robust, visit.reward)
    kept = False
    if importance > 0.0:
        add_importance(sums, importance, visit.reward)
        add_match(sums, user, importance, visit.reward)
        kept = uniform(visit.event.key, KEEP_DRAW) < rules.kappa * importance
        if kept:
            add_kept(sums, visit.reward)
    return Match(importance, False, importance, robust, kept)


@kernel
def _robust_value(predict: Any, model: EventRecords, visit: Arrival, choice: int, importance: float) -> float:
    """Unless the choice is known, the reward model can only say what the visit is worth, whatever is shown."""
    if choice != NO_CHOICE:
        expected = expected_reward(predict, model, visit, choice)
    else:
        expected = 0.0
        for place in range(len(visit.pool)):
            expected += expected_reward(predict, model, visit, place)
        expected /= len(visit.pool)
    return visit.weight * expected + importance * (visit.reward - expected)
