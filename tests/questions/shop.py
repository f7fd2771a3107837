"""A synthetic shop whose visits are drawn from a few situations, so that every true value is a finite sum."""

import itertools

import numpy as np
import pandas as pd

DEVICES = {"phone": 0.6, "desktop": 0.3, "tablet": 0.1}
COUNTRIES = {"de": 0.4, "fr": 0.3, "es": 0.2, "pt": 0.1}
ITEMS = np.array([f"sku-{number}" for number in range(8)])
POOL = 6
POLICIES = {
    "by-choice": {"type": "fixed", "choice": "new_item"},
    "by-probability": {"type": "fixed", "probability": "new_chance"},
    "by-scores": {"type": "fixed", "scores": "new_scores"},
    "random": {},
}
_SOFTNESS = 0.3  # How often the policy that is given by its probabilities picks at random.
_MOODS = np.array([0.3, 1.7])  # A visitor's mood scales all clicks of a page, and is not logged.


class Shop:
    """Its logger shows the worst items first, but for a share of pages that it draws at random."""

    def __init__(self, seen=(1.0,), exploration=0.4, personal=True):
        """`seen` is how much each position is. If `personal`, what is best and worst differs between visitors."""
        rng = np.random.default_rng(0)
        self.seen = np.array(seen)
        self.exploration = exploration
        kinds = list(itertools.product(DEVICES, COUNTRIES, range(5)))
        self.situations = pd.DataFrame(kinds, columns=["device", "country", "age"])
        self.shares = np.array([DEVICES[device] * COUNTRIES[country] / 5 for device, country, _ in kinds])
        self.pools = np.array([rng.permutation(len(ITEMS))[:POOL] for _ in kinds])

        on_tablet = (self.situations["device"] == "tablet").to_numpy()[:, np.newaxis]
        age = self.situations["age"].to_numpy()[:, np.newaxis] - 2
        slopes = rng.normal(0, 0.25, len(ITEMS))[self.pools] * personal
        self.appeal = 1 / (1 + np.exp(2.8 - 0.25 * self.pools - (slopes + 0.3) * age)) / _MOODS.max() * 1.5
        self.appeal = self.appeal.clip(max=1 / _MOODS.max())
        # The new model is good, except on tablets.
        self.scores = (np.where(on_tablet, -self.appeal, self.appeal) + rng.normal(0, 0.02, self.pools.shape)).round(6)
        if not personal:
            self.scores = self.appeal.round(6)
        self._old_order = np.argsort(self.appeal, axis=1)[:, : len(seen)]
        self._new_order = np.argsort(-self.scores, axis=1)[:, : len(seen)]

    def log(self, pages, seed=0, first_second=0):
        rng, slots = np.random.default_rng([pages, seed]), len(self.seen)
        situation = rng.choice(len(self.shares), pages, p=self.shares)
        drawn = rng.random((pages, POOL)).argsort(axis=1)[:, :slots]
        explored = rng.random((pages, 1)) < self.exploration
        place = np.where(explored, drawn, self._old_order[situation]).ravel()
        page, slot = np.divmod(np.arange(pages * slots), slots)
        situation = situation[page]

        chance = self.appeal[situation, place] * self.seen[slot] * rng.choice(_MOODS, pages)[page]
        clicked = rng.random(len(page)) < chance
        is_old, is_new = (place == order[situation, slot] for order in (self._old_order, self._new_order))
        rows = self.situations.iloc[situation].reset_index(drop=True)
        rows = rows.assign(
            timestamp=pd.to_datetime(1_740_000_000 + first_second + page, unit="s"),
            user_id=np.char.add("u", rng.integers(200, size=pages).astype(str))[page],
            item_id=ITEMS[self.pools[situation, place]],
            reward=clicked.astype(int),
            revenue=clicked * (9.0 - self.pools[situation, place]) ** 2,
            propensity=self.exploration / POOL + (1 - self.exploration) * is_old,
            candidates=np.array(["|".join(ITEMS[pool]) for pool in self.pools])[situation],
            new_item=ITEMS[self.pools[situation, self._new_order[situation, slot]]],
            new_chance=_SOFTNESS / POOL + (1 - _SOFTNESS) * is_new,
            new_scores=np.array([str(scores) for scores in self.scores.tolist()])[situation],
        )
        return rows.assign(position=slot + 1) if slots > 1 else rows

    def truth(self, column=None, value=None):
        """The mean reward of the log and of each of POLICIES, in one slice or in all."""
        shares = self.shares * (self.situations[column] == value if column in self.situations else 1)
        slots = [int(value) - 1] if column == "position" else slice(None)

        def worth(appeal):
            return np.average((appeal * self.seen)[:, slots].mean(axis=1), weights=shares)

        at_random = worth(self.appeal.mean(axis=1, keepdims=True))
        old, new = (worth(np.take_along_axis(self.appeal, one, 1)) for one in (self._old_order, self._new_order))
        return {
            "log": self.exploration * at_random + (1 - self.exploration) * old,
            "by-choice": new,
            "by-probability": _SOFTNESS * at_random + (1 - _SOFTNESS) * new,
            "by-scores": new,
            "random": at_random,
        }
