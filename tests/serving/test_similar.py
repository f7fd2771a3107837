import numpy as np
import pandas as pd
import pytest

import banditlib

KINDS = {"rock": range(5), "jazz": range(5, 10), "folk": range(10, 15)}


def listening(seed, people):
    """Each person likes one kind of music."""
    rng = np.random.default_rng(seed)
    users, items = np.divmod(rng.permutation(15 * people), 15)
    clicks = rng.random(len(users)) < np.where(users % 3 == items // 5, 0.8, 0.1)
    rows = pd.DataFrame({"user_id": 1_000 * seed + users, "item_id": items, "reward": clicks.astype(int)})
    return rows.assign(timestamp=1_700_000_000 + 100_000 * seed + np.arange(len(rows)))


def learn(rows, run):
    config = {"learn_from": "all", "policies": {"hlinucb-pooled": {}, "hlinucb": {}, "ucb1": {}}}
    return banditlib.replay(rows, run, config=config, engine="embedded")


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return learn(listening(0, people=600), tmp_path_factory.mktemp("listening"))


@pytest.mark.parametrize("policy", ["hlinucb-pooled", "hlinucb"])
def test_neighbours_come_nearest_first_and_leave_out_the_item_itself(run, policy):
    neighbours = banditlib.load_model(run, policy).similar(3, k=100)

    assert sorted(int(one.item) for one in neighbours) == [item for item in range(15) if item != 3]
    similarities = [one.similarity for one in neighbours]
    assert similarities == sorted(similarities, reverse=True)
    assert -1 <= similarities[-1] < similarities[0] <= 1


def test_neighbours_are_of_the_same_kind(run):
    model = banditlib.load_model(run, "hlinucb-pooled")
    for items in KINDS.values():
        for item in items:
            assert {int(neighbour) for neighbour, _ in model.similar(item, 4)} == set(items) - {item}


def test_neighbours_follow_a_refresh(tmp_path):
    model = banditlib.load_model(learn(listening(0, people=30), tmp_path), "hlinucb-pooled")
    before = model.similar("3")
    learn(listening(1, people=30), tmp_path)

    model.refresh()

    assert before != model.similar("3") == banditlib.load_model(tmp_path, "hlinucb-pooled").similar("3")


@pytest.mark.parametrize(
    ("policy", "item", "k", "message"),
    [
        ("hlinucb-pooled", "99", 3, "does not know the item '99'"),
        ("hlinucb-pooled", None, 3, "item"),
        ("hlinucb-pooled", 3, 0, "k must be a whole number from 1 up, not 0"),
        ("hlinucb-pooled", 3, 2.5, "k must be a whole number"),
        ("ucb1", 3, 3, "ucb1 has learnt no hidden features for the item '3'"),
    ],
)
def test_a_question_without_an_answer_is_refused(run, policy, item, k, message):
    with pytest.raises(banditlib.BanditError, match=message):
        banditlib.load_model(run, policy).similar(item, k)


def test_people_who_came_once_give_an_item_no_neighbours(tmp_path):
    rows = listening(0, people=100)
    run = learn(rows.assign(user_id=np.arange(len(rows))), tmp_path)

    with pytest.raises(banditlib.BanditError, match="has learnt no hidden features for the item '3'"):
        banditlib.load_model(run, "hlinucb-pooled").similar(3)
