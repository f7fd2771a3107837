"""The uniform policy."""

from typing import Any, ClassVar

from banditlib.compiled.jit import Record, kernel
from banditlib.policies.base import Event, Policy


class UniformRandom(Policy):
    """Plays every candidate with equal probability. On a uniformly logged file its CTR ratio is 1."""

    name: ClassVar[str] = "random"
    can_forget: ClassVar[bool] = True

    @staticmethod
    @kernel
    def score(
        settings: Record, shared: Record, user: Record, items: Any, candidates: Any, event: Event, scores: Any
    ) -> float:
        for k in range(len(candidates)):
            scores[k] = 0.0
        return 1.0
