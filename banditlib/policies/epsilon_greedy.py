"""ε-greedy over the items' mean rewards, which ignores users and features."""

from typing import Any, ClassVar

from pydantic import Field

from banditlib.compiled.jit import Record, kernel
from banditlib.policies.base import Event, Layout, Policy, Shape


class EpsilonGreedy(Policy):
    """Plays a uniform candidate with probability ε, and otherwise the best mean reward. An untried item's is 0."""

    name: ClassVar[str] = "epsilon-greedy"
    can_forget: ClassVar[bool] = True

    epsilon: float = Field(0.1, ge=0, le=1)
    """ε, the probability of a random choice."""

    def layout(self, shape: Shape) -> Layout:
        return Layout(item_sums={"reward": ()})

    def reward_limit(self, deploys: bool) -> int | None:
        return 0 if self.epsilon == 1 and not deploys else None

    @staticmethod
    @kernel
    def score(
        settings: Record, shared: Record, user: Record, items: Any, candidates: Any, event: Event, scores: Any
    ) -> float:
        for k in range(len(candidates)):
            item = items[candidates[k]]
            scores[k] = item.reward / max(item.evidence, 1.0)
        return settings.epsilon if event.explore else 0.0

    @staticmethod
    @kernel
    def update(settings: Record, shared: Record, user: Record, item: Record, event: Event, reward: float) -> None:
        item.reward += reward

    @staticmethod
    @kernel
    def forget_item(settings: Record, item: Record, start: Record, keep: float) -> None:
        item.reward *= keep
