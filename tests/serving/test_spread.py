"""The default policy draws its choice, so that one version of a model tries several items."""

from collections import Counter

import numpy as np
import pandas as pd
import pytest

import banditlib
from tests.live.traffic import visits

POOL = ["item-1", "item-2", "item-3", "item-7", "new", "as new"]
DRAWS = 6_000


@pytest.fixture(scope="module")
def run():
    return banditlib.replay(pd.DataFrame(visits(1_500)), config={"learn_from": "all"})


def assert_frequencies_match(outcomes):
    """`outcomes` are pairs of what was drawn and its logged probability."""
    logged = dict(outcomes)
    assert len(set(outcomes)) == len(logged)
    for drawn, count in Counter(drawn for drawn, _ in outcomes).items():
        assert abs(count - DRAWS * logged[drawn]) < 4 * np.sqrt(DRAWS * logged[drawn]), drawn
    assert sum(logged.values()) == pytest.approx(1.0)
    return logged


def test_untried_items_share_the_traffic_and_the_logged_chances_are_exact(run):
    model = banditlib.load_model(run, seed=0)
    decisions = [model.rank(None, POOL) for _ in range(DRAWS)]

    chances = assert_frequencies_match([(one.items[0], one.record["propensity"]) for one in decisions])

    assert chances["new"] == pytest.approx(chances["as new"])
    assert max(chances.values()) < 0.85
    assert min(chances["item-3"], chances["item-7"]) > 0.1  # They are equally good,
    assert chances["new"] > 2 * chances["item-1"]  # and this one is known to be poor.


@pytest.mark.long
def test_every_slot_of_a_page_has_exact_chances(run):
    model = banditlib.load_model(run, seed=0)
    slates = [model.slate(None, POOL, 4) for _ in range(DRAWS)]
    for slot in range(4):
        assert_frequencies_match([(one.items[slot], round(one.probabilities[slot], 9)) for one in slates])


def test_the_order_of_the_candidates_changes_no_chance(run):
    model = banditlib.load_model(run, seed=0)
    forth, back = (
        {one.items[0]: one.probability for one in (model.rank(None, pool) for _ in range(900))}
        for pool in (POOL, POOL[::-1])
    )
    assert forth == pytest.approx(back)


def test_without_exploration_nothing_is_drawn(run):
    decision = banditlib.load_model(run, exploration=0).rank(None, POOL[:4], 4)
    assert decision.probability == 1.0
    assert decision.scores == sorted(decision.scores, reverse=True)
