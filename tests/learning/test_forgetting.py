import math
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from banditlib import BanditError
from banditlib.compiled.tiles import as_square
from banditlib.config import load_config
from banditlib.core.events import user_buckets
from banditlib.core.times import DAY, HOUR
from banditlib.engines.spark.exchange import Link, Relay
from banditlib.learning.local import describe
from banditlib.learning.records import as_matrix
from banditlib.learning.worker import Piece, Worker
from banditlib.policies.registry import built_in_policies
from tests.policies.harness import LABEL, pool_of, restart, scores_of, start, state_of, world
from tests.worlds import FEATURES, local_run, make_events, make_items

FORGETFUL = [name for name, policy in built_in_policies().items() if policy.can_forget and name != "random"]
HOURS, WINDOW = 72, 50
HALF_LIFE = HOURS * DAY / 24
FORGET = {"half_life_hours": HOURS, "window": WINDOW}
SHAPES = {"hlinucb-pooled": {"landmarks": 64}}  # That of the other tests, whatever the number of items.
CONTEXT, EVERY_ITEM = np.linspace(0.1, 1, FEATURES), range(12)


@pytest.fixture
def whole_windows(monkeypatch):
    """The references take each window as it is given."""
    monkeypatch.setattr("banditlib.learning.forgetting._MOST_PIECES", 1)


