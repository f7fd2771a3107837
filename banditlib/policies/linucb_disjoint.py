"""LinUCB with disjoint models: Algorithm 1 of Li, Chu, Langford and Schapire (WWW 2010)."""

from typing import Any, ClassVar

from pydantic import NonNegativeFloat

from banditlib.compiled.jit import Record, kernel
from banditlib.policies.base import Event
from banditlib.policies.per_item import PerItemRidge, regress_context, score_context


class DisjointLinUCB(PerItemRidge):
    """Scores xᵀθₐ + α‖x‖_{Aₐ⁻¹}, where x is the user's features and each item has its own regression."""

    name: ClassVar[str] = "linucb-disjoint"
    can_forget: ClassVar[bool] = True

    alpha: NonNegativeFloat = 0.3
    """α, the weight of the bonus."""

    @staticmethod
    @kernel
    def score(
        settings: Record, shared: Record, user: Record, items: Any, candidates: Any, event: Event, scores: Any
    ) -> float:
        alpha = settings.alpha if event.explore else 0.0
        score_context(items, candidates, event.context, alpha, scores)
        return 0.0

    @staticmethod
    @kernel
    def update(settings: Record, shared: Record, user: Record, item: Record, event: Event, reward: float) -> None:
        regress_context(item, event.context, reward)
