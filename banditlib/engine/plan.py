"""What the engine needs to know of a run and of each segment before it starts."""

from dataclasses import dataclass, field
from typing import NamedTuple

from banditlib.compiled.draws import text_key
from banditlib.config import Config
from banditlib.core.events import DAY
from banditlib.core.profile import Attention
from banditlib.engine.loop import Rules
from banditlib.engine.questions import Questions
from banditlib.policies.base import Shape

_NEVER = -(2**63)


class Segment(NamedTuple):
    number: int
    events: int
    first_time: int
    min_propensity: float
    max_propensity: float
    positions: tuple[Attention, ...] = ()  # In a carousel, as the log up to here shows them.

    @property
    def nearly_uniform(self) -> bool:
        """True for uniform logging over pools of much the same size, such as Yahoo's 19 to 25."""
        return self.max_propensity <= 2 * self.min_propensity


@dataclass(frozen=True)
class Plan:
    config: Config
    item_features: int
    user_features: int
    first_segment: Segment  # Of the whole run, so that a resumed run decides as an unbroken one.
    score_all: bool = False
    questions: Questions = field(default_factory=Questions)

    @property
    def frozen(self) -> bool:
        return self.config.item_updates == "frozen"

    @property
    def shape(self) -> Shape:
        return self.config.shape(self.item_features, self.user_features)

    @property
    def doubly_robust(self) -> bool:
        chosen = True if self.config.reward_model == "context" else self.config.doubly_robust
        return not self.first_segment.nearly_uniform if chosen is None else chosen

    def periods(self, segment: Segment) -> int:
        return -(-segment.events // self.config.metric_period)

    def rules(self, policy_key: int, segment: Segment) -> Rules:
        config = self.config
        pretraining = round(config.pretrain_days * DAY)
        return Rules(
            policy_key=policy_key,
            traffic_key=text_key("traffic", config.seed[0]),
            segment=segment.number,
            metric_period=config.metric_period,
            learning_share=config.learning_share,
            teach_until=self.first_segment.first_time + pretraining if pretraining else _NEVER,
            kappa=max(segment.min_propensity, config.rejection_floor),
            learn_from_kept=config.learn_from == "rejection"
            or (config.learn_from == "auto" and not segment.nearly_uniform),
            learn_from_all=config.learn_from == "all",
            doubly_robust=self.doubly_robust,
            frozen=self.frozen,
            score_all=self.score_all,
        )
