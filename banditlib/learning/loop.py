"""The one learning loop. Replay, simulation and learning from every event are all `run_events`.

Carousels and fixed policies take the same steps in another order: see `pages` and `fixed.loop`.
"""

import math
from typing import Any, NamedTuple

from numba import int64, uint32, uint64

from banditlib.compiled.draws import mix, uniform
from banditlib.compiled.jit import Record, kernel
from banditlib.compiled.lanes import LANES, borrow, prefetch, stretch
from banditlib.learning import reward_model
from banditlib.learning.choice import Draws, Ranking, chance_of, choose, rank
from banditlib.learning.sums import add_event, add_importance, add_kept, add_match, add_robust
from banditlib.policies.base import BEATEN, NOT_PROBED, Event, Policy
from banditlib.policies.recall import Known

# In `run_events` and `refresh_merged` alone, `specialise` binds these names to a policy's and a reward model's kernels.
score = Policy.score
probe = Policy.probe
recall_user = Policy.recall_user
update = Policy.update
revise = Policy.revise
refresh_item = Policy.refresh_item
fold_item = Policy.fold_item
refresh_shared = Policy.refresh_shared
predict_reward = reward_model.predict
fit_reward = reward_model.fit

NO_CHOICE = -1
NO_ROW = -1
IMPORTANCE, ROBUST, KEPT, LEARNT = DETAILS = range(4)
CHOICE_DRAWS = Draws(explore=-2, pick=-3)
KEEP_DRAW, _REPEAT_DRAW = -4, -5
# Users that do not fit the processor's cache are fetched some events before their turn.
_CACHE_BYTES = 2**20
_LOOK_AHEAD = 3


class Rules(NamedTuple):
    """How one policy treats one segment."""

    policy_key: int
    traffic_key: int
    segment: int
    metric_period: int
    learning_share: float
    teach_until: int  # Events before this time are learnt from as logged, and not evaluated.
    kappa: float  # Rejection sampling keeps a match with probability κ/propensity.
    learn_from_kept: bool
    learn_from_all: bool
    doubly_robust: bool
    frozen: bool
    score_all: bool  # Find the choice on every event, even where it cannot be the logged item.
    learns: bool  # False while events are only judged again, for their late rewards.


class Columns(NamedTuple):
    """`Events`, with users and items numbered as the state's rows are."""

    position: Any
    time: Any
    user: Any
    pool: Any
    shown: Any
    reward: Any
    propensity: Any  # In a sampled log, over the row's weight.
    weight: Any  # Empty unless the log is sampled.
    context: Any
    pool_offsets: Any
    pool_items: Any
    offers: Any  # `offer_width` numbers for each entry of `pool_items`.
    offer_width: int
    payoffs: Any  # Empty unless this is a simulation.
    scale: Any  # A reward's factor for learning: −1 for a cost, and more for a slot seldom seen. Empty for 1.
    slot: Any  # Counted from 0. This and the next are empty unless the log is a carousel's.
    page: Any  # The same number for rows that were shown together.
    largest_pool: int
    anonymous_row: int  # The user's row that anonymous visits share, or NO_ROW.


class Outcomes(NamedTuple):
    """What the policy did with each event."""

    choice: Any  # The place in the pool, or NO_CHOICE where all that is known is that it was not the logged item.
    weight: Any  # 1/propensity on a match, else 0.
    details: Any  # A row of DETAILS, as in `Match`.
    scores: Any  # Of each candidate. It has no columns unless they are asked for.


class Journal(NamedTuple):
    """Mergeable records as rows of numbers: as they are, as the window found them, and a frozen window's additions."""

    current: Any
    base: Any
    added: Any
    touched: Any


class State(NamedTuple):
    """One policy's arrays of records. `settings` and `shared` have one row."""

    settings: Any
    shared: Any
    users: Any
    items: Any
    shared_journal: Journal
    item_journal: Journal
    user_numbers: Any  # `users` as rows of numbers.
    new_visitor: Any  # The numbers that an anonymous visit starts from.
    known: Known


class Workspace(NamedTuple):
    """Arrays that the loop works in. No metric or state depends on what they hold at the start."""

    scores: Any  # One for each place of the largest pool, and spare lanes.
    probe: Any  # The rows of LANES items.
    favourites: Any  # For each user, the last two distinct places that scored best.
    latest_favourite: Any  # One place: the last that scored best for anyone.
    teaches: Any  # For each event of a carousel, whether it is learnt from once its page is chosen.
    absences: Any  # For each event, how many updates are sure to come before its user does again in this call.
    notes: Any  # Rows of `VisitNotes` for the first events, which another policy may have filled.


