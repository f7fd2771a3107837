"""Several policies on one log: the difference between two, and the mean over seeds."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Self

import numpy as np

from banditlib.evaluation.estimates import Z, logged, quietly, ratio, ratio_covariance, replay, scaled_interval
from banditlib.evaluation.totals import Sums

# Σw₁w₂, Σw₁w₂r and Σw₁w₂r² over the events that both policies matched.
Pairs = Mapping[frozenset[str], Sequence[float]]
# By two policies in order: the products within pages of the first's w and wr with the second's, as a matrix.
PagePairs = Mapping[tuple[str, str], np.ndarray]


class Comparison:
    def __init__(
        self,
        sums: Mapping[str, Sums],
        pairs: Pairs,
        whole: Self | None = None,
        page_pairs: PagePairs | None = None,
        minimise: bool = False,
    ) -> None:
        """For a part of the log that has no `pairs` of its own, give the `whole`, whose correlations are used."""
        self.sums = sums
        self._pairs = pairs
        self._page_pairs = page_pairs or {}
        self._whole = whole
        self.minimise = minimise
        self.estimates = {label: replay(own) for label, own in sums.items()}
        any_policy = next(iter(sums.values()))  # Each policy's sums include the same ones of the log.
        self.log = logged(any_policy)

    def with_sums(self, sums: Mapping[str, Sums]) -> Self:
        return type(self)(sums, self._pairs, self._whole, self._page_pairs, self.minimise)

    def merit(self, value: float) -> float:
        """Higher is better."""
        return -value if self.minimise else value

    def leads(self, one: str, other: str) -> bool:
        """Whether the whole interval of their difference favours the first. False without an interval."""
        difference = self.difference(one, other)
        return bool(self.merit(difference["low"]) > 0 and self.merit(difference["high"]) > 0)

    @quietly
    def overlap(self, one: str, other: str) -> float:
        """The covariance of two replay estimates if every reward had the variance 1. 0 where it is not known."""
        both = self._pairs.get(frozenset((one, other)), [0.0])[0]
        return float(both / (self.sums[one]["match_weight"] * self.sums[other]["match_weight"]))

    def ranked(self) -> list[str]:
        """Best first, without the policies that matched nothing."""
        values = {label: estimate.value for label, estimate in self.estimates.items() if np.isfinite(estimate.value)}
        return sorted(values, key=lambda label: (-self.merit(values[label]), label))

    @quietly
    def covariance(self, one: str, other: str) -> np.float64:
        first, second = self.estimates[one], self.estimates[other]
        if one == other:
            return first.variance
        if first.errors is not None and second.errors is not None:
            return np.float64(first.errors @ second.errors)
        if self._whole:
            scales = [self.estimates[label].variance / self._whole.estimates[label].variance for label in (one, other)]
            return self._whole.covariance(one, other) * np.sqrt(np.prod(scales))
        ww, wwr, wwrr = self._pairs[frozenset((one, other))]
        products = wwrr - (first.value + second.value) * wwr + first.value * second.value * ww
        if (one, other) in self._page_pairs:
            products += np.array([-first.value, 1.0]) @ self._page_pairs[one, other] @ np.array([-second.value, 1.0])
        return products / (self.sums[one]["match_weight"] * self.sums[other]["match_weight"])

    @quietly
    def difference(self, one: str, other: str) -> dict[str, float]:
        first, second = self.estimates[one], self.estimates[other]
        gap = first.value - second.value
        variance = first.variance + second.variance - 2 * self.covariance(one, other)
        margin = Z * np.sqrt(np.maximum(variance, 0.0))
        return {"ctr_difference": gap, "low": gap - margin, "high": gap + margin}

    @quietly
    def over_seeds(self, labels: Sequence[str]) -> dict[str, float]:
        """The mean CTR of two or more seeds, and the geometric mean of their ratios with a t interval.

        The seeds' spread cannot show the luck that they share by having one log, so their mean covariance is added.
        """
        from scipy.special import stdtrit  # Slow to import, and most runs have one seed.

        estimates = self.estimates
        ratios = np.array([ratio(estimates[label], self.log) for label in labels])
        logarithms = np.log(ratios)
        centre = np.exp(logarithms.mean()) if (ratios > 0).all() else ratios.mean()

        t_quantile = stdtrit(len(labels) - 1, 0.975)
        seed_margin = t_quantile * logarithms.std(ddof=1) / np.sqrt(len(labels))
        covariances = [
            ratio_covariance(estimates[one], estimates[other], self.covariance(one, other), self.log)
            for one, other in itertools.combinations(labels, 2)
        ]
        shared_margin = Z * np.sqrt(np.maximum(np.mean(covariances), 0.0))
        low, high = scaled_interval(centre, np.hypot(seed_margin, shared_margin))
        ctr = float(np.mean([estimates[label].value for label in labels]))
        return {"ctr": ctr, "ctr_ratio": centre, "low": low, "high": high}
