"""A factor on the heights of all items, which moves only when several of them clearly do."""

import math

from banditlib.compiled.jit import Record, kernel, rare_kernel
from banditlib.policies.pooled.change import dispersion, late_share, present_share

MEMORIES = (30.0, 150.0, 750.0)  # Of the sums, in expected clicks.
SURE_ERRORS = 3.0
FULL_SAY_GAP = 20.0  # An item that is played more often than once in so many updates has no more say for that.
KNOWN_AFTER = 5.0  # Clicks, or their like. Before that, an item's errors say more of the item than of the level.


@kernel
def follow(shared: Record, item: Record, time: int, predicted: float, variance: float, height: float) -> None:
    """Compare a play's height with what its item has lately earned. `variance` is the item's doubt, over σ²."""
    unit, share = dispersion(shared), present_share(shared, item)
    expected = predicted * share
    known = predicted**2 / (predicted**2 + KNOWN_AFTER * variance * shared.noise) if predicted > 0.0 else 0.0
    say = known * min((shared.updates - item.played_at) / FULL_SAY_GAP, 1.0)
    item.played_at = shared.updates
    if shared.fell_at != 0.0:
        shared.due_since_fall += expected
        shared.seen_since_fall += height
    # These errors do not average out: a choice favours the items that are overrated, and late rewards are missing.
    excuse = share * math.sqrt(variance * shared.noise) + late_share(shared) * expected
    for scale in range(len(MEMORIES)):
        keep = max(1.0 - say * expected / (unit * MEMORIES[scale]), 0.0)
        shared.level_seen[scale] = seen = keep * shared.level_seen[scale] + say * height
        shared.level_expected[scale] = due = keep * shared.level_expected[scale] + say * expected
        shared.level_excused[scale] = excused = keep * shared.level_excused[scale] + say * excuse
        shared.level_noise[scale] = noise = keep * keep * shared.level_noise[scale] + say * say * expected * unit
        if abs(seen - due) > excused and (seen - due) ** 2 > SURE_ERRORS**2 * (noise + unit * unit):
            _move(shared, (seen + unit) / (due + unit))
            if seen < due:
                shared.fell_at = time
                shared.due_since_fall = shared.seen_since_fall = shared.late_since_fall = 0.0
            return


@kernel
def add_late(shared: Record, time: int, rise: float) -> None:
    """Rewards that were only late look like a fall. It is undone as far as the plays since then turn out to earn."""
    if shared.fell_at != 0.0 and time > shared.fell_at and rise > 0.0:
        shared.seen_since_fall += rise
        shared.late_since_fall += rise
        unit, seen, due = dispersion(shared), shared.seen_since_fall, shared.due_since_fall
        if shared.fall > 0.0 and seen > due + SURE_ERRORS * math.sqrt(unit * (due + unit)):
            _move(shared, min((seen + unit) / (due + unit), math.exp(shared.fall)))


@rare_kernel
def _move(shared: Record, factor: float) -> None:
    shared.level += math.log(factor)
    shared.fall = max(shared.fall - math.log(factor), 0.0)  # What is not yet made up of its falls.
    shared.due_since_fall *= factor
    for scale in range(len(MEMORIES)):
        shared.level_seen[scale] = shared.level_expected[scale] = 0.0
        shared.level_excused[scale] = shared.level_noise[scale] = 0.0
