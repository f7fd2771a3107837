import json
import random
import subprocess
import sys
from collections import Counter

import numpy as np
import pytest

from banditlib import BanditError, load_model
from banditlib.formats.clusters import nearest_centres
from banditlib.policies.hlinucb import HLinUCB
from banditlib.policies.registry import built_in_policies
from banditlib.serving import scorer
from tests.serving.runs import CENTRES, CONTEXT, ITEM_IDS, UNSEEN_ITEM, StoredRun, served


@pytest.mark.parametrize("name", built_in_policies())
def test_scores_equal_the_learners_for_seen_and_unseen_users_and_items(name, tmp_path):
    run = StoredRun(tmp_path, name, shards=2, window=100).commit()
    model, keys, candidates = load_model(tmp_path, seed=3), random.Random(3), [*ITEM_IDS, UNSEEN_ITEM]
    for user in ("0", "4", "never seen"):
        assert served(model, user, candidates) == run.scores(user, candidates, key=keys.getrandbits(63))


@pytest.mark.parametrize(
    ("name", "settings", "candidates", "exploration", "chances"),
    [
        ("hlinucb", {}, ITEM_IDS[:4], 0.2, [0.05, 0.05, 0.05, 0.85]),
        ("hlinucb", {}, ITEM_IDS[:4], 0.0, [1.0]),
        ("ucb1", {}, ["0", "new", "1", "newer"], 0.2, [0.05, 0.05, 0.45, 0.45]),  # Untried items tie.
        ("epsilon-greedy", {"epsilon": 0.4}, ITEM_IDS[:4], 0.2, [0.1, 0.1, 0.1, 0.7]),
        ("epsilon-greedy", {"epsilon": 0.1}, ITEM_IDS[:4], 0.2, [0.05, 0.05, 0.05, 0.85]),
        ("random", {}, ITEM_IDS[:4], 0.0, [0.25] * 4),
    ],
)
def test_the_probability_is_how_often_an_item_comes_first(name, settings, candidates, exploration, chances, tmp_path):
    StoredRun(tmp_path, name, settings).commit()
    model, calls = load_model(tmp_path, exploration=exploration, seed=1), 4_000
    decisions = (model.rank("1", candidates) for _ in range(calls))
    firsts = Counter((decision.items[0], decision.probability) for decision in decisions)
    assert sorted(probability for _, probability in firsts) == pytest.approx(chances)
    for (_, probability), count in firsts.items():
        assert abs(count - calls * probability) <= 4 * np.sqrt(calls * probability * (1 - probability))


def test_the_rest_follow_by_score_and_none_is_missing_or_repeated(stored):
    model, scores = load_model(stored.path, exploration=0.5, seed=2), stored.scores("2")
    by_score = sorted(scores, key=scores.get, reverse=True)
    for k in list(range(1, 13)) * 5:
        decision = model.rank("2", ITEM_IDS + ITEM_IDS[:3], k)
        assert decision.items[1:] == [item for item in by_score if item != decision.items[0]][: k - 1]
        assert decision.scores == [scores[item] for item in decision.items]
        assert decision.record["candidates"] == ITEM_IDS


def test_equal_scores_come_in_every_order(tmp_path):
    StoredRun(tmp_path, "random").commit()
    model = load_model(tmp_path, seed=4)
    orders = Counter("".join(model.rank("1", list("abcd"), 3).items) for _ in range(2_400))
    assert len(orders) == 24
    assert 60 < min(orders.values()) <= max(orders.values()) < 140


def test_a_seed_repeats_the_choices_but_not_the_event_ids(stored):
    def decide(seed):
        model = load_model(stored.path, exploration=1, seed=seed)
        return [model.rank("1", ITEM_IDS).record for _ in range(30)]

    one, same, other = decide(7), decide(7), decide(8)
    choices = [[record["item_id"] for record in records] for records in (one, same, other)]
    assert choices[0] == choices[1] != choices[2]
    assert len({record["event_id"] for record in one + same}) == 60


def test_whole_numbers_are_ids_and_come_back_as_they_were_given(stored):
    decision = load_model(stored.path, exploration=0).rank(np.int64(2), range(12), 12)
    assert {str(item): score for item, score in zip(*decision[:2], strict=True)} == stored.scores("2")
    assert sorted(decision.items) == list(range(12))
    assert (decision.record["user_id"], decision.record["candidates"]) == ("2", ITEM_IDS)


