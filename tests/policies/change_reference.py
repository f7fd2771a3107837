"""The section "Following change" of docs/reference/pooled.md in plain Python. It tries every way to cut stretches."""

import itertools
import math
from dataclasses import dataclass, field

import numpy as np


@dataclass
class Stretch:
    plays: float = 0.0
    exposure: float = 0.0  # The plays, at the level that the item was last restated for.
    heights: float = 0.0

    def __add__(self, other):
        return Stretch(self.plays + other.plays, self.exposure + other.exposure, self.heights + other.heights)


def total(stretches):
    return sum(stretches, Stretch())


def chances_of_last_era(stretches, unit, prior_exposure):
    """That it began at each stretch."""
    starts_and_logarithms = []
    for cuts in itertools.product((False, True), repeat=len(stretches) - 1):
        starts, logarithm = [0, *(np.flatnonzero(cuts) + 1)], 0.0
        for first, stop in itertools.pairwise([*starts, len(stretches)]):
            era, length = total(stretches[first:stop]), stretches[first].exposure / prior_exposure
            logarithm += math.log(0.03 * length / (length + 30)) if first else 0.0
            shape = 1 + era.heights / unit
            logarithm += math.log(prior_exposure / unit) + math.lgamma(shape)
            logarithm -= shape * math.log((prior_exposure + era.exposure) / unit)
        starts_and_logarithms.append((starts[-1], logarithm))
    starts, logarithms = map(np.array, zip(*starts_and_logarithms, strict=True))
    chances = np.bincount(starts, np.exp(logarithms - logarithms.max()))
    return chances / chances.sum()


@dataclass
class Item:
    """One that has too few plays to join any stretches."""

    stretches: list = field(default_factory=lambda: [Stretch()])
    updates: int = 0
    played_at: int = 0
    squared_errors: float = 0.0
    level: float = 0.0
    share: float = 1.0
    usual: float = 0.0
    doubt: float = 0.0

    def usual_height(self, prior, penalty):
        every = total(self.stretches)
        return max(every.heights + penalty * prior, 0) / (every.plays + penalty)

    def review(self, prior, penalty, dispersion):
        stretches, every = [one for one in self.stretches if one.plays], total(self.stretches)
        usual = max(self.usual_height(prior, penalty), 1e-6)
        unit = max(dispersion, self.squared_errors / (every.heights + 1))
        prior_exposure = unit / max(prior, usual)
        chances = chances_of_last_era(stretches, unit, prior_exposure)
        eras = [total(stretches[first:]) for first in range(len(stretches))]
        exposures = np.array([era.exposure + prior_exposure for era in eras])
        means = np.array([era.heights + unit for era in eras]) / exposures
        variances = unit * means / exposures
        means[0], variances[0] = usual * every.plays / every.exposure, 0.0
        if chances[0] >= 0.8:
            chances = np.eye(len(chances))[0]
        present, promise = chances @ means, every.plays / self.updates
        self.share, self.usual = present / usual, usual * promise
        self.doubt = chances @ (variances + (means - present) ** 2) * promise**2


class Change:
    def __init__(self, floor, item_count):
        self.floor, self.items = floor, [Item() for _ in range(item_count)]
        self.updates, self.heights, self.level = 0, 0.0, 0.0
        self.seen, self.due, self.excused, self.noise = np.zeros((4, 3))

    def share(self, number):
        item = self.items[number]
        return item.share * math.exp(self.level - item.level) if item.updates else 1.0

    def at_present(self, number, value):
        share = self.share(number)
        if share < 1:
            return self.floor + share * (value - self.floor)
        return value + (share - 1) * self.items[number].usual

    def learn(self, number, reward, prediction, prior, penalty, doubt, noise):
        """`doubt` is the variance of the item's own regression, and `noise` is σ²."""
        item = self.items[number]
        height, predicted, prior = max(reward - self.floor, 0), max(prediction - self.floor, 0), prior - self.floor
        self.updates, self.heights = self.updates + 1, self.heights + height
        item.level = item.level if item.updates else self.level
        item.updates += 1
        least = 0.02 * max(self.heights, 1) / self.updates
        promise = max(predicted, least) / max(item.usual_height(prior, penalty), least)
        item.stretches[-1] += Stretch(promise, promise * math.exp(self.level - item.level), height)
        item.squared_errors += (height - predicted) ** 2

        dispersion = max(noise * (self.updates + 1) / (self.heights + 1), 0.5)
        self.follow_level(number, height, predicted, doubt, dispersion)
        if item.updates == 1 or item.updates % 64 == 0:
            for stretch in item.stretches:
                stretch.exposure /= math.exp(self.level - item.level)
            item.level = self.level
            item.stretches += [Stretch()] if item.stretches[-1].plays >= 64 else []
            item.review(prior, penalty, dispersion)

    def follow_level(self, number, height, predicted, doubt, unit):
        item, share = self.items[number], self.share(number)
        known = predicted**2 / (predicted**2 + 5 * doubt)
        say, expected = known * min((self.updates - item.played_at) / 20, 1), share * predicted
        item.played_at = self.updates
        keep = (1 - say * expected / (unit * np.array([30, 150, 750]))).clip(min=0)
        self.seen, self.due = keep * self.seen + say * height, keep * self.due + say * expected
        self.excused = keep * self.excused + say * share * math.sqrt(doubt)
        self.noise = keep**2 * self.noise + say**2 * expected * unit
        gaps = np.abs(self.seen - self.due)
        for scale in np.flatnonzero((gaps > self.excused) & (gaps > 3 * np.sqrt(self.noise + unit**2)))[:1]:
            self.level += math.log((self.seen[scale] + unit) / (self.due[scale] + unit))
            self.seen, self.due, self.excused, self.noise = np.zeros((4, 3))
