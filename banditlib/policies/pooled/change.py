"""What an item earns now, beside what it has earned on average. docs/reference/pooled.md gives the method.

The regressions take the world as steady. So each item also keeps its plays as a few stretches, the newest of which is
open, and asks at which of them its present began. A reward counts here by its *height* above the lowest reward.
A play counts by how promising its visit was, so that a change of visitors is none of the item.
"""

import math
from typing import Any

import numpy as np

from banditlib.compiled.jit import Record, kernel, rare_kernel
from banditlib.compiled.lanes import scratch_like
from banditlib.compiled.vectors import flat
from banditlib.policies.pooled.penalties import BIAS

STRETCHES = 10
REVIEW_EVERY = 64  # Plays. A stretch has at least so many.
CHANCE_OF_CHANGE = 0.03  # That an era begins with a long stretch, before its rewards are seen.
SHORT_STRETCH = 30.0  # In one that should have so many clicks, the chance is half of that.
_SURELY_STEADY = 0.8  # An item that is at least so likely to be as it always was is taken to be.
LEAST_HEIGHT = 1e-6
_LEAST_DISPERSION = 0.5  # Where nearly all rewards are the same, a few that differ would look like a change.
_LEAST_SHARE = 0.02  # Of the mean height. The ratio of two lower predictions would be wild.
_LARGEST_MOVE = 10.0  # Of the level's logarithm since an item's last review. More could overflow.


def restate_heights(shared: np.void, items: np.ndarray) -> None:
    """For the present floor. Calibration may find a lower one, such as a rare cost, after the first plays."""
    fall = items["floor"] - shared["floor"]
    items["heights"] = (items["heights"] + fall[:, np.newaxis] * items["plays"]).clip(min=0.0)
    items["floor"] = shared["floor"]


@kernel
def level_since(shared: Record, item: Record) -> float:
    """The factor by which the level of all items has moved since this one's stretches were last restated."""
    if shared.level == item.level:
        return 1.0
    return math.exp(min(max(shared.level - item.level, -_LARGEST_MOVE), _LARGEST_MOVE))


@kernel
def present_share(shared: Record, item: Record) -> float:
    """What the item earns now, over what the regressions expect of it."""
    return item.share * level_since(shared, item) if item.updates > 0.0 else 1.0


@kernel
def at_present(shared: Record, item: Record, value: float, share: float) -> float:
    """A fall scales the whole prediction, so nobody is left to like a dead item. A rise is the same for everyone."""
    if share < 1.0:
        return shared.floor + share * (value - shared.floor)
    return value + (share - 1.0) * item.usual


@kernel
def _usual_height(shared: Record, item: Record, prior: float) -> float:
    """The mean of the stretches, shrunk as the item's bias is. Without context or users, it is the prediction."""
    plays = heights = 0.0
    for stretch in range(STRETCHES):
        plays += item.plays[stretch]
        heights += item.heights[stretch]
    return max(heights + shared.penalty[BIAS] * (prior - shared.floor), 0.0) / (plays + shared.penalty[BIAS])


@kernel
def add_play(shared: Record, item: Record, time: int, prior: float, predicted: float, height: float) -> None:
    """`predicted` is the height that the regressions expected."""
    if item.updates == 1.0:
        item.level = shared.level
    shared.height_sum += height
    least = _LEAST_SHARE * max(shared.height_sum, 1.0) / shared.updates
    promise = max(predicted, least) / max(_usual_height(shared, item, prior), least)
    newest = int(item.closed)
    item.plays[newest] += promise
    item.exposures[newest] += promise * level_since(shared, item)
    item.heights[newest] += height
    item.ends[newest] = time
    item.squared_errors += (height - predicted) ** 2


@kernel
def is_due(item: Record) -> bool:
    return item.updates == 1.0 or int(item.updates) % REVIEW_EVERY == 0


@kernel
def add_late(item: Record, time: int, rise: float) -> None:
    """To the stretch that has the play."""
    stretch = 0
    while stretch < item.closed and item.ends[stretch] < time:
        stretch += 1
    item.heights[stretch] += rise
    item.squared_errors += rise * rise


@kernel
def dispersion(shared: Record) -> float:
    """A reward's variance over its mean height. It is about 1 for clicks."""
    return max(shared.noise * (shared.updates + 1.0) / (max(shared.height_sum, 0.0) + 1.0), _LEAST_DISPERSION)


@kernel
def late_share(shared: Record) -> float:
    """Of all that was earned, or of that since the level last fell. The latest plays may look worse by so much."""
    since_fall = shared.late_since_fall / (shared.seen_since_fall + 1.0)
    return min(max(shared.late_sum / (max(shared.height_sum, 0.0) + 1.0), since_fall), 1.0)


