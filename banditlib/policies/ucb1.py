"""UCB1 of Auer, Cesa-Bianchi and Fischer (2002), which ignores users and features."""

import math
import sys
from typing import Any, ClassVar

from pydantic import NonNegativeFloat

from banditlib.compiled.jit import Record, kernel
from banditlib.policies.base import Event, Layout, Policy, Shape

_UNTRIED = sys.float_info.max


class UCB1(Policy):
    """Scores an item's mean reward + α√(2 ln t / n), after n of all t updates. Untried items come first."""

    name: ClassVar[str] = "ucb1"
    can_forget: ClassVar[bool] = True

    alpha: NonNegativeFloat = 1.0
    """α. The classic 1 allows for any rewards in [0, 1]; clicks need far less."""

    def layout(self, shape: Shape) -> Layout:
        return Layout(item_sums={"reward": ()})

    @staticmethod
    @kernel
    def score(
        settings: Record, shared: Record, user: Record, items: Any, candidates: Any, event: Event, scores: Any
    ) -> float:
        width = 0.0
        if event.explore:
            updates = max(shared.evidence, 1.0)
            width = settings.alpha * math.sqrt(2.0 * math.log(updates))
        for k in range(len(candidates)):
            item = items[candidates[k]]
            if item.evidence > 0:
                scores[k] = (item.reward + width * math.sqrt(item.evidence)) / item.evidence
            else:
                scores[k] = _UNTRIED if event.explore else 0.0
        return 0.0

    @staticmethod
    @kernel
    def update(settings: Record, shared: Record, user: Record, item: Record, event: Event, reward: float) -> None:
        item.reward += reward

    @staticmethod
    @kernel
    def forget_item(settings: Record, item: Record, start: Record, keep: float) -> None:
        item.reward *= keep