def clock(times):
    step = HALF_LIFE / 32
    return (math.floor(sorted(times)[(len(times) - 1) // 2] / step) + 0.5) * step


def clocks(events, shards):
    """For each event, the time of its shard's part of its window, and that of the whole window."""
    shard, window = (user_buckets(events.user_ids) % shards)[events.user], events.position // WINDOW
    own = np.array([clock(events.time[(window == w) & (shard == s)]) for w, s in zip(window, shard, strict=True)])
    whole = [clock(list(dict(zip(shard[window == w], own[window == w], strict=True)).values())) for w in window]
    return own, np.array(whole)


def shown_items(events):
    return np.array([pool_of(events, at)[events.shown[at]] for at in range(len(events))])


def weighted_ridge(inputs, rewards, weights, penalty):
    gram = penalty * np.eye(inputs.shape[1]) + (inputs.T * weights) @ inputs
    return np.linalg.solve(gram, (inputs.T * weights) @ rewards), np.linalg.inv(gram)


@pytest.mark.parametrize("shards", [1, 3])
@pytest.mark.usefixtures("whole_windows")
@pytest.mark.long
def test_a_user_is_a_ridge_regression_whose_events_weigh_less_with_age(shards):
    items, events = world(1, users=40)
    run = start("linucb", items, shards=shards, learn_from="all", **FORGET)
    run.feed(events)
    times, inputs = clocks(events, shards)[0], items.features[shown_items(events)]
    for user, record in run.users(LABEL).items():
        own = events.user == int(user)
        weights = 0.5 ** ((times[own].max() - times[own]) / HALF_LIFE)
        theta, inverse = weighted_ridge(inputs[own], events.reward[own], weights, 0.2)
        np.testing.assert_allclose(record["theta"], theta, atol=1e-10)
        np.testing.assert_allclose(record["inverse"], inverse, atol=1e-10)
        assert (record["updates"], record["evidence"]) == (own.sum(), pytest.approx(weights.sum()))


@pytest.mark.parametrize("config", [{"shards": 1}, {"shards": 3}, {"shards": 3, "item_updates": "frozen"}], ids=str)
@pytest.mark.parametrize("name", ["linucb-disjoint", "linucb-hybrid", "ucb1", "epsilon-greedy"])
@pytest.mark.usefixtures("whole_windows")
@pytest.mark.long
def test_items_fade_once_however_many_shards_there_are(name, config):
    items, events = world(2)
    run = start(name, items, learn_from="all", **config, **FORGET)
    run.feed(events)
    times, shown = clocks(events, config["shards"])[1], shown_items(events)
    weights = 0.5 ** ((times.max() - times) / HALF_LIFE)

    def inputs(contexts, chosen):
        own = np.einsum("ei,ec->eic", np.eye(12)[chosen], contexts).reshape(len(chosen), -1)
        shared = np.einsum("ec,ef->ecf", contexts, items.features[chosen]).reshape(len(chosen), -1)
        return np.hstack([own, shared]) if name == "linucb-hybrid" else own

    counts = np.bincount(shown, weights)
    expected = np.bincount(shown, weights * events.reward) / counts
    if name == "ucb1":
        expected += np.sqrt(2 * np.log(counts.sum()) / counts)
    elif name != "epsilon-greedy":
        theta, inverse = weighted_ridge(inputs(events.context.astype(float), shown), events.reward, weights, 1.0)
        asked = inputs(np.tile(CONTEXT.astype(np.float32), (12, 1)).astype(float), np.arange(12))
        expected = asked @ theta + 0.3 * np.sqrt(np.einsum("ei,ij,ej->e", asked, inverse, asked))
    np.testing.assert_allclose(scores_of(run, 0, EVERY_ITEM, CONTEXT)[0], expected, atol=1e-9)


@pytest.mark.usefixtures("whole_windows")
def test_hlinucb_follows_a_slow_reference():
    items, events = world(3, count=300)
    run, unlearnt = (start("hlinucb", items, learn_from="all", **FORGET) for _ in range(2))
    run.feed(events)
    unlearnt.feed(make_events([0], [[0]]))
    first = unlearnt.learner(LABEL)._origin.items(items)["hidden"]

    user_prior, item_prior = 5.0 * np.eye(FEATURES + 5), 2.0 * np.eye(5)
    a, b, visited = np.tile(user_prior, (5, 1, 1)), np.zeros((5, FEATURES + 5)), {}
    c, d, v = np.tile(item_prior, (12, 1, 1)), np.zeros((12, 5)), first.copy()
    times, shown, played = clocks(events, 1)[1], shown_items(events), np.zeros(12, bool)
    for begin in range(0, len(events), WINDOW):
        now, new_c, new_d = times[begin], np.zeros_like(c), np.zeros_like(d)
        for at in range(begin, begin + WINDOW):
            user, item, reward = events.user[at], shown[at], events.reward[at]
            keep, visited[user] = 0.5 ** ((now - visited.get(user, now)) / HALF_LIFE), now
            a[user], b[user] = user_prior + keep * (a[user] - user_prior), keep * b[user]
            theta, z = np.linalg.solve(a[user], b[user]), np.concatenate([items.features[item], v[item]])
            a[user] += np.outer(z, z)
            b[user] += reward * z
            new_c[item] += np.outer(theta[FEATURES:], theta[FEATURES:])
            new_d[item] += theta[FEATURES:] * (reward - items.features[item] @ theta[:FEATURES])
            v[item] = np.linalg.solve(c[item] + new_c[item], d[item] + new_d[item])
        keep = 0.5 ** ((now - times[max(begin - 1, 0)]) / HALF_LIFE)
        c[played] = item_prior + keep * (c[played] - item_prior)
        d[played] = keep * d[played] + (1 - keep) * 2.0 * first[played]
        c, d, played[shown[begin : begin + WINDOW]] = c + new_c, d + new_d, True
        v[played] = np.linalg.solve(c, d[..., None])[played, :, 0]

    np.testing.assert_allclose(run.learner(LABEL).items.records["hidden"], v, atol=1e-9)
    for user, record in run.users(LABEL).items():
        np.testing.assert_allclose(record["theta"], np.linalg.solve(a[int(user)], b[int(user)]), atol=1e-9)


def squares(records, field):
    """The default policy stores only half of a matrix."""
    if records[field].ndim == 3:
        return records[field]
    return np.array([as_square(record[field], len(record["moment"])) for record in records])


@pytest.mark.parametrize("name", FORGETFUL)
def test_a_resumed_run_on_two_tasks_equals_an_unbroken_one_on_one(name):
    items, first = world(5)
    _, second = world(6, first_day=20, users=2, items=8)  # Some users, items and a whole shard stay away.
    unbroken, resumed = (start(name, items, shards=3, learn_from="all", **FORGET) for _ in range(2))
    for run in (unbroken, resumed):
        run.feed(first)
    restart(resumed, items._replace(ids=items.ids[::-1], features=items.features[::-1]))
    for run in (unbroken, resumed):
        run.feed(second)
    assert state_of(resumed) == state_of(unbroken)

    def task(shards, address):
        with closing(Link(address)) as link:
            worker = Worker(unbroken.worker.plan, items, shards, link.exchange)
            for number, events in enumerate((first, second)):
                # Pieces that end inside windows, as blocks of a stored log do.
                chunks = [(at, events.take(np.arange(at, min(at + 70, len(events))))) for at in range(0, 600, 70)]
                pieces = [Piece(at, *part) for at, chunk in chunks for part in chunk.split(3) if part[0] in shards]
                worker.run_segment(describe(number, events), pieces)
        return worker

    with Relay("127.0.0.1", "127.0.0.1", 2, lambda events: None) as relay, ThreadPoolExecutor(2) as pool:
        workers = list(pool.map(task, ([0, 2], [1]), [relay.address] * 2))
    users, _, shared = state_of(unbroken)
    assert {id_: w.learners[0].users[row].tobytes() for w in workers for id_, row in w.user_rows.items()} == users
    for worker in workers:
        assert worker.learners[0].items.records.tobytes() == unbroken.learner(LABEL).items.records.tobytes()
        assert worker.learners[0].shared.records.tobytes() == shared


def test_a_forgetful_policy_changes_nothing_for_the_others():
    items, events = world(7)
    alone = local_run(items, {LABEL: {"type": "hlinucb"}}, window=WINDOW)
    together = local_run(items, {"hlinucb": {}, LABEL: {"type": "hlinucb", "half_life_hours": 0}}, **FORGET)
    for run in (alone, together):
        run.feed(events)
    assert state_of(alone) == state_of(together)
    assert together.users("hlinucb")["0"]["evidence"] < together.users("hlinucb")["0"]["updates"]


@pytest.mark.parametrize("name", FORGETFUL)
def test_after_a_century_nothing_is_left_and_learning_starts_again(name):
    items, events = world(8)
    run, new = (start(name, items, SHAPES.get(name), shards=2, learn_from="all", **FORGET) for _ in range(2))
    run.feed(events)
    visit = make_events([5], [[11]], time=[36_500 * DAY])
    for each in (run, new):
        each.feed(visit)
        each.learner(LABEL).fade_users(each.worker.rows_of(events.user_ids), 36_500 * DAY)

    learner = run.learner(LABEL)
    assert learner.items.records["evidence"].tolist() == [0] * 11 + [1]
    if name == "hlinucb-pooled":  # Which keeps the scales that it has learnt.
        assert np.abs(learner.items.records["weights"][:11]).max() < 1e-12
        assert not learner.items.records["taste_moment"][:11].any()
        assert not any(learner.users[field][:5].any() for field in ("gram", "moment", "counts", "residuals"))
    elif name != "linucb-hybrid":  # Whose items are tied to the one that was just played.
        scores, fresh = (scores_of(each, 0, range(11), CONTEXT)[0] for each in (run, new))
        np.testing.assert_allclose(scores, fresh, atol=1e-12)

    # Forgotten items are not written again until they are played.
    run.feed(replace(visit, time=visit.time + 30 * DAY))
    assert learner.item_changed_in.tolist() == [1] * 11 + [2]
    run.feed(world(9, first_day=36_600)[1])
    for records in (learner.users, learner.items.records, learner.shared.records):
        assert np.isfinite(as_matrix(records)).all()
    assert np.ptp(scores_of(run, 0, EVERY_ITEM, CONTEXT, explore=False)[0]) > 0.1


@pytest.mark.parametrize("name", FORGETFUL)
@pytest.mark.usefixtures("whole_windows")
@pytest.mark.long
def test_thousands_of_half_lives_on_collinear_features_stay_stable_and_follow_each_change(name):
    rng, count, phases = np.random.default_rng(10), 6_000, 12
    shares = 0.85 * np.eye(4, FEATURES - 1) + 0.03
    items = make_items(np.column_stack([np.ones(4), shares]))  # The constant is the sum of the rest.
    run = start(name, items, SHAPES.get(name), shards=2, learn_from="all", score_all=True, half_life_hours=1, window=60)
    users, shown = rng.integers(4, size=count), rng.integers(4, size=count)
    events = make_events(users, np.tile(np.arange(4), (count, 1)), shown=shown, context=items.features[users])
    for phase in range(phases):
        times = (phase * count + events.position) * (DAY // 24 // 30)  # 200 half-lives in each phase.
        reward = (shown == phase % 4) + rng.normal(0, 0.05, count)
        choices = run.feed(replace(events, time=times, reward=reward)).choice[LABEL]
        assert np.bincount(choices[300:600]).argmax() == phase % 4

    learner, floor = run.learner(LABEL), 0.0 if name == "hlinucb-pooled" else 0.2
    for records in (learner.users[:4], learner.items.records, learner.shared.records):
        assert np.abs(records["evidence"]).max() < 200
        if "inverse" in records.dtype.names:
            assert np.linalg.eigvalsh(squares(records, "gram")).min() > floor - 1e-9
            assert np.linalg.eigvalsh(squares(records, "inverse")).min() > 0
            assert (
                not floor or np.abs(records["gram"] @ records["inverse"] - np.eye(len(records["gram"][0]))).max() < 1e-8
            )


def test_an_item_that_nobody_plays_is_tried_again():
    count, items = 3_000, make_items(np.eye(2, FEATURES))
    payoffs = np.where(np.arange(count)[:, None] < 500, [0.5, -1.0], [0.5, 1.0])
    events = make_events([0] * count, [[0, 1]] * count, payoffs=payoffs, time=np.arange(count) * DAY // 100)
    late_share = {}
    for hours in (0, 24):
        run = start("linucb-disjoint", items, half_life_hours=hours, window=10)
        late_share[hours] = run.feed(events).choice[LABEL][-500:].mean()
    assert late_share[0] == 0 < 0.9 < late_share[24]


def test_a_few_wrong_clocks_that_end_a_log_forget_nothing():
    items, events = world(11)
    run = start("ucb1", items, shards=2, learn_from="all", half_life_hours=HOURS)
    run.feed(replace(events, time=np.where(events.position < 595, 10, 90_000) * DAY))
    assert all(item["evidence"] == item["updates"] for item in run.items(LABEL).values())


@pytest.mark.usefixtures("whole_windows")
def test_a_few_wrong_clocks_and_late_windows_forget_nothing():
    items, events = world(11)
    times = np.full(len(events), 10 * DAY)
    times[::10], times[5::10], times[200:300] = 90_000 * DAY, 0, DAY
    run = start("hlinucb", items, shards=2, learn_from="all", **FORGET)
    run.feed(replace(events, time=times))
    for record in [*run.users(LABEL).values(), *run.items(LABEL).values()]:
        assert record["evidence"] == record["updates"] > 0


def test_the_half_life_is_set_for_all_or_for_one_and_can_be_swept():
    policies = {"linucb": {}, "random": {}, "pts": {"half_life_hours": 0}, "ucb1": {"half_life_hours": [0, 1.5]}}
    variants = load_config({"half_life_hours": 6, "policies": policies}).variants()
    assert {variant.label: variant.half_life_hours for variant in variants} == {
        **{"linucb": 6, "random": 6, "pts": 0},
        **{"ucb1[half_life_hours=0]": 0, "ucb1[half_life_hours=1.5]": 1.5},
    }


@pytest.mark.parametrize("name", ["explore-commit", "pts", "sgd-mf", "ucb-pmf"])
def test_a_policy_that_cannot_forget_says_so(name):
    with pytest.raises(BanditError, match=f"{name} cannot forget; set policies.{name}.half_life_hours = 0"):
        load_config({"half_life_hours": 6}, policies=[name])


@pytest.mark.parametrize("hours", [-1, 1e-9, math.inf, math.nan, "a day"])
def test_a_bad_half_life_is_refused(hours):
    with pytest.raises(BanditError, match=r"policies\.linucb\.half_life_hours: "):
        load_config({"policies": {"linucb": {"half_life_hours": hours}}})


@pytest.mark.long
def test_a_regular_who_is_forgotten_between_visits_never_spoils_an_item():
    items, _ = world(8)
    run = start("hlinucb-pooled", items, learn_from="all", **FORGET)
    for visit in range(60):  # Twenty half-lives apart, so that their product is below the smallest float.
        run.feed(make_events([5], [[visit // 59]], time=[int(visit * 20 * HALF_LIFE)]))

    assert np.isfinite(run.learner(LABEL).items.records["taste_moment"]).all()


@pytest.mark.parametrize("shards", [1, 2])
def test_a_half_life_has_its_effect_within_one_window(shards):
    count = 2_000
    times, is_early = np.linspace(0, 8 * HOUR, count).astype(int), np.arange(count) < count // 2
    events = make_events(np.arange(count) % 4, np.zeros((count, 1), int), reward=is_early, time=times)
    run = local_run(make_items(np.ones((1, FEATURES))), {"ucb1": {}}, half_life_hours=1, shards=shards)

    run.feed(events)

    item, kept = run.items("ucb1")["0"], 2.0 ** ((times - times[-1]) / HOUR)
    assert item["reward"] / item["evidence"] == pytest.approx(kept[is_early].sum() / kept.sum(), rel=0.05)
