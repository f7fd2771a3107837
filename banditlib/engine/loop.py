"""The one learning loop. Replay, simulation and learning from every event are all `run_events`."""

from typing import Any, NamedTuple

import numpy as np

from banditlib.compiled.draws import mix, uniform
from banditlib.compiled.jit import Record, kernel
from banditlib.compiled.lanes import LANES, borrow, prefetch
from banditlib.engine import reward_model
from banditlib.engine.sums import add_event, add_importance, add_kept, add_match, add_robust
from banditlib.policies.base import Event, Policy

# `specialise` binds these names to one policy's kernels.
score, update = Policy.score, Policy.update
refresh_item, fold_item, refresh_shared = Policy.refresh_item, Policy.fold_item, Policy.refresh_shared

# The engine's draws from an event's key. Policies use the numbers from 0 up.
_EXPLORE, _PICK, _KEEP = -2, -3, -4
NO_CHOICE = -1
# Users that do not fit the processor's cache are fetched some events before their turn.
_CACHE_BYTES, _LOOK_AHEAD = 2**20, 3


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


class Columns(NamedTuple):
    """`Events`, with users and items numbered as the state's rows are."""

    position: Any
    time: Any
    user: Any
    pool: Any
    shown: Any
    reward: Any
    propensity: Any
    context: Any
    pool_offsets: Any
    pool_items: Any
    payoffs: Any  # Empty unless this is a simulation.


class Outcomes(NamedTuple):
    """What the policy did with each event."""

    choice: Any  # The place in the pool, or NO_CHOICE where all that is known is that it was not the logged item.
    weight: Any  # 1/propensity on a match, else 0.


class Journal(NamedTuple):
    """Mergeable records as rows of numbers: as they are, as the window found them, and a frozen window's additions."""

    current: Any
    base: Any
    added: Any
    touched: Any


