"""The default policy follows items that die or revive, and a level that all share."""

from dataclasses import replace

import numpy as np
import pytest

from banditlib.policies.pooled import change
from tests.policies.harness import LABEL, scores_of, start
from tests.worlds import make_events, make_items


class Shop:
    """Items without features, whose traffic and click rates each step gives."""

    def __init__(self, count, seed=0, **config):
        self.run = start("hlinucb-pooled", make_items(np.ones((count, 1))), learn_from="all", **config)
        self.count, self.rng = count, np.random.default_rng(seed)

    def step(self, *phases):
        """One segment. Each phase is a number of events, the items' shares of them, and their rates."""
        shown = [self.rng.choice(self.count, events, p=shares) for events, shares, _ in phases]
        rates = np.concatenate([np.array(phase[2])[own] for phase, own in zip(phases, shown, strict=True)])
        size = len(rates)
        users, clicks = self.rng.integers(1, 2_000, size=size), self.rng.random(size) < rates
        users[0] = 0  # Scores are asked for this one, who has nothing of their own to speak of.
        pools, context = np.tile(np.arange(self.count), (size, 1)), np.ones((size, 1))
        events = make_events(users, pools, shown=np.concatenate(shown), reward=clicks, context=context)
        self.run.feed(replace(events, propensity=np.full(size, 0.5)))

    def means(self):
        return scores_of(self.run, 0, range(self.count), [1.0], explore=False)[0]

    @property
    def shared(self):
        return self.run.learner(LABEL).shared.records[0]


MOSTLY_FIRST = [0.96, 0.01, 0.01, 0.01, 0.01]
ALIVE, DEAD = [0.1, 0.05, 0.04, 0.03, 0.03], [0.0, 0.05, 0.04, 0.03, 0.03]


@pytest.mark.parametrize("shards", [1, 2])
def test_an_item_that_dies_is_dropped_at_once_and_taken_up_again_when_it_revives(shards):
    shop = Shop(5, shards=shards)
    for _ in range(10):
        shop.step((6_000, MOSTLY_FIRST, ALIVE))
    assert shop.means()[0] == pytest.approx(0.1, abs=0.01)

    shop.step((1_000, MOSTLY_FIRST, DEAD))
    assert shop.means()[0] < shop.means()[1:].min()

    for rates in [DEAD] * 5 + [ALIVE] * 10:
        shop.step((6_000, np.roll(MOSTLY_FIRST, 1), rates))
    assert shop.means().argmax() == 0


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("shards", [1, 2])
def test_traffic_that_moves_while_all_rates_fall_does_not_fool_it(shards, seed):
    shop = Shop(2, seed, shards=shards)
    shop.step((20_000, [0.9, 0.1], [0.10, 0.14]), (20_000, [0.1, 0.9], [0.03, 0.05]))
    np.testing.assert_allclose(shop.means(), [0.03, 0.05], atol=0.012)
    assert shop.means().argmax() == 1
    assert shop.shared["penalty"][change.BIAS] < 1_000  # Shrinking both items must not be taken for the cure.


def test_an_item_that_is_not_shown_falls_with_the_level():
    shop, rates = Shop(6), np.array([0.1, 0.1, 0.1, 0.1, 0.1, 0.08])
    shop.step((30_000, np.full(6, 1 / 6), rates))
    shop.step((20_000, [0.2] * 5 + [0], rates / 3))
    assert shop.means()[5] < 0.05


def test_in_a_steady_world_the_regressions_are_left_as_they_are():
    shop = Shop(5, shards=2)
    for _ in range(10):
        shop.step((3_000, np.full(5, 0.2), ALIVE))
    assert shop.shared["level"] == 0.0
    assert np.median([item["share"] for item in shop.run.items(LABEL).values()]) == pytest.approx(1.0, abs=0.005)


def test_joining_stretches_loses_no_play_and_keeps_the_moment_of_a_change():
    shop = Shop(2)
    shop.step((30_000, [0.8, 0.2], [0.2, 0.1]), (10_000, [0.8, 0.2], [0.02, 0.1]))
    item = shop.run.items(LABEL)["0"]
    rates = item["heights"] / item["plays"].clip(min=1)

    assert item["closed"] == change.STRETCHES - 1
    assert item["heights"].sum() + shop.run.items(LABEL)["1"]["heights"].sum() == shop.shared["height_sum"]
    assert not ((rates > 0.07) & (rates < 0.15) & (item["plays"] > 1_000)).any()