class EventRecords(NamedTuple):
    """The records that bear on one event."""

    settings: Record
    shared: Record
    user: Record
    items: Any


class Arrival(NamedTuple):
    """A user's arrival, and what they were shown."""

    event: Event
    position: int
    user_row: int
    pool: Any  # The rows of the candidates.
    payoffs: Any  # Their expected rewards. Empty unless this is a simulation.
    shown: int  # A place in the pool.
    reward: float  # In a simulation, only the noise until `_play` has shown an item.
    propensity: float
    scale: float
    weight: float


class Pick(NamedTuple):
    choice: int  # A place in the pool, or NO_CHOICE.
    ranking: Ranking
    scores: Any


class Match(NamedTuple):
    weight: float  # 1/propensity on a match, else 0.
    learn: bool
    importance: float  # The policy's chance of the logged item, over the propensity.
    robust: float  # The doubly robust term.
    kept: bool  # By rejection sampling.


def run_events(
    state: State, rules: Rules, events: Columns, rows: tuple[int, int], space: Workspace, sums: Any, outcomes: Outcomes
) -> None:
    """Evaluate the policy on the events from `rows[0]` up to `rows[1]`, and let it learn from them."""
    state, events, space, sums, outcomes = borrow((state, events, space, sums, outcomes))
    first, stop = rows
    for row in range(first, stop):
        _prefetch_user(state.users, events.user, row, stop)
        visit = read_visit(events, row, rules)
        begin_visit(state, events, visit)
        model = EventRecords(state.settings[0], state.shared[0], state.users[visit.user_row], state.items)
        recall_user(model.settings, model.shared, model.user, state.known)

        if visit.event.time < rules.teach_until:
            choice = visit.shown
            verdict = Match(0.0, True, 0.0, 0.0, False)
        else:
            ranking = _rank_pool(score, probe, model, visit, rules, space, row - first)
            choice = choose(ranking, visit.event.key, CHOICE_DRAWS)
            decision = Pick(choice, ranking, space.scores)
            verdict = evaluate(predict_reward, sums_for(visit, sums, rules), model, visit, rules, decision)
        record_verdict(outcomes, row - first, choice, verdict)
        record_scores(outcomes, row - first, space.scores)

        if rules.learns and (verdict.learn or rules.doubly_robust):
            for _ in range(_lessons(visit, rules) if verdict.learn else 1):
                item_row = learn(update, fit_reward, model, _play(visit, choice), rules, verdict.learn)
                if verdict.learn:
                    revise_items(revise, state, model, rules, space.absences[row - first])
                note_changes(state, item_row, rules)


def refresh_merged(settings_rows: Any, shared_rows: Any, items: Any, merged_rows: Any) -> None:
    """Recompute what derives from the sums, after a merge."""
    settings, shared = settings_rows[0], shared_rows[0]
    for row in merged_rows:
        refresh_item(settings, items[row])
        fold_item(settings, shared, items[row])
    refresh_shared(settings, shared)


@kernel
def _lessons(visit: Arrival, rules: Rules) -> int:
    """A row is learnt once for each event that it stands for, unless rejection sampling has reckoned with that."""
    if visit.weight == 1.0 or (rules.learn_from_kept and visit.event.time >= rules.teach_until):
        return 1
    return int(visit.weight + uniform(visit.event.key, _REPEAT_DRAW))


@kernel
def _prefetch_user(users: Any, user_rows: Any, row: int, stop: int) -> None:
    if users.nbytes > _CACHE_BYTES:
        coming = min(row + _LOOK_AHEAD, stop - 1)
        prefetch(users, user_rows[coming])


@kernel
def begin_visit(state: State, events: Columns, visit: Arrival) -> None:
    """An anonymous visitor is a new user each time."""
    if visit.user_row == events.anonymous_row:
        for column in range(len(state.new_visitor)):
            state.user_numbers[visit.user_row, column] = state.new_visitor[column]


@kernel
def record_verdict(outcomes: Outcomes, row: int, choice: int, verdict: Match) -> None:
    outcomes.choice[row] = choice
    outcomes.weight[row] = verdict.weight
    outcomes.details[row, IMPORTANCE] = verdict.importance
    outcomes.details[row, ROBUST] = verdict.robust
    outcomes.details[row, KEPT] = verdict.kept
    outcomes.details[row, LEARNT] = verdict.learn


@kernel
def record_scores(outcomes: Outcomes, row: int, scores: Any) -> None:
    for place in range(outcomes.scores.shape[1]):
        outcomes.scores[row, place] = scores[place]