def test_a_visitor_without_an_id_falls_into_the_cluster_that_the_log_would_give(stored):
    model, visitors = load_model(stored.path), np.random.default_rng(5).random((200, 6), np.float32)
    records = [model.rank(None, ITEM_IDS, features=visitor).record for visitor in visitors]
    assert [int(record["user_id"]) for record in records] == nearest_centres(visitors, CENTRES).tolist()
    assert [record["context"] for record in json.loads(json.dumps(records))] == visitors.tolist()
    assert model.rank("3", ITEM_IDS).record["context"] == CENTRES[3].tolist()


def test_the_record_does_not_change_with_the_callers_lists(stored):
    candidates, features = ITEM_IDS.copy(), CONTEXT.copy()
    decision = load_model(stored.path).rank("1", candidates, features=features)
    candidates.clear(), features.clear()
    assert decision.record | {"event_id": "", "timestamp": ""} == {
        "policy": "policy",
        "model_version": 1,
        "event_id": "",
        "timestamp": "",
        "user_id": "1",
        "item_id": decision.items[0],
        "candidates": ITEM_IDS,
        "propensity": decision.probability,
        "reward": 0.0,
        "context": CONTEXT,
    }


@pytest.fixture(scope="module")
def model(stored):
    return load_model(stored.path)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"candidates": []}, "from 1 to 100,000 candidates"),
        ({"candidates": "abc"}, "must be a list"),
        ({"candidates": 7}, "must be a list"),
        *[({"candidates": ["a", bad]}, "a candidate must be an id") for bad in (None, "", 1.5, True, ["b"], "\ud800")],
        *[({"k": bad}, "k must be") for bad in (0, 3, 1.0, "1", True)],
        ({"candidates": ["a", "a"], "k": 2}, "the 1 distinct candidates"),
        ({"user": None}, "give a user"),
        *[({"user": bad}, "user must be an id") for bad in ("", 2.5, {"age": 3})],
        *[
            ({"features": bad}, "a list of 6 numbers")
            for bad in ([1, 2], "123456", {"age": 1}, 7, [np.nan] * 6, [np.inf] * 6, ["x"] * 6, [10**400] * 6)
        ],
    ],
)
def test_bad_arguments_to_rank(model, arguments, message):
    with pytest.raises(BanditError, match=message):
        model.rank(**{"user": "1", "candidates": ["a", "b"]} | arguments)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        *[({"exploration": bad}, "exploration must be") for bad in (-0.1, 2, np.nan, "0.1", None)],
        ({"seed": "a"}, "seed must be"),
        ({"policy": "polcy"}, "did you mean 'policy'"),
        ({"run": "no such folder"}, "does not exist"),
    ],
)
def test_bad_arguments_to_load_model(stored, arguments, message):
    with pytest.raises(BanditError, match=message):
        load_model(**{"run": stored.path} | arguments)


def test_one_variant_of_a_sweep_is_chosen_by_its_label(tmp_path):
    StoredRun(tmp_path, "hlinucb", {"alpha_user": [0.0, 5.0]}).commit()
    with pytest.raises(BanditError, match=r"name one of: policy\[alpha_user=0.0\], policy\[alpha_user=5.0\]"):
        load_model(tmp_path)
    timid, bold = (served(load_model(tmp_path, f"policy[alpha_user={alpha}]"), "new") for alpha in (0.0, 5.0))
    assert all(timid[item] == 0 < bold[item] for item in ITEM_IDS)


def test_serving_does_not_import_spark(stored):
    script = (
        "import sys, banditlib; banditlib.load_model(sys.argv[1]).rank('1', ['2']); print('pyspark' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script, stored.path], text=True).strip() == "False"


def test_thousands_of_unseen_candidates_are_started_at_once_and_score_as_they_do_alone(stored, monkeypatch):
    model = load_model(stored.path)
    unseen = [f"new {number}" for number in range(5_000)]
    alone = served(model, "1", ["3"]) | served(model, "1", unseen[:1]) | served(model, "1", unseen[-1:])
    batches = []
    start_items = HLinUCB.start_items

    def counted(policy, items, keys):
        batches.append(len(items))
        start_items(policy, items, keys)

    monkeypatch.setattr(HLinUCB, "start_items", counted)
    assert served(model, "1", [*unseen[:100], "3", *unseen[100:]]).items() >= alone.items()
    assert batches == [5_000]


def test_a_pool_that_is_scored_in_parts_is_ranked_as_a_whole_one(stored, monkeypatch):
    candidates = [*ITEM_IDS, *(f"new {number}" for number in range(30))]
    whole = load_model(stored.path, seed=1).rank("1", candidates, 42)
    monkeypatch.setattr(scorer, "_PART_BYTES", 3_000)  # Five records.
    in_parts = load_model(stored.path, seed=1).rank("1", candidates, 42)
    assert (in_parts.items, in_parts.scores, in_parts.probability) == (whole.items, whole.scores, whole.probability)
