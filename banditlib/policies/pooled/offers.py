"""Weights on the features q that a candidate brings for one visit.

Everyone shares a row of them for 1 and for each of the context's first components, and a user has a row of their own.
Each weight has its own sums, as in `separate`.
"""

from typing import Any, NamedTuple

from banditlib.compiled.jit import Record, kernel, rare_kernel
from banditlib.compiled.lanes import stretch
from banditlib.compiled.vectors import flat
from banditlib.policies.pooled import separate
from banditlib.policies.pooled.penalties import OFFER, OFFER_PAIR, OFFER_USER

_LARGEST = 8.0  # In standard deviations. One wild value must not swamp the sums.


class Sums(NamedTuple):
    gram: Any
    moment: Any
    own_gram: Any
    own_moment: Any
    penalty: Any  # By kind.


@kernel
def sums_of(shared: Record, user: Record) -> Sums:
    everyone = flat(shared.offer_gram), flat(shared.offer_moment)
    return Sums(*everyone, flat(user.offer_gram), flat(user.offer_moment), flat(shared.penalty))


@kernel
def _feature(offer: Any, i: int) -> float:
    return min(max(float(offer[i]), -_LARGEST), _LARGEST)


@kernel
def _kind(row: int) -> int:
    return OFFER_PAIR if row else OFFER


@rare_kernel
def visit_weights(sums: Sums, u: Any, weights: Any, doubts: Any) -> None:
    """What this user makes of each feature on this visit, and the variance of the shared part over σ²."""
    width = len(weights)
    for i in range(width):
        weights[i] = doubts[i] = 0.0
    for row in range(len(sums.gram) // width):
        gram, moment = stretch(sums.gram, row * width, width), stretch(sums.moment, row * width, width)
        factor, penalty = u[row], sums.penalty[_kind(row)]
        for i in range(width):
            gain = factor / (gram[i] + penalty)
            weights[i] += gain * moment[i]
            doubts[i] += gain * factor
    for i in range(len(sums.own_gram)):
        weights[i] += sums.own_moment[i] / (sums.own_gram[i] + sums.penalty[OFFER_USER])


@rare_kernel
def effect(weights: Any, doubts: Any, offer: Any) -> tuple[float, float]:
    """The mean and the variance of what one candidate's features add."""
    mean = variance = 0.0
    for i in range(len(weights)):
        feature = _feature(offer, i)
        mean += weights[i] * feature
        variance += doubts[i] * feature * feature
    return mean, variance


@rare_kernel
def weigh(sums: Sums, u: Any, offer: Any, slopes: Any) -> tuple[float, float]:
    """Add the prediction's `slopes` in each ln λ, and return the mean and variance of what the offer adds."""
    mean = variance = 0.0
    for row in range(_rows(sums, offer)):
        gram, moment, factor, kind = _row(sums, u, row, len(offer))
        for i in range(len(gram)):
            doubt = 1.0 / (gram[i] + sums.penalty[kind])
            feature = factor * _feature(offer, i)
            mean += feature * doubt * moment[i]
            variance += feature * doubt * feature
            slopes[kind] -= sums.penalty[kind] * feature * doubt * doubt * moment[i]
    return mean, variance


@rare_kernel
def learn(sums: Sums, u: Any, offer: Any, error: float, variance: float) -> None:
    for row in range(_rows(sums, offer)):
        gram, moment, factor, kind = _row(sums, u, row, len(offer))
        for i in range(len(gram)):
            feature = factor * _feature(offer, i)
            to_gram, to_moment = separate.additions(feature, gram[i], moment[i], sums.penalty[kind], error, variance)
            gram[i] += to_gram
            moment[i] += to_moment


@rare_kernel
def amend(sums: Sums, u: Any, offer: Any, rise: float) -> None:
    for row in range(_rows(sums, offer)):
        _, moment, factor, _ = _row(sums, u, row, len(offer))
        for i in range(len(moment)):
            moment[i] += factor * _feature(offer, i) * rise


@kernel
def _rows(sums: Sums, offer: Any) -> int:
    """The user's own comes last."""
    return len(sums.gram) // len(offer) + 1


@kernel
def _row(sums: Sums, u: Any, row: int, width: int) -> tuple[Any, Any, float, int]:
    """Its sums, the factor of its features, and its kind."""
    if row * width == len(sums.gram):
        return sums.own_gram, sums.own_moment, 1.0, OFFER_USER
    return stretch(sums.gram, row * width, width), stretch(sums.moment, row * width, width), u[row], _kind(row)