@rare_kernel
def close_stretch(shared: Record, item: Record) -> None:
    """Restate the stretches for the present level, and open another if the newest is long enough."""
    moved = level_since(shared, item)
    item.level = shared.level
    for stretch in range(STRETCHES):
        plays = item.plays[stretch]
        item.exposures[stretch] = min(max(item.exposures[stretch] / moved, 1e-6 * plays), 1e6 * plays)
    if item.plays[int(item.closed)] >= REVIEW_EVERY:
        if item.closed == STRETCHES - 1:
            _join_two(item, dispersion(shared))
        item.closed += 1.0


@kernel
def _join_two(item: Record, unit: float) -> None:
    """Those that are short for their age, and alike."""
    chosen, least_cost = 0, math.inf
    newer_plays = 0.0
    for first in range(STRETCHES - 2, -1, -1):
        one, other = item.exposures[first], item.exposures[first + 1]
        gap = item.heights[first] / one - item.heights[first + 1] / other
        spread = unit * (abs(item.heights[first] + item.heights[first + 1]) + unit) / (one * other)
        plays = item.plays[first] + item.plays[first + 1]
        cost = plays / (newer_plays + REVIEW_EVERY) * (4.0 + gap * gap / spread)
        if cost < least_cost:
            chosen, least_cost = first, cost
        newer_plays += item.plays[first + 1]
    for sums in (flat(item.plays), flat(item.exposures), flat(item.heights)):
        sums[chosen + 1] += sums[chosen]
    for values in (flat(item.plays), flat(item.exposures), flat(item.heights), flat(item.ends)):
        for stretch in range(chosen, STRETCHES - 1):
            values[stretch] = values[stretch + 1]
        values[STRETCHES - 1] = 0.0
    item.closed -= 1.0


@rare_kernel
def review(shared: Record, item: Record, prior: float) -> None:
    """The present height is a mean over where the last era began, weighted by the chance of each."""
    usual = max(_usual_height(shared, item, prior), LEAST_HEIGHT)
    count = int(item.closed) + (item.plays[int(item.closed)] > 0.0)
    if count == 0:
        return
    all_plays = all_exposure = all_heights = 0.0
    for stretch in range(count):
        all_plays += item.plays[stretch]
        all_exposure += item.exposures[stretch]
        all_heights += max(item.heights[stretch], 0.0)
    unit = max(dispersion(shared), item.squared_errors / (all_heights + 1.0))
    unit += all_heights * late_share(shared) ** 2 / 4.0  # So a change within the late share never looks certain.
    prior_exposure = unit / max(prior - shared.floor, usual)
    chances = flat(scratch_like(item.plays))
    _weigh_eras(item, count, unit, prior_exposure, chances)

    steady_share = all_plays / all_exposure
    steady = usual * steady_share
    heights = exposure = shift = squared_shift = 0.0
    for start in range(count - 1 if chances[0] < _SURELY_STEADY else 0, 0, -1):
        heights += item.heights[start]
        exposure += item.exposures[start]
        mean = (max(heights, 0.0) + unit) / (exposure + prior_exposure)
        variance = unit * mean / (exposure + prior_exposure)
        shift += chances[start] * (mean - steady)
        squared_shift += chances[start] * ((mean - steady) ** 2 + variance)
    mean_promise = all_plays / item.updates
    item.share = steady_share + shift / usual
    item.usual = usual * mean_promise
    item.change_doubt = max(squared_shift - shift * shift, 0.0) * mean_promise**2


@kernel
def _weigh_eras(item: Record, count: int, unit: float, prior_exposure: float, chances: Any) -> None:
    """Fill in the chance that the last era began at each stretch, by the recursion of Fearnhead (2006).

    Within an era, heights over `unit` are Poisson. Its rate has an exponential prior.
    """
    new_era = flat(scratch_like(item.plays))  # The log prior of one that begins at each stretch.
    for start in range(count):
        clicks = item.exposures[start] / prior_exposure
        new_era[start] = math.log(CHANCE_OF_CHANGE * clicks / (clicks + SHORT_STRETCH) * prior_exposure / unit)
    before = flat(scratch_like(item.plays))  # The log probability of all that precedes each stretch.
    before[0] = 0.0
    for stop in range(1, count + 1):
        heights = exposure = 0.0
        highest = -math.inf
        for start in range(stop - 1, -1, -1):
            heights += max(item.heights[start], 0.0)
            exposure += item.exposures[start]
            shape = 1.0 + heights / unit
            era = math.lgamma(shape) - shape * math.log((prior_exposure + exposure) / unit)
            chances[start] = before[start] + new_era[start] + era
            highest = max(highest, chances[start])
        total = 0.0
        for start in range(stop):
            chances[start] = math.exp(chances[start] - highest)
            total += chances[start]
        for start in range(stop):
            chances[start] /= total
        if stop < count:
            before[stop] = highest + math.log(total)
