"""Logs whose rows are the slots of pages."""

import itertools
from collections import Counter

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import banditlib
from banditlib.compiled.jit import routine
from banditlib.learning.choice import chance_of, rank_for_slot
from banditlib.serving.decisions import Ranked, fill_slots
from banditlib.serving.kernels import CHANCES, SCORES, new_figures
from tests.logs import assert_same_tables
from tests.questions.reference import assert_part_is_right, finding, report_of
from tests.questions.shop import ITEMS, POLICIES, Shop

PAGES = {"position": "position"}
SEEN = (1.0, 0.3, 0.1)


def test_every_part_of_a_carousel_has_the_reference_figures(carousel_log, engine):
    shuffled = carousel_log.sample(frac=1, random_state=0)
    table = PAGES | {"outcomes": "revenue"}
    report = report_of(shuffled, engine=engine, policies=POLICIES, slices=["device", "position"], table=table)
    assert_part_is_right(report, carousel_log)
    assert_part_is_right(report["outcomes"]["revenue"], carousel_log, "revenue")
    for column in ("position", "device"):
        for value, rows in carousel_log.groupby(column):
            assert_part_is_right(report["slices"][column][str(value)], rows)


def test_positions_may_count_from_zero_and_without_user_ids_a_page_is_the_unit(carousel_log):
    carousel_log = carousel_log.drop(columns="user_id")
    from_zero = carousel_log.assign(position=carousel_log["position"] - 1)
    report = report_of(from_zero, policies=POLICIES, table=PAGES)
    assert_part_is_right(report, carousel_log)
    assert_part_is_right(report["slices"]["position"]["0"], carousel_log[carousel_log["position"] == 1])
    assert list(report["positions"]) == list(report["slices"]["position"]) == ["0", "1", "2"]


@pytest.mark.parametrize("propensities", [True, False])
def test_how_much_positions_are_seen_is_not_confounded_by_the_logger(propensities):
    log = Shop(SEEN, exploration=0.3, personal=False).log(40_000)
    by_position = log.groupby("position")["reward"].mean()
    assert by_position[2] / by_position[1] > 1.15 * SEEN[1]  # The better items stood there.
    if not propensities:
        log = log.drop(columns="propensity")
    positions = report_of(log, policies={"random": {}}, table=PAGES)["positions"]
    assert [found["seen"] for found in positions.values()] == pytest.approx(SEEN, rel=0.1)
    assert all(found["low"] <= seen <= found["high"] for found, seen in zip(positions.values(), SEEN, strict=True))


def worst_first(pages):
    """Three items in three slots. The worst gets the most clicks, since it is nearly always on top."""
    rng = np.random.default_rng(0)
    explored = rng.random((pages, 1)) < 0.15
    item = np.where(explored, rng.random((pages, 3)).argsort(axis=1), np.arange(3)).ravel()
    page, slot = np.divmod(np.arange(3 * pages), 3)
    return pd.DataFrame(
        {
            "timestamp": page,
            "user_id": rng.integers(50, size=pages)[page],
            "item_id": np.array(["worst", "middle", "best"])[item],
            "position": slot + 1,
            "propensity": 0.05 + 0.85 * (item == slot),
            "reward": rng.random(len(item)) < np.array([0.2, 0.3, 0.4])[item] * np.array(SEEN)[slot],
        }
    )


@pytest.mark.parametrize("learn_from", ["auto", "all"])
@pytest.mark.long
def test_the_default_serves_the_best_item_first_although_the_logger_put_it_last(learn_from):
    log = worst_first(30_000)

    def served(table):
        run = banditlib.replay(log, config={"table": table, "learn_from": learn_from}, engine="embedded")
        model = banditlib.load_model(run, exploration=0)
        return Counter(model.slate(user, ["middle", "best", "worst"], 3).items[0] for user in range(50))

    assert served(PAGES)["best"] >= 45
    if learn_from == "all":
        assert served({})["worst"] >= 45


def test_a_page_is_chosen_before_any_of_it_is_learnt():
    """UCB1 gives untried items one score. Had it learnt from the first slot, the second could not show item b."""
    log = pd.DataFrame({"timestamp": 0, "item_id": ["a", "b"], "position": [1, 2], "reward": 1, "propensity": 0.5})
    run = banditlib.replay(log, config={"table": PAGES, "learn_from": "all"}, policies=["ucb1"], engine="embedded")
    assert run.metrics[["weight", "weight2"]].sum().tolist() == [2.0, 2.0]
    assert run.item_state["updates"].tolist() == [1, 1]


def test_a_carousel_resumes_to_the_same_bits(carousel_log, tmp_path):
    parts = [carousel_log[:30], carousel_log[30:9_000], carousel_log[9_000:]]
    config = {"table": PAGES, "policies": {"ucb1": {}}, "learn_from": "all"}
    whole = report_of(parts, tmp_path / "whole", **config)
    for count in (1, 2, 3):
        resumed = report_of(parts[:count], tmp_path / "resumed", **config)
    assert resumed == whole
    for name in ("user_state", "item_state", "metrics"):
        frames = [getattr(banditlib.open_run(tmp_path / one), name) for one in ("whole", "resumed")]
        assert frames[0].equals(frames[1])


