"""Rewards as the model learns them: with a zero and a unit of its own, and with freak values clipped."""

import math

import numpy as np

from banditlib.compiled.jit import Record, rare_kernel

OCTAVES = 40  # Octave k counts the rewards whose distance from zero is below 2ᵏ units, and in no lower octave.
ALWAYS_BELIEVED = 4.0  # Units.
WITNESSES = 3  # So many rewards show that a size is no freak,
WITNESS_SHARE = 0.002  # if they are also this share of those that are not zero.
ZERO_WITNESSES = 64  # The zero is fitted again until so many rewards have been seen.


def lacks_scale(shared: np.void) -> bool:
    differing = max(shared["unit_evidence"], shared["octaves"].sum())
    return bool(shared["zero_evidence"] < ZERO_WITNESSES or differing < WITNESSES)


def fit_scale(shared: np.void, sampled: np.ndarray) -> None:
    """The zero is the lower quartile, so clicks keep 0 and 1. Samples that are too small are kept to join the next."""
    rewards = np.concatenate([shared["kept_rewards"][: int(shared["kept_count"])], sampled])
    if shared["zero_evidence"] < ZERO_WITNESSES:
        shared["zero"] = np.quantile(rewards, 0.25, method="lower")
        shared["zero_evidence"] = len(rewards)
    differing = rewards[rewards != shared["zero"]]
    if len(differing):
        shared["unit"] = _typical(np.abs(differing - shared["zero"]))
    shared["unit_evidence"] = len(differing)
    witnessed = np.sort(differing)[_witnesses(differing) - 1 :][:1]  # One freak must not be the floor.
    floor = max((witnessed.min(initial=shared["zero"]) - shared["zero"]) / shared["unit"], -ALWAYS_BELIEVED)
    shared["height_sum"] = max(shared["height_sum"] + (shared["floor"] - floor) * shared["updates"], 0.0)
    shared["floor"] = floor
    shared["octaves"] = 0.0  # They were counted in another unit.

    kept = (rewards if shared["zero_evidence"] < ZERO_WITNESSES else differing)[:ZERO_WITNESSES]
    shared["kept_rewards"][: len(kept)] = kept
    shared["kept_count"] = len(kept)


def _witnesses(rewards: np.ndarray) -> int:
    return max(WITNESSES, math.ceil(WITNESS_SHARE * len(rewards)))


def _typical(distances: np.ndarray) -> float:
    """The median. Or, where most rewards differ by a trifle and some by much, the mean without its freaks."""
    median = np.quantile(distances, 0.5, method="lower")
    witnessed = np.sort(distances)[-_witnesses(distances) :][0]
    return float(median * max(1.0, np.mean(np.minimum(distances, witnessed) / median)))


@rare_kernel
def believe(shared: Record, reward: float) -> float:
    """Count a reward, and return it in the model's units."""
    size = abs(reward - shared.zero) / shared.unit
    if size == 0.0:
        return 0.0
    octave, top = 0, 1.0
    while top <= size and octave < OCTAVES - 1:
        octave += 1
        top *= 2.0
    shared.octaves[octave] += 1.0
    value = in_units(shared, reward)
    shared.clipped += abs(value) < size
    return value


@rare_kernel
def in_units(shared: Record, reward: float) -> float:
    """At most twice the top of the highest witnessed octave."""
    value = (reward - shared.zero) / shared.unit
    if abs(value) <= ALWAYS_BELIEVED:
        return value
    count = 0.0
    for octave in range(OCTAVES):
        count += shared.octaves[octave]
    needed = max(float(WITNESSES), WITNESS_SHARE * count)
    limit = 1.0
    for octave in range(OCTAVES):
        if count >= needed:
            limit *= 2.0
        count -= shared.octaves[octave]
    return math.copysign(min(abs(value), max(limit, ALWAYS_BELIEVED)), value)
