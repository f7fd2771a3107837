"""The sums behind every estimate once more: for each slice, for each further outcome, and within pages."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from banditlib.compiled.jit import kernel, routine
from banditlib.compiled.lanes import borrow
from banditlib.core.profile import PAGE_TERMS, Cut
from banditlib.learning.loop import IMPORTANCE, KEPT, ROBUST
from banditlib.learning.sums import (
    SUMS,
    add_importance,
    add_kept,
    add_robust,
    add_shards,
    add_to_events,
    add_to_matches,
)

MAX_PAIRED_POLICIES = 20  # The sums of pairs grow with the square of this, in every slice.

_TERMS = len(PAGE_TERMS)
_MATCH = PAGE_TERMS.index("match_weight")  # It and the next term are those of the replay estimate.


class GroupSums(NamedTuple):
    """The groups of all cuts follow each other along the first axis."""

    sums: Any  # SUMS by group and policy.
    pairs: Any  # By group, policy and earlier policy: as in `add_pairs`. It has no policies if there are too many.
    # In a carousel, Σaᵢbⱼ over the rows i and earlier rows j of each page. Otherwise these have no policies.
    pages: Any  # By group, policy, and the PAGE_TERMS a and b.
    page_pairs: Any  # By group; then for a and for b, by policy and its two terms of the replay estimate.

    @classmethod
    def empty(cls, cuts: Sequence[Cut], policies: int, has_pages: bool) -> "GroupSums":
        groups = sum(cut.groups for cut in cuts)
        paired = policies if policies <= MAX_PAIRED_POLICIES else 0
        return cls(
            sums=np.zeros((groups, policies), SUMS),
            pairs=np.zeros((groups, paired, paired, 3)),
            pages=np.zeros((groups, policies * has_pages, _TERMS, _TERMS)),
            page_pairs=np.zeros((groups, paired * has_pages, 2, paired * has_pages, 2)),
        )

    @staticmethod
    def total(shards: Sequence["GroupSums"]) -> "GroupSums":
        """Added in the order given, which fixes the rounding."""
        sums, *others = zip(*shards, strict=True)
        return GroupSums(add_shards(sums), *(sum(parts[1:], parts[0]) for parts in others))


class Judged(NamedTuple):
    """What all policies did with some consecutive events."""

    time: Any
    first_time: int  # Earlier events were not evaluated.
    kappa: float
    weights: Any  # By policy and event, as in `Outcomes`.
    details: Any
    event_weights: Any  # Empty unless the log is sampled.


@kernel
def event_weight(judged: Judged, event: int) -> float:
    return judged.event_weights[event] if len(judged.event_weights) else 1.0


@routine
def add_by_group(total: GroupSums, judged: Judged, groups: Any, rewards: Any, robust: bool) -> None:
    """The sums that all policies have alike go to the first alone."""
    total, judged, groups, rewards = borrow((total, judged, groups, rewards))
    for event in range(len(groups)):
        if judged.time[event] >= judged.first_time:
            add_to_events(total.sums[groups[event], 0], event_weight(judged, event), rewards[event])
    for policy in range(len(judged.weights)):
        for event in range(len(groups)):
            if robust:
                add_robust(total.sums[groups[event], policy], judged.details[policy, event, ROBUST], rewards[event])
            if judged.details[policy, event, IMPORTANCE] != 0.0:
                _add_choice(total, judged, policy, event, groups[event], rewards[event])


@kernel
def _add_choice(total: GroupSums, judged: Judged, policy: int, event: int, group: int, reward: float) -> None:
    sums = total.sums[group, policy]
    add_importance(sums, judged.details[policy, event, IMPORTANCE], reward)
    weight = judged.weights[policy, event]
    if weight == 0.0:
        return
    add_to_matches(sums, weight, reward)
    if judged.details[policy, event, KEPT]:
        add_kept(sums, reward)
    for other in range(policy if total.pairs.shape[1] else 0):
        product = weight * judged.weights[other, event]
        total.pairs[group, policy, other, 0] += product
        total.pairs[group, policy, other, 1] += product * reward
        total.pairs[group, policy, other, 2] += product * reward**2


@routine
def add_within_pages(total: GroupSums, judged: Judged, groups: Any, rewards: Any, pages: Any, order: Any) -> None:
    """In `order`, the rows that one page has in one group follow each other."""
    policies, paired = total.pages.shape[1], total.page_pairs.shape[1]
    terms = np.zeros((policies, _TERMS))
    earlier = np.zeros((policies, _TERMS))  # The sums of the terms of the page's rows so far.
    previous = -1
    for event in order:
        if judged.time[event] < judged.first_time:
            continue
        group = groups[event]
        is_first = previous < 0 or pages[previous] != pages[event] or groups[previous] != group
        previous = event
        for policy in range(policies):
            _fill_terms(terms[policy], judged, policy, event, rewards[event])
        if not is_first:
            for policy in range(policies):
                _add_outer(total.pages[group, policy], terms[policy], earlier[policy])
            for policy in range(paired):
                for other in range(paired if terms[policy, _MATCH] else 0):
                    replay_terms = terms[policy, _MATCH : _MATCH + 2]
                    _add_outer(total.page_pairs[group, policy, :, other], replay_terms, earlier[other, _MATCH:])
        for policy in range(policies):
            for term in range(_TERMS):
                earlier[policy, term] = terms[policy, term] + (0.0 if is_first else earlier[policy, term])


@kernel
def _fill_terms(terms: Any, judged: Judged, policy: int, event: int, reward: float) -> None:
    """In the order of PAGE_TERMS."""
    details = judged.details[policy, event]
    weights = (1.0, judged.weights[policy, event], details[IMPORTANCE], details[KEPT] / judged.kappa)
    for number in range(len(weights)):
        terms[2 * number] = weights[number]
        terms[2 * number + 1] = weights[number] * reward
    terms[_TERMS - 1] = details[ROBUST]


@kernel
def _add_outer(products: Any, left: Any, right: Any) -> None:
    for i in range(products.shape[0]):
        for j in range(products.shape[1]):
            products[i, j] += left[i] * right[j]