def run_events(
    settings_rows: Any,
    shared_rows: Any,
    user_rows: Any,
    item_rows: Any,
    shared_journal: Journal,
    item_journal: Journal,
    rules: Rules,
    events: Columns,
    first: int,
    stop: int,
    favourite_rows: Any,
    period_sums: Any,
    outcomes: Outcomes,
) -> None:
    settings, shared = settings_rows[0], shared_rows[0]
    users, items, favourites = borrow(user_rows), borrow(item_rows), borrow(favourite_rows)
    pool_items, contexts, payoffs = borrow(events.pool_items), borrow(events.context), borrow(events.payoffs)
    simulated = len(payoffs) > 0
    largest_pool = 0
    for i in range(first, stop):
        largest_pool = max(largest_pool, events.pool_offsets[events.pool[i] + 1] - events.pool_offsets[events.pool[i]])
    score_room, probe_room = np.empty(largest_pool + 2 * LANES), np.empty(LANES, np.uint32)
    scores, probe = borrow(score_room), borrow(probe_room)
    may_probe = not (simulated or rules.score_all or rules.doubly_robust)
    segment_key, traffic_key = mix(rules.policy_key, rules.segment), mix(rules.traffic_key, rules.segment)
    latest_favourite = 0
    crowded = user_rows.nbytes > _CACHE_BYTES

    for i in range(first, stop):
        if crowded:
            prefetch(users, events.user[min(i + _LOOK_AHEAD, stop - 1)])
        user_row, position, shown, reward = events.user[i], events.position[i], events.shown[i], events.reward[i]
        user = users[user_row]
        pool_start = events.pool_offsets[events.pool[i]]
        pool = pool_items[pool_start : events.pool_offsets[events.pool[i] + 1]]
        learning = rules.learning_share == 1.0 or uniform(traffic_key, position) < rules.learning_share
        event = Event(contexts[i], events.time[i], mix(segment_key, position), learning)
        choice, match_weight, learn = shown, 0.0, True

        if event.time >= rules.teach_until:
            # Most events are not matches, and one better candidate proves it. So the logged item first meets three
            # recent favourites, and the whole pool is scored only if it holds its own. The result is the same.
            probing, beaten = may_probe and len(pool) > LANES, False
            if probing:
                last = len(pool) - 1
                probe[0] = pool[shown]
                probe[1] = pool[min(favourites[user_row, 0], last)]
                probe[2] = pool[min(favourites[user_row, 1], last)]
                probe[3] = pool[min(latest_favourite, last)]
            while True:
                epsilon = score(settings, shared, user, items, probe if probing else pool, event, scores)
                if not probing:
                    break
                beaten = epsilon == 1.0 or max(scores[1], scores[2], scores[3]) > scores[0]
                if beaten:
                    break
                probing = False

            choice, best, ties, chance = NO_CHOICE, 0.0, 1, epsilon / len(pool)
            if not beaten:
                choice, best, ties = pick_best(scores, len(pool), event.key)
                chance += (1.0 - epsilon) / ties if scores[shown] == best else 0.0
                latest_favourite = choice
                if favourites[user_row, 0] != choice:
                    favourites[user_row, 1] = favourites[user_row, 0]
                    favourites[user_row, 0] = choice
            if epsilon > 0.0 and uniform(event.key, _EXPLORE) < epsilon:
                choice = int(uniform(event.key, _PICK) * len(pool))

            sums = period_sums[position // rules.metric_period, 0 if learning else 1]
            propensity = events.propensity[i]
            if simulated:
                mean_payoff, best_payoff = _summarise(payoffs[pool_start : pool_start + len(pool)])
                add_event(sums, user, event.time, mean_payoff + reward)
                sums.regret += best_payoff - payoffs[pool_start + choice]
                shown, reward, propensity, chance = choice, reward + payoffs[pool_start + choice], 1.0, 1.0
            else:
                add_event(sums, user, event.time, reward)
            if chance > 0.0:
                add_importance(sums, chance / propensity, reward)
            if rules.doubly_robust:
                direct = reward_model.predict_policy(shared, user, items, pool, scores, best, ties, epsilon)
                residual = reward - reward_model.predict(shared, user, items[pool[shown]])
                add_robust(sums, direct + chance / propensity * residual, reward)
            learn = learning and rules.learn_from_all
            if choice == shown:
                match_weight = 1.0 / propensity
                add_match(sums, user, match_weight, reward)
                kept = simulated or uniform(event.key, _KEEP) * propensity < rules.kappa
                if kept:
                    add_kept(sums, reward)
                learn |= learning and (kept or not rules.learn_from_kept)
        elif simulated:
            reward += payoffs[pool_start + shown]

        outcomes.choice[i - first], outcomes.weight[i - first] = choice, match_weight
        if learn or rules.doubly_robust:
            item_row = pool[shown]
            item = items[item_row]
            if rules.doubly_robust:
                reward_model.fit(shared, user, item, reward)
            if learn:
                _count_update(shared)
                _count_update(user)
                _count_update(item)
                update(settings, shared, user, item, event, reward)
            item_journal.touched[item_row] = shared_journal.touched[0] = True
            if rules.frozen:
                _set_aside(item_journal, item_row)
                _set_aside(shared_journal, 0)
    # Borrowed arrays do not keep their memory alive; these uses do.
    score_room[0], probe_room[0] = 0.0, 0


def refresh_merged(settings_rows: Any, shared_rows: Any, item_rows: Any, merged_items: Any) -> None:
    for row in merged_items:
        refresh_item(settings_rows[0], item_rows[row])
        fold_item(settings_rows[0], shared_rows[0], item_rows[row])
    refresh_shared(settings_rows[0], shared_rows[0])


@kernel
def pick_best(scores: Any, count: int, key: int) -> tuple[int, float, int]:
    """The place of the highest score, drawn fairly among equals; that score; and how many share it."""
    best = scores[0]
    for k in range(1, count):
        best = max(best, scores[k])
    choice, ties = 0, 0
    for k in range(count):
        ties += scores[k] == best
        choice = k if scores[k] == best else choice
    if ties == 0:
        raise FloatingPointError("a score is not a number")
    if ties > 1:
        skip = int(uniform(key, _PICK) * ties)
        for k in range(count):
            if scores[k] == best:
                choice = k
                if skip == 0:
                    break
                skip -= 1
    return choice, best, ties


@kernel
def _count_update(record: Record) -> None:
    record.updates += 1.0
    record.evidence += 1.0


@kernel
def _summarise(payoffs: Any) -> tuple[float, float]:
    total, best = 0.0, payoffs[0]
    for payoff in payoffs:
        total += payoff
        best = max(best, payoff)
    return total / len(payoffs), best


@kernel
def _set_aside(journal: Record, row: int) -> None:
    """Move a record's change to `added`, so that the rest of a frozen window does not see it."""
    for column in range(journal.base.shape[1]):
        journal.added[row, column] += journal.current[row, column] - journal.base[row, column]
        journal.current[row, column] = journal.base[row, column]
