"""Explore, then commit to a linear model of each item's reward."""

from typing import Any, ClassVar

from pydantic import Field

from banditlib.compiled.jit import Record, kernel
from banditlib.policies.base import Event
from banditlib.policies.per_item import PerItemRidge, regress_context, score_context


class ExploreCommit(PerItemRidge):
    """Plays uniformly until it has seen `explore_updates` rewards, then plays the best xᵀθₐ and learns no more."""

    name: ClassVar[str] = "explore-commit"

    explore_updates: int = Field(10_000, ge=1, le=2**53)
    """Updates before it commits, over all items, `pretrain_days` included."""

    def reward_limit(self, deploys: bool) -> int | None:
        return self.explore_updates

    @staticmethod
    @kernel
    def score(
        settings: Record, shared: Record, user: Record, items: Any, candidates: Any, event: Event, scores: Any
    ) -> float:
        score_context(items, candidates, event.context, 0.0, scores)
        committed = shared.updates >= settings.explore_updates
        return 1.0 if event.explore and not committed else 0.0

    @staticmethod
    @kernel
    def update(settings: Record, shared: Record, user: Record, item: Record, event: Event, reward: float) -> None:
        if shared.updates <= settings.explore_updates:
            regress_context(item, event.context, reward)
