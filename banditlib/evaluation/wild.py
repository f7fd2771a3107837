"""Rewards so far beyond all others that they decide every interval."""

import numpy as np

from banditlib.core.notices import FEW_REWARDS

_GAP = 5.0


def count_wild(largest: np.ndarray, squares: float) -> int:
    """How many of the `largest` sizes, which fall, are five times all the rest and make up half of Σr².

    Any reward that is not among them is taken to be a click or smaller than the last.
    """
    following = np.append(largest[1:], 1.0) if len(largest) <= FEW_REWARDS else largest[1:]
    sizes = largest[:FEW_REWARDS]
    held = np.square(sizes).cumsum()
    are_wild = (sizes >= _GAP * following[: len(sizes)]) & (held > squares / 2) & (held < squares * (1 - 1e-12))
    return int(np.flatnonzero(are_wild)[-1]) + 1 if are_wild.any() else 0
