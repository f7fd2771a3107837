"""Carrying vectors from one encoding to another, by the names of their features and categories."""

from typing import NamedTuple

import numpy as np

from banditlib.core.encoding import Categorical, Embedding, Encoding, Feature, Numeric, Side, places_taken, spans_of


class Carry(NamedTuple):
    """For each place of the target: value = factor · the source's value at `place` + offset.

    The factor is 0 where the source has nothing for that place.
    """

    place: np.ndarray
    factor: np.ndarray
    offset: np.ndarray

    @classmethod
    def between(cls, source: Encoding, target: Encoding, side: Side) -> "Carry":
        width = target.width_of(side)
        carry = cls(np.zeros(width, np.int64), np.zeros(width), np.zeros(width))
        if side != "candidate":
            carry.factor[0] = 1.0  # The constant.
        starts = {span.name: span.start for span in spans_of(side, source.columns_of(side), 0)}
        earlier = {feature.name: feature for feature in source.columns_of(side)}
        for feature, span in zip(target.columns_of(side), spans_of(side, target.columns_of(side), 0), strict=True):
            if type(earlier.get(feature.name)) is type(feature):
                place, factor, offset = _of_feature(earlier[feature.name], feature)
                own = slice(span.start, span.stop)
                carry.place[own] = (starts[feature.name] + place) * (factor != 0)
                carry.factor[own], carry.offset[own] = factor, offset
        return carry

    def applied(self, vectors: np.ndarray) -> np.ndarray:
        return np.asarray(self.picked(vectors) * self.factor + self.offset)

    def picked(self, values: np.ndarray) -> np.ndarray:
        """Along the last axis, the source's value for each place of the target, or 0."""
        if not values.shape[-1]:
            return np.zeros((*values.shape[:-1], len(self.place)))
        return np.asarray(values[..., self.place] * (self.factor != 0))


def _of_feature(source: Feature, target: Feature) -> tuple[np.ndarray, np.ndarray, np.ndarray | float]:
    """The two are of one kind."""
    count = places_taken(target)
    if isinstance(source, Categorical) and isinstance(target, Categorical):
        places = {category: place for place, category in enumerate(source.categories)}
        found = np.array([places.get(category, -1) for category in target.categories], np.int64)
        return found, (found >= 0).astype(float), 0.0
    if places_taken(source) != count:
        return np.arange(count), np.zeros(count), 0.0
    if isinstance(source, Numeric | Embedding) and isinstance(target, Numeric | Embedding):
        shift = _means(source) - _means(target)
        return np.arange(count), np.full(count, source.scale / target.scale), shift / target.scale
    return np.arange(count), np.ones(count), 0.0


def _means(feature: Numeric | Embedding) -> np.ndarray:
    return np.array(feature.means if isinstance(feature, Embedding) else [feature.mean])


class Revision(NamedTuple):
    """From one encoding to the next."""

    old: Encoding
    new: Encoding
    contexts: np.ndarray  # Of some visits, in the new one. There are none if nothing about the user features changes.

    def forward(self, side: Side) -> Carry:
        return Carry.between(self.old, self.new, side)

    def back(self, side: Side) -> Carry:
        return Carry.between(self.new, self.old, side)

    def changes(self, side: Side) -> bool:
        return bool(self.changed_names(side))

    def gains(self, side: Side) -> bool:
        """Whether it has a feature that it lacked."""
        before = {(one.name, type(one)) for one in self.old.columns_of(side) if places_taken(one)}
        return any(places_taken(one) and (one.name, type(one)) not in before for one in self.new.columns_of(side))

    def changed_names(self, side: Side) -> list[str]:
        before = self.old.columns_of(side)
        return [one.name for one in self.new.columns_of(side) if one not in before and places_taken(one)]
