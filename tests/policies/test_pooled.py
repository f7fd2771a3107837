from dataclasses import replace

import numpy as np
import pytest

from banditlib.compiled.tiles import as_square
from banditlib.formats.table.features import MAX_TOTAL_WIDTH
from banditlib.learning import segment_run
from banditlib.learning.learner import Learner
from banditlib.learning.records import Records
from banditlib.policies.base import Shape
from banditlib.policies.hlinucb_pooled import PooledHLinUCB
from banditlib.policies.pooled import penalties as kinds
from banditlib.policies.pooled.bases import describe_visits
from banditlib.policies.pooled.users import SHORTEST_WAIT
from banditlib.store.state_rows import user_rows
from tests.policies.harness import LABEL, pool_of, scores_of, start, state_of, world
from tests.policies.pooled_reference import Reference, describe_visit
from tests.worlds import FEATURES, local_run, make_events, make_items

NAME = "hlinucb-pooled"
# No two settings share a value, so that one used in place of another shows. The components leave some features out.
UNUSUAL = {"alpha": 0.6, "user_spread": 0.9, "bias_spread": 0.7, "taste_spread": 0.3, "shared_spread": 1.1}
UNUSUAL |= {"stiffness": 0.4, "trait_spread": 0.25, "start_scale": 0.15, "context_spread": 0.5, "memory_spread": 0.35}
UNUSUAL |= {"hidden": 4, "item_components": 2, "context_components": 5, "landmarks": 17}
UNUSUAL |= {"curves": 1, "memory": 5}
SHAPE = {"landmarks": 64}  # What the other tests' worlds have, so that they share the compiled code.


def shared_record(run):
    return run.learner(LABEL).shared.records[0]


