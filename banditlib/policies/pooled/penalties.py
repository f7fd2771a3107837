"""The noise variance σ², and one penalty λ for each kind of weight. Most are learnt from the errors of predictions."""

import math
from typing import Any

import numpy as np

from banditlib.compiled.jit import Record, kernel, rare_kernel

# The kinds of weight. The penalties of these are not learnt: padding, a user's weight on an item's bias, and an item's
# other hidden features. Only their product with a user's hidden weights matters, and those have a learnt penalty.
PLAIN, TRAIT, TASTE = range(3)
# A user's own: their hidden weights, their bias, their weights on item features, and those on single items.
USER_HIDDEN, USER_BIAS, USER_OBSERVED, MEMORY = range(3, 7)
# Shared: the effects of item features, of the context, of both together, and of the items' full width.
SHARED_ITEM, SHARED_CONTEXT, SHARED_PAIR, SHARED_REST = range(7, 11)
# An item's own weights on the parts of the context, and its bias.
LINEAR, LANDMARK, REST, CURVE, BIAS = range(11, 16)
# On a candidate's own features: for everyone, together with the context, and a user's own.
OFFER, OFFER_PAIR, OFFER_USER = range(16, 19)
KINDS = 19

MIN_LOG_PENALTY, MAX_LOG_PENALTY = -5.0, 14.0


def assign_kinds(shared: np.void, hidden: int) -> None:
    """Note the kind of each weight of a user, of an item and of the shared record. Padding stays PLAIN."""
    item_components = len(shared["item_axes"])
    context_components = len(shared["context_axes"])
    landmarks = len(shared["landmark_squares"])
    of_user = [USER_BIAS] + [USER_OBSERVED] * item_components + [TRAIT] + [USER_HIDDEN] * (hidden - 1)
    of_item = [BIAS] + [LINEAR] * context_components + [LANDMARK] * landmarks
    first_row = [PLAIN] + [SHARED_ITEM] * item_components
    later_row = [SHARED_CONTEXT] + [SHARED_PAIR] * item_components
    of_matrix = first_row + later_row * context_components
    shared["user_kinds"][: len(of_user)] = of_user
    shared["item_kinds"][: len(of_item)] = of_item
    shared["weight_kinds"] = SHARED_REST
    shared["weight_kinds"][: len(of_matrix)] = of_matrix


def guess_again(shared: np.void, kinds: list[int]) -> None:
    """Forget what was learnt of those of these penalties that have grown beyond their first guess."""
    size = (1.0 + shared["size_sum"]) / (1.0 + shared["late_count"])
    logarithms = np.log(shared["noise"]) - 2.0 * (shared["log_spread"] + np.log(size))
    guesses = np.exp(logarithms.clip(MIN_LOG_PENALTY, MAX_LOG_PENALTY))
    for kind in kinds:
        if shared["penalty"][kind] > guesses[kind]:
            shared["penalty_gram"][kind] = shared["penalty_moment"][kind] = 0.0
            shared["penalty"][kind] = guesses[kind]


@rare_kernel
def solve_penalties(settings: Record, shared: Record) -> None:
    shared.noise = (1.0 + shared.noise_sum) / (1.0 + shared.late_count)
    log_noise = math.log(shared.noise)
    log_size = math.log((1.0 + shared.size_sum) / (1.0 + shared.late_count))
    stiffness = settings.stiffness * shared.noise * max(shared.updates, 1.0)
    shared.penalty[PLAIN] = 1.0
    shared.penalty[TRAIT] = max(shared.noise / settings.trait_spread**2, math.exp(MIN_LOG_PENALTY))
    shared.penalty[TASTE] = (settings.trait_spread / settings.taste_spread) ** 2

    least = math.log(shared.penalty[TRAIT])  # The first guess is generous, so it may only be tightened.
    _solve_penalty(shared, USER_HIDDEN, least, stiffness, least)
    for kind in range(USER_BIAS, KINDS):
        guess = log_noise - 2.0 * (shared.log_spread[kind] + log_size)
        _solve_penalty(shared, kind, guess, stiffness, MIN_LOG_PENALTY)


@kernel
def _solve_penalty(shared: Record, kind: int, guess: float, stiffness: float, least: float) -> None:
    logarithm = (shared.penalty_moment[kind] + stiffness * guess) / (shared.penalty_gram[kind] + stiffness)
    shared.log_penalty[kind] = min(max(logarithm, least), MAX_LOG_PENALTY)
    shared.penalty[kind] = math.exp(shared.log_penalty[kind])


@kernel
def learn_penalties(shared: Record, slopes: Any, reward: float, error: float, variance: float) -> None:
    """Add a Gauss–Newton term for each ln λ, given the `slopes` of the prediction in them.

    The prediction was made before the reward was seen, so this is validation on unseen data. Event t counts t times,
    so early guesses fade.
    """
    lateness = shared.updates
    shared.late_count += lateness
    shared.noise_sum += lateness * error * error
    shared.size_sum += lateness * abs(reward)
    for kind in range(USER_HIDDEN, len(slopes)):
        weighted = lateness / variance * slopes[kind]
        shared.penalty_gram[kind] += weighted * slopes[kind]
        shared.penalty_moment[kind] += weighted * (slopes[kind] * shared.log_penalty[kind] + error)