def test_a_logger_that_never_moves_an_item_shows_no_bias(carousel_log):
    log = carousel_log.assign(item_id=ITEMS[carousel_log["position"]]).drop(columns="candidates")
    report = report_of(log, policies={"random": {}}, table=PAGES)
    assert [found["seen"] for found in report["positions"].values()] == [1.0, None, None]
    assert "position 2 and 3" in finding(report, "unknown_position_bias")


def test_bad_positions_are_rejected_with_their_rows(carousel_log):
    log = carousel_log.astype({"position": object})
    log.loc[[1, 2, 3, 4], "position"] = [None, "top", 1.5, 7]
    run = banditlib.replay(log, policies=["random"], overrides={"table": PAGES}, engine="embedded")
    assert run.rejects["line"].tolist() == [2, 3, 4, 5]
    assert run.rejects["reason"].str.startswith("the position is").all()


@pytest.mark.parametrize(
    ("name", "values", "table", "is_found"),
    [
        ("Position", [1, 2, 3], {}, True),
        ("slot", [0, 1, 2], {}, True),
        ("position", [1, 2, 3], {"position": ""}, False),
        ("position", [1, 1, 1], {}, False),
        ("position", ["goalkeeper", "striker", "2"], {}, False),
        ("rank", [0.5, 2.25, 1.0], {}, False),
        ("pos", [[1, 2], [3], []], {}, False),
    ],
)
def test_without_the_setting_a_position_changes_nothing_but_earns_a_finding(
    shop_log, tmp_path, name, values, table, is_found
):
    log = shop_log[:900]
    report_of(log, tmp_path / "plain", policies={"ucb1": {}})
    report = report_of(log.assign(**{name: values * 300}), tmp_path / "run", policies={"ucb1": {}}, table=table)
    assert_same_tables(tmp_path / "run", tmp_path / "plain")
    assert (finding(report, "unused_position") is not None) == is_found


@routine
def chance_in_loop(scores, epsilon, key, slot, place):
    return chance_of(rank_for_slot(scores, len(scores), epsilon, key, slot), scores[place])


def slow_chances(scores, epsilon):
    """By slot and candidate, from every order of the candidates."""
    orders = list(itertools.permutations(range(len(scores))))
    best = [order for order in orders if all(scores[a] >= scores[b] for a, b in itertools.pairwise(order))]
    chances = np.zeros((len(scores), len(scores)))
    for share, among in ((epsilon, orders), (1 - epsilon, best)):
        for order in among:
            chances[range(len(scores)), order] += share / len(among)
    return chances


@given(
    st.lists(st.sampled_from([-np.inf, 0.0, 1.0, 2.5]), min_size=1, max_size=5),
    st.sampled_from([0, 0.3]),
    st.integers(0, 99),
)
def test_learning_and_serving_give_each_slot_its_exact_probability(scores, epsilon, key):
    scores = np.array(scores)
    expected = slow_chances(scores, epsilon)
    for slot, place in np.ndindex(expected.shape):
        assert chance_in_loop(scores, float(epsilon), key, slot, place) == pytest.approx(expected[slot, place])
    figures = new_figures(len(scores), spreads=False)
    figures[SCORES, : len(scores)], figures[CHANCES, : len(scores)] = scores, slow_chances(scores, 0)[0]
    places, probabilities = fill_slots(Ranked([], epsilon, figures), 1 + key % len(scores), key)
    assert len(set(places)) == len(places)
    assert probabilities == pytest.approx(expected[range(len(places)), places])
    assert min(probabilities) > 0


def test_slates_come_as_often_as_their_records_say_and_replay_reads_them(carousel_log):
    config = {"table": PAGES, "policies": {"ucb1": {}}, "learn_from": "all"}
    model = banditlib.load_model(
        banditlib.replay(carousel_log, config=config, engine="embedded"), exploration=0.4, seed=0
    )
    candidates = ["sku-1", "sku-7", "new", "newer"]  # The two that it has never seen are tied.
    slates = [model.slate("u1", candidates, 3) for _ in range(5_000)]
    assert all([record["item_id"] for record in slate.records] == slate.items for slate in slates)
    records = pd.DataFrame([record for slate in slates for record in slate.records])
    cells = records.groupby(["position", "item_id"])["propensity"].agg(["size", "min", "max"])
    assert (cells["min"] == cells["max"]).all()
    assert cells["min"].groupby("position").sum().tolist() == pytest.approx([1, 1, 1])
    assert (cells["size"] / 5_000 - cells["min"]).abs().max() < 0.025

    report = report_of(records, policies={"random": {}}, table=PAGES)
    assert (report["events"], report["rejected"]) == (15_000, 0)
    assert report["policies"]["random"]["weights"]["mean"] == pytest.approx(1, abs=0.04)
    with pytest.raises(banditlib.BanditError, match="k must be a whole number from 1 to the 4"):
        model.slate("u1", candidates, 5)
