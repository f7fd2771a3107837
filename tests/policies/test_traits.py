import re
from pathlib import Path
from typing import ClassVar

import pytest
from numba import njit

from banditlib.policies import Layout, Policy, kernel
from banditlib.policies.base import Shape
from banditlib.policies.epsilon_greedy import EpsilonGreedy
from banditlib.policies.explore_commit import ExploreCommit
from banditlib.policies.linucb import LinUCB
from banditlib.policies.registry import built_in_policies, traits_of

PAGE = (Path(__file__).parents[2] / "docs" / "reference" / "policies.md").read_text(encoding="utf-8")


def traits(policy, deploys=False):
    return traits_of(policy, Shape(3, 3), deploys)


@pytest.mark.parametrize("name", built_in_policies())
def test_a_built_in_policy_reads_the_features_that_its_page_says(name):
    used = re.search(rf"^\| \[?`{name}`[^|]*\|[^|]*\| (\w+) \|", PAGE, re.MULTILINE)[1]
    found = traits(built_in_policies()[name]())
    assert found.user_features == (used in ("User", "Both", "All"))
    assert found.item_features == (used in ("Item", "Both", "All"))
    assert (found.reward_limit == 0) == (name == "random")


@njit
def price(item):
    return item["features"][1]


class Cheapest(Policy):
    @staticmethod
    @kernel
    def score(settings, shared, user, items, candidates, event, scores):
        for k in range(len(candidates)):
            scores[k] = -price(items[candidates[k]])
        return 0.0


class CheapestAtFirst(Policy):
    uses_context: ClassVar[bool] = True

    def layout(self, shape):
        return Layout(item={"price": ()})

    def start_items(self, items, keys):
        items["price"] = items["features"][:, 1]

    @staticmethod
    @kernel
    def score(settings, shared, user, items, candidates, event, scores):
        for k in range(len(candidates)):
            scores[k] = -items[candidates[k]].price
        return 0.0


class Untaught(LinUCB):
    @staticmethod
    @kernel
    def update(settings, shared, user, item, event, reward):
        pass


class LeastTried(Policy):
    @staticmethod
    @kernel
    def score(settings, shared, user, items, candidates, event, scores):
        for k in range(len(candidates)):
            scores[k] = -items[candidates[k]].updates
        return 0.0


@pytest.mark.parametrize("kind", [Cheapest, CheapestAtFirst, Untaught])
def test_a_policy_of_ones_own_that_reads_item_features_and_learns_nothing(kind):
    found = traits(kind())
    assert (found.reward_limit, found.item_features, found.user_features) == (0, True, False)


def test_a_policy_can_learn_from_the_engines_counts_alone():
    assert (traits(LeastTried()).reward_limit, traits(LeastTried()).item_features) == (None, False)


def test_settings_can_stop_a_policy_learning():
    assert traits(EpsilonGreedy(epsilon=1)).reward_limit == 0
    assert traits(EpsilonGreedy(epsilon=1), deploys=True).reward_limit is None
    assert traits(ExploreCommit(explore_updates=50)).reward_limit == 50
