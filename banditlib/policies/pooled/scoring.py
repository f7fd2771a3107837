"""The score of each candidate: its predicted reward, and optimism in proportion to the doubt about that."""

import math
from typing import Any

from banditlib.compiled import tiles
from banditlib.compiled.jit import Record, kernel, rare_kernel
from banditlib.compiled.lanes import scratch_like, stretch
from banditlib.compiled.vectors import flat, inner
from banditlib.policies.base import BEATEN, UNBEATEN, Event
from banditlib.policies.pooled import change, common, details, history, joint, offers, users
from banditlib.policies.pooled.penalties import MEMORY
from banditlib.policies.pooled.visit import describe_visit

NOVELTY_HEAD_START = 10.0  # Updates.
WIDENING_HALF_LIFE = 100.0  # Updates.
# Floats, since Numba would compile a copy of the kernel for each constant flag.
_EVERY_CANDIDATE, _UNTIL_BEATEN = 0.0, 1.0


@kernel
def score(
    settings: Record, shared: Record, user: Record, items: Any, candidates: Any, event: Event, scores: Any
) -> float:
    _score(settings, shared, user, items, candidates, event, scores, stretch(scores, 0, 0), _EVERY_CANDIDATE)
    return 0.0


@kernel
def probe(
    settings: Record, shared: Record, user: Record, items: Any, candidates: Any, event: Event, scores: Any, notes: Any
) -> int:
    return _score(settings, shared, user, items, candidates, event, scores, notes, _UNTIL_BEATEN)


@rare_kernel
def _score(
    settings: Record,
    shared: Record,
    user: Record,
    items: Any,
    candidates: Any,
    event: Event,
    scores: Any,
    notes: Any,
    stops: float,
) -> int:
    """If it `stops`, it does so once a candidate beats the first. Often the mean alone shows that."""
    any_item = items[candidates[0]]
    u, d = flat(scratch_like(any_item.weights)), flat(scratch_like(any_item.detail_gram))
    if len(notes):
        u, d = stretch(notes, 0, len(u)), stretch(notes, len(u), len(d))
    if not len(notes) or notes[0] == 0.0:
        describe_visit(shared, event.context, u, d)
    on_features = flat(scratch_like(any_item.summary))
    common.visit_weights(shared, u, on_features)
    baseline = common.rest_baseline(shared)
    on_offer, offer_doubts = flat(scratch_like(shared.offer)), flat(scratch_like(shared.offer))
    if len(shared.offer):
        offers.visit_weights(offers.sums_of(shared, user), u, on_offer, offer_doubts)

    width = settings.alpha * math.sqrt(shared.noise) if event.explore else 0.0
    for place in range(len(candidates)):
        item = items[candidates[place]]
        # r̂ = what anyone would give + what the offer adds + zᵀδ + m
        rest, curves = details.predict(shared, item, d)
        value = inner(flat(item.summary), on_features) + common.rest_effect(shared, item, baseline)
        value += inner(u, flat(item.weights)) + rest.mean + curves.mean
        offer_doubt = 0.0
        if len(shared.offer):
            offer = stretch(event.offers, place * len(on_offer), len(on_offer))
            of_offer, offer_doubt = offers.effect(on_offer, offer_doubts, offer)
            value += of_offer
        taste = users.taste(user, item)
        value += taste + history.memory_of(user, item, taste, shared.penalty[MEMORY]).mean
        share = change.present_share(shared, item)
        value = change.at_present(shared, item, value, share)

        may_stop = stops == _UNTIL_BEATEN and place > 0
        if width > 0.0 and not (may_stop and shared.zero + shared.unit * value > scores[0]):
            # The bonus is ασ √(uᵀC⁻¹u + Σ d²/(g + λ) + novelty), and some more if the item may have changed.
            variance = tiles.quadratic(flat(item.inverse), u) + rest.variance + curves.variance + offer_doubt
            variance = min(share, 1.0) ** 2 * (max(variance, 0.0) + _novelty(shared, item))
            value += width * math.sqrt(variance + item.change_doubt / shared.noise)
        scores[place] = shared.zero + shared.unit * value
        if may_stop and scores[place] > scores[0]:
            return BEATEN
    return UNBEATEN


@kernel
def _novelty(shared: Record, item: Record) -> float:
    """Doubt that the item's inverse does not show.

    A Gaussian prior understates the chance that a new item is a hit. And an item that was given up under a narrow
    prior deserves another try once the context has proved to matter more.
    """
    widening = max(joint.context_variance(shared) - item.held_variance, 0.0)
    return 1.0 / (item.evidence + NOVELTY_HEAD_START) + widening / (1.0 + item.evidence / WIDENING_HALF_LIFE)
