"""A factor on the heights of all items, which moves only when several of them clearly do."""

import math

from banditlib.compiled.jit import Record, kernel, rare_kernel
from banditlib.policies.pooled.change import dispersion, late_share, present_share

MEMORIES = (30.0, 150.0, 750.0)  # Of the sums, in expected clicks.
SURE_ERRORS = 3.0
FULL_SAY_GAP = 20.0  # An item that is played more often than once in so many updates has no more say for that.
KNOWN_AFTER = 5.0  # Expected clicks. Before that, an item's errors say more of the item than of the level.


@kernel
def follow(shared: Record, item: Record, usual: float, error: float) -> None:
    """Compare the height of a play with what its item has lately earned."""
    height = usual + error
    expected = max(usual, 0.0) * present_share(shared, item)
    unit = dispersion(shared)
    known = item.evidence * expected
    say = min((shared.updates - item.played_at) / FULL_SAY_GAP, 1.0) * known / (known + KNOWN_AFTER * unit)
    item.played_at = shared.updates
    unsettled = late_share(shared)
    for scale in range(len(MEMORIES)):
        keep = max(1.0 - say * expected / (unit * MEMORIES[scale]), 0.0)
        shared.level_seen[scale] = seen = keep * shared.level_seen[scale] + say * height
        shared.level_expected[scale] = due = keep * shared.level_expected[scale] + say * expected
        shared.level_noise[scale] = noise = keep * keep * shared.level_noise[scale] + say * say * expected * unit
        if (seen - due) ** 2 > SURE_ERRORS**2 * (noise + unit * unit + (unsettled * due) ** 2):
            _move(shared, (max(seen, 0.0) + unit) / (due + unit))
            return


@rare_kernel
def _move(shared: Record, factor: float) -> None:
    shared.level += math.log(factor)
    for scale in range(len(MEMORIES)):
        shared.level_seen[scale] = shared.level_expected[scale] = shared.level_noise[scale] = 0.0
