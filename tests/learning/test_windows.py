import numpy as np
import pytest

from banditlib.core.errors import BanditError
from tests.worlds import local_run, make_events, make_items, random_world


def state(run, label):
    users = {user: record.tobytes() for user, record in run.users(label).items()}
    return users, run.learner(label).items.records.tobytes()


def slow_windows(items, events, hidden, shards, window, frozen, penalty=0.2):
    """hLinUCB learning from every logged event, with dictionaries and full solves."""
    x, size = items.features, items.features.shape[1]
    hidden = dict(enumerate(hidden))
    sums = {item: np.column_stack([penalty * np.eye(5), np.zeros(5)]) for item in hidden}
    users = {user: np.column_stack([penalty * np.eye(size + 5), np.zeros(size + 5)]) for user in set(events.user)}

    def solve(system):
        return np.linalg.solve(system[:, :-1], system[:, -1])

    for start in range(0, len(events), window):
        added = []
        for shard in range(shards):
            own_sums, own_hidden = dict(sums), dict(hidden)
            for i in range(start, min(start + window, len(events))):
                user, reward = events.user[i], events.reward[i]
                item = events.pool_items[events.pool_offsets[i] + events.shown[i]]
                if user % shards == shard:
                    theta, z = solve(users[user]), np.concatenate([x[item], own_hidden[item]])
                    users[user] += np.outer(z, [*z, reward])
                    addition = np.outer(theta[size:], [*theta[size:], reward - x[item] @ theta[:size]])
                    added.append((item, addition))
                    if not frozen:
                        own_sums[item] = own_sums[item] + addition
                        own_hidden[item] = solve(own_sums[item])
        for item, addition in added:
            sums[item] = sums[item] + addition
            hidden[item] = solve(sums[item])
    return np.array(list(hidden.values()))


@pytest.mark.parametrize(("shards", "frozen"), [(1, False), (3, False), (1, True), (3, True)])
def test_merging_matches_the_slow_reference(shards, frozen):
    items, events = random_world(0, count=200)
    policy = {"hlinucb": {"lambda_user": 0.2, "lambda_item": 0.2}}
    unstarted = local_run(items, policy, learn_from="rejection")
    unstarted.feed(make_events([0], [[0]], propensity=[1.0]))
    start = unstarted.learner("hlinucb").items.journal.base.view(unstarted.learner("hlinucb").records.item)["hidden"]
    mode = "frozen" if frozen else "shard-copy"
    run = local_run(items, policy, shards=shards, window=30, item_updates=mode, pretrain_days=1)
    run.feed(events)
    expected = slow_windows(items, events, start[:, 0], shards, 30, frozen)
    np.testing.assert_allclose(run.learner("hlinucb").items.records["hidden"], expected, atol=1e-9)


def test_one_shard_does_not_depend_on_the_window():
    items, events = random_world(1)
    runs = [local_run(items, {"hlinucb": {}}, window=window) for window in (7, 10_000)]
    for run in runs:
        run.feed(events)
    assert state(runs[0], "hlinucb") == state(runs[1], "hlinucb")
    assert runs[0].metrics.equals(runs[1].metrics)


def test_other_policies_change_nothing():
    items, events = random_world(2)
    alone = local_run(items, {"hlinucb": {}}, shards=3, window=50)
    crowded = local_run(items, {"random": {}, "hlinucb": {}, "linucb": {"alpha": [0.1, 1.0]}}, shards=3, window=50)
    assert alone.feed(events).choice["hlinucb"].tolist() == crowded.feed(events).choice["hlinucb"].tolist()
    assert state(alone, "hlinucb") == state(crowded, "hlinucb")


def test_the_seed_changes_the_draws():
    items, events = random_world(3)
    run = local_run(items, {"random": {}}, seed=[0, 1], score_all=True)
    first, second = run.feed(events).choice.values()
    assert 0.05 < np.mean(first == second) < 0.25


def test_metrics_have_a_row_per_period():
    items, events = random_world(4, count=450)
    run = local_run(items, {"linucb": {}}, shards=2, window=70, metric_period=200)
    matched = run.feed(events).weight["linucb"] > 0
    rows = run.metrics.to_pydict()
    assert rows["events"] == [200, 200, 50]
    assert rows["matched"] == [matched[start : start + 200].sum() for start in (0, 200, 400)]
    assert rows["ctr"][0] == pytest.approx(events.reward[:200][matched[:200]].mean())


def test_a_score_that_overflows_is_an_error_not_a_silent_choice():
    run = local_run(make_items(np.full((2, 6), 1e200)), {"linucb": {}})
    with pytest.raises(BanditError, match="linucb is no longer finite"):
        run.feed(make_events([0] * 20, [[0, 1]] * 20, reward=[1.0] * 20))
