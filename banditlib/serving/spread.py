"""Spreading exploration over the decisions that one version of a model makes.

An upper bound is the same for every visitor until the next refresh, so one untried item would take all their traffic.
Each candidate instead gets about the chance that it is the best, as in Thompson sampling. That is approximated as in
LITE (Menet et al., 2025). The choice is drawn from these very chances, so the logged one is exact.
"""

import math
from typing import Any

from banditlib.compiled.jit import kernel

_LEAST_SHARPNESS = 2.85  # A bonus is then about 1.7 standard deviations of the doubt.
_FAR = 30.0  # Scales.
_HALVINGS = 24


@kernel
def spread(means: Any, scores: Any, chances: Any, count: int) -> bool:
    """Each chance is that of the item's value passing a bar, which is set so that one is expected to.

    The doubt is logistic, and narrower in a larger pool: the luckiest candidate should gain about its bonus, as in a
    replay. It returns False, with no chances, unless every candidate has a finite bonus.
    """
    sharpness = max(math.log(count), _LEAST_SHARPNESS)
    low = high = -math.inf
    for place in range(count):
        bonus = scores[place] - means[place]
        if not 0.0 < bonus < math.inf:
            return False
        low = max(low, means[place] - _FAR * bonus / sharpness)
        high = max(high, scores[place])

    total = 0.0
    for _ in range(_HALVINGS):
        bar = (low + high) / 2.0
        total = 0.0
        for place in range(count):
            shortfall = sharpness * (bar - means[place]) / (scores[place] - means[place])
            chances[place] = 1.0 / (1.0 + math.exp(shortfall)) if shortfall < _FAR else 0.0
            total += chances[place]
        if abs(total - 1.0) < 0.001:
            break
        low, high = (bar, high) if total > 1.0 else (low, bar)
    for place in range(count):
        chances[place] /= total
    return total > 0.0


@kernel
def drawn(chances: Any, count: int, draw: float) -> int:
    """The place that a uniform `draw` picks."""
    chosen = 0
    for place in range(count):
        if chances[place] > 0.0 and draw >= 0.0:
            chosen = place
        draw -= chances[place]
    return chosen