def simulate(context, payoffs, users=None, settings=None, noise=0.0, **config):
    """The mean payoff of the later half of the choices, among items that have no features."""
    count, size = payoffs.shape
    users = np.zeros(count, int) if users is None else users
    noise = np.random.default_rng(0).normal(0, noise, count)
    events = make_events(users, np.tile(np.arange(size), (count, 1)), payoffs=payoffs, context=context, reward=noise)
    run = start(NAME, make_items(np.ones((size, FEATURES))), SHAPE | (settings or {}), **config)
    choices = run.feed(events).choice[LABEL]
    return payoffs[np.arange(count), choices][count // 2 :].mean()


@pytest.mark.parametrize(
    ("settings", "offered"), [({}, 0), pytest.param(UNUSUAL, 4, marks=pytest.mark.long)], ids=["defaults", "unusual"]
)
def test_choices_and_scores_match_the_slow_reference(settings, offered):
    items, events = world(11, count=1_300, users=3, simulated=True)
    events.user[100:1_200] %= 2  # The third stays away until the items have moved on.
    visits = events.context + np.random.default_rng(11).normal(0, 0.3, events.context.shape)
    visits[5] *= 100
    events = replace(events, context=visits.astype(np.float32))
    is_late = np.arange(len(events.payoffs)) >= events.pool_offsets[600]
    events.payoffs[is_late & (events.pool_items % 4 == 0)] += 1.0  # Some items change, and later the level.
    events.reward[1_000:] -= 0.8
    offers = np.random.default_rng(12).standard_t(3, (len(events.payoffs), offered)).astype(np.float32)
    events.payoffs[:] += 0.03 * np.tanh(offers.sum(axis=1))
    events = replace(events, offers=offers if offered else None)
    run = start(NAME, items, settings)

    choices = run.feed(events).choice[LABEL]

    learner, salts = run.learner(LABEL), [run.users(LABEL)[str(user)]["fold_salt"] for user in range(3)]
    sizes = learner.policy.sizes(run.worker.plan.shape)
    reference = Reference(learner.policy, sizes, shared_record(run), learner.items.records, salts)
    for position, (user, context) in enumerate(zip(events.user, events.context.astype(float), strict=True)):
        pool, choice = pool_of(events, position), choices[position]
        reference.arrive(user)
        own = offers[events.pool_offsets[position] :][: len(pool)].astype(float)
        scores = [reference.score(user, item, context, offer) for item, offer in zip(pool, own, strict=True)]
        assert scores[choice] == pytest.approx(max(scores), abs=1e-7), position
        reward = events.payoffs[events.pool_offsets[position] + choice] + events.reward[position]
        reference.update(user, pool[choice], context, reward, own[choice])
    for user, context in enumerate(events.context[3:6]):
        reference.arrive(user)
        expected = [reference.score(user, item, context.astype(float), np.zeros(offered)) for item in range(12)]
        np.testing.assert_allclose(scores_of(run, user, range(12), context)[0], expected, rtol=1e-6)
    np.testing.assert_allclose(shared_record(run)["penalty"], reference.penalty, rtol=1e-6)
    assert max(item.updates for item in reference.items.values()) > 140
    assert reference.change.level != 0
    for context, u, details in zip(visits, *describe_visits(shared_record(run), sizes, visits[:20]), strict=False):
        expected = np.concatenate([[1], *describe_visit(shared_record(run), sizes, context)])
        found = np.concatenate([u, details])
        np.testing.assert_allclose(found[np.abs(found) > 1e-9], expected[np.abs(expected) > 1e-9])
    assert any(item.doubt for item in reference.change.items)


@pytest.mark.parametrize("noted_numbers", [2**23, 20_000])
def test_settings_that_share_the_work_on_a_visit_learn_what_each_learns_alone(monkeypatch, noted_numbers):
    monkeypatch.setattr(segment_run, "_NOTED_NUMBERS", noted_numbers)
    items, events = world(12, count=1_500, users=6, pool_size=8)
    settings = {"type": NAME} | SHAPE
    alone = local_run(items, {LABEL: settings}, window=400)
    together = local_run(items, {"first": settings | {"alpha": 0.1}, LABEL: settings}, window=400)
    for run in (alone, together):
        run.feed(events)

    assert len({together.learner(label).visit_notes() for label in ("first", LABEL)} - {None}) == 1
    assert state_of(alone) == state_of(together)


def test_a_user_stays_fresh_for_a_sixteenth_of_all_updates_and_follows_their_own_rewards_meanwhile():
    items, events = world(12, count=32_000, users=400)
    run = start(NAME, items, SHAPE, learn_from="all")
    run.feed(events)
    newcomer, regular = 400, int(events.user[-1])
    context = events.context[:1]

    run.feed(make_events([newcomer], [[0]], reward=[1.0], context=context))
    assert run.users(LABEL)[str(newcomer)]["fresh_until"] == 32_001 + 32_001 / 16

    was_solved = []
    for _ in range(10):
        before = run.users(LABEL)[str(regular)].copy()
        run.feed(make_events([regular], [[0]], reward=[2.0], context=context))
        after = run.users(LABEL)[str(regular)]
        was_solved.append(after["fresh_until"] != before["fresh_until"])
        assert was_solved[-1] or after["deviation"][0] > before["deviation"][0]
    assert 1 <= sum(was_solved) <= 3


def test_the_step_between_solves_is_near_what_a_solve_would_move_even_for_an_item_seen_often():
    items, events = world(12, count=600, users=1)
    often = make_events([0] * 1_000, [[0]] * 1_000, reward=np.full(1_000, 0.3), context=events.context[[0] * 1_000])
    last = make_events([0], [[0]], reward=[1.0], context=events.context[:1])
    moves = []
    for is_solved in (False, True):
        run = start(NAME, items, SHAPE | {"memory_spread": 3.0, "stiffness": 1e6}, learn_from="all")
        run.feed(events)
        run.feed(often)
        user = run.learner(LABEL).users[run.worker.user_rows["0"]]
        before = user["deviation"].copy()
        user["updates"] += 7 * is_solved
        user["taught_at"] = user["evidence"]
        run.feed(last)
        moves.append(np.abs(user["deviation"] - before).max())
    assert 0 < moves[0] < 3 * moves[1]


@pytest.mark.parametrize("count", [4_000, 40_000])
def test_sparing_the_solves_that_a_long_absence_would_replace_changes_no_bit(monkeypatch, count):
    items, events = world(12, count=count, users=900)
    runs = [start(NAME, items, SHAPE, learn_from="all") for _ in range(2)]
    absences, found = Learner._absences, []
    monkeypatch.setattr(Learner, "_absences", lambda *given: found.append(absences(*given)) or found[-1])
    runs[0].feed(events)
    monkeypatch.setattr(Learner, "_absences", lambda *given: 0 * absences(*given))
    runs[1].feed(events)

    assert (np.concatenate(found) >= max(SHORTEST_WAIT, count / 16)).sum() > 100
    assert state_of(runs[0]) == state_of(runs[1])


def test_merged_records_are_solved_from_their_sums_with_the_prior_counted_once():
    items, events = world(12, count=300, users=6, pool_size=1)
    run = start(NAME, items, SHAPE, shards=3, window=50)

    run.feed(events)

    shared = shared_record(run)
    penalties = shared["penalty"][shared["weight_kinds"].astype(int)]
    np.testing.assert_allclose(shared["weights"] * (shared["gram"] + penalties), shared["moment"])
    for item in run.items(LABEL).values():
        side = len(item["weights"])
        penalised = as_square(item["gram"], side) + np.diag(item["penalty"])
        np.testing.assert_allclose(as_square(item["inverse"], side) @ penalised, np.eye(side), atol=1e-9)
    assert sum(item["updates"] for item in run.items(LABEL).values()) == shared["updates"] == 300


@pytest.mark.parametrize("users", [1, 300, 4_000], ids=["anonymous", "known users", "newcomers"])
def test_the_best_item_may_depend_on_the_hour(users):
    rng, count = np.random.default_rng(13), 4_000
    context = rng.normal(size=(count, FEATURES))
    hours = rng.integers(24, size=count)
    context[:, 2] = (hours - 11.5) / 7

    earned = simulate(context, np.where(np.eye(6)[hours // 4], 0.35, 0.05), rng.integers(users, size=count), noise=0.2)

    assert earned > 0.32


def test_an_interaction_is_learnt():
    context = np.random.default_rng(14).normal(size=(3_000, FEATURES))

    assert simulate(context, np.eye(2)[(context[:, 0] * context[:, 1] > 0).astype(int)]) > 0.8


def test_shards_that_merge_early_learn_a_short_log_nearly_as_one_does():
    rng, count = np.random.default_rng(15), 600
    context = rng.normal(size=(count, FEATURES))
    world_ = context, np.eye(FEATURES)[context.argmax(axis=1)], rng.integers(64, size=count)

    sequential, early = simulate(*world_), simulate(*world_, shards=16)

    assert early > 0.93 * sequential
    assert early > 1.5 * simulate(*world_, settings={"early_merges": False}, shards=16)


@pytest.mark.parametrize("sharding", [{}, {"item_updates": "frozen"}], ids=["shard-copy", "frozen"])
def test_early_merges_change_no_bit_of_the_other_policies(sharding):
    items, events = world(16, count=700)
    other = {LABEL: {"type": "hlinucb", "half_life_hours": 50}}
    alone, beside = (local_run(items, other | more, shards=3, window=400, **sharding) for more in ({}, {NAME: {}}))

    alone.feed(events)
    beside.feed(events)

    assert state_of(beside) == state_of(alone)


def clicks(transform):
    """The choices on a log of clicks, once `transform` has changed its rewards."""
    items, events = world(17, count=6_000)
    run = start(NAME, items, score_all=True, shards=2, window=1_000)
    rewards = transform((events.reward > 0.3).astype(float))
    return run.feed(replace(events, reward=rewards)).choice[LABEL], run


@pytest.mark.parametrize("transform", [lambda r: r * 1e-7, lambda r: r + 500, lambda r: r * 1e9 - 1e9])
def test_the_unit_and_the_zero_of_rewards_change_no_choice(transform):
    np.testing.assert_array_equal(clicks(transform)[0], clicks(np.copy)[0])


@pytest.mark.parametrize("freak", [1e12, -1e12])
def test_one_absurd_reward_is_clipped_and_hardly_changes_the_choices(freak):
    plain, plain_run = clicks(np.copy)
    _, events = world(17, count=6_000)
    matched = np.flatnonzero(plain == events.shown)[300]

    choices, run = clicks(lambda rewards: np.where(np.arange(len(rewards)) == matched, freak, rewards))

    assert shared_record(run)["clipped"] == 1
    assert shared_record(plain_run)["clipped"] == 0
    assert np.mean(choices[-2_000:] == plain[-2_000:]) > 0.7  # One ordinary reward changes about a tenth.
    assert run.metrics["clicks"].to_numpy().sum() == pytest.approx(freak)


def test_large_rewards_that_recur_are_believed():
    rng, count = np.random.default_rng(18), 6_000
    sales = np.column_stack([rng.random(count) < 0.5, 100.0 * (rng.random(count) < 0.02)])
    shown = rng.integers(2, size=count)
    run = start(NAME, make_items(np.ones((2, FEATURES))), SHAPE, learn_from="all")

    run.feed(make_events([0] * count, [[0, 1]] * count, shown=shown, reward=sales[np.arange(count), shown]))

    np.testing.assert_allclose(scores_of(run, 0, [0, 1], np.ones(FEATURES), explore=False)[0], [0.5, 2.0], rtol=0.35)
    assert shared_record(run)["clipped"] < 6


def test_the_unit_waits_for_the_first_rewards_that_differ():
    items, events = world(19, count=400)
    run = start(NAME, items)

    run.feed(replace(events, reward=np.zeros(400)))
    run.feed(replace(events, reward=1e-7 * (events.reward > 0)))

    assert (shared_record(run)["zero"], shared_record(run)["unit"]) == (0.0, 1e-7)


@pytest.mark.parametrize("first", [[100.0], [0, 1, 0, -1e9], [1e9, 0], [1e-9] + [0] * 299])
def test_a_small_first_segment_does_not_fix_the_scale_of_rewards(first):
    items, events = world(19, count=400)
    run = start(NAME, items)

    run.feed(replace(events.take(np.arange(len(first))), reward=np.array(first, float)))
    for rows in np.arange(400).reshape(-1, 4):
        run.feed(replace(events.take(rows), position=np.arange(4), reward=1.0 * (events.reward[rows] > 0)))

    assert (shared_record(run)["zero"], shared_record(run)["unit"]) == (0.0, 1.0)
    assert shared_record(run)["noise"] < 1


def test_trifling_differences_between_rewards_do_not_set_the_unit():
    _, run = clicks(lambda rewards: rewards + np.random.default_rng(0).uniform(0, 1e-6, len(rewards)))

    assert 0.1 < shared_record(run)["unit"] <= 1


@pytest.mark.parametrize("oddity", ["the first items are nearly alike", "a later item has a wild feature"])
def test_items_unlike_the_first_ones_are_learnt(oddity):
    def regret(name, features):
        run = start(name, make_items(features))
        run.feed(first)
        run.feed(later)
        return run.metrics["regret"].to_numpy()[-1]

    items, later = world(23, count=4_000, simulated=True)
    first = make_events([0] * 100, [[0, 1]] * 100, payoffs=[[0, 0]] * 100, reward=later.reward[:100])
    odd = items.features.copy()
    if "alike" in oddity:
        odd[1] = odd[0] + 1e-4
    else:
        odd[5, 2] = 1e6

    assert regret(NAME, odd) < 0.1 * regret("random", odd)


def test_calibrating_again_marks_only_the_items_that_it_changes():
    items, events = world(24, count=100)
    run = start(NAME, items)

    run.feed(replace(events, reward=np.zeros(100)))
    run.feed(make_events([9], [[3]]))

    assert np.flatnonzero(run.learner(LABEL).item_changed_in == 1).tolist() == [3]


def taught(item_effect, user_effect, dimensions=0):
    """The shared record after 100,000 rewards with noise of s.d. 0.5, and effects of these sizes."""
    rng, count = np.random.default_rng(20), 100_000
    features, users, shown = rng.normal(0, 0.4, (150, FEATURES)), *rng.integers([[200], [150]], size=(2, count))
    means = item_effect * rng.normal(size=150) + user_effect * rng.normal(size=(200, FEATURES)) @ features.T
    means += rng.normal(0, 0.6, (200, dimensions)) @ rng.normal(0, 0.6, (dimensions, 150))
    run = start(NAME, make_items(features), SHAPE)
    run.feed(make_events(users, shown[:, None], reward=means[users, shown] + rng.normal(0, 0.5, count)))
    return shared_record(run), run


def test_the_noise_and_the_penalties_are_learnt():
    shared, _ = taught(item_effect=0.15, user_effect=0.5)

    assert shared["noise"] * shared["unit"] ** 2 == pytest.approx(0.5**2, rel=0.15)
    # The right penalty is the noise variance over the effect's. An item's x has a length of 1.
    assert 0.5 < shared["penalty"][kinds.USER_OBSERVED] / (0.5 / 0.5) ** 2 < 2


def test_the_column_theta_weighs_the_items_own_features_in_the_unit_of_rewards():
    rng, count = np.random.default_rng(22), 3_000
    features, shown, weights = rng.normal(3, 2, (300, FEATURES)), rng.integers(200, size=count), np.arange(FEATURES)
    run = start(NAME, make_items(features), SHAPE)

    run.feed(make_events([0] * count, shown[:, None], reward=50 + features[shown] @ weights + rng.normal(size=count)))

    (theta,) = next(user_rows(run.worker))["theta"].to_pylist()
    assert len(theta) == FEATURES + PooledHLinUCB().hidden
    np.testing.assert_allclose(theta[:FEATURES], weights, atol=0.2)


def test_effects_that_do_not_exist_are_shrunk_away():
    shared, _ = taught(item_effect=0, user_effect=0)

    assert shared["penalty"][[kinds.USER_OBSERVED, kinds.BIAS, kinds.MEMORY]].min() > 40


def test_more_hidden_features_stay_in_use_when_the_data_has_more():
    def in_use(dimensions):
        _, run = taught(item_effect=0.15, user_effect=0.2, dimensions=dimensions)
        tastes = run.learner(LABEL).items.records["hidden"][:, 1:]
        weights = np.array([user["deviation"][2 + FEATURES :][: tastes.shape[1]] for user in run.users(LABEL).values()])
        effects = (weights - weights.mean(axis=0)) @ (tastes - tastes.mean(axis=0)).T
        return np.sum(np.linalg.svd(effects, compute_uv=False) / np.sqrt(effects.size) > 0.1)

    assert (in_use(0), in_use(2)) == (0, 2)
    assert in_use(5) in (4, 5)


def test_a_well_known_item_follows_a_change_of_its_price():
    rng, count = np.random.default_rng(21), 20_000
    features = rng.normal(size=(40, FEATURES))
    shown = rng.integers(40, size=count)
    run = start(NAME, make_items(features), SHAPE)
    run.feed(make_events([0] * count, shown[:, None], reward=-features[shown, 1] + rng.normal(0, 0.1, count)))

    run.learner(LABEL).change_features(np.array([7]), features[[7]] + np.eye(FEATURES)[1])
    run.feed(make_events([1] * 20, [[7]] * 20, reward=[-features[7, 1] - 1] * 20))

    (score,), _ = scores_of(run, 0, [7], np.ones(FEATURES), explore=False)
    assert score == pytest.approx(-features[7, 1] - 1, abs=0.15)


@pytest.mark.parametrize("width", [1, 25, 256, 384, 4_096, MAX_TOTAL_WIDTH])
def test_a_user_takes_under_16_kb_at_any_width(width):
    policy = PooledHLinUCB()
    records = Records.of(policy, Shape(width, width))
    theta = policy.user_weights(np.zeros(1, records.shared)[0], np.zeros(1, records.user))

    assert records.user.itemsize + theta.nbytes < 16_000
