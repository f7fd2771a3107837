"""The settings of probabilistic matrix factorisation, which PTS and UCB-PMF share."""

from pydantic import Field, PositiveFloat

from banditlib.policies.base import Policy


class FactorModel(Policy):
    """r ~ N(pᵀq, σ²), with priors of variance σᵤ² on a user's p and σᵥ² on an item's q. No features are used.

    Given the other side's vectors, a posterior is N(A⁻¹b, σ²A⁻¹) for a ridge regression with λ = σ²/σᵤ² or σ²/σᵥ².
    """

    factors: int = Field(10, ge=1, le=64)
    """Length of p and q."""
    noise_variance: PositiveFloat = 0.5
    """σ². For clicks the true variance is near the click rate, and the default explores far more."""
    user_variance: PositiveFloat = 1.0
    """Prior variance of p."""
    item_variance: PositiveFloat = 1.0
    """Prior variance of q."""

    @property
    def user_penalty(self) -> float:
        return self.noise_variance / self.user_variance

    @property
    def item_penalty(self) -> float:
        return self.noise_variance / self.item_variance