@kernel
def read_visit(events: Columns, row: int, rules: Rules) -> Arrival:
    at = uint64(row)  # Numba tests every signed index for being negative.
    position = events.position[at]
    pool_number = uint32(events.pool[at])
    start = events.pool_offsets[pool_number]
    size = events.pool_offsets[pool_number + 1] - start
    pool = stretch(events.pool_items, start, size)
    offers = stretch(events.offers, start * events.offer_width, size * events.offer_width)
    key = mix(mix(rules.policy_key, rules.segment), position)
    event = Event(events.context[at], events.time[at], key, explores(rules, position), offers)

    payoffs = stretch(events.payoffs, start, size if len(events.payoffs) else 0)
    shown = int64(uint32(events.shown[at]))
    reward, propensity = events.reward[at], events.propensity[at]
    scale = events.scale[at] if len(events.scale) else 1.0
    weight = events.weight[at] if len(events.weight) else 1.0
    return Arrival(event, position, events.user[at], pool, payoffs, shown, reward, propensity, scale, weight)


@kernel
def as_shown(visit: Arrival) -> Event:
    """The event with the offer of the shown item alone."""
    event = visit.event
    width = len(event.offers) // len(visit.pool) if len(event.offers) else 0
    return Event(event.context, event.time, event.key, event.explore, stretch(event.offers, visit.shown * width, width))


@kernel
def explores(rules: Rules, position: int) -> bool:
    return (
        rules.learning_share == 1.0 or uniform(mix(rules.traffic_key, rules.segment), position) < rules.learning_share
    )


@kernel
def _is_simulated(visit: Arrival) -> bool:
    return len(visit.payoffs) > 0


@kernel
def _play(visit: Arrival, choice: int) -> Arrival:
    """A simulation shows the policy's choice for certain. A log has already happened."""
    if not _is_simulated(visit):
        return visit
    reward = visit.reward + visit.payoffs[choice]
    return Arrival(
        visit.event, visit.position, visit.user_row, visit.pool, visit.payoffs, choice, reward, 1.0, visit.scale, 1.0
    )


@kernel
def _rank_pool(
    score: Any, probe: Any, model: EventRecords, visit: Arrival, rules: Rules, space: Workspace, number: int
) -> Ranking:
    """Score the pool, unless a probe shows that the logged item is not its best.

    Most events are not matches, and one better candidate proves it. So the logged item first meets three recent
    favourites, and the whole pool is scored only if it holds its own. The result is the same.
    """
    size, scores = len(visit.pool), space.scores
    needs_choice = _is_simulated(visit) or rules.score_all or rules.doubly_robust
    probing = size > LANES and not needs_choice and not len(visit.event.offers)
    if probing:
        _fill_probe(space, visit)
        notes = space.notes[number] if number < len(space.notes) else stretch(scores, 0, 0)
        found = probe(model.settings, model.shared, model.user, model.items, space.probe, visit.event, scores, notes)
        if found == BEATEN:
            return Ranking(size, 0.0, NO_CHOICE, math.nan, 1)
        probing = found == NOT_PROBED
    while True:  # A second call of `score` would be a second copy to compile.
        candidates = space.probe if probing else visit.pool
        epsilon = score(model.settings, model.shared, model.user, model.items, candidates, visit.event, scores)
        if not probing:
            break
        if epsilon == 1.0 or max(scores[1], scores[2], scores[3]) > scores[0]:
            return Ranking(size, epsilon, NO_CHOICE, math.nan, 1)  # No score equals NaN, so none counts as best.
        probing = False

    ranking = rank(scores, size, epsilon, visit.event.key)
    _note_favourite(space, visit.user_row, ranking.best_place)
    return ranking


@kernel
def _fill_probe(space: Workspace, visit: Arrival) -> None:
    pool = visit.pool
    last = len(pool) - 1  # A favourite may come from a larger pool.
    space.probe[0] = pool[visit.shown]
    space.probe[1] = pool[min(space.favourites[visit.user_row, 0], last)]
    space.probe[2] = pool[min(space.favourites[visit.user_row, 1], last)]
    space.probe[3] = pool[min(space.latest_favourite[0], last)]


@kernel
def _note_favourite(space: Workspace, user_row: int, place: int) -> None:
    space.latest_favourite[0] = place
    if space.favourites[user_row, 0] != place:
        space.favourites[user_row, 1] = space.favourites[user_row, 0]
        space.favourites[user_row, 0] = place


@kernel
def sums_for(visit: Arrival, sums: Any, rules: Rules) -> Record:
    period = uint64(visit.position) // uint64(rules.metric_period)
    traffic = 0 if visit.event.explore else 1
    return sums[period, traffic]


@kernel
def evaluate(predict: Any, sums: Record, model: EventRecords, visit: Arrival, rules: Rules, decision: Pick) -> Match:
    """Add the event to the sums behind every estimate."""
    if _is_simulated(visit):
        _add_simulated(sums, model.user, visit, decision.choice)
        chance = 1.0
    else:
        add_event(sums, model.user, visit.event.time, visit.weight, visit.reward)
        chance = chance_of(decision.ranking, decision.scores[visit.shown])

    played = _play(visit, decision.choice)
    importance = chance / played.propensity
    if chance > 0.0:
        add_importance(sums, importance, played.reward)
    robust = 0.0
    if rules.doubly_robust:
        robust = _robust_value(predict, model, played, decision, importance)
        add_robust(sums, robust, played.reward)
    if decision.choice != played.shown:
        return Match(0.0, visit.event.explore and rules.learn_from_all, importance, robust, False)

    weight = 1.0 / played.propensity
    add_match(sums, model.user, weight, played.reward)
    kept = _is_simulated(visit) or uniform(visit.event.key, KEEP_DRAW) * played.propensity < rules.kappa
    if kept:
        add_kept(sums, played.reward)
    teaches = kept or rules.learn_from_all or not rules.learn_from_kept
    return Match(weight, visit.event.explore and teaches, importance, robust, kept)


@kernel
def _add_simulated(sums: Record, user: Record, visit: Arrival, choice: int) -> None:
    """Count the event as if it had been logged uniformly, and add the regret of the choice."""
    total, best = 0.0, visit.payoffs[0]
    for payoff in visit.payoffs:
        total += payoff
        best = max(best, payoff)
    mean = total / len(visit.payoffs)
    add_event(sums, user, visit.event.time, 1.0, mean + visit.reward)
    sums.regret += best - visit.payoffs[choice]


@kernel
def _robust_value(predict: Any, model: EventRecords, visit: Arrival, decision: Pick, importance: float) -> float:
    """The reward that the reward model expects of the policy, corrected by its error on the item shown."""
    expected = 0.0
    for place in range(len(visit.pool)):
        chance = chance_of(decision.ranking, decision.scores[place])
        if chance > 0.0:
            expected += chance * expected_reward(predict, model, visit, place)
    error = visit.reward - expected_reward(predict, model, visit, visit.shown)
    return visit.weight * expected + importance * error


@kernel
def expected_reward(predict: Any, model: EventRecords, visit: Arrival, place: int) -> float:
    """By the reward model, which learns rewards as scaled for the policy."""
    item = model.items[visit.pool[place]]
    return predict(model.shared, model.user, item, visit.event.context) / visit.scale


@kernel
def learn(update: Any, fit: Any, model: EventRecords, visit: Arrival, rules: Rules, teach_policy: bool) -> int:
    """Give the reward to the reward model and to the policy, as far as each wants it. Return the item's row."""
    item_row = int64(visit.pool[visit.shown])
    item = model.items[item_row]
    lesson = visit.reward * visit.scale
    if rules.doubly_robust:
        fit(model.shared, model.user, item, visit.event.context, lesson)
    if teach_policy:
        count_update(model.shared, model.user, item)
        update(model.settings, model.shared, model.user, item, as_shown(visit), lesson)
    return item_row


@kernel
def count_update(shared: Record, user: Record, item: Record) -> None:
    _count_update(shared)
    _count_update(user)
    _count_update(item)


@kernel
def _count_update(record: Record) -> None:
    record.updates += 1.0
    record.evidence += 1.0


@kernel
def revise_items(revise: Any, state: State, model: EventRecords, rules: Rules, absence: int) -> None:
    """Let the policy change the other items that the user recalls."""
    for place in range(revise(model.settings, model.shared, model.user, state.known, absence)):
        _note_change(state.item_journal, state.known.found[place], rules.frozen)


@kernel
def note_changes(state: State, item_row: int, rules: Rules) -> None:
    _note_change(state.item_journal, item_row, rules.frozen)
    _note_change(state.shared_journal, 0, rules.frozen)


@kernel
def _note_change(journal: Journal, row: int, frozen: bool) -> None:
    """Mark a record for the merge. A frozen window moves the change to `added`, so that later events do not see it."""
    journal.touched[row] = True
    if frozen:
        for column in range(journal.base.shape[1]):
            journal.added[row, column] += journal.current[row, column] - journal.base[row, column]
            journal.current[row, column] = journal.base[row, column]
